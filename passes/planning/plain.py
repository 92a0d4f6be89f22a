"""The plain schedule, which timing compares each of the others with."""

from __future__ import annotations

from dataclasses import replace

from opt_fuse.targets.cost.problems import Matmul
from opt_fuse.targets.cost.ranking import best_tile, ranked_space
from opt_fuse.targets.gpus import Gpu
from opt_fuse.targets.strategies.launches import as_plain
from opt_fuse.targets.tiles import Tile


def is_plain(tile: Tile) -> bool:
    """Whether it sets no strategy's knob, other than those of its launch."""
    return as_plain(tile).extra == as_plain(replace(tile, extra=())).extra


def plain_tile(problem: Matmul, gpu: Gpu, may_split: bool = True) -> Tile:
    """The first pick among the plain tiles, with a plain launch."""
    tiles = (tile for tile in ranked_space(problem, gpu) if may_split or tile.split_k == 1)
    tile = next(filter(is_plain, tiles), None)
    tile = tile or best_tile(problem, gpu, may_split)[0]
    return as_plain(tile) if gpu.arch.backend == "cuda" else tile

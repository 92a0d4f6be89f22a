"""The orders in which programs take the tiles of a product."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.builder import arith
from opt_fuse.targets.cost.problems import Matmul
from opt_fuse.targets.gpus import Gpu
from opt_fuse.targets.strategies import TileOrder
from opt_fuse.targets.tiles import Array, Tile, Tiles


class GroupedOrder(TileOrder):
    """`group_m` rows of tiles go through the columns together."""

    def variations(self, tile: Tile, problem: Matmul, gpu: Gpu) -> Iterable[Tile]:
        return [replace(tile, group_m=rows) for rows in (1, 32) if problem.m > tile.block_m]

    def together(
        self, tiles: Tiles, rows: Array, columns: Array, running: Array
    ) -> Sequence[Array]:
        down = np.minimum(rows, np.maximum(tiles.group_m, running / columns))
        return down, np.clip(running / down, 1, columns)

    def place(
        self, tile: Tile, program: ir.Value, rows: ir.Value, columns: int
    ) -> Sequence[ir.Value]:
        group = tile.group_m
        first = arith("muli", arith("divsi", program, group * columns), group)
        height = arith("minsi", arith("subi", rows, first), group)
        within = arith("remsi", program, group * columns)
        return arith("addi", first, arith("remui", within, height)), arith("divui", within, height)

    def is_row_major(self, tile: Tile) -> bool:
        return tile.group_m == 1

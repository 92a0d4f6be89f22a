"""Puts tiles in order, best first."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import numpy as np

from opt_fuse.targets.cost import gemv, rowwise
from opt_fuse.targets.cost.constants import Constants, constants_for, fitted
from opt_fuse.targets.cost.correction import corrected
from opt_fuse.targets.cost.model import Estimate, estimate
from opt_fuse.targets.cost.problems import Matmul, Problem, Rowwise, plain_matmul
from opt_fuse.targets.cost.search_space import search_space, variations
from opt_fuse.targets.gpus import DEFAULT_TARGET, Gpu, gpu_named
from opt_fuse.targets.strategies import strategies
from opt_fuse.targets.tiles import Array, ImpossibleTile, Tile, Tiles

GAIN_TO_SPLIT = 1.15
"""How much faster a split in two launches must be predicted, since it costs the host a launch."""
VARIED = 2
"""How many of the best tiles are offered again with the options that only timing can judge."""


def rank_tiles(
    m: int,
    n: int,
    k: int,
    lhs: str = "bfloat16",
    rhs: str = "int8",
    layout: str = "NT",
    target: str = DEFAULT_TARGET,
    candidates: Iterable[Tile] | None = None,
) -> list[Tile]:
    """Tiles for an `m` x `k` by `k` x `n` product, the one predicted to be fastest first.

    Types are spelled as torch spells them, with `tf32` for float32 on the matrix units. In
    `layout`, a letter for each operand, `N` has unit stride on its last axis and `T` on its first.

    Given `candidates`, the result is exactly those tiles, reordered. Otherwise it is the search
    space, followed by variations of the best whose effect only timing can tell.
    """
    gpu, problem = gpu_named(target), plain_matmul(m, n, k, lhs, rhs, layout)
    if candidates is None:
        ranked = list(ranked_space(problem, gpu))
        best = ranked[:VARIED]
        ranked += [varied for tile in best for varied in variations(tile, problem, gpu)]
        return list(dict.fromkeys(ranked))
    given = list(candidates)
    for tile in given:
        if not isinstance(tile, Tile):
            raise ImpossibleTile(f"candidates must be opt_fuse.Tile objects, not {tile!r}")
    return [given[position] for position in order(problem, Tiles.of(given), gpu)]


def best_tile(problem: Problem, gpu: Gpu, may_split: bool = True) -> tuple[Tile, float]:
    """The first pick, and its predicted microseconds."""
    return _best_tile(problem, gpu, may_split, strategies())


@functools.lru_cache(maxsize=256)
def _best_tile(problem: Problem, gpu: Gpu, may_split: bool, known: object) -> tuple[Tile, float]:
    """`known` is only for the cache: a new strategy may change the pick."""
    ranked = ranked_space(problem, gpu)
    tile = next(tile for tile in ranked if may_split or tile.split_k == 1)
    return tile, microseconds(problem, tile, gpu)


def microseconds(problem: Problem, tile: Tile, gpu: Gpu) -> float:
    """The predicted time of a problem with one tile, launch included."""
    return float(predict(problem, Tiles.of([tile]), gpu).microseconds[0])


def predict(problem: Problem, tiles: Tiles, gpu: Gpu, fit: Constants | None = None) -> Estimate:
    if isinstance(problem, Rowwise):
        return rowwise.estimate(problem, tiles, gpu)
    fit = fit or constants_for(gpu)
    return gemv.with_gemvs(estimate(problem, tiles, gpu, fit), problem, tiles, gpu, fit)


def at_worst(problem: Problem, tiles: Tiles, predicted: Estimate, gpu: Gpu) -> Array:
    """Microseconds. With few rows many tiles are near the roofline, and the best stays there if
    the model is wrong. Any other problem is taken as predicted."""
    if isinstance(problem, Matmul) and problem.is_hedged:
        predicted = predict(problem, tiles, gpu, constants_for(gpu).at_worst())
    return predicted.microseconds


def ranked_space(problem: Problem, gpu: Gpu) -> Tiles:
    if isinstance(problem, Rowwise):
        space = rowwise.search_space(problem, gpu)
        times = rowwise.estimate(problem, space, gpu).microseconds
        return space.where(np.argsort(np.round(times, 6), kind="stable"))
    space = search_space(problem, gpu)
    return space.where(order(problem, space, gpu))


def order(problem: Matmul, tiles: Tiles, gpu: Gpu) -> Array:
    """The positions of the tiles, best first. Those far too large for the GPU come last."""
    predicted = predict(problem, tiles, gpu)
    too_large = predicted.footprint.shared_bytes > gpu.arch.shared_bytes
    times = (predicted.microseconds + at_worst(problem, tiles, predicted, gpu)) / 2
    cost = corrected(problem, tiles, predicted, gpu) * (times / predicted.microseconds)
    if problem.has_few_rows:
        cost = cost * (1 + fitted()[gpu.arch.family]["error"] * predicted.strain)
    whole = times[tiles.split_k == 1].min(initial=np.inf)
    margin = np.where(tiles.one_launch, 1, GAIN_TO_SPLIT)
    needless = (tiles.split_k > 1) & (times * margin > whole)
    # Rounding keeps the order of near ties from depending on the machine's libm.
    return np.lexsort((np.round(np.log(cost), 9), needless, too_large))

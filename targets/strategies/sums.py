"""The ways to add up the parts of a sum over K."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from opt_fuse.targets.cost.constants import Constants
from opt_fuse.targets.cost.problems import Matmul
from opt_fuse.targets.gpus import Gpu
from opt_fuse.targets.strategies import Knob, PartialSums
from opt_fuse.targets.tiles import Array, Tile, Tiles

PARTIAL_SUM_BYTES = 4
_ROUND_TRIPS = 3
"""A program waits for its stores, then for the counter, and the last one for the other parts."""


class WholeSums(PartialSums):
    """One program goes through all of K."""

    def overhead(self, problem: Matmul, tiles: Tiles, gpu: Gpu, fit: Constants) -> Sequence[Array]:
        return 0, 0


class SplitK(PartialSums):
    """Partial sums go out to memory and come back, and a second launch adds them in order."""

    in_second_launch = True

    def is_chosen(self, tile: Tile | Tiles) -> Array:
        return (tile.split_k > 1) & (tile.one_launch == 0)

    def overhead(self, problem: Matmul, tiles: Tiles, gpu: Gpu, fit: Constants) -> Sequence[Array]:
        waiting = 2 * fit.latency_clocks / (gpu.clock_ghz * 1e3)
        return _bytes_of_parts(problem, tiles), fit.launch_microseconds + waiting


class SplitKInOneLaunch(PartialSums):
    """The last program to arrive at a tile's counter adds the tile's parts in order."""

    in_last_program = True
    one_launch = Knob(False)

    def is_chosen(self, tile: Tile | Tiles) -> Array:
        return (tile.split_k > 1) & (tile.one_launch != 0)

    def widen(self, space: Tiles, problem: Matmul, gpu: Gpu) -> Tiles:
        # With a fill before it, this takes as many launches as `SplitK`, and waits for longer.
        return space.also(space.split_k > 1, one_launch=1) if problem.zeroed_counters else space

    def variations(self, tile: Tile, problem: Matmul, gpu: Gpu) -> Iterator[Tile]:
        if tile.split_k > 1 and problem.any_schedule:
            yield tile.with_knobs(one_launch=not tile.one_launch)
            yield tile.with_knobs(split_k=1, one_launch=False)

    def overhead(self, problem: Matmul, tiles: Tiles, gpu: Gpu, fit: Constants) -> Sequence[Array]:
        # Dies that each have an L2 meet in memory, after a release has written that L2 back.
        trip = fit.latency_clocks if gpu.arch.l2_per_die else fit.l2_latency_clocks
        clocks = (_ROUND_TRIPS + gpu.arch.l2_per_die) * trip + 2 * fit.barrier_clocks
        # One core reads all the parts of a tile, where a second launch would share them out.
        sums = problem.dots * np.minimum(tiles.block_m, problem.m) * tiles.block_n * tiles.split_k
        clocks = clocks + PARTIAL_SUM_BYTES * sums / fit.l2_bytes_per_clock
        fill = 0.0
        if not problem.zeroed_counters:
            fill, clocks = fit.launch_microseconds, clocks + fit.latency_clocks
        return _bytes_of_parts(problem, tiles), fill + clocks / (gpu.clock_ghz * 1e3)


def _bytes_of_parts(problem: Matmul, tiles: Tiles) -> Array:
    sums = problem.batch * problem.dots * problem.m * problem.n * tiles.split_k
    return 2 * PARTIAL_SUM_BYTES * sums

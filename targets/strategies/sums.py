"""The ways to add up the parts of a sum over K."""

from __future__ import annotations

from collections.abc import Sequence

from opt_fuse.targets.cost.constants import Constants
from opt_fuse.targets.cost.problems import Matmul
from opt_fuse.targets.gpus import Gpu
from opt_fuse.targets.strategies import PartialSums
from opt_fuse.targets.tiles import Array, Tile, Tiles

PARTIAL_SUM_BYTES = 4


class WholeSums(PartialSums):
    """One program goes through all of K."""

    def overhead(self, problem: Matmul, tiles: Tiles, gpu: Gpu, fit: Constants) -> Sequence[Array]:
        return 0, 0


class SplitK(PartialSums):
    """Partial sums go out to memory and come back, and a second launch adds them in order."""

    in_second_launch = True

    def is_chosen(self, tile: Tile | Tiles) -> Array:
        return tile.split_k > 1

    def overhead(self, problem: Matmul, tiles: Tiles, gpu: Gpu, fit: Constants) -> Sequence[Array]:
        sums = problem.batch * problem.dots * problem.m * problem.n * tiles.split_k
        waiting = 2 * fit.latency_clocks / (gpu.clock_ghz * 1e3)
        return 2 * PARTIAL_SUM_BYTES * sums, fit.launch_microseconds + waiting

"""A small learned correction to the order in which the analytical model puts tiles.

It is linear in the logarithm of time, and applies only to the kinds of problem that were measured.
It orders the tiles of one problem. Estimates that compare kernels stay analytical.
"""

from __future__ import annotations

import numpy as np

from opt_fuse.targets.cost.constants import fitted
from opt_fuse.targets.cost.model import Estimate
from opt_fuse.targets.cost.problems import Matmul
from opt_fuse.targets.gpus import Gpu
from opt_fuse.targets.tiles import Array, Tiles

LIMIT = 0.4
"""The most that the correction may add to or take from the logarithm of a time."""


def measured_class(problem: Matmul) -> str | None:
    """Which measurements resemble this problem, if any do."""
    if problem.lhs.sweeps or problem.column_sweeps or problem.k_unit > 1 or problem.dots > 1:
        return None
    if problem.kind == "float16":
        return "mixed" if problem.rhs.bits < 16 else "16-bit"
    return "32-bit" if problem.dot_bits == 32 else None


def features(problem: Matmul, tiles: Tiles, predicted: Estimate) -> Array:
    """A row for each tile: its traits, each also times how far the problem is in some regime.

    Traits stop at the edge of what was measured, so that the correction does not extrapolate.
    """
    use = predicted.footprint
    block_k = np.log2(np.clip(tiles.block_k, 16, 256) / 64)
    stages = np.clip(tiles.num_stages, 1, 5) - 3
    rows, columns = np.clip(tiles.block_m, 16, 128), np.clip(tiles.block_n, 16, 128)
    # A larger tile counts as the part of it that was measured, with that part's warps.
    warps = tiles.num_warps * np.minimum(1, rows * columns / (tiles.block_m * tiles.block_n))
    traits = [
        np.log2(rows / 64),
        np.log2(columns / 64),
        block_k,
        block_k**2 / 2,
        np.log2(np.clip(warps, 2, 8) / 4),
        stages,
        stages**2 / 2,
        np.log2(np.minimum(use.resident, 8) / 2),
        use.resident == 1,
        np.log2(np.clip(tiles.block_m * tiles.block_n / tiles.num_warps / 1024, 1 / 8, 4)),
    ]
    regimes = [
        1,
        2 * predicted.memory / (predicted.memory + predicted.compute) - 1,
        2 / (1 + predicted.waves) - 1,
        2 / (1 + problem.k / 1024) - 1,
        2 / (1 + problem.m / 64) - 1,
    ]
    return np.stack([trait * regime for trait in traits for regime in regimes], axis=1)


def corrected(problem: Matmul, tiles: Tiles, predicted: Estimate, gpu: Gpu) -> Array:
    """A number for each tile, smallest for the one expected to be fastest."""
    weights = fitted()[gpu.arch.family]["correction"].get(measured_class(problem))
    if weights is None:
        return predicted.microseconds
    change = features(problem, tiles, predicted) @ np.array(weights)
    times = predicted.microseconds * np.exp(LIMIT * np.tanh(change / LIMIT))
    is_plain = np.broadcast_to(predicted.footprint.multiplying.is_plain, times.shape)
    if is_plain.all() or not is_plain.any():
        return times if is_plain.all() else predicted.microseconds
    # No other schedule was measured. The analytical model compares those with the best plain tile.
    level = predicted.microseconds[is_plain].min() / times[is_plain].min()
    return np.where(is_plain, times * level, predicted.microseconds)

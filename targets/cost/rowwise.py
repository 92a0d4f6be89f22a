"""The search space and the model for kernels with no dot. No measurements were fitted to these."""

from __future__ import annotations

import numpy as np

from opt_fuse.targets.cost import vector_product
from opt_fuse.targets.cost.constants import constants_for
from opt_fuse.targets.cost.footprint import SCHEDULERS, Footprint, resident_programs
from opt_fuse.targets.cost.model import Estimate, dram_microseconds
from opt_fuse.targets.cost.problems import (
    COMBINING_INSTRUCTIONS,
    SECTOR_BYTES,
    VECTOR_BYTES,
    Rowwise,
)
from opt_fuse.targets.cost.search_space import covering, powers
from opt_fuse.targets.cost.trips import smooth_max
from opt_fuse.targets.gpus import Gpu
from opt_fuse.targets.tiles import Array, Tiles

MAX_LANES = 16384
MOST_PER_THREAD = 64
"""Elements of all inputs together. Each takes a register or two."""


def search_space(problem: Rowwise, gpu: Gpu) -> Tiles:
    """Never empty: one lane along each axis always fits."""
    if problem.steps:
        return vector_product.search_space(problem, problem.steps, gpu)
    sizes = (problem.rows, problem.columns, problem.depth)
    m, n, k = (powers(1, min(covering(size), MAX_LANES)) for size in sizes)
    warps = powers(1, 16 * 32 // gpu.arch.warp_size)
    tiles = Tiles.product(block_m=m, block_n=n, block_k=k, num_warps=warps, num_stages=[1])
    held = _lanes(problem, tiles) / (tiles.num_warps * gpu.arch.warp_size)
    fits = (held * problem.inputs <= MOST_PER_THREAD) | (held <= 1)
    return tiles.where(fits & ((held >= 1) | (tiles.num_warps == 1)))


def _lanes(problem: Rowwise, tiles: Tiles) -> Array:
    return np.maximum(tiles.block_m * tiles.block_n, _depth_lanes(problem, tiles))


def _depth_lanes(problem: Rowwise, tiles: Tiles) -> Array:
    return tiles.block_m * (tiles.block_n if problem.depth_in_columns else 1) * tiles.block_k


def estimate(problem: Rowwise, tiles: Tiles, gpu: Gpu) -> Estimate:
    if problem.steps:
        return vector_product.estimate(problem, problem.steps, tiles, gpu)
    fit, arch, warps = constants_for(gpu), gpu.arch, tiles.num_warps
    threads = warps * arch.warp_size
    programs = np.ceil(problem.rows / tiles.block_m) * np.ceil(problem.columns / tiles.block_n)
    trips = np.ceil(problem.depth / tiles.block_k)
    # A row that fits in one tile is loaded once, and stays in registers.
    loads = np.where(trips > 1, trips * problem.sweeps, 1)

    traffic, accesses = 0, 0
    per_thread = np.maximum(_lanes(problem, tiles) / threads, 1)
    blocks = (tiles.block_m, tiles.block_n, tiles.block_k)
    for moved, block in zip(problem.contiguous_bytes, blocks, strict=True):
        run = block * problem.element_bytes
        traffic = traffic + moved * np.maximum(1, SECTOR_BYTES / run) * (1 + SECTOR_BYTES / run / 2)
        vector = np.minimum(np.minimum(run, per_thread * problem.element_bytes), VECTOR_BYTES)
        accesses = accesses + moved / vector
    again = np.where(trips > 1, (1 + problem.sweeps) / 2, 1)

    outputs = np.maximum(tiles.block_m * tiles.block_n, threads)
    results = np.maximum(_depth_lanes(problem, tiles) / tiles.block_k, warps) * arch.warp_size
    instructions = (
        outputs * problem.instructions
        + trips * np.maximum(_depth_lanes(problem, tiles), threads) * problem.depth_instructions
        + trips * tiles.block_m * tiles.block_k * problem.shared_instructions
        + problem.sweeps * results * COMBINING_INSTRUCTIONS * np.minimum(tiles.block_k / 32, 1)
        + threads * (fit.setup_instructions + loads * fit.loop_instructions)
        + 4 * accesses * again / programs
    )
    issue = instructions / arch.vector_lanes
    transfer = traffic * again / programs / fit.l2_bytes_per_clock
    waits = loads * fit.latency_clocks + problem.sweeps * (warps > 1) * 2 * fit.barrier_clocks
    alone = waits + transfer + issue * np.maximum(1, SCHEDULERS / warps) * 2

    registers = 24 + 2 * per_thread * problem.inputs
    limit = np.minimum(arch.thread_registers, arch.core_registers / threads)
    resident = resident_programs(gpu, registers, 0, warps)
    on_busiest_core = np.ceil(programs / gpu.cores)
    waves = np.maximum(1, on_busiest_core / resident)
    busy = on_busiest_core * np.maximum(issue, transfer)
    compute = smooth_max(fit.trip_overlap, busy, waves * alone) / (gpu.clock_ghz * 1e3)
    memory = dram_microseconds(traffic, gpu, fit)
    opening = fit.latency_clocks / (gpu.clock_ghz * 1e3)  # DRAM idles until the first load arrives.
    streaming = smooth_max(fit.memory_overlap, compute - opening, memory)
    total = fit.launch_microseconds + opening + streaming
    use = Footprint(False, warps, 1, 0, np.zeros_like(warps), registers, limit, resident)
    return Estimate(total, fit.launch_microseconds, memory, compute, waves, trips, use)

"""The search space and the model for a product of a vector and a matrix that is written as sums.

No measurements were fitted to these.
"""

from __future__ import annotations

import numpy as np

from opt_fuse.targets.cost.constants import constants_for
from opt_fuse.targets.cost.footprint import SCHEDULERS, Footprint, resident_programs
from opt_fuse.targets.cost.model import Estimate, dram_microseconds
from opt_fuse.targets.cost.problems import (
    COMBINING_INSTRUCTIONS,
    SECTOR_BYTES,
    VECTOR_BYTES,
    Rowwise,
    Steps,
)
from opt_fuse.targets.cost.search_space import covering, powers
from opt_fuse.targets.cost.trips import smooth_max
from opt_fuse.targets.gpus import Gpu
from opt_fuse.targets.tiles import Array, Tiles

MOST_COLUMNS = 128
MOST_REGISTERS = 128
MOST_TERMS_PER_THREAD = 256
"""In one trip, which is straight-line code."""


def prologue_lanes(warps: Array, gpu: Gpu) -> Array:
    """Of a loop that reduces the vector before the product, as a norm does."""
    return 16 * warps * gpu.arch.warp_size


def search_space(problem: Rowwise, steps: Steps, gpu: Gpu) -> Tiles:
    """Never empty: it keeps the tiles that come nearest to a whole vector for each thread."""
    tiles = Tiles.product(
        block_m=[1],
        block_n=powers(1, min(covering(problem.columns), MOST_COLUMNS)),
        block_k=powers(steps.terms, covering(steps.count) * steps.terms),
        num_warps=powers(1, 16 * 32 // gpu.arch.warp_size),
        num_stages=[1],
    )
    threads = tiles.num_warps * gpu.arch.warp_size
    held = tiles.block_n * tiles.block_k / steps.terms / threads
    strain = np.maximum.reduce(
        [
            VECTOR_BYTES / (held * steps.weight_bytes),
            held * steps.terms / MOST_TERMS_PER_THREAD,
            _registers(steps, tiles, gpu) / MOST_REGISTERS,
        ]
    )
    return tiles.where(strain <= max(1, strain.min()))


def _threads_across(steps: Steps, tiles: Tiles, gpu: Gpu) -> Array:
    """How many threads share out a tile's columns. Each of them needs the vector for itself."""
    if not steps.along_k:
        return np.maximum(1, tiles.block_n * steps.element_bytes / VECTOR_BYTES)
    along = tiles.block_k / steps.terms * steps.weight_bytes / VECTOR_BYTES
    return np.clip(tiles.num_warps * gpu.arch.warp_size / along, 1, tiles.block_n)


def _registers(steps: Steps, tiles: Tiles, gpu: Gpu) -> Array:
    """A thread's weights, its totals, and its share of the vector."""
    each = tiles.block_k / steps.terms / (tiles.num_warps * gpu.arch.warp_size)
    own = each * tiles.block_n * (steps.weight_bytes / 4 + steps.sums)
    return 24 + own + each * _threads_across(steps, tiles, gpu) * steps.terms


def estimate(problem: Rowwise, steps: Steps, tiles: Tiles, gpu: Gpu) -> Estimate:
    fit, arch, warps = constants_for(gpu), gpu.arch, tiles.num_warps
    threads, lanes = warps * arch.warp_size, np.maximum(1, tiles.block_k / steps.terms)
    programs = np.ceil(problem.rows / tiles.block_m) * np.ceil(problem.columns / tiles.block_n)
    trips, columns = np.ceil(steps.count / lanes), tiles.block_m * tiles.block_n
    across = _threads_across(steps, tiles, gpu)

    # Every program repeats the work on the vector, and with it any prologue that was merged.
    shared = across * (steps.shared_instructions + steps.shared_bytes / 4)
    own = columns * (steps.instructions + steps.weight_bytes / 4)
    instructions = (
        trips * (lanes * (own + shared) + threads * fit.loop_instructions)
        + steps.sweep_instructions
        + threads * COMBINING_INSTRUCTIONS * (steps.sweeps + steps.sums * columns / across)
        + threads * fit.setup_instructions
        + np.maximum(columns, threads) * problem.instructions
    )
    issue = instructions / arch.vector_lanes
    run = lanes * steps.weight_bytes if steps.along_k else tiles.block_n * steps.element_bytes
    waste = np.maximum(1, SECTOR_BYTES / run) * (1 + SECTOR_BYTES / run / 2)
    moved = steps.count * (columns * steps.weight_bytes * waste + steps.shared_bytes)
    transfer = moved / fit.l2_bytes_per_clock
    sweep_trips = np.ceil(steps.count * steps.terms / prologue_lanes(warps, gpu))
    sweeping = steps.sweeps * (sweep_trips * fit.l2_latency_clocks + fit.combining_clocks)
    waits = trips * fit.latency_clocks + sweeping + fit.combining_clocks * (warps > 1)
    alone = waits + transfer + issue * np.maximum(1, SCHEDULERS / warps)

    registers = _registers(steps, tiles, gpu)
    resident = resident_programs(gpu, registers, 0, warps)
    on_busiest_core = np.ceil(programs / gpu.cores)
    waves = np.maximum(1, on_busiest_core / resident)
    busy = on_busiest_core * np.maximum(issue, transfer)
    compute = smooth_max(fit.trip_overlap, busy, waves * alone) / (gpu.clock_ghz * 1e3)
    memory = dram_microseconds(problem.bytes * waste, gpu, fit)
    # DRAM idles until the first wave has finished its sweeps, and its first weights have arrived.
    opening = (sweeping + fit.latency_clocks) / (gpu.clock_ghz * 1e3)
    streaming = smooth_max(fit.memory_overlap, compute - opening, memory)
    limit = np.minimum(arch.thread_registers, arch.core_registers / threads)
    use = Footprint(False, warps, 1, 0, np.zeros_like(warps), registers, limit, resident)
    total = fit.launch_microseconds + opening + streaming
    return Estimate(total, fit.launch_microseconds, memory, compute, waves, trips, use)

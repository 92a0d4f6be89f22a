"""The analytical model: the time that a kernel is predicted to take with each of many tiles.

A core runs its programs in waves, and a program runs its K loop in trips. A trip is bound by the
matrix units, shared memory, instruction issue, L2, or the latency that its pipeline leaves bare.
The whole launch is bound by that, or by DRAM. Times inside a core are in clocks.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from opt_fuse.targets.cost.constants import Constants, constants_for
from opt_fuse.targets.cost.footprint import (
    Footprint,
    footprint,
)
from opt_fuse.targets.cost.movement import (
    DESCRIPTOR_CLOCKS,
)
from opt_fuse.targets.cost.problems import Matmul
from opt_fuse.targets.cost.trips import (
    clocks_of,
    dot_trip,
    run_bytes,
    smooth_max,
    stages_ahead,
    start_and_end,
    sweep_ends,
    sweep_lanes,
    sweep_trip,
)
from opt_fuse.targets.gpus import Gpu
from opt_fuse.targets.strategies import PartialSums, TileOrder, priced
from opt_fuse.targets.tiles import Array, Tiles

DRAM_LATENCY_MICROSECONDS = 0.65
"""Assumed: from a request to its data, when memory is idle."""
_AMPLE = 2
"""More than so many times the bytes in flight that are needed add nothing."""
_SATURATION = 2
"""Assumed: with just the bytes in flight that Little's law asks for, memory reaches 71%."""


@dataclass(frozen=True)
class Estimate:
    """Predicted microseconds, and the parts that they come from."""

    microseconds: Array
    launch: Array
    memory: Array
    """What DRAM alone would take."""
    compute: Array
    """What the cores alone would take."""
    waves: Array
    trips: Array
    footprint: Footprint
    instructions: Array = 0
    """Of all of a program's threads, in one trip of a dot's loop."""
    strain: Array = 0


def estimate(problem: Matmul, tiles: Tiles, gpu: Gpu, fit: Constants | None = None) -> Estimate:
    """The problem's sizes may be arrays too, with an entry for each tile."""
    fit = fit or constants_for(gpu)
    use = footprint(problem, tiles, gpu)
    tiles_m, tiles_n = np.ceil(problem.m / tiles.block_m), np.ceil(problem.n / tiles.block_n)
    visits = problem.column_sweeps * tiles_n if problem.column_sweeps else 1
    programs = tiles_m * (1 if problem.column_sweeps else tiles_n) * problem.batch * tiles.split_k
    trips = np.ceil(problem.k / tiles.split_k / tiles.block_k / use.multiplying.groups)

    trip = dot_trip(problem, tiles, use, gpu, fit)
    sweeps = problem.lhs.sweeps + problem.rhs.sweeps
    sweep = sweep_trip(problem, tiles, gpu, fit) if sweeps else None
    ends = start_and_end(problem, tiles, use.movement, gpu, fit)
    describing = use.movement.descriptors(problem) * DESCRIPTOR_CLOCKS

    def sweeping(resident: Array) -> Array:
        if sweep is None:
            return 0
        steps = np.ceil(problem.k / sweep_lanes(problem, tiles, gpu))
        return steps * clocks_of(sweep, resident, tiles.num_warps, fit) + sweep_ends(sweeps, fit)

    def wave(resident: Array) -> Array:
        loop = trips * clocks_of(trip, resident, tiles.num_warps, fit)
        return sweeping(resident) + visits * (
            loop + clocks_of(ends, resident, tiles.num_warps, fit)
        )

    on_busiest_core = np.ceil(programs / gpu.cores)
    full_waves, left = np.divmod(on_busiest_core, use.resident)
    clocks = full_waves * wave(use.resident) + (left > 0) * wave(np.maximum(left, 1))
    waves = full_waves + (left > 0)
    clocks = clocks + describing * np.where(use.movement.per_core > 0, 1, waves)
    if np.any(use.movement.flattened):
        # After a program's first tile its pipeline is full, and only the epilogue's loads wait.
        filling, full = (
            clocks_of(work, use.resident, tiles.num_warps, fit)
            for work in (ends, replace(ends, latency=fit.l2_latency_clocks))
        )
        clocks = clocks - use.movement.flattened * (waves - 1) * (filling - full)
    spilled = np.maximum(use.registers / use.register_limit, 1)
    compute = clocks * spilled**fit.spill_exponent / (gpu.clock_ghz * 1e3)

    running = np.minimum(programs, use.resident * gpu.cores)
    traffic = _dram_bytes(problem, tiles, tiles_m, tiles_n, running, gpu, fit)
    moved, added = priced(PartialSums, tiles, gpu, lambda s: s.overhead(problem, tiles, gpu, fit))
    # Without a pipeline, loads are in flight for about half of each trip.
    ahead = np.clip(stages_ahead(problem, tiles, use, gpu), np.where(trips > 1, 0.5, 1), trips)
    in_flight = running * ahead * use.multiplying.groups * _streamed_bytes(problem, tiles)
    memory = streaming_microseconds(traffic + moved, in_flight, gpu, fit)
    launch = fit.launch_microseconds + added
    # DRAM idles until the first wave has finished its sweeps, and its first weights have arrived.
    first_wave = np.minimum(on_busiest_core, use.resident)
    opening = (describing + sweeping(first_wave) + fit.latency_clocks) / (gpu.clock_ghz * 1e3)
    total = launch + opening + smooth_max(fit.memory_overlap, compute - opening, memory)
    exposed = fit.prologue_exposure * fit.issue_clocks * on_busiest_core * trips * trip.prologue
    total = total + exposed / (gpu.clock_ghz * 1e3)
    issued = (trip.vector + trip.prologue) * gpu.arch.vector_lanes
    strain = strain_of(problem, programs * trips * issued, in_flight, gpu)
    waves = on_busiest_core / use.resident
    return Estimate(total, launch, memory, compute, waves, trips, use, issued, strain)


def dram_microseconds(traffic: Array, gpu: Gpu, fit: Constants) -> Array:
    return traffic / (gpu.terabytes_per_second * 1e6 * fit.dram_efficiency)


def streaming_microseconds(traffic: Array, in_flight: Array, gpu: Gpu, fit: Constants) -> Array:
    """By Little's law, memory delivers no more in each latency than has been asked of it."""
    waiting = np.maximum(traffic / in_flight - 1, 0) * fit.dram_latency_microseconds
    return smooth_max(_SATURATION, dram_microseconds(traffic, gpu, fit), waiting)


def strain_of(problem: Matmul, instructions: Array, in_flight: Array, gpu: Gpu) -> Array:
    """What the table's full bandwidth would ask of a kernel, with memory half as quick to answer.

    It is the share of all issue slots, plus the share of its bytes in flight. The lower both are,
    the less its time rests on the model.
    """
    per_microsecond = gpu.terabytes_per_second * 1e6
    slots = (
        gpu.cores * gpu.arch.vector_lanes * gpu.clock_ghz * 1e3 * problem.bytes / per_microsecond
    )
    needed = np.minimum(per_microsecond * 2 * DRAM_LATENCY_MICROSECONDS, problem.bytes)
    return instructions / slots + np.maximum(needed / in_flight, 1 / _AMPLE)


def _streamed_bytes(problem: Matmul, tiles: Tiles) -> Array:
    """One K tile of the larger operand. The other is mostly in L2."""
    lhs, rhs = problem.lhs.bits, problem.rhs.bits
    rows, columns = np.minimum(tiles.block_m, problem.m), np.minimum(tiles.block_n, problem.n)
    bits = np.where(problem.m * lhs > problem.n * rhs, rows * lhs, columns * rhs)
    return bits * tiles.block_k / 8


def _dram_bytes(
    problem: Matmul,
    tiles: Tiles,
    tiles_m: Array,
    tiles_n: Array,
    running: Array,
    gpu: Gpu,
    fit: Constants,
) -> Array:
    """Programs that run together share rows and columns. Later ones do only if L2 kept them."""
    together_m, together_n = priced(
        TileOrder, tiles, gpu, lambda order: order.together(tiles, tiles_m, tiles_n, running)
    )
    cache = gpu.l2_mib * 2**20 * fit.l2_share
    total = problem.m * problem.n * problem.output_bytes
    sides = (
        (problem.lhs, problem.m, tiles.block_m, tiles_n / together_n, together_m * tiles.block_m),
        (problem.rhs, problem.n, tiles.block_n, tiles_m / together_m, problem.n),
    )
    for side, share in zip(sides, (1, problem.rhs_share), strict=True):
        operand, size, block, reads, reuse_rows = side
        row_bytes = problem.k * operand.bits / 8
        missed = 1 - 1 / (1 + (np.minimum(reuse_rows, size) * row_bytes / cache) ** 2)
        waste = 1 + fit.dram_run_bytes / run_bytes(operand, block, tiles.block_k)
        total = total + share * size * row_bytes * (1 + missed * (reads - 1)) * waste
    return problem.batch * total + problem.copied_bytes

"""The model for a dot with no matrix instruction. No measurements were fitted to it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from opt_fuse.targets.cost.constants import Constants
from opt_fuse.targets.cost.footprint import resident_programs
from opt_fuse.targets.cost.model import Estimate, strain_of, streaming_microseconds
from opt_fuse.targets.cost.problems import (
    COMBINING_INSTRUCTIONS,
    VECTOR_BYTES,
    Matmul,
)
from opt_fuse.targets.cost.trips import Work, clocks_of, l2_clocks, map_clocks, smooth_max
from opt_fuse.targets.gpus import Gpu
from opt_fuse.targets.tiles import Array, Tiles

_BYTE_INSTRUCTIONS = 0.36
"""Counted: for each int8 weight, to load it and add its product."""
_FLOAT_INSTRUCTIONS = 2
"""Counted: what a float weight takes besides, to be widened."""

_Figures = TypeVar("_Figures")


def with_gemvs(
    others: Estimate, problem: Matmul, tiles: Tiles, gpu: Gpu, fit: Constants
) -> Estimate:
    """An estimate for the matrix units, with this one in place of it for tiles that use none."""
    keeps = others.footprint.multiplying.on_matrix_units
    if np.all(keeps):
        return others
    arch, warps = gpu.arch, tiles.num_warps
    needed, limit = registers(problem, tiles, gpu), others.footprint.register_limit
    resident = resident_programs(gpu, np.minimum(needed, limit), 0, warps)
    programs = np.ceil(problem.m / tiles.block_m) * np.ceil(problem.n / tiles.block_n)
    programs = programs * problem.batch * tiles.split_k
    trips = np.ceil(problem.k / tiles.split_k / tiles.block_k)
    trip, sweep, end = _work(problem, tiles, trips, gpu, fit)

    def wave(count: Array, *parts: tuple[Work, Array]) -> Array:
        return sum(times * clocks_of(work, count, warps, fit) for work, times in parts)

    on_busiest_core = np.ceil(programs / gpu.cores)
    full_waves, left = np.divmod(on_busiest_core, resident)
    parts = (trip, trips), (sweep, trips * (problem.lhs.sweeps > 0)), (end, 1)
    clocks = full_waves * wave(resident, *parts) + (left > 0) * wave(np.maximum(left, 1), *parts)
    compute = clocks * np.maximum(needed / limit, 1) ** fit.spill_exponent / (gpu.clock_ghz * 1e3)

    weights = np.minimum(tiles.block_k, problem.k) * tiles.block_n * problem.rhs.bits / 8
    in_flight = np.minimum(programs, resident * gpu.cores) * weights
    memory = streaming_microseconds(problem.bytes, in_flight, gpu, fit)
    # With one trip, the weights are requested first. Otherwise DRAM idles during the sweeps.
    sweeping = (trips > 1) * wave(np.minimum(on_busiest_core, resident), parts[1])
    opening = (sweeping + fit.latency_clocks) / (gpu.clock_ghz * 1e3)
    total = (
        others.launch
        + opening
        + smooth_max(fit.memory_overlap, np.maximum(compute - opening, 0), memory)
    )

    def merged(figures: _Figures, **own: Array) -> _Figures:
        theirs: Any = figures
        changed = {name: np.where(keeps, getattr(theirs, name), own[name]) for name in own}
        return replace(theirs, **changed)  # type: ignore[no-any-return]

    issued_by_one = trips * (trip.vector + trip.prologue + sweep.prologue) + end.vector
    issued = trip + sweep + end if np.all(trips == 1) else trip
    use = merged(others.footprint, shared_bytes=0, registers=needed, resident=resident)
    return merged(
        replace(others, footprint=use),
        microseconds=total,
        memory=memory,
        compute=compute,
        waves=on_busiest_core / resident,
        trips=trips,
        strain=strain_of(problem, programs * issued_by_one * arch.vector_lanes, in_flight, gpu),
        instructions=(issued.vector + issued.prologue) * arch.vector_lanes,
    )


def registers(problem: Matmul, tiles: Tiles, gpu: Gpu) -> Array:
    """A trip's weights, its part of the row, and in a loop a total and an address for each load."""
    threads = tiles.num_warps * gpu.arch.warp_size
    columns, is_int8 = tiles.block_m * tiles.block_n / threads, problem.kind == "int8"
    words = tiles.block_n * tiles.block_k * problem.rhs.bits / 32 / threads
    totals = columns * tiles.block_k * problem.dots / (4 if is_int8 else 1)
    in_loop = (tiles.block_k < problem.k) * (totals + words * 2 * 4 / VECTOR_BYTES)
    row = np.maximum(tiles.block_m * tiles.block_k / threads, VECTOR_BYTES * 8 / problem.dot_bits)
    return (
        32 + 1.15 * words + in_loop + row * (2 if problem.lhs.instructions or not is_int8 else 0.25)
    )


def _work(
    problem: Matmul, tiles: Tiles, trips: Array, gpu: Gpu, fit: Constants
) -> tuple[Work, Work, Work]:
    """For a trip, for a trip of the prologue's sweeps, and to start and end."""
    lhs, rhs, lanes = problem.lhs, problem.rhs, gpu.arch.vector_lanes
    row, threads = tiles.block_m * tiles.block_k, tiles.num_warps * gpu.arch.warp_size
    each = _BYTE_INSTRUCTIONS + (problem.kind != "int8") * _FLOAT_INSTRUCTIONS
    products = tiles.block_n * (row * each * problem.dots + tiles.block_k * rhs.instructions)
    reading = l2_clocks(lhs, tiles.block_m, problem.m, tiles.block_k, fit)
    l2 = reading + l2_clocks(rhs, tiles.block_n, problem.n, tiles.block_k, fit)
    # Threads beyond a row's vectors take other columns, and repeat the row's prologue.
    held = np.maximum(row, threads * VECTOR_BYTES * 8 / problem.dot_bits)
    quantizing = map_clocks(lhs.instructions, held, tiles, gpu)
    trip = Work(0, 0, products / lanes, l2, fit.latency_clocks + l2, prologue=quantizing)
    again = (trips > 1) * lhs.sweeps
    reducing = map_clocks(lhs.sweep_instructions, held, tiles, gpu)
    sweep = Work(0, 0, 0, again * reading, again * fit.l2_latency_clocks, prologue=reducing)
    sums = problem.dots * tiles.block_m * tiles.block_n * np.minimum(threads, tiles.block_k / 16)
    ending = fit.setup_instructions * threads + sums * COMBINING_INSTRUCTIONS
    waits = (1 + np.ceil(lhs.sweeps)) * fit.combining_clocks
    return trip, sweep, Work(0, 0, ending / lanes, 0, 0, in_turn=waits)

"""The analytical model: the time that a kernel is predicted to take with each of many tiles.

A core runs its programs in waves, and a program runs its K loop in trips. A trip is bound by the
matrix units, shared memory, instruction issue, L2, or the latency that its pipeline leaves bare.
The whole launch is bound by that, or by DRAM. Times inside a core are in clocks.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from opt_fuse.targets.cost.constants import Constants, constants_for
from opt_fuse.targets.cost.footprint import (
    SCHEDULERS,
    Footprint,
    footprint,
    has_matrix_instruction,
    held_rows,
    promotions,
)
from opt_fuse.targets.cost.movement import (
    COPIED_LOAD_SHARE,
    COPIED_STORE_SHARE,
    DESCRIPTOR_CLOCKS,
    FLATTENING_INSTRUCTIONS,
    LOADS_PER_COPY,
    Movement,
)
from opt_fuse.targets.cost.problems import WIDENING_INSTRUCTIONS, Matmul, Operand
from opt_fuse.targets.gpus import Gpu
from opt_fuse.targets.strategies import PartialSums, TileOrder, priced
from opt_fuse.targets.tiles import Array, Tiles

SHARED_BYTES_PER_CLOCK = 128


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


@dataclass(frozen=True)
class _Work:
    """Clocks that one program needs of each of a core's units, if it had the core to itself."""

    matrix: Array
    shared: Array
    vector: Array
    l2: Array
    latency: Array
    """The wait for memory, which other programs and other stages can fill."""
    in_turn: Array = 0
    """Further clocks in which the program's own units cannot overlap."""
    prologue: Array = 0
    """Issue clocks of chains of dependent instructions, which few warps cannot keep busy."""


def matrix_teraops(problem: Matmul, gpu: Gpu) -> float:
    """The peak rate of the problem's dots. A kind that the GPU lacks runs on a wider one."""
    wider = "float16" if problem.dot_bits == 8 else "float32"
    return gpu.teraops.get(problem.kind) or gpu.teraops[wider]


def estimate(problem: Matmul, tiles: Tiles, gpu: Gpu, fit: Constants | None = None) -> Estimate:
    """The problem's sizes may be arrays too, with an entry for each tile."""
    fit = fit or constants_for(gpu)
    use = footprint(problem, tiles, gpu)
    tiles_m, tiles_n = np.ceil(problem.m / tiles.block_m), np.ceil(problem.n / tiles.block_n)
    visits = problem.column_sweeps * tiles_n if problem.column_sweeps else 1
    programs = tiles_m * (1 if problem.column_sweeps else tiles_n) * problem.batch * tiles.split_k
    trips = np.ceil(problem.k / tiles.split_k / tiles.block_k)

    trip = _dot_trip(problem, tiles, use, gpu, fit)
    sweeps = problem.lhs.sweeps + problem.rhs.sweeps
    sweep = _sweep_trip(problem, tiles, gpu, fit) if sweeps else None
    ends = _start_and_end(problem, tiles, use.movement, gpu, fit)
    describing = use.movement.descriptors(problem) * DESCRIPTOR_CLOCKS

    def sweeping(resident: Array) -> Array:
        if sweep is None:
            return 0
        return trips * _clocks(sweep, resident, tiles.num_warps, fit) + _sweep_ends(sweeps, fit)

    def wave(resident: Array) -> Array:
        loop = trips * _clocks(trip, resident, tiles.num_warps, fit)
        return sweeping(resident) + visits * (loop + _clocks(ends, resident, tiles.num_warps, fit))

    on_busiest_core = np.ceil(programs / gpu.cores)
    full_waves, left = np.divmod(on_busiest_core, use.resident)
    clocks = full_waves * wave(use.resident) + (left > 0) * wave(np.maximum(left, 1))
    waves = full_waves + (left > 0)
    clocks = clocks + describing * np.where(use.movement.per_core > 0, 1, waves)
    if np.any(use.movement.flattened):
        # After a program's first tile its pipeline is full, and only the epilogue's loads wait.
        filling, full = (
            _clocks(work, use.resident, tiles.num_warps, fit)
            for work in (ends, replace(ends, latency=fit.l2_latency_clocks))
        )
        clocks = clocks - use.movement.flattened * (waves - 1) * (filling - full)
    spilled = np.maximum(use.registers / use.register_limit, 1)
    compute = clocks * spilled**fit.spill_exponent / (gpu.clock_ghz * 1e3)

    running = np.minimum(programs, use.resident * gpu.cores)
    traffic = _dram_bytes(problem, tiles, tiles_m, tiles_n, running, gpu, fit)
    moved, added = priced(PartialSums, tiles, gpu, lambda s: s.overhead(problem, tiles, gpu, fit))
    memory = dram_microseconds(traffic + moved, gpu, fit)
    launch = fit.launch_microseconds + added
    # DRAM idles until the first wave has finished its sweeps, and its first weights have arrived.
    first_wave = np.minimum(on_busiest_core, use.resident)
    opening = (describing + sweeping(first_wave) + fit.latency_clocks) / (gpu.clock_ghz * 1e3)
    total = launch + opening + smooth_max(fit.memory_overlap, compute - opening, memory)
    return Estimate(total, launch, memory, compute, on_busiest_core / use.resident, trips, use)


def dram_microseconds(traffic: Array, gpu: Gpu, fit: Constants) -> Array:
    return traffic / (gpu.terabytes_per_second * 1e6 * fit.dram_efficiency)


def smooth_max(sharpness: float, *terms: Array) -> Array:
    """The time of work that overlaps imperfectly: the sum at sharpness 1, and then the maximum."""
    return reduce(np.add, (term**sharpness for term in terms)) ** (1 / sharpness)


def _clocks(work: _Work, resident: Array, warps: Array, fit: Constants) -> Array:
    """The time in which each of `resident` programs on one core does `work` once."""
    units = smooth_max(fit.unit_overlap, work.matrix, work.shared, work.vector + work.prologue)
    # A warp issues on one scheduler, and waits for its own results.
    alone = (work.matrix + fit.stall_factor * work.vector) * np.maximum(1, SCHEDULERS / warps)
    alone = alone + work.prologue * np.maximum(1, fit.prologue_stall * SCHEDULERS / warps)
    alone = alone + fit.shared_stall * work.shared + fit.barrier_clocks + work.in_turn
    return smooth_max(fit.trip_overlap, resident * units, resident * work.l2, alone, work.latency)


def _dot_trip(problem: Matmul, tiles: Tiles, use: Footprint, gpu: Gpu, fit: Constants) -> _Work:
    arch, block_k = gpu.arch, tiles.block_k
    dot_bytes = problem.dot_bits / 8
    rows, columns = np.maximum(tiles.block_m, 16), np.maximum(tiles.block_n, 8 * use.warps_n)
    efficiency: Array = np.where(
        use.grouped, fit.group_matrix_efficiency, fit.warp_matrix_efficiency
    )
    has_matrix = has_matrix_instruction(problem, gpu)
    if not has_matrix:
        efficiency = fit.scalar_dot_efficiency
    per_clock = matrix_teraops(problem, gpu) * 1e3 / (gpu.cores * gpu.clock_ghz) * efficiency
    matrix = 2 * rows * columns * block_k * problem.dots / per_clock

    threads, movement = tiles.num_warps * arch.warp_size, use.movement
    instructions = (fit.loop_instructions + movement.flattened * FLATTENING_INSTRUCTIONS) * threads
    promoted = promotions(problem, tiles, use.grouped, gpu)
    adding = problem.group_instructions + problem.dots * promoted
    instructions = instructions + adding * rows * columns
    shared_bytes, l2, in_turn, prologue, stages_ahead = 0, 0, 0, 0, tiles.num_stages - 1
    rhs_readers = np.where(use.grouped, rows / 64, use.warps_m)
    # Dots share the registers of their left operand, but not what the instruction reads itself.
    lhs_readers = use.warps_n * np.where(use.grouped, problem.dots, 1)
    for operand, block, size, readers, matrices in (
        (problem.lhs, tiles.block_m, problem.m, lhs_readers, 1),
        (problem.rhs, tiles.block_n, problem.n, rhs_readers, problem.dots),
    ):
        block = held_rows(block, size)
        elements, loaded = block * block_k, operand.bits / 8
        copying = matrices * LOADS_PER_COPY * fit.load_instructions * threads
        loading = _load_instructions(operand, elements, fit)
        instructions = instructions + np.where(movement.copies(operand), copying, loading)
        share = np.where(movement.copies(operand), COPIED_LOAD_SHARE, 1)
        l2 = l2 + share * _l2_clocks(operand, block, size, block_k, fit)
        # Only 16-bit matrix instructions read an operand that is not contiguous along K.
        crosswise = np.logical_not(operand.along_k) * (problem.dot_bits != 16) * has_matrix
        instructions = instructions + crosswise * fit.transposing * elements * (1 + use.grouped * 3)
        if operand.instructions and operand.bits < problem.dot_bits:
            # Each warp widens what it reads, unless the instruction reads shared memory itself.
            copies = np.where(use.grouped, 1, readers)
            each = operand.instructions + (fit.widening - 1) * WIDENING_INSTRUCTIONS
            instructions = instructions + each * elements * copies
            again: Array = np.where(use.grouped, fit.restaging * dot_bytes * (1 + readers), 0)
            shared_bytes = shared_bytes + elements * (loaded * (1 + copies) + again)
            in_turn = in_turn + use.grouped * fit.restaging_clocks
        else:
            prologue = prologue + _map_clocks(operand.instructions, elements, tiles, gpu)
            again = loaded + dot_bytes if operand.instructions else 0
            reads = readers if has_matrix else readers * fit.scalar_dot_reads
            shared_bytes = shared_bytes + elements * (loaded + again + dot_bytes * reads * matrices)
        if arch.async_copy:
            stages_ahead = np.where(operand.vector_bytes < 4, 0, stages_ahead)
    if problem.promoted_after > arch.matrix_shapes[8][2]:
        # Where a warp promotes twice for one dot, the assembler makes each `wgmma` wait.
        in_turn = in_turn + matrix * (promoted * rows / (16 * use.warps_m) > 1)
    shared = fit.shared_factor * shared_bytes / SHARED_BYTES_PER_CLOCK
    # Without a pipeline, the loads and the dot take turns.
    bare = fit.latency_clocks + fit.load_drain * l2
    piped = bare / np.maximum(stages_ahead, 1) ** fit.stage_exponent
    latency = np.where(stages_ahead < 1, fit.unpipelined_factor * bare + matrix, piped)
    return _Work(matrix, shared, instructions / arch.vector_lanes, l2, latency, in_turn, prologue)


def _sweep_trip(problem: Matmul, tiles: Tiles, gpu: Gpu, fit: Constants) -> _Work:
    """The loops that reduce an operand's rows, which every program runs for itself."""
    instructions, prologue, l2, sweeps = 0.0, 0.0, 0.0, 0.0
    for operand, block, size in (
        (problem.lhs, tiles.block_m, problem.m),
        (problem.rhs, tiles.block_n, problem.n),
    ):
        block = held_rows(block, size)
        elements = block * tiles.block_k
        prologue += _map_clocks(operand.sweep_instructions, elements, tiles, gpu)
        instructions += operand.sweeps * _load_instructions(operand, elements, fit)
        l2 += operand.sweeps * _l2_clocks(operand, block, size, tiles.block_k, fit)
        sweeps += operand.sweeps
    ahead = np.maximum(tiles.num_stages - 1, 1) if gpu.arch.async_copy else 1
    latency = sweeps * fit.l2_latency_clocks / ahead
    return _Work(0, 0, instructions / gpu.arch.vector_lanes, l2, latency, prologue=prologue)


def _sweep_ends(sweeps: float, fit: Constants) -> float:
    """A sweep waits for its first load, and then for its warps to combine what they found."""
    return math.ceil(sweeps) * (fit.l2_latency_clocks + fit.combining_clocks)


def _start_and_end(
    problem: Matmul, tiles: Tiles, movement: Movement, gpu: Gpu, fit: Constants
) -> _Work:
    """Addresses and the first loads, then the epilogue and its stores."""
    outputs = tiles.block_m * tiles.block_n
    instructions = fit.setup_instructions * tiles.num_warps * gpu.arch.warp_size
    storing = fit.store_instructions * np.where(movement.copies_stores, COPIED_STORE_SHARE, 1)
    instructions = instructions + outputs * (problem.epilogue_instructions + storing)
    written = np.minimum(tiles.block_m, problem.m) * np.minimum(tiles.block_n, problem.n)
    l2 = written * problem.output_bytes / fit.l2_bytes_per_clock
    # A descriptor's store drains during the program's next tile.
    l2 = np.where(movement.copies_stores & (movement.per_core > 0), 0, l2)
    latency = fit.latency_clocks * (1 + fit.fill_factor * tiles.num_stages)
    return _Work(0, 0, instructions / gpu.arch.vector_lanes, l2, latency)


def _map_clocks(each: float, elements: Array, tiles: Tiles, gpu: Gpu) -> Array:
    """Threads that outnumber a tile's pairs of elements repeat one another's work."""
    lanes = np.maximum(elements, 2 * tiles.num_warps * gpu.arch.warp_size)
    return each * lanes / gpu.arch.vector_lanes


def _load_instructions(operand: Operand, elements: Array, fit: Constants) -> Array:
    return fit.load_instructions * elements * operand.bits / 8 / operand.vector_bytes


def _run_bytes(operand: Operand, rows: Array, block_k: Array) -> Array:
    """How many contiguous bytes a tile reads at a time."""
    elements: Array = np.where(np.asarray(operand.along_k), block_k, rows)
    return elements * operand.bits / 8


def _l2_clocks(
    operand: Operand, block: Array, size: Array, block_k: Array, fit: Constants
) -> Array:
    """Short runs of contiguous bytes waste part of each transaction."""
    rows = np.minimum(block, size)
    run = _run_bytes(operand, rows, block_k)
    moved = (rows + fit.padded_rows * (block - rows)) * block_k * operand.bits / 8
    return moved * (1 + fit.l2_run_bytes / run) / fit.l2_bytes_per_clock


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
    for operand, size, block, reads, reuse_rows in (
        (problem.lhs, problem.m, tiles.block_m, tiles_n / together_n, together_m * tiles.block_m),
        (problem.rhs, problem.n, tiles.block_n, tiles_m / together_m, problem.n),
    ):
        row_bytes = problem.k * operand.bits / 8
        missed = 1 - 1 / (1 + (np.minimum(reuse_rows, size) * row_bytes / cache) ** 2)
        waste = 1 + fit.dram_run_bytes / _run_bytes(operand, block, tiles.block_k)
        total = total + size * row_bytes * (1 + missed * (reads - 1)) * waste
    return problem.batch * total

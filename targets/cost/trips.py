"""What one program needs of a core: for a trip of each of its loops, and to start and end.

Times are in clocks.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from opt_fuse.targets.cost.constants import Constants
from opt_fuse.targets.cost.footprint import (
    SCHEDULERS,
    Footprint,
    emulates_fp8,
    has_matrix_instruction,
    held_rows,
    lone_sweep_lanes,
    promotions,
    reorders_k,
)
from opt_fuse.targets.cost.movement import (
    COPIED_LOAD_SHARE,
    COPIED_STORE_SHARE,
    FLATTENING_INSTRUCTIONS,
    LOADS_PER_COPY,
    Movement,
)
from opt_fuse.targets.cost.problems import WIDENING_INSTRUCTIONS, Matmul, Operand
from opt_fuse.targets.gpus import Gpu
from opt_fuse.targets.tiles import Array, Tiles

SHARED_BYTES_PER_CLOCK = 128
GROUP_INSTRUCTIONS = 12
"""Counted: for each thread and scale group, to load its scales and to start its sum."""
_REDUCING_INSTRUCTIONS = 40
"""Counted: for each thread, to combine a group across the warps and share out the result."""
REORDERING_INSTRUCTIONS = 1.2, 0.5
"""Counted: for each element that follows unpacked words, through shared memory and in registers."""


@dataclass(frozen=True)
class Work:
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

    def __add__(self, other: Work) -> Work:
        return Work(*map(operator.add, vars(self).values(), vars(other).values()))


def matrix_teraops(problem: Matmul, gpu: Gpu) -> float:
    """The peak rate of the problem's dots. A kind that the GPU lacks runs on a wider one."""
    if problem.kind == "float4":  # Every vendor's sheet gives twice fp8's rate.
        return 2 * matrix_teraops(replace(problem, kind="float8"), gpu)
    wider = "float16" if problem.dot_bits == 8 else "float32"
    return gpu.teraops.get(problem.kind) or gpu.teraops[wider]


def smooth_max(sharpness: float, *terms: Array) -> Array:
    """The time of work that overlaps imperfectly: the sum at sharpness 1, and then the maximum."""
    return reduce(np.add, (term**sharpness for term in terms)) ** (1 / sharpness)


def clocks_of(work: Work, resident: Array, warps: Array, fit: Constants) -> Array:
    """The time in which each of `resident` programs on one core does `work` once."""
    vector, prologue = work.vector * fit.issue_clocks, work.prologue * fit.issue_clocks
    units = smooth_max(fit.unit_overlap, work.matrix, work.shared, vector + prologue)
    # A warp issues on one scheduler, and waits for its own results.
    alone = (work.matrix + fit.stall_factor * vector) * np.maximum(1, SCHEDULERS / warps)
    alone = alone + prologue * np.maximum(1, fit.prologue_stall * SCHEDULERS / warps)
    alone = alone + fit.shared_stall * work.shared + fit.barrier_clocks + work.in_turn
    return smooth_max(fit.trip_overlap, resident * units, resident * work.l2, alone, work.latency)


@dataclass(frozen=True)
class _Side:
    """One operand of a trip, as the matrix instruction sees it."""

    operand: Operand
    block: Array
    size: Array
    is_left: Array
    readers: Array
    """How many warps, or groups of them, read each element."""
    matrices: int


def dot_trip(problem: Matmul, tiles: Tiles, use: Footprint, gpu: Gpu, fit: Constants) -> Work:
    arch, way = gpu.arch, use.multiplying
    left, right = way.turned(tiles.block_m, tiles.block_n)
    down, across = way.turned(use.warps_m, use.warps_n)
    outputs = np.maximum(left, 16) * np.maximum(right, 8 * across)
    efficiency: Array = np.where(
        use.grouped, fit.group_matrix_efficiency, fit.warp_matrix_efficiency
    )
    if not has_matrix_instruction(problem, gpu):
        efficiency = fit.scalar_dot_efficiency
    efficiency = efficiency / (1 + emulates_fp8(problem, use.grouped, gpu))
    per_clock = matrix_teraops(problem, gpu) * 1e3 / (gpu.cores * gpu.clock_ghz) * efficiency
    matrix = 2 * outputs * tiles.block_k * way.groups * problem.dots / per_clock

    looping = fit.loop_instructions + use.movement.flattened * FLATTENING_INSTRUCTIONS
    looping = looping + (problem.group_instructions > 0) * way.groups * GROUP_INSTRUCTIONS
    promoted = promotions(problem, tiles, use.grouped, gpu)
    adding = way.groups * (problem.group_instructions + problem.dots * promoted)
    instructions = looping * tiles.num_warps * arch.warp_size + adding * outputs
    # Dots share the registers of an operand, but not what the instruction reads itself.
    readers = way.turned(across, np.where(use.grouped, np.maximum(left, 16) / 64, down))
    lhs_readers = readers[0] * np.where(use.grouped, problem.dots, 1)
    is_left = np.logical_not(way.swapped)
    sides = (
        _Side(problem.lhs, tiles.block_m, problem.lhs_rows, is_left, lhs_readers, 1),
        _Side(problem.rhs, tiles.block_n, problem.n, way.swapped, readers[1], problem.dots),
    )
    work = Work(matrix, 0, instructions / arch.vector_lanes, 0, 0)
    for side in sides:
        work += _loading(side, problem, tiles, use, gpu, fit)
        work += _converting(side, problem, tiles, use, gpu, fit)
    # Where a warp promotes twice for one dot, the assembler makes each `wgmma` wait.
    is_twice = promoted * np.maximum(left, 16) / (16 * down) > 1
    waits = (problem.promoted_after > arch.matrix_shapes[8][2]) * matrix * is_twice
    # Without a pipeline, the loads and the dot take turns.
    ahead, bare = (
        stages_ahead(problem, tiles, use, gpu),
        fit.latency_clocks + fit.load_drain * work.l2,
    )
    piped = bare / np.maximum(ahead, 1) ** fit.stage_exponent
    latency = np.where(ahead < 1, fit.unpipelined_factor * bare + matrix, piped)
    return replace(work, latency=latency, in_turn=work.in_turn + waits)


def stages_ahead(problem: Matmul, tiles: Tiles, use: Footprint, gpu: Gpu) -> Array:
    """How many trips' loads are in flight while one is multiplied."""
    ahead = tiles.num_stages - 1 - (use.grouped & reorders_k(problem, use.multiplying, gpu))
    narrowest = np.minimum(problem.lhs.vector_bytes, problem.rhs.vector_bytes)
    return np.where(gpu.arch.async_copy & (narrowest < 4), 0, ahead)


def _loading(
    side: _Side, problem: Matmul, tiles: Tiles, use: Footprint, gpu: Gpu, fit: Constants
) -> Work:
    operand, groups = side.operand, use.multiplying.groups
    block, is_copied = held_rows(side.block, side.size), use.movement.copies(operand)
    elements, threads = block * tiles.block_k, tiles.num_warps * gpu.arch.warp_size
    copying = side.matrices * LOADS_PER_COPY * fit.load_instructions * threads
    # The spare rows of a tile are masked, and still take their instructions.
    is_padded = use.multiplying.pads(problem) & (not operand.instructions)
    loading = load_instructions(
        operand, np.where(is_padded, side.block * tiles.block_k, elements), fit
    )
    instructions = np.where(is_copied, copying, loading)
    # Only 16-bit matrix instructions read an operand that is not contiguous along K.
    is_transposed = problem.dot_bits != 16 and has_matrix_instruction(problem, gpu)
    crosswise = np.logical_not(operand.along_k) * is_transposed
    instructions = instructions + crosswise * fit.transposing * elements * (1 + use.grouped * 3)
    l2 = l2_clocks(operand, block, side.size, tiles.block_k * groups, fit)
    l2 = l2 * np.where(is_copied, COPIED_LOAD_SHARE, 1)
    return Work(0, 0, groups * instructions / gpu.arch.vector_lanes, l2, 0)


def _converting(
    side: _Side, problem: Matmul, tiles: Tiles, use: Footprint, gpu: Gpu, fit: Constants
) -> Work:
    """From the loaded bytes to the matrix instruction."""
    operand, way, dot_bytes = side.operand, use.multiplying, problem.dot_bits / 8
    elements, loaded = held_rows(side.block, side.size) * tiles.block_k, operand.bits / 8
    reorders, prologue = reorders_k(problem, way, gpu), 0
    if operand.instructions and operand.bits < problem.dot_bits:
        # Each warp widens what it reads, unless the instruction reads shared memory itself.
        each: Array = operand.instructions + (fit.widening - 1) * WIDENING_INSTRUCTIONS
        is_restaged = use.grouped & np.logical_not(side.is_left)
        if operand.after_unpacking is not None:
            by_pairs = operand.after_unpacking / (1 + reorders)
            each = np.where(way.from_words, fit.word_instructions + by_pairs, each)
            is_restaged |= way.from_words & np.logical_not(reorders)
        copies = np.where(use.grouped | is_restaged, 1, side.readers)
        each = each * copies
        moved = loaded * (1 + copies) + is_restaged * fit.restaging * dot_bytes * (1 + side.readers)
        in_turn = is_restaged * fit.restaging_clocks
    else:
        prologue = map_clocks(operand.instructions, elements, tiles, gpu)
        elements = side.block * tiles.block_k  # A lone row is repeated before it is read.
        reads = side.readers * (1 if has_matrix_instruction(problem, gpu) else fit.scalar_dot_reads)
        # To follow unpacked words, an operand of `wgmma` passes through registers.
        is_restaged = (use.grouped & reorders) | (operand.instructions > 0)
        moved = loaded + is_restaged * (loaded + dot_bytes) + dot_bytes * reads * side.matrices
        each = reorders * np.where(use.grouped, *REORDERING_INSTRUCTIONS) * side.readers
        each = each + emulates_fp8(problem, use.grouped, gpu) * fit.emulation_instructions * reads
        in_turn = is_restaged * 2 * fit.barrier_clocks
        if operand.instructions:
            # A lone row is too narrow to be loaded ahead, and is stored again for each spare row.
            is_lone = side.size == 1
            # Each warp also moves each computed element that it reads into the order of the words.
            each = each + (reorders & np.logical_not(use.grouped)) * reads
            each, in_turn = each + is_lone, in_turn + is_lone * fit.l2_latency_clocks / way.groups
            reducing = _REDUCING_INSTRUCTIONS * tiles.num_warps * gpu.arch.warp_size
            prologue = prologue + operand.reduces_groups * reducing / gpu.arch.vector_lanes
            in_turn = in_turn + (0.5 + operand.reduces_groups) * fit.combining_clocks
    shared = fit.shared_factor * moved * elements / SHARED_BYTES_PER_CLOCK
    vector = each * elements / gpu.arch.vector_lanes
    return Work(0, *(way.groups * part for part in (shared, vector, 0, 0, in_turn, prologue)))


def sweep_lanes(problem: Matmul, tiles: Tiles, gpu: Gpu) -> Array:
    if problem.rhs.sweeps:
        return tiles.block_k
    lone = np.minimum(lone_sweep_lanes(tiles, gpu), np.maximum(problem.k, tiles.block_k))
    return np.where(problem.lhs_rows == 1, lone, tiles.block_k)


def sweep_trip(problem: Matmul, tiles: Tiles, gpu: Gpu, fit: Constants) -> Work:
    """The loops that reduce an operand's rows, which every program runs for itself."""
    depth = sweep_lanes(problem, tiles, gpu)
    instructions, prologue, l2, sweeps = 0.0, 0.0, 0.0, 0.0
    for operand, block, size in (
        (problem.lhs, tiles.block_m, problem.lhs_rows),
        (problem.rhs, tiles.block_n, problem.n),
    ):
        block = held_rows(block, size)
        elements = block * depth
        prologue += map_clocks(operand.sweep_instructions, elements, tiles, gpu)
        instructions += operand.sweeps * load_instructions(operand, elements, fit)
        l2 += operand.sweeps * l2_clocks(operand, block, size, depth, fit)
        sweeps += operand.sweeps
    ahead = np.maximum(tiles.num_stages - 1, 1) if gpu.arch.async_copy else 1
    latency = sweeps * fit.l2_latency_clocks / ahead
    return Work(0, 0, instructions / gpu.arch.vector_lanes, l2, latency, prologue=prologue)


def sweep_ends(sweeps: float, fit: Constants) -> float:
    """A sweep waits for its first load, and then for its warps to combine what they found."""
    return math.ceil(sweeps) * (fit.l2_latency_clocks + fit.combining_clocks)


def start_and_end(
    problem: Matmul, tiles: Tiles, movement: Movement, gpu: Gpu, fit: Constants
) -> Work:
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
    return Work(0, 0, instructions / gpu.arch.vector_lanes, l2, latency)


def map_clocks(each: float, elements: Array, tiles: Tiles, gpu: Gpu) -> Array:
    """Threads that outnumber a tile's pairs of elements repeat one another's work."""
    lanes = np.maximum(elements, 2 * tiles.num_warps * gpu.arch.warp_size)
    return each * lanes / gpu.arch.vector_lanes


def load_instructions(operand: Operand, elements: Array, fit: Constants) -> Array:
    return fit.load_instructions * elements * operand.bits / 8 / operand.vector_bytes


def run_bytes(operand: Operand, rows: Array, block_k: Array) -> Array:
    """How many contiguous bytes a tile reads at a time."""
    elements: Array = np.where(np.asarray(operand.along_k), block_k, rows)
    return elements * operand.bits / 8


def l2_clocks(operand: Operand, block: Array, size: Array, block_k: Array, fit: Constants) -> Array:
    """Short runs of contiguous bytes waste part of each transaction."""
    rows = np.minimum(block, size)
    run = run_bytes(operand, rows, block_k)
    moved = (rows + fit.padded_rows * (block - rows)) * block_k * operand.bits / 8
    return moved * (1 + fit.l2_run_bytes / run) / fit.l2_bytes_per_clock

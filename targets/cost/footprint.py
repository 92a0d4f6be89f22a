"""What a tile takes of a core, estimated before it is compiled, for many tiles at once."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from opt_fuse.targets.arithmetic import arithmetic_of
from opt_fuse.targets.cost.movement import Movement
from opt_fuse.targets.cost.multiplying import Multiplying
from opt_fuse.targets.cost.problems import Matmul, Operand
from opt_fuse.targets.gpus import Gpu
from opt_fuse.targets.tiles import Array, Tile, Tiles

SCHEDULERS = 4
"""A core issues from this many warps at once, on every architecture in the table."""


@dataclass(frozen=True)
class Footprint:
    """How a program lays its warps over a tile, and the resources that follow."""

    grouped: Array
    """Whether groups of warps issue the full-rate matrix instruction, as with `wgmma`."""
    warps_m: Array
    warps_n: Array
    buffers: Array
    """How many K tiles of the operands are in shared memory at once."""
    shared_bytes: Array
    registers: Array
    """What a thread would need in order not to spill."""
    register_limit: Array
    resident: Array
    """How many programs share a core."""
    movement: Movement = Movement()
    multiplying: Multiplying = Multiplying()


def footprint(problem: Matmul, tiles: Tiles, gpu: Gpu) -> Footprint:
    arch, lhs, rhs = gpu.arch, problem.lhs, problem.rhs
    block_m, block_n, block_k, warps = tiles.block_m, tiles.block_n, tiles.block_k, tiles.num_warps
    threads = warps * arch.warp_size
    dot_bytes = problem.dot_bits / 8
    has_matrix = has_matrix_instruction(problem, gpu)

    way, movement = Multiplying.of(tiles, gpu), Movement.of(problem, tiles, gpu)
    left, right = way.turned(block_m, block_n)
    is_too_precise = problem.is_precise_fp8 and gpu.arch.imprecise_fp8_terms > 0
    has_groups = has_matrix and not is_too_precise and problem.kind not in arch.warp_level_kinds
    grouped = is_grouped(left, warps, gpu) & has_groups
    square = np.exp2(np.ceil(np.log2(warps * left / right) / 2))
    down = np.clip(np.where(grouped, warps, square), 1, np.clip(left / 16, 1, warps))
    warps_m, warps_n = way.turned(down, warps / down)

    # `wgmma` needs one more buffer, for the K tile that it is reading, if it reads what was loaded.
    reorders = reorders_k(problem, way, gpu)
    buffers = np.maximum(1, tiles.num_stages - np.where(grouped, reorders, 1))
    is_padded = way.pads(problem) & (not lhs.instructions)
    lhs_rows = np.where(is_padded, block_m, held_rows(block_m, problem.lhs_rows))
    shared_bytes, sides = 0, ((lhs, lhs_rows), (rhs, held_rows(block_n, problem.n)))
    for operand, rows in sides:
        loaded = buffers * way.groups * operand.bits / 8
        # What a prologue computes is written back to shared memory, in the dot's type.
        staged = np.where(way.unpacks(operand) & reorders, 0, dot_bytes)
        if not operand.instructions:
            loaded = loaded + (grouped & reorders) * dot_bytes
        elif arch.async_copy:
            loaded = loaded + staged
        else:
            loaded = np.where(way.unpacks(operand), staged, np.maximum(loaded, staged))
        shared_bytes = shared_bytes + rows * block_k * loaded
    shared_bytes = shared_bytes + movement.bytes_beside_pipeline(problem, tiles)
    # The epilogue changes the product's layout through the same memory.
    shared_bytes = np.maximum(shared_bytes, np.minimum(block_m * block_n * 2, 32768))

    accumulator = np.maximum(left, 16) * right / threads * max(1, dot_bytes / 4)
    # A sum that is scaled or promoted on each trip is held apart first. From tensor memory, those
    # of all the dots are read at once.
    apart = (problem.group_instructions > 0) | (promotions(problem, tiles, grouped, gpu) > 0)
    apart = apart * (problem.dots if arch.accumulator_columns else 1)
    registers = 32 + accumulator * (problem.dots + apart)
    fragments = (block_m / warps_m + block_n / warps_n) * dot_bytes / 4 / arch.warp_size
    held_k = np.minimum(block_k, 64 / dot_bytes) if arch.async_copy else block_k
    registers = registers + np.where(grouped, 0, fragments * held_k)
    for operand, rows in sides:
        elements = rows * block_k / threads
        each = _registers_per_element(operand, movement.copies(operand), way.groups, gpu)
        registers = registers + elements * each
    limit = np.minimum(arch.thread_registers, arch.core_registers / threads)
    resident = resident_programs(gpu, np.minimum(registers, limit), shared_bytes, warps)
    if arch.accumulator_columns:
        # A flattened loop fills one accumulator while the epilogue reads another.
        columns = right * np.ceil(left / 128) * problem.dots * (1 + movement.flattened)
        resident = np.where(
            grouped, np.clip(arch.accumulator_columns // columns, 1, resident), resident
        )
    resident = np.where(movement.per_core > 0, np.minimum(resident, movement.per_core), resident)
    return Footprint(
        grouped, warps_m, warps_n, buffers, shared_bytes, registers, limit, resident, movement, way
    )


def reorders_k(problem: Matmul, way: Multiplying, gpu: Gpu) -> Array:
    """Whether words are unpacked by the threads that multiply them, with K in another order."""
    is_in_pairs = arithmetic_of(gpu).masks_halves and problem.dot_bits == 16
    return (way.unpacks(problem.lhs) | way.unpacks(problem.rhs)) & is_in_pairs


def emulates_fp8(problem: Matmul, grouped: Array, gpu: Gpu) -> Array:
    """Where only `wgmma` multiplies fp8, the older instruction gets its operands as f16."""
    return np.logical_not(grouped) & (problem.kind == "float8" and gpu.arch.imprecise_fp8_terms > 0)


def promotions(problem: Matmul, tiles: Tiles, grouped: Array, gpu: Gpu) -> Array:
    """How often a trip adds a sum of fp8 products to the rest, to keep the total in f32."""
    if not (problem.promoted_after and gpu.arch.imprecise_fp8_terms):
        return 0
    terms = max(problem.promoted_after, gpu.arch.matrix_shapes[8][2])
    return grouped * np.ceil(tiles.block_k / terms)


def is_grouped(rows: Array, warps: Array, gpu: Gpu) -> Array:
    """Whether a left operand of so many rows gets the instruction of a group of warps."""
    return (rows >= 64) & (warps >= gpu.arch.matrix_warps) & (gpu.arch.matrix_warps > 1)


def lone_sweep_lanes(tiles: Tile | Tiles, gpu: Gpu) -> Array:
    """How much of a lone row a prologue reduces in a trip. A K tile would leave threads idle."""
    return np.maximum(tiles.block_k, 32 * tiles.num_warps * gpu.arch.warp_size)


def held_rows(block: Array, size: Array) -> Array:
    """The rows of an operand that a program loads. A lone row is not padded until the dot."""
    return np.where(size == 1, 1, block)


def has_matrix_instruction(problem: Matmul, gpu: Gpu) -> bool:
    """Whether the dot runs on the matrix units, if need be after widening its operands."""
    return problem.kind != "float32" or gpu.arch.float32_matrix


def _registers_per_element(operand: Operand, is_copied: Array, groups: Array, gpu: Gpu) -> Array:
    """Addresses, values on their way to shared memory, and a prologue's temporaries."""
    addresses = np.where(is_copied, 0, 2 * operand.bits / 8 / operand.vector_bytes)
    staged = np.logical_or(operand.vector_bytes < 4, not gpu.arch.async_copy)
    values = staged * np.maximum(operand.bits / 32, operand.bits / 8 / operand.vector_bytes / 4)
    temporaries = np.minimum(operand.instructions / 4, 1.5) if operand.instructions else 0
    return groups * (addresses + values) + temporaries + (operand.sweeps > 0) * 0.5


def resident_programs(gpu: Gpu, registers: Array, shared_bytes: Array, warps: Array) -> Array:
    """How many programs fit on a core at once. One that does not fit at all counts as one."""
    arch = gpu.arch
    warp_registers = np.ceil(np.maximum(registers, 1) / 8) * 8 * arch.warp_size
    by_registers = arch.core_registers / SCHEDULERS // warp_registers * SCHEDULERS // warps
    reserved = arch.core_shared_bytes - arch.shared_bytes
    by_shared = arch.core_shared_bytes // np.maximum(shared_bytes + reserved, 1)
    by_slots = np.minimum(arch.core_warps // warps, arch.core_programs)
    return np.maximum(1, np.minimum(np.minimum(by_registers, by_shared), by_slots))


def occupancy(gpu: Gpu, registers: int, shared_bytes: int, num_warps: int) -> float:
    """The share of a core's warps that a compiled kernel can keep resident."""
    programs = resident_programs(gpu, registers, shared_bytes, num_warps)
    return float(programs * num_warps / gpu.arch.core_warps)

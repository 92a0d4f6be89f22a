"""The matrix units: `mma` and `wgmma`, and the loads and stores of their fragments.

In a fragment, lane 4g + q of a warp holds row g, and the registers take turns between it and row
g + 8. Each register holds the q-th of four equal pieces of its stretch of the row.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from opt_fuse.runtime.emulator import floats
from opt_fuse.runtime.emulator.errors import EmulationError, UnknownInstruction
from opt_fuse.runtime.emulator.floats import Array
from opt_fuse.runtime.emulator.ptx.syntax import (
    Instruction,
    Operand,
    bits_of,
    parts_of,
    registers_in,
)
from opt_fuse.runtime.emulator.ptx.table import instruction
from opt_fuse.runtime.emulator.ptx.threads import FLOAT_TYPES, WARP, Threads, dtype_of

_GROUP = 4 * WARP
_INPUT = r"(b?f16|tf32|e4m3|e5m2|[su]8|f64)"
_TOTAL = r"(f16|f32|s32|f64)"
_ALIGNED = "sync aligned"
_SWIZZLE_BYTES = (16, 128, 64, 32)
"""The length of a row of the swizzled pattern, by the top two bits of a matrix descriptor."""


def _whole_groups(threads: Threads, size: int) -> Array:
    active = threads.active()
    if len(active) % size or (active[::size] % size).any():
        raise EmulationError(f"only some of the {size} threads that it needs run it")
    return active


def _row_givers(active: Array, matrices: int) -> Array:
    """Lanes 8i to 8i + 7 give the addresses of the rows of matrix i."""
    return active.reshape(-1, WARP)[:, : 8 * matrices].ravel()


def _transposed(op: Instruction, words: Array) -> Array:
    """8 × 8 matrices of 16-bit elements, transposed if the instruction says so."""
    elements = np.ascontiguousarray(words).view(np.uint16).reshape(-1, 8, 8)
    return np.ascontiguousarray(elements.swapaxes(1, 2) if "trans" in op.modifiers else elements)


_FRAGMENTS = f"{_ALIGNED} m8n8 x[124] trans shared(::cta)?"


@instruction("ldmatrix", "b16", _FRAGMENTS, together=WARP)
def _load_matrix(threads: Threads, op: Instruction) -> None:
    results, active = parts_of(op.operands[0]), _whole_groups(threads, WARP)
    access = threads.in_shared(op.operands[1], _row_givers(active, len(results)), 16)
    words = _transposed(op, threads.shared.read(access)).view(np.uint32)
    table = words.reshape(-1, len(results), WARP).swapaxes(1, 2).reshape(len(active), -1)
    threads.put_table(results, table, active)


@instruction("stmatrix", "b16", _FRAGMENTS, together=WARP)
def _store_matrix(threads: Threads, op: Instruction) -> None:
    sources, active = parts_of(op.operands[1]), _whole_groups(threads, WARP)
    words = threads.table(sources, 32, active).reshape(-1, WARP, len(sources)).swapaxes(1, 2)
    access = threads.in_shared(op.operands[0], _row_givers(active, len(sources)), 16)
    threads.shared.write(access, _transposed(op, words).view(np.uint8).reshape(-1, 16))


@instruction("movmatrix", "b16", f"{_ALIGNED} m8n8 trans", together=WARP)
def _transpose_matrix(threads: Threads, op: Instruction) -> None:
    active = _whole_groups(threads, WARP)
    words = _transposed(op, threads.table(op.operands[1:], 32, active)).view(np.uint32)
    threads.put_table(op.operands[:1], words.reshape(-1, 1), active)


def _numbers(raw: Array, type_: str) -> Array:
    """The elements along the last axis. The units ignore the low 13 bits of a tf32."""
    raw = np.ascontiguousarray(raw)
    if type_ == "tf32":
        return floats.decode(raw.view(np.uint32) >> 13 << 13, floats.F32)
    elements = raw.view(dtype_of(type_))
    kind = FLOAT_TYPES.get(type_)
    return floats.decode(elements, kind) if kind else elements.astype(np.float64)


def _fragment(threads: Threads, operand: Operand, type_: str, rows: int, active: Array) -> Array:
    """Warps × rows × K."""
    table = threads.table(parts_of(operand), max(32, bits_of(type_)), active)
    pieces = table.reshape(len(active) // WARP, 8, 4, -1, rows // 8).transpose(0, 4, 1, 3, 2)
    return _numbers(pieces.reshape(len(pieces), rows, -1), type_)


def _accumulate(
    threads: Threads, op: Instruction, products: Array, before: Array, active: Array
) -> None:
    """Add warps × rows × columns of products to each thread's numbers, and write the result."""
    warps, rows, _ = products.shape
    by_lane = products.reshape(warps, rows // 8, 8, -1, 4, 2).transpose(0, 2, 4, 3, 1, 5)
    total = by_lane.reshape(len(active), -1) + before
    if op.types[0] == "s32":
        total = total.clip(-(2**31), 2**31 - 1) if "satfinite" in op.modifiers else total
        table = total.astype(np.int64).astype(np.uint32)
    else:
        kind = FLOAT_TYPES[op.types[0]]
        table = floats.encode(total, kind)
        if threads.settings.truncate_dots:
            overflows = np.isinf(floats.decode(table, kind))
            table = np.where(overflows, table, floats.encode(total, kind, "zero"))
    table = np.ascontiguousarray(table).view(f"u{max(4, table.itemsize)}")
    threads.put_table(parts_of(op.operands[0]), table, active)


def _totals(threads: Threads, operand: Operand, type_: str, active: Array) -> Array:
    return _numbers(threads.table(parts_of(operand), max(32, bits_of(type_)), active), type_)


@instruction(
    "mma",
    rf"{_TOTAL}\.{_INPUT}\.{_INPUT}\.{_TOTAL}",
    rf"{_ALIGNED} m16n8k\d+ row col satfinite",
    WARP,
)
@instruction(
    "mma",
    r"f64(\.f64){3}|s32\.[su]8\.[su]8\.s32",
    f"{_ALIGNED} m8n8k(4|16) row col satfinite",
    WARP,
)
def _multiply(threads: Threads, op: Instruction) -> None:
    active, rows = _whole_groups(threads, WARP), 16 if ".m16" in op.opcode else 8
    a = _fragment(threads, op.operands[1], op.types[1], rows, active)
    b = _fragment(threads, op.operands[2], op.types[2], 8, active)
    before = _totals(threads, op.operands[3], op.types[3], active)
    _accumulate(threads, op, a @ b.swapaxes(1, 2), before, active)


def _described(
    threads: Threads, operand: Operand, type_: str, owners: Array, transposed: bool
) -> Array:
    """Groups × rows × K, from shared memory. `owners` has a thread that reads each row."""
    descriptor = threads.gather(threads.bits(operand, 64), owners[:, 0]).astype(np.int64)
    if (descriptor >> 49 & 7).any():
        raise UnknownInstruction("a matrix descriptor with a base offset is not emulated")
    start, leading, stride = ((descriptor[:, None, None] >> at & 0x3FFF) << 4 for at in (0, 16, 32))
    pitch = np.take(_SWIZZLE_BYTES, descriptor >> 62 & 3)[:, None, None]
    rows = owners.shape[1]
    if transposed:  # A line of memory runs along the rows, and there are 16 lines.
        line, byte = np.arange(16)[:, None], np.arange(0, 2 * rows, 16)
        readers = owners[:, None, ::8]
        leading, stride = np.where(pitch == 16, (stride, leading), (leading, stride))
    else:
        line, byte, readers = np.arange(rows)[:, None], np.arange(0, 32, 16), owners[:, :, None]
    offsets = start + line // 8 * stride + line % 8 * pitch + byte // pitch * leading + byte % pitch
    offsets ^= (offsets >> 7 & pitch // 16 - 1) << 4
    readers = np.broadcast_to(readers, offsets.shape).ravel()
    access = threads.shared.locate(readers // WARP, offsets.ravel(), 16)
    threads.dots.add(access, readers, writes=False)
    tile = _numbers(threads.shared.start_read(access).reshape(len(owners), len(line), -1), type_)
    return tile.swapaxes(1, 2) if transposed else tile


@instruction(
    "wgmma.mma_async",
    rf"{_TOTAL}\.{_INPUT}\.{_INPUT}",
    rf"{_ALIGNED} m64n\d+k\d+ satfinite",
    _GROUP,
)
def _multiply_in_group(threads: Threads, op: Instruction) -> None:
    totals, left, right, keeps, *flags = op.operands
    active = _whole_groups(threads, _GROUP)
    leaders, columns = active[::_GROUP, None], int(re.findall(r"\.m64n(\d+)", op.opcode)[0])
    signs: Sequence[int] = [threads.uniform(each) for each in flags[:2]]
    transposes = [False, False, *(bool(threads.uniform(each)) for each in flags[2:])]
    if isinstance(left, tuple):
        a = _fragment(threads, left, op.types[1], 16, active).reshape(len(leaders), 64, -1)
    else:
        owners = leaders + np.arange(64) // 16 * WARP
        a = _described(threads, left, op.types[1], owners, transposes[-2])
    # Every warp reads all of the right operand. Sharing its rows out finds the same races.
    owners = leaders + np.arange(columns) * 4 // columns * WARP
    b = _described(threads, right, op.types[2], owners, transposes[-1])
    products = (a @ b.swapaxes(1, 2)).reshape(-1, 16, columns) * np.prod(signs)
    kept = threads.gather(threads.bits(keeps, 1), active)[:, None]
    before = np.where(kept, _totals(threads, totals, op.types[0], active), 0)
    _accumulate(threads, op, products, before, active)
    threads.pending.add(registers_in(totals), threads.mask)


@instruction("wgmma.fence", modifiers=_ALIGNED, together=_GROUP)
def _fence(threads: Threads, op: Instruction) -> None:
    """It orders accesses to registers, which are never out of order here."""


@instruction("wgmma.commit_group", modifiers=_ALIGNED, together=_GROUP)
def _commit(threads: Threads, op: Instruction) -> None:
    threads.dots.committed[threads.active()] += 1


@instruction("wgmma.wait_group", modifiers=_ALIGNED, together=_GROUP)
def _wait(threads: Threads, op: Instruction) -> None:
    threads.dots.wait(threads.active(), threads.uniform(op.operands[0]), threads.shared)
    threads.pending.forget_completed()

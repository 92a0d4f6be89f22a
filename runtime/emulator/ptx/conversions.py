"""`cvt`, between every kind of number."""

from __future__ import annotations

import numpy as np

from opt_fuse.runtime.emulator import floats
from opt_fuse.runtime.emulator.floats import Array
from opt_fuse.runtime.emulator.ptx.reals import ROUNDINGS, encode_result, rounding_of
from opt_fuse.runtime.emulator.ptx.syntax import Instruction, bits_of
from opt_fuse.runtime.emulator.ptx.table import instruction
from opt_fuse.runtime.emulator.ptx.threads import FLOAT_TYPES, Threads, dtype_of

_INTEGER = r"[su](8|16|32|64)"
_FLOAT = r"(f32|f64|(b?f16|e4m3|e5m2)(x2)?)"
_TO_WHOLE = "rni rzi rmi rpi"


def _saturated(value: Array, dtype: np.dtype[np.integer]) -> Array:
    limits, own = np.iinfo(dtype), np.iinfo(value.dtype)
    return value.clip(max(limits.min, own.min), min(limits.max, own.max)).astype(dtype)


@instruction("cvt", rf"{_INTEGER}\.{_INTEGER}", "sat")
def _between_integers(threads: Threads, op: Instruction) -> None:
    value, to = threads.integers(op.operands[1], op.types[1]), dtype_of(op.types[0])
    threads.put(op.operands[0], _saturated(value, to) if op.modifiers else value.astype(to))


@instruction("cvt.pack.sat", r"[su]16\.s32|[su][248]\.s32\.b32")
def _pack_integers(threads: Threads, op: Instruction) -> None:
    """The second source goes lowest, the first above it, and the third fills the rest."""
    width = bits_of(op.types[0])
    low = -(1 << width - 1) if op.types[0][0] == "s" else 0
    ones = (1 << width) - 1
    a, b = (threads.integers(x, "s32").clip(low, low + ones) & ones for x in op.operands[1:3])
    packed = a << width | b
    for rest in op.operands[3:]:
        packed = packed | threads.integers(rest, "s32") << 2 * width
    threads.put(op.operands[0], packed)


def _read_floats(threads: Threads, op: Instruction) -> list[Array]:
    """Lowest first. Of two sources, the first goes to the upper half."""
    numbers = [x for each in op.operands[:0:-1] for x in threads.numbers(each, op.types[1])]
    if "ftz" in op.modifiers and op.types[1] == "f32":
        numbers = [floats.flush(each, floats.F32) for each in numbers]
    for modifier in op.modifiers & set(_TO_WHOLE.split()):
        numbers = [floats.TO_WHOLE[ROUNDINGS[modifier[:2]]](each) for each in numbers]
    return numbers


def _write_floats(threads: Threads, op: Instruction, numbers: list[Array]) -> None:
    kind = FLOAT_TYPES[op.types[0].removesuffix("x2")]
    flushes = "ftz" in op.modifiers and op.types[0] == "f32"
    threads.put(op.operands[0], encode_result(op, numbers, kind, flushes))


@instruction("cvt", rf"{_FLOAT}\.{_FLOAT}", f"rn rz rm rp {_TO_WHOLE} ftz sat satfinite relu")
def _between_floats(threads: Threads, op: Instruction) -> None:
    _write_floats(threads, op, _read_floats(threads, op))


@instruction("cvt", rf"(b?f16|f32|f64)\.{_INTEGER}", "rn rz rm rp ftz sat")
def _from_integer(threads: Threads, op: Instruction) -> None:
    value = threads.integers(op.operands[1], op.types[1])
    number = floats.from_integer(value, FLOAT_TYPES[op.types[0]], rounding_of(op))
    _write_floats(threads, op, [number])


@instruction("cvt", rf"{_INTEGER}\.(b?f16|f32|f64)", f"{_TO_WHOLE} ftz sat")
def _to_integer(threads: Threads, op: Instruction) -> None:
    (whole,), to = _read_floats(threads, op), dtype_of(op.types[0])
    value = floats.to_integer(whole, to)
    if op.types[1] == "f64" or to.itemsize == 8:  # Here NaN sets the top bit alone.
        top = threads.bits(1 << 8 * to.itemsize - 1, 8 * to.itemsize).view(to)
        value = np.where(np.isnan(whole), top, value)
    threads.put(op.operands[0], value)


def round_to_tf32(codes: Array, ties_away: bool = False) -> Array:
    """f32 codes, rounded to 10 bits of fraction."""
    half = 0x1000 if ties_away else 0xFFF + (codes >> 13 & 1)
    nearest: Array = codes + half
    return np.where(codes & 0x7FFFFFFF > 0x7F800000, 0x7FFFE000, nearest >> 13 << 13)


@instruction("cvt.rna cvt.rn cvt.rz", r"tf32\.f32")
def _to_tf32(threads: Threads, op: Instruction) -> None:
    codes: Array = floats.encode(threads.numbers(op.operands[1], "f32")[0], floats.F32)
    if "rz" not in op.modifiers:
        codes = round_to_tf32(codes, ties_away="rna" in op.modifiers)
    threads.put(op.operands[0], codes >> 13 << 13)

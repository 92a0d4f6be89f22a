"""Scalar ops on a target whose compiled code does not give the result of the neutral table."""

from __future__ import annotations

import re

import numpy as np

from opt_fuse.dialects_ext.numerics.conversions import (
    Array,
    integer_to_float,
    round_float,
    signed,
    unsigned,
    widen,
    with_ptx_nan,
)
from opt_fuse.dialects_ext.numerics.f16_overflow import LARGEST, SATURATES, may_overflow
from opt_fuse.dialects_ext.numerics.formats import BF16, F16, F32
from opt_fuse.dialects_ext.numerics.library_calls import Function, function_name
from opt_fuse.runtime.evaluator.code import Instruction

_CALLS_TO_INTEGER = re.compile(r"llrint|llround|(float|double)2\w+_r[nzud]")


def on_target(inst: Instruction, neutral: Function) -> Function:
    """What a scalar op computes on the kernel's target, given what it computes on none."""
    name, result, deviations = inst.name, inst.type.format, inst.deviations
    operands = [type_.format for type_ in inst.operand_types]
    if name in ("arith.sitofp", "arith.uitofp") and result is BF16 and deviations.bf16_by_f32:
        read = signed if name == "arith.sitofp" else unsigned
        return lambda x: round_float(integer_to_float(read(x), F32), BF16)
    to_fp8 = name == "tt.fp_to_fp" and result.bits == 8
    if to_fp8 and operands[0] is F32 and deviations.fp8_by_truncated_f16:
        return lambda x: neutral(round_float(x, F16, "rz"))
    # PTX converts to a byte by way of an i16, whose low byte is 0 for NaN, as in the neutral table.
    if deviations.ptx_nan and result.bits > 8 and _converts_to_integer(inst):
        return lambda x: with_ptx_nan(x, neutral(x))
    saturates = inst.attributes.get(SATURATES, inst.is_beside_fp8)
    if saturates and deviations.f16_overflow_mode and may_overflow(name, operands, result):
        return lambda *xs: _saturated(name, xs, neutral(*xs))
    return neutral


def _converts_to_integer(inst: Instruction) -> bool:
    call = _CALLS_TO_INTEGER.fullmatch(function_name(inst.attributes.get("symbol", "")))
    return inst.name in ("arith.fptosi", "arith.fptoui") or bool(call)


def _saturated(name: str, operands: tuple[Array, ...], result: Array) -> Array:
    """An infinity stays where it is exact: from an infinite operand, or at a pole as in `1 / 0`."""
    overflowed = np.isinf(result)
    for operand in map(widen, (each for each in operands if each.dtype.kind not in "iub")):
        overflowed = overflowed & np.isfinite(operand) & ((operand != 0) | (name == "math.fma"))
    return np.where(overflowed, np.copysign(np.float16(LARGEST), result), result)

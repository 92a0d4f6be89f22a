"""Makes each f16 op on AMD overflow as it did in the kernel that it came from."""

from __future__ import annotations

import math

from opt_fuse.dialects_ext.attributes import FloatPredicate, rounds_to_nearest_even
from opt_fuse.dialects_ext.bindings import erase, ir, walk
from opt_fuse.dialects_ext.builder import build, constant, get_attribute, get_attributes, shaped
from opt_fuse.dialects_ext.numerics.f16_overflow import (
    LARGEST,
    OVERFLOWS_FROM,
    SATURATES,
    converts_to_fp8,
)
from opt_fuse.dialects_ext.numerics.formats import F32, F64, I1, format_of, shape_of
from opt_fuse.targets.gpus import Gpu


def settle_f16_overflow(kernel: ir.Operation, gpu: Gpu) -> None:
    """Drop each `fuse.saturates`, and spell it out where the kernel's mode says otherwise."""
    marked = [op for op in walk(kernel) if SATURATES in op.attributes]
    mode = bool(marked) and converts_to_fp8(kernel)
    for op in marked:
        saturates = get_attribute(op, SATURATES)
        del op.attributes[SATURATES]
        is_nearest = rounds_to_nearest_even(get_attributes(op))  # Towards zero never overflows.
        if gpu.arch.backend != "hip" or saturates == mode or not is_nearest:
            continue
        with ir.InsertionPoint(op), op.location:
            wide = _unrounded(op)
            limited = _clamped(wide) if saturates else _overflowed(wide)
            op.result.replace_all_uses_with(build("arith.truncf", [limited], op.result.type))
        erase(op)


def _unrounded(op: ir.Operation) -> ir.Value:
    """The op's result in a format so wide that rounding it again gives the same f16."""
    first = op.operands[0]
    if op.name in ("arith.truncf", "tt.fp_to_fp") and format_of(first.type).bits >= 32:
        return first
    type_ = shaped(shape_of(first.type), (F64 if op.name == "math.fma" else F32).type)
    operands = [
        build("arith.extf", [value], type_) if format_of(value.type).is_float else value
        for value in op.operands
    ]
    return operands[0] if op.name == "tt.fp_to_fp" else build(op.name, operands, type_)


def _where_magnitude(value: ir.Value, predicate: FloatPredicate, limit: float) -> ir.Value:
    operands = [build("math.absf", [value], value.type), constant(limit, value.type)]
    mask = shaped(shape_of(value.type), I1.type)
    return build("arith.cmpf", operands, mask, predicate=predicate)


def _overflowed(value: ir.Value) -> ir.Value:
    """Make a value that overflows infinite already: the saturating mode keeps an infinity."""
    infinite = build("arith.mulf", [value, constant(math.inf, value.type)], value.type)
    too_large = _where_magnitude(value, FloatPredicate.OGE, OVERFLOWS_FROM)
    return build("arith.select", [too_large, infinite, value], value.type)


def _clamped(value: ir.Value) -> ir.Value:
    clamped = build("arith.maximumf", [value, constant(-LARGEST, value.type)], value.type)
    clamped = build("arith.minimumf", [clamped, constant(LARGEST, value.type)], value.type)
    is_infinite = _where_magnitude(value, FloatPredicate.OEQ, math.inf)
    return build("arith.select", [is_infinite, value, clamped], value.type)

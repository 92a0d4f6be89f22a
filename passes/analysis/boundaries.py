"""Values that one kernel stored and the next loaded, and ops that a compiler may remove."""

from __future__ import annotations

import math

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.expr import Const, Dot, Expr, Gather, Op, Reduce
from opt_fuse.dialects_ext.numerics.formats import BF16, F32, Format
from opt_fuse.dialects_ext.numerics.library_calls import function_name, is_fence
from opt_fuse.dialects_ext.numerics.scalar_ops import STORED

_FROM_INTEGER = ("arith.sitofp", "arith.uitofp")
_TO_WHOLE = ("floor", "ceil", "trunc", "round", "roundeven", "rint", "nearbyint")
_EXTREMES = ("arith.maximumf", "arith.maxnumf", "arith.minimumf", "arith.minnumf")
_NEVER_ROUND = (*_EXTREMES, "arith.select", "arith.extf", "arith.negf", "math.absf", "tt.clampf")
_NEUTRAL = {"arith.addf": 0, "arith.subf": 0, "arith.mulf": 1, "arith.divf": 1}


def stored(value: Expr) -> Expr:
    """`value` as another kernel loads it. No later op may be combined with its last rounding."""
    return value if _is_settled(value) else expr.op(STORED, [value])


def is_boundary(node: Expr) -> bool:
    """Whether this is a `stored` value, or the fence that was emitted for one."""
    return isinstance(node, Op) and (node.name == STORED or is_fence(node.symbol))


def _is_settled(value: Expr) -> bool:
    """Whether a value is known to hold no rounding that a compiler could merge into its user."""
    pending, seen = [value], {value}
    while pending:
        node = pending.pop()
        if not node.format.is_float or not node.children or is_boundary(node):
            continue
        if node.format.bits <= 16:
            continue  # Only contraction, which is off, would skip this rounding.
        if expr.is_ordered(node):
            return False  # Triton would start a dot's sum from what is added to it.
        if isinstance(node, Dot) or (isinstance(node, Reduce) and node.combiner == "arith.addf"):
            continue  # It is free to round in any order.
        if isinstance(node, Op) and node.name not in _NEVER_ROUND:
            if not _ends_rounding(node):
                return False
            continue
        if isinstance(node, Op) and node.name == "arith.select" and _has_literal_arm(node):
            return False  # A compiler could fold its user for that arm, and so round better.
        pending += set(node.children) - seen
        seen.update(node.children)
    return True


def _has_literal_arm(select: Op) -> bool:
    return any(type(arm) is Const and arm.bits for arm in select.operands[1:])


def _ends_rounding(node: Op) -> bool:
    if node.name in _FROM_INTEGER:
        return _fits(node.operands[0].format, node.format)
    if node.name == "tt.fp_to_fp":
        return node.operands[0].format.bits < node.format.bits
    return (function_name(node.symbol) or node.name.removeprefix("math.")) in _TO_WHOLE


def _fits(integer: Format, real: Format) -> bool:
    return integer.bits <= (real.mantissa_bits or 0) + 1


def sources(value: Expr) -> set[Expr]:
    """`value`, and each value that a compiler could put in its place by removing no-ops."""
    pending, found = [value], {value}
    while pending:
        node = pending.pop()
        if _may_be_no_op(node):
            operands = {child for child in node.children if child.format.is_float}
            pending += operands - found
            found |= operands
    return found


def _may_be_no_op(node: Expr) -> bool:
    if isinstance(node, Reduce):
        return node.axis not in node.body.grains
    if not isinstance(node, Op):
        return isinstance(node, Gather)
    if node.name == "arith.select":
        return expr.is_literal(node.operands[0])
    if node.name in _EXTREMES and node.operands[0] is node.operands[1]:
        return True
    if node.name in (*_EXTREMES, *_NEUTRAL):
        return any(_may_be_neutral(node.name, operand) for operand in node.operands)
    return node.name in ("arith.extf", "arith.negf")


def _may_be_neutral(name: str, operand: Expr) -> bool:
    if not expr.is_literal(operand):
        return False
    if not isinstance(operand, Const):
        return True
    number = operand.number
    return not math.isfinite(number) if name in _EXTREMES else number == _NEUTRAL[name]


def may_round_once(node: Expr) -> bool:
    """Whether this narrows a float made from an integer, so that MLIR may fold the two into one.

    Only bf16 and f32 can tell: an integer that f32 rounds is beyond f16 either way.
    """
    if not (isinstance(node, Op) and node.name == "arith.truncf" and node.format in (BF16, F32)):
        return False
    return any(
        isinstance(source, Op)
        and source.name in _FROM_INTEGER
        # With an exact first step, i32 -> f64 -> bf16 becomes i32 -> f32 -> bf16 on some GPUs.
        and not _fits(source.operands[0].format, source.format if node.format is F32 else F32)
        for source in sources(node.operands[0])
    )

"""A dot of dequantized operands, as a dot of their codes that is scaled afterwards."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import reduce

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.attributes import IMPRECISE_TERMS, PRECISION, Precision
from opt_fuse.dialects_ext.expr import Dot, Expr, const, op, select, within
from opt_fuse.dialects_ext.expr.index import Axis, ceil_div
from opt_fuse.dialects_ext.numerics.bounds import Bound, step_of
from opt_fuse.dialects_ext.numerics.formats import F16, F32, I8, I32
from opt_fuse.passes.analysis.dequantization import Dequantization, dequantization_of
from opt_fuse.passes.remarks import Reason
from opt_fuse.targets.gpus import Gpu

NOT_DEQUANTIZED = Reason(
    "not-dequantized",
    "An operand of a dot is not 8-bit codes with a scale, a zero point or an offset, or the two "
    "operands' codes have no matrix instruction in common.",
    "Quantize both operands to int8, or both to the GPU's kind of fp8",
)
SHORT_GROUPS = Reason(
    "short-groups",
    "Scales or zero points change along the summed axis more often than a matrix instruction can "
    "stop for.",
    "Use groups whose sizes share a factor of at least 16",
)
ACCUMULATOR_OVERFLOW = Reason(
    "accumulator-overflow",
    "The sum of the products of the codes, less their zero points, might not fit in an i32.",
    "Use narrower codes, or scale in groups",
)

_SHORTEST_GROUP = 16
_IEEE = {PRECISION: Precision.IEEE}
_FP8_ATTRIBUTES = {**_IEEE, IMPRECISE_TERMS: 128}


@dataclass(frozen=True)
class Folded:
    value: Expr
    bound: Bound
    """How far the value may lie from the original dot's."""
    summary: str


def is_foldable_kind(dot: Dot) -> bool:
    """Whether a dot is neither on codes already nor in f64."""
    return dot.lhs.format.bits > 8 and dot.format.bits <= 32


def fold(dot: Dot, gpu: Gpu) -> Folded:
    """What equals `dot` but for rounding. Raises a `Refusal` if there is no such thing."""
    lhs, rhs = (dequantization_of(side, dot.axis) for side in dot.children)
    if lhs is None or rhs is None:
        raise NOT_DEQUANTIZED(f"its {'right' if lhs else 'left'} operand does not come from codes")
    kinds = [side.codes.format for side in (lhs, rhs)]
    if kinds != [I8, I8] and not all(kind.torch_name in gpu.arch.fp8_formats for kind in kinds):
        raise NOT_DEQUANTIZED(f"{gpu.name} has no dot of {kinds[0]} and {kinds[1]}")
    length = dot.axis.size
    parameters = (*lhs.parameters, *rhs.parameters)
    group = math.gcd(*(part.grains.get(dot.axis, 0) for part in parameters)) or length
    if group < min(length, _SHORTEST_GROUP):
        raise SHORT_GROUPS(f"a scale or a zero point changes every {group} terms")
    if (largest := group * lhs.magnitude * rhs.magnitude) >= 2**31:
        raise ACCUMULATOR_OVERFLOW(f"a sum of {group} products could reach {largest}")

    outer = Axis(f"{dot.axis.name}.group", ceil_div(length, group))
    inner = Axis(f"{dot.axis.name}.term", group)
    lhs, rhs = (_in_groups(side, dot.axis, outer, inner) for side in (lhs, rhs))
    count: Expr = const(group, I32)
    if length % group:
        is_whole = within([length - (outer.index + 1) * group])
        count = select(is_whole, count, const(length % group, I32))
    total = expr.reduce("arith.addf", _group_sum(lhs, rhs, inner, count), outer)

    own = [dot.format, F16] if dot.is_tf32 else [dot.format]  # tf32 has f16's fraction bits.
    dropped = max((*lhs.dropped, *rhs.dropped, *own), key=step_of)
    when = f"each {group} terms" if outer.size > 1 else "afterwards"
    return Folded(
        total if dot.format is F32 else op("arith.truncf", [total], dot.format),
        Bound.of("rewrite", 2, dropped) | Bound.of("sum", length, F32),
        f"multiplies {kinds[0]} codes in place of {dot.lhs.format} values, and scales {when}",
    )


def _in_groups(side: Dequantization, axis: Axis, outer: Axis, inner: Axis) -> Dequantization:
    start = outer.index * inner.size
    position = start + inner.index
    codes = expr.substitute(side.codes, {axis: position})
    if outer.size * inner.size > axis.size:
        codes = select(within([axis.size - 1 - position]), codes, const(0, codes.format))
    zero, scale, offset = (
        part and expr.substitute(part, {axis: start})
        for part in (side.zero, side.scale, side.offset)
    )
    return replace(side, codes=codes, zero=zero, scale=scale, offset=offset)


def _group_sum(lhs: Dequantization, rhs: Dequantization, axis: Axis, count: Expr) -> Expr:
    """`Σ (a s + b)(a' s' + b')`, where `a` is `codes - zero`, as sums over the codes alone.

    The integer terms may wrap on the way, since their total is known to fit.
    """
    if lhs.codes.format is not I8:
        products = expr.dot(lhs.codes, rhs.codes, axis, F32, _FP8_ATTRIBUTES)
        return _scaled(products, lhs.scale, rhs.scale)

    def code_sum(side: Dequantization) -> Expr:
        return expr.reduce("arith.addi", op("arith.extsi", [side.codes], I32), axis)

    def less(total: Expr, zero: Expr | None, times: Expr) -> Expr:
        return total if zero is None else op("arith.subi", [total, op("arith.muli", [zero, times])])

    lhs_sum, rhs_sum = (less(code_sum(side), side.zero, count) for side in (lhs, rhs))
    products = expr.dot(lhs.codes, rhs.codes, axis, I32, _IEEE)
    products = less(less(products, lhs.zero, code_sum(rhs)), rhs.zero, lhs_sum)
    terms = [_scaled(products, lhs.scale, rhs.scale)]
    if rhs.offset is not None:
        terms.append(_scaled(lhs_sum, lhs.scale, rhs.offset))
    if lhs.offset is not None:
        terms.append(_scaled(rhs_sum, lhs.offset, rhs.scale))
    if lhs.offset is not None and rhs.offset is not None:
        terms.append(_scaled(count, lhs.offset, rhs.offset))
    return reduce(lambda total, term: op("arith.addf", [total, term]), terms)


def _scaled(value: Expr, *factors: Expr | None) -> Expr:
    value = value if value.format is F32 else op("arith.sitofp", [value], F32)
    for factor in factors:
        value = value if factor is None else op("arith.mulf", [value, factor])
    return value

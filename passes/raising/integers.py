"""A kernel's integer ops on indices.

An index stands for its value modulo 2^bits. It is wrapped only where the value is observed, so
sums and products stay symbolic.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.attributes import IntPredicate
from opt_fuse.dialects_ext.expr import TRUE, Const, Expr, Iota, Op, Within
from opt_fuse.dialects_ext.expr.combiners import fold_constants, is_exact
from opt_fuse.dialects_ext.expr.index import ZERO, Index, choice
from opt_fuse.dialects_ext.expr.ranges import Conditions, decide, divide, lies_in
from opt_fuse.dialects_ext.expr.scalar_ir import evaluate_op
from opt_fuse.dialects_ext.expr.tables import (
    ANALYSIS_LIMIT,
    FEW_POINTS,
    Array,
    has_table,
    point_count,
    tabulate,
)
from opt_fuse.dialects_ext.numerics import scalar_ops
from opt_fuse.dialects_ext.numerics.formats import Format
from opt_fuse.passes.raising.reasons import DATA_DEPENDENT

_READS_UNSIGNED = ("divui", "remui", "shrui", "minui", "maxui", "extui")
_MIXING = ("xori", "tt.mulhiui")
"""The ops of a hash or a random number generator. A table of their values has no formula."""


def observed(index: Index, bits: int, facts: Conditions, signed: bool = True) -> Index:
    """The number that the kernel sees, after wrap-around."""
    low = -(1 << bits - 1) if signed else 0
    wrapped = index.wrapped(bits)
    for equal in (index, wrapped):
        if lies_in(equal, low, low + (1 << bits) - 1, facts):
            return equal
    return (wrapped - low) % (1 << bits) + low


def integer_op(
    name: str, operands: Sequence[Index], formats: Sequence[Format], to: Format, facts: Conditions
) -> Index:
    """Apply an elementwise op: by a formula where there is one, else by the scalar op table."""
    kind = name.removeprefix("arith.")
    first, last = operands[0], operands[-1]
    if kind in ("addi", "subi"):
        return first + last if kind == "addi" else first - last
    if kind == "trunci":
        return first
    if kind == "muli" and (first.value is not None or last.value is not None):
        product = last * first.value if first.value is not None else first * last.constant
        return product.wrapped(to.bits)
    seen = [
        observed(index, format.bits, facts, signed=kind not in _READS_UNSIGNED)
        for index, format in zip(operands, formats, strict=True)
    ]
    if formula := _formula(kind, seen[0], seen[-1], to.bits, facts):
        return formula
    if kind in _MIXING and any(has_table(i) and point_count(i.grains) > FEW_POINTS for i in seen):
        raise ANALYSIS_LIMIT("an address or a mask depends on a hash of many indices")

    def apply(*arrays: Array) -> Array:
        typed = [array.astype(format.numpy) for array, format in zip(arrays, formats, strict=True)]
        return scalar_ops.evaluate(name, {}, typed, formats, to)

    return tabulate(apply, *seen)


def _formula(kind: str, first: Index, last: Index, bits: int, facts: Conditions) -> Index | None:
    if kind in ("extsi", "extui"):
        return first
    if kind == "math.absi":
        return choice(first, first, -first)
    if kind[:3] in ("min", "max"):
        for larger, smaller in ((first, last), (last, first)):
            if decide(larger - smaller, facts):
                return smaller if kind[:3] == "min" else larger
        return choice(last - first if kind[:3] == "min" else first - last, first, last)
    if kind == "andi" and first.value is not None:
        first, last = last, first
    if (number := last.value) is None:
        is_below = kind in ("remsi", "remui") and decide(last - 1 - first, facts)
        return first if is_below and decide(first, facts) else None
    if kind in ("divsi", "divui", "remsi", "remui") and number > 0:
        for sign in (1, -1):  # Triton divides towards zero.
            if decide(first * sign, facts):
                return divide(first * sign, number, facts)[kind.startswith("rem")] * sign
    if kind in ("shli", "shrsi", "shrui") and 0 <= number < bits:
        if kind == "shli":
            return (first * (1 << number)).wrapped(bits)
        return divide(first, 1 << number, facts)[0]
    if kind == "andi" and number >= 0 and number & number + 1 == 0:
        return first % (number + 1)
    if kind == "andi" and number < 0 and -number & ~number == 0:
        return first // -number * -number
    return None


def comparison(
    predicate: IntPredicate, left: Index, right: Index, bits: int, facts: Conditions
) -> Expr:
    """An `arith.cmpi` of two indices. The facts serve only to rule out wrap-around."""
    left, right = (observed(side, bits, facts, not predicate.is_unsigned) for side in (left, right))
    excess = left - right
    match predicate.relation:
        case "lt":
            return expr.within([-1 - excess])
        case "le":
            return expr.within([-excess])
        case "gt":
            return expr.within([excess - 1])
        case "ge":
            return expr.within([excess])
    equal = expr.within([excess, -excess])
    return equal if predicate is IntPredicate.EQ else negation(equal)


def negation(mask: Expr) -> Expr:
    return expr.op("arith.xori", [mask, TRUE])


def assuming(mask: Expr, facts: Conditions) -> Expr:
    """A mask without the conditions that the facts settle."""
    return expr.within(mask.conditions, facts) if isinstance(mask, Within) else mask


def implied(mask: Expr) -> tuple[Conditions, list[Expr]]:
    """Split a conjunction into its conditions on indices and its other parts."""
    if isinstance(mask, Within):
        return mask.conditions, []
    if isinstance(mask, Const):
        return (Index.of(mask.bits - 1),), []
    if isinstance(mask, Op) and mask.name == "arith.andi":
        (first, first_rest), (second, second_rest) = map(implied, mask.operands)
        return first + second, first_rest + second_rest
    return (), [mask]


def separated(mask: Expr) -> tuple[Conditions, list[Expr]]:
    """A conjunction as conditions on indices, and the parts that depend on data."""
    conditions, others = implied(mask)
    data = [each for each in others if not all(map(_is_predictable, expr.nodes([each])))]
    return conditions + tuple(truth(each) - 1 for each in others if each not in data), data


def truth(mask: Expr) -> Index:
    """A mask that does not depend on data, as 1 and 0."""
    return choose_index(mask, Index.of(1), ZERO)


def choose_index(mask: Expr, chosen: Index, otherwise: Index) -> Index:
    if isinstance(mask, Const):
        return chosen if mask.bits else otherwise
    if not isinstance(mask, Within):
        return choice(computed_index(mask) - 1, chosen, otherwise)
    for condition in mask.conditions:
        chosen = choice(condition, chosen, otherwise)
    return chosen


def computed_index(value: Expr) -> Index:
    """An integer or a mask that comes from indices alone, perhaps by way of floats."""
    nodes = list(expr.nodes([value]))
    if not all(map(_is_predictable, nodes)):
        raise DATA_DEPENDENT("a loop bound or a pointer depends on loaded or approximate values")
    leaves = [node for node in nodes if isinstance(node, Iota | Within)]

    def compute(*columns: Array) -> Array:
        arrays: dict[Expr, Array] = {
            n: column.astype(n.format.numpy) for n, column in zip(leaves, columns, strict=True)
        }
        for node in nodes:
            if isinstance(node, Const):
                arrays[node] = node.array
            elif isinstance(node, Op):
                arrays[node] = evaluate_op(node, [arrays[child] for child in node.children])
        return arrays[value]

    return tabulate(compute, *(n.index if isinstance(n, Iota) else truth(n) for n in leaves))


def _is_predictable(node: Expr) -> bool:
    """Whether every GPU gives this node the value that NumPy does."""
    if not isinstance(node, Op):
        return isinstance(node, Const | Iota | Within)
    if node.name == "arith.divf":
        divisor = fold_constants(node.operands[1])
        return isinstance(divisor, Const) and abs(math.frexp(divisor.number)[0]) == 0.5
    return is_exact(node)

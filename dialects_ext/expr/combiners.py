"""The ops that a reduction may combine with, and constant folding to recognise their identities."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import numpy as np

from opt_fuse.dialects_ext.expr import Const, Dot, Expr, Op, Reduce, const, op, rewrite
from opt_fuse.dialects_ext.expr.scalar_ir import evaluate_op
from opt_fuse.dialects_ext.expr.tables import Array
from opt_fuse.dialects_ext.numerics.formats import I1, Format
from opt_fuse.support.errors import OptFuseError


@dataclass(frozen=True)
class Combiner:
    """An op that is commutative and, but for rounding, associative."""

    identity: Callable[[int], float]
    """From the width in bits."""
    idempotent: bool = False


COMBINERS = {
    "arith.addf": Combiner(lambda _: 0.0),
    "arith.addi": Combiner(lambda _: 0),
    "arith.muli": Combiner(lambda _: 1),
    "arith.xori": Combiner(lambda _: 0),
    "arith.andi": Combiner(lambda _: -1, idempotent=True),
    "arith.ori": Combiner(lambda _: 0, idempotent=True),
    "arith.maxsi": Combiner(lambda bits: -(1 << bits - 1), idempotent=True),
    "arith.minsi": Combiner(lambda bits: (1 << bits - 1) - 1, idempotent=True),
    "arith.maxui": Combiner(lambda _: 0, idempotent=True),
    "arith.minui": Combiner(lambda _: -1, idempotent=True),
    "arith.maximumf": Combiner(lambda _: -math.inf, idempotent=True),
    "arith.minimumf": Combiner(lambda _: math.inf, idempotent=True),
    # These two skip NaNs. An infinity would turn the result for a row of NaNs into a number.
    "arith.maxnumf": Combiner(lambda _: math.nan, idempotent=True),
    "arith.minnumf": Combiner(lambda _: math.nan, idempotent=True),
}


_EXACT_OPS = (
    *("math.floor", "math.ceil", "math.absf", "math.absi", "math.roundeven", "math.fma"),
    *("tt.precise_divf", "tt.precise_sqrt", "tt.bitcast"),
)
_BOOLEAN_OPS = ("arith.cmpi", "arith.cmpf", "arith.andi", "arith.ori", "arith.xori")


def identity(combiner: str, format: Format) -> Const:
    return const(COMBINERS[combiner].identity(format.bits), format)


def is_identity(combiner: str, value: Expr) -> bool:
    if not isinstance(value, Const):
        return False
    neutral = identity(combiner, value.format).number
    return value.number == neutral or (math.isnan(value.number) and math.isnan(neutral))


def combine(combiner: str, first: Expr, second: Expr) -> Expr:
    if is_identity(combiner, first):
        return second
    return first if is_identity(combiner, second) else op(combiner, [first, second])


def selecting_combiner(
    step: Expr, total: Expr, term: Expr, total_is_a_number: bool = False
) -> str | None:
    """The combiner that `step` applies to two values by comparing them and selecting.

    This is a proof by cases. `step` may hold only comparisons, selects and logic, so what it picks
    depends only on how the two values are ordered, and each order is tried.
    """
    format = step.format
    terms = _one_of_each_order(format)
    totals = [number for number in terms if not (total_is_a_number and math.isnan(number))]
    pairs = [grid.astype(format.numpy) for grid in np.meshgrid(totals, terms)]
    result = _by_order(step, {total: pairs[0], term: pairs[1]})
    if result is None:
        return None
    for name in _selecting_candidates(format):
        expected = evaluate_op(Op(format, name, (total, term)), pairs)
        if np.array_equal(result.astype(float), expected.astype(float), equal_nan=True):
            # A total that starts as a number must stay one, or the next step is a case not tried.
            return None if total_is_a_number and np.isnan(result.astype(float)).any() else name
    return None


def _one_of_each_order(format: Format) -> list[float]:
    """Numbers whose pairs show every outcome that the comparisons of a format can have together."""
    if format is I1:
        return [0, 1]
    # Integers have a signed and an unsigned order, which disagree when the signs differ.
    return [-1, 1, math.nan] if format.is_float else [-2, -1, 1, 2]


def _selecting_candidates(format: Format) -> list[str]:
    if format is I1:
        return ["arith.ori", "arith.andi", "arith.xori"]
    extremes = [name for name in COMBINERS if name.startswith(("arith.max", "arith.min"))]
    return [name for name in extremes if name.endswith("f") == format.is_float]


def _by_order(node: Expr, known: dict[Expr, Array | None]) -> Array | None:
    """A node's values, or None if it looks at more than the order of the known ones."""
    if node not in known:
        known[node] = node.array if isinstance(node, Const) and node.format is I1 else None
        if isinstance(node, Op) and (
            node.name == "arith.select" or (node.format is I1 and node.name in _BOOLEAN_OPS)
        ):
            operands = [_by_order(operand, known) for operand in node.operands]
            if all(operand is not None for operand in operands):
                known[node] = evaluate_op(node, cast(list[Array], operands))
    return known[node]


def is_exact(node: Op) -> bool:
    """Whether every GPU gives an op the value that NumPy does, for any operands."""
    listed = node.name.startswith("arith.") or node.name in _EXACT_OPS
    return listed and node.name not in ("arith.divf", "arith.remf") and not node.contract


def fold_constants(root: Expr) -> Expr:
    """Evaluate what is known, and is the same on every GPU."""
    near: dict[Expr, Array] = {}
    """The values that hardware only approximates. They count only as finite factors of a zero."""

    def fold(node: Expr) -> Expr:
        values = [c.array if isinstance(c, Const) else near.get(c) for c in node.children]
        known = [value for value in values if value is not None]
        zeros = [isinstance(child, Const) and child.number == 0 for child in node.children]
        if isinstance(node, Dot) and any(zeros):
            # A float zero times an unknown may be NaN.
            finite = len(known) == 2 and all(math.isfinite(float(value)) for value in known)
            return const(0, node.format) if finite or not node.format.is_float else node
        if isinstance(node, Reduce) and is_identity(node.combiner, node.body):
            return node.body
        if not isinstance(node, Op):
            return node
        if any(zeros) and node.name in ("arith.muli", "arith.andi"):
            return const(0, node.format)
        if len(known) < len(values):
            return node
        try:
            result = const(evaluate_op(node, known), node.format)
        except OptFuseError:
            return node
        if _is_certain(node, result, any(zeros)):
            return result
        near[node] = result.array
        return node

    return rewrite(root, fold)


def _is_certain(node: Op, result: Const, has_zero: bool) -> bool:
    if node.name in ("arith.mulf", "arith.divf", "tt.precise_divf") and has_zero:
        return True
    if not all(isinstance(operand, Const) for operand in node.operands):
        return False
    if node.name in ("arith.addf", "arith.subf") and node.contract:
        return has_zero
    # Approximate functions keep their zeros, infinities and NaNs.
    return is_exact(node) or result.number == 0 or not math.isfinite(result.number)

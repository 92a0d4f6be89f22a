"""The ops that a reduction may combine with, and constant folding to recognise their identities."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import numpy as np

from opt_fuse.dialects_ext.errors import OptFuseError
from opt_fuse.dialects_ext.formats import I1, Format
from opt_fuse.passes.analysis.expr import Const, Dot, Expr, Op, Reduce, const, op, rewrite
from opt_fuse.passes.analysis.scalar_ir import evaluate_op
from opt_fuse.passes.analysis.tables import Array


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


_COMPARING = ("arith.cmp", "arith.select", "arith.andi", "arith.ori", "arith.xori")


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
    """The maximum or minimum that `step` takes of two values by comparing them and selecting.

    Such a step depends only on how the two are ordered, so a few samples cover every case.
    """
    format = step.format
    samples = [-1, 1, 2, *([math.nan] if format.is_float else [-2])]
    totals = samples[:3] if total_is_a_number and format.is_float else samples
    pairs = np.meshgrid(np.array(totals), np.array(samples))
    known: dict[Expr, Array | None] = {
        total: pairs[0].astype(format.numpy),
        term: pairs[1].astype(format.numpy),
    }

    def value(node: Expr) -> Array | None:
        if node not in known:
            known[node] = node.array if isinstance(node, Const) and node.format is I1 else None
            if isinstance(node, Op) and (node.name == "arith.select" or node.format is I1):
                operands = [value(operand) for operand in node.operands]
                if node.name.startswith(_COMPARING) and all(o is not None for o in operands):
                    known[node] = evaluate_op(node, cast(list[Array], operands))
        return known[node]

    if (result := value(step)) is None or (total_is_a_number and np.isnan(result).any()):
        return None
    for name in COMBINERS:
        if name.startswith(("arith.max", "arith.min")) and name.endswith("f") == format.is_float:
            expected = evaluate_op(
                Op(format, name, (total, term)), cast(list[Array], [known[total], known[term]])
            )
            if np.array_equal(result.astype(float), expected.astype(float), equal_nan=True):
                return name
    return None


def fold_constants(root: Expr) -> Expr:
    """Evaluate what is known. For analysis alone: hardware only approximates some of these ops."""
    return rewrite(root, _fold)


def _fold(node: Expr) -> Expr:
    known = [child for child in node.children if isinstance(child, Const)]
    has_zero = any(child.number == 0 for child in known)
    if isinstance(node, Dot) and has_zero:
        # A float zero times an unknown may be NaN.
        finite = len(known) == 2 and all(math.isfinite(child.number) for child in known)
        return const(0, node.format) if finite or not node.format.is_float else node
    if isinstance(node, Reduce) and is_identity(node.combiner, node.body):
        return node.body
    if not isinstance(node, Op):
        return node
    if has_zero and node.name in ("arith.muli", "arith.andi"):
        return const(0, node.format)
    if len(known) < len(node.operands):
        return node
    try:
        return const(evaluate_op(node, [child.array for child in known]), node.format)
    except OptFuseError:
        return node

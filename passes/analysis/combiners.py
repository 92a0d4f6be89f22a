"""The ops that a reduction may combine with, and constant folding to recognise their identities."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from opt_fuse.dialects_ext.errors import OptFuseError
from opt_fuse.dialects_ext.formats import Format
from opt_fuse.passes.analysis.expr import Const, Dot, Expr, Op, Reduce, const, op, rewrite
from opt_fuse.passes.analysis.scalar_ir import evaluate_op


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

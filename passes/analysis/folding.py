"""Values that a compiler may find to be constant, though the ops that make them do not say so.

That matters to the ops that a GPU only approximates: a folded one is rounded correctly, and a
division by a constant becomes a multiply.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import TypeVar

import numpy as np

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.bindings import ir, ops_in
from opt_fuse.dialects_ext.builder import defining_op
from opt_fuse.dialects_ext.expr import Const, Expr, Op, Param, Reduce
from opt_fuse.dialects_ext.expr.scalar_ir import evaluate_op
from opt_fuse.dialects_ext.expr.tables import Array
from opt_fuse.dialects_ext.numerics.elementary import REAL_FUNCTIONS
from opt_fuse.dialects_ext.numerics.formats import I1, Format
from opt_fuse.dialects_ext.numerics.library_calls import function_name
from opt_fuse.dialects_ext.numerics.scalar_ops import is_scalar_op
from opt_fuse.dialects_ext.traits import traits_of
from opt_fuse.passes.analysis.boundaries import is_boundary
from opt_fuse.support.errors import OptFuseError

T = TypeVar("T")
_SAMPLES = 32


def approximated(name: str, symbol: str | None, operands: Sequence[T]) -> Sequence[T]:
    """The operands of an op that give other bits when they are known at compile time."""
    function = function_name(symbol) if symbol else name.removeprefix("math.")
    if function in ("arith.divf", "fdivide"):
        return operands[1:]
    return operands if function in REAL_FUNCTIONS or function == "powf" else ()


def is_constant_once_unrolled(value: ir.Value) -> bool:
    """Whether a value comes of literals alone, by way of a `for` loop with literal bounds."""
    pending, seen, looped = [value], {value}, False
    while pending:
        value = pending.pop()
        made = defining_op(value)
        op = made or value.owner.owner.operation
        if op.name == "scf.for":
            number = value.result_number if made else value.arg_number - 1
            looped, earlier = True, list(op.operands)[:3]
            if number >= 0:
                yielded = ops_in(op.regions[0].blocks[0])[-1].operands
                earlier += [op.operands[3 + number], yielded[number]]
        elif made and (
            traits_of(op).rearranges or op.name == "arith.constant" or is_scalar_op(op.name)
        ):
            earlier = list(op.operands)
        else:
            return False
        pending += set(earlier) - seen
        seen.update(earlier)
    return looped


@lru_cache(maxsize=1 << 10)
def may_fold_away(value: Expr) -> bool:
    """Whether a value that reads run-time data may not depend on it, as `x * 0 + 3` does not.

    Samples that give two results prove that it does. Without that proof the answer is yes.
    """
    random, samples, is_literal = np.random.default_rng(0), dict[Expr, Array](), True
    for node in expr.nodes([value]):
        if isinstance(node, Const) and not isinstance(node, Param):
            samples[node] = np.full(_SAMPLES, node.array)
        elif isinstance(node, Reduce) or is_boundary(node):
            samples[node] = samples[node.children[0]]
        elif isinstance(node, Op):
            try:
                with np.errstate(all="ignore"):
                    samples[node] = evaluate_op(node, [samples[each] for each in node.operands])
            except OptFuseError:  # What the evaluator does not know, no compiler folds.
                samples[node], is_literal = _drawn(random, node.format), False
        else:
            samples[node], is_literal = _drawn(random, node.format), False
    bits = samples[value].view(f"u{value.format.bytes}")
    return not is_literal and bool((bits == bits[0]).all())


def _drawn(random: np.random.Generator, format: Format) -> Array:
    if format is I1:
        return random.random(_SAMPLES) < 0.5
    # Both signs, and sizes that an fp8 holds.
    numbers = random.uniform(-1, 1, _SAMPLES) * 2.0 ** random.integers(-2, 8, _SAMPLES)
    with np.errstate(all="ignore"):
        return numbers.astype(format.numpy)

"""Shuffles: a short run of values that is computed once, and read at other positions.

Spelled out, each stage of a butterfly doubles an expression. A shuffle keeps the stage before it
as a function of an axis of its own, which all its readers share. It is written as the maximum or
the OR of that one value and identities, so an analysis that knows only reductions is still right.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.expr import Expr, Op, Reduce, Reduction, Within
from opt_fuse.dialects_ext.expr.combiners import identity, is_identity
from opt_fuse.dialects_ext.expr.index import Axis, Index
from opt_fuse.dialects_ext.expr.tables import tidy
from opt_fuse.dialects_ext.numerics.formats import Format

LONGEST_WINDOW = 1 << 14
"""The most values that one shuffle picks from."""


@dataclass(frozen=True)
class Shuffle:
    """`source`, with `axis` at `position`. Outside the axis, it is the combiner's identity."""

    source: Expr
    axis: Axis
    position: Index


def can_shuffle(format: Format, window: int) -> bool:
    """Triton's tensors have a power of two of lanes, and its fp8 has no maximum."""
    has_combiner = format.bits >= (16 if format.is_float else 8)
    return has_combiner and 2 < window <= LONGEST_WINDOW and window & window - 1 == 0


def _combiner(format: Format) -> str:
    return "arith.maximumf" if format.is_float else "arith.ori"


def shuffle(source: Expr, axis: Axis, position: Index) -> Expr:
    combiner = _combiner(source.format)
    here = expr.within([axis.index - position, position - axis.index])
    return expr.reduce(combiner, expr.select(here, source, identity(combiner, source.format)), axis)


def as_shuffle(node: Expr) -> Shuffle | None:
    if not (isinstance(node, Reduce) and node.combiner == _combiner(node.format)):
        return None
    body, axis = node.body, node.axis
    if not (isinstance(body, Op) and body.name == "arith.select"):
        return None
    here, source, otherwise = body.operands
    if not (isinstance(here, Within) and len(here.conditions) == 2):
        return None
    falling, rising = sorted(here.conditions, key=lambda c: c.terms.get(axis, 0))
    position = falling + axis.index
    if axis in position.grains or tidy(falling + rising).value != 0:
        return None
    suits = is_identity(node.combiner, otherwise) and can_shuffle(node.format, axis.size)
    return Shuffle(source, axis, position) if suits else None


def shuffles_in(roots: Iterable[Expr]) -> list[Shuffle]:
    return list(filter(None, map(as_shuffle, expr.nodes(root for root in roots if root.height))))


def is_true_reduction(node: Expr) -> bool:
    """Whether a node combines many values, which a shuffle does not."""
    return isinstance(node, Reduction) and as_shuffle(node) is None


def shortest_window(roots: Iterable[Expr]) -> int:
    """The length of the aligned runs within which shuffles of shuffles stay."""
    window = 4
    for outer in shuffles_in(roots):
        for inner in shuffles_in([outer.source]):
            while window < outer.axis.size:
                if outer.axis not in inner.position.grains:
                    break
                if tidy(inner.position // window - outer.axis.index // window).value == 0:
                    break
                window *= 2
    return window

"""Turns gathers and scatters into accesses whose offsets and guards hold data, for a plan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.attributes import IntPredicate
from opt_fuse.dialects_ext.expr import TRUE, Expr, Gather, Iota, Load, Op, Scatter, Write
from opt_fuse.dialects_ext.expr.index import ZERO, Axis, Index
from opt_fuse.dialects_ext.expr.loaded import Loaded, holds
from opt_fuse.dialects_ext.expr.ranges import Conditions
from opt_fuse.dialects_ext.expr.tables import point_count
from opt_fuse.dialects_ext.numerics.formats import I1, I32, I64
from opt_fuse.passes.analysis.positions import span_of

REPEATED = "fuse.repeated"
"""Its first operand, in every lane of its second. Only a plan holds this op."""

_SMALL_TABLE = 16
_READS_OF_AN_ENTRY = 16
"""A table that is read less often is not worth loading whole."""
_INSIDE = Axis("inside", 2)


@lru_cache(maxsize=1 << 10)
def without_gathers(root: Expr) -> Expr:
    if not root.gathers:
        return root
    return expr.rewrite(root, lambda node: _gathered(node) if isinstance(node, Gather) else node)


def placed(write: Write) -> tuple[Write, Conditions]:
    """A write at the offset that its scatter gives, and the conditions for it to store."""
    if (node := write.scatter) is None:
        return write, ()
    row, inside = _on_axis(node.row, node.rows)
    value = node.value
    if node.combiner and write.axes:  # Each lane counts, also where all hold the same.
        value = Op(value.format, REPEATED, (value, Iota(I64, write.offset)))
    conditions = _conditions(expr.all_of([node.mask, inside]))
    return replace(write, offset=row * node.stride + node.offset, value=value), conditions


def positions_in(nodes: Sequence[Expr]) -> list[Expr]:
    """The data that says where these nodes read and write."""
    gathered = [node.position for node in nodes if isinstance(node, Gather)]
    return gathered + [it for n in nodes if isinstance(n, Scatter) for it in (n.row, n.mask)]


def _conditions(mask: Expr) -> Conditions:
    parts = expr.conjuncts(mask)
    known = [each for part in parts if isinstance(part, expr.Within) for each in part.conditions]
    return (*known, *(holds(part) for part in parts if not isinstance(part, expr.Within)))


def _gathered(node: Gather) -> Expr:
    row, inside = _on_axis(node.position, node.axis.size)
    zero, is_plain = expr.const(0, node.format), isinstance(node.body, Load)
    if _is_small_table(node) and isinstance(row.atom, Loaded):
        entries = [
            expr.substitute(node.body, {node.axis: Index.of(n)}) for n in range(row.reach + 1)
        ]
        return _masked(inside, _picked(entries, row.atom.value), zero)
    if inside is TRUE:
        return expr.substitute(node.body, {node.axis: row})

    def guarded(leaf: Expr) -> Expr:
        is_moved = isinstance(leaf, Load) and (is_plain or node.axis in leaf.grains)
        return expr.map_indices(leaf, lambda at: at, (_INSIDE.index - 1,)) if is_moved else leaf

    # By way of an axis, so that no reduction inside captures one of the mask's.
    mapping = {node.axis: row, _INSIDE: holds(inside) + 1}
    value = expr.substitute(expr.rewrite(node.body, guarded), mapping)
    if is_plain:
        return value  # An emitted load gives zero where a guard fails.
    if node.axis not in node.body.grains:
        value = Op(value.format, REPEATED, (value, inside))
    return expr.select(expr.within([holds(inside)]), value, zero)


def _masked(inside: Expr, value: Expr, zero: Expr) -> Expr:
    return value if inside is TRUE else expr.select(inside, value, zero)


def _is_small_table(node: Gather) -> bool:
    entries = min(node.axis.size, span_of(node.position)[1] + 1)
    is_whole = node.body.grains.keys() == {node.axis} and not node.body.height
    reads = point_count(node.position.grains)
    return is_whole and entries <= _SMALL_TABLE and reads >= _READS_OF_AN_ENTRY * entries


def _picked(entries: Sequence[Expr], position: Expr) -> Expr:
    """A tree of selects, each level by one bit of the position."""
    zero, bit = expr.const(0, position.format), 1
    while len(entries) > 1:
        own = expr.op("arith.andi", [position, expr.const(bit, position.format)])
        is_set = _compared(IntPredicate.NE, own, zero)
        pairs = (entries[n : n + 2] for n in range(0, len(entries), 2))
        entries, bit = [expr.select(is_set, pair[-1], pair[0]) for pair in pairs], 2 * bit
    return entries[0]


def _on_axis(position: Expr, size: int) -> tuple[Index, Expr]:
    """A position as an index that never leaves an axis, and whether it was on that."""
    low, high = span_of(position)
    inside = TRUE
    if low < 0 or high >= size:
        if position.format.bits < (wide := I32 if size < 1 << 31 else I64).bits:
            position = expr.op("arith.extsi", [position], wide)
        inside = _compared(IntPredicate.ULT, position, expr.const(size, position.format))
        position = expr.select(inside, position, expr.const(0, position.format))
    last = max(0, min(high, size - 1))
    return Loaded(position, (0, last)).index if last else ZERO, inside


def _compared(predicate: IntPredicate, left: Expr, right: Expr) -> Expr:
    return expr.op("arith.cmpi", [left, right], I1, {"predicate": predicate})

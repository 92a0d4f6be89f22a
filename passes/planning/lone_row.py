"""Gives a product of one row its axis of rows back, for the matrix units to work on a whole tile.

Without that axis, each scale group's sum would be cut down to one row inside the K loop.
"""

from __future__ import annotations

from dataclasses import replace

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.expr import Dot, Expr, Iota, Load, Op, Reduce
from opt_fuse.dialects_ext.expr.index import Axis, Index
from opt_fuse.dialects_ext.expr.scaled import Scaled, scaled_sides
from opt_fuse.dialects_ext.numerics.formats import I32
from opt_fuse.passes.planning.dot_work import sums_over_k
from opt_fuse.passes.planning.gathers import REPEATED
from opt_fuse.passes.planning.schedule import Schedule, Store, sides_of

_ROW = Axis("row", 1)


def has_scale_groups(schedule: Schedule) -> bool:
    sums = sums_over_k([store.write.value for store in schedule.stores])
    return any(isinstance(it, Reduce) for it in sums) or any(map(scaled_sides, schedule.dots))


def with_row_axis(schedule: Schedule) -> Schedule:
    """The same stores. A tile's other rows are masked, like any that lie beyond an axis."""
    if not schedule.dots or any(sides_of(dot)[0] for dot in schedule.dots):
        return schedule
    row = Index({_ROW: 1})

    def in_rows(node: Expr) -> Expr:
        if isinstance(node, Load):
            return replace(node, guards=(*node.guards, -row))
        return Op(node.format, REPEATED, (node, Iota(I32, row)))

    def rule(node: Expr) -> Expr:
        if not isinstance(node, Dot):
            return node
        if (lhs := Scaled.of(node.lhs, node.axis)) is None:
            return replace(node, lhs=in_rows(node.lhs))
        lhs = replace(lhs, code=in_rows(lhs.code), scale=lhs.scale and in_rows(lhs.scale))
        return replace(node, lhs=lhs.at(node.axis.index))

    def padded(store: Store) -> Store:
        write = replace(store.write, value=expr.rewrite(store.write.value, rule))
        axes = (_ROW, *write.axes) if _ROW in write.value.grains else write.axes
        return replace(store, write=replace(write, axes=axes))

    stores = {store: padded(store) for store in schedule.stores}
    overwritten = frozenset(stores[store] for store in schedule.overwritten)
    return Schedule((_ROW, *schedule.grid), tuple(stores.values()), overwritten)

"""The work that a program skips, since its data says that nothing would come of it."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.expr import TRUE, Dot, Expr, Load, Op, Reduction
from opt_fuse.dialects_ext.expr.index import Axis
from opt_fuse.dialects_ext.expr.loaded import data_in, mask_of
from opt_fuse.passes.planning.schedule import Store


def stores_if(stores: Sequence[Store], scalars: Collection[Axis]) -> list[Expr]:
    """The masks without which a program stores nothing. `scalars` say which program it is."""
    shared = (each for each in stores[0].conditions if all(each in s.conditions for s in stores))
    masks = filter(None, map(mask_of, shared))
    return [mask for mask in masks if all(axis in scalars for axis in mask.grains)]


def needed_if(stores: Sequence[Store], scalars: Collection[Axis]) -> dict[Expr, list[Expr]]:
    """For each reduction beside a dot, the masks of the selects that all its uses go through."""
    roots = [store.write.value for store in stores]
    nodes = list(expr.nodes(roots))
    if not any(isinstance(node, Dot) for node in nodes):
        return {}
    indices = [index for node in nodes for index in node.indices]
    indices += [index for store in stores for index in (store.write.offset, *store.conditions)]
    # Whatever an index needs is always needed.
    masks: dict[Expr, list[Expr]] = {node: [] for node in [*roots, *expr.nodes(data_in(indices))]}
    for node in reversed(nodes):
        for child, own in zip(node.children, _branches(node, scalars), strict=True):
            here = [*masks[node], *own]
            masks[child] = [mask for mask in masks.get(child, here) if mask in here]
    return {node: own for node, own in masks.items() if own and isinstance(node, Reduction)}


def _branches(node: Expr, scalars: Collection[Axis]) -> list[list[Expr]]:
    """For each child, the mask under which the node uses it, if that is one loaded scalar."""
    if isinstance(node, Op) and node.name == "arith.select":
        mask = node.operands[0]
        is_uniform = all(axis in scalars for axis in mask.grains)
        if is_uniform and any(isinstance(each, Load) for each in expr.nodes([mask])):
            return [[], [mask], [expr.op("arith.xori", [mask, TRUE])]]
    return [[] for _ in node.children]

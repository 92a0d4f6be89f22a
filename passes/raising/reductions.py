"""Forgets how a reduction was tiled: joins its loops with its lanes, and drops its padding."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.expr import Const, Dot, Expr, Load, Op, Reduce, Reduction, Within
from opt_fuse.dialects_ext.expr.combiners import (
    COMBINERS,
    combine,
    fold_constants,
    identity,
    is_identity,
)
from opt_fuse.dialects_ext.expr.index import ZERO, Axis, Index, split_digits
from opt_fuse.dialects_ext.expr.tables import FEW_POINTS, tidy, values_at
from opt_fuse.passes.analysis.shuffles import as_shuffle


def simplify_reductions(root: Expr) -> Expr:
    done: dict[Expr, Expr] = {}

    def visit(node: Expr) -> Expr:
        if node not in done:
            done[node] = node if node.height == 0 else change(node)
        return done[node]

    def change(node: Expr) -> Expr:
        if not isinstance(node, Reduce | Dot) or _keeps_its_axis(node):
            return expr.rebuild(node, [visit(child) for child in node.children])
        if isinstance(node, Reduce) and (hoisted := _hoist(node)):
            return visit(hoisted)
        trimmed, padding = _trim(_join(node))
        children = [visit(child) for child in trimmed.children]
        if isinstance(trimmed, Reduce):
            total = expr.reduce(node.combiner, children[0], trimmed.axis)
        else:
            total = expr.bind(expr.with_parts(trimmed, trimmed.axis, children))
        return combine(node.combiner, total, visit(padding))

    return visit(root)


def _keeps_its_axis(node: Reduction) -> bool:
    return expr.is_ordered(node) or as_shuffle(node) is not None


def _hoist(node: Reduce) -> Expr | None:
    """Move out of a maximum what stands between it and the maximum nested in it."""
    body, combiner = node.body, node.combiner
    if not COMBINERS[combiner].idempotent:
        return None
    if isinstance(body, Reduce) and body.combiner == combiner and (hoisted := _hoist(body)):
        return expr.reduce(combiner, hoisted, node.axis)
    if not isinstance(body, Op):
        return None
    if body.name == combiner:
        for varying, fixed in (body.operands, body.operands[::-1]):
            if node.axis not in fixed.grains:
                return combine(combiner, expr.reduce(combiner, varying, node.axis), fixed)
    inner = body.operands[0]
    nested = inner.name if isinstance(inner, Op) else getattr(inner, "combiner", None)
    if body.name == "arith.extf" and nested == combiner and inner.height:
        return expr.rebuild(body, [expr.reduce(combiner, inner, node.axis)])
    return None


def _join(node: Reduce | Dot) -> Reduce | Dot:
    """One reduction for a nest of them with the same combiner."""
    axes = [node.axis]
    while isinstance(node, Reduce):
        name = f"{axes[0].name}.{len(axes)}"
        if (inner := _as_reduction(node.body, node.combiner, name)) is None:
            break
        node = inner
        axes.append(node.axis)
    strides = _strides(node, axes)
    if len(axes) == 1 and strides[axes[0]] >= 0:
        return node
    axes.sort(key=lambda axis: -abs(strides[axis]))
    joined = Axis(f"{node.axis.name}.joined", math.prod(axis.size for axis in axes))
    digits = split_digits(joined.index, [axis.size for axis in axes])
    mapping = {
        axis: digit if strides[axis] >= 0 else axis.size - 1 - digit
        for axis, digit in zip(axes, digits, strict=True)
    }
    return _over(node, joined, mapping)


def _over(node: Reduce | Dot, axis: Axis, mapping: dict[Axis, Index]) -> Reduce | Dot:
    children = [
        expr.rewrite(child, lambda leaf: expr.map_indices(leaf, tidy))
        for child in expr.substitute_all(node.children, mapping)
    ]
    return expr.with_parts(node, axis, children)


def _as_reduction(node: Expr, combiner: str, name: str) -> Reduce | Dot | None:
    """`node` as a reduction over an axis with a new name, moving a branch around it inside."""
    if isinstance(node, Reduce | Dot) and node.combiner == combiner and not _keeps_its_axis(node):
        axis = Axis(name, node.axis.size)
        return _over(node, axis, {node.axis: axis.index})
    if not isinstance(node, Op) or node.name != "arith.select":
        return None
    mask, *sides = node.operands
    found = [_as_reduction(side, combiner, name) for side in sides]
    model = found[0] or found[1]
    if model is None:
        return None
    parts: list[list[Expr]] = []
    for side, reduction in zip(sides, found, strict=True):
        if reduction is None and is_identity(combiner, side):
            parts.append([identity(combiner, child.format) for child in model.children])
        elif reduction is not None and _kind(reduction) == _kind(model):
            parts.append(list(reduction.children))
        else:
            return None
    children = [expr.select(mask, first, second) for first, second in zip(*parts, strict=True)]
    return expr.with_parts(model, model.axis, children)


def _kind(node: Reduction) -> tuple[object, ...]:
    attributes = node.attributes if isinstance(node, Dot) else None
    return node.axis, attributes, *(child.format for child in node.children)


def _strides(node: Reduction, axes: list[Axis]) -> dict[Axis, int]:
    """How far one step along each axis moves the load that depends on the most of them."""
    loads = [leaf.offset for leaf in expr.nodes(node.children) if isinstance(leaf, Load)]
    offset = max(loads, key=lambda o: sum(o.grains.get(axis) == 1 for axis in axes), default=ZERO)
    origin = dict.fromkeys(offset.grains, 0)

    def stride(axis: Axis) -> int:
        # The middle step of three, since a clamp or a wrap at either end bends the others.
        points = np.unique([0, (axis.size - 1) // 2, axis.size - 2]).clip(0)
        before, after = (values_at(offset, origin | {axis: points + n}) for n in (0, 1))
        moves = after - before
        return int(np.ravel(moves)[0] or np.median(moves))

    return {axis: stride(axis) for axis in axes}


def _trim(node: Reduce | Dot) -> tuple[Reduce | Dot, Expr]:
    """Cut off the longest masked tail that adds nothing, or one value to a maximum."""
    axis = node.axis
    # A float sum keeps two terms, so that it stays marked as one whose rounding may change.
    least = 2 if isinstance(node, Reduce) and node.combiner == "arith.addf" else 1
    for size in sorted({max(edge, least) for edge in _mask_edges(node)} - {axis.size}):
        rest = Axis(f"{axis.name}.tail", axis.size - size)
        tail = _over(node, rest, {axis: rest.index + size})
        idempotent = isinstance(tail, Reduce) and COMBINERS[tail.combiner].idempotent
        if idempotent and rest not in tail.children[0].grains:
            padding = tail.children[0]
        elif is_identity(node.combiner, folded := fold_constants(tail)):
            assert isinstance(folded, Const)
            padding = folded
        else:
            continue
        head = Axis(f"{axis.name}.head", size)
        return _over(node, head, {axis: head.index}), padding
    return node, identity(node.combiner, node.format)


def _mask_edges(node: Reduction) -> Iterator[int]:
    """Where masks that depend on the reduced axis alone change for the last time."""
    axis = node.axis
    masks = (leaf for leaf in expr.nodes(node.children) if isinstance(leaf, Within))
    for condition in (c for mask in masks for c in mask.conditions if set(c.grains) == {axis}):
        if condition.is_affine:
            rising = condition.terms[axis] > 0
            yield -condition.constant if rising else condition.constant + 1
        elif axis.size <= FEW_POINTS:
            holds = values_at(condition, {axis: np.arange(axis.size)}) >= 0
            yield from (int(edge) + 1 for edge in np.flatnonzero(np.diff(holds))[-1:])

"""Operators whose indices are tensors. As in torch, one that is out of range stops the kernel."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.expr import Expr
from opt_fuse.dialects_ext.expr.index import Axis, Index
from opt_fuse.dialects_ext.numerics.scalar_ops import CHECKED
from opt_fuse.passes.importing.aten.table import Call, imports
from opt_fuse.passes.importing.aten.values import (
    INT64,
    Place,
    Scattering,
    Shape,
    Value,
    axis_of,
    broadcast,
    reshaped,
)
from opt_fuse.passes.importing.common.elements import INT32, NotImported, compare
from opt_fuse.passes.importing.common.primitives import at, position_in


def _checked(index: Value, size: int, position: Sequence[Index], wraps: bool = False) -> Expr:
    """One element of a tensor of indices. With `wraps`, a negative one counts from the end."""
    if index.element not in (INT32, INT64) or size >= 1 << 31:
        raise NotImported("its indices are no int32 or int64, or its axis is too long")
    given = at(index.expression, index.shape, position)
    low, high = (expr.const(limit, given.format) for limit in (-size * wraps, size))
    checked = expr.op(CHECKED, [given, low, high])
    if not wraps:
        return checked
    return expr.select(compare("slt", checked, 0), expr.op("arith.addi", [checked, high]), checked)


def _gathered(source: Value, place: Place, shape: Shape) -> Value:
    axes = [Axis(f"picked{n}", size) for n, size in enumerate(source.shape)]
    position = [
        it if isinstance(it, Index) else axis.index for it, axis in zip(place, axes, strict=True)
    ]
    value = at(source.expression, source.shape, position)
    for where, axis in zip(place, axes, strict=True):
        value = expr.gather(value, axis, where) if isinstance(where, Expr) else value
    return Value.of(value, source.element, shape)


def _along(tensor: Value, dim: int, index: Value) -> tuple[Place, Shape]:
    """Where each element goes or comes from, if `index` takes the place of one axis."""
    if not tensor.shape:
        raise NotImported("its tensor has no axes")
    axis, rank = axis_of(dim, tensor), len(index.shape)
    shape = (*tensor.shape[:axis], *index.shape, *tensor.shape[axis + 1 :])
    position = position_in(shape)
    picked = _checked(index, tensor.shape[axis], position[axis : axis + rank])
    return [*position[:axis], picked, *position[axis + rank :]], shape


def _each(tensor: Value, dim: int, index: Value) -> Place:
    """The same, if `index` has an element for each that moves."""
    if not tensor.shape or len(index.shape) != len(tensor.shape):
        raise NotImported("its tensors have no axes, or not equally many")
    axis, position = axis_of(dim, tensor), position_in(index.shape)
    if any(n != axis and size > tensor.shape[n] for n, size in enumerate(index.shape)):
        raise NotImported("it has more indices than elements")
    picked = _checked(index, tensor.shape[axis], position)
    return [*position[:axis], picked, *position[axis + 1 :]]


def _subscripted(tensor: Value, indices: Sequence[Value | None]) -> tuple[Place, Shape]:
    """The same, for `tensor[indices]`. Axes that are indexed apart from each other go first."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if not given or len(indices) > len(tensor.shape):
        raise NotImported("it has no indices, or too many")
    shared = np.broadcast_shapes(*(index.shape for index in given.values()))
    kept = [size for axis, size in enumerate(tensor.shape) if axis not in given]
    first = min(given) if max(given) - min(given) < len(given) else 0
    shape = (*kept[:first], *shared, *kept[first:])
    position, last = position_in(shape), first + len(shared)
    others = iter([*position[:first], *position[last:]])
    return [
        _checked(broadcast(given[axis], shared), size, position[first:last], wraps=True)
        if axis in given
        else next(others)
        for axis, size in enumerate(tensor.shape)
    ], shape


def _as_vector(index: Value) -> Value:
    if len(index.shape) > 1:
        raise NotImported("its indices have several axes")
    return reshaped(index, [index.tensor.size])


@imports("embedding", "default")
def _embedding(
    call: Call,
    weight: Value,
    indices: Value,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Value:
    return _gathered(weight, *_along(weight, 0, indices))


@imports("index_select")
def _index_select(call: Call, self: Value, dim: int, index: Value) -> Value:
    return _gathered(self, *_along(self, dim, _as_vector(index)))


@imports("gather")
def _gather(call: Call, self: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    return _gathered(self, _each(self, dim, index), index.shape)


@imports("index", "Tensor")
def _index(call: Call, self: Value, indices: Sequence[Value | None]) -> Value:
    return _gathered(self, *_subscripted(self, indices))


def _scattering(call: Call, source: Value, place: Place) -> Scattering:
    if call.eager.deterministic:
        raise NotImported("torch is set to choose among colliding indices deterministically")
    if source.element != call.element:
        raise NotImported("its values are of another type")
    return Scattering(source, place)


@imports("index_copy", "default")
def _index_copy(call: Call, self: Value, dim: int, index: Value, source: Value) -> Scattering:
    place, shape = _along(self, dim, _as_vector(index))
    if source.shape != shape:
        raise NotImported("its values are of another shape")
    return _scattering(call, source, place)


@imports("index_put", "default")
def _index_put(
    call: Call,
    self: Value,
    indices: Sequence[Value | None],
    values: Value,
    accumulate: bool = False,
) -> Scattering:
    if accumulate:
        raise NotImported("it adds colliding values in a fixed order")
    place, shape = _subscripted(self, indices)
    return _scattering(call, broadcast(values, shape), place)


@imports("scatter", "src")
def _scatter(call: Call, self: Value, dim: int, index: Value, src: Value) -> Scattering:
    fits = len(src.shape) == len(index.shape) and all(map(int.__ge__, src.shape, index.shape))
    if not fits:
        raise NotImported("it has more indices than values")
    part = at(src.expression, src.shape, position_in(index.shape))
    return _scattering(call, Value.of(part, src.element, index.shape), _each(self, dim, index))

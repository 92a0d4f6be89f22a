"""Whole tensors with the expression of one element, so that an operator reads as its formula."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.expr import Expr, const, op
from opt_fuse.dialects_ext.expr.index import Index
from opt_fuse.dialects_ext.numerics.scalar_ops import STORED
from opt_fuse.passes.importing.common.elements import ELEMENTS, Element, NotImported
from opt_fuse.passes.importing.common.graph import Node, Primitive, Tensor
from opt_fuse.passes.importing.common.maps import COMPARISONS, Map
from opt_fuse.passes.importing.common.primitives import Broadcast, Reshape, Splat

Number = bool | int | float
Shape = tuple[int, ...]
BOOL, INT64, FLOAT64 = ELEMENTS["i1"], ELEMENTS["i64"], ELEMENTS["f64"]


@dataclass(frozen=True)
class Value:
    """Its arithmetic broadcasts as torch does, promotes nothing, and rounds once for each op."""

    tensor: Tensor
    expression: Expr

    @staticmethod
    def of(expression: Expr, element: Element, shape: Sequence[int]) -> Value:
        return Value(Tensor(ir.RankedTensorType.get(list(shape), element.host.type)), expression)

    @property
    def element(self) -> Element:
        return self.tensor.element

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    def __add__(self, other: Operand) -> Value:
        return mapped("add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return mapped("sub", self, other)

    def __mul__(self, other: Operand) -> Value:
        return mapped("mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return mapped("div", self, other)

    def __rtruediv__(self, other: Number) -> Value:
        return mapped("div", other, self)

    def __neg__(self) -> Value:
        return mapped("neg", self)

    def __lt__(self, other: Operand) -> Value:
        return mapped("lt", self, other)

    def __gt__(self, other: Operand) -> Value:
        return mapped("gt", self, other)


Operand = Value | Number
Place = Sequence[Index | Expr]
"""A position in a tensor, some of whose coordinates are data."""


@dataclass(frozen=True)
class Scattering:
    """The result of an operator that stores some elements of its tensor, and keeps the rest."""

    source: Value
    place: Place
    """Where each element of the source goes."""


def apply(
    primitive: Primitive, operands: Sequence[Value], element: Element, shape: Sequence[int]
) -> Value:
    node = Node("", [each.tensor for each in operands], ir.Location.unknown(), primitive)
    tensor = Tensor(ir.RankedTensorType.get(list(shape), element.host.type), node)
    return Value(tensor, primitive.expression(tensor, [each.expression for each in operands]))


def mapped(name: str, *operands: Operand) -> Value:
    """A `Map`. A number takes the type of the last tensor."""
    tensors = [each for each in operands if isinstance(each, Value)]
    element = tensors[-1].element
    try:
        shape = np.broadcast_shapes(*(each.shape for each in tensors))
    except ValueError:
        raise NotImported("its shapes do not broadcast") from None
    spread = [
        broadcast(each if isinstance(each, Value) else number(each, element), shape)
        for each in operands
    ]
    return apply(Map(name), spread, BOOL if name in (*COMPARISONS, "is_finite") else element, shape)


def where(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    return mapped("select", condition, chosen, otherwise)


def broadcast(value: Value, shape: Sequence[int]) -> Value:
    if value.shape == tuple(shape):
        return value
    axes = range(len(shape) - len(value.shape), len(shape))
    if axes.start < 0 or any(
        size not in (1, shape[axis]) for axis, size in zip(axes, value.shape, strict=True)
    ):
        raise NotImported("its shapes do not broadcast")
    return apply(Broadcast(tuple(axes)), [value], value.element, shape)


def reshaped(value: Value, shape: Sequence[int]) -> Value:
    return apply(Reshape(), [value], value.element, shape)


def number(given: Number, element: Element) -> Value:
    """A Python number as torch converts it: to a narrow float by way of f32."""
    if not isinstance(given, Number):
        raise NotImported(f"it is given {given!r} for a number")
    if element == BOOL:
        given = bool(given)
    elif not element.is_float and not element.limits[0] <= given <= element.limits[1]:
        raise NotImported(f"{given} is not a value of {element.host.torch_name}")
    with np.errstate(all="ignore"):
        narrow = element.is_float and element.bits < 64
        value = const(np.asarray(given).astype(np.float32) if narrow else given, element.format)
    if math.isfinite(given) and not math.isfinite(value.number):
        raise NotImported(f"{given} overflows {element.host.torch_name}")
    return apply(Splat(value), [], element, ())


def inexact(value: Value) -> Value:
    """Say that torch's own kernel may give a float that is a few units from this one."""
    return Value(value.tensor, op(STORED, [value.expression], contract=True))


def axis_of(dim: int, value: Value) -> int:
    """Torch lets a tensor with no axes be indexed as if it had one."""
    rank = max(len(value.shape), 1)
    if not isinstance(dim, int) or not -rank <= dim < rank:
        raise NotImported(f"it has no axis {dim}")
    return dim % rank

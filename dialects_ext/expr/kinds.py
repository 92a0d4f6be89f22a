"""The kinds of node in an expression, and the write that stores one."""

from __future__ import annotations

import threading
import weakref
from dataclasses import dataclass, field, fields
from enum import StrEnum
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from opt_fuse.dialects_ext.attributes import PRECISION, Precision
from opt_fuse.dialects_ext.expr.attributes import NO_ATTRIBUTES, Attributes
from opt_fuse.dialects_ext.expr.index import Axis, Grains, Index, merge_grains
from opt_fuse.dialects_ext.expr.ranges import Conditions
from opt_fuse.dialects_ext.numerics.formats import F32, Format

_Node = TypeVar("_Node")


class _Interned(type):
    _live: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
    _lock = threading.RLock()

    def __call__(cls: type[_Node], *args: Any, **kwargs: Any) -> _Node:
        node: Any = type.__call__(cls, *args, **kwargs)
        key = (cls, *(getattr(node, each.name) for each in fields(node)))
        with _Interned._lock:
            shared: _Node = _Interned._live.setdefault(key, node)
        return shared


@dataclass(frozen=True, eq=False)
class Expr(metaclass=_Interned):
    format: Format

    @property
    def children(self) -> tuple[Expr, ...]:
        return ()

    @property
    def indices(self) -> tuple[Index, ...]:
        return ()

    @cached_property
    def grains(self) -> Grains:
        """The free axes."""
        parts: list[Expr | Index] = [*self.children, *self.indices]
        return merge_grains(part.grains for part in parts)

    @cached_property
    def height(self) -> int:
        """How deep reductions nest in here."""
        parts: list[Expr | Index] = [*self.children, *self.indices]
        return max((part.height for part in parts), default=0)

    @cached_property
    def gathers(self) -> int:
        """How deep gathers and scatters nest in here."""
        deepest = max((child.gathers for child in self.children), default=0)
        return deepest + isinstance(self, Gather | Scatter)

    @cached_property
    def is_affine(self) -> bool:
        """Whether no index in here divides."""
        parts: list[Expr | Index] = [*self.children, *self.indices]
        return all(part.is_affine for part in parts)


@dataclass(frozen=True, eq=False)
class Const(Expr):
    """A literal, as its unsigned bit pattern."""

    bits: int

    @property
    def array(self) -> np.ndarray[Any, Any]:
        return np.array(self.bits, f"u{self.format.bytes}").view(self.format.numpy)

    @property
    def number(self) -> int | float:
        return float(self.array) if self.format.is_float else int(self.array)


@dataclass(frozen=True, eq=False)
class Param(Const):
    """A number passed at run time, since `x / s` rounds differently once `s` is folded."""


@dataclass(frozen=True, eq=False)
class Variable(Expr):
    """An i32 or i64 that each call may change. It holds no value, so nothing can rely on one."""

    number: int
    """Its `fuse.variable` in the host function."""


@dataclass(frozen=True, eq=False)
class Iota(Expr):
    """An index as an integer value, wrapped to the format."""

    index: Index

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.index,)


@dataclass(frozen=True, eq=False)
class Within(Expr):
    """True where every condition is at least 0."""

    conditions: Conditions

    @property
    def indices(self) -> tuple[Index, ...]:
        return self.conditions


@dataclass(frozen=True, eq=False)
class Load(Expr):
    """An element of a buffer. Where a guard fails, nothing is read and the value is unspecified."""

    buffer: int
    offset: Index
    """In elements of `format`, from the start of the buffer's storage."""
    guards: Conditions = ()

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.offset, *self.guards)


@dataclass(frozen=True, eq=False)
class Op(Expr):
    """One of the kernel's own scalar ops, unchanged."""

    name: str
    operands: tuple[Expr, ...]
    attributes: Attributes = NO_ATTRIBUTES
    contract: bool = False
    """The original kernel was free to merge a multiply into this add, or inside this function."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "attributes", Attributes.of(self.name, self.attributes))

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.operands

    @property
    def symbol(self) -> str:
        """The function that a library call names, and "" for any other op."""
        return str(self.attributes.typed.get("symbol", ""))


class Order(StrEnum):
    """How a float sum is added up. Any but the first gives the same bits with every tile."""

    ANY = "any"
    IN_TURN = "in-turn"
    """From the first term to the last. A dot adds blocks of one length, with one instruction."""
    PAIRWISE = "pairwise"
    """Neighbours first, then neighbouring pairs, and so on, with zeros up to a power of two."""


@dataclass(frozen=True, eq=False)
class Reduction(Expr):
    """Combines values along `axis`, which it binds."""

    axis: Axis
    order: Order = field(default=Order.ANY, kw_only=True)

    @cached_property
    def grains(self) -> Grains:
        inside = merge_grains(child.grains for child in self.children)
        return {axis: grain for axis, grain in inside.items() if axis != self.axis}

    @cached_property
    def height(self) -> int:
        return 1 + max(child.height for child in self.children)


@dataclass(frozen=True, eq=False)
class Reduce(Reduction):
    combiner: str
    """The name of an op in `combiners.COMBINERS`."""
    body: Expr

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.body,)


@dataclass(frozen=True, eq=False)
class Dot(Reduction):
    """The sum of products, accumulated in `format` by `tt.dot` with these attributes."""

    lhs: Expr
    rhs: Expr
    attributes: Attributes = NO_ATTRIBUTES

    def __post_init__(self) -> None:
        object.__setattr__(self, "attributes", Attributes.of("tt.dot", self.attributes))

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.lhs, self.rhs)

    @property
    def combiner(self) -> str:
        return "arith.addf" if self.format.is_float else "arith.addi"

    @property
    def is_tf32(self) -> bool:
        """Whether it multiplies f32 operands in any precision but IEEE, such as tf32."""
        precision = self.attributes.typed.get(PRECISION, Precision.IEEE)
        return self.lhs.format is F32 and precision is not Precision.IEEE


@dataclass(frozen=True, eq=False)
class Gather(Expr):
    """`body` with `axis`, which it binds, at a position that is data. Off the axis it is zero.

    So the loads in `body` stay functions of axes, and say all that it may read.
    """

    axis: Axis
    position: Expr
    """A signed integer."""
    body: Expr

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.position, self.body)

    @cached_property
    def grains(self) -> Grains:
        inside = {axis: grain for axis, grain in self.body.grains.items() if axis != self.axis}
        return merge_grains([self.position.grains, inside])


@dataclass(frozen=True, eq=False)
class Scatter(Expr):
    """The whole value of a write that data places: `value` goes to `row * stride + offset`.

    Nothing is stored unless `mask` holds and `0 <= row < rows`. Of the values that meet at one
    element any may stay, or else `combiner` adds each to what is there, atomically.
    """

    value: Expr
    row: Expr
    mask: Expr
    rows: int
    stride: int
    offset: Index
    combiner: str = ""

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.value, self.row, self.mask)

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.offset,)


@dataclass(frozen=True)
class Write:
    """Stores `value` at each point of `axes`. `offset` is affine, and hits no element twice.

    If `value` is a `Scatter`, that says where it goes, and `offset` only orders the axes.
    """

    buffer: int
    axes: tuple[Axis, ...]
    offset: Index
    value: Expr

    @property
    def scatter(self) -> Scatter | None:
        return self.value if isinstance(self.value, Scatter) else None

    @property
    def reach(self) -> Index:
        """Every element that it may store. For a scatter, that has an axis of its own."""
        if (scatter := self.scatter) is None:
            return self.offset
        return Axis("any row", scatter.rows).index * scatter.stride + scatter.offset

    @property
    def leading_axis(self) -> Axis:
        """The one with the longest stride. It needs an axis."""
        return max(self.axes, key=lambda axis: self.offset.terms.get(axis, 0))

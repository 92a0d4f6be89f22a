"""The loops of a kernel being built. Each value goes in the outermost loop that can compute it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.builder import build, constant, create, shaped
from opt_fuse.dialects_ext.expr.index import Axis, Grains
from opt_fuse.dialects_ext.numerics.formats import I32, element_type
from opt_fuse.passes.planning.plan import Lane

Dimensions = tuple[tuple[Axis, int], ...]
"""Lane axes in order, each with how many distinct values a tensor holds along it."""


@dataclass(frozen=True)
class Tensor:
    """A value that one program holds. With no dimensions it is a scalar."""

    value: ir.Value
    dimensions: Dimensions = ()


@dataclass(eq=False)
class Scope:
    block: ir.Block
    depth: int = 0
    open_loops: list[ir.Operation] = field(default_factory=list)
    known: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def insertion_point(self) -> ir.InsertionPoint:
        """Before the loop that is being filled, so that its body can use what is built."""
        return ir.InsertionPoint(self.open_loops[-1] if self.open_loops else self.block)


@dataclass
class Loop:
    scope: Scope
    op: ir.Operation
    yielded: Sequence[ir.Value] = ()

    @property
    def carried(self) -> list[ir.Value]:
        return list(self.scope.block.arguments)[1:]


class Scopes:
    """Knows each scalar variable's value and loop."""

    def __init__(self, body: ir.Block) -> None:
        self.root = Scope(body)
        self.scalars: dict[Axis, tuple[ir.Value, Scope]] = {}
        self._numbers = itertools.count()

    def new_scalar(self, size: int) -> Axis:
        return Axis(f"s{next(self._numbers):03}", size)

    def scope_of(self, axes: Iterable[Axis]) -> Scope:
        scopes = (self.scalars[axis][1] for axis in axes if axis in self.scalars)
        return max(scopes, key=lambda scope: scope.depth, default=self.root)

    def dimensions_of(self, grains: Grains) -> Dimensions:
        lanes = sorted(axis for axis in grains if isinstance(axis, Lane))
        return tuple((axis, max(1, axis.size // (grains[axis] & -grains[axis]))) for axis in lanes)

    def once(self, key: Hashable, axes: Iterable[Axis], make: Callable[[], Any]) -> Any:
        """Build something that depends on these variables, unless it is already there."""
        scope = self.scope_of(axes)
        if key not in scope.known:
            with self.at(scope):
                scope.known[key] = make()
        return scope.known[key]

    @contextmanager
    def at(self, scope: Scope) -> Iterator[None]:
        with scope.insertion_point:
            yield

    @contextmanager
    def loop(
        self,
        parent: Scope,
        counter: Axis,
        initial: Sequence[ir.Value] = (),
        trips: ir.Value | None = None,
        **attributes: Any,
    ) -> Iterator[Loop]:
        """An `scf.for` over a new scalar variable. Set `yielded` before leaving it."""
        with self.at(parent):
            start, step = constant(0, I32.type), constant(1, I32.type)
            stop = constant(counter.size, I32.type) if trips is None else trips
            types = [value.type for value in initial]
            op = create("scf.for", [start, stop, step, *initial], types, attributes, regions=1)
        loop = Loop(Scope(op.regions[0].blocks.append(I32.type, *types), parent.depth + 1), op)
        self.scalars[counter] = (loop.scope.block.arguments[0], loop.scope)
        parent.open_loops.append(op)
        with self.at(loop.scope):
            yield loop
            create("scf.yield", loop.yielded)
        parent.open_loops.pop()

    @contextmanager
    def only_if(self, condition: ir.Value) -> Iterator[Scope]:
        """An `scf.if` that stands in for the root, so that nothing is hoisted out of it."""
        outer, scalars = self.root, self.scalars
        op = create("scf.if", [condition], regions=2)
        self.root = Scope(op.regions[0].blocks.append(), known=dict(outer.known))
        self.scalars = {a: (v, self.root) for a, (v, scope) in scalars.items() if scope is outer}
        with self.at(self.root):
            yield self.root
            create("scf.yield")
        self.root, self.scalars = outer, scalars


def tensor_type(dimensions: Dimensions, element: ir.Type) -> ir.Type:
    return shaped([count for _, count in dimensions], element)


def union(*parts: Dimensions) -> Dimensions:
    counts: dict[Axis, int] = {}
    for axis, count in itertools.chain(*parts):
        counts[axis] = max(counts.get(axis, 1), count)
    return tuple(sorted(counts.items()))


def spread(tensor: Tensor, dimensions: Dimensions) -> ir.Value:
    """Repeat a tensor's values to fill more, or finer, dimensions."""
    value, element = tensor.value, element_type(tensor.value.type)
    if tensor.dimensions == dimensions:
        return value
    if not tensor.dimensions:
        return build("tt.splat", [value], tensor_type(dimensions, element))
    own, shape, filled = dict(tensor.dimensions), [count for _, count in tensor.dimensions], []
    for axis, count in dimensions:
        if axis in own and own[axis] in (1, count):
            filled.append(count)
            continue
        filled += [own[axis], count // own[axis]] if axis in own else [count]
        shape.insert(len(filled) - 1, 1)
        value = build("tt.expand_dims", [value], shaped(shape, element), axis=len(filled) - 1)
    if filled != shape:
        value = build("tt.broadcast", [value], shaped(filled, element))
    if len(filled) > len(dimensions):
        value = build("tt.reshape", [value], tensor_type(dimensions, element))
    return value

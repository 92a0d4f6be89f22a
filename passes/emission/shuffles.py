"""Builds each shuffle from a tensor that holds its whole axis.

One that only moves the bits of a lane's number is transposes and splits, which Triton turns into
changes of layout. Any other is a `tt.gather`, which costs several warp shuffles for each lane.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.builder import build, create, shaped
from opt_fuse.dialects_ext.expr import Expr, Reduce
from opt_fuse.dialects_ext.expr.combiners import identity
from opt_fuse.dialects_ext.expr.index import Index
from opt_fuse.dialects_ext.expr.ranges import undecided
from opt_fuse.dialects_ext.expr.tables import Array, values_at
from opt_fuse.dialects_ext.numerics.formats import I32, element_type, shape_of
from opt_fuse.passes.analysis.shuffles import Shuffle, as_shuffle, is_true_reduction
from opt_fuse.passes.emission.indices import apply
from opt_fuse.passes.emission.scopes import Dimensions, Tensor, spread, union
from opt_fuse.passes.emission.values import ValueEmitter
from opt_fuse.passes.emission.views import reshaped, transposed
from opt_fuse.passes.planning.plan import Block
from opt_fuse.targets.strategies import Role


class ShuffleEmitter(ValueEmitter):
    """Without this, a shuffle is the reduction that it is written as: right, but quadratic."""

    def expect(self, roots: Iterable[Expr]) -> None:
        super().expect(roots)
        self._reductions = dict.fromkeys(filter(is_true_reduction, self._reductions))

    def _build(self, node: Expr) -> Tensor:
        if not isinstance(node, Reduce) or (found := as_shuffle(node)) is None:
            return super()._build(node)
        picked = self._pick(node, found)
        inside = undecided([found.position, found.axis.size - 1 - found.position])
        if inside == ():
            return picked
        mask = self.tensor(expr.FALSE if inside is None else expr.within(inside))
        outside = self.tensor(identity(node.combiner, node.format))
        return apply("arith.select", [mask, picked, outside], node.format.type)

    def _pick(self, node: Reduce, found: Shuffle) -> Tensor:
        size, dimensions = found.axis.size, self._scopes.dimensions_of(node.grains)
        lane = self.plan.free_lane(Block(size, Role.DEPTH), node.grains)
        source = expr.substitute(found.source, {found.axis: lane.index})
        self.expect([source])
        held = union(self._scopes.dimensions_of(source.grains), ((lane, size),))
        last = held.index((lane, size))
        order = [*(n for n in range(len(held)) if n != last), last]
        windows = transposed(self.value(source, held), order)
        rows = _Rows(dimensions, held)
        matrix = reshaped(windows, [rows.count, size])
        if wiring := _wiring(found.position % size, rows):
            picked = _rewired(matrix, wiring)
        else:
            positions = spread(self._indices.index(found.position % size, I32), dimensions)
            type_ = shaped([rows.count, rows.length], node.format.type)
            picked = build("tt.gather", [matrix, rows.to_matrix(positions)], type_, axis=1)
        return Tensor(rows.from_matrix(picked), dimensions)


class _Rows:
    """A shuffle's result as a matrix, with one row for each window.

    Each dimension is two digits: which window, and which of the lanes that read that window.
    """

    def __init__(self, dimensions: Dimensions, held: Dimensions) -> None:
        self._dimensions, windows = dimensions, dict(held)
        pairs = [(windows.get(axis, 1), n // windows.get(axis, 1)) for axis, n in dimensions]
        self._digits = [digit for pair in pairs for digit in pair]
        self._order = [*range(0, len(self._digits), 2), *range(1, len(self._digits), 2)]
        self.count, self.length = math.prod(self._digits[::2]), math.prod(self._digits[1::2])

    def to_matrix(self, value: ir.Value) -> ir.Value:
        by_row = transposed(reshaped(value, self._digits), self._order)
        return reshaped(by_row, [self.count, self.length])

    def from_matrix(self, matrix: ir.Value) -> ir.Value:
        digits = reshaped(matrix, [self._digits[n] for n in self._order])
        restored = transposed(digits, sorted(range(len(self._order)), key=self._order.__getitem__))
        return reshaped(restored, [count for _, count in self._dimensions])

    def values(self, index: Index) -> Array | None:
        """An index at each element of the matrix, if it depends on the lanes alone."""
        if not index.grains.keys() <= dict(self._dimensions).keys():
            return None
        lines = [np.arange(0, axis.size, axis.size // count) for axis, count in self._dimensions]
        points = np.meshgrid(*lines, indexing="ij")
        found = values_at(index, dict(zip(dict(self._dimensions), points, strict=True)))
        found = np.broadcast_to(found, [count for _, count in self._dimensions])
        return found.reshape(self._digits).transpose(self._order).reshape(self.count, self.length)


@dataclass(frozen=True)
class _Wiring:
    """A position each of whose bits is fixed, or is one bit of the column's number."""

    fixed: int
    weights: list[int]
    """What each bit of the column adds, highest first: 0, or a power of two of its own."""


def _wiring(position: Index, rows: _Rows) -> _Wiring | None:
    if (found := rows.values(position)) is None:
        return None
    bits = range(rows.length.bit_length() - 2, -1, -1)
    fixed = int(found[0, 0])
    weights = [int(found[0, 1 << bit]) - fixed for bit in bits]
    used = [weight for weight in weights if weight]
    if any(w < 0 or w & w - 1 or w & fixed for w in used) or len(set(used)) < len(used):
        return None
    columns = np.arange(rows.length)
    wired = fixed + sum((columns >> bit & 1) * w for bit, w in zip(bits, weights, strict=True))
    return _Wiring(fixed, weights) if (found == wired).all() else None


def _rewired(matrix: ir.Value, wiring: _Wiring) -> ir.Value:
    weights, (count, size) = wiring.weights, shape_of(matrix.type)
    element = element_type(matrix.type)
    places = [size >> n for n in range(1, size.bit_length())]
    dropped = [place for place in places if place not in weights]
    order = [1 + places.index(place) for place in (*filter(None, weights), *dropped)]
    value = transposed(reshaped(matrix, [count, *[2] * len(places)]), [0, *order])
    for place in reversed(dropped):
        half = shaped(shape_of(value.type)[:-1], element)
        value = create("tt.split", [value], [half, half]).results[bool(wiring.fixed & place)]
    if not all(weights):
        value = reshaped(value, [count, *(2 if weight else 1 for weight in weights)])
        value = build("tt.broadcast", [value], shaped([count, *[2] * len(weights)], element))
    return reshaped(value, [count, 1 << len(weights)])

"""Cuts a write into pieces where it would otherwise compute the same products several times.

A rotary embedding reads a dot at its own column, and at the one half a head before or after it.
As one write that is three dots of the full width. Cut in the middle of each head, it is two writes
that share two dots of half the width. A concatenation falls apart into its products, and the
rest, which is only copied.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.expr import Load, Within, Write
from opt_fuse.dialects_ext.expr.index import ZERO, Axis, Index, Quotient, Remainder
from opt_fuse.passes.analysis.normal_form import normalize, reindex
from opt_fuse.passes.planning.schedule import dots_in
from opt_fuse.passes.planning.sections import identity_of

_MOST_PIECES = 4
_LONGEST_PERIOD = 1 << 20


def unfold(write: Write, cuts: int = 2) -> list[Write]:
    """Writes that store the same as a normalized one, with the fewest products among them."""
    dots = dots_in([write.value])
    if not dots:
        return [write]
    options = (_pieces(write, axis, *cut) for axis in write.axes for cut in _cuts(write, axis))
    best = min([[write], *options], key=_products)
    # A lone product that is only padded a little is best left whole.
    if len(best) == 1 or (len(dots) == 1 and 2 * _products(best) > _products([write])):
        return [write]
    if cuts == 1:
        return best
    again = [each for piece in best for each in unfold(piece, cuts - 1)]
    return min(best, again, key=_products)


def _products(writes: Sequence[Write]) -> int:
    """A dot is computed in every lane of its write, and once for writes of one shape."""
    found = {
        (identity_of(dot), dot.axis.size, tuple(axis.size for axis in write.axes))
        for write in writes
        for dot in dots_in([write.value])
    }
    return sum(depth * math.prod(shape) for _, depth, shape in found)


def _cuts(write: Write, axis: Axis) -> Iterator[tuple[int, list[int]]]:
    """Periods of an axis, each with the ends of the pieces that it may be cut into."""
    nodes = [node for node in expr.nodes([write.value]) if axis in node.grains]
    atoms = {atom for node in nodes for index in node.indices for atom in index.atoms()}
    periods = {a.modulus for a in atoms if isinstance(a, Remainder) and axis in a.grains}
    periods |= {a.divisor * n for a in atoms if isinstance(a, Quotient) for n in (1, 2)}
    conditions = {each for node in nodes if isinstance(node, Within) for each in node.conditions}
    conditions |= {each for node in nodes if isinstance(node, Load) for each in node.guards}
    conditions = {each for each in conditions if axis in each.grains}
    if not (periods or conditions):
        return
    for period in sorted({*periods, axis.size}):
        if axis.size % period == 0 and 1 < period <= _LONGEST_PERIOD:
            ends = {end for each in conditions for end in _changes(each, axis, period)}
            if not ends and period % 2 == 0:
                ends = {period // 2}
            if 0 < len(ends) < _MOST_PIECES:
                yield period, [0, *sorted(ends), period]


def _changes(condition: Index, axis: Axis, period: int) -> list[int]:
    """Where in the first period a condition starts or ceases to hold. It only guides the cut."""
    along = condition.substitute({other: ZERO for other in condition.grains if other != axis})
    holds = np.broadcast_to(along.evaluate({axis: np.arange(period)}) >= 0, period)
    return [int(end) + 1 for end in np.flatnonzero(holds[1:] != holds[:-1])[:_MOST_PIECES]]


def _pieces(write: Write, axis: Axis, period: int, ends: Sequence[int]) -> list[Write]:
    place, pieces = write.axes.index(axis), []
    outer = Axis(f"{axis.name}.0", axis.size // period)
    for start, end in itertools.pairwise(ends):
        inner = Axis(f"{axis.name}.1", end - start)
        axes = (*write.axes[:place], outer, inner, *write.axes[place + 1 :])
        position = outer.index * period + inner.index + start
        pieces.append(normalize(reindex(write, axes, {axis: position})))
    return pieces

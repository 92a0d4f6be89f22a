"""Index arithmetic that has no formula: evaluate it with NumPy, then look for one again."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from opt_fuse.dialects_ext.expr.index import (
    Axis,
    Choice,
    Grains,
    Index,
    Quotient,
    Remainder,
    Table,
    ceil_div,
    merge_grains,
)
from opt_fuse.dialects_ext.refusals import Reason

Array = np.ndarray[Any, Any]

MAX_POINTS = 1 << 22
"""The most points at which one piece of index arithmetic is evaluated."""
FEW_POINTS = 1 << 16
"""The most points evaluated only to find a simpler formula or a tighter range."""

ANALYSIS_LIMIT = Reason(
    "analysis-limit",
    f"Index arithmetic with no formula spans more than {MAX_POINTS:,} points or 62 bits, "
    "or expressions grow too wide, as in a sort, or deeper than Python's stack allows.",
    "Build addresses from sums, and from products, `//` and `%` by constants",
)


def point_count(grains: Grains) -> int:
    return math.prod(ceil_div(axis.size, grain) for axis, grain in grains.items())


def fits_int64(indices: Iterable[Index]) -> bool:
    """Whether NumPy can evaluate these, and without overflow."""
    return all(index.reach < 1 << 62 and not index.has_data for index in indices)


def values_at(index: Index, points: Mapping[Axis, Any]) -> Array:
    """An index at some points. Raises a `Refusal` where NumPy would overflow."""
    if index.has_data:
        raise ANALYSIS_LIMIT("its index arithmetic has no formula, and depends on data")
    if not fits_int64([index]):
        raise ANALYSIS_LIMIT("its index arithmetic needs more than 62 bits")
    return np.asarray(index.evaluate(points), np.int64)


def all_points(grains: Grains) -> dict[Axis, Array]:
    """One array for each axis, in sorted order, that together broadcast to every point."""
    if (count := point_count(grains)) > MAX_POINTS:
        raise ANALYSIS_LIMIT(f"its index arithmetic would be evaluated at {count:,} points")
    axes = sorted(grains)
    ranges = [np.arange(0, axis.size, grains[axis], dtype=np.int64) for axis in axes]
    return dict(zip(axes, np.meshgrid(*ranges, indexing="ij", sparse=True), strict=True))


def tabulate(function: Callable[..., Array], *operands: Index) -> Index:
    """Apply a NumPy function of int64 arrays to indices."""
    grains = merge_grains(operand.grains for operand in operands)
    points = all_points(grains)
    values = function(*(values_at(operand, points) for operand in operands))
    shape = tuple(array.size for array in points.values())
    values = np.broadcast_to(np.asarray(values, np.int64), shape)
    return from_values(values, [axis.index // grains[axis] for axis in points])


def from_values(values: Array, positions: Sequence[Index]) -> Index:
    """`values[positions]`, as a formula in every position that has one."""
    fitted = _fit(values, positions)
    # Fitting compares every value, but modulo 2^64. That proves only a formula that cannot wrap.
    if fitted.value is not None or fits_int64([fitted]):
        return fitted
    return Index({Table(tuple(positions), values): 1})


def _fit(values: Array, positions: Sequence[Index]) -> Index:
    formula, left, kept = Index.of(0), values, list[Index]()
    for position in positions:
        dimension = len(kept)
        first = left.take([0], axis=dimension)
        line = (left - first)[
            tuple(slice(None) if d == dimension else slice(1) for d in range(left.ndim))
        ]
        if np.array_equal(left, first + line):
            fitted = _fit_line(line.ravel(), position)
            formula += fitted or Index({Table((position,), line.ravel()): 1})
            left = first.squeeze(dimension)
        else:
            kept.append(position)
    return formula + (Index({Table(tuple(kept), left): 1}) if kept else int(left))


def _fit_line(values: Array, position: Index) -> Index | None:
    """Write a sequence as a weighted sum of the digits of its position, in some mixed radix."""
    if len(values) == 1:
        return Index.of(int(values[0]))
    steps = np.diff(values)
    step = int(steps[0])
    breaks = np.flatnonzero(steps != step) + 1
    if not len(breaks):
        return position * step + int(values[0])
    period = int(breaks[1] - breaks[0]) if len(breaks) > 1 else 0
    for run in (int(breaks[0]), period):
        phase = run - int(breaks[0])
        if phase < 0:
            continue
        block, within = np.divmod(np.arange(len(values)) + phase, run)
        flattened = values - step * within
        heads = flattened[np.flatnonzero(np.diff(block, prepend=-1))]
        if np.array_equal(flattened, heads[block]):
            outer = _fit_line(heads, (position + phase) // run)
            return outer and outer + (position + phase) % run * step
    return None


def has_table(index: Index) -> bool:
    return any(isinstance(atom, Table) for atom in index.atoms())


def connected(index: Index, links: Sequence[Index] = ()) -> list[tuple[Index, list[Index]]]:
    """Split the terms into parts that share no axis, each with the `links` that touch it."""
    parts: list[tuple[set[Axis], list[Index], list[Index]]] = []
    pieces = [(Index({atom: c}), False) for atom, c in index.terms.items()]
    for piece, is_link in pieces + [(link, True) for link in links]:
        axes, terms, joined = set(piece.grains), [piece] * (not is_link), [piece] * is_link
        for part in [part for part in parts if part[0] & axes]:
            parts.remove(part)
            axes, terms, joined = axes | part[0], part[1] + terms, part[2] + joined
        parts.append((axes, terms, joined))
    return [(Index.sum((term, 1) for term in terms), joined) for _, terms, joined in parts]


@lru_cache(maxsize=1 << 12)
def tidy(index: Index) -> Index:
    """The same values with fewer atoms, where evaluating them shows a simpler formula."""
    if index.is_affine:
        return index
    index = index.map_atoms(lambda atom: atom.rebuilt(*map(tidy, atom.operands)))
    result = Index.of(index.constant)
    for part, _ in connected(index):
        limit = MAX_POINTS if has_table(part) else FEW_POINTS
        if not part.is_affine and point_count(part.grains) <= limit and fits_int64([part]):
            part = min(part, tabulate(lambda values: values, part), key=_complexity)
        result += part
    return result


def _complexity(index: Index) -> tuple[int, ...]:
    atoms = list(index.atoms())
    return tuple(
        sum(isinstance(a, kind) for a in atoms) for kind in (Table, Choice, Quotient | Remainder)
    )

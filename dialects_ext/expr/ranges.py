"""The one decision procedure: the least and greatest value of an index over the live points.

A *condition* is an index that stands for `index >= 0`. *Facts* are conditions known to hold.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from opt_fuse.dialects_ext.expr.index import Index, merge_grains
from opt_fuse.dialects_ext.expr.tables import (
    FEW_POINTS,
    all_points,
    connected,
    fits_int64,
    point_count,
)

Conditions = tuple[Index, ...]

_FACTS_CHAINED = 3
"""How many facts one symbolic proof may add up."""


@lru_cache(maxsize=1 << 14)
def extent(index: Index, facts: Conditions = ()) -> tuple[int, int]:
    """Limits of `index` where the facts hold. They are exact unless a part is huge."""
    if not facts and index.is_affine:
        return index.bounds
    low = high = index.constant
    for part, known in connected(index, facts):
        if part.terms:
            part_low, part_high = _extent_of_part(part, tuple(known))
            low, high = low + part_low, high + part_high
    return low, high


def _extent_of_part(part: Index, facts: Conditions) -> tuple[int, int]:
    grains = merge_grains(index.grains for index in (part, *facts))
    if not facts and part.is_affine:
        return part.bounds
    if point_count(grains) > FEW_POINTS or not fits_int64((part, *facts)):
        return -_greatest(-part, facts, _FACTS_CHAINED), _greatest(part, facts, _FACTS_CHAINED)
    points = all_points(grains)
    live = np.ones([axis.size for axis in points.values()], bool)
    for fact in facts:
        live &= fact.evaluate(points) >= 0
    values = np.broadcast_to(part.evaluate(points), live.shape)[live]
    return (int(values.min()), int(values.max())) if values.size else part.bounds


def _greatest(index: Index, facts: Conditions, depth: int) -> int:
    """Adding a fact can only raise an index, so add those that cancel one of its terms."""
    best = index.bounds[1]
    for position, fact in enumerate(facts if depth else ()):
        for atom, weight in fact.terms.items():
            if weight * (coefficient := index.terms.get(atom, 0)) < 0:
                raised = index * abs(weight) + fact * abs(coefficient)
                others = facts[:position] + facts[position + 1 :]
                best = min(best, _greatest(raised, others, depth - 1) // abs(weight))
    return best


def decide(condition: Index, facts: Conditions = ()) -> bool | None:
    """Whether a condition holds at every live point, at none, or (None) is not known to."""
    low, high = condition.bounds
    if low < 0 <= high:
        low, high = extent(condition, facts)
    return True if low >= 0 else False if high < 0 else None


def lies_in(index: Index, low: int, high: int, facts: Conditions = ()) -> bool:
    """Whether `low <= index <= high` is proven."""
    return bool(decide(index - low, facts) and decide(high - index, facts))


def undecided(conditions: Iterable[Index], facts: Conditions = ()) -> Conditions | None:
    """A conjunction in its shortest form, or None if it never holds."""
    tightest: dict[Index, Index] = {}
    for condition in conditions:
        verdict = decide(condition, facts)
        if verdict is False:
            return None
        if verdict is None:
            while factored := condition.factor():
                condition = factored[1]
            shape = Index(condition.terms)
            if shape not in tightest or condition.constant < tightest[shape].constant:
                tightest[shape] = condition
    for shape, condition in tightest.items():
        if -shape in tightest and condition.constant + tightest[-shape].constant < 0:
            return None
    return tuple(sorted(tightest.values()))


def divide(index: Index, divisor: int, facts: Conditions = ()) -> tuple[Index, Index]:
    """Quotient and remainder, which are right wherever the facts hold."""
    whole, rest = index.split(divisor)
    if facts and rest.terms:
        low, high = extent(rest, facts)
        if low // divisor == high // divisor:
            return whole + low // divisor, rest - low // divisor * divisor
    return index // divisor, index % divisor

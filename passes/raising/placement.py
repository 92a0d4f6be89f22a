"""Turns the lanes of a store into the coordinates of a strided view.

A store is first seen over the machine's axes: program ids, loop counters and lanes. Each rewrite
is a one-to-one change of variables on the live points. When the mask is gone and the offset is
affine, the variables left are the coordinates, and each element is proven to be stored once.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from opt_fuse.dialects_ext.expr.index import (
    ZERO,
    Axis,
    Index,
    Quotient,
    Remainder,
    ceil_div,
    first_choice,
    split_digits,
)
from opt_fuse.dialects_ext.expr.ranges import Conditions, undecided
from opt_fuse.dialects_ext.expr.tables import (
    FEW_POINTS,
    Array,
    all_points,
    connected,
    from_values,
    tidy,
    values_at,
)
from opt_fuse.passes.raising.reasons import IRREGULAR_ACCESS, RACE
from opt_fuse.passes.raising.sizes import Size, keeps_first_rows

_MOST_REWRITES = 200


@dataclass(frozen=True)
class Placement:
    """The live points of a store, or a box of them."""

    machine: Mapping[Axis, Index]
    """Each axis of the machine, in terms of `variables`."""
    variables: tuple[Axis, ...]
    offset: Index
    conditions: Conditions = ()
    """Once it is a box, only those that depend on an unknown batch size are left."""

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The variables that move the offset, by falling stride."""
        moving = [axis for axis in self.variables if axis in self.offset.terms]
        return tuple(sorted(moving, key=lambda axis: -self.offset.terms[axis]))

    @property
    def repeats(self) -> tuple[Axis, ...]:
        """The variables along which the same element is stored again."""
        return tuple(axis for axis in self.variables if axis not in self.offset.terms)

    def change(self, mapping: Mapping[Axis, Index], new: Sequence[Axis]) -> Placement:
        kept = [axis for axis in self.variables if axis not in mapping]
        return Placement(
            {axis: index.substitute(mapping) for axis, index in self.machine.items()},
            (*kept, *(axis for axis in new if axis.size > 1)),
            tidy(self.offset.substitute(mapping)),
            tuple(tidy(condition.substitute(mapping)) for condition in self.conditions),
        )

    def settle(self, condition: Index, holds: bool) -> Placement:
        """The points where a condition holds, or those where it fails."""
        conditions = [c.settle(condition, holds) for c in self.conditions]
        conditions.append(condition if holds else -1 - condition)
        offset = self.offset.settle(condition, holds)
        return replace(self, offset=offset, conditions=tuple(conditions))


class Placer:
    def __init__(self, new_axis: Callable[[int], Axis], size: Size | None = None) -> None:
        self._new_axis, self._size = new_axis, size

    def place(
        self, offset: Index, conditions: Conditions, scalars: Sequence[Axis], lanes: Sequence[Axis]
    ) -> list[Placement]:
        """The boxes that a store covers. `scalars` are its program ids and loop counters.

        With an unknown size, they are the boxes at the top size. Of each, a smaller size is proven
        to cover just the first rows.
        """
        if (size := self._size) is None:
            return self._boxes(offset, conditions, scalars, lanes)
        if size in offset.grains or not all(map(size.is_weakest_at_top, conditions)):
            raise IRREGULAR_ACCESS("a smaller batch may store what a larger one does not")
        boxes = []
        for box in self._boxes(offset, tuple(map(size.at_top, conditions)), scalars, lanes):
            sized = (tidy(c.substitute(box.machine)) for c in conditions if size in c.grains)
            left = undecided(sized)
            if not (left and keeps_first_rows(size, box.axes, box.offset, left)):
                raise IRREGULAR_ACCESS("a store does not cover the batch's rows and no others")
            boxes.append(replace(box, conditions=left))
        return boxes

    def _boxes(
        self, offset: Index, conditions: Conditions, scalars: Sequence[Axis], lanes: Sequence[Axis]
    ) -> list[Placement]:
        machine = {axis: axis.index for axis in [*scalars, *lanes]}
        variables = tuple(axis for axis in machine if axis.size > 1)
        start = Placement(machine, variables, tidy(offset), tuple(map(tidy, conditions)))
        pending, done = self._renumber_tiles(start, set(scalars)), list[Placement]()
        for _ in range(_MOST_REWRITES):
            if not pending:
                return done
            state = pending.pop()
            if (left := undecided(state.conditions)) is None:
                continue
            state = replace(state, conditions=left)
            if not left and state.offset.is_affine:
                done.append(_ascending(state))
            elif (following := next(self._rewrites(state), None)) is not None:
                pending += reversed(following)
            else:
                break
        raise IRREGULAR_ACCESS("the elements that a store writes are not a strided view")

    def _rewrites(self, state: Placement) -> Iterator[list[Placement]]:
        for condition in state.conditions:
            if merged := self._merge(state, condition):
                yield self._restrict(*merged)
        if (fork := first_choice([state.offset, *state.conditions])) is not None:
            yield [state.settle(fork, holds) for holds in (True, False)]
        for index in (*state.conditions, state.offset):
            for atom in index.atoms():
                if isinstance(atom, Quotient | Remainder) and (m := self._merge(state, atom.inner)):
                    radix = atom.divisor if isinstance(atom, Quotient) else atom.modulus
                    yield self._split(*m, radix)
        for condition in state.conditions:
            if condition.is_affine:
                yield self._peel(state, condition)

    def _merge(self, state: Placement, index: Index) -> tuple[Placement, Axis, Index] | None:
        """If an index counts through its variables one by one, make that count a variable.

        Returns the new state, the new variable, and the index in terms of it.
        """
        if not index.is_affine:
            return None
        digits = sorted(index.grains, key=lambda axis: abs(index.terms[axis]), reverse=True)
        sizes = [axis.size for axis in digits]
        if any(abs(index.terms[a]) != math.prod(sizes[n + 1 :]) for n, a in enumerate(digits)):
            return None
        count, rising = self._new_axis(math.prod(sizes)), index.terms[digits[0]] > 0
        mapping = {
            axis: digit if (index.terms[axis] > 0) == rising else axis.size - 1 - digit
            for axis, digit in zip(digits, split_digits(count.index, sizes), strict=True)
        }
        return state.change(mapping, [count]), count, index.substitute(mapping)

    def _narrow(self, state: Placement, axis: Axis, first: int, last: int) -> list[Placement]:
        first, last = max(first, 0), min(last, axis.size - 1)
        if first > last:
            return []
        part = self._new_axis(last - first + 1)
        return [state.change({axis: part.index + first}, [part])]

    def _restrict(self, state: Placement, axis: Axis, condition: Index) -> list[Placement]:
        if condition.terms[axis] > 0:
            return self._narrow(state, axis, -condition.constant, axis.size - 1)
        return self._narrow(state, axis, 0, condition.constant)

    def _split(self, state: Placement, axis: Axis, inner: Index, radix: int) -> list[Placement]:
        """Make the quotient and the remainder of `inner` two variables."""
        low, high = inner.bounds
        upper = self._new_axis(high // radix - low // radix + 1)
        lower = self._new_axis(radix)
        value = (upper.index + low // radix) * radix + lower.index
        position = (value - inner.constant) * inner.terms[axis]
        split = state.change({axis: position}, [upper, lower])
        split = replace(split, conditions=(*split.conditions, position, axis.size - 1 - position))
        cuts = {1 if low % radix else 0, (high + 1) // radix - low // radix}
        return self._cut(split, upper, cuts)

    def _peel(self, state: Placement, condition: Index) -> list[Placement]:
        """Cut the leading variable where a condition stops holding for all the others."""
        axis = max(condition.grains, key=lambda axis: abs(condition.terms[axis]))
        weight = condition.terms[axis]
        ends = (condition - axis.index * weight).bounds
        cuts = {ceil_div(-end, weight) if weight > 0 else end // -weight + 1 for end in ends}
        if not any(0 < cut < axis.size for cut in cuts):
            cuts = {axis.size // 2}
        return self._cut(state, axis, cuts)

    def _cut(self, state: Placement, axis: Axis, cuts: set[int]) -> list[Placement]:
        inside = sorted(cut for cut in cuts if 0 < cut < axis.size)
        pieces = itertools.pairwise([0, *inside, axis.size])
        return [part for first, end in pieces for part in self._narrow(state, axis, first, end - 1)]

    def _renumber_tiles(self, state: Placement, scalars: set[Axis]) -> list[Placement]:
        """Undo a swizzle: number the live programs by where their tiles start."""
        atoms = [atom for index in (state.offset, *state.conditions) for atom in index.atoms()]
        for atom in atoms:
            # Split a long axis that `//` or `%` divides evenly, so that it needs no table.
            if isinstance(atom, Quotient | Remainder) and (axis := atom.inner.atom) in scalars:
                assert isinstance(axis, Axis)
                radix = atom.divisor if isinstance(atom, Quotient) else atom.modulus
                if axis.size > FEW_POINTS and axis.size % radix == 0:
                    upper, lower = self._new_axis(axis.size // radix), self._new_axis(radix)
                    split = state.change({axis: upper.index * radix + lower.index}, [upper, lower])
                    return self._renumber_tiles(split, scalars - {axis} | {upper, lower})
        tangled = {
            axis
            for atom in atoms
            if not isinstance(atom, Axis) and scalars.issuperset(atom.grains)
            for axis in atom.grains
        }
        if not tangled:
            return [state]
        for index in [*state.conditions, *(each for atom in atoms for each in atom.operands)]:
            if not tangled.isdisjoint(index.grains):
                tangled |= scalars.intersection(index.grains)
        points = all_points(dict.fromkeys(tangled, 1))
        live = np.ones([line.size for line in points.values()], bool)
        for condition in state.conditions:
            parts = [part for part, _ in connected(condition)]
            own = Index.sum((part, 1) for part in parts if tangled.issuperset(part.grains))
            live &= values_at(own + (condition - own).bounds[1], points) >= 0
        if not live.any():
            return []
        others = {axis: ZERO for axis in state.variables if axis not in tangled}
        origins = np.broadcast_to(values_at(state.offset.substitute(others), points), live.shape)
        order = np.argsort(origins[live], kind="stable")
        axes = [self._new_axis(size) for size in _lattice(origins[live][order])]
        mapping = {
            axis: from_values(
                np.broadcast_to(line, live.shape)[live][order].reshape([a.size for a in axes]),
                [a.index for a in axes],
            )
            for axis, line in points.items()
        }
        return [state.change(mapping, axes)]


def _lattice(origins: Array) -> list[int]:
    """The sizes of a box in which sorted numbers are evenly spaced along each axis, if any is."""
    sizes: list[int] = []
    while len(origins) > 1:
        steps = np.diff(origins)
        run = int(np.argmax(steps != steps[0])) + 1 if (steps != steps[0]).any() else len(origins)
        if len(origins) % run:
            run = len(origins)
        sizes.insert(0, run)
        origins = origins[::run]
    return sizes or [1]


def _ascending(state: Placement) -> Placement:
    """Make every stride positive, and check that no two points meet."""
    falling = [axis for axis in state.variables if state.offset.terms.get(axis, 0) < 0]
    state = state.change({axis: axis.size - 1 - axis.index for axis in falling}, falling)
    reach = 0
    for axis in reversed(state.axes):
        if state.offset.terms[axis] <= reach:
            raise RACE("the tiles of a store overlap or interleave")
        reach += state.offset.terms[axis] * (axis.size - 1)
    return state

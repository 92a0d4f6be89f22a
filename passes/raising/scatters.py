"""Stores whose address or mask is data. They keep the author's blocks of rows, and its mask."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.expr import TRUE, Expr, Iota, Load, Scatter, Write
from opt_fuse.dialects_ext.expr.group import Buffer
from opt_fuse.dialects_ext.expr.index import ZERO, Axis, Index, join_digits
from opt_fuse.dialects_ext.expr.loaded import data_in
from opt_fuse.dialects_ext.expr.tables import tidy
from opt_fuse.dialects_ext.numerics.formats import I32
from opt_fuse.passes.analysis.overlap import as_load, may_overlap
from opt_fuse.passes.raising import integers
from opt_fuse.passes.raising.addresses import Rows
from opt_fuse.passes.raising.memory import Store
from opt_fuse.passes.raising.reasons import CARRIED_IN_MEMORY, RACE

_FIRST_ROW = expr.const(0, I32)


def numbering(offset: Index, masks: Sequence[Expr], machine: Sequence[Axis]) -> Index:
    """A made-up offset that tells apart the points at which a store's place or mask may differ.

    Its slow digits are where the data in those comes from, so that placing it undoes a swizzle.
    """
    data = {atom: c for atom, c in offset.terms.items() if atom.is_data}
    sources = []
    for node in expr.nodes([*data_in([offset]), *masks]):
        if isinstance(node, Load | Iota):
            own = node.indices[0]
            sources.append(tidy(own.substitute({a: ZERO for a in own.grains if a not in machine})))
    digits = {_reduced(each): None for each in sources if each.terms}
    total = offset - Index(data)
    for digit in sorted(digits, key=lambda each: -max(map(machine.index, each.grains))):
        span = total.bounds[1] - total.bounds[0] + 1
        if span * digit.reach < 1 << 60:
            total += digit * span
    return total


def _reduced(index: Index) -> Index:
    return Index(index.terms).split(math.gcd(*index.terms.values()))[0]


@dataclass(frozen=True)
class Scattered:
    """One box of a scatter, over axes that are named by their position."""

    store: Store
    write: Write
    offset: Index
    """With the data in it."""
    program: tuple[Index, ...]
    counters: tuple[Index, ...]
    branches: tuple[Expr, ...]
    """The parts of its mask that say whether a program runs it."""

    @property
    def node(self) -> Scatter:
        assert self.write.scatter
        return self.write.scatter

    @staticmethod
    def of(
        store: Store, buffer: Buffer, offset: Index, parts: Sequence[Expr], combiner: str
    ) -> Scattered:
        """`parts` are its value, its mask, and when it is reached. Raises a `Refusal`."""
        box = store.placement
        axes = tuple(Axis(f"i{n}", axis.size) for n, axis in enumerate(box.axes))
        names = {old: new.index for old, new in zip(box.axes, axes, strict=True)}
        offset, (value, mask, reached) = offset.substitute(names), expr.substitute_all(parts, names)
        mask = expr.all_of([reached, mask])
        if not offset.has_data:
            last = buffer.bytes // store.format.bytes - 1
            mask = expr.all_of([mask, expr.within([offset, last - offset])])
            rows = Rows(_FIRST_ROW, 1, 0, offset, True)
        elif not (rows := Rows.of(offset, buffer, store.format, ())).is_whole:
            rows = Rows.of(offset, buffer, store.format, (), flat=True)
        node = Scatter(
            value.format, value, rows.row, mask, rows.count, rows.stride, rows.rest, combiner
        )
        order = join_digits([axis.index for axis in axes], [axis.size for axis in axes])
        program, counters = (
            tuple(box.machine[axis].substitute(names) for axis in some)
            for some in (store.program, [counter for _, counter in store.loops])
        )
        write = Write(store.buffer, axes, order, node)
        return Scattered(store, write, offset, program, counters, tuple(expr.conjuncts(reached)))


def combined(scatters: Sequence[Scattered], others: Sequence[Write]) -> list[tuple[Store, Write]]:
    """A launch's scatters as writes. Raises a `Refusal` if their order could matter."""
    kept: list[Scattered] = []
    for later in scatters:
        if not later.node.combiner and not _keeps_iterations_apart(later):
            raise CARRIED_IN_MEMORY("iterations may scatter to one element", later.store.op)
        for earlier in kept:
            if (both := _as_one(earlier, later)) is not None:
                kept[kept.index(earlier)] = both
                break
        else:
            kept.append(later)
    for first, second in itertools.combinations(kept, 2):
        if _may_meet(first.write, second.write) and not _are_unordered(first, second):
            raise RACE("two stores may scatter to one element", second.store.op)
    read = expr.nodes(write.value for write in (*others, *(each.write for each in kept)))
    touched = [*(node for node in read if isinstance(node, Load)), *map(as_load, others)]
    for each, load in itertools.product(kept, touched):
        if load.buffer == each.write.buffer and may_overlap(each.write, load):
            raise RACE("it may scatter to an element that it also reads or writes", each.store.op)
    return [(each.store, _plain(each) or each.write) for each in kept]


def _is_one_to_one(offset: Index) -> bool:
    reach = 0
    for atom, stride in sorted(offset.terms.items(), key=lambda term: term[1]):
        if not isinstance(atom, Axis) or stride <= reach:
            return False
        reach += stride * (atom.size - 1)
    return True


def _keeps_iterations_apart(each: Scattered) -> bool:
    """Lanes and programs that meet race in the original too, but a later iteration would win."""
    offset, counted = each.node.offset, _axes(each.counters)
    return not counted or (_is_one_to_one(offset) and counted <= offset.grains.keys())


def _axes(indices: Collection[Index]) -> set[Axis]:
    return {axis for index in indices for axis in index.grains}


def _may_meet(first: Write, second: Write) -> bool:
    return first.buffer == second.buffer and may_overlap(first, as_load(second))


def _are_unordered(first: Scattered, second: Scattered) -> bool:
    """Whether two scatters never meet, or only where nothing orders them in the original."""
    one, other = first.node, second.node
    if one.combiner or other.combiner:
        return (one.combiner, one.format) == (other.combiner, other.format)
    if first.store.op == second.store.op and not first.store.loops:
        return True
    if (one.stride, one.format) != (other.stride, other.format) or not one.stride:
        return False
    (low, high), (other_low, other_high) = one.offset.bounds, other.offset.bounds
    if max(high, other_high) - min(low, other_low) >= one.stride:
        return False
    if high < other_low or other_high < low:
        return True
    # A program has one row in each, and the two are a fixed distance apart, as keys and values are.
    distance = (first.offset - one.offset) - (second.offset - other.offset)
    alike = (first.program, first.write.axes) == (second.program, second.write.axes)
    of_program = {index.atom for index in first.program}
    return alike and bool(distance.value) and one.row.grains.keys() <= of_program


def _as_one(first: Scattered, second: Scattered) -> Scattered | None:
    """Stores to the same place from the two sides of a branch."""
    places = [
        (it.write.buffer, it.write.axes, it.offset, it.program, it.counters, it.node.format)
        for it in (first, second)
    ]
    if places[0] != places[1] or first.node.combiner or second.node.combiner:
        return None
    for own, other in itertools.product(first.branches, second.branches):
        if other is integers.negation(own) or own is integers.negation(other):
            masks = (
                [part for part in expr.conjuncts(it.node.mask) if part is not branch]
                for it, branch in ((first, own), (second, other))
            )
            mine, theirs = masks
            shared = [part for part in mine if part in theirs]
            rest = (expr.all_of(p for p in parts if p not in shared) for parts in (mine, theirs))
            differing = expr.select(own, *rest)
            mask = expr.all_of([*shared, TRUE if set(mine) == set(theirs) else differing])
            value = expr.select(own, first.node.value, second.node.value)
            write = replace(first.write, value=replace(first.node, value=value, mask=mask))
            branches = tuple(each for each in first.branches if each in shared)
            return replace(first, write=write, branches=branches)
    return None


def _plain(each: Scattered) -> Write | None:
    """A scatter that turns out to store a whole strided view."""
    node, write = each.node, each.write
    is_known = node.mask is TRUE and not each.offset.has_data and not node.combiner
    if is_known and _is_one_to_one(node.offset) and node.offset.grains.keys() == set(write.axes):
        return replace(write, offset=node.offset, value=node.value)
    return None

"""Rules for loops. A carried value gets a closed form, or becomes a reduction."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

import numpy as np

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.expr import Const, Expr, Load, Op
from opt_fuse.dialects_ext.expr.combiners import COMBINERS, combine, identity, selecting_combiner
from opt_fuse.dialects_ext.expr.index import ZERO, Axis, Index, merge_grains
from opt_fuse.dialects_ext.expr.tables import (
    ANALYSIS_LIMIT,
    all_points,
    from_values,
    tidy,
    values_at,
)
from opt_fuse.dialects_ext.numerics.formats import I1, format_of
from opt_fuse.dialects_ext.traits import TRAITS
from opt_fuse.passes.raising import integers
from opt_fuse.passes.raising.reasons import DATA_DEPENDENT, SCAN
from opt_fuse.passes.raising.scope import Found, Frame, Scope
from opt_fuse.passes.raising.trips import Loop, forwarded, unknown_number
from opt_fuse.passes.raising.walk import Query, Rule, Walker
from opt_fuse.passes.remarks import Refusal

_MOST_UNROLLED = 16
"""Trips up to which data that is no reduction is unrolled."""
_MOST_STEPPED = 1024
"""Trips up to which a carried index with no closed form is worked out trip by trip."""


class _Carried:
    """One lane of one value that a loop carries."""

    def __init__(
        self, walker: Walker, loop: Loop, number: int, query: Query, asker: Frame | None
    ) -> None:
        self._walker, self._loop, self._number, self._query = walker, loop, number, query
        self._asker = asker
        self._initial = self._find(loop.initial[number], loop.scope)

    def after(self, trips: Index) -> Found:
        most, as_index = self._loop.most_trips, self._query.as_index
        if trips.value == 0 or most == 0:
            return self._initial
        if trips.value is not None and self._asker and self._asker.unrolled:
            return self._unrolled(trips.value - 1)
        if most == 1:
            sides = (lambda _: self._unrolled(0)), (lambda _: self._initial)
            return self._walker.choose(expr.within([trips - 1]), self._loop.scope, *sides)
        trip, done = self._walker.new_axis(most), self._walker.new_axis(most + 1)
        try:
            if as_index:
                return tidy(self._closed_index(trip, done).substitute({done: trips}))
            return self._data_after(trip, done, trips)
        except Refusal as refusal:
            if refusal.reason is not SCAN or most > (_MOST_STEPPED if as_index else _MOST_UNROLLED):
                raise
            if trips.value is None and not as_index:
                raise
        values = [self._initial, *map(self._unrolled, range(most))]
        if trips.value is not None:
            return values[min(max(trips.value, 0), most)]
        return _stack(cast(list[Index], values), trips)

    def _find(self, value: ir.Value, scope: Scope) -> Found:
        return self._walker.find(value, self._query.lanes, scope, self._query.as_index)

    def _yielded(self, frame: Frame, scope: Scope) -> Found:
        return self._find(self._loop.yielded[self._number], scope.enter(frame))

    def _unrolled(self, trip: int) -> Found:
        return self._yielded(Frame(self._loop.op, Index.of(trip), unrolled=True), self._loop.scope)

    def _update(self, counter: Index, before: Found, only_live: bool = False) -> Found:
        """What an iteration yields when it is given a placeholder."""
        pending = [(n, lanes, None) for n, lanes, _ in self._asker.assumed] if self._asker else []
        frame = Frame(self._loop.op, counter, (*pending, (self._number, self._query.lanes, before)))
        live = [counter, self._loop.runs(counter)] if only_live else []
        return self._yielded(frame, self._loop.scope.given(live))

    def _closed_index(self, trip: Axis, done: Axis) -> Index:
        """The value as a function of the number of trips done."""
        initial, (unknown, before) = cast(Index, self._initial), unknown_number(self._walker)
        scan = SCAN("a carried index is not advanced by adding to it")
        try:
            updated = cast(Index, self._update(trip.index, before))
        except Refusal as refusal:
            raise scan if refusal.reason is ANALYSIS_LIMIT else refusal from None
        if unknown not in updated.grains:
            later = cast(Index, self._update(done.index - 1, before))
            missing = tidy(initial - later.substitute({done: ZERO}))
            return integers.choose_index(expr.within([-done.index]), later + missing, later)
        step = updated - before
        if unknown in step.grains:
            raise scan
        if step.value is not None:
            return initial + done.index * step.value
        grains = {**step.grains, trip: 1}
        points = all_points(grains)
        steps = np.broadcast_to(values_at(step, points), [line.size for line in points.values()])
        along = list(points).index(trip)
        sums = np.insert(np.cumsum(steps, along), 0, 0, along)
        positions = [done.index if a == trip else a.index // grains[a] for a in points]
        return initial + from_values(sums, positions)

    def _data_after(self, trip: Axis, done: Axis, trips: Index) -> Expr:
        initial = cast(Expr, self._initial)
        before = Load(initial.format, -1, Index.of(int(trip.name[1:])))
        updated = cast(Expr, self._update(trip.index, before, only_live=True))
        conditions, others = integers.implied(updated)
        is_mask = initial.format is I1 and others == [before]
        if updated is before:
            return initial
        if before not in expr.nodes([updated]):
            return expr.substitute(self._latest(done, before), {done: trips})
        if is_mask and all(_never_rises(c, trip) for c in conditions):
            latest = expr.within(c.substitute({trip: done.index - 1}) for c in conditions)
            later = expr.op("arith.andi", [initial, latest])
            if expr.substitute(later, {done: ZERO}) is not initial:
                later = expr.select(expr.within([done.index - 1]), later, initial)
            return expr.substitute(later, {done: trips})
        if self._asker is not None:
            raise SCAN("a running total is used inside its loop")
        combiner, term = _contribution(_select_as_op(updated, before, initial), before)
        if combiner is None or term is None:
            return initial
        runs = expr.within([self._loop.runs(trip.index)], self._loop.scope.facts)
        term = expr.select(runs, term, identity(combiner, term.format))
        return combine(combiner, initial, expr.reduce(combiner, term, trip))

    def _latest(self, done: Axis, before: Expr) -> Expr:
        """A value that each trip replaces, as a function of the number of trips done."""
        initial = cast(Expr, self._initial)
        later = cast(Expr, self._update(done.index - 1, before))
        if before not in expr.nodes([later]) and expr.substitute(later, {done: ZERO}) is initial:
            return later  # The initial value fits the same formula, as that of a prefetch does.
        later = cast(Expr, self._update(done.index - 1, before, only_live=True))
        if before in expr.nodes([later]):
            raise SCAN("a carried value is replaced on some trips only")
        return expr.select(expr.within([done.index - 1]), later, initial)


def _never_rises(condition: Index, trip: Axis) -> bool:
    weight = condition.terms.get(trip, 0)
    return weight <= 0 and trip not in (condition - trip.index * weight).grains


def _stack(values: list[Index], position: Index) -> Index:
    changes = [value - values[0] for value in values]
    grains = merge_grains(change.grains for change in changes)
    if not all(change.bounds[1] - change.bounds[0] < 1 << 40 for change in changes):
        raise SCAN("a carried pointer moves from one buffer to another")
    points = all_points({**grains, Axis("", len(values)): 1})
    shape = [line.size for line in points.values()]
    rows = [np.broadcast_to(values_at(change, points), [1, *shape[1:]]) for change in changes]
    others = [axis.index // grains[axis] for axis in sorted(grains)]
    return values[0] + from_values(np.concatenate(rows), [position, *others])


def _select_as_op(updated: Expr, total: Expr, initial: Expr) -> Expr:
    """A maximum or minimum for one that is written as a comparison and a select."""
    if isinstance(updated, Op) and updated.name == "arith.select" and total in updated.operands[1:]:
        term = next(side for side in updated.operands[1:] if side is not total)
        is_number = isinstance(initial, Const) and initial.number == initial.number
        for assume_number in (False, is_number):
            if combiner := selecting_combiner(updated, total, term, assume_number):
                return expr.op(combiner, [total, term])
    return updated


def _contribution(node: Expr, total: Expr) -> tuple[str | None, Expr | None]:
    """`(combiner, term)` such that `node` is `combiner(total, term)`; Nones for `total` itself."""
    if node is total:
        return None, None
    scan = SCAN("a carried value is not a plain sum, maximum or minimum")
    if not isinstance(node, Op):
        raise scan
    name, operands = node.name, list(node.operands)
    holds = [total in expr.nodes([operand]) for operand in operands]
    if name == "arith.select" and holds == [False, True, True]:
        sides = [_contribution(operand, total) for operand in operands[1:]]
        combiners = {combiner for combiner, _ in sides if combiner}
        if len(combiners) != 1:
            raise scan
        (combiner,) = combiners
        terms = [term or identity(combiner, node.format) for _, term in sides]
        return combiner, expr.select(operands[0], *terms)
    if name == "math.fma" and holds == [False, False, True]:
        name, operands = "arith.addf", [operands[2], expr.op("arith.mulf", operands[:2])]
    elif name == "arith.subf" and holds == [True, False]:
        name, operands[1] = "arith.addf", expr.op("arith.negf", [operands[1]])
    elif name == "arith.subi" and holds == [True, False]:
        name, operands[1] = "arith.addi", expr.op(name, [expr.const(0, node.format), operands[1]])
    elif holds == [False, True]:
        operands.reverse()
    elif holds != [True, False]:
        raise scan
    inner, earlier = _contribution(operands[0], total)
    if name not in COMBINERS or inner not in (None, name):
        raise scan
    return name, combine(name, earlier, operands[1]) if earlier else operands[1]


def _argument(walker: Walker, op: ir.Operation, query: Query) -> Found:
    *outer, frame = query.scope.frames
    number = query.value.arg_number - (op.name == "scf.for")
    if query.value.owner != op.regions[0].blocks[0]:
        return walker.find(forwarded(op)[number], query.lanes, query.scope, query.as_index)
    for assumed, lanes, placeholder in frame.assumed:
        if assumed == number:
            if placeholder is None or lanes != query.lanes:
                raise SCAN("carried values feed one another, or their lanes move")
            if bool(query.as_index) != isinstance(placeholder, Index):
                raise DATA_DEPENDENT("an address, a bound or a mask depends on carried data")
            return placeholder
    loop = Loop(walker, op, replace(query.scope, frames=tuple(outer)))
    if number >= 0:
        return _Carried(walker, loop, number, query, frame).after(frame.counter)
    index = walker.index(op.operands[0], (), loop.scope) + frame.counter * loop.step
    return index if query.as_index else expr.iota(index, format_of(query.value.type))


def _result(walker: Walker, op: ir.Operation, query: Query) -> Found:
    loop, number = Loop(walker, op, query.scope), query.value.result_number
    if op.name == "scf.while":
        source, block = forwarded(op)[number], op.regions[0].blocks[0]
        if source not in list(block.arguments):
            last = query.scope.enter(Frame(op, loop.trips))
            return walker.find(source, query.lanes, last, query.as_index)
        number = source.arg_number
    found = _Carried(walker, loop, number, query, None).after(loop.trips)
    return expr.opaque(found) if isinstance(found, Expr) else found


RULES: dict[str, Rule] = {
    name + suffix: rule
    for name, traits in TRAITS.items()
    if traits.is_loop
    for suffix, rule in (("", _result), (".argument", _argument))
}

"""How many times a loop runs."""

from __future__ import annotations

from opt_fuse.dialects_ext.attributes import IntPredicate
from opt_fuse.dialects_ext.bindings import ir, ops_in
from opt_fuse.dialects_ext.builder import defining_op, get_attribute
from opt_fuse.dialects_ext.expr.index import ZERO, Axis, Index, ceil_div, choice
from opt_fuse.dialects_ext.expr.ranges import decide, extent, lies_in
from opt_fuse.dialects_ext.numerics.formats import format_of, is_pointer
from opt_fuse.passes.raising.reasons import UNSUPPORTED_OP
from opt_fuse.passes.raising.scope import Frame, Scope
from opt_fuse.passes.raising.walk import Walker

_SIGNED_ORDERS = (IntPredicate.SLT, IntPredicate.SLE, IntPredicate.SGT, IntPredicate.SGE)


def unknown_number(walker: Walker) -> tuple[Axis, Index]:
    """An index that may be any 64-bit number or address, and the axis in it."""
    axis = walker.new_axis(1 << 66)
    return axis, axis.index - (1 << 65)


def forwarded(loop: ir.Operation) -> list[ir.Value]:
    """What the test of an `scf.while` hands to its body and to its results."""
    return list(ops_in(loop.regions[0].blocks[0])[-1].operands)[1:]


class Loop:
    """A counted loop, as seen from the scope around it: it runs while `counter * step < span`."""

    def __init__(self, walker: Walker, op: ir.Operation, scope: Scope) -> None:
        self.op, self.scope = op, scope
        self.yielded = list(ops_in(op.regions[len(op.regions) - 1].blocks[0])[-1].operands)
        self.initial = list(op.operands)[len(op.operands) - len(self.yielded) :]
        self._span, step = self._while(walker) if op.name == "scf.while" else self._for(walker)
        if step.terms and decide(step - 1, scope.facts) and decide(step - self._span, scope.facts):
            # One trip at most, as in a persistent kernel on a small batch, so any step will do.
            step = Index.of(extent(step, scope.facts)[1])
        if step.value is None or step.value <= 0 or "unsignedCmp" in op.attributes:
            raise UNSUPPORTED_OP("a loop does not count towards its end in equal steps", op)
        self.step = step.value
        self.most_trips = max(0, ceil_div(extent(self._span, scope.facts)[1], self.step))

    def runs(self, counter: Index) -> Index:
        """The condition for an iteration to take place."""
        return self._span - counter * self.step - 1

    @property
    def trips(self) -> Index:
        return choice(self._span, (self._span + (self.step - 1)) // self.step, ZERO)

    def _for(self, walker: Walker) -> tuple[Index, Index]:
        start, stop, step = (walker.number(value, (), self.scope) for value in self.op.operands[:3])
        return stop - start, step

    def _while(self, walker: Walker) -> tuple[Index, Index]:
        """Work the test out with an unknown for each carried value, and see how each moves."""
        refusal = UNSUPPORTED_OP("a `while` loop does not count up or down to a limit", self.op)
        test = defining_op(ops_in(self.op.regions[0].blocks[0])[-1].operands[0])
        if test is None or test.name != "arith.cmpi" or is_pointer(test.operands[0].type):
            raise refusal
        kind, bits = get_attribute(test, "predicate"), format_of(test.operands[0].type).bits
        unknowns = [unknown_number(walker) for _ in self.initial]
        assumed = tuple((number, (), index) for number, (_, index) in enumerate(unknowns))
        counter = walker.new_axis(1 << bits)
        inside = self.scope.enter(Frame(self.op, counter.index, assumed))
        sides = [walker.index(value, (), inside) for value in test.operands]
        for (axis, index), first, later in zip(unknowns, self.initial, self.yielded, strict=True):
            if any(axis in side.grains for side in sides):
                if (step := (walker.index(later, (), inside) - index).value) is None:
                    raise refusal
                now = walker.index(first, (), self.scope) + counter.index * step
                sides = [side.substitute({axis: now - index.constant}) for side in sides]
        left, right = sides if kind.relation in ("lt", "le") else sides[::-1]
        step = (left - right).terms.get(counter, 0)
        span = right - left + counter.index * step + int(kind.relation in ("le", "ge"))
        if kind not in _SIGNED_ORDERS or step <= 0 or counter in span.grains:
            raise refusal
        trips = walker.new_axis(max(0, ceil_div(span.bounds[1], step)) + 1).index
        limit = 1 << bits - 1
        if not all(lies_in(side.substitute({counter: trips}), -limit, limit - 1) for side in sides):
            raise refusal
        return span, Index.of(step)

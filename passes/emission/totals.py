"""The running total of one reduction in a loop: how it starts, takes a step, and ends."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Protocol

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.builder import build
from opt_fuse.dialects_ext.expr import Dot, Expr, Op, Reduce
from opt_fuse.dialects_ext.expr.combiners import identity
from opt_fuse.dialects_ext.expr.index import Index, ceil_div
from opt_fuse.dialects_ext.numerics.formats import F32, F64
from opt_fuse.passes.analysis.boundaries import stored
from opt_fuse.passes.emission.lane_sums import add_pairwise, reduce_along
from opt_fuse.passes.emission.scopes import Dimensions, Tensor, union
from opt_fuse.passes.planning.plan import KernelPlan, Lane

Carried = list[ir.Value]
"""What a loop carries for one reduction. It is empty where one step needs no loop."""


class Values(Protocol):
    """What a total needs of the emitter."""

    plan: KernelPlan

    def dimensions_of(self, node: Expr) -> Dimensions: ...

    def tensor(self, node: Expr) -> Tensor: ...

    def value(self, node: Expr, dimensions: Dimensions) -> ir.Value: ...

    def operand(self, node: Expr, dimensions: Dimensions) -> ir.Value: ...

    def define(self, node: Expr, make: Callable[[], ir.Value]) -> None: ...


class Total:
    """It stays spread over the loop's lanes until the end."""

    def __init__(self, values: Values, node: Reduce | Dot, position: Index, lane: Lane) -> None:
        self.node, self._values, self._lane, self._position = node, values, lane, position
        live = expr.within([node.axis.size - 1 - position])
        # The mask comes after the arithmetic, since a padded zero need not stay zero through it.
        self.terms = [
            expr.select(live, term, identity(node.combiner, term.format))
            if live is not expr.TRUE
            else term
            for term in expr.substitute_all(node.children, {node.axis: position})
        ]
        if isinstance(node, Reduce) and expr.is_ordered(node):
            # A product is rounded before it is added, whether or not a merge brought it here.
            self.terms = list(map(stored, self.terms))

    @cached_property
    def _total(self) -> Dimensions:
        along = ((self._lane, self._lane.size),) if self._lane.size > 1 else ()
        return union(self._values.dimensions_of(self.node), along)

    @property
    def _spare_combiner(self) -> str:
        """What makes one value of the lanes that the result does not have."""
        return self.node.combiner

    def _at_step(self, node: Expr) -> Expr:
        return expr.substitute(node, {self.node.axis: self._position})

    def start(self) -> Carried:
        return [self._values.value(identity(self.node.combiner, self.node.format), self._total)]

    def step(self, carried: Carried) -> Carried:
        node, (term, *_) = self.node, self.terms
        if not carried:
            return [self._values.value(term, self._total)]
        name, terms = node.combiner, [term]
        if (
            name == "arith.addf"
            and node.format in (F32, F64)
            and isinstance(term, Op)
            and term.name == "arith.mulf"
        ):
            name, terms = "math.fma", list(term.operands)
        operands = [self._values.value(part, self._total) for part in terms]
        return [build(name, [*operands, *carried], carried[0].type)]

    def finish(self, carried: Carried) -> Tensor:
        left, (total,) = self._total, carried
        for spare in (entry for entry in self._total if entry[0] not in self.node.grains):
            along, left = left.index(spare), tuple(entry for entry in left if entry != spare)
            total = reduce_along(total, along, self._spare_combiner)
        return Tensor(total, left)


class PairwiseTotal(Total):
    """Each trip adds one subtree. The trips meet as the bits of their counter do: after the total,
    the loop carries for each bit the sum of the trips on which it was last 0."""

    @cached_property
    def _results(self) -> Dimensions:
        return tuple(entry for entry in self._total if entry[0] != self._lane)

    def start(self) -> Carried:
        bits = (ceil_div(self.node.axis.size, self._lane.size) - 1).bit_length()
        zero = identity(self.node.combiner, self.node.format)
        return [self._values.value(zero, self._results)] * (1 + bits)

    def step(self, carried: Carried) -> Carried:
        terms = Tensor(self._values.value(self.terms[0], self._total), self._total)
        total, lefts = add_pairwise(terms, self._lane).value, []
        for bit, left in enumerate(carried[1:]):
            is_set = expr.within([self._position // (self._lane.size << bit) % 2 - 1])
            is_right = self._values.value(is_set, self._results)
            zero = self._values.value(expr.const(0, self.node.format), self._results)
            lefts.append(build("arith.select", [is_right, left, total], total.type))
            sibling = build("arith.select", [is_right, left, zero], total.type)
            total = build("arith.addf", [sibling, total], total.type)
        return [total, *lefts]

    def finish(self, carried: Carried) -> Tensor:
        return Tensor(carried[0], self._results)

"""Builds the tensors of a kernel from expressions over its block and lane variables."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import chain

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.attributes import IMPRECISE_TERMS, OVERFLOWING_TERMS
from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.builder import attribute, build, create
from opt_fuse.dialects_ext.expr import (
    Const,
    Dot,
    Expr,
    Iota,
    Load,
    Op,
    Order,
    Param,
    Reduce,
    Variable,
    Within,
)
from opt_fuse.dialects_ext.expr.combiners import identity
from opt_fuse.dialects_ext.expr.index import Axis, Index, ceil_div
from opt_fuse.dialects_ext.expr.scalar_ir import build_op, const_attribute
from opt_fuse.dialects_ext.numerics.formats import F32, F64
from opt_fuse.dialects_ext.numerics.library_calls import fence_symbol
from opt_fuse.dialects_ext.numerics.scalar_ops import STORED
from opt_fuse.passes.analysis.back_end import SAFE_INT8_TERMS
from opt_fuse.passes.analysis.boundaries import is_boundary, stored
from opt_fuse.passes.emission import shields
from opt_fuse.passes.emission.descriptors import descriptor_load
from opt_fuse.passes.emission.indices import IndexEmitter
from opt_fuse.passes.emission.lane_sums import add_pairwise, reduce_along
from opt_fuse.passes.emission.scopes import (
    Dimensions,
    Scope,
    Scopes,
    Tensor,
    spread,
    tensor_type,
    union,
)
from opt_fuse.passes.planning.plan import Block, KernelPlan, Lane
from opt_fuse.targets.strategies import Role

_NO_LIMIT = 1 << 30

Carried = list[ir.Value]
"""What a loop carries for one reduction. It is empty where one step needs no loop."""


def filled(node: Const, dimensions: Dimensions) -> ir.Value:
    type_, scalar = tensor_type(dimensions, node.format.type), const_attribute(node)
    value = ir.DenseElementsAttr.get_splat(type_, scalar) if dimensions else scalar
    return build("arith.constant", [], type_, value=value)


class ValueEmitter:
    def __init__(
        self,
        plan: KernelPlan,
        scopes: Scopes,
        indices: IndexEmitter,
        parameter: Callable[[Param | Variable], ir.Value],
    ) -> None:
        self.plan, self._scopes, self._indices, self._parameter = plan, scopes, indices, parameter
        self._reductions: dict[Reduce | Dot, None] = {}

    def expect(self, roots: Iterable[Expr]) -> None:
        """Announce values, so that their reductions can share loops."""
        self._reductions |= {n: None for n in expr.nodes(roots) if isinstance(n, Reduce | Dot)}

    def tensor(self, node: Expr) -> Tensor:
        found: Tensor = self._scopes.once(node, node.grains, lambda: self._build(node))
        return found

    def value(self, node: Expr, dimensions: Dimensions) -> ir.Value:
        def make() -> ir.Value:
            if isinstance(node, Const) and not isinstance(node, Param):
                return filled(node, dimensions)
            return spread(self.tensor(node), dimensions)

        return self._scopes.once((node, dimensions), node.grains, make)

    def operand(self, node: Expr, dimensions: Dimensions) -> ir.Value:
        """A dot's operand. One that is computed for a lone row gets its second axis by a reshape.

        Triton carries the dot's layout back through an `expand_dims`, and each thread would then
        compute a quarter of the row instead of its own share.
        """
        own = dict(self._scopes.dimensions_of(node.grains))
        if len(own) != 1 or not isinstance(node, Op) or _as_masked_load(node):
            return self.value(node, dimensions)
        padded = tuple((axis, own.get(axis, 1)) for axis, _ in dimensions)
        row = build("tt.reshape", [self.tensor(node).value], tensor_type(padded, node.format.type))
        return spread(Tensor(row, padded), dimensions)

    def _build(self, node: Expr) -> Tensor:
        dimensions = self._scopes.dimensions_of(node.grains)
        match node:
            case Param() | Variable():
                return Tensor(self._parameter(node))
            case Const():
                return Tensor(filled(node, ()))
            case Iota():
                return self._indices.index(node.index, node.format)
            case Within():
                return self._indices.mask(node.conditions)
            case Load():
                return Tensor(self.plan.loads.load(self, node, dimensions), dimensions)
            case Reduce() | Dot():
                return self._reduce(node)
        assert isinstance(node, Op)
        if zero_filled := _as_masked_load(node):
            return self.tensor(zero_filled)
        operands = [self.value(operand, dimensions) for operand in shields.shielded_operands(node)]
        if node.name == STORED:
            return Tensor(operands[0], dimensions)
        type_ = tensor_type(dimensions, node.format.type)
        value = build_op(node, operands, type_)
        if is_boundary(node):
            symbol = fence_symbol(self.plan.gpu.arch.backend, node.format)
            value.owner.attributes["symbol"] = attribute(symbol)
        return Tensor(value, dimensions)

    def through_descriptor(self, node: Load, dimensions: Dimensions) -> ir.Value | None:
        return descriptor_load(node, dimensions, self.plan, self._scopes, self._indices)

    def through_pointers(self, node: Load, dimensions: Dimensions) -> ir.Value:
        pointer = self._indices.pointer(node.buffer, node.format, node.offset, dimensions)
        operands = [spread(pointer, dimensions)]
        if node.guards:
            operands.append(spread(self._indices.mask(node.guards), dimensions))
            operands.append(self.value(expr.const(0, node.format), dimensions))
        segments = ir.DenseI32ArrayAttr.get([1, *[int(bool(node.guards))] * 2])
        type_ = tensor_type(dimensions, node.format.type)
        return build("tt.load", operands, type_, operandSegmentSizes=segments)

    def _block_of(self, node: Reduce | Dot) -> Block:
        around = math.prod(count for _, count in self._scopes.dimensions_of(node.grains))
        return self.plan.block_of(node, around)

    def _siblings(self, node: Reduce | Dot, scope: Scope) -> list[Reduce | Dot]:
        """The reductions that can share this one's loop. Of one height, none needs another."""
        return [
            other
            for other in {node: None, **self._reductions}
            if (other.axis, other.height) == (node.axis, node.height)
            and other not in scope.known
            and all(axis in self._scopes.scalars or isinstance(axis, Lane) for axis in other.grains)
            and self._scopes.scope_of(other.grains) is scope
            and self._block_of(other) == self._block_of(node)
        ]

    def _reduce(self, node: Reduce | Dot) -> Tensor:
        scope, block, size = (
            self._scopes.scope_of(node.grains),
            self._block_of(node),
            node.axis.size,
        )
        siblings = self._siblings(node, scope)
        lane = self.plan.free_lane(block, (axis for sibling in siblings for axis in sibling.grains))
        counter = self._scopes.new_scalar(ceil_div(size, block.lanes))
        position = counter.index * block.lanes + lane.index
        sums = [
            (_PairwiseSum if sibling.order is Order.PAIRWISE else _Sum)(
                self, sibling, position, lane, self._held(sibling, lane)
            )
            for sibling in siblings
        ]
        with self._steps(scope, counter, sums) as totals:
            self.expect(term for total in sums for term in total.terms)
            for number, total in enumerate(sums):
                totals[number] = total.step(totals[number])
        for total, value in zip(sums, totals, strict=True):
            scope.known[total.node] = total.finish(value)
        result: Tensor = scope.known[node]
        return result

    def _held(self, node: Reduce | Dot, lane: Lane) -> Dimensions:
        """The dimensions of a running total. A dot repeats a lone row or column to fill a tile."""
        result = self._scopes.dimensions_of(node.grains)
        if isinstance(node, Reduce):
            return union(result, ((lane, lane.size),) if lane.size > 1 else ())
        roles = {axis.role for axis, _ in result if isinstance(axis, Lane)}
        missing = [self.plan.side(role) for role in self.plan.operands if role not in roles]
        return union(result, tuple((self.plan.lane(side, 49), side.lanes) for side in missing))

    @contextmanager
    def _steps(self, scope: Scope, counter: Axis, sums: Sequence[_Sum]) -> Iterator[list[Carried]]:
        """The running totals, which hold the results after the block. One step needs no loop."""
        if counter.size == 1:
            yield [[] for _ in sums]
            return
        attributes = {}
        if any(isinstance(total.node, Dot) or total.node.height > 1 for total in sums):
            if self.plan.specializes_warps:
                attributes["tt.warp_specialize"] = ir.UnitAttr.get()
        elif self.plan.stages > 1:
            attributes["tt.num_stages"] = self.plan.stages
        starts = [total.start() for total in sums]

        def by_sum(values: Iterable[ir.Value]) -> list[Carried]:
            pending = iter(values)
            return [[next(pending) for _ in start] for start in starts]

        with self._scopes.loop(scope, counter, [*chain(*starts)], **attributes) as loop:
            totals = by_sum(loop.carried)
            yield totals
            loop.yielded = [*chain(*totals)]
        totals[:] = by_sum(loop.op.results)


class _Sum:
    """One reduction in a loop. A total stays spread over the loop's lanes until the end."""

    def __init__(
        self,
        values: ValueEmitter,
        node: Reduce | Dot,
        position: Index,
        lane: Lane,
        held: Dimensions,
    ) -> None:
        self.node, self._values, self._lane = node, values, lane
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
        self._position, self._total = position, held

    def start(self) -> Carried:
        return [filled(identity(self.node.combiner, self.node.format), self._total)]

    def step(self, carried: Carried) -> Carried:
        node, (term, *_) = self.node, self.terms
        if isinstance(node, Dot):
            return [self._dot(node, *(carried or self.start()))]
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

    def _dot(self, node: Dot, total: ir.Value) -> ir.Value:
        (left, right), depth = self._total, (self._lane, self._lane.size)
        sides = dict(zip((Role.ROW, Role.COLUMN), self.terms, strict=True))
        first, second = (sides[role] for role in self._values.plan.operands)
        lhs = self._values.operand(first, (left, depth))
        rhs = self._values.operand(second, (depth, right))
        attributes = dict(node.attributes.typed)
        attributes.pop(OVERFLOWING_TERMS, None)
        if terms := attributes.get(IMPRECISE_TERMS):
            whole = terms >= node.axis.size
            attributes[IMPRECISE_TERMS] = _NO_LIMIT if whole else min(terms, self._lane.size)
        if node.format.is_float or node.axis.size <= SAFE_INT8_TERMS:
            return create("tt.dot", [lhs, rhs, total], [total.type], attributes).result
        # So long a sum may overflow. An add wraps then, where a matrix instruction may saturate.
        step = create("tt.dot", [lhs, rhs, *self.start()], [total.type], attributes).result
        return build("arith.addi", [total, step], total.type)

    def finish(self, carried: Carried) -> Tensor:
        node, left, (total,) = self.node, self._total, carried
        combiner = node.combiner
        if isinstance(node, Dot):  # Its spare lanes all hold the same value.
            combiner = "arith.maxnumf" if node.format.is_float else "arith.maxsi"
        for spare in (entry for entry in self._total if entry[0] not in node.grains):
            along, left = left.index(spare), tuple(entry for entry in left if entry != spare)
            total = reduce_along(total, along, combiner)
        return Tensor(total, left)


class _PairwiseSum(_Sum):
    """Each trip adds one subtree. The trips meet as the bits of their counter do: after the total,
    the loop carries for each bit the sum of the trips on which it was last 0."""

    @cached_property
    def _results(self) -> Dimensions:
        return tuple(entry for entry in self._total if entry[0] != self._lane)

    def start(self) -> Carried:
        bits = (ceil_div(self.node.axis.size, self._lane.size) - 1).bit_length()
        return [filled(identity(self.node.combiner, self.node.format), self._results)] * (1 + bits)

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


def _as_masked_load(node: Op) -> Load | None:
    """The load behind a select that only fills its masked lanes with zero, as it does itself."""
    if node.name != "arith.select":
        return None
    mask, chosen, otherwise = node.operands
    if isinstance(chosen, Op):
        chosen = _as_masked_load(chosen) or chosen
    if not (isinstance(mask, Within) and isinstance(chosen, Load) and isinstance(otherwise, Const)):
        return None
    return chosen if otherwise.bits == 0 and set(mask.conditions) <= set(chosen.guards) else None

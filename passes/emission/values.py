"""Builds the tensors of a kernel from expressions over its block and lane variables."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.attributes import IntPredicate
from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.builder import attribute, build, constant, create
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
from opt_fuse.dialects_ext.expr.index import Axis, Index, ceil_div
from opt_fuse.dialects_ext.expr.scalar_ir import build_op, const_attribute
from opt_fuse.dialects_ext.expr.scaled import scaled_sides
from opt_fuse.dialects_ext.numerics.formats import I1, I32
from opt_fuse.dialects_ext.numerics.library_calls import fence_symbol
from opt_fuse.dialects_ext.numerics.scalar_ops import CHECKED, STORED
from opt_fuse.passes.analysis.boundaries import is_boundary
from opt_fuse.passes.emission import shields
from opt_fuse.passes.emission.descriptors import descriptor_load
from opt_fuse.passes.emission.indices import IndexEmitter
from opt_fuse.passes.emission.products import LaneProduct, MatrixProduct, ScaledProduct
from opt_fuse.passes.emission.scopes import (
    Dimensions,
    Scope,
    Scopes,
    Tensor,
    spread,
    tensor_type,
)
from opt_fuse.passes.emission.totals import Carried, PairwiseTotal, Total
from opt_fuse.passes.planning.gathers import REPEATED
from opt_fuse.passes.planning.plan import Block, KernelPlan, Lane
from opt_fuse.passes.planning.schedule import dots_in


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
        self.needed_if: Mapping[Expr, Sequence[Expr]] = {}
        """The masks, each the same in every lane, without which a reduction is not used."""
        indices.data = self.tensor

    def expect(self, roots: Iterable[Expr]) -> None:
        """Announce values, so that their reductions can share loops."""
        nodes = list(expr.nodes(roots))
        self._reductions |= {n: None for n in nodes if isinstance(n, Reduce | Dot)}
        if not self.plan.dots.on_matrix_units:
            # All that a GEMV reads is requested before a prologue runs, which an epilogue may need.
            for kind in (Load, Dot):
                for node in nodes:
                    if isinstance(node, kind) and self._is_placed(node):
                        self.tensor(node)

    def _is_placed(self, node: Expr) -> bool:
        """Whether the loops that a node needs are open."""
        return all(axis in self._scopes.scalars or isinstance(axis, Lane) for axis in node.grains)

    def dimensions_of(self, node: Expr) -> Dimensions:
        return self._scopes.dimensions_of(node.grains)

    def define(self, node: Expr, make: Callable[[], ir.Value]) -> None:
        """Build a node in another way than its ops say, unless it is built already."""
        self._scopes.once(node, node.grains, lambda: Tensor(make(), self.dimensions_of(node)))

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
        if node.name == REPEATED:
            return Tensor(self.operand(node.operands[0], dimensions), dimensions)
        if zero_filled := _as_masked_load(node):
            return self.tensor(zero_filled)
        if node.name == CHECKED:
            return self._checked(node, dimensions)
        operands = [self.value(operand, dimensions) for operand in shields.shielded_operands(node)]
        if node.name == STORED:
            return Tensor(operands[0], dimensions)
        type_ = tensor_type(dimensions, node.format.type)
        value = build_op(node, operands, type_)
        if is_boundary(node):
            symbol = fence_symbol(self.plan.gpu.arch.backend, node.format)
            value.owner.attributes["symbol"] = attribute(symbol)
        return Tensor(value, dimensions)

    def _checked(self, node: Op, dimensions: Dimensions) -> Tensor:
        index, low, high = node.operands
        is_inside = expr.all_of(
            expr.op("arith.cmpi", [index, limit], I1, {"predicate": predicate})
            for limit, predicate in ((low, IntPredicate.SGE), (high, IntPredicate.SLT))
        )
        message = {"message": "index out of range"}
        create("tt.assert", [self.value(is_inside, dimensions)], (), message)
        return self.tensor(index)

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
            and self._is_placed(other)
            and self._scopes.scope_of(other.grains) is scope
            and self._block_of(other) == self._block_of(node)
        ]

    def _reduce(self, node: Reduce | Dot) -> Tensor:
        scope, block, size = (
            self._scopes.scope_of(node.grains),
            self._block_of(node),
            node.axis.size,
        )
        # A dot with no loop is built where it is used, so that no two wait in registers at once.
        is_one_step = isinstance(node, Dot) and size <= block.lanes
        siblings = [node] if is_one_step else self._siblings(node, scope)
        lane = self.plan.free_lane(block, (axis for sibling in siblings for axis in sibling.grains))
        counter = self._scopes.new_scalar(ceil_div(size, block.lanes))
        position = counter.index * block.lanes + lane.index
        sums = [self._total(sibling, position, lane) for sibling in siblings]
        with self._steps(scope, counter, sums) as totals:
            self.expect(term for total in sums for term in total.terms)
            for number, total in enumerate(sums):
                totals[number] = total.step(totals[number])
        for total, value in zip(sums, totals, strict=True):
            scope.known[total.node] = total.finish(value)
        result: Tensor = scope.known[node]
        return result

    def _total(self, node: Reduce | Dot, position: Index, lane: Lane) -> Total:
        if isinstance(node, Dot):
            if scaled_sides(node):
                return ScaledProduct(self, node, position, lane)
            product = MatrixProduct if self.plan.dots.on_matrix_units else LaneProduct
            return product(self, node, position, lane)
        kind = PairwiseTotal if node.order is Order.PAIRWISE else Total
        return kind(self, node, position, lane)

    @contextmanager
    def _steps(self, scope: Scope, counter: Axis, sums: Sequence[Total]) -> Iterator[list[Carried]]:
        """The running totals, which hold the results after the block. One step needs no loop."""
        if counter.size == 1:
            yield [[] for _ in sums]
            return
        attributes: dict[str, object] = {}
        if any(isinstance(total.node, Dot) or total.node.height > 1 for total in sums):
            if self.plan.specializes_warps:
                attributes["tt.warp_specialize"] = ir.UnitAttr.get()
            if any(total.node.height > 1 and dots_in([total.node]) for total in sums):
                attributes |= self.plan.group_loop
        elif self.plan.stages > 1:
            attributes["tt.num_stages"] = self.plan.stages
        starts = [total.start() for total in sums]

        def by_sum(values: Iterable[ir.Value]) -> list[Carried]:
            pending = iter(values)
            return [[next(pending) for _ in start] for start in starts]

        trips = self._trips(counter.size, [total.node for total in sums])
        with self._scopes.loop(scope, counter, [*chain(*starts)], trips, **attributes) as loop:
            totals = by_sum(loop.carried)
            yield totals
            loop.yielded = [*chain(*totals)]
        totals[:] = by_sum(loop.op.results)

    def _trips(self, count: int, nodes: Sequence[Expr]) -> ir.Value | None:
        """A program that discards a loop's results skips it, as for an expert on another rank."""
        first, *others = (self.needed_if.get(node, ()) for node in nodes)
        if not (masks := [mask for mask in first if all(mask in each for each in others)]):
            return None
        options = [constant(number, I32.type) for number in (count, 0)]
        return build("arith.select", [self.tensor(expr.all_of(masks)).value, *options], I32.type)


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

"""The running total of a dot: on the matrix units, or with each thread's own instructions."""

from __future__ import annotations

from functools import cached_property, partial

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.attributes import IMPRECISE_TERMS, OVERFLOWING_TERMS, IntPredicate
from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.builder import build, create
from opt_fuse.dialects_ext.expr import Dot, Expr, Load
from opt_fuse.dialects_ext.expr.index import Axis, Index
from opt_fuse.dialects_ext.expr.scaled import scaled_sides
from opt_fuse.dialects_ext.numerics.formats import F32, I1, I32
from opt_fuse.dialects_ext.numerics.library_calls import BYTE_DOTS, call_attributes
from opt_fuse.passes.analysis.back_end import SAFE_INT8_TERMS
from opt_fuse.passes.analysis.packed import WORD_BYTES, Packed, word_of
from opt_fuse.passes.emission import words
from opt_fuse.passes.emission.scopes import Dimensions, Tensor, spread, union
from opt_fuse.passes.emission.totals import Carried, Total, Values
from opt_fuse.passes.emission.views import transposed, with_bits_in_order
from opt_fuse.passes.planning.gathers import REPEATED
from opt_fuse.passes.planning.plan import Lane
from opt_fuse.targets.strategies import Role

_NO_LIMIT = 1 << 30


class _Product(Total):
    node: Dot

    def _unpack(self) -> list[Packed]:
        """Build from words what the plan says to, so that the operands find it built."""
        found = self._values.plan.packed_in(self.node)
        # A K tile that lies within one word has no lane of words.
        found = [packed for packed in found if len(packed.fields) < self._lane.size]
        for packed in found:
            self._values.define(self._at_step(packed.node), partial(self._unpacked, packed))
        return found

    def _unpacked(self, packed: Packed) -> ir.Value:
        loaded = self._values.tensor(self._at_step(packed.word))
        along = [axis for axis, _ in loaded.dimensions].index(self._lane)
        return words.unpacked(packed, loaded.value, along, self._values.plan.gpu)


class MatrixProduct(_Product):
    @cached_property
    def _total(self) -> Dimensions:
        """A lone row or column is repeated to fill a tile."""
        plan, result = self._values.plan, self._values.dimensions_of(self.node)
        roles = {axis.role for axis, _ in result if isinstance(axis, Lane)}
        missing = [plan.side(role) for role in plan.operands if role not in roles]
        return union(result, tuple((plan.lane(side, 49), side.lanes) for side in missing))

    @property
    def _spare_combiner(self) -> str:
        """The spare lanes all hold the same value."""
        return "arith.maxnumf" if self.node.format.is_float else "arith.maxsi"

    def step(self, carried: Carried) -> Carried:
        node, (total,) = self.node, carried or self.start()
        operands, attributes = self._operands(), dict(node.attributes.typed)
        attributes.pop(OVERFLOWING_TERMS, None)
        if terms := attributes.get(IMPRECISE_TERMS):
            terms = min(terms, self._values.plan.dots.imprecise_terms)
            whole = terms >= node.axis.size
            attributes[IMPRECISE_TERMS] = _NO_LIMIT if whole else min(terms, self._lane.size)
        if node.format.is_float or node.axis.size <= SAFE_INT8_TERMS:
            return [create("tt.dot", [*operands, total], [total.type], attributes).result]
        # So long a sum may overflow. An add wraps then, where a matrix instruction may saturate.
        step = create("tt.dot", [*operands, *self.start()], [total.type], attributes).result
        return [build("arith.addi", [total, step], total.type)]

    def _operands(self) -> list[ir.Value]:
        plan, (left, right), depth = self._values.plan, self._total, (self._lane, self._lane.size)
        in_pairs = [each for each in self._unpack() if words.unpacks_pairs(each, plan.gpu)]
        sides = dict(zip((Role.ROW, Role.COLUMN), self.terms, strict=True))
        first, second = (sides[role] for role in plan.operands)
        lhs = self._values.operand(first, (left, depth))
        rhs = self._values.operand(second, (depth, right))
        if not in_pairs:
            return [lhs, rhs]
        order = words.thread_order(in_pairs[0], self._lane.size, plan.operand_run)
        return [with_bits_in_order(lhs, 1, order), with_bits_in_order(rhs, 0, order)]


class ScaledProduct(MatrixProduct):
    """Codes and scales go to `tt.dot_scaled` as they are, each with only the lanes that differ."""

    def step(self, carried: Carried) -> Carried:
        (total,), (left, right) = carried or self.start(), self._total
        sides = dict(zip((Role.ROW, Role.COLUMN), scaled_sides(self.node) or (), strict=True))
        first, second = (sides[role] for role in self._values.plan.operands)
        operands = [
            self._once_in(first.per_code, first.code, left),
            self._once_in(second.per_code, second.code, right),
            total,
        ]
        if first.scale is not None:
            operands.append(self._once_in(first.group, first.scale, left))
        if second.scale is not None:
            operands.append(transposed(self._once_in(second.group, second.scale, right), (1, 0)))
        has_scales = [int(side.scale is not None) for side in (first, second)]
        attributes = {
            "a_elem_type": first.kind,
            "b_elem_type": second.kind,
            "fastMath": False,
            "operandSegmentSizes": ir.DenseI32ArrayAttr.get([1, 1, 1, *has_scales]),
        }
        return [create("tt.dot_scaled", operands, [total.type], attributes).result]

    def _once_in(self, run: int, node: Expr, outer: tuple[Axis, int]) -> ir.Value:
        """A node's value at the start of each run along K. Beyond K it is zero."""
        lane, axis = self._lane, self.node.axis
        position = self._position.substitute({lane: lane.index // run * run})
        term = expr.substitute(node, {axis: position})
        if (live := expr.within([axis.size - 1 - position])) is not expr.TRUE:
            term = expr.select(live, term, expr.const(0, term.format))
        whole = union((outer,), ((lane, lane.size // run),))
        is_repeated = isinstance(node, expr.Op) and node.name == REPEATED
        is_spread = is_repeated or self._values.dimensions_of(term) != whole
        if is_spread and self._values.plan.gpu.arch.backend == "hip":
            # Triton crashes if it follows a scale through a broadcast to its load.
            each = expr.iota(outer[0].index + lane.index // run, I32)
            is_true = expr.op(
                "arith.cmpi", [each, expr.const(0, I32)], I1, {"predicate": IntPredicate.SGE}
            )
            term = expr.select(is_true, term, expr.const(0, term.format))
        return self._values.operand(term, whole)


class LaneProduct(_Product):
    """Each thread adds up the products of its own lanes: in f32, or four bytes at a time."""

    def __init__(self, values: Values, node: Dot, position: Index, lane: Lane) -> None:
        super().__init__(values, node, position, lane)
        self._each = 1 if node.format.is_float else WORD_BYTES

    @cached_property
    def _total(self) -> Dimensions:
        along = ((self._lane, self._lane.size // self._each),)
        return union(self._values.dimensions_of(self.node), along)

    def step(self, carried: Carried) -> Carried:
        node, (total,) = self.node, carried or self.start()
        self._unpack()
        # The weights come first, so that they are on their way while a prologue runs.
        sides = zip(reversed(node.children), reversed(self.terms), strict=True)
        factor = self._floats if node.format.is_float else self._words
        factors = [factor(side, term) for side, term in sides]
        operands = [*(spread(each, self._total) for each in factors), total]
        if node.format.is_float:
            return [build("math.fma", operands, total.type)]
        backend = self._values.plan.gpu.arch.backend
        if backend == "hip":
            operands.append(self._values.value(expr.FALSE, self._total))
        attributes = call_attributes(BYTE_DOTS[backend])
        return [create("tt.extern_elementwise", operands, [total.type], attributes).result]

    def _floats(self, side: Expr, term: Expr) -> Tensor:
        name = "tt.fp_to_fp" if term.format.bits == 8 else "arith.extf"
        return self._values.tensor(term if term.format is F32 else expr.op(name, [term], F32))

    def _words(self, side: Expr, term: Expr) -> Tensor:
        buffers = self._values.plan.computation.buffers
        if isinstance(side, Load) and (word := word_of(side, self.node.axis, self._each, buffers)):
            return self._values.tensor(self._at_step(word))  # Beyond the axis, a load gives 0.
        whole = union(self._values.dimensions_of(term), ((self._lane, self._lane.size),))
        along = [axis for axis, _ in whole].index(self._lane)
        packed = words.packed_bytes(self._values.value(term, whole), along)
        return Tensor(
            packed, tuple((a, n // self._each if a == self._lane else n) for a, n in whole)
        )

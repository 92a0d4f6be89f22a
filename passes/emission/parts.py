"""A split K that finishes in its own launch: the last program to reach a tile adds its parts."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from opt_fuse.dialects_ext.attributes import (
    AtomicKind,
    CacheModifier,
    IntPredicate,
    MemoryOrder,
    MemoryScope,
)
from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.builder import arith, build, constant, create, shaped
from opt_fuse.dialects_ext.expr import Dot, Expr, Reduce, Reduction
from opt_fuse.dialects_ext.expr.group import Buffer
from opt_fuse.dialects_ext.expr.index import Index, ceil_div, join_digits
from opt_fuse.dialects_ext.expr.ranges import Conditions
from opt_fuse.dialects_ext.host import ALIGNMENT
from opt_fuse.dialects_ext.numerics.formats import I1, I32
from opt_fuse.dialects_ext.text.shim import BARRIER
from opt_fuse.dialects_ext.timing_ops import RELEASES
from opt_fuse.passes.emission.indices import IndexEmitter
from opt_fuse.passes.emission.scopes import Scopes, Tensor, spread, tensor_type
from opt_fuse.passes.emission.values import ValueEmitter
from opt_fuse.passes.planning.counters import COUNTERS
from opt_fuse.passes.planning.dot_work import sums_over_k
from opt_fuse.passes.planning.plan import KernelPlan
from opt_fuse.passes.planning.split_k import check_parts, part_of, sums_of


def scratch_buffers(plan: KernelPlan, clears: bool) -> tuple[Buffer, ...]:
    """If a kernel splits K, its parts and its counters. Then any counters that it zeroes."""
    counters = Buffer(I32, COUNTERS * I32.bytes, ALIGNMENT)
    if plan.parts == 1:
        return (counters,) * clears
    check_parts(plan)
    format = sums_of(plan)[0].format
    parts = Buffer(format, plan.most_tiles * plan.parts * _slice_bytes(plan), ALIGNMENT)
    own = replace(counters, bytes=max(plan.most_tiles, COUNTERS) * I32.bytes)
    return parts, own, *[counters] * clears


def _slice_bytes(plan: KernelPlan) -> int:
    """Room for one program's part of each sum."""
    return max(
        sum(
            _aligned(node.format.bytes * math.prod(section.grid[a].lanes for a in node.grains))
            for node in sums_of(section)
        )
        for section in plan.sections
    )


def _aligned(size: int) -> int:
    return ceil_div(size, ALIGNMENT) * ALIGNMENT


class PartsEmitter:
    """Each program has a slice of the parts to itself, so no offset depends on the batch size."""

    def __init__(
        self, plan: KernelPlan, scopes: Scopes, indices: IndexEmitter, values: ValueEmitter
    ) -> None:
        self._scopes, self._indices, self._values = scopes, indices, values
        self._buffer = len(plan.computation.buffers)
        self._tile, self._part = scopes.new_scalar(plan.most_tiles), scopes.new_scalar(plan.parts)
        self._slice_bytes = _slice_bytes(plan)

    def tile_of(self, program: ir.Value) -> ir.Value:
        """The parts of a tile are neighbours in the grid, so that they run at the same time."""
        for variable, name in ((self._part, "remsi"), (self._tile, "divsi")):
            value = arith(name, program, self._part.size)
            self._scopes.scalars[variable] = (value, self._scopes.root)
        return value

    def own_parts(self, roots: Sequence[Expr]) -> list[Expr]:
        """This program's part of each sum."""
        return [part_of(node, self._part) for node in sums_over_k(roots)]

    @contextmanager
    def in_last_program(self, roots: Sequence[Expr], inside: Conditions) -> Iterator[None]:
        """Compute this program's part of each sum. What is built inside sees the whole sums.

        `inside` hold for the lanes that are no padding.
        """
        sums, parts = sums_over_k(roots), self.own_parts(roots)
        self._values.expect(parts)
        *starts, end = itertools.accumulate(map(self._bytes_of, sums), initial=0)
        assert end <= self._slice_bytes, "a sum has no more lanes than its axes of the grid"
        for node, part, start in zip(sums, parts, starts, strict=True):
            value = self._values.value(part, self._scopes.dimensions_of(node.grains))
            pointer, *mask = self._place(node, start, self._part.index, inside)
            create("tt.store", [pointer, value, *mask])
        with self._scopes.only_if(self._arrive()) as scope:
            for node, start in zip(sums, starts, strict=True):
                scope.known[node] = self._total(node, start, inside)
            yield

    def _bytes_of(self, node: Expr) -> int:
        lanes = math.prod(count for _, count in self._scopes.dimensions_of(node.grains))
        return _aligned(lanes * node.format.bytes)

    def _place(self, node: Expr, start: int, part: Index, inside: Conditions) -> list[ir.Value]:
        """The pointers to one part of a sum, and their mask if they need one."""
        dimensions, size = self._scopes.dimensions_of(node.grains), node.format.bytes
        digits = [lane.index // (lane.size // count) for lane, count in dimensions]
        program = Index({self._tile: self._part.size}) + part
        offset = program * (self._slice_bytes // size) + start // size
        offset += join_digits(digits, [count for _, count in dimensions])
        place = [self._indices.pointer(self._buffer, node.format, offset, dimensions)]
        held = set(dimensions)
        if own := [
            each for each in inside if held.issuperset(self._scopes.dimensions_of(each.grains))
        ]:
            place.append(self._indices.mask(own))
        return [spread(tensor, dimensions) for tensor in place]

    def _arrive(self) -> ir.Value:
        """Release this program's parts, and say whether it has acquired all the others."""
        # One thread updates the counter, so it must first wait for the stores of the rest.
        create(BARRIER)
        counter = self._indices.pointer(self._buffer + 1, I32, Index({self._tile: 1})).value
        earlier = build(
            "tt.atomic_rmw",
            [counter, constant(1, I32.type), constant(1, I1.type)],
            I32.type,
            atomic_rmw_op=AtomicKind.ADDI,
            sem=MemoryOrder.ACQUIRE_RELEASE,
            scope=MemoryScope.GPU,
        )
        earlier.owner.attributes[RELEASES] = ir.UnitAttr.get()
        others = constant(self._part.size - 1, I32.type)
        return build("arith.cmpi", [earlier, others], I1.type, predicate=IntPredicate.EQ)

    def _total(self, node: Reduction, start: int, inside: Conditions) -> Tensor:
        """A program reads its own part back too, so the order does not depend on which is last."""
        assert isinstance(node, Dot | Reduce)
        dimensions = self._scopes.dimensions_of(node.grains)
        type_ = tensor_type(dimensions, node.format.type)

        def loaded(part: int) -> ir.Value:
            pointer, *mask = self._place(node, start, Index.of(part), inside)
            operands = [pointer, *mask, *(constant(0, type_) for _ in mask)]
            segments = ir.DenseI32ArrayAttr.get([1, len(mask), len(mask)])
            cache = CacheModifier.CG
            return build("tt.load", operands, type_, operandSegmentSizes=segments, cache=cache)

        parts = [loaded(part) for part in range(self._part.size)]
        total = functools.reduce(lambda *pair: build(node.combiner, pair, type_), parts)
        return Tensor(total, dimensions)


def clear_counters(counters: ir.Value) -> None:
    """Have the first program zero the counters of a later launch."""
    words = shaped([COUNTERS], I32.type)
    base = build("tt.splat", [counters], shaped([COUNTERS], counters.type))
    lanes = build("tt.make_range", [], words, start=0, end=COUNTERS)
    ends = [build("tt.get_program_id", [], I32.type, axis=0), constant(0, I32.type)]
    is_first = build("arith.cmpi", ends, I1.type, predicate=IntPredicate.EQ)
    mask = build("tt.splat", [is_first], shaped([COUNTERS], I1.type))
    create("tt.store", [build("tt.addptr", [base, lanes], base.type), constant(0, words), mask])

"""Walks back from a store, to find one lane of a kernel's value as an index or an expression.

Addresses, masks and loop bounds are asked for as indices, and stored values as data. A pointer is
an index in bytes, one of whose terms stands for the unknown address of its buffer.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from typing import cast

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.bindings import ir, source_line
from opt_fuse.dialects_ext.builder import constant_value, defining_op, get_attribute
from opt_fuse.dialects_ext.expr import Const, Expr
from opt_fuse.dialects_ext.expr.index import ZERO, Axis, Index, join_digits, split_digits
from opt_fuse.dialects_ext.expr.ranges import lies_in
from opt_fuse.dialects_ext.expr.scalar_ir import attributes_of
from opt_fuse.dialects_ext.expr.tables import ANALYSIS_LIMIT, has_table, tidy
from opt_fuse.dialects_ext.numerics import scalar_ops
from opt_fuse.dialects_ext.numerics.formats import I1, I64, Format, format_of, is_pointer, shape_of
from opt_fuse.dialects_ext.traits import Effect, traits_of
from opt_fuse.passes.analysis.fma import may_contract
from opt_fuse.passes.analysis.folding import approximated, is_constant_once_unrolled
from opt_fuse.passes.analysis.shuffles import can_shuffle, shuffle
from opt_fuse.passes.raising import addresses, integers
from opt_fuse.passes.raising.assembly import OPAQUE_ASSEMBLY, why_not_lanewise
from opt_fuse.passes.raising.reasons import DATA_DEPENDENT, SCAN, UNSUPPORTED_OP
from opt_fuse.passes.raising.scope import Found, Frame, Lanes, Scope
from opt_fuse.passes.remarks import Refusal

_MOST_LANES = 12_000
"""Lanes of data looked at in one launch. A sort or a butterfly multiplies them at each stage."""
_LONGEST_INDEX = 256
"""Each round of `//` and `%` may double the length of an index."""
_LARGEST_NUMBER = 1 << 48
"""The limit on an index that is used as data. Merging and padding must keep it inside 64 bits."""


class Ask(IntEnum):
    """What a value is wanted as. Only `DATA` is false."""

    DATA = 0
    INDEX = 1
    ADDRESS = 2
    """An index whose terms may be data."""


@dataclass(frozen=True)
class Query:
    """One lane of one value."""

    value: ir.Value
    lanes: Lanes
    scope: Scope
    as_index: Ask


Rule = Callable[["Walker", ir.Operation, Query], Found]


class Walker:
    """Answers queries about one launch, and remembers the answers.

    `rules` maps an op's name to the rule for its results, and with ".argument" appended, to the
    rule for the arguments of its blocks. They add to the elementwise and shape ops known here.
    With a `window`, data that an op `picks` from is read through shuffles of up to that many lanes.
    """

    def __init__(
        self,
        arguments: Mapping[ir.Value, Found],
        grid: Sequence[Index | int],
        may_contract: bool,
        rules: Mapping[str, Rule],
        window: int = 0,
    ) -> None:
        self._arguments = arguments
        self._grid = grid
        self._may_contract = may_contract
        self._rules = rules
        self._window = window
        self._windows: set[Query] = set()
        self._window_axes: dict[tuple[ir.Value, tuple[Frame, ...]], Axis] = {}
        self._answers: dict[Query, Found | Refusal] = {}
        self._depths: dict[ir.Operation, int] = {}
        self._numbers = itertools.count()
        self._placing = True
        self._lanes_seen = 0
        self.reached: dict[tuple[ir.Operation, Scope], Expr | None] = {}
        """When each block runs, by its terminator. None while that is being worked out."""

    def new_axis(self, size: int) -> Axis:
        return Axis(f"a{next(self._numbers):04}", size)

    def forget(self) -> None:
        """Drop the answers that were found while the stores were being placed."""
        self._placing = False
        self._answers.clear()
        self.reached.clear()

    def index(self, value: ir.Value, lanes: Lanes, scope: Scope) -> Index:
        return cast(Index, self.find(value, lanes, scope, Ask.INDEX))

    def address(self, value: ir.Value, lanes: Lanes, scope: Scope) -> Index:
        return cast(Index, self.find(value, lanes, scope, Ask.ADDRESS))

    def number(self, value: ir.Value, lanes: Lanes, scope: Scope) -> Index:
        """An integer as the kernel sees it, signed."""
        index = self.index(value, lanes, scope)
        return integers.observed(index, _integer_format(value).bits, scope.facts)

    def data(self, value: ir.Value, lanes: Lanes, scope: Scope) -> Expr:
        return cast(Expr, self.find(value, lanes, scope, Ask.DATA))

    def find(self, value: ir.Value, lanes: Lanes, scope: Scope, as_index: Ask) -> Found:
        op = defining_op(value)
        owner = op if op is not None else value.owner.owner.operation
        depth = scope.call_depth + self._depth(owner) + (op is None and traits_of(owner).is_loop)
        query = Query(value, lanes if shape_of(value.type) else (), scope.outer(depth), as_index)
        if (answer := self._answers.get(query)) is None:
            self._lanes_seen += not as_index
            if self._lanes_seen > _MOST_LANES:
                raise ANALYSIS_LIMIT(f"its results spell out to over {_MOST_LANES:,} values")
            try:
                find = self._address if as_index is Ask.ADDRESS else self._answer
                answer = find(owner, op is None, query)
            except Refusal as refusal:
                refusal.where = refusal.where or source_line(owner.location)
                answer = refusal
            self._answers[query] = answer
            if owner.name == "tt.reduce" and isinstance(answer, Expr):
                # Binding the reduced axis rebuilt every node inside, so count that work too.
                self._lanes_seen += sum(1 for _ in expr.nodes([answer]))
        if isinstance(answer, Refusal):
            raise answer.with_traceback(None)
        return answer

    def choose(self, mask: Expr, scope: Scope, *sides: Callable[[Scope], Found]) -> Found:
        """Select between two values, each looked at only where it is chosen."""
        mask = integers.assuming(mask, scope.facts)
        if isinstance(mask, Const):
            only = sides[1 - mask.bits](scope)
            return expr.opaque(only) if isinstance(only, Expr) else only
        chosen = sides[0](scope.given(integers.implied(mask)[0]))
        otherwise = sides[1](scope.given(integers.implied(integers.negation(mask))[0]))
        if isinstance(chosen, Index):
            return integers.choose_index(mask, chosen, cast(Index, otherwise))
        return expr.select(mask, chosen, cast(Expr, otherwise))

    def choose_value(
        self, mask: Expr, values: Sequence[ir.Value], lanes: Lanes, query: Query
    ) -> Found:
        sides = (partial(self.find, value, lanes, as_index=query.as_index) for value in values)
        return self.choose(mask, query.scope, *sides)

    def _depth(self, op: ir.Operation) -> int:
        """How many loops enclose an op."""
        if op not in self._depths:
            parent = None if op.name == "tt.func" else op.parent.operation
            inside = 0 if parent is None else self._depth(parent) + traits_of(parent).is_loop
            self._depths[op] = inside
        return self._depths[op]

    def _address(self, owner: ir.Operation, is_argument: bool, query: Query) -> Found:
        """A plain index if it is one, else a sum with data in it, else one term of data."""
        value, lanes, scope = query.value, query.lanes, query.scope
        try:
            return self.index(value, lanes, scope)
        except Refusal as refusal:
            if refusal.reason is not DATA_DEPENDENT or _integer_format(value).is_float:
                raise
        if is_pointer(value.type):
            return self._answer(owner, is_argument, query)
        with suppress(Refusal):
            if format_of(value.type).bits >= 32:
                found = cast(Index, self._answer(owner, is_argument, query))
                if addresses.is_sum_of_data(found):
                    return found
        return addresses.as_term(self.data(value, lanes, scope))

    def _answer(self, owner: ir.Operation, is_argument: bool, query: Query) -> Found:
        value, lanes, scope = query.value, query.lanes, query.scope
        format = _integer_format(value)
        if query.as_index and format.is_float:
            raise DATA_DEPENDENT("an address or a mask depends on floating-point data")
        if query.as_index and format is I1:
            return integers.truth(self.data(value, lanes, scope))
        if not query.as_index and is_pointer(value.type):
            raise DATA_DEPENDENT("a pointer is used as data")
        if not query.as_index and not format.is_float and format is not I1:
            try:
                index = tidy(self.index(value, lanes, scope).wrapped(format.bits))
                # Placing undoes a swizzle, and needs to see it for that.
                if _is_emittable(index) or (self._placing and index.reach < _LARGEST_NUMBER):
                    return _as_data(index, format)
            except Refusal:
                pass  # It depends on data, so its ops are kept as they are.
        if self._window and (shuffled := self._shuffled(query)):
            return shuffled
        if (given := self._arguments.get(value)) is not None:
            return given
        if rule := self._rules.get(owner.name + ".argument" * is_argument):
            return rule(self, owner, query)
        if is_argument:
            raise UNSUPPORTED_OP(f"a value is carried by '{owner.name}'")
        if moved := self._source_lane(owner, query):
            return self.find(*moved, scope, query.as_index)
        found = self._leaf_or_elementwise(owner, query)
        if isinstance(found, Index) and not query.as_index:
            return _as_data(found, format)
        return tidy(found) if isinstance(found, Index) and not lanes else found

    @property
    def shuffles(self) -> bool:
        return bool(self._window)

    def pair(self, combiner: str, operands: list[Expr]) -> Expr:
        """A reduction of two values as a plain op, since their order cannot matter."""
        contract = self._may_contract and may_contract(combiner, None, operands)
        return expr.op(combiner, operands, contract=contract)

    def _shuffled(self, query: Query) -> Expr | None:
        """A lane of a value that is picked from, as a shuffle of the window of lanes around it."""
        value, scope, shape = query.value, query.scope, shape_of(query.value.type)
        picked = (use.operand_number == 0 and picks(use.owner) for use in value.uses)
        if query.as_index or query in self._windows or not any(picked):
            return None
        size, place = min(self._window, math.prod(shape)), join_digits(query.lanes, shape)
        position = tidy(place % size)
        if not (can_shuffle(format_of(value.type), size) and position.terms):
            return None
        axis = self._window_axes.setdefault((value, scope.frames), self.new_axis(size))
        lanes = tuple(split_digits(tidy(place // size) * size + axis.index, shape))
        # Drop the facts: they hold for this reader only, and all readers share the window.
        window = Query(value, lanes, replace(scope, facts=()), Ask.DATA)
        self._windows.add(window)
        return shuffle(self.data(value, lanes, window.scope), axis, position)

    def _source_lane(self, op: ir.Operation, query: Query) -> tuple[ir.Value, Lanes] | None:
        """Where a lane comes from, for the ops that only move lanes."""
        lanes = query.lanes
        match op.name:
            case "tt.splat" | "tt.unsplat":
                lanes = (ZERO,) * len(shape_of(op.operands[0].type))
            case "tt.broadcast":
                sizes = shape_of(op.operands[0].type)
                lanes = tuple(ZERO if n == 1 else i for i, n in zip(lanes, sizes, strict=True))
            case "tt.expand_dims":
                axis = get_attribute(op, "axis")
                lanes = lanes[:axis] + lanes[axis + 1 :]
            case "tt.trans":
                order = get_attribute(op, "order")
                lanes = tuple(lanes[order.index(axis)] for axis in range(len(order)))
            case "tt.reshape":
                position = join_digits(lanes, shape_of(query.value.type))
                lanes = tuple(split_digits(position, shape_of(op.operands[0].type)))
            case "tt.split":
                lanes = (*lanes, Index.of(query.value.result_number))
            case "tt.gather":
                # With windows, the index must be right for every reader, so assume no facts.
                scope = replace(query.scope, facts=()) if self._window else query.scope
                axis, picked = get_attribute(op, "axis"), self.number(op.operands[1], lanes, scope)
                if not lies_in(picked, 0, shape_of(op.operands[0].type)[axis] - 1, scope.facts):
                    raise UNSUPPORTED_OP("a 'tt.gather' may pick a lane that does not exist")
                lanes = (*lanes[:axis], picked, *lanes[axis + 1 :])
            case "tt.bitcast" | "tt.ptr_to_int" | "tt.int_to_ptr" if query.as_index:
                pass
            case _:
                return None
        return op.operands[0], lanes

    def _leaf_or_elementwise(self, op: ir.Operation, query: Query) -> Found:
        lanes, scope, operands = query.lanes, query.scope, list(op.operands)
        format = _integer_format(query.value)
        match op.name:
            case "arith.constant" if (number := constant_value(query.value)) is not None:
                return Index.of(int(number)) if query.as_index else expr.const(number, format)
            case "ub.poison":
                return ZERO if query.as_index else expr.const(0, format)
            case "tt.make_range":
                return lanes[0] + int(get_attribute(op, "start"))
            case "tt.get_program_id":
                return scope.program[int(get_attribute(op, "axis"))]
            case "tt.get_num_programs":
                return Index.of(self._grid[get_attribute(op, "axis")])
            case "tt.addptr":
                step, base = (
                    cast(Index, self.find(value, lanes, scope, query.as_index))
                    for value in reversed(operands)
                )
                step = addresses.observed(step, format_of(operands[1].type).bits, scope.facts)
                return base + step * format_of(query.value.type).bytes
            case "tt.join":
                return self.choose_value(expr.within([-lanes[-1]]), operands, lanes[:-1], query)
            case "arith.select":
                mask = self.data(operands[0], lanes, scope)
                return self.choose_value(mask, operands[1:], lanes, query)
            case "arith.cmpi" if (bits := _integer_format(operands[0]).bits) > 1:
                try:
                    left, right = (self.index(value, lanes, scope) for value in operands)
                    predicate = get_attribute(op, "predicate")
                    # Placing undoes a swizzle. A table that is left, such as a hash, stays as ops.
                    excess = left - right
                    if self._placing or not (has_table(excess) and has_table(tidy(excess))):
                        mask = integers.comparison(predicate, left, right, bits, scope.facts)
                        sides = (index for node in expr.nodes([mask]) for index in node.indices)
                        if self._placing or all(_is_emittable(tidy(side)) for side in sides):
                            return mask
                except Refusal:
                    pass
            case "arith.fptosi" | "arith.fptoui" if query.as_index:
                source = self.data(operands[0], lanes, scope)
                return integers.computed_index(expr.op(op.name, [source], format))
            case "tt.elementwise_inline_asm" if obstacle := _obstacle_in_assembly(op):
                raise OPAQUE_ASSEMBLY(obstacle)
            case "tt.scan":
                raise SCAN("it holds a scan")
        if not is_elementwise(op):
            raise UNSUPPORTED_OP(f"it holds '{op.name}'")
        if not query.as_index:
            return self._scalar_op(op, format, [self.data(v, lanes, scope) for v in operands])
        if query.as_index is Ask.ADDRESS:
            terms = [self.address(value, lanes, scope) for value in operands]
            bits = _integer_format(operands[0]).bits
            return addresses.linear_op(op.name, terms, bits, scope.facts)
        indices = [self.index(value, lanes, scope) for value in operands]
        if attributes_of(op):
            raise DATA_DEPENDENT(f"an address or a mask depends on '{op.name}'")
        formats = [_integer_format(value) for value in operands]
        if sum(index.length for index in indices) > _LONGEST_INDEX:
            raise ANALYSIS_LIMIT(f"an index spells out to over {_LONGEST_INDEX} terms")
        return integers.integer_op(op.name, indices, formats, format, scope.facts)

    def _scalar_op(self, op: ir.Operation, format: Format, operands: list[Expr]) -> Expr:
        if format.is_float:
            # An integer that is known here came from an argument or a program id, not a literal.
            operands = [
                expr.opaque(operand)
                if constant_value(value) is None and not operand.format.is_float
                else operand
                for operand, value in zip(operands, op.operands, strict=True)
            ]
        symbol = get_attribute(op, "symbol")
        contract = self._may_contract and may_contract(op.name, symbol, operands)
        sensitive = approximated(op.name, symbol, list(op.operands))
        contract |= any(map(is_constant_once_unrolled, sensitive))
        return expr.op(op.name, operands, format, attributes_of(op), contract)


def picks(op: ir.Operation) -> bool:
    """Whether an op lets one lane meet another of the same tensor, as a butterfly's stages do."""
    if op.name == "tt.reduce" and len(op.operands) == 1:
        return bool(shape_of(op.operands[0].type)[get_attribute(op, "axis")] == 2)
    return op.name in ("tt.split", "tt.gather")


def is_elementwise(op: ir.Operation) -> bool:
    """Whether an op is a pure function of one lane of each operand."""
    if len(op.results) != 1 or not len(op.operands) or traits_of(op).effect is not Effect.NONE:
        return False
    if op.name == "tt.elementwise_inline_asm":
        return _obstacle_in_assembly(op) is None
    return scalar_ops.is_scalar_op(op.name)


def _obstacle_in_assembly(op: ir.Operation) -> str | None:
    if len(op.results) != 1 or not len(op.operands):
        return "its assembly has several results, or no operand"
    return why_not_lanewise(
        get_attribute(op, "asm_string"),
        get_attribute(op, "constraints"),
        get_attribute(op, "packed_element"),
        tuple(_integer_format(operand).bits for operand in op.operands),
        _integer_format(op.result).bits,
    )


def _integer_format(value: ir.Value) -> Format:
    """A value's format, with pointers as 64-bit integers."""
    return I64 if is_pointer(value.type) else format_of(value.type)


def _is_emittable(index: Index) -> bool:
    """Whether an index can stand for data. If not, the kernel's own ops are kept."""
    return not index.terms or (index.reach < _LARGEST_NUMBER and not has_table(index))


def _as_data(index: Index, format: Format) -> Expr:
    return expr.iota(index, format) if index.terms else expr.const(index.constant, format)

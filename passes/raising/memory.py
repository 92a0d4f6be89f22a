"""The loads and stores of a launch, and their order where they touch the same elements."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.attributes import Padding
from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.builder import defining_op, get_attribute
from opt_fuse.dialects_ext.expr import TRUE, Const, Expr, Gather, Op
from opt_fuse.dialects_ext.expr.group import Buffer
from opt_fuse.dialects_ext.expr.index import ZERO, Axis, Choice, Index
from opt_fuse.dialects_ext.expr.ranges import Conditions, decide, extent, lies_in, undecided
from opt_fuse.dialects_ext.expr.tables import tidy
from opt_fuse.dialects_ext.numerics.formats import Format, format_of, is_pointer
from opt_fuse.dialects_ext.traits import Effect, traits_of
from opt_fuse.passes.analysis.overlap import byte_range, locate, ranges_meet
from opt_fuse.passes.raising import integers
from opt_fuse.passes.raising.addresses import Rows
from opt_fuse.passes.raising.branches import reached
from opt_fuse.passes.raising.placement import Placement
from opt_fuse.passes.raising.reasons import (
    CARRIED_IN_MEMORY,
    DATA_DEPENDENT,
    IRREGULAR_ACCESS,
    RACE,
    UNSUPPORTED_OP,
)
from opt_fuse.passes.raising.scope import Found, Frame, Lanes, Scope
from opt_fuse.passes.raising.walk import Query, Rule, Walker


@dataclass(frozen=True)
class Descriptor:
    """A tensor descriptor: an address in bytes, and sizes and strides in elements."""

    address: Index
    shape: tuple[Index, ...]
    strides: tuple[int, ...]
    pads_with_nan: bool


@dataclass(frozen=True)
class Target:
    """Where an access goes when some conditions hold: a buffer, and an offset in elements."""

    buffer: int
    offset: Index
    conditions: Conditions = ()


@dataclass(frozen=True)
class Store:
    """One box of the elements that a store or an atomic touches."""

    op: ir.Operation
    buffer: int
    format: Format
    placement: Placement
    program: tuple[Axis, ...]
    loops: tuple[tuple[ir.Operation, Axis], ...]
    lanes: tuple[Axis, ...]
    blocks: tuple[tuple[ir.Block, int], ...] = ()
    """Those round it that data decides to run, each with how many loops are round that."""
    is_scatter: bool = False
    """If so, the placement's offset is made up, and only gives each point a number."""

    @property
    def is_atomic(self) -> bool:
        return traits_of(self.op).effect is Effect.ATOMIC

    def at(self, position: Mapping[Axis, Index]) -> tuple[Lanes, Scope]:
        """The lane, program and iteration that store the element at a position."""

        def solve(axis: Axis) -> Index:
            return self.placement.machine[axis].substitute(position)

        frames = tuple(Frame(loop, solve(counter)) for loop, counter in self.loops)
        facts = tuple(condition.substitute(position) for condition in self.placement.conditions)
        return tuple(map(solve, self.lanes)), Scope(tuple(map(solve, self.program)), frames, facts)

    def reached(self, walker: Walker, scope: Scope) -> Expr:
        masks = (reached(walker, block, scope.outer(depth)) for block, depth in self.blocks)
        return expr.all_of(masks)

    def any_writer(self, position: Mapping[Axis, Index], tag: str = "any") -> Scope:
        """Every program and iteration that stores the element at a position.

        The repeats get new names, which end in `tag`. The other access may lie in the same loop,
        and a counter that the two shared would put them in the same iteration.
        """
        others = {axis: Axis(f"{axis.name}.{tag}", axis.size) for axis in self.placement.repeats}
        return self.at({**position, **{old: new.index for old, new in others.items()}})[1]


def base_address(slot: int, buffer: Buffer) -> Index:
    """An unknown address that is aligned and not null."""
    return (_base_axis(slot).index + 1) * buffer.alignment


def _base_axis(slot: int) -> Axis:
    return Axis(f"buffer{slot}", 1 << 48)


class Memory:
    def __init__(
        self,
        buffers: Sequence[Buffer],
        descriptors: Mapping[ir.Value, Descriptor],
        order: Mapping[ir.Operation, int],
        constants: Mapping[int, Const],
    ) -> None:
        self._buffers, self._descriptors, self._order = buffers, descriptors, order
        self._constants = constants
        self.stores: list[Store] = []
        self.rules: dict[str, Rule] = {"tt.load": self._load, "tt.descriptor_load": self._load}

    def access(
        self, walker: Walker, op: ir.Operation, format: Format, lanes: Lanes, scope: Scope
    ) -> tuple[Index, Expr]:
        """The address and the mask of one lane of a load or a store."""
        if (traits := traits_of(op)).starts is not None:
            descriptor = self._descriptor(walker, op.operands[0], scope)
            starts = [walker.number(v, (), scope) for v in op.operands[traits.starts :]]
            padded = [ZERO] * (len(starts) - len(lanes)) + list(lanes)
            position = [start + lane for start, lane in zip(starts, padded, strict=True)]
            limits = [size - 1 - at for at, size in zip(position, descriptor.shape, strict=True)]
            mask = expr.within([*position, *limits])
            steps = zip(position, descriptor.strides, strict=True)
            address = descriptor.address + Index.sum(steps) * format.bytes
        else:
            masks = list(op.operands)[traits.mask :]
            mask = walker.data(masks[0], lanes, scope) if masks else TRUE
            live = scope.given(integers.implied(mask)[0]) if traits.effect is Effect.READ else scope
            address = walker.address(op.operands[0], lanes, live)
        return address, mask

    def targets(self, op: ir.Operation, format: Format, address: Index) -> list[Target]:
        """The buffers that an address may point into. Exactly one applies at each point."""
        bases = {_base_axis(slot) for slot in range(len(self._buffers))}
        for atom in address.terms:
            if isinstance(atom, Choice) and not bases.isdisjoint(atom.grains):
                fork = atom.condition
                return [
                    replace(target, conditions=(condition, *target.conditions))
                    for holds, condition in ((True, fork), (False, -1 - fork))
                    for target in self.targets(op, format, address.settle(fork, holds))
                ]
        for slot, buffer in enumerate(self._buffers):
            if address.terms.get(_base_axis(slot)) == buffer.alignment:
                offset, misaligned = (address - base_address(slot, buffer)).split(format.bytes)
                if misaligned.value == 0 and all(a.size < 1 << 48 for a in offset.grains):
                    return [Target(slot, tidy(offset))]
        raise IRREGULAR_ACCESS("a pointer is not a whole number of elements into one buffer", op)

    def _descriptor(self, walker: Walker, value: ir.Value, scope: Scope) -> Descriptor:
        if value in self._descriptors:
            return self._descriptors[value]
        op = defining_op(value)
        if op is None or op.name != "tt.make_tensor_descriptor":
            raise UNSUPPORTED_OP("a tensor descriptor is carried through a loop or a branch")
        numbers = [walker.number(operand, (), scope) for operand in op.operands[1:]]
        shape, strides = numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]
        if any(stride.value is None for stride in strides):
            raise IRREGULAR_ACCESS("the strides of a tensor descriptor differ between programs")
        address, steps = walker.index(op.operands[0], (), scope), tuple(s.constant for s in strides)
        return Descriptor(address, tuple(shape), steps, get_attribute(op, "padding") is Padding.NAN)

    def _load(self, walker: Walker, op: ir.Operation, query: Query) -> Found:
        if query.as_index:
            if (known := self._constant(walker, op, query)) is None:
                raise DATA_DEPENDENT("a loop bound, a descriptor or a pointer depends on a load")
            return Index.of(int(known.number))
        if get_attribute(op, "isVolatile", False):
            raise UNSUPPORTED_OP("it holds a volatile load")
        lanes, scope, format = query.lanes, query.scope, format_of(query.value.type)
        address, mask = self.access(walker, op, format, lanes, scope)

        def read(targets: Sequence[Target], scope: Scope) -> Found:
            first, *others = targets
            own = partial(self._read, walker, op, format, first.buffer, first.offset)
            if not others:
                return expr.opaque(own(scope.given(first.conditions)))
            return walker.choose(expr.within(first.conditions), scope, own, partial(read, others))

        def padding(scope: Scope) -> Expr:
            if op.name == "tt.descriptor_load":
                nan = self._descriptor(walker, op.operands[0], scope).pads_with_nan
                return expr.const(math.nan if nan and format.is_float else 0, format)
            given = len(op.operands) > 2
            return walker.data(op.operands[2], lanes, scope) if given else expr.const(0, format)

        found = walker.choose(
            mask, scope, partial(read, self.targets(op, format, address)), padding
        )
        return _with_masked_position(found) if address.has_data else found

    def _constant(self, walker: Walker, op: ir.Operation, query: Query) -> Const | None:
        """What a load gives, if its buffer is one number that the program fills in."""
        if not self._constants or is_pointer(query.value.type):
            return None
        format = format_of(query.value.type)
        address, mask = self.access(walker, op, format, query.lanes, query.scope)
        first, *others = self.targets(op, format, address)
        known = self._constants.get(first.buffer)
        is_plain = mask is TRUE and not others and first.offset == ZERO
        return known if known and is_plain and known.format is format else None

    def _gather(self, slot: int, format: Format, offset: Index, facts: Conditions) -> Expr:
        if any(store.buffer == slot for store in self.stores):
            raise RACE("it gathers from a buffer that it writes")
        rows = Rows.of(offset, self._buffers[slot], format, facts)
        axis = Axis("gathered", rows.count)
        at = axis.index * rows.stride + rows.rest
        guards = self.inside(slot, format, at, self._guards(slot, format, at, facts))
        return expr.gather(expr.load(format, slot, at, guards), axis, rows.row)

    def inside(self, slot: int, format: Format, offset: Index, guards: Conditions) -> Conditions:
        """The guards, with any more that it takes to keep an access in its buffer."""
        last = self._buffers[slot].bytes // format.bytes - 1
        return (*guards, *(each for each in (offset, last - offset) if not decide(each, guards)))

    def _read(
        self,
        walker: Walker,
        op: ir.Operation,
        format: Format,
        slot: int,
        offset: Index,
        scope: Scope,
    ) -> Expr:
        """What an element holds when `op` reads it: as before the launch, or as last stored."""
        if offset.has_data:
            return self._gather(slot, format, offset, scope.facts)
        value = expr.load(format, slot, offset, self._guards(slot, format, offset, scope.facts))
        latest: Scope | None = None
        for store in (store for store in self.stores if store.buffer == slot):
            written = store.placement.offset
            if store.format.bytes != format.bytes:
                if ranges_meet(byte_range(written, store.format), byte_range(offset, format)):
                    raise RACE("it reads what it writes, as elements of another size")
                continue
            if overlap := locate(store.placement.axes, written, offset, scope.facts):
                facts = scope.given(overlap.conditions).facts
                if not self.comes_first(store, overlap.position, op, scope, facts):
                    continue
                # Any repeat will do: a store whose value differs between them is refused.
                first = dict.fromkeys(store.placement.repeats, ZERO)
                lanes, writer = store.at(overlap.position | first)
                if undecided(writer.facts, facts) != ():
                    raise RACE("it reads an element that it writes only at some batch sizes")
                if latest and (latest.frames or writer.frames) and latest.frames != writer.frames:
                    raise RACE("it reads an element that it writes in several loops")
                latest = writer
                stored = walker.data(store.op.operands[1], lanes, writer.given(facts))
                if stored.format is not format:
                    stored = expr.op("tt.bitcast", [stored], format)
                value = expr.select(expr.within(overlap.conditions), stored, value)
        return value

    def _guards(self, slot: int, format: Format, offset: Index, facts: Conditions) -> Conditions:
        """A load's guards: the facts on its own axes if those keep it in its buffer, else all."""
        own = tuple(
            fact
            for fact in facts
            if all(a in offset.grains and g % offset.grains[a] == 0 for a, g in fact.grains.items())
        )
        last = self._buffers[slot].bytes // format.bytes - 1
        return own if lies_in(offset, 0, last, own) else facts

    def comes_first(
        self,
        store: Store,
        position: Mapping[Axis, Index],
        op: ir.Operation,
        scope: Scope,
        facts: Conditions,
    ) -> bool:
        """Whether a store precedes another access of its element. Refuses if that varies."""
        writer = store.any_writer(position)

        def gap(first: Index, second: Index) -> tuple[int, int]:
            return extent(tidy(first - second), facts)

        programs = zip(writer.program, scope.program, strict=True)
        if store.is_atomic or any(gap(*pair) != (0, 0) for pair in programs):
            raise RACE("one program may touch an element that another writes", op)
        for own, other in zip(writer.frames, scope.frames, strict=False):
            if own.op != other.op:
                break
            low, high = gap(own.counter, other.counter)
            if low > 0:
                return False
            if (low, high) != (0, 0):
                raise CARRIED_IN_MEMORY("one iteration may touch what an earlier one stores", op)
        caller = next((frame.op for frame in scope.frames if frame.op.name == "tt.call"), op)
        return self._order[store.op] < self._order[caller]


def _with_masked_position(found: Found) -> Found:
    """Move the data in a load's mask into its position, so that a masked lane reads nothing."""
    match found:
        case Op(name="arith.select", operands=[mask, Gather() as gather, otherwise]):
            position = gather.position
            moved = [
                part
                for part in integers.implied(mask)[1]
                if part.grains.keys() <= position.grains.keys()
            ]
            if not moved:
                return found
            position = expr.select(expr.all_of(moved), position, expr.const(-1, position.format))
            if isinstance(otherwise, Const) and otherwise.bits == 0:
                mask = expr.all_of(part for part in expr.conjuncts(mask) if part not in moved)
            return expr.select(mask, expr.gather(gather.body, gather.axis, position), otherwise)
    return found

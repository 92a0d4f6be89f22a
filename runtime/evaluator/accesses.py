"""Loads, stores and atomics through pointers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from opt_fuse.dialects_ext.attributes import MemoryOrder
from opt_fuse.dialects_ext.numerics import scalar_ops
from opt_fuse.dialects_ext.numerics.conversions import Array, unsigned
from opt_fuse.dialects_ext.numerics.formats import I1, Format
from opt_fuse.dialects_ext.traits import MAY_COLLIDE
from opt_fuse.runtime.evaluator.batch import Batch
from opt_fuse.runtime.evaluator.code import Handler, Instruction, handles, runs
from opt_fuse.runtime.evaluator.errors import EvaluationError, OutOfBounds, RaceError
from opt_fuse.runtime.evaluator.memory import Cells, Memory
from opt_fuse.runtime.evaluator.values import (
    CAUSE,
    Value,
    broadcast_together,
    either_poison,
    select,
)

_ACQUIRING = (MemoryOrder.ACQUIRE, MemoryOrder.ACQUIRE_RELEASE)
_RELEASING = (MemoryOrder.RELEASE, MemoryOrder.ACQUIRE_RELEASE)


@dataclass
class _Part:
    """The lanes of an access that fall into one buffer."""

    memory: Memory
    lanes: Array | None
    """None for all."""
    cells: Cells

    def pick(self, array: Array) -> Array:
        return array if self.lanes is None else array[self.lanes]

    def place(self, array: Array, values: Array) -> None:
        array[... if self.lanes is None else self.lanes] = values


class _Access:
    """Pointers, the lanes that use them, and the values that go with them, all of one shape."""

    def __init__(
        self,
        batch: Batch,
        format_: Format,
        pointer: Value,
        enabled: Value | None,
        operands: Sequence[Value] = (),
        shape: tuple[int, ...] = (),
    ) -> None:
        batch.require_defined(pointer, enabled, "an address")
        self.batch, self.size = batch, format_.bytes
        self.pointer, *self.operands = broadcast_together(
            [pointer, *operands, *([enabled] if enabled else [])], shape
        )
        self.shape = self.pointer.data.shape
        self.outside = self.operands.pop().data if enabled else None
        """The enabled lanes that lie in no buffer."""
        self.parts = list(self._locate())

    def _locate(self) -> Iterator[_Part]:
        known = self.pointer.memory
        if self.outside is not None and not self.outside.any():
            return
        for memory in [known] if known else self.batch.launch.memories:
            offsets, last = self.pointer.data - memory.address, len(memory.data) - self.size
            if last < 0:
                continue
            # A negative offset is a huge unsigned one.
            if self.outside is None and unsigned(offsets).max() <= last:
                self.outside = np.zeros(1, np.bool_)
                yield _Part(memory, None, Cells(offsets, self.size))
                return
            inside = unsigned(offsets) <= last
            lanes = inside if self.outside is None else inside & self.outside
            self.outside = ~inside if self.outside is None else ~inside & self.outside
            if lanes.any():
                yield _Part(memory, lanes, Cells(offsets[lanes], self.size))
        if self.outside is None:
            self.outside = np.ones(self.shape, np.bool_)

    def by_lane(self, by_row: Array) -> Array:
        return np.broadcast_to(by_row.reshape(-1, *[1] * (len(self.shape) - 1)), self.shape)

    def owners(self, part: _Part) -> Array:
        return part.pick(self.by_lane(self.batch.owners(self.pointer.sharing)))

    def program(self, lanes: Array, part: _Part | None = None) -> str:
        """The program of the first of these lanes."""
        programs = self.by_lane(self.batch.first_programs(self.pointer.sharing))
        return self.batch.describe((part.pick(programs) if part else programs)[lanes][0])

    def require_writable(self) -> None:
        if self.outside is not None and self.outside.any():
            address, memory = int(self.pointer.data[self.outside][0]), self.pointer.memory
            place = f"address {address:#x}, which is in none of the launch's buffers"
            if memory is not None:
                place = f"byte {address - memory.address} of a buffer of {len(memory.data)} bytes"
            raise OutOfBounds(f"{self.program(self.outside)} writes out of bounds, at {place}")
        if not all(part.memory.data.flags.writeable for part in self.parts):
            raise EvaluationError("this writes to a read-only array")

    def require_no_race(self, part: _Part, conflict: Array, what: str) -> None:
        if conflict.any() and not (self.batch.is_synchronised or self.batch.launch.is_second_run):
            raise RaceError(
                f"race at byte {part.cells.offsets[conflict][0]} of a buffer:"
                f" {self.program(conflict, part)} {what}"
            )


@runs("tt.load")
def load(
    inst: Instruction,
    batch: Batch,
    pointer: Value,
    mask: Value | None = None,
    other: Value | None = None,
) -> Value:
    launch, format_ = batch.launch, inst.type.held
    enabled = batch.enabled(mask, "the mask of a load")
    access = _Access(batch, format_, pointer, enabled)
    bits = np.zeros(access.shape, f"u{format_.bytes}")
    assert access.outside is not None
    poisons = [launch.poison(access.outside, inst, "a load out of bounds")]
    for part in access.parts:
        part.place(bits, part.cells.read(part.memory.data))
        found = []
        if (unwritten := part.cells.undefined(part.memory)) is not None:
            found.append(launch.poison(unwritten, inst, "a load of unwritten memory"))
        watched = part.memory in launch.may_write or part.memory in launch.histories
        history = launch.history(part.memory, access.size) if watched else None
        if history and (not batch.is_synchronised or part.memory in batch.unreleased):
            racy = history.read(part.cells, access.owners(part))
            what = "a race: a load of what another program writes"
            found.append(launch.poison(racy, inst, what, RaceError))
        if (poison := either_poison(found, part.cells.offsets.shape)) is not None:
            poisons.append(whole := np.zeros(access.shape, CAUSE))
            part.place(whole, poison)
    data = bits != 0 if format_ is I1 else bits.view(format_.numpy)
    loaded = Value(data, access.pointer.sharing, either_poison(poisons, access.shape))
    if other is None or mask is None or enabled is batch.active:
        return loaded
    if other.poison is None and not unsigned(other.data).any():
        return loaded
    return select(mask, loaded, other)


def store(
    batch: Batch,
    format_: Format,
    pointer: Value,
    value: Value,
    mask: Value | None,
    may_collide: bool = False,
) -> None:
    enabled = batch.enabled(mask, "the mask of a store")
    batch.require_defined(value, enabled, "a stored value")
    access = _Access(batch, format_, pointer, enabled, [value])
    access.require_writable()
    for part in access.parts:
        memory, cells = part.memory, part.cells
        history = batch.launch.history(memory, access.size)
        bits = unsigned(part.pick(access.operands[0].data))
        changed = cells.read(memory.data) != bits
        batch.launch.changes += bool(changed.any())
        if history and not batch.is_synchronised:
            conflict = history.write(cells, access.owners(part), changed & (not may_collide))
            access.require_no_race(part, conflict, "overwrites what another program wrote")
            batch.unreleased.add(memory)
            if len(access.shape) > 1:
                batch.unfenced.add(memory)
        cells.write(memory.data, bits)
        cells.define(memory)
        lost = (cells.read(memory.data) != bits) & (not may_collide)
        access.require_no_race(part, lost, "stores a value there while another lane stores another")


def update(
    batch: Batch,
    format_: Format,
    combine: Callable[..., Array],
    pointer: Value,
    operands: Sequence[Value],
    mask: Value | None,
    shape: tuple[int, ...],
) -> Value:
    """An atomic. Lanes with one address take turns, in the order of their programs."""
    enabled = batch.enabled(mask, "the mask of an atomic")
    for operand in operands:
        batch.require_defined(operand, enabled, "the operand of an atomic")
    each_program = Value(batch.programs, batch.unshared)
    access = _Access(batch, format_, pointer, enabled, [*operands, each_program], shape)
    access.require_writable()
    previous = np.zeros(access.shape, format_.numpy)
    for part in access.parts:
        memory, offsets = part.memory, part.cells.offsets.ravel()
        if part.cells.undefined(memory) is not None and combine is not _exchange:
            raise EvaluationError("this atomic updates memory that nothing has written")
        history = batch.launch.history(memory, access.size)
        if history and not batch.is_synchronised:
            conflict = history.update(part.cells, access.owners(part))
            access.require_no_race(part, conflict, "updates what another program stored")
        before = part.cells.read(memory.data)
        given = [part.pick(operand.data).ravel() for operand in access.operands[:-1]]
        seen = np.zeros(len(offsets), format_.numpy)
        for turn in _turns(offsets):
            cells = Cells(offsets[turn], access.size)
            seen[turn] = old = cells.read(memory.data).view(format_.numpy)
            cells.write(memory.data, unsigned(combine(old, *[lanes[turn] for lanes in given])))
        part.cells.define(memory)
        part.place(previous, seen.reshape(before.shape))
        batch.launch.changes += bool((part.cells.read(memory.data) != before).any())
    return Value(previous, access.pointer.sharing)


def _turns(offsets: Array) -> list[Array]:
    """The lanes in rounds, so that no round has one address twice."""
    order = np.argsort(offsets, kind="stable")
    ordered = offsets[order]
    turn = np.arange(len(order)) - np.searchsorted(ordered, ordered)
    return np.split(order[np.argsort(turn, kind="stable")], np.cumsum(np.bincount(turn))[:-1])


def _exchange(old: Array, new: Array) -> Array:
    return new


@handles("tt.store")
def _store(inst: Instruction) -> Handler:
    format_, is_free = inst.operand_types[1].held, MAY_COLLIDE in inst.op.attributes
    return lambda batch, at, value, mask=None: store(batch, format_, at, value, mask, is_free)


@handles("tt.atomic_rmw", "tt.atomic_cas")
def _atomic(inst: Instruction) -> Handler:
    format_, kind = inst.type.held, inst.attributes.get("atomic_rmw_op")
    combine: Callable[..., Array] = _compare_and_swap if kind is None else _exchange
    if kind is not None and kind.combiner:
        combine = scalar_ops.bind(kind.combiner, {}, format_)
    is_used = any(True for _ in inst.op.result.uses)
    synchronises = is_used and inst.attributes["sem"] in _ACQUIRING
    releases = inst.attributes["sem"] in _RELEASING
    count = 2 if kind is None else 1

    def run(batch: Batch, pointer: Value, *rest: Value) -> Value:
        mask = rest[count] if len(rest) > count else None
        old = update(batch, format_, combine, pointer, rest[:count], mask, inst.type.shape)
        batch.is_synchronised |= synchronises
        if releases:
            batch.unreleased &= batch.unfenced
        return old

    return run


def _compare_and_swap(old: Array, expected: Array, new: Array) -> Array:
    return np.where(unsigned(old) == unsigned(expected), new, old)

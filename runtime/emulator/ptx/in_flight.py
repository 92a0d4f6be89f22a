"""Asynchronous work that has been issued, and the groups and barriers that wait for it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from opt_fuse.runtime.emulator.errors import EmulationError, MissingWait
from opt_fuse.runtime.emulator.floats import Array
from opt_fuse.runtime.emulator.shared import Access, SharedMemory


class Groups:
    """Accesses to shared memory that each thread commits in groups, and waits for in order."""

    def __init__(self, threads: int) -> None:
        self.committed = np.zeros(threads, np.int64)
        self.completed = np.zeros(threads, np.int64)
        self._open: list[tuple[Access, Array, Array, bool]] = []

    def add(self, access: Access, threads: Array, writes: bool) -> None:
        """`threads` has the thread that issued each cell."""
        self._open.append((access, threads, self.committed[threads], writes))

    def has_open(self, threads: Array) -> bool:
        """Whether any of the threads that are set in this mask has not waited for an access."""
        return any(threads.ravel()[issuers].any() for _, issuers, _, _ in self._open)

    def wait(self, threads: Array, spared: int, shared: SharedMemory) -> None:
        """Complete all of these threads' groups but the last `spared`."""
        self.completed[threads] = np.maximum(
            self.completed[threads], self.committed[threads] - spared
        )
        left = []
        for access, issuers, groups, writes in self._open:
            done = groups < self.completed[issuers]
            if done.any():
                if writes:
                    shared.finish_write(access[done])
                access = access[~done] if writes else shared.finish_read(access, done)
                issuers, groups = issuers[~done], groups[~done]
            if len(access):
                left.append((access, issuers, groups, writes))
        self._open = left


class PendingRegisters:
    """The accumulators that a `wgmma` in flight will write."""

    def __init__(self, dots: Groups, shape: tuple[int, int]) -> None:
        self._dots, self._shape = dots, shape
        self.groups: dict[str, Array] = {}
        """For each register and thread, the group that must complete first, or -1."""

    def add(self, registers: Iterable[str], mask: Array | None) -> None:
        self._set(registers, self._dots.committed.reshape(self._shape).copy(), mask)

    def move(self, results: Iterable[str], sources: Iterable[str], mask: Array | None) -> None:
        """A `mov` only renames an accumulator: `ptxas` gives both names one register."""
        groups = np.full((1, 1), -1)
        for source in sources:
            groups = np.maximum(groups, self.groups.get(source, -1))
        self._set(results, groups, mask)

    def check(self, registers: Iterable[str], mask: Array | None) -> None:
        """A use before the commit passes. Triton adds up short fp8 sums so, and `ptxas` then
        inserts the wait itself (its message C7517)."""
        completed = self._dots.completed.reshape(self._shape)
        committed = self._dots.committed.reshape(self._shape)
        for register in self.groups.keys() & registers:
            is_due = (self.groups[register] >= completed) & (self.groups[register] < committed)
            if (is_due & (True if mask is None else mask)).any():
                name = register.partition("@")[0]
                raise MissingWait(f"it uses {name} before the wait for the wgmma that writes it")

    def forget_completed(self) -> None:
        completed = self._dots.completed.reshape(self._shape)
        distinct = {id(groups): groups for groups in self.groups.values()}
        live = {key for key, groups in distinct.items() if (groups >= completed).any()}
        self.groups = {name: each for name, each in self.groups.items() if id(each) in live}

    def _set(self, registers: Iterable[str], groups: Array, mask: Array | None) -> None:
        for register in registers:
            old = self.groups.get(register, -1)
            self.groups[register] = groups if mask is None else np.where(mask, groups, old)


@dataclass
class _Barrier:
    expected: int
    missing: int
    """The arrivals that the current phase still needs."""
    bytes_missing: int = 0
    phase: int = 0
    arrived: Array | None = None
    """The vector clock of all arrivals so far."""
    released: Array | None = None
    """`arrived`, when the last phase ended."""
    copies: list[Access] = field(default_factory=list)
    landed: list[Access] = field(default_factory=list)
    """The copies of ended phases, which a warp sees once it has waited."""
    waiters: set[int] = field(default_factory=set)


class MemoryBarriers:
    """The `mbarrier` objects in shared memory, by their cells."""

    def __init__(self, shared: SharedMemory) -> None:
        self._shared = shared
        self._barriers: dict[int, _Barrier] = {}
        self.changes = 0

    def initialize(self, cell: int, count: int) -> None:
        self._barriers[cell] = _Barrier(count, count)

    def invalidate(self, cell: int) -> None:
        self._barriers.pop(cell, None)

    def expect(self, cell: int, size: int) -> None:
        self._find(cell).bytes_missing += size

    def arrive(self, cell: int, warp: int, count: int) -> int:
        """Returns the phase that it arrived in."""
        barrier, seen = self._find(cell), self._shared.release(warp)
        barrier.arrived = seen if barrier.arrived is None else np.maximum(barrier.arrived, seen)
        barrier.missing -= count
        if barrier.missing < 0:
            raise EmulationError("more threads arrive than the mbarrier expects")
        phase = barrier.phase
        self._advance(barrier)
        return phase

    def complete(self, cell: int, copy: Access) -> None:
        barrier = self._find(cell)
        barrier.copies.append(copy)
        barrier.bytes_missing -= len(copy) * copy.width
        self._advance(barrier)

    def has_ended(self, cell: int, parity: int, warp: int) -> bool:
        """Whether the phase of this parity is over. If so, the warp sees all that it covered."""
        barrier = self._find(cell)
        if barrier.phase % 2 == parity:
            return False
        if warp not in barrier.waiters and barrier.released is not None:
            barrier.waiters.add(warp)
            self._shared.acquire(np.array([warp]), barrier.released)
            for copy in barrier.landed:
                self._shared.finish_write(Access(np.full(len(copy), warp), copy.cells, copy.width))
        return True

    def _find(self, cell: int) -> _Barrier:
        if cell not in self._barriers:
            raise EmulationError("it uses an mbarrier that is not initialized")
        return self._barriers[cell]

    def _advance(self, barrier: _Barrier) -> None:
        self.changes += 1
        if not barrier.missing and not barrier.bytes_missing:
            barrier.phase += 1
            barrier.missing, barrier.released = barrier.expected, barrier.arrived
            barrier.landed = ([] if barrier.waiters else barrier.landed) + barrier.copies
            barrier.copies, barrier.waiters = [], set()

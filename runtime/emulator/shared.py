"""Shared memory, which reports races and missing waits although warps run in lockstep.

Each byte records when it was last written and read, and by which warps. Each warp has a vector
clock: for every other warp, the time before which it has seen all that warp did. Barriers advance
the clocks. Two accesses race if one writes and neither warp has seen the other's.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from opt_fuse.runtime.emulator.errors import MisalignedAccess, MissingWait, Race, StrayAccess
from opt_fuse.runtime.emulator.floats import Array
from opt_fuse.runtime.emulator.memory import JUNK, turns

_IN_FLIGHT = np.iinfo(np.uint32).max
"""The time of an asynchronous write that nothing has waited for."""
_TEAM = 4
"""Warps to a record of reads. Under warp specialization, such teams run at different times."""


@dataclass(frozen=True, eq=False)
class Access:
    """Cells of equal width, each used by one warp."""

    warps: Array
    """Numbered through all the programs of the batch."""
    cells: Array
    """Addresses in the memory of the whole batch, divided by the width."""
    width: int

    def __getitem__(self, chosen: Array) -> Access:
        return Access(self.warps[chosen], self.cells[chosen], self.width)

    def __len__(self) -> int:
        return len(self.cells)

    def of(self, table: Array) -> Array:
        """The entries of a table with one for each byte, a row to each cell."""
        return table.reshape(-1, self.width).take(self.cells, axis=0)

    def set(self, table: Array, rows: Array | int) -> None:
        table.reshape(-1, self.width)[self.cells] = rows


class _Record:
    """For each byte, the time of its last access, and a bit for each warp that took part."""

    def __init__(self, size: int) -> None:
        self.times = np.zeros(size, np.uint32)
        self.warps = np.zeros(size, np.uint32)


class SharedMemory:
    """The shared memory of a batch of programs. Data is uint8, with a row for each cell."""

    def __init__(self, programs: int, warps: int, size: int, lanes_may_differ: bool) -> None:
        self.size = size
        self._lanes_may_differ = lanes_may_differ
        self._warps = warps
        self._pitch = -(-size // 128) * 128
        self._data = np.full(programs * self._pitch, JUNK, np.uint8)
        self._now = 1
        self._clocks = np.ones((programs * warps, warps), np.uint32)
        self._settled = np.ones(programs, np.uint32)
        """For each program, the time before which every warp has seen everything."""
        self._writes = _Record(len(self._data))
        self._reads = [_Record(len(self._data)) for _ in range(0, warps, _TEAM)]
        self._recent_reads: list[tuple[Access, int]] = []
        """Not in `_reads` yet. Most are followed by a barrier, and never need to be."""
        self._reads_in_flight: list[Access] = []
        self._atomics: _Record | None = None

    def locate(self, warps: Array, offsets: Array, width: int) -> Access:
        """An access at these int64 offsets, each a multiple of `width`, a power of two."""
        if len(offsets):
            if offsets.min() < 0 or offsets.max() > self.size - width:
                offset = offsets[(offsets < 0) | (offsets > self.size - width)][0]
                raise StrayAccess(
                    f"{width} bytes at {offset} lie outside the {self.size} of shared memory"
                )
            if np.bitwise_or.reduce(offsets) % width:
                offset = offsets[offsets % width != 0][0]
                raise MisalignedAccess(f"the shared address {offset} is not a multiple of {width}")
        return Access(warps, (warps // self._warps * self._pitch + offsets) // width, width)

    def read(self, access: Access) -> Array:
        self.check_read(access)
        self._recent_reads.append((access, self._now))
        return access.of(self._data)

    def write(self, access: Access, data: Array) -> None:
        """Warps may race to store equal values, as they do where a layout repeats its data.

        In a contracted sum each lane fuses its own product, so those copies can differ in their
        last bits. The ISA lets any one of them land.
        """
        changes = access.of(self._data) != data
        self._check_write(access, changes)
        self._check_atomics(access)
        if self._lanes_may_differ:
            access.set(self._data, data)
        else:
            self._store(access, data)
        self._enter(self._writes, access, self._now, keep=~changes)

    def start_write(self, access: Access, data: Array) -> None:
        """An asynchronous write. Nothing may touch its bytes until `finish_write`."""
        self._check_write(access, np.True_)
        self._check_atomics(access)
        self._store(access, data)
        access.set(self._writes.times, _IN_FLIGHT)
        access.set(self._writes.warps, 0)

    def finish_write(self, access: Access) -> None:
        """The warps of this access have waited for an asynchronous write, and now see it."""
        self._enter(self._writes, access, self._now, keep=np.True_)

    def start_read(self, access: Access) -> Array:
        """An asynchronous read. Nothing may write its bytes until `finish_read`."""
        self.check_read(access)
        self._reads_in_flight.append(access)
        return access.of(self._data)

    def finish_read(self, access: Access, done: Array) -> Access:
        """Some cells of an asynchronous read were waited for. Returns the rest."""
        self._reads_in_flight.remove(access)
        self._recent_reads.append((access[done], self._now))
        if len(rest := access[~done]):
            self._reads_in_flight.append(rest)
        return rest

    def update(self, access: Access, combine: Callable[[Array, Array], Array]) -> Array:
        """An atomic operation, as in global memory. It races with all but other atomic ones."""
        self._check_write(access, np.True_)
        old = np.empty((len(access), access.width), np.uint8)
        for lanes in turns(access.cells):
            old[lanes] = before = access[lanes].of(self._data)
            access[lanes].set(self._data, combine(before, lanes))
        self._atomics = self._atomics or _Record(len(self._data))
        self._enter(self._atomics, access, self._now, keep=np.True_)
        return old

    def synchronize(self, warps: Array | None = None) -> None:
        """A barrier among the warps that are set in a programs × warps array, or among all."""
        self._now += 1
        if warps is None or warps.all():
            self._clocks[...] = self._settled[...] = self._now
            self._recent_reads.clear()
            return
        clocks = self._clocks.reshape(len(warps), self._warps, self._warps)
        seen = np.where(warps, self._now, (clocks * warps[:, :, None]).max(axis=1))
        np.copyto(clocks, seen[:, None, :].astype(np.uint32), where=warps[:, :, None])
        self._settled = clocks.min(axis=(1, 2))

    def release(self, warp: int) -> Array:
        """All that a warp has done and seen, to be passed to `acquire`."""
        self._now += 1
        self._clocks[warp, warp % self._warps] = self._now
        seen: Array = self._clocks[warp].copy()
        return seen

    def acquire(self, warps: Array, seen: Array) -> None:
        self._clocks[warps] = np.maximum(self._clocks[warps], seen)

    def _store(self, access: Access, data: Array) -> None:
        access.set(self._data, data)
        if (access.of(self._data) != data).any():
            raise Race("threads store different values to one shared address")

    def _check_atomics(self, access: Access) -> None:
        found = self._atomics and self._unseen(self._atomics, access)
        if found and found[2].any():
            raise Race("it uses shared memory that another warp updated since the last barrier")

    def check_read(self, access: Access) -> None:
        """Raise unless these warps have seen all that was written there."""
        self._check_atomics(access)
        self._check_earlier_writes(access, "reads", np.True_)

    def _check_earlier_writes(self, access: Access, verb: str, chosen: Array | np.bool_) -> None:
        if (found := self._unseen(self._writes, access)) is None:
            return
        times, writers, unseen = found
        if (times == _IN_FLIGHT).any():
            raise MissingWait(f"it {verb} shared memory before the wait for a copy into it")
        # Warps that wrote together wrote copies of one value, so it is enough to have seen one.
        if ((unseen != 0) & (unseen == writers) & chosen).any():
            raise Race(f"it {verb} shared memory that another warp wrote since the last barrier")

    def _check_write(self, access: Access, changes: Array | np.bool_) -> None:
        if any(_overlap(access, other) for other in self._reads_in_flight):
            raise MissingWait("it writes shared memory before the wait for what is reading it")
        self._check_earlier_writes(access, "writes", changes)
        for read, time in self._recent_reads:
            teams = read.warps % self._warps // _TEAM
            for team, record in enumerate(self._reads):
                self._enter(record, read[teams == team], time, keep=np.True_)
        self._recent_reads.clear()
        for record in self._reads:
            found = self._unseen(record, access)
            if found is not None and ((found[2] != 0) & changes).any():
                raise Race("it writes shared memory that another warp read since the last barrier")

    def _unseen(self, record: _Record, access: Access) -> tuple[Array, Array, Array] | None:
        """Each byte's time and warps, and those warps that its user has not seen since then."""
        times = access.of(record.times)
        if not len(access) or times.max() < self._settled.min():
            return None
        users, clocks = access.of(record.warps), self._clocks[access.warps]
        others = users & ~self._bits(access)
        unseen = np.zeros_like(users)
        present = int(np.bitwise_or.reduce(others, axis=None))
        for warp in range(self._warps):
            if present >> warp & 1:
                unseen |= (others & 1 << warp) * (times >= clocks[:, warp, None])
        return times, users, unseen

    def _bits(self, access: Access) -> Array:
        bits: Array = (1 << access.warps % self._warps).astype(np.uint32)[:, None]
        return bits

    def _enter(self, record: _Record, access: Access, time: int, keep: Array | np.bool_) -> None:
        """Record an access. Where `keep` is set, the warps of earlier unsettled ones stay."""
        if not len(access):
            return
        times, bits = access.of(record.times), self._bits(access)
        wanted = np.broadcast_to(bits, times.shape)
        if times.max() >= self._settled.min():
            is_recent = times >= self._settled[access.warps // self._warps, None]
            wanted = bits | access.of(record.warps) * (is_recent & keep)
        access.set(record.times, time)
        # Where warps share a cell, one assignment wins. The others then add their bits to it.
        while len(access):
            access.set(record.warps, wanted)
            now = access.of(record.warps)
            lost = now[:, 0] & bits[:, 0] == 0
            access, bits = access[lost], bits[lost]
            wanted = now[lost] | bits


def _overlap(first: Access, second: Access) -> bool:
    if first.width < second.width:
        first, second = second, first
    return bool(np.isin(second.cells // (first.width // second.width), first.cells).any())

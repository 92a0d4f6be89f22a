"""The state of all the waves of a batch.

Each register is a uint32 array that broadcasts to waves × 64, and is replaced, never changed. An
instruction computes for every wave, and writes only in those that are `active`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from opt_fuse.runtime.emulator.amdgcn.counters import Counters, Queue
from opt_fuse.runtime.emulator.amdgcn.formats import Mode
from opt_fuse.runtime.emulator.floats import Array
from opt_fuse.runtime.emulator.launch import Batch
from opt_fuse.runtime.emulator.memory import JUNK
from opt_fuse.runtime.emulator.shared import SharedMemory

LANES = 64
LANE_IDS = np.arange(LANES)

# Registers are numbered as the instruction set encodes them, with the accumulators last.
VCC, M0, EXEC, SCC, V0, A0 = 106, 124, 126, 253, 256, 512


class Waves:
    def __init__(self, batch: Batch, shared_bytes: int, private_bytes: int, mode: int) -> None:
        self.per_program = -(-batch.launch.threads // LANES)
        self.count = len(batch.programs) * self.per_program
        self.shape = self.count, LANES
        self.numbers = np.arange(self.count)[:, None]
        self.settings = batch.settings
        self.memory = batch.memory
        self.shared = SharedMemory(
            len(batch.programs), self.per_program, shared_bytes, batch.launch.is_contracted
        )
        self.private = np.full((self.count * LANES, private_bytes), JUNK, np.uint8)
        self.registers: list[Array] = [np.full((1, 1), JUNK * 0x01010101, np.uint32)] * (A0 + 256)
        self.registers[SCC] = np.ones((1, 1), np.uint32)
        self.counters = Counters(self.count)
        self.modes = np.full(self.count, mode)
        self.has_ended = np.zeros(self.count, bool)
        self.at_barrier = np.zeros(self.count, bool)
        self.has_polled = False
        """Whether an instruction has looked for what another wave may have stored."""
        self.activate(np.ones(self.count, bool))

    def activate(self, chosen: Array) -> None:
        """These waves run next. They are at one instruction, and in one mode."""
        self.active = chosen[:, None]
        self.all_active = bool(chosen.all())
        self.mode = Mode(int(self.modes[chosen.argmax()]), self.settings.approximation)
        self._lanes: Array | None = None

    @property
    def lanes(self) -> Array:
        """Which lanes execute: those of the active waves that EXEC has."""
        if self._lanes is None:
            self._lanes = self.read_mask(EXEC) & self.active
            self._all_lanes = bool(self._lanes.all())
        return self._lanes

    @property
    def all_lanes(self) -> bool:
        return self.lanes is not None and self._all_lanes  # Reading `lanes` refreshes the flag.

    def read(self, register: int) -> Array:
        if register in self.counters.pending:
            self.counters.check(register, self.active)
        return self.registers[register]

    def read_pair(self, register: int) -> Array:
        return join(self.read(register), self.read(register + 1))

    def read_mask(self, register: int) -> Array:
        words = self.read_pair(register).view(np.uint8)
        return np.unpackbits(words, axis=1, bitorder="little").view(bool)

    def read_bytes(self, first: int, count: int) -> Array:
        """Consecutive registers, as waves × 64 × bytes."""
        words = np.empty((*self.shape, count), np.uint32)
        for index in range(count):
            words[..., index] = self.read(first + index)
        return words.view(np.uint8)

    def write(self, register: int, value: Array, lanes: Array | None = None) -> None:
        """A vector register is written in the lanes that execute, unless others are given."""
        if register in self.counters.pending:
            self.counters.check(register, self.active)
        self._put(register, value, lanes)

    def write_bits(self, register: int, value: Array, lanes: Array | None = None) -> None:
        """Write one register, or two if the integers have 64 bits."""
        if value.itemsize == 8:
            self.write(register + 1, (value >> 32).astype(np.uint32), lanes)
        self.write(register, value.astype(np.uint32, copy=False), lanes)

    def write_mask(self, register: int, bits: Array) -> None:
        """Lanes that do not execute give 0."""
        packed = np.packbits(bits & self.lanes, axis=1, bitorder="little")
        self.write_bits(register, np.ascontiguousarray(packed).view(np.uint64))

    def deliver(self, queue: Queue, first: int, values: Sequence[Array]) -> None:
        """The results of a load, which nothing may use before a wait."""
        self.counters.issue(queue, self.active, range(first, first + len(values)))
        for register, value in enumerate(values, first):
            self._put(register, value, None)

    def gather(self, values: Array, lanes: Array) -> Array:
        """The entries, or the rows along a third axis, of the chosen lanes."""
        values = np.broadcast_to(values, self.shape + values.shape[2:])
        flat = values.reshape(-1, *values.shape[2:])
        return flat if lanes.all() else flat.compress(lanes.ravel(), axis=0)

    def scatter(self, rows: Array, lanes: Array) -> Array:
        """The reverse of `gather` for rows of bytes, with zeros in the other lanes."""
        if len(rows) < lanes.size:
            cell = f"V{rows.shape[1]}"
            spread = np.zeros(lanes.size, cell)
            spread[lanes.ravel()] = np.ascontiguousarray(rows).view(cell)[:, 0]
            rows = spread.view(np.uint8)
        return rows.reshape(*self.shape, -1)

    def _put(self, register: int, value: Array, lanes: Array | None) -> None:
        if lanes is None and register < V0:
            lanes = None if self.all_active else self.active
        elif lanes is None and not self.all_lanes:
            lanes = self.lanes
        if lanes is not None:
            value = np.where(lanes, value, self.registers[register])
        self.registers[register] = value
        if register in (EXEC, EXEC + 1):
            self._lanes = None


Action = Callable[[Waves], Array | int | None]
"""Runs one decoded instruction. It returns each wave's next line, or None to run straight on."""


def join(low: Array, high: Array) -> Array:
    joined: Array = high.astype(np.uint64) << 32 | low
    return joined

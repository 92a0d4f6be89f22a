"""Global memory: the buffers of one launch, at their addresses in this process."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from opt_fuse.runtime.emulator.errors import (
    MisalignedAccess,
    MissingWait,
    Race,
    StrayAccess,
    StrayLoad,
)
from opt_fuse.runtime.emulator.floats import Array

JUNK = 0xA5
"""Each byte of whatever was never written."""


def allocate(size: int, fill: int = JUNK) -> Array:
    """Bytes that are aligned as a GPU's allocator aligns them."""
    spare = np.full(size + 256, fill, np.uint8)
    start = -spare.ctypes.data % 256
    return spare[start : start + size]


class Changes:
    """The bytes that a launch changed."""

    def __init__(self, saved: Iterable[tuple[Array, Array]]) -> None:
        self._changed = [(now.ctypes.data, now != before) for now, before in saved]

    def check(self, addresses: Array, width: int) -> None:
        """Refuse an access to them by a dependent launch that has not waited."""
        for start, changed in self._changed:
            offsets = (addresses - start)[:, None] + np.arange(width)
            if changed[offsets[(offsets >= 0) & (offsets < len(changed))]].any():
                raise MissingWait("it uses what the last launch wrote before griddepcontrol.wait")


class UnknownChanges(Changes):
    """What a kernel must assume of the launch before it, if it may follow any."""

    def __init__(self) -> None:
        super().__init__(())

    def check(self, addresses: Array, width: int) -> None:
        if addresses.any():
            raise MissingWait("it uses global memory before griddepcontrol.wait")


class GlobalMemory:
    """An access is a flat array of int64 addresses and a width. Data is uint8, a row to each."""

    def __init__(self, buffers: Iterable[Array], stray_loads: bool = False) -> None:
        self.stray_loads = stray_loads
        self.changes = 0
        """Grows whenever memory may have changed, which shows that a loop makes progress."""
        self.polled: set[int] = set()
        """Grows when a poll looks somewhere new. A loop that does so is working, not waiting."""
        self._buffers = [allocate(1), *buffers]
        self._saved: dict[int, tuple[Array, Array]] = {}
        """By address, each buffer that was written, and what it held before."""
        self._map(self._buffers)

    @contextmanager
    def including(self, *buffers: Array) -> Iterator[None]:
        """Make more bytes reachable for a while, such as a kernel's parameters and constants."""
        self._map([*self._buffers, *buffers])
        yield
        for buffer in buffers:
            self._saved.pop(buffer.ctypes.data, None)
        self._map(self._buffers)

    def _map(self, buffers: list[Array]) -> None:
        extents: list[list[int]] = []
        for start, size in sorted((each.ctypes.data, len(each)) for each in buffers if len(each)):
            if extents and start < extents[-1][1]:
                extents[-1][1] = max(extents[-1][1], start + size)
            else:
                extents.append([start, start + size])
        self._starts, self._ends = np.array(extents, np.int64).T.copy()
        # One view spans them all, gaps included. Nothing indexes it before the check of bounds.
        self._origin = extents[0][0]
        span = ctypes.c_uint8 * (extents[-1][1] - self._origin)
        self._bytes = np.ctypeslib.as_array(span.from_address(self._origin))

    def changed_bytes(self) -> Changes:
        return Changes(self._saved.values())

    def undo(self) -> None:
        """Put back all that was written."""
        for buffer, before in reversed(self._saved.values()):
            buffer[...] = before

    def note_poll(self, addresses: Array) -> None:
        self.polled.add(int(addresses.sum()))

    def load(self, addresses: Array, width: int, alignment: int | None = None) -> Array:
        inside = self._check(addresses, width, alignment)
        if inside is None:
            return self._read(addresses, width)
        if not self.stray_loads:
            raise StrayLoad(
                f"a load {self._describe(addresses[~inside][0], width)}; if its value is never"
                " used, allow it with the emulator's setting stray_loads"
            )
        data = np.full((len(addresses), width), JUNK, np.uint8)
        data[inside] = self._read(addresses[inside], width)
        # A wide load may start inside a buffer, and the kernel use those bytes.
        each_byte = (addresses[~inside, None] + np.arange(width)).ravel()
        if width > 1:
            data[~inside] = self.load(each_byte, 1).reshape(-1, width)
        return data

    def prefetch(self, addresses: Array) -> None:
        if not self.stray_loads and (inside := self._check(addresses, 1, None)) is not None:
            raise StrayLoad(f"a prefetch {self._describe(addresses[~inside][0], 1)}")

    def store(self, addresses: Array, data: Array, alignment: int | None = None) -> None:
        self._prepare_store(addresses, data.shape[1], alignment)
        self._write(addresses, data)
        self.changes += 1
        if (self._read(addresses, data.shape[1]) != data).any():
            raise Race("threads store different values to one address")

    def update(
        self, addresses: Array, width: int, combine: Callable[[Array, Array], Array]
    ) -> Array:
        """An atomic operation, which returns what it replaced. Lanes take turns in order.

        `combine` gets the old bytes and the positions of their lanes, and gives the new bytes.
        """
        self._prepare_store(addresses, width, None)
        self.note_poll(addresses)
        old = np.empty((len(addresses), width), np.uint8)
        for lanes in turns(addresses):
            old[lanes] = before = self._read(addresses[lanes], width)
            after = combine(before, lanes)
            self._write(addresses[lanes], after)
            self.changes += bool((after != before).any())
        return old

    def _cells(self, width: int) -> Array:
        """A cell of `width` bytes at every address."""
        count = max(len(self._bytes) - width + 1, 0)
        return np.ndarray((count,), f"V{width}", self._bytes, strides=(1,))

    def _read(self, addresses: Array, width: int) -> Array:
        cells: Array = self._cells(width)[addresses - self._origin]
        return cells.view(np.uint8).reshape(-1, width)

    def _write(self, addresses: Array, data: Array) -> None:
        width = data.shape[1]
        cells = np.ascontiguousarray(data).view(f"V{width}")[:, 0]
        self._cells(width)[addresses - self._origin] = cells

    def _owners(self, addresses: Array) -> Array:
        return np.searchsorted(self._starts, addresses, "right") - 1

    def _check(self, addresses: Array, width: int, alignment: int | None) -> Array | None:
        """Which accesses lie inside a buffer, or None if all do."""
        if not len(addresses):
            return None
        alignment = alignment or width
        if np.bitwise_or.reduce(addresses) % alignment:
            address = addresses[addresses % alignment != 0][0]
            raise MisalignedAccess(f"the address {address:#x} is not a multiple of {alignment}")
        low = addresses.min()
        if low >= self._origin and addresses.max() <= self._ends[self._owners(low)] - width:
            return None
        inside: Array = addresses <= self._ends[self._owners(addresses)] - width
        inside &= addresses >= self._origin
        return None if inside.all() else inside

    def _prepare_store(self, addresses: Array, width: int, alignment: int | None) -> None:
        if (inside := self._check(addresses, width, alignment)) is not None:
            raise StrayAccess(f"a store {self._describe(addresses[~inside][0], width)}")
        for owner in np.flatnonzero(np.bincount(self._owners(addresses))):
            start, end = int(self._starts[owner]), int(self._ends[owner])
            if start not in self._saved:
                buffer = self._bytes[start - self._origin : end - self._origin]
                self._saved[start] = buffer, buffer.copy()

    def _describe(self, address: int, width: int) -> str:
        distances = np.minimum(abs(self._starts - address), abs(self._ends - address))
        nearest = distances.argmin()
        start, end = int(self._starts[nearest]), int(self._ends[nearest])
        return (
            f"of {width} bytes lies outside every buffer, at byte {int(address) - start}"
            f" of the nearest, which has {end - start}"
        )


def turns(addresses: Array) -> list[Array]:
    """Lanes in groups with no address twice, so that those of one address come in order."""
    order = np.argsort(addresses, kind="stable")
    in_order = addresses[order]
    rank = np.arange(len(order)) - np.searchsorted(in_order, in_order)
    return np.split(order[np.argsort(rank, kind="stable")], np.bincount(rank).cumsum()[:-1])

"""Which programs touched each part of a buffer during one launch.

Running programs in lockstep is one of many orders, so it stands for a GPU only where the order
does not matter. Programs may store the same value to one place, and may share atomics.
"""

from __future__ import annotations

import numpy as np

from opt_fuse.dialects_ext.numerics.conversions import Array
from opt_fuse.runtime.evaluator.memory import Cells, Memory

NOBODY = 0
SEVERAL = -1
"""An owner is one of these, or a program's number plus 1."""


class _Owners:
    """Who touched each cell in one way. Most buffers see one way only, so the table is lazy."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._width = 0
        self._table = np.zeros(0, np.int32)

    def others(self, cells: Cells, owners: Array, several_count: bool = True) -> Array:
        """Which elements another program has touched."""
        if not self._width:
            return np.zeros(cells.offsets.shape, np.bool_)
        index = self._index(cells)
        recorded = self._table[index]
        other = (recorded > NOBODY) & (recorded != owners[..., None])
        return np.asarray((other | (recorded == SEVERAL) if several_count else other).any(axis=-1))

    def record(self, cells: Cells, owners: Array) -> None:
        earlier = self.others(cells, owners)
        index = self._index(cells)
        self._table[index] = owners[..., None]
        shared = (self._table[index] != owners[..., None]) | earlier[..., None]
        if shared.any():
            self._table[index[shared]] = SEVERAL

    def _index(self, cells: Cells) -> Array:
        """Cells are as wide as the narrowest access so far."""
        if not self._width:
            self._width = cells.width
            self._table = np.zeros(self._size // cells.width + 1, np.int32)
        elif cells.width < self._width:
            self._table, self._width = self._table.repeat(self._width // cells.width), cells.width
        return cells.index(self._width)


class History:
    """Who read, stored to and atomically updated one buffer, and what it held before."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self._before = memory.data.copy()
        self._defined_before = None if memory.defined is None else memory.defined.copy()
        self._readers, self._writers, self._updaters = (_Owners(len(memory.data)) for _ in range(3))
        self.overwrote_a_read = False
        """Whether a program changed what another had read, which may or may not have mattered."""

    @staticmethod
    def bytes_needed(memory: Memory, width: int) -> int:
        """The copies, and the owners of loads and of stores."""
        return len(memory.data) * 2 + len(memory.data) // width * 8

    def undo(self) -> None:
        """Put back the contents, and keep the owners."""
        if self.memory.data.flags.writeable:
            self.memory.data[:] = self._before
        if self._defined_before is not None:
            self.memory.defined = self._defined_before.copy()

    def read(self, cells: Cells, owners: Array) -> Array:
        """Record loads, and say which elements another program writes."""
        self._readers.record(cells, owners)
        # Programs may each store the same value and read it back, unless one read it first.
        stored = self._writers.others(cells, owners, several_count=self.overwrote_a_read)
        return np.asarray(stored | self._updaters.others(cells, owners))

    def write(self, cells: Cells, owners: Array, changed: Array) -> Array:
        """Record stores, and say which conflict with an earlier write of another program."""
        self.overwrote_a_read |= bool((changed & self._readers.others(cells, owners)).any())
        conflict = changed & self._writers.others(cells, owners)
        self._writers.record(cells, owners)
        return np.asarray(conflict | self._updaters.others(cells, owners))

    def update(self, cells: Cells, owners: Array) -> Array:
        """Record atomics, and say which conflict with a plain store of another program."""
        self.overwrote_a_read |= bool(self._readers.others(cells, owners).any())
        self._updaters.record(cells, owners)
        return self._writers.others(cells, owners)

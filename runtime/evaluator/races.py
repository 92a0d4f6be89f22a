"""Which programs touched each part of a buffer during one launch.

Running programs in lockstep is one of many orders, so it stands for a GPU only where the order
does not matter. Programs may store the same value to one place, and may share atomics.
"""

from __future__ import annotations

import numpy as np

from opt_fuse.dialects_ext.conversions import Array
from opt_fuse.runtime.evaluator.memory import Cells, Memory

NOBODY = 0
SEVERAL = -1
"""An owner is one of these, or a program's number plus 1."""


class History:
    """The owners of the cells of one buffer, and its contents before the launch."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self._before = memory.data.copy()
        self._defined_before = None if memory.defined is None else memory.defined.copy()
        self._width = 0
        self._readers = self._writers = self._updaters = np.zeros(0, np.int32)
        self.overwrote_a_read = False
        """Whether a program changed what another had read, which may or may not have mattered."""

    @staticmethod
    def bytes_needed(memory: Memory, width: int) -> int:
        return len(memory.data) * 2 + len(memory.data) // width * 12

    def undo(self) -> None:
        """Put back the contents, and keep the owners."""
        if self.memory.data.flags.writeable:
            self.memory.data[:] = self._before
        if self._defined_before is not None:
            self.memory.defined = self._defined_before.copy()

    def read(self, cells: Cells, owners: Array) -> Array:
        """Record loads, and say which elements another program writes."""
        index, owners = self._index(cells), owners[..., None]
        writers, updaters = self._writers[index], self._updaters[index]
        _record(self._readers, index, owners)
        if not self.overwrote_a_read:  # Programs may each store one value, and read it back.
            writers = np.maximum(writers, NOBODY)
        foreign = _by_another(writers, owners) | _by_another(updaters, owners)
        return np.asarray(foreign.any(axis=-1))

    def write(self, cells: Cells, owners: Array, changed: Array) -> Array:
        """Record stores, and say which conflict with an earlier write of another program."""
        index, owners, changed = self._index(cells), owners[..., None], changed[..., None]
        self._note_readers(index, owners, changed)
        conflict = changed & _by_another(self._writers[index], owners)
        conflict |= _by_another(self._updaters[index], owners)
        _record(self._writers, index, owners)
        return np.asarray(conflict.any(axis=-1))

    def update(self, cells: Cells, owners: Array) -> Array:
        """Record atomics, and say which conflict with a plain store of another program."""
        index, owners = self._index(cells), owners[..., None]
        self._note_readers(index, owners, np.ones(1, np.bool_))
        _record(self._updaters, index, owners)
        return np.asarray(_by_another(self._writers[index], owners).any(axis=-1))

    def _note_readers(self, index: Array, owners: Array, changed: Array) -> None:
        if (changed & _by_another(self._readers[index], owners)).any():
            self.overwrote_a_read = True

    def _index(self, cells: Cells) -> Array:
        """Cells are as wide as the narrowest access so far."""
        if not self._width:
            count = len(self.memory.data) // cells.width + 1
            self._readers, self._writers, self._updaters = np.zeros((3, count), np.int32)
            self._width = cells.width
        elif cells.width < self._width:
            self._readers, self._writers, self._updaters = (
                np.repeat(owners, self._width // cells.width)
                for owners in (self._readers, self._writers, self._updaters)
            )
            self._width = cells.width
        return cells.index(self._width)


def _by_another(recorded: Array, owners: Array) -> Array:
    other: Array = (recorded != NOBODY) & ((recorded != owners) | (recorded == SEVERAL))
    return other


def _record(table: Array, index: Array, owners: Array) -> None:
    earlier = table[index]
    table[index] = owners
    shared = (table[index] != owners) | ((earlier != NOBODY) & (earlier != owners))
    if shared.any():
        table[index[shared]] = SEVERAL

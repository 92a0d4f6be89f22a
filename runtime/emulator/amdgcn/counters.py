"""The counters of `s_waitcnt`, and the registers that loads have yet to fill.

A load's value is in its register at once. What is checked is that nothing touches it too early.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

from opt_fuse.runtime.emulator.errors import MissingWait
from opt_fuse.runtime.emulator.floats import Array

Queue = Literal["vector", "lds", "scalar"]
_COUNTERS: dict[Queue, str] = {"vector": "vmcnt", "lds": "lgkmcnt", "scalar": "lgkmcnt"}
_CAPACITIES: dict[Queue, int] = {"vector": 63, "lds": 15}
"""A wave stalls before a counter would overflow, so older loads of a queue in order are done."""


class _Load(NamedTuple):
    queue: Queue
    tickets: Array
    """Its place in each wave's queue, from 1. It is 0 for a wave that did not issue it."""


class Counters:
    def __init__(self, waves: int) -> None:
        self._issued = {queue: np.zeros((waves, 1), np.int64) for queue in _COUNTERS}
        self._done = {queue: np.zeros((waves, 1), np.int64) for queue in _COUNTERS}
        self.pending: dict[int, list[_Load]] = {}
        """By register. Loads that have completed are dropped when it is next used."""

    def issue(self, queue: Queue, active: Array, registers: Iterable[int] = ()) -> None:
        self._issued[queue] += active
        if capacity := _CAPACITIES.get(queue):
            np.maximum(self._done[queue], self._issued[queue] - capacity, out=self._done[queue])
        load = _Load(queue, self._issued[queue] * active)
        for register in registers:
            if register in self.pending:
                self.check(register, active, None if queue == "scalar" else queue)
            self.pending.setdefault(register, []).append(load)

    def wait(self, counter: str, left: int, active: Array) -> None:
        for queue, done in self._done.items():
            # Scalar loads return in any order, so only a count of 0 says that one has.
            if _COUNTERS[queue] == counter and (queue != "scalar" or left == 0):
                np.maximum(done, self._issued[queue] - left, out=done, where=active)

    def check(self, register: int, active: Array, behind: Queue | None = None) -> None:
        """Raise if a load may yet fill the register, unless the new use queues up `behind` it."""
        for load in self.pending.pop(register):
            is_late = load.tickets > self._done[load.queue]
            if not is_late.any():
                continue
            if load.queue != behind and (is_late & active).any():
                name = f"{'sva'[register // 256]}{register % 256}"
                raise MissingWait(
                    f"it uses {name} before an s_waitcnt {_COUNTERS[load.queue]} that covers the"
                    " load into it"
                )
            self.pending.setdefault(register, []).append(load)

"""Decides which waves run next, so that they stay together and none starves.

Waves that part at a branch meet again because the earliest in the flow of control always runs.
Those that loop for long, or that poll memory, stand aside until every other wave has had a turn.
"""

from __future__ import annotations

import re
from graphlib import TopologicalSorter
from itertools import pairwise

import numpy as np

from opt_fuse.runtime.emulator.amdgcn.listing import Listing
from opt_fuse.runtime.emulator.amdgcn.waves import Waves
from opt_fuse.runtime.emulator.errors import Deadlock
from opt_fuse.runtime.emulator.floats import Array

_TRIPS_IN_A_TURN = 64
_PATIENCE = 1 << 13
"""This many turns of polling the same addresses, while no wave ends, count as a deadlock."""
_JUMP = re.compile(r"s_(cbranch_\w+|branch|setpc_b64|endpgm)\b\s*(\S*)")


def _blocks(listing: Listing) -> dict[int, list[int]]:
    """The first line of each basic block, and of its successors."""
    jumps = {
        at: found for at, line in enumerate(listing.lines) if (found := _JUMP.match(line.text))
    }
    targets = {
        at: listing.labels[jump[2]] for at, jump in jumps.items() if jump[2] in listing.labels
    }
    end = len(listing.lines)
    starts = sorted(
        {0, end, listing.labels[listing.name], *targets.values(), *(at + 1 for at in jumps)}
    )
    blocks: dict[int, list[int]] = {end: []}
    for start, following in pairwise(starts):
        last = following - 1
        falls_through = last not in jumps or jumps[last][1].startswith("cbranch")
        blocks[start] = [following] * falls_through + ([targets[last]] if last in targets else [])
    return blocks


def _predecessors(blocks: dict[int, list[int]], entry: int) -> dict[int, list[int]]:
    """Of each block, by a depth-first search that leaves out the edges that close loops."""
    found: dict[int, list[int]] = {}
    for root in (entry, *sorted(blocks)):
        path = {} if root in found else {root: iter(blocks[root])}
        found.setdefault(root, [])
        while path:
            block = next(reversed(path))
            successor = next(path[block], None)
            if successor is None:
                del path[block]
            elif successor not in path:
                if successor not in found:
                    path[successor] = iter(blocks[successor])
                found.setdefault(successor, []).append(block)
    return found


def flow_order(listing: Listing) -> Array:
    """A rank for each line, which only a loop, a call or a return lowers.

    The order of the text will not do: LLVM moves blocks that it thinks are rare to the end.
    """
    blocks = _blocks(listing)
    sorter = TopologicalSorter(_predecessors(blocks, listing.labels[listing.name]))
    sorter.prepare()
    ends = dict(pairwise([*sorted(blocks), len(listing.lines) + 1]))
    ready: set[int] = set()
    lines: list[int] = []
    while sorter.is_active():
        ready.update(sorter.get_ready())
        block = min(ready)
        ready.remove(block)
        lines += range(block, ends[block])
        sorter.done(block)
    return np.argsort(lines)


class Scheduler:
    def __init__(self, waves: Waves, ranks: Array, entry: int) -> None:
        self._waves = waves
        self._ranks = ranks
        self._lines = np.full(waves.count, entry)
        self._stands_aside = np.zeros(waves.count, bool)
        self._trips = 0
        self._turns = self._polls = self._ended = self._places = 0
        self._earlier: list[Array] = []

    def choose(self) -> int | None:
        """Activate some waves and give their line, or None if all have ended."""
        waves = self._waves
        if waves.at_barrier.any():
            self._open_barriers()
        can_run = ~(waves.has_ended | waves.at_barrier)
        if not can_run.any():
            return None
        if self._stands_aside[can_run].all():
            self._start_turn()
        can_run &= ~self._stands_aside
        first = np.where(can_run, self._ranks[self._lines], np.iinfo(np.int64).max).argmin()
        line = int(self._lines[first])
        waves.activate(can_run & (self._lines == line) & (waves.modes == waves.modes[first]))
        return line

    def move(self, line: int, targets: Array | int) -> None:
        """The active waves go on from this line to those."""
        waves = self._waves
        active = waves.active[:, 0]
        self._lines = np.where(active, targets, self._lines)
        loops = active & ~waves.has_ended & (self._ranks[self._lines] <= self._ranks[line])
        if loops.any():
            self._trips += 1
            if waves.has_polled or self._trips >= _TRIPS_IN_A_TURN:
                self._stands_aside |= loops

    def _open_barriers(self) -> None:
        """A wave that has ended counts as having arrived."""
        waves = self._waves
        waiting = waves.at_barrier.reshape(-1, waves.per_program)
        is_open = np.asarray((waiting | waves.has_ended.reshape(waiting.shape)).all(axis=1))
        if (is_open & waiting.any(axis=1)).any():
            waves.shared.synchronize(np.broadcast_to(is_open[:, None], waiting.shape))
            waiting[is_open] = False

    def _start_turn(self) -> None:
        """Every wave that can run stands aside. Raise if an earlier state has come back."""
        waves = self._waves
        ended = int(waves.has_ended.sum())
        places = len(waves.memory.polled)
        is_idle = ended == self._ended and places == self._places
        self._polls, self._places = self._polls + waves.has_polled if is_idle else 0, places
        counts = np.array([waves.memory.changes, self._ended, ended])
        state = [counts, self._lines, *waves.registers]
        repeats = bool(self._earlier) and all(
            old is new or (old == new).all() for old, new in zip(self._earlier, state, strict=True)
        )
        if repeats or self._polls > _PATIENCE:
            raise Deadlock(
                f"{waves.count - ended} waves loop or wait for ever: nothing that is running"
                " stores what they wait for"
            )
        self._turns += 1
        if self._turns.bit_count() == 1:  # Brent's method finds a cycle of any length.
            self._earlier = state
        self._ended, self._trips, waves.has_polled = ended, 0, False
        self._stands_aside[:] = False

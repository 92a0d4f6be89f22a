"""Control flow: which threads run next, through branches, barriers and waiting loops."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from opt_fuse.runtime.emulator.errors import (
    Deadlock,
    EmulationError,
    MissingWait,
    Trap,
    UnknownInstruction,
)
from opt_fuse.runtime.emulator.floats import Array
from opt_fuse.runtime.emulator.launch import at_instruction
from opt_fuse.runtime.emulator.ptx.syntax import Instruction, parts_of, registers_in
from opt_fuse.runtime.emulator.ptx.table import form_of, instruction
from opt_fuse.runtime.emulator.ptx.threads import WARP, Threads

_TRIPS_IN_A_TURN = 256
"""Loop trips after which other threads run: the loop may be waiting for them with plain loads."""
_PATIENCE = 5000
"""This many polls of the same addresses, while no memory changes, count as a deadlock."""


@instruction("bra brx.idx exit", modifiers="uni")
@instruction("bar barrier", modifiers="cta sync arrive aligned", together=WARP)
def _scheduled(threads: Threads, op: Instruction) -> None:
    """The scheduler does these itself."""


@instruction("trap")
def _trap(threads: Threads, op: Instruction) -> None:
    raise Trap("the kernel traps, as on a failed assertion")


@dataclass
class _Barrier:
    arrived: Array
    """Programs × warps."""
    waiting: dict[int, Array]
    """Threads, by the position where they go on."""
    threads: int | None = None
    """How many must arrive, or None for all that have not exited."""


class Scheduler:
    """The threads at the lowest position run first, so that paths which parted meet again.

    Each pool maps a position in the code to a programs × threads mask.
    """

    def __init__(self, threads: Threads) -> None:
        self.threads = threads
        self._code = threads.code.instructions
        self._exited = np.zeros(threads.shape, bool)
        self._ready = {0: ~self._exited}
        self._gathering: dict[int, Array] = {}
        """At an instruction that the rest of their warp has not reached."""
        self._polling: dict[int, Array] = {}
        """In a loop that may wait for others, who run first."""
        self._barriers: dict[int, _Barrier] = {}
        self._position = self._trips = 0
        self._has_polled = False
        self._progress = -1
        self._idle_turns = self._idle_polls = 0
        self._earlier: dict[object, Array] = {}
        """The state at the start of an earlier turn, since which no memory has changed."""

    def run(self) -> None:
        try:
            self._run()
        except EmulationError as error:
            op = self._code[self._position]
            raise at_instruction(error, self.threads.code.name, op.text, op.where) from None

    def _run(self) -> None:
        while self._ready or self._polling:
            if not self._ready:
                self._start_turn()
            self._position = min(self._ready)
            self._run_block(self._ready.pop(self._position))
        stuck = [at - 1 for each in self._barriers.values() for at in each.waiting]
        if stuck or self._gathering:
            self._position = min([*stuck, *self._gathering])
            raise Deadlock("only some of the threads that it needs reach it")

    def _start_turn(self) -> None:
        """All threads that can run are in loops. Raise if those can never end."""
        threads = self.threads
        progress = threads.memory.changes + len(threads.memory.polled) + threads.barriers.changes
        if progress != self._progress:
            self._progress, self._idle_turns, self._idle_polls, self._earlier = progress, 0, 0, {}
        self._idle_turns += 1
        self._idle_polls += self._has_polled
        state = self._state()
        repeats = state.keys() == self._earlier.keys() and all(
            old is state[key] or (old == state[key]).all() for key, old in self._earlier.items()
        )
        if repeats or self._idle_polls > _PATIENCE:
            self._position = min(self._polling)
            raise Deadlock(
                "a loop waits for something that no thread does, or for a program beyond"
                f" the {threads.shape[0]} that run together"
            )
        if self._idle_turns.bit_count() == 1:  # Brent's method finds a cycle of any length.
            self._earlier = state
        self._ready, self._polling, self._trips, self._has_polled = self._polling, {}, 0, False

    def _state(self) -> dict[object, Array]:
        """The registers, and where each thread stands."""
        state: dict[object, Array] = dict(self.threads.registers.items())
        pools = self._polling, self._gathering, *(each.waiting for each in self._barriers.values())
        for number, pool in enumerate(pools):
            state.update({(number, position): mask for position, mask in pool.items()})
        return state

    def _run_block(self, active: Array) -> None:
        """Run until these threads branch or have to wait."""
        threads, everyone = self.threads, bool(active.all())
        while True:
            op = self._code[self._position]
            form = form_of(op)
            if not everyone:
                for pool in (self._ready, self._gathering):
                    if self._position in pool:
                        active = active | pool.pop(self._position)
                        everyone = bool(active.all())
                if form.together > 1 and not (active := self._gather(active, form.together)).any():
                    return
            threads.mask = None if everyone else active
            if op.guard is not None:
                chosen = threads.bits(op.guard, 1)
                if not chosen.all():
                    threads.mask = chosen if everyone else chosen & active
            if form.run is _scheduled:
                if op.name not in ("bar", "barrier"):
                    self._branch(op, active)
                    return
                if not self._arrive(op, active):
                    return
            elif threads.mask is None or threads.mask.any():
                if threads.pending.groups:
                    self._check_pending(op)
                form.run(threads, op)
            self._position += 1

    def _gather(self, active: Array, size: int) -> Array:
        """The threads whose whole group is here. The others wait for theirs."""
        whole = (active | self._exited).reshape(-1, size).all(axis=1).repeat(size)
        complete: Array = active & whole.reshape(active.shape)
        _add(self._gathering, self._position, active & ~complete)
        return complete

    def _check_pending(self, op: Instruction) -> None:
        pending, mask = self.threads.pending, self.threads.mask
        if op.name == "wgmma":
            pending.check(registers_in(op.operands[1:]), mask)
        elif not pending.groups.keys().isdisjoint(op.registers):
            if op.name == "mov":
                pending.move(registers_in(op.operands[0]), registers_in(op.operands[1]), mask)
            else:
                pending.check(op.registers, mask)

    def _taken(self, active: Array) -> Array:
        return active if self.threads.mask is None else active & self.threads.mask

    def _branch(self, op: Instruction, active: Array) -> None:
        threads, taken = self.threads, self._taken(active)
        _add(self._ready, self._position + 1, active & ~taken)
        if op.name == "exit":
            if threads.bulk_copies.has_open(taken):
                raise MissingWait("it ends before the wait for a copy out of its shared memory")
            self._exited |= taken
            while self._gathering:
                _add(self._ready, *self._gathering.popitem())
            for barrier in self._barriers.values():
                self._release(barrier)
            return
        targets = parts_of(op.operands[-1])
        index = threads.bits(op.operands[0], 32) if op.name == "brx" else np.zeros((1, 1), int)
        if (taken & (index >= len(targets))).any():
            raise EmulationError("its index is beyond its table of labels")
        for number, target in enumerate(targets):
            if not isinstance(target, int):
                raise UnknownInstruction(f"there is no label {target}")
            chosen = taken & (index == number)
            yields = target <= self._position and chosen.any() and self._ends_turn()
            _add(self._polling if yields else self._ready, target, chosen)

    def _ends_turn(self) -> bool:
        """Count a trip round a loop, and say whether other threads should now run."""
        has_polled, self.threads.has_polled = self.threads.has_polled, False
        self._trips += 1
        self._has_polled |= has_polled
        return has_polled or self._trips >= _TRIPS_IN_A_TURN

    def _arrive(self, op: Instruction, active: Array) -> bool:
        """Arrive at a barrier, and say whether these threads simply go on."""
        threads, taken = self.threads, self._taken(active)
        if not taken.any():
            return True
        number, *counts = map(threads.uniform, op.operands)
        if threads.mask is None and counts in ([], [threads.shape[1]]):
            threads.shared.synchronize()
            return True
        warps = taken.reshape(len(taken), -1, WARP).any(axis=2)
        barrier = self._barriers.setdefault(number, _Barrier(np.zeros_like(warps), {}))
        barrier.arrived |= warps
        barrier.threads = counts[0] if counts else None
        waiting = taken & ("arrive" not in op.modifiers)
        _add(barrier.waiting, self._position + 1, waiting)
        _add(self._ready, self._position + 1, active & ~waiting)
        self._release(barrier)
        return False

    def _release(self, barrier: _Barrier) -> None:
        arrived = barrier.arrived
        if barrier.threads is None:
            is_full = (arrived | self._exited.reshape(*arrived.shape, WARP).all(axis=2)).all(axis=1)
        else:
            is_full = arrived.sum(axis=1) * WARP >= barrier.threads
        is_full = np.reshape(is_full, (-1, 1))
        if (arrived & is_full).any():
            self.threads.shared.synchronize(arrived & is_full)
            waiting, barrier.waiting, barrier.arrived = barrier.waiting, {}, arrived & ~is_full
            for position, mask in waiting.items():
                _add(self._ready, position, mask & is_full)
                _add(barrier.waiting, position, mask & ~is_full)


def _add(pool: dict[int, Array], position: int, mask: Array) -> None:
    if mask.any():
        pool[position] = pool[position] | mask if position in pool else mask

"""Control flow: which threads run next, through branches, barriers and waiting loops."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from opt_fuse.runtime.emulator.errors import Deadlock, EmulationError, Trap, UnknownInstruction
from opt_fuse.runtime.emulator.floats import Array
from opt_fuse.runtime.emulator.launch import at_instruction
from opt_fuse.runtime.emulator.ptx.syntax import Instruction, parts_of, registers_in
from opt_fuse.runtime.emulator.ptx.table import form_of, instruction
from opt_fuse.runtime.emulator.ptx.threads import WARP, Threads

_IDLE_ROUNDS = 5000
"""A loop that polls so often while no memory changes is taken to wait for ever."""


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
        """In a loop that waits for others, who run first."""
        self._barriers: dict[int, _Barrier] = {}
        self._position = 0

    def run(self) -> None:
        try:
            self._run()
        except EmulationError as error:
            op = self._code[self._position]
            raise at_instruction(error, self.threads.code.name, op.text, op.where) from None

    def _run(self) -> None:
        idle, progress = 0, -1
        while self._ready or self._polling:
            if not self._ready:
                changes = self.threads.memory.changes + self.threads.barriers.changes
                idle, progress = idle + 1 if changes == progress else 0, changes
                if idle > _IDLE_ROUNDS:
                    self._position = min(self._polling)
                    raise Deadlock(
                        "a loop waits for something that no thread does, or for a program beyond"
                        f" the {self.threads.shape[0]} that run together"
                    )
                self._ready, self._polling = self._polling, {}
            self._position = min(self._ready)
            self._run_block(self._ready.pop(self._position))
        stuck = [at - 1 for each in self._barriers.values() for at in each.waiting]
        if stuck or self._gathering:
            self._position = min([*stuck, *self._gathering])
            raise Deadlock("only some of the threads that it needs reach it")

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
            yields = target <= self._position and threads.has_polled
            _add(self._polling if yields else self._ready, target, taken & (index == number))
            threads.has_polled &= not yields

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

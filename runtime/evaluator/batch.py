"""Some of a launch's programs, running in lockstep."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opt_fuse.dialects_ext.numerics.conversions import Array
from opt_fuse.runtime.evaluator.code import Block, Instruction
from opt_fuse.runtime.evaluator.errors import EvaluationError, MemoryLimit, PoisonError
from opt_fuse.runtime.evaluator.memory import Memory
from opt_fuse.runtime.evaluator.races import SEVERAL, History
from opt_fuse.runtime.evaluator.values import CAUSE, Sharing, Value, align, lanewise


@dataclass
class LaunchState:
    """What all batches of one launch share."""

    grid: tuple[int, int, int]
    memories: list[Memory]
    may_write: set[Memory]
    memory_limit: int
    divide_error: int
    check_races: bool
    histories: dict[Memory, History] = field(default_factory=dict)
    causes: list[tuple[Instruction, type[EvaluationError], str]] = field(default_factory=list)
    changes: int = 0
    """Grows whenever memory changes."""
    is_second_run: bool = False

    def history(self, memory: Memory, width: int) -> History | None:
        if not self.check_races:
            return None
        if memory not in self.histories:
            needed = sum(History.bytes_needed(each, width) for each in [memory, *self.histories])
            if needed > self.memory_limit:
                raise MemoryLimit(
                    f"checking this launch's writes takes {needed >> 20} MiB, and the evaluator's"
                    f" limit is {self.memory_limit >> 20} MiB; use smaller shapes"
                )
            self.histories[memory] = History(memory)
        return self.histories[memory]

    def undo(self) -> None:
        for history in self.histories.values():
            history.undo()

    def poison(
        self, lanes: Array, inst: Instruction, what: str, error: type[EvaluationError] = PoisonError
    ) -> Array | None:
        """Poison for these lanes, which remembers where it came from."""
        if not lanes.any():
            return None
        if (inst, error, what) not in self.causes:
            self.causes.append((inst, error, what))
        return lanes * CAUSE(self.causes.index((inst, error, what)) + 1)


class Batch:
    """The values of a range of programs, and which of them are on the current path."""

    def __init__(self, launch: LaunchState, programs: range, slot_count: int) -> None:
        self.launch = launch
        self.programs = np.arange(programs.start, programs.stop)
        self.unshared = Sharing.unshared(len(programs)) if len(programs) > 1 else None
        self.slots: list[Any] = [None] * slot_count
        self.active: Value | None = None
        """None where all are. Inside a combiner it differs from lane to lane."""
        self.is_synchronised = False
        """Whether programs have used the result of an acquiring atomic, which may order them."""
        self.unreleased: set[Memory] = set()
        """What they stored to before that, and no releasing atomic has made visible since."""
        self.unfenced: set[Memory] = set()
        """What they stored tensors to since their last barrier. One thread's atomic releases
        nothing that the program's other threads may still be storing."""

    def run(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        """Run a block, and return the operands of its terminator."""
        slots = self.slots
        for slot, value in zip(block.arguments, arguments, strict=True):
            slots[slot] = value
        for inst in block.instructions:
            try:
                result = inst.run(self, *[slots[slot] for slot in inst.operands])
            except EvaluationError as error:
                raise type(error)(error.message, error.where or inst.where) from None
            for slot in inst.dead:
                slots[slot] = None
            if type(result) is list:
                for slot, value in zip(inst.results, result, strict=True):
                    slots[slot] = value
            elif result is not None:
                slots[inst.results[0]] = result
        return [slots[slot] for slot in block.terminator.operands]

    @contextmanager
    def only(self, active: Value | None) -> Iterator[None]:
        outer, self.active = self.active, active
        try:
            yield
        finally:
            self.active = outer

    def enabled(self, condition: Value | None, role: str) -> Value | None:
        """The lanes of active programs in which a condition holds, or None for all."""
        if condition is None:
            return self.active
        self.require_defined(condition, self.active, role)
        if condition.data.all():
            return self.active
        condition = Value(condition.data, condition.sharing)
        if self.active is not None:
            condition = lanewise(np.logical_and, condition, self.active)
        return condition.deduplicated() if condition.data.ndim == 1 else condition

    def require_defined(self, value: Value, lanes: Value | None, role: str) -> None:
        if value.poison is None:
            return
        sharing, poison = value.sharing, value.poison
        if lanes is not None:
            sharing, (causes, lanes) = align([Value(poison, sharing), lanes])
            poison = causes.data * lanes.data
        if poison.any():
            place = np.unravel_index(np.argmax(poison > 0), poison.shape)
            inst, error, what = self.launch.causes[poison[place] - 1]
            origin = f" at {inst.where}" if inst.where else ""
            program = self.describe(self.first_programs(sharing)[place[0]])
            raise error(f"in {program}, {role} depends on {what}{origin}")

    def first_programs(self, sharing: Sharing | None) -> Array:
        """For each row, the number of the first program that reads it."""
        return self.programs[:1] if sharing is None else self.programs[sharing.first_program]

    def owners(self, sharing: Sharing | None) -> Array:
        """For each row, the owner that the race check records for its accesses."""
        sizes = len(self.programs) if sharing is None else sharing.sizes
        return np.where(sizes == 1, self.first_programs(sharing) + 1, SEVERAL).astype(np.int32)

    def describe(self, program: int) -> str:
        z, y, x = np.unravel_index(program, self.launch.grid[::-1])
        return f"program ({x}, {y}, {z})"

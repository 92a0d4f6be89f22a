"""One launch of compiled code, as a driver sees it, run in batches of programs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from opt_fuse.runtime.emulator.errors import EmulationError
from opt_fuse.runtime.emulator.floats import Array
from opt_fuse.runtime.emulator.memory import Changes, GlobalMemory
from opt_fuse.runtime.emulator.settings import Settings
from opt_fuse.support.errors import SourceLine

_BATCH_THREADS = 1 << 15
_BATCH_SHARED_BYTES = 1 << 23
"""Bounds the memory that finding races takes: 16 bytes or more for each shared byte."""


@dataclass(frozen=True)
class Launch:
    grid: tuple[int, int, int]
    threads: int
    """In each program."""
    shared_bytes: int
    parameters: Sequence[bytes]
    unfinished: Changes | None = None
    """What the launch before this one wrote, if this is a dependent launch."""
    is_contracted: bool = False
    """Whether the compiler may have fused products into sums, so that lanes disagree on a total."""


@dataclass(frozen=True)
class Batch:
    """Programs that run together, in lockstep wherever their paths agree."""

    launch: Launch
    programs: Array
    """Their numbers in the grid, where x changes fastest."""
    memory: GlobalMemory
    settings: Settings

    @property
    def program_ids(self) -> tuple[Array, Array, Array]:
        x, y, _ = self.launch.grid
        return self.programs % x, self.programs // x % y, self.programs // (x * y)


class Kernel(Protocol):
    """Assembly text that has been read. Any thread may run it."""

    name: str
    parameter_sizes: Sequence[int]
    """In bytes, for each parameter that the driver passes."""

    def run(self, batch: Batch) -> None: ...


def emulate(
    kernel: Kernel, launch: Launch, buffers: Iterable[Array], settings: Settings | None = None
) -> Changes:
    """Run every program. After an error, all memory is as it was before.

    `buffers` are flat arrays of uint8. The kernel may touch them alone, at their own addresses.
    """
    settings = settings or Settings()
    sizes = [len(each) for each in launch.parameters]
    if sizes != list(kernel.parameter_sizes):
        raise EmulationError(
            f"{kernel.name} takes parameters of {list(kernel.parameter_sizes)} bytes, not {sizes}"
        )
    memory = GlobalMemory(buffers, settings.stray_loads)
    count = math.prod(launch.grid)
    size = min(_BATCH_THREADS // launch.threads, _BATCH_SHARED_BYTES // (launch.shared_bytes + 1))
    try:
        with np.errstate(all="ignore"):
            for first in range(0, count, size):
                programs = np.arange(first, min(count, first + size))
                kernel.run(Batch(launch, programs, memory, settings))
    except BaseException:
        memory.undo()
        raise
    return memory.changed_bytes()


def at_instruction(
    error: EmulationError, kernel: str, text: str, where: SourceLine | None
) -> EmulationError:
    """The same error, naming the instruction that met it and the line that it came from."""
    shown = text if len(text) <= 160 else f"{text[:100]} ... {text[-50:]}"
    return type(error)(f"{kernel}, at '{shown}': {error.message}", where)

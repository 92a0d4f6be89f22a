"""An emulator of NVIDIA's PTX, for sm_80 to sm_90."""

from __future__ import annotations

from collections.abc import Sequence

from opt_fuse.runtime.emulator.launch import Batch

# Importing these declares their instructions.
from opt_fuse.runtime.emulator.ptx import (  # noqa: F401
    accesses,
    conversions,
    copies,
    integers,
    matrices,
    reals,
    warps,
)
from opt_fuse.runtime.emulator.ptx.scheduler import Scheduler
from opt_fuse.runtime.emulator.ptx.syntax import Code
from opt_fuse.runtime.emulator.ptx.threads import Threads


class PtxKernel:
    def __init__(self, text: str) -> None:
        self._code = Code(text)
        self.name = self._code.name
        self.parameter_sizes: Sequence[int] = list(self._code.parameters.values())

    def run(self, batch: Batch) -> None:
        threads = Threads(self._code, batch)
        with batch.memory.including(threads.parameters, *self._code.tables):
            Scheduler(threads).run()

"""Runs compiled PTX and AMDGCN on the CPU with NumPy.

It is a witness for the passes and the evaluator, and so imports nothing of theirs.
"""

import functools

from opt_fuse.runtime.emulator.errors import (
    Deadlock,
    EmulationError,
    MisalignedAccess,
    MissingWait,
    Race,
    StrayAccess,
    StrayLoad,
    Trap,
    UnknownInstruction,
)
from opt_fuse.runtime.emulator.launch import Kernel, Launch, emulate
from opt_fuse.runtime.emulator.settings import CORNERS, Settings

__all__ = [
    "CORNERS",
    "Deadlock",
    "EmulationError",
    "Kernel",
    "Launch",
    "MisalignedAccess",
    "MissingWait",
    "Race",
    "Settings",
    "StrayAccess",
    "StrayLoad",
    "Trap",
    "UnknownInstruction",
    "emulate",
    "read_kernel",
]


@functools.lru_cache(maxsize=64)
def read_kernel(assembly: str) -> Kernel:
    """Triton's `asm["ptx"]` or `asm["amdgcn"]`, ready to launch."""
    if ".amdgcn_target" in assembly:
        from opt_fuse.runtime.emulator.amdgcn import AmdgcnKernel

        return AmdgcnKernel(assembly)
    from opt_fuse.runtime.emulator.ptx import PtxKernel

    return PtxKernel(assembly)

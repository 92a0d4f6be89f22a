"""Runs compiled PTX and AMDGCN on the CPU with NumPy.

It is a witness for the passes and the evaluator, and so imports nothing of theirs.
"""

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
from opt_fuse.runtime.emulator.launch import Kernel, Launch, emulate, read_kernel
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

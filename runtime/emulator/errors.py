"""What the emulators report about compiled code."""

from __future__ import annotations

from opt_fuse.support.errors import OptFuseError


class EmulationError(OptFuseError):
    """A launch has no defined result, or none that the emulator can compute."""


class UnknownInstruction(EmulationError):
    """An instruction, a modifier, an operand or an architecture that is not emulated."""


class StrayAccess(EmulationError):
    """An access lies outside every buffer of the launch, or outside its shared memory."""


class StrayLoad(StrayAccess):
    """A load lies outside every buffer. `Settings.stray_loads` lets it give junk."""


class MisalignedAccess(EmulationError):
    """An address is not a multiple of what its instruction requires."""


class Race(EmulationError):
    """The result depends on the order in which threads run."""


class MissingWait(EmulationError):
    """An operand or a result of an asynchronous instruction is used before the wait for it."""


class Deadlock(EmulationError):
    """Threads wait for something that never comes."""


class Trap(EmulationError):
    """The kernel stopped itself, as it does when a `tl.device_assert` fails."""

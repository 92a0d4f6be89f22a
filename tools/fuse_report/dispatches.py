"""What a profile says: kernels that ran, and calls that the host made."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from opt_fuse.support.errors import OptFuseError

Clock = Literal["GPU", "GPU, counting", "CPU evaluator"]
CLOCKS: tuple[Clock, ...] = ("GPU", "GPU, counting", "CPU evaluator")
"""Where a time was taken, best first. Collecting counters serializes and slows kernels."""


class MalformedTrace(OptFuseError):
    """A profile that cannot be read."""


@dataclass
class Dispatch:
    """One run of one kernel."""

    name: str
    start: float
    """Only for putting the dispatches of one file in order."""
    seconds: float | None
    programs: int | None = None
    """The size of its grid, where the profile has it."""
    clock: Clock = "GPU"
    correlation: str | None = None
    """Ties it to the `HostCall` that launched it."""
    counters: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class HostCall:
    """One call into the CUDA or HIP runtime."""

    function: str
    seconds: float
    correlation: str | None


@dataclass
class Profile:
    """The contents of one file."""

    file: str
    dispatches: list[Dispatch] = field(default_factory=list)
    host_calls: list[HostCall] = field(default_factory=list)
    gpu: str | None = None
    """The name of the GPU as the file gives it, if it does."""
    backend: str | None = None
    """Triton's name for the vendor, where only one vendor's tool writes this format."""

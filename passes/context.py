"""What a pass may depend on, besides its options and the module."""

from __future__ import annotations

from dataclasses import dataclass

from opt_fuse.targets.gpus import DEFAULT_TARGET, GPUS, Gpu
from opt_fuse.targets.store import Verdicts


@dataclass(frozen=True)
class Context:
    gpu: Gpu = GPUS[DEFAULT_TARGET]
    """The module's target."""
    verdict: Verdicts = lambda _: None
    """What tuning decided about a problem on that GPU, if anything."""

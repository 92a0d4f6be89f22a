"""What a pass may depend on, besides its options and the module."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from opt_fuse.targets.gpus import DEFAULT_TARGET, GPUS, Gpu
from opt_fuse.targets.store import Key, Verdict


@dataclass(frozen=True)
class Context:
    gpu: Gpu = GPUS[DEFAULT_TARGET]
    """The module's target."""
    look_up: Callable[[Gpu, Key], Verdict | None] = lambda gpu, key: None
    calibrated: Callable[[Gpu], Gpu] = lambda gpu: gpu
    """Gives a target with what was measured of the user's card."""

    def verdict(self, key: Key) -> Verdict | None:
        """What tuning decided about a problem on the target, if anything."""
        return self.look_up(self.gpu, key)

"""The GPU that `test/gpu` and `benchmarks/on_gpu.py` use: a real one, or a rehearsal's stand-in."""

import contextlib
import os
from dataclasses import dataclass

import torch

from opt_fuse.runtime.devices import LaunchSite, launch_site
from opt_fuse.runtime.emulator import CORNERS

REHEARSAL_VARIABLE = "OPT_FUSE_REHEARSE"
"""Names the GPU that the stand-in driver plays, with the emulator behind it."""
_STAND_IN_MILLISECONDS = 100.0
"""So long that Triton's autotuner, which repeats a launch for a fixed time, stops at once."""


@dataclass(frozen=True)
class Card:
    site: LaunchSite
    stand_in: object = None

    @property
    def is_rehearsal(self):
        return self.stand_in is not None

    @property
    def gpu(self):
        return self.site.gpu

    @property
    def device(self):
        return self.site.device

    @property
    def interface(self):
        """`torch.cuda`, or the stand-in's imitation of it."""
        return self.site.driver.get_device_interface()

    @property
    def properties(self):
        return self.interface.get_device_properties(self.site.index)

    @property
    def executor(self):
        """A rehearsal's tensors are on the CPU, where "auto" would choose the evaluator."""
        return "triton" if self.is_rehearsal else "auto"

    def size(self, real, rehearsed):
        return rehearsed if self.is_rehearsal else real

    @contextlib.contextmanager
    def only_timing(self):
        """For launches whose values nobody reads. A rehearsal does not emulate them."""
        if self.is_rehearsal:
            self.stand_in.evaluate = "record"
        try:
            yield
        finally:
            if self.is_rehearsal:
                self.stand_in.evaluate = "emulator"


@contextlib.contextmanager
def open_card():
    """The card, or None where there is none. Leaving raises any fault that a launch has met."""
    if target := os.environ.get(REHEARSAL_VARIABLE):
        from stand_in import StandIn

        with StandIn(target, "emulator", cost=lambda _: _STAND_IN_MILLISECONDS) as stand_in:
            # A real card differs from the default settings, so a rehearsal's does too.
            stand_in.emulator.settings = CORNERS[1]
            yield Card(launch_site(), stand_in)
    elif torch.cuda.is_available():
        yield Card(launch_site())
        torch.cuda.synchronize()
    else:
        yield None


def is_process_sound():
    """False after a fault that sticks to the process: a stray access, or a broken graph capture."""
    if not torch.cuda.is_available():
        return True
    try:
        torch.cuda.synchronize()
        torch.rand(1, device="cuda").item()
        return torch.cuda.current_stream() == torch.cuda.default_stream()
    except Exception:
        return False

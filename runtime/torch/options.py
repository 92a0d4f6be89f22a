"""The options of the decorator and of the backend, and where they make a call run."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opt_fuse.frontends.capture import capture_target, choose_gpu, device_for, device_of, on_device
from opt_fuse.frontends.torch_internals import foreign_dispatch_mode
from opt_fuse.passes.framework import Policy
from opt_fuse.runtime.devices import LaunchSite, launch_site
from opt_fuse.runtime.program import EXECUTORS, check_choice
from opt_fuse.runtime.torch.eager import evaluate_launches
from opt_fuse.targets.gpus import Gpu, gpu_named

MOST_SIGNATURES = 256
DISABLE_VARIABLE = "OPT_FUSE_DISABLE"

# `os.environ.get` would encode the name on every call, and takes ten times as long.
ENVIRONMENT: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]  # noqa: SLF001
DISABLE = DISABLE_VARIABLE.encode()


def must_run_as_written() -> bool:
    """Whether fusion is switched off, or a mode is on that must see each operator.

    It is false, and need not be asked, unless `DISABLE in ENVIRONMENT or count_dispatch_modes()`.
    """
    return ENVIRONMENT.get(DISABLE, b"0") not in (b"0", b"") or foreign_dispatch_mode() is not None


@dataclass(frozen=True)
class Options:
    target: str | None = None
    fusion: str = "auto"
    executor: str = "auto"
    verify: bool = True
    strict: bool = False
    inline_asm: bool = True
    fold_qdq: bool = False
    batch_invariant: bool = False
    max_signatures: int = MOST_SIGNATURES

    def __post_init__(self) -> None:
        check_choice("fusion", self.fusion, list(Policy))
        check_choice("executor", self.executor, EXECUTORS)
        if self.target is not None:
            gpu_named(self.target)
        if type(most := self.max_signatures) is not int or most < 1:
            raise ValueError(f"max_signatures must be a positive integer, not {most!r}")

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The first release kept the keywords of `Program.optimize` in one field."""
        vars(self).update(state.pop("passes", {}), **state)

    def passes(self, batch_invariant: bool = False) -> dict[str, Any]:
        """The keywords of `Program.optimize`."""
        return {
            "fusion": self.fusion,
            "inline_asm": self.inline_asm,
            "fold_qdq": self.fold_qdq,
            "batch_invariant": self.batch_invariant or batch_invariant,
        }

    def launches_on(self, device: torch.device) -> bool:
        """Whether kernels go through Triton, rather than run on the CPU."""
        if device.type == "meta":
            return False
        return self.executor == "triton" or (self.executor == "auto" and device.type == "cuda")

    def imports_on(self, device: torch.device) -> bool:
        """Whether to fuse code that has no launch. A process with a GPU has CPU work too."""
        is_host_work = (
            device.type == "cpu" and self.executor == "auto" and torch.cuda.is_initialized()
        )
        return self.fusion != "never" and not (is_host_work and self.fusion == "auto")

    def as_written(self, device: torch.device) -> contextlib.AbstractContextManager[Any]:
        """The context in which the user's code runs unfused."""
        if self.launches_on(device):
            return contextlib.nullcontext()
        return evaluate_launches(self.target or capture_target(), device, self.cpu_executor)

    @property
    def cpu_executor(self) -> str:
        return "emulator" if self.executor == "emulator" else "evaluator"

    def place(self, tensors: Sequence[torch.Tensor]) -> Place:
        device = device_of(tensors)
        if not self.launches_on(device):
            return Place(device, choose_gpu(self.target or capture_target(), device), None)
        site = launch_site(device)
        named = gpu_named(self.target) if self.target else site.gpu
        # It has to run on the GPU that is here.
        return Place(device, named if named.arch is site.gpu.arch else site.gpu, site)


@dataclass(frozen=True)
class Place:
    """Where a call runs."""

    device: torch.device
    gpu: Gpu
    site: LaunchSite | None
    """None where the kernels run on the CPU."""

    def stage(self) -> contextlib.AbstractContextManager[Any]:
        """Make it current, or pretend to."""
        return device_for(self.gpu, self.device) if self.site is None else on_device(self.device)

    def is_capturing(self) -> bool:
        """Whether a graph is being recorded, so that nothing may wait for the device."""
        return self.site is not None and self.site.is_capturing()

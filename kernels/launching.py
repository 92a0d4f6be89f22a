"""Which GPU a library call is for, and how its kernels get there."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping
from typing import Any

import torch

from opt_fuse.frontends.capture import capture_target, choose_gpu, on_device
from opt_fuse.frontends.capture.pretend import DRIVER_PATCHES
from opt_fuse.frontends.torch_internals import constant_to_dynamo
from opt_fuse.kernels.checks import spell
from opt_fuse.kernels.settings import settings_by_size
from opt_fuse.runtime.evaluator import MemoryLimit
from opt_fuse.runtime.torch.eager import evaluate_launches
from opt_fuse.targets.arithmetic import deviations_of
from opt_fuse.targets.gpus import GPUS, gpu_named, known_gpus
from opt_fuse.targets.triton_internals import ACTIVE_DRIVER_FIELD, driver

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)


def fp8_dtype(target: str | None = None) -> torch.dtype:
    """The e4m3 type of a GPU: `fnuz` on gfx942, and OCP elsewhere."""
    name = _target_for(target, torch.device("cpu"))
    if not (formats := _fact(name, "fp8_formats")):
        raise ValueError(f"{name} has no fp8; use the int8 or int4 kernels there")
    return getattr(torch, formats[0])


# Dynamo calls these rather than tracing them, and takes only plain values back.


@constant_to_dynamo
def _target_for(target: str | None, device: torch.device) -> str:
    if named := target or capture_target():
        return gpu_named(named).name
    asked = DRIVER_PATCHES.state or getattr(driver, ACTIVE_DRIVER_FIELD)
    return _present(device, asked, len(known_gpus()))


@functools.lru_cache(maxsize=64)
def _present(device: torch.device, *what_it_depends_on: object) -> str:
    """Asking a driver for a device's properties takes longer than a launch."""
    return choose_gpu(None, device).name


@constant_to_dynamo
def _target_with(fp8: str) -> str:
    return next(gpu.name for gpu in GPUS.values() if fp8 in gpu.arch.fp8_formats)


@constant_to_dynamo
def _fact(target: str, name: str) -> Any:
    gpu = gpu_named(target)
    return getattr(gpu.arch if hasattr(gpu.arch, name) else deviations_of(gpu), name)


@constant_to_dynamo
def _is_captured() -> bool:
    dynamo = sys.modules.get("opt_fuse.frontends.dynamo_internals")  # It is slow to import.
    return capture_target() is not None or (dynamo is not None and dynamo.takes_launches())


class Launcher:
    """Launches on a GPU, evaluates on the CPU, and does nothing with meta tensors.

    Inside a capture it does none of these, and the capture's target chooses the settings.
    """

    def __init__(self, device: torch.device, fp8: torch.dtype | None = None) -> None:
        self.device = device
        self.target = _target_for(None, device)
        formats = self.fact("fp8_formats")
        if fp8 is None or spell([fp8]) in formats:
            return
        if self.capturing or device.type == "cuda":
            # The other kind would compile, to emulation that is many times slower.
            has = " and ".join(formats) or "no fp8"
            raise TypeError(f"{self.target} has {has}, so it cannot use {spell([fp8])}")
        self.target = _target_with(spell([fp8]))

    def fact(self, name: str) -> Any:
        """A field of the target's `Architecture`, or of its `Deviations`."""
        return _fact(self.target, name)

    @property
    def capturing(self) -> bool:
        return _is_captured()

    def settings(self, kernel: str, size: int = 0) -> Mapping[str, int]:
        # Comparing with each limit, rather than hashing, lets a size stay dynamic.
        choices = settings_by_size(kernel, self.fact("backend"), self.fact("name"))
        for limit, settings in choices[:-1]:
            if size <= limit:
                return dict(settings)
        return dict(choices[-1][1])

    def launch(
        self, kernel: Any, programs: int, settings: Mapping[str, int], *args: Any, **constants: Any
    ) -> None:
        if not programs or (self.device.type == "meta" and not self.capturing):
            return
        names = ("num_warps", "num_stages", *self.fact("tile_options"))
        options = {name: settings[name] for name in names if name in settings}
        # Without contraction the results are torch's, and stay exact when they are fused.
        run = functools.partial(
            kernel[(programs,)], *args, **constants, **options, enable_fp_fusion=False
        )
        if self.capturing:
            run()
            return
        if self.device.type != "cpu":
            with on_device(self.device):
                run()
            return
        with evaluate_launches(self.target) as evaluation:
            try:
                run()
            except MemoryLimit:  # These kernels have no races, so size need not stop them.
                evaluation.check_races = False
                run()

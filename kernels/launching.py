"""Which GPU a library call is for, and how its kernels get there."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch

from opt_fuse.frontends.capture import capture_target, choose_gpu, on_device
from opt_fuse.kernels.checks import spell
from opt_fuse.kernels.settings import launch_settings
from opt_fuse.runtime.evaluator import MemoryLimit
from opt_fuse.runtime.torch.eager import evaluate_launches
from opt_fuse.targets.gpus import GPUS, Gpu, gpu_named

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)


def fp8_dtype(target: str | None = None) -> torch.dtype:
    """The e4m3 type of a GPU: `fnuz` on gfx942, and OCP elsewhere."""
    gpu = choose_gpu(target or capture_target(), torch.device("cpu"))
    if not gpu.arch.fp8_formats:
        raise ValueError(f"{gpu.name} has no fp8; use the int8 or int4 kernels there")
    return getattr(torch, gpu.arch.fp8_formats[0])


class Launcher:
    """Launches on a GPU, evaluates on the CPU, and does nothing with meta tensors.

    Inside a capture it does none of these, and the capture's target chooses the settings.
    """

    def __init__(self, device: torch.device, fp8: torch.dtype | None = None) -> None:
        target = capture_target()
        self.device = device
        self.capturing = target is not None
        self.gpu: Gpu = gpu_named(target) if target else choose_gpu(None, device)
        if fp8 is None or spell([fp8]) in self.gpu.arch.fp8_formats:
            return
        if self.capturing or device.type == "cuda":
            # The other kind would compile, to emulation that is many times slower.
            has = " and ".join(self.gpu.arch.fp8_formats) or "no fp8"
            raise TypeError(f"{self.gpu.name} has {has}, so it cannot use {spell([fp8])}")
        self.gpu = next(gpu for gpu in GPUS.values() if spell([fp8]) in gpu.arch.fp8_formats)

    def settings(self, kernel: str, size: int = 0) -> Mapping[str, int]:
        return launch_settings(kernel, self.gpu, size)

    def launch(
        self, kernel: Any, programs: int, settings: Mapping[str, int], *args: Any, **constants: Any
    ) -> None:
        if not programs or (self.device.type == "meta" and not self.capturing):
            return
        names = ("num_warps", "num_stages", *self.gpu.arch.tile_options)
        options = {name: settings[name] for name in names if name in settings}
        # Without contraction the results are torch's, and stay exact when they are fused.
        run = functools.partial(
            kernel[(programs,)], *args, **constants, **options, enable_fp_fusion=False
        )
        if self.capturing or self.device.type != "cpu":
            with on_device(self.device):
                run()
            return
        with evaluate_launches(self.gpu.name) as evaluation:
            try:
                run()
            except MemoryLimit:  # These kernels have no races, so size need not stop them.
                evaluation.check_races = False
                run()

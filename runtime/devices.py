"""The device on which Triton launches: loading binaries there, and its stream."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from opt_fuse.frontends.capture import on_device
from opt_fuse.frontends.torch_internals import direct_empty_strided
from opt_fuse.support.errors import OptFuseError
from opt_fuse.targets.detection import present_gpu
from opt_fuse.targets.gpus import Gpu, gpu_named
from opt_fuse.targets.triton_internals import architecture_name, driver, loaded_copy


class NoGpu(OptFuseError):
    """Something needs a GPU, and Triton has no driver for one."""


@dataclass(frozen=True)
class LaunchSite:
    """One device of Triton's active driver, and where the tensors for it are."""

    driver: Any
    index: int
    device: torch.device
    clears: bool = False
    """Whether new buffers are zeroed, so that what a program never writes compares equal."""

    @functools.cached_property
    def gpu(self) -> Gpu:
        with on_device(self.device):
            arch = architecture_name(self.driver.get_current_target())
            present = present_gpu() if self.device.type == "cuda" else None
        return present if present is not None and present.arch.name == arch else gpu_named(arch)

    def load(self, binary: Any) -> Any:
        """A `CompiledKernel` that is loaded here."""
        if (key := (self.driver, self.index, binary.hash)) not in _loaded:
            with on_device(self.device):
                _loaded[key] = loaded_copy(binary)
        return _loaded[key]

    @property
    def allocate(self) -> Callable[[Any, Any, torch.dtype], torch.Tensor]:
        """`torch.empty_strided` by the short cut that Inductor takes, for the current device."""

        def general(shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
            return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)

        def cleared(shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
            tensor = general(shape, strides, dtype)
            tensor.untyped_storage().fill_(0)
            return tensor

        return cleared if self.clears else direct_empty_strided(self.device) or general

    def is_capturing(self) -> bool:
        """Whether the current stream records a graph, so that nothing may wait for it."""
        if not self.has_clock:
            return False
        with on_device(self.device):
            return bool(self.driver.get_device_interface().is_current_stream_capturing())

    @property
    def has_clock(self) -> bool:
        """Whether launches here can be timed with events."""
        interface = getattr(self.driver, "get_device_interface", lambda: torch.cuda)()
        return self.device.type == "cuda" or interface is not torch.cuda


_loaded: dict[tuple[Any, int, str], Any] = {}
"""Never unloaded, as in Triton: a graph may go on using a kernel after its program is gone."""


def launch_site(device: torch.device | None = None) -> LaunchSite:
    """The site for tensors on `device`. Those that are not on a GPU use the current one."""
    try:
        active = driver.active
    except RuntimeError:
        raise NoGpu("there is no GPU: Triton has no active driver") from None
    device = active.get_active_torch_device() if device is None else device
    index = device.index if device.type == "cuda" else active.get_current_device()
    return LaunchSite(active, index, device)


def present_site() -> LaunchSite | None:
    """The site of the current GPU, or None where there is none."""
    try:
        return launch_site()
    except NoGpu:
        return None

"""The device on which Triton launches: loading binaries there, and its stream."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from triton.runtime import driver

from opt_fuse.dialects_ext.errors import OptFuseError
from opt_fuse.frontends.capture import on_device
from opt_fuse.targets.gpus import Gpu, gpu_named, present_gpu


class NoGpu(OptFuseError):
    """Something needs a GPU, and Triton has no driver for one."""


@dataclass(frozen=True)
class LaunchSite:
    """One device of Triton's active driver, and where the tensors for it are."""

    driver: Any
    index: int
    device: torch.device

    @functools.cached_property
    def gpu(self) -> Gpu:
        with on_device(self.device):
            target = self.driver.get_current_target()
            arch = f"sm_{target.arch}" if isinstance(target.arch, int) else target.arch
            present = present_gpu()
        return present if present is not None and present.arch.name == arch else gpu_named(arch)

    def load(self, binary: Any) -> Any:
        """A `CompiledKernel` that is loaded here. Triton's own holds the handle of one device."""
        loaded = _loaded.get((self, binary.hash))
        if loaded is None:
            loaded = copy.copy(binary)
            loaded.module = loaded.function = loaded._run = None
            with on_device(self.device):
                loaded._init_handles()
            _loaded[self, binary.hash] = loaded
        return loaded

    @property
    def allocate(self) -> Callable[[Any, Any, torch.dtype], torch.Tensor]:
        """`torch.empty_strided` by the short cut that Inductor takes, for the current device."""
        direct = getattr(torch._C._dynamo.guards, f"_empty_strided_{self.device.type}", None)
        return direct or (
            lambda shape, strides, dtype: torch.empty_strided(
                shape, strides, dtype=dtype, device=self.device
            )
        )

    def is_capturing(self) -> bool:
        """Whether the current stream records a graph, so that nothing may wait for it."""
        if self.device.type != "cuda" and not self._interface_of_its_own():
            return False
        with on_device(self.device):
            return bool(self.driver.get_device_interface().is_current_stream_capturing())

    @property
    def has_clock(self) -> bool:
        """Whether launches here can be timed with events."""
        return self.device.type == "cuda" or self._interface_of_its_own()

    def _interface_of_its_own(self) -> bool:
        interface = getattr(self.driver, "get_device_interface", lambda: torch.cuda)()
        return interface is not torch.cuda


_loaded: weakref.WeakValueDictionary[tuple[LaunchSite, str], Any] = weakref.WeakValueDictionary()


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

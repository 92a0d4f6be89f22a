"""Make CPU and meta tensors look enough like a GPU's that unmodified launch code accepts them."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from opt_fuse.frontends.capture.patches import Replacement, ThreadPatches
from opt_fuse.frontends.torch_internals import IS_CUDA, hide_from_dynamo
from opt_fuse.targets import triton_internals
from opt_fuse.targets.gpus import Gpu, gpu_named

_REGISTERS_PER_CORE = 65536
_THREADS_PER_CORE = 2048
_MEMORY_BYTES = 80 << 30
_TORCH_FOLDER = os.path.join(torch.__path__[0], "")


@dataclass(frozen=True)
class _PretendDriver:
    """Answers what launch code asks of Triton's driver and of `torch.cuda`."""

    gpu: Gpu
    device: torch.device

    def get_current_target(self) -> Any:
        return self.gpu.triton_target()

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return self.device

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_device_capability(self, device: object = None) -> tuple[int, int]:
        arch = self.get_current_target().arch
        return divmod(arch, 10) if isinstance(arch, int) else (int(arch[3:-2]), int(arch[-2], 16))

    @property
    def utils(self) -> _PretendDriver:
        return self

    def get_device_properties(self, device: object = None) -> dict[str, int]:
        return {
            "max_shared_mem": self.gpu.arch.shared_bytes,
            "max_num_regs": _REGISTERS_PER_CORE,
            "multiprocessor_count": self.gpu.cores,
            "warpSize": self.gpu.arch.warp_size,
            "max_threads_per_sm": _THREADS_PER_CORE,
            "sm_clock_rate": int(self.gpu.clock_ghz * 1e6),
        }

    def torch_properties(self) -> SimpleNamespace:
        major, minor = self.get_device_capability()
        shared = self.gpu.arch.shared_bytes
        return SimpleNamespace(
            name=self.gpu.name.upper(),
            gcnArchName=self.gpu.arch.name,
            major=major,
            minor=minor,
            multi_processor_count=self.gpu.cores,
            warp_size=self.gpu.arch.warp_size,
            total_memory=_MEMORY_BYTES,
            L2_cache_size=int(self.gpu.l2_mib * 2**20),
            regs_per_multiprocessor=_REGISTERS_PER_CORE,
            max_threads_per_multi_processor=_THREADS_PER_CORE,
            shared_memory_per_block=shared,
            shared_memory_per_block_optin=shared,
            shared_memory_per_multiprocessor=shared,
        )


def _answer(answer: Callable[[_PretendDriver], Any]) -> Replacement:
    return lambda driver, original, *args, **kwargs: answer(driver)


def _is_available(driver: _PretendDriver, original: Callable[[], bool]) -> bool:
    """Torch itself is told the truth: Dynamo, for one, would go on to start CUDA."""
    return original() if sys._getframe(2).f_code.co_filename.startswith(_TORCH_FOLDER) else True


def _replacements() -> Iterator[tuple[Any, str, Replacement]]:
    nothing = _answer(lambda driver: None)
    yield type(triton_internals.driver), "active", _answer(lambda driver: driver)
    for name, replacement in {
        "is_available": _is_available,
        "is_bf16_supported": _answer(lambda driver: True),
        "is_current_stream_capturing": _answer(lambda driver: False),
        "device_count": _answer(lambda driver: 1),
        "current_device": _answer(lambda driver: 0),
        "current_stream": _answer(lambda driver: SimpleNamespace(cuda_stream=0)),
        "get_device_capability": _answer(_PretendDriver.get_device_capability),
        "get_device_properties": _answer(_PretendDriver.torch_properties),
        "get_device_name": _answer(lambda driver: driver.torch_properties().name),
        "set_device": nothing,
        "synchronize": nothing,
    }.items():
        yield torch.cuda, name, replacement
    for name in ("__init__", "__enter__", "__exit__"):
        yield torch.cuda.device, name, nothing


DRIVER_PATCHES: ThreadPatches[_PretendDriver] = ThreadPatches(_replacements)


class PretendTensors(TorchFunctionMode):  # type: ignore[misc]
    """`is_cuda` is true, and whatever is sent to "cuda" stays on `device`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    @hide_from_dynamo
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if torch.compiler.is_dynamo_compiling() or DRIVER_PATCHES.state is None:
            return func(*args, **kwargs)
        if getattr(func, "__self__", None) is IS_CUDA:
            return True
        if func is torch.Tensor.cuda:
            return args[0].to(self.device)
        if func is torch.Tensor.to:
            args = [self._placed(argument) for argument in args]
        if "device" in kwargs:
            kwargs["device"] = self._placed(kwargs["device"])
        return func(*args, **kwargs)

    def _placed(self, device: Any) -> Any:
        names_gpu = isinstance(device, str | torch.device) and str(device).startswith("cuda")
        return self.device if names_gpu or type(device) is int else device


@contextlib.contextmanager
def pretend_gpu(gpu: Gpu | str, device: torch.device | str = "cpu") -> Iterator[None]:
    """In this thread, answer questions about the GPU as `gpu` would.

    Libraries that ask at import can be imported inside it.
    """
    gpu, device = gpu_named(gpu) if isinstance(gpu, str) else gpu, torch.device(device)
    with DRIVER_PATCHES.applied(_PretendDriver(gpu, device)), PretendTensors(device):
        yield


@contextlib.contextmanager
def pretend_again() -> Iterator[None]:
    """Go on pretending in user code that torch calls with its function modes switched off."""
    if DRIVER_PATCHES.state is None:
        yield
    else:
        with PretendTensors(DRIVER_PATCHES.state.device):
            yield

"""Capture: record the Triton launches and the torch operators of a Python function as a program."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

try:
    import torch
except ImportError as error:
    raise ImportError("capturing needs PyTorch: install opt-fuse with its [torch] extra") from error

from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.frontends.capture.launches import INTERCEPTION
from opt_fuse.frontends.capture.lowering import lower
from opt_fuse.frontends.capture.modes import record
from opt_fuse.frontends.capture.pretend import pretend_gpu
from opt_fuse.frontends.capture.recorder import Recorder
from opt_fuse.frontends.capture.trace import Buffer, CaptureError, is_plain_tensor, tensor_arguments
from opt_fuse.support.nesting import leaves
from opt_fuse.support.versions import require_supported
from opt_fuse.targets.detection import present_gpu
from opt_fuse.targets.gpus import DEFAULT_TARGET, Gpu, gpu_named

__all__ = ["CaptureError", "capture_module", "capture_target", "pretend_gpu"]


def capture_module(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    target: str | None,
) -> tuple[ir.Module, list[torch.Tensor]]:
    """The module for one call, and the tensors that the function used without being given them."""
    recorder = record_call(function, args, kwargs, target)
    module = lower(recorder.trace, target or recorder.gpu.name)
    return module, recorder.input_tensors[recorder.trace.argument_count :]


def record_call(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    target: str | None,
    fill: Callable[[Recorder, list[Buffer]], bool] | None = None,
) -> Recorder:
    """Record one call, and run nothing of it.

    `fill` may give their contents to the tensors that the function keeps, and says if it did.
    """
    require_supported("triton")
    device = device_of(leaves((args, kwargs), torch.Tensor))
    gpu = choose_gpu(target, device)
    with torch.no_grad(), device_for(gpu, device):
        recorder = Recorder(gpu, device)
        recorder.add_arguments(tensor_arguments(args, kwargs))
        recorder.returned(record(recorder, function, args, kwargs))
    if not recorder.trace.computes:
        name = name_of(function)
        raise CaptureError(f"{name} launched no Triton kernel, and computed nothing with torch")
    kept = list(filter(recorder.trace.fills_later, recorder.held()))
    if kept and not (fill and fill(recorder, kept)):
        warnings.warn(
            f"{kept[0].where}: {name_of(function)} keeps the tensor made here, which has no"
            " contents because a capture runs nothing. Call the function once beforehand.",
            stacklevel=4,
        )
    return recorder


def capture_target() -> str | None:
    """The GPU for which this thread's launches are being captured or evaluated, if they are."""
    handler = INTERCEPTION.state
    return None if handler is None else handler.gpu.name


def name_of(function: Callable[..., Any]) -> str:
    return str(getattr(function, "__qualname__", type(function).__name__))


def device_of(tensors: Sequence[torch.Tensor]) -> torch.device:
    """Where a call runs: with its tensors, and where it has none, on the GPU if there is one."""
    devices = [tensor.device for tensor in tensors if is_plain_tensor(tensor)]
    if not devices and torch.cuda.is_available() and torch.backends.cuda.is_built():
        return torch.device("cuda", torch.cuda.current_device())
    return max(devices, key=lambda each: each.type != "cpu", default=torch.device("cpu"))


def choose_gpu(target: str | None, device: torch.device) -> Gpu:
    """The named target, else the GPU that is present, else the default."""
    if target is not None:
        return gpu_named(target)
    with on_device(device):
        return present_gpu() or gpu_named(DEFAULT_TARGET)


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


@contextlib.contextmanager
def device_for(gpu: Gpu, device: torch.device) -> Iterator[None]:
    """Make `device` current, and where it is not a GPU like `gpu`, pretend that it is."""
    with on_device(device):
        present = present_gpu() if device.type == "cuda" else None
        is_real = present is not None and present.arch is gpu.arch
        with contextlib.nullcontext() if is_real else pretend_gpu(gpu, device):
            yield

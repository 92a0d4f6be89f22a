"""Call a function on tensors that have no values, for the shapes of its results."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from opt_fuse.frontends.capture import choose_gpu, device_for, device_of
from opt_fuse.frontends.capture.launches import intercept_launches
from opt_fuse.frontends.capture.trace import CaptureError, user_line
from opt_fuse.frontends.graphs.launches import refuse_to_be_traced
from opt_fuse.frontends.torch_internals import FakeTensor
from opt_fuse.support.nesting import leaves
from opt_fuse.targets.gpus import Gpu


class NoLaunches:
    """Takes launches in Triton's place, and drops them."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu

    def launch(self, kernel: Any, args: Any, kwargs: dict[str, Any], grid: Any) -> None:
        pass

    def may_tune(self) -> bool:
        return False

    def unsupported(self, what: str) -> None:
        raise CaptureError(what, user_line())


def has_no_values(args: Sequence[Any], kwargs: Mapping[str, Any], or_meta: bool) -> bool:
    tensors = leaves((args, kwargs), torch.Tensor)
    return any(isinstance(each, FakeTensor) or (or_meta and each.is_meta) for each in tensors)


def shapes_only(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], target: str | None
) -> Any:
    refuse_to_be_traced()
    device = device_of(leaves((args, kwargs), torch.Tensor))
    gpu = choose_gpu(target, device)
    with device_for(gpu, device), intercept_launches(NoLaunches(gpu)):
        return function(*args, **kwargs)

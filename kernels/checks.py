"""Checks of the library's arguments. Every function runs them before it writes anything."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def spell(dtypes: Collection[torch.dtype]) -> str:
    *others, last = (str(dtype).removeprefix("torch.") for dtype in dtypes)
    return f"{', '.join(others)} or {last}" if others else last


def check_tensor(
    name: str,
    value: Any,
    dtypes: Collection[torch.dtype] | None = None,
    *,
    ndim: int | None = None,
    min_ndim: int = 0,
    shape: Sequence[int] | None = None,
) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested or value.is_quantized:
        raise TypeError(f"{name} must be a plain tensor, not a sparse, nested or quantized one")
    if dtypes is not None:
        check_dtype(name, value.dtype, dtypes)
    actual = tuple(value.shape)
    if ndim is not None and value.ndim != ndim:
        raise ValueError(f"{name} must be {ndim}-dimensional, but its shape is {actual}")
    if value.ndim < min_ndim:
        raise ValueError(f"{name} must be at least {min_ndim}-dimensional; its shape is {actual}")
    if shape is not None and actual != tuple(shape):
        raise ValueError(f"{name} must have shape {tuple(shape)}, not {actual}")


def check_dtype(name: str, dtype: torch.dtype, dtypes: Collection[torch.dtype]) -> None:
    if dtype not in dtypes:
        raise TypeError(f"{name} must be {spell(dtypes)}, not {spell([dtype])}")


def check_choice(name: str, value: Any, choices: Sequence[int]) -> None:
    if type(value) is not int or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")


def check_lists(**lists: Any) -> None:
    """The arguments are lists or tuples of one length."""
    for name, value in lists.items():
        if not isinstance(value, list | tuple):
            raise TypeError(f"{name} must be a list of tensors, not {type(value).__name__}")
    if len({len(value) for value in lists.values()}) > 1:
        counts = ", ".join(f"{name} has {len(value)}" for name, value in lists.items())
        raise ValueError(f"the lists must have the same length: {counts}")


def common_device(tensors: Mapping[str, torch.Tensor]) -> torch.device:
    (first_name, first), *others = tensors.items()
    for name, tensor in others:
        if tensor.device != first.device:
            raise ValueError(
                f"the tensors must be on one device: {first_name} is on {first.device} "
                f"and {name} is on {tensor.device}"
            )
    if first.device.type not in ("cuda", "cpu", "meta"):
        raise ValueError(f"{first_name} is on {first.device}; use a CUDA or ROCm GPU, or the CPU")
    return first.device

"""Elementwise multiplication, with torch's values, type promotion and broadcasting."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from opt_fuse.kernels.checks import check_tensor, common_device, spell
from opt_fuse.kernels.launching import Launcher
from opt_fuse.kernels.layout import Axis, collapse, count_blocks, needs_wide_offsets, row_tile
from opt_fuse.kernels.multiply_kernels import mul_complex, mul_contiguous, mul_scalar, mul_strided

Number = bool | int | float | complex

_DTYPES = (
    *(torch.bool, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.bfloat16, torch.float16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
)
_MOST_THREAD_BYTES = 128
"""Of the widest type. More would cost occupancy, or spill."""


def mul(a: torch.Tensor | Number, b: torch.Tensor | Number) -> torch.Tensor:
    """`torch.mul(a, b)`, as torch computes it on the operands' device. It has no gradient."""
    a, b = _checked("a", a), _checked("b", b)
    dtype = _result_type(a, b)
    if not _is_tensor(a) and not _is_tensor(b):
        a = torch.full((), a, dtype=dtype)
    tensors = {name: x for name, x in (("a", a), ("b", b)) if isinstance(x, torch.Tensor)}
    # Beside a tensor on another device, torch takes a CPU tensor with no axes for a number.
    placed = {name: x for name, x in tensors.items() if x.ndim or x.device.type != "cpu"}
    device = common_device(placed or tensors)
    a, b = (x.item() if isinstance(x, torch.Tensor) and x.device != device else x for x in (a, b))

    # With a 16-bit result, torch leaves a scalar in f32. On a GPU that is a number on either
    # side, and on the CPU it is a right operand with one element.
    if device.type == "cpu":
        round_b = not (_is_single(b) and _is_tensor(a))
    else:
        round_b = _is_tensor(a) and _is_tensor(b)
    if not _is_tensor(a) or (_is_single(a) and not _is_single(b)):
        a, b = b, a

    out = _allocate(a, b, dtype)
    if out.numel() and dtype.is_complex:
        _launch_complex(Launcher(device), a, b, out)
    elif out.numel():
        _launch_real(Launcher(device), a, b, out, round_b)
    return out


def _is_tensor(operand: Any) -> bool:
    return isinstance(operand, torch.Tensor)


def _is_single(operand: Any) -> bool:
    return not _is_tensor(operand) or operand.numel() == 1


def _checked(name: str, operand: Any) -> Any:
    if isinstance(operand, np.number | np.bool_):
        return operand.item()
    if isinstance(operand, int) and not -(2**63) <= operand < 2**64:
        raise ValueError(f"{name} = {operand} does not fit in 64 bits")
    if isinstance(operand, Number):
        return operand
    if not _is_tensor(operand):
        raise TypeError(f"{name} must be a tensor or a number, not {type(operand).__name__}")
    check_tensor(name, operand, _DTYPES)
    # Kernels read memory, which a lazy conjugation or negation has not reached yet.
    lazy = operand.is_conj() or operand.is_neg()
    return operand.resolve_conj().resolve_neg() if lazy else operand


def _result_type(a: Any, b: Any) -> torch.dtype:
    try:
        dtype = torch.result_type(a, b)
    except RuntimeError as error:
        raise TypeError(f"a and b have no common type: {error}") from None
    if dtype not in _DTYPES:
        raise TypeError(f"the product would be {spell([dtype])}, which is not supported")
    return dtype


def _broadcast_strides(operand: Any, rank: int) -> list[int]:
    if not _is_tensor(operand):
        return [0] * rank
    own = zip(operand.shape, operand.stride(), strict=True)
    return [0] * (rank - operand.ndim) + [stride if size > 1 else 0 for size, stride in own]


def _allocate(a: torch.Tensor, b: Any, dtype: torch.dtype) -> torch.Tensor:
    """A dense result whose axes lie in the operands' order, so that they collapse together."""
    shapes = [tuple(x.shape) for x in (a, b) if _is_tensor(x)]
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"the shapes {shapes[0]} and {shapes[1]} do not broadcast") from None
    order = list(range(len(shape)))
    for operand in (b, a):
        strides = _broadcast_strides(operand, len(shape))
        walked = [axis for axis in order if strides[axis]]
        by_stride = iter(sorted(walked, key=lambda axis: -strides[axis]))
        order = [next(by_stride) if strides[axis] else axis for axis in order]
    dense = [
        math.prod(max(shape[inner], 1) for inner in order[order.index(axis) + 1 :])
        for axis in range(len(shape))
    ]
    return torch.empty_strided(shape, dense, dtype=dtype, device=a.device)


def _axes(a: Any, b: Any, out: torch.Tensor) -> list[Axis]:
    """The collapsed axes, innermost first, with the strides of a and b."""
    strides = list(zip(*(_broadcast_strides(x, out.ndim) for x in (a, b)), strict=True))
    order = sorted(range(out.ndim), key=lambda axis: -out.stride(axis))
    axes = collapse([Axis(out.shape[axis], strides[axis]) for axis in order])
    return axes[::-1] or [Axis(1, (1, 0))]


def _kernel_number(number: Any, dtype: torch.dtype) -> int | float:
    if dtype == torch.float64:
        return int(np.float64(number).view(np.int64))
    if isinstance(number, int):
        return int(number)
    with np.errstate(over="ignore"):
        return float(np.float32(number))


def _block(settings: Mapping[str, int], warp_size: int, tensors: Sequence[torch.Tensor]) -> int:
    sizes: list[int] = [tensor.element_size() for tensor in tensors]
    elements = min(settings["thread_bytes"] // min(sizes), _MOST_THREAD_BYTES // max(sizes))
    return elements * settings["num_warps"] * warp_size


def _launch_real(
    launcher: Launcher, a: torch.Tensor, b: Any, out: torch.Tensor, round_b: bool
) -> None:
    inner, *outer = _axes(a, b, out)
    streams = [a, out] if _is_single(b) else [a, b, out]
    wide, count, warp_size = needs_wide_offsets(*streams), out.numel(), launcher.fact("warp_size")
    if not _is_tensor(b):
        b = _kernel_number(b, out.dtype)

    if not outer and inner.strides in ((1, 0), (1, 1)):
        settings = launcher.settings("mul")
        block = _block(settings, warp_size, streams)
        scalar = inner.strides[1] == 0
        launcher.launch(
            mul_scalar if scalar else mul_contiguous,
            count_blocks(count, block),
            settings,
            *(a, b, out, count, *([round_b] if scalar else [])),
            BLOCK=block,
            EVEN=count % block == 0,
            WIDE=wide,
        )
        return

    rows, columns = count // inner.size, inner.size
    settings = launcher.settings("mul_2d" if len(outer) == 1 else "mul_nd", columns)
    block = _block(settings, warp_size, streams)
    block_rows, block_columns = row_tile(rows, columns, block, settings["block_columns"])
    across = count_blocks(columns, block_columns)
    row_strides = [tuple(axis.strides[operand] for axis in outer) for operand in (0, 1)]
    launcher.launch(
        mul_strided,
        count_blocks(rows, block_rows) * across,
        settings,
        *((a, b, None) if _is_tensor(b) else (a, None, b)),
        *(out, rows, columns, across, tuple(axis.size for axis in outer) or None),
        *(strides if any(strides) else None for strides in row_strides),
        *(stride or None for stride in inner.strides),
        ROUND_B=round_b,
        BLOCK_ROWS=block_rows,
        BLOCK_COLUMNS=block_columns,
        EVEN=rows % block_rows == 0 and columns % block_columns == 0,
        ONE_RUN=len(outer) > 1 and outer[0].size % block_rows == 0,
        WIDE=wide,
    )


def _launch_complex(launcher: Launcher, a: Any, b: Any, out: torch.Tensor) -> None:
    a, b = (torch.as_tensor(x, dtype=out.dtype, device=out.device) for x in (a, b))
    axes, pairs = _axes(a, b, out), [torch.view_as_real(x) for x in (a, b, out)]
    settings = launcher.settings("mul")
    block = _block(settings, launcher.fact("warp_size"), [out])
    launcher.launch(
        mul_complex,
        count_blocks(out.numel(), block),
        settings,
        *(*pairs, out.numel(), tuple(axis.size for axis in axes)),
        *zip(*(axis.strides for axis in axes), strict=True),
        BLOCK=block,
        WIDE=needs_wide_offsets(*pairs),
    )

"""Shapes and strides on the host, and the offsets that kernels form from them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from opt_fuse.dialects_ext.host import span
from opt_fuse.frontends.torch_internals import no_function_modes, storage_id

_LARGEST_NARROW_EXTENT = 2**31 - 2**17
"""Leaves room for the masked lanes of the last block, whose indices must not wrap either."""


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]
    """One for each operand."""


def collapse(axes: Sequence[Axis]) -> list[Axis]:
    """Drop axes of size 1, and merge neighbours that every operand walks as one."""
    merged: list[Axis] = []
    for axis in axes:
        if axis.size == 1:
            continue
        if merged and merged[-1].strides == tuple(axis.size * step for step in axis.strides):
            axis = Axis(merged.pop().size * axis.size, axis.strides)
        merged.append(axis)
    return merged


def needs_wide_offsets(*tensors: torch.Tensor) -> bool:
    """Whether an index into one of these may not fit in 32 bits."""
    extents = (max(span(each.shape, each.stride()), each.numel()) for each in tensors)
    return max(extents) > _LARGEST_NARROW_EXTENT


def addresses_of(tensor: torch.Tensor) -> range:
    """The bytes that a tensor spans.

    Under a capture, use them only for alignment and overlap: a program checks both when it runs.
    """
    with no_function_modes():
        # A meta storage has no address, so it gets a far-off one of its own.
        origin = storage_id(tensor.untyped_storage()) << 48 if tensor.is_meta else 0
        start = origin + tensor.data_ptr()
    return range(start, start + span(tensor.shape, tensor.stride()) * tensor.element_size())


def as_rows(tensor: torch.Tensor) -> torch.Tensor:
    """The leading axes as one. This copies only where their strides do not allow a view."""
    if tensor.ndim == 2:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def row_tile(rows: int, columns: int, elements: int, widest: int | None = None) -> tuple[int, int]:
    """A tile of at most `elements` that is as wide as it can be, and no larger than the matrix."""
    block_columns = power_of_two_above(columns, min(widest or elements, elements))
    return power_of_two_above(rows, elements // block_columns), block_columns


def power_of_two_above(count: int, most: int = 2**63) -> int:
    """The least power of two that is at least `count`, or `most` if that is less.

    It only compares `count`, so that Dynamo can keep that dynamic.
    """
    power = 1
    while power < most and power < count:
        power *= 2
    return min(power, most)


def count_blocks(size: int, block: int) -> int:
    return -(-size // block)


@triton.jit
def block_range(block: tl.tensor, SIZE: tl.constexpr, WIDE: tl.constexpr) -> tl.tensor:
    """The indices in a block. If WIDE they have 64 bits, as has every offset made from them."""
    if WIDE:
        block = tl.cast(block, tl.int64)
    return block * SIZE + tl.arange(0, SIZE)


@triton.jit
def tile_ranges(
    across: tl.tensor, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, WIDE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows and columns, among tiles that lie `across` to a row.

    The grid is flat, because its other axes end at 65,535.
    """
    row = block_range(tl.program_id(0) // across, BLOCK_ROWS, WIDE)
    column = block_range(tl.program_id(0) % across, BLOCK_COLUMNS, WIDE)
    return row[:, None], column[None, :]


@triton.jit
def strided_offset(index: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """The offset of a flat index. The innermost axis comes first."""
    offset = index * 0
    for axis in tl.static_range(len(sizes) - 1):
        offset += index % sizes[axis] * strides[axis]
        index //= sizes[axis]
    return offset + index * strides[len(sizes) - 1]

"""Quantizers to fp8, by rows or by blocks, and to int4.

Each multiplies by `largest / amax`, formed once with an IEEE division. That is cheaper than
dividing every element, and gives the same bits on every GPU as in torch.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from opt_fuse.kernels.checks import FLOATS, check_choice, check_dtype, check_tensor, common_device
from opt_fuse.kernels.launching import FP8_DTYPES, Launcher, fp8_dtype
from opt_fuse.kernels.layout import (
    as_rows,
    block_range,
    count_blocks,
    needs_wide_offsets,
    row_tile,
    tile_ranges,
)

GROUP_SIZES = (32, 64, 128, 256)
FP8_BLOCK = 128
INT4_ZERO = tl.constexpr(8)

LEAST_AMAX = tl.constexpr(2.0**-100)
"""Keeps a scale and its reciprocal normal, so that zeros quantize to zeros."""
_ROUNDER = tl.constexpr(1.5 * 2.0**23)
"""Adding this to an f32 rounds it to the nearest even integer, on both vendors."""
_DROPPED_BITS = tl.constexpr((1 << 18) - 1)


@triton.jit
def _scale_and_reciprocal(amax: tl.tensor, LARGEST: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    amax = tl.maximum(amax, LEAST_AMAX)
    return tl.div_rn(amax, LARGEST), tl.div_rn(LARGEST, amax)


@triton.jit
def for_fp8(values: tl.tensor, TO_ODD: tl.constexpr) -> tl.tensor:
    """Where the conversion truncates to f16 first, round to odd, with five fraction bits.

    That fits an f16 over all of fp8's range, and stays on the same side of every fp8 tie.
    """
    if TO_ODD:
        bits = values.to(tl.int32, bitcast=True)
        odd = (bits | ((bits & _DROPPED_BITS) + _DROPPED_BITS)) & ~_DROPPED_BITS
        values = odd.to(tl.float32, bitcast=True)
    return values


@triton.jit
def quantize_rows_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    COLUMNS: tl.constexpr,
    LARGEST: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    WIDE: tl.constexpr,
    TO_ODD: tl.constexpr = False,
) -> None:
    row = block_range(tl.program_id(0), BLOCK_ROWS, WIDE)
    x += row[:, None] * row_stride
    blocks: tl.constexpr = (COLUMNS + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    amax = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for block in range(blocks):
        column = block_range(block, BLOCK_COLUMNS, WIDE)[None, :]
        mask = (row < rows)[:, None] & (column < COLUMNS)
        values = tl.load(x + column * column_stride, mask, 0.0).to(tl.float32)
        amax = tl.maximum(amax, tl.abs(values))
    scale, reciprocal = _scale_and_reciprocal(tl.max(amax, 1), LARGEST)
    for block in range(blocks):
        column = block_range(block, BLOCK_COLUMNS, WIDE)[None, :]
        mask = (row < rows)[:, None] & (column < COLUMNS)
        values = tl.load(x + column * column_stride, mask, 0.0).to(tl.float32)
        scaled = for_fp8(values * reciprocal[:, None], TO_ODD)
        tl.store(codes + row[:, None] * COLUMNS + column, scaled, mask)
    tl.store(scales + row, scale, row < rows)


@triton.jit
def quantize_blocks_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    LARGEST: tl.constexpr,
    SQUARE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDE: tl.constexpr,
    TO_ODD: tl.constexpr = False,
) -> None:
    groups = (columns - 1) // GROUP + 1
    row, column = tile_ranges(groups, BLOCK_ROWS, GROUP, WIDE)
    mask = (row < rows) & (column < columns)
    values = tl.load(x + row * row_stride + column * column_stride, mask, 0.0).to(tl.float32)
    amax = tl.max(tl.abs(values), 1, keep_dims=True)
    if SQUARE:
        scale, reciprocal = _scale_and_reciprocal(tl.max(amax), LARGEST)
        tl.store(scales + tl.program_id(0), scale)
    else:
        scale, reciprocal = _scale_and_reciprocal(amax, LARGEST)
        tl.store(scales + row * groups + tl.program_id(0) % groups, scale, row < rows)
    tl.store(codes + row * columns + column, for_fp8(values * reciprocal, TO_ODD), mask)


@triton.jit
def quantize_int4_kernel(
    weight: tl.tensor,
    packed: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    groups = (columns - 1) // GROUP + 1
    row, column = tile_ranges(groups, BLOCK_ROWS, GROUP, WIDE)
    source = weight + row * row_stride + column * column_stride
    values = tl.load(source, row < rows, 0.0).to(tl.float32)
    scale, reciprocal = _scale_and_reciprocal(tl.max(tl.abs(values), 1, keep_dims=True), 7.0)
    codes = (values * reciprocal + _ROUNDER - _ROUNDER).to(tl.int32) + INT4_ZERO
    low, high = tl.split(tl.reshape(codes, (BLOCK_ROWS, GROUP // 2, 2)))
    group = row * groups + tl.program_id(0) % groups
    pair = group * (GROUP // 2) + tl.arange(0, GROUP // 2)[None, :]
    tl.store(packed + pair, (low | high << 4).to(tl.uint8), row < rows)
    tl.store(scales + group, scale, row < rows)


def quantize_fp8_rowwise(
    x: torch.Tensor, dtype: torch.dtype | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes like `x`, and an f32 scale for each row, such that `x ≈ codes * scales[..., None]`.

    `dtype` defaults to the GPU's own kind of e4m3.
    """
    check_tensor("x", x, FLOATS, min_ndim=1)
    launcher, codes = _fp8_codes(x, dtype)
    scales = torch.empty(x.shape[:-1], dtype=torch.float32, device=x.device)
    rows, columns = (x := as_rows(x)).shape
    settings = launcher.settings("rows", columns)
    block_rows, block_columns = row_tile(rows, columns, settings["block"])
    launcher.launch(
        quantize_rows_kernel,
        count_blocks(rows, block_rows),
        settings,
        *(x, codes, scales, rows, *x.stride()),
        COLUMNS=columns,
        LARGEST=torch.finfo(codes.dtype).max,
        BLOCK_ROWS=block_rows,
        BLOCK_COLUMNS=block_columns,
        WIDE=needs_wide_offsets(x, scales),
        TO_ODD=launcher.fact("fp8_by_truncated_f16"),
    )
    return codes, scales


def quantize_fp8_blockwise(
    x: torch.Tensor, block_rows: int = 1, dtype: torch.dtype | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes like `x`, and an f32 scale for each block of `block_rows` × 128.

    Activations take `block_rows=1`, and a weight matrix `block_rows=128`. The last block along
    each axis may be partial.
    """
    check_choice("block_rows", block_rows, (1, FP8_BLOCK))
    square = block_rows > 1
    check_tensor("x", x, FLOATS, ndim=2 if square else None, min_ndim=1)
    launcher, codes = _fp8_codes(x, dtype)
    leading = [count_blocks(size, block_rows) for size in x.shape[:-1]]
    rows, columns = (x := as_rows(x)).shape
    groups = count_blocks(columns, FP8_BLOCK)
    scales = torch.empty((*leading, groups), dtype=torch.float32, device=x.device)
    settings = launcher.settings("square_groups" if square else "groups")
    tile_rows = block_rows if square else row_tile(rows, FP8_BLOCK, settings["block"])[0]
    launcher.launch(
        quantize_blocks_kernel,
        count_blocks(rows, tile_rows) * groups,
        settings,
        *(x, codes, scales, rows, columns, *x.stride()),
        LARGEST=torch.finfo(codes.dtype).max,
        SQUARE=square,
        BLOCK_ROWS=tile_rows,
        GROUP=FP8_BLOCK,
        WIDE=needs_wide_offsets(x),
        TO_ODD=launcher.fact("fp8_by_truncated_f16"),
    )
    return codes, scales


def quantize_int4(weight: torch.Tensor, group_size: int = 128) -> tuple[torch.Tensor, torch.Tensor]:
    """Pack an N × K weight into N × K/2 bytes, with an f32 scale for each group along K.

    A byte holds an even column in its low half and the next in its high half. A half that holds
    `code` stands for `(code - 8) * scale`.
    """
    check_tensor("weight", weight, FLOATS, ndim=2)
    check_choice("group_size", group_size, GROUP_SIZES)
    rows, columns = weight.shape
    if columns % group_size:
        raise ValueError(f"weight has {columns} columns, which is no multiple of {group_size}")
    launcher = Launcher(device := common_device({"weight": weight}))
    packed = torch.empty((rows, columns // 2), dtype=torch.uint8, device=device)
    scales = torch.empty((rows, columns // group_size), dtype=torch.float32, device=device)
    settings = launcher.settings("int4_groups")
    block_rows, _ = row_tile(rows, group_size, settings["block"])
    launcher.launch(
        quantize_int4_kernel,
        count_blocks(rows, block_rows) * (columns // group_size),
        settings,
        *(weight, packed, scales, rows, columns, *weight.stride()),
        BLOCK_ROWS=block_rows,
        GROUP=group_size,
        WIDE=needs_wide_offsets(weight),
    )
    return packed, scales


def _fp8_codes(x: torch.Tensor, dtype: torch.dtype | None) -> tuple[Launcher, torch.Tensor]:
    if dtype is not None:
        check_dtype("dtype", dtype, FP8_DTYPES)
    launcher = Launcher(common_device({"x": x}), dtype)
    dtype = dtype or fp8_dtype(launcher.target)
    return launcher, torch.empty(x.shape, dtype=dtype, device=x.device)

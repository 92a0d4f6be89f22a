"""The kernels behind `mul`."""

from __future__ import annotations

import triton
import triton.language as tl

from opt_fuse.kernels.layout import block_range, strided_offset, tile_ranges


@triton.jit
def _operand(value: tl.tensor, dtype: tl.constexpr, ROUND: tl.constexpr) -> tl.tensor:
    """Convert to the result's type, then to the type in which torch multiplies."""
    if dtype.is_floating() and dtype.primitive_bitwidth == 16:
        if value.dtype != dtype:
            value = value.to(tl.float32)
            if ROUND:
                value = value.to(dtype)
        value = value.to(tl.float32)
    else:
        value = value.to(dtype)
    return value


@triton.jit
def _product(
    a: tl.tensor, b: tl.tensor, dtype: tl.constexpr, ROUND_B: tl.constexpr = True
) -> tl.tensor:
    left, right = _operand(a, dtype, True), _operand(b, dtype, ROUND_B)
    return left & right if dtype.is_bool() else (left * right).to(dtype)


@triton.jit
def _scalar(operand: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A number, or what a pointer points at. Triton passes floats as f32, so f64 comes as bits."""
    if operand.dtype.is_ptr():
        value = tl.load(operand)
    elif dtype.is_fp64():
        value = operand.to(tl.int64).to(tl.float64, bitcast=True)
    else:
        value = operand
    return value


@triton.jit(do_not_specialize=["b"])
def mul_scalar(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    ROUND_B: tl.constexpr,
    BLOCK: tl.constexpr,
    EVEN: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    dtype: tl.constexpr = out.dtype.element_ty
    index = block_range(tl.program_id(0), BLOCK, WIDE)
    mask = None if EVEN else index < count
    product = _product(tl.load(a + index, mask), _scalar(b, dtype), dtype, ROUND_B)
    tl.store(out + index, product, mask)


@triton.jit
def mul_contiguous(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
    EVEN: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    index = block_range(tl.program_id(0), BLOCK, WIDE)
    mask = None if EVEN else index < count
    product = _product(tl.load(a + index, mask), tl.load(b + index, mask), out.dtype.element_ty)
    tl.store(out + index, product, mask)


@triton.jit
def _load_tile(
    pointer: tl.tensor,
    row_offset: tl.tensor,
    row_mask: tl.tensor,
    column: tl.tensor,
    column_stride: tl.tensor,
    column_mask: tl.tensor,
    dtype: tl.constexpr,
) -> tl.tensor:
    """An operand that is broadcast along an axis has None for it, and is loaded once."""
    if row_offset is None and column_stride is None:
        value = _scalar(pointer, dtype)
    elif row_offset is None:
        value = tl.load(pointer + column * column_stride, column_mask)
    elif column_stride is None:
        value = tl.load(pointer + row_offset, row_mask)
    else:
        value = tl.load(pointer + row_offset + column * column_stride, row_mask & column_mask)
    return value


@triton.jit
def _row_offsets(
    row: tl.tensor, across: tl.tensor, sizes: tl.tuple, strides: tl.tuple, ONE_RUN: tl.constexpr
) -> tl.tensor:
    """With ONE_RUN a tile's rows lie along one axis, so only the first needs dividing."""
    if ONE_RUN:
        first = (tl.program_id(0) // across).to(row.dtype) * row.shape[0]
        offsets = strided_offset(first, sizes, strides) + (row - first) * strides[0]
    else:
        offsets = strided_offset(row, sizes, strides)
    return offsets


@triton.jit(do_not_specialize=["number"])
def mul_strided(
    a: tl.tensor,
    b: tl.tensor,
    number: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    across: tl.tensor,
    row_sizes: tl.tuple,
    a_row_strides: tl.tuple,
    b_row_strides: tl.tuple,
    a_column_stride: tl.tensor,
    b_column_stride: tl.tensor,
    ROUND_B: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    EVEN: tl.constexpr,
    ONE_RUN: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A tile of the innermost axis by all the others. With two axes in all, nothing divides."""
    dtype: tl.constexpr = out.dtype.element_ty
    row, column = tile_ranges(across, BLOCK_ROWS, BLOCK_COLUMNS, WIDE)
    row_mask, column_mask = (row < rows) | EVEN, (column < columns) | EVEN
    a_row, b_row = None, None
    if a_row_strides is not None:
        a_row = _row_offsets(row, across, row_sizes, a_row_strides, ONE_RUN)
    if b_row_strides is not None:
        b_row = _row_offsets(row, across, row_sizes, b_row_strides, ONE_RUN)
    left = _load_tile(a, a_row, row_mask, column, a_column_stride, column_mask, dtype)
    right = _load_tile(
        number if b is None else b, b_row, row_mask, column, b_column_stride, column_mask, dtype
    )
    product = _product(left, right, dtype, ROUND_B)
    tl.store(out + row * columns + column, product, row_mask & column_mask)


@triton.jit
def mul_complex(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    sizes: tl.tuple,
    a_strides: tl.tuple,
    b_strides: tl.tuple,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    index = block_range(tl.program_id(0), BLOCK, WIDE)
    mask = index < count
    a += 2 * strided_offset(index, sizes, a_strides)
    b += 2 * strided_offset(index, sizes, b_strides)
    a_real, a_imaginary = tl.load(a, mask), tl.load(a + 1, mask)
    b_real, b_imaginary = tl.load(b, mask), tl.load(b + 1, mask)
    tl.store(out + 2 * index, a_real * b_real - a_imaginary * b_imaginary, mask)
    tl.store(out + 2 * index + 1, a_real * b_imaginary + a_imaginary * b_real, mask)

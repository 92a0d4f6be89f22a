"""What stands between the matmuls of a transformer's MLP. Both compute in f32 and round once."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from opt_fuse.kernels.checks import FLOATS, check_tensor, common_device
from opt_fuse.kernels.launching import Launcher
from opt_fuse.kernels.layout import (
    as_rows,
    block_range,
    count_blocks,
    needs_wide_offsets,
    row_tile,
    tile_ranges,
)


@triton.jit
def rms_norm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    weight_stride: tl.tensor,
    eps: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Where a row fits in a block, Triton removes both loops and the second load."""
    row = block_range(tl.program_id(0), BLOCK_ROWS, WIDE)[:, None]
    x += row * row_stride
    blocks: tl.constexpr = (COLUMNS + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    squares = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for block in range(blocks):
        column = block_range(block, BLOCK_COLUMNS, WIDE)[None, :]
        mask = (row < rows) & (column < COLUMNS)
        values = tl.load(x + column * column_stride, mask, 0.0).to(tl.float32)
        squares += values * values
    factor = tl.rsqrt(tl.sum(squares, 1) * (1.0 / COLUMNS) + eps)[:, None]
    for block in range(blocks):
        column = block_range(block, BLOCK_COLUMNS, WIDE)[None, :]
        mask = (row < rows) & (column < COLUMNS)
        values = tl.load(x + column * column_stride, mask, 0.0).to(tl.float32)
        gain = tl.load(weight + column * weight_stride, column < COLUMNS).to(tl.float32)
        tl.store(out + row * COLUMNS + column, values * factor * gain, mask)


@triton.jit
def silu_mul_kernel(
    gate: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    gate_row_stride: tl.tensor,
    gate_column_stride: tl.tensor,
    up_row_stride: tl.tensor,
    up_column_stride: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    row, column = tile_ranges((columns - 1) // BLOCK_COLUMNS + 1, BLOCK_ROWS, BLOCK_COLUMNS, WIDE)
    mask = (row < rows) & (column < columns)
    gates = tl.load(gate + row * gate_row_stride + column * gate_column_stride, mask)
    ups = tl.load(up + row * up_row_stride + column * up_column_stride, mask)
    gates = gates.to(tl.float32)
    product = gates / (1.0 + tl.exp(-gates)) * ups.to(tl.float32)
    tl.store(out + row * columns + column, product, mask)


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:
    """`x / sqrt(mean(x²) + eps) * weight` along the last axis, in the type of `x`."""
    check_tensor("x", x, FLOATS, min_ndim=1)
    check_tensor("weight", weight, FLOATS, shape=x.shape[-1:])
    if not isinstance(eps, int | float) or not 0 <= eps <= torch.finfo(torch.float32).max:
        raise ValueError(f"eps must be a finite number that is not negative, not {eps!r}")
    launcher = Launcher(common_device({"x": x, "weight": weight}))
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    rows, columns = (x := as_rows(x)).shape
    settings = launcher.settings("rows", columns)
    block_rows, block_columns = row_tile(rows, columns, settings["block"])
    launcher.launch(
        rms_norm_kernel,
        count_blocks(rows, block_rows) if columns else 0,
        settings,
        *(x, weight, out, rows, *x.stride(), *weight.stride(), float(eps)),
        COLUMNS=columns,
        BLOCK_ROWS=block_rows,
        BLOCK_COLUMNS=block_columns,
        WIDE=needs_wide_offsets(x, weight),
    )
    return out


def silu_mul(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """`silu(gate) * up`. The two may be the halves of one matrix; neither is copied."""
    check_tensor("gate", gate, FLOATS, min_ndim=1)
    check_tensor("up", up, [gate.dtype], shape=gate.shape)
    launcher = Launcher(common_device({"gate": gate, "up": up}))
    out = torch.empty(gate.shape, dtype=gate.dtype, device=gate.device)
    gate, up = as_rows(gate), as_rows(up)
    rows, columns = gate.shape
    settings = launcher.settings("silu_mul")
    block_rows, block_columns = row_tile(rows, columns, settings["block"])
    launcher.launch(
        silu_mul_kernel,
        count_blocks(rows, block_rows) * count_blocks(columns, block_columns),
        settings,
        *(gate, up, out, rows, columns, *gate.stride(), *up.stride()),
        BLOCK_ROWS=block_rows,
        BLOCK_COLUMNS=block_columns,
        WIDE=needs_wide_offsets(gate, up),
    )
    return out

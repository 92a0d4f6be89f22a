"""Matrix products with fp8 operands, or with int4 weights.

A weight is N × K, as in `torch.nn.Linear`, since 8-bit operands need unit stride along K.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl

from opt_fuse.kernels.checks import FLOATS, check_dtype, check_tensor, common_device
from opt_fuse.kernels.launching import FP8_DTYPES, Launcher
from opt_fuse.kernels.layout import as_rows, block_range, count_blocks, needs_wide_offsets
from opt_fuse.kernels.quantize import FP8_BLOCK, GROUP_SIZES, INT4_ZERO

_GROUP_M = tl.constexpr(8)
"""How many rows of tiles run side by side, so that they share the weight in L2."""
IMPRECISE_TERMS = 128
"""Hopper adds fp8 products in about 14 bits. After this many, the sum moves to f32."""


@triton.jit
def output_tile(
    m: tl.tensor, n: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, WIDE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    down, across = (m - 1) // BLOCK_M + 1, (n - 1) // BLOCK_N + 1
    first = tl.program_id(0) // (_GROUP_M * across) * _GROUP_M
    within = tl.program_id(0) % (_GROUP_M * across)
    height = tl.minimum(down - first, _GROUP_M)
    row = block_range(first + within % height, BLOCK_M, WIDE)
    return row, block_range(within // height, BLOCK_N, WIDE)


@triton.jit
def operand_tile(
    matrix: tl.tensor,
    strides: tl.tuple,
    row: tl.tensor,
    rows: tl.tensor,
    step: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tensor:
    k = block_range(step, BLOCK_K, WIDE)[None, :]
    mask = (row < rows)[:, None]
    if K % BLOCK_K != 0:
        mask &= k < K
    return tl.load(matrix + row[:, None] * strides[0] + k * strides[1], mask, 0.0)


@triton.jit
def store_tile(
    out: tl.tensor, values: tl.tensor, row: tl.tensor, column: tl.tensor, m: tl.tensor, n: tl.tensor
) -> None:
    mask = (row < m)[:, None] & (column < n)[None, :]
    tl.store(out + row[:, None] * n + column[None, :], values, mask)


@triton.jit
def matmul_fp8_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    K: tl.constexpr,
    IMPRECISE_TERMS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    row, column = output_tile(m, n, BLOCK_M, BLOCK_N, WIDE)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range((K + BLOCK_K - 1) // BLOCK_K):
        left = operand_tile(x, strides[0], row, m, step, K, BLOCK_K, WIDE)
        right = operand_tile(weight, strides[2], column, n, step, K, BLOCK_K, WIDE)
        total = tl.dot(left, right.T, total, max_num_imprecise_acc=IMPRECISE_TERMS)
    total *= tl.load(x_scales + row * strides[1][0], row < m)[:, None]
    total *= tl.load(weight_scales + column * strides[3][0], column < n)[None, :]
    store_tile(out, total, row, column, m, n)


@triton.jit
def matmul_blocks_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A weight's scale covers BLOCK_K × BLOCK_K, so each step has scales of its own."""
    row, column = output_tile(m, n, BLOCK_M, BLOCK_N, WIDE)
    x_scales += row * strides[1][0]
    weight_scales += column // BLOCK_K * strides[3][0]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range((K + BLOCK_K - 1) // BLOCK_K):
        left = operand_tile(x, strides[0], row, m, step, K, BLOCK_K, WIDE)
        right = operand_tile(weight, strides[2], column, n, step, K, BLOCK_K, WIDE)
        group = tl.cast(step, row.dtype)
        left_scale = tl.load(x_scales + group * strides[1][1], row < m)
        right_scale = tl.load(weight_scales + group * strides[3][1], column < n)
        total = tl.fma(tl.dot(left, right.T), left_scale[:, None] * right_scale[None, :], total)
    store_tile(out, total, row, column, m, n)


@triton.jit
def matmul_int4_kernel(
    x: tl.tensor,
    packed: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """BLOCK_K divides GROUP, so that a step has one scale for each column of the result."""
    row, column = output_tile(m, n, BLOCK_M, BLOCK_N, WIDE)
    scales += column * strides[2][0]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(K // BLOCK_K):
        left = operand_tile(x, strides[0], row, m, step, K, BLOCK_K, WIDE)
        pairs = operand_tile(packed, strides[1], column, n, step, K // 2, BLOCK_K // 2, WIDE)
        halves = pairs.to(tl.int32)[:, :, None] >> 4 * tl.arange(0, 2)[None, None, :]
        codes = tl.reshape(halves & 15, (BLOCK_N, BLOCK_K)) - INT4_ZERO
        group = tl.cast(step, row.dtype) // (GROUP // BLOCK_K)
        scale = tl.load(scales + group * strides[2][1], column < n).to(tl.float32)
        # Codes are exact in 16 bits, so scaling the sum instead of the weight rounds nothing.
        total = tl.fma(tl.dot(left, codes.to(tl.float32).to(left.dtype).T), scale[None, :], total)
    store_tile(out, total, row, column, m, n)


def matmul_fp8_rowwise(
    x: torch.Tensor,
    x_scales: torch.Tensor,
    weight: torch.Tensor,
    weight_scales: torch.Tensor,
    out_dtype: torch.dtype = torch.bfloat16,
) -> torch.Tensor:
    """`x @ weight.T` for two results of `quantize_fp8_rowwise`, summed in f32."""
    _check_fp8(x, weight, out_dtype)
    check_tensor("x_scales", x_scales, [torch.float32], shape=x.shape[:-1])
    check_tensor("weight_scales", weight_scales, [torch.float32], shape=weight.shape[:1])
    tensors = {"x": x, "x_scales": x_scales, "weight": weight, "weight_scales": weight_scales}
    launcher = Launcher(common_device(tensors), x.dtype)
    operands = (as_rows(x), x_scales.reshape(-1), weight, weight_scales)
    settings = launcher.settings("matmul_fp8", len(operands[0]))
    out = torch.empty((*x.shape[:-1], len(weight)), dtype=out_dtype, device=x.device)
    terms = min(launcher.fact("imprecise_fp8_terms"), IMPRECISE_TERMS, settings["block_k"])
    launch_matmul(launcher, matmul_fp8_kernel, settings, operands, out, IMPRECISE_TERMS=terms)
    return out


def matmul_fp8_blockwise(
    x: torch.Tensor,
    x_scales: torch.Tensor,
    weight: torch.Tensor,
    weight_scales: torch.Tensor,
    out_dtype: torch.dtype = torch.bfloat16,
) -> torch.Tensor:
    """`x @ weight.T` for results of `quantize_fp8_blockwise`: 1 × 128 and 128 × 128 blocks."""
    _check_fp8(x, weight, out_dtype)
    blocks = [count_blocks(size, FP8_BLOCK) for size in weight.shape]
    check_tensor("x_scales", x_scales, [torch.float32], shape=(*x.shape[:-1], blocks[1]))
    check_tensor("weight_scales", weight_scales, [torch.float32], shape=blocks)
    tensors = {"x": x, "x_scales": x_scales, "weight": weight, "weight_scales": weight_scales}
    launcher = Launcher(common_device(tensors), x.dtype)
    operands = (as_rows(x), as_rows(x_scales), weight, weight_scales)
    settings = {**launcher.settings("matmul_fp8", len(operands[0])), "block_k": FP8_BLOCK}
    out = torch.empty((*x.shape[:-1], len(weight)), dtype=out_dtype, device=x.device)
    launch_matmul(launcher, matmul_blocks_kernel, settings, operands, out)
    return out


def matmul_int4(x: torch.Tensor, packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """`x @ weight.T` for a result of `quantize_int4`, summed in f32, in the type of `x`."""
    check_tensor("x", x, (torch.bfloat16, torch.float16), min_ndim=1)
    check_tensor("packed", packed, [torch.uint8], ndim=2)
    check_tensor("scales", scales, FLOATS, ndim=2)
    k, (n, groups) = x.shape[-1], scales.shape
    if 2 * packed.shape[1] != k:
        raise ValueError(f"x has {k} columns, but packed holds {2 * packed.shape[1]}")
    group = next((size for size in GROUP_SIZES if size * groups == k), None)
    if group is None or n != len(packed):
        raise ValueError(
            f"scales must have shape ({len(packed)}, {k} / group size) for a group size in "
            f"{GROUP_SIZES}, not {(n, groups)}"
        )
    launcher = Launcher(common_device({"x": x, "packed": packed, "scales": scales}))
    operands = (as_rows(x), packed, scales)
    settings = dict(launcher.settings("matmul_int4", len(operands[0])))
    settings["block_k"] = min(settings["block_k"], group)
    out = torch.empty((*x.shape[:-1], n), dtype=x.dtype, device=x.device)
    launch_matmul(launcher, matmul_int4_kernel, settings, operands, out, GROUP=group)
    return out


def _check_fp8(x: torch.Tensor, weight: torch.Tensor, out_dtype: torch.dtype) -> None:
    check_tensor("x", x, FP8_DTYPES, min_ndim=1)
    check_tensor("weight", weight, [x.dtype], ndim=2)
    check_dtype("out_dtype", out_dtype, FLOATS)
    if x.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"weight must be N × {x.shape[-1]} to match x, but its shape is {tuple(weight.shape)}"
        )


def launch_matmul(
    launcher: Launcher,
    kernel: Any,
    settings: Mapping[str, int],
    operands: tuple[torch.Tensor, ...],
    out: torch.Tensor,
    **constants: int,
) -> None:
    (m, k), n = operands[0].shape, out.shape[-1]
    launcher.launch(
        kernel,
        count_blocks(m, settings["block_m"]) * count_blocks(n, settings["block_n"]),
        settings,
        *(*operands, out, tuple(operand.stride() for operand in operands), m, n),
        BLOCK_M=settings["block_m"],
        BLOCK_N=settings["block_n"],
        BLOCK_K=settings["block_k"],
        WIDE=needs_wide_offsets(*operands, out),
        **{"K": k} | constants,
    )

"""Quantizers and a matmul for the block-scaled formats: MXFP8, MXFP4 and NVFP4."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from opt_fuse.kernels.checks import FLOATS, check_dtype, check_tensor, common_device, spell
from opt_fuse.kernels.launching import Launcher
from opt_fuse.kernels.layout import as_rows, block_range, count_blocks, needs_wide_offsets, row_tile
from opt_fuse.kernels.matmul import launch_matmul, operand_tile, output_tile, store_tile
from opt_fuse.kernels.quantize import for_fp8


class _Layout(NamedTuple):
    codes: torch.dtype
    scales: torch.dtype
    group: int


_FP4, _FP8, _E8M0 = torch.float4_e2m1fn_x2, torch.float8_e4m3fn, torch.float8_e8m0fnu
_LAYOUTS = {
    "mxfp8": _Layout(_FP8, _E8M0, 32),
    "mxfp4": _Layout(_FP4, _E8M0, 32),
    "nvfp4": _Layout(_FP4, _FP8, 16),
}
_INFINITY = tl.constexpr(0xFF << 23)


@triton.jit
def _e2m1(values: tl.tensor) -> tl.tensor:
    """To nearest even, with saturation. An add rounds at the spacing of the value's exponent."""
    bits = values.to(tl.int32, bitcast=True)
    size = tl.minimum(bits & 0x7FFFFFFF, 0x40C00000)
    exponent = tl.maximum(size >> 23, 127)
    rounder = (exponent + 22 << 23).to(tl.float32, bitcast=True)
    steps = (size.to(tl.float32, bitcast=True) + rounder).to(tl.int32, bitcast=True) & 7
    return steps + 2 * (exponent - 127) | bits >> 28 & 8


@triton.jit
def quantize_mx_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
    TO_ODD: tl.constexpr,
) -> None:
    group, lane = block_range(tl.program_id(0), BLOCK, WIDE)[:, None], tl.arange(0, GROUP)[None, :]
    source = x + group // GROUPS * row_stride + (group % GROUPS * GROUP + lane) * column_stride
    values = tl.load(source, group < count, 0.0).to(tl.float32)
    # As integers, so that a NaN is the largest.
    amax = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1, keep_dims=True)
    is_fp4: tl.constexpr = codes.dtype.element_ty == tl.uint8
    if scales.dtype.element_ty == tl.uint8:
        power = tl.maximum((amax >> 23) - (2 if is_fp4 else 8), 0)
        values *= (254 - power << 23).to(tl.float32, bitcast=True)
        tl.store(scales + group, tl.where(amax < _INFINITY, power, 255), group < count)
    else:
        wanted = tl.clamp(tl.div_rn(amax.to(tl.float32, bitcast=True), 6.0), 2.0**-6, 448.0)
        scale = for_fp8(tl.where(amax < _INFINITY, wanted, float("nan")), TO_ODD).to(tl.float8e4nv)
        values *= tl.div_rn(1.0, scale.to(tl.float32))
        tl.store(scales + group, scale, group < count)
    if is_fp4:
        low, high = tl.split(tl.reshape(_e2m1(values), (BLOCK, GROUP // 2, 2)))
        pair = group * (GROUP // 2) + tl.arange(0, GROUP // 2)[None, :]
        tl.store(codes + pair, low | high << 4, group < count)
    else:
        values = for_fp8(tl.clamp(values, -448.0, 448.0), TO_ODD)
        tl.store(codes + group * GROUP + lane, values, group < count)


@triton.jit
def matmul_mx_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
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
    row, column = output_tile(m, n, BLOCK_M, BLOCK_N, WIDE)
    left_format: tl.constexpr = "e2m1" if x.dtype.element_ty == tl.uint8 else "e4m3"
    right_format: tl.constexpr = "e2m1" if weight.dtype.element_ty == tl.uint8 else "e4m3"
    a: tl.constexpr = 2 if left_format == "e2m1" else 1
    b: tl.constexpr = 2 if right_format == "e2m1" else 1
    groups: tl.constexpr = BLOCK_K // GROUP
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range((K + BLOCK_K - 1) // BLOCK_K):
        left = operand_tile(x, strides[0], row, m, step, K // a, BLOCK_K // a, WIDE)
        right = operand_tile(weight, strides[2], column, n, step, K // b, BLOCK_K // b, WIDE)
        down = operand_tile(x_scales, strides[1], row, m, step, K // GROUP, groups, WIDE)
        across = operand_tile(weight_scales, strides[3], column, n, step, K // GROUP, groups, WIDE)
        total = tl.dot_scaled(left, down, left_format, right.T, across, right_format, total)
    store_tile(out, total, row, column, m, n)


def quantize_mx(x: torch.Tensor, format: str = "mxfp4") -> tuple[torch.Tensor, torch.Tensor]:
    """Codes, and a scale for each group along the last axis, in torch's types for the format.

    An MX scale is the OCP specification's. An NVFP4 scale is `amax / 6` within e4m3's normal range,
    so divide by a scale for the whole tensor first if you use one. A group that holds a NaN or an
    infinity gets a NaN scale.
    """
    check_tensor("x", x, FLOATS, min_ndim=1)
    if not isinstance(format, str) or not (layout := _LAYOUTS.get(format)):
        raise ValueError(f"format must be one of {', '.join(_LAYOUTS)}, not {format!r}")
    *leading, columns = x.shape
    if columns % layout.group:
        raise ValueError(f"x has {columns} columns, which is no multiple of {layout.group}")
    launcher = Launcher(common_device({"x": x}), _FP8 if _FP8 in layout else None)
    codes = x.new_empty((*leading, columns // _per_byte(layout)), dtype=_in_triton(layout.codes))
    scales = x.new_empty((*leading, columns // layout.group), dtype=_in_triton(layout.scales))
    settings, x = launcher.settings("groups"), as_rows(x)
    block = row_tile(scales.numel(), layout.group, settings["block"])[0]
    launcher.launch(
        quantize_mx_kernel,
        count_blocks(scales.numel(), block),
        settings,
        *(x, codes, scales, scales.numel(), *x.stride()),
        GROUPS=scales.shape[-1],
        GROUP=layout.group,
        BLOCK=block,
        WIDE=needs_wide_offsets(x, codes),
        TO_ODD=launcher.fact("fp8_by_truncated_f16"),
    )
    return codes.view(layout.codes), scales.view(layout.scales)


def matmul_mx(
    x: torch.Tensor,
    x_scales: torch.Tensor,
    weight: torch.Tensor,
    weight_scales: torch.Tensor,
    out_dtype: torch.dtype = torch.bfloat16,
) -> torch.Tensor:
    """`x @ weight.T` for two results of `quantize_mx`, summed in f32. MXFP8 and MXFP4 may mix."""
    check_tensor("x", x, (_FP4, _FP8), min_ndim=1)
    check_tensor("weight", weight, (_FP4, _FP8), ndim=2)
    check_tensor("x_scales", x_scales, (_E8M0, _FP8))
    check_tensor("weight_scales", weight_scales, [x_scales.dtype])
    check_dtype("out_dtype", out_dtype, FLOATS)
    left, right = _layout_of("x", x, x_scales), _layout_of("weight", weight, weight_scales)
    k, theirs = x.shape[-1] * _per_byte(left), weight.shape[1] * _per_byte(right)
    if k != theirs:
        raise ValueError(f"a row of x holds {k} elements, and one of weight holds {theirs}")
    tensors = {"x": x, "x_scales": x_scales, "weight": weight, "weight_scales": weight_scales}
    launcher = Launcher(common_device(tensors), _FP8 if _FP8 in (*left, *right) else None)
    has_nvfp4 = launcher.fact("microscaling") and launcher.fact("backend") == "cuda"
    if left.scales == _FP8 and not has_nvfp4 and (launcher.capturing or x.is_cuda):
        raise TypeError(f"{launcher.target} cannot multiply NVFP4; use mxfp4 there")
    operands = tuple(as_rows(each.view(_in_triton(each.dtype))) for each in tensors.values())
    settings = launcher.settings("matmul_mx", len(operands[0]))
    out = torch.empty((*x.shape[:-1], len(weight)), dtype=out_dtype, device=x.device)
    launch_matmul(launcher, matmul_mx_kernel, settings, operands, out, K=k, GROUP=left.group)
    return out


def _layout_of(name: str, codes: torch.Tensor, scales: torch.Tensor) -> _Layout:
    layout = next((it for it in _LAYOUTS.values() if it[:2] == (codes.dtype, scales.dtype)), None)
    if layout is None:
        raise TypeError(f"no format has {spell([codes.dtype])} with {spell([scales.dtype])} scales")
    groups, rest = divmod(codes.shape[-1] * _per_byte(layout), layout.group)
    if rest:
        raise ValueError(f"the rows of {name} hold no whole groups of {layout.group}")
    check_tensor(f"{name}_scales", scales, shape=(*codes.shape[:-1], groups))
    return layout


def _per_byte(layout: _Layout) -> int:
    return 2 if layout.codes == _FP4 else 1


def _in_triton(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == _FP8 else torch.uint8

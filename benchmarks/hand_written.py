"""Hand-written peers of the served layers. Each takes its layer's operands, and then the GPU.

They are as lean as we could write them, for aligned sizes only, and keep the library's prologues.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.tools.tensor_descriptor import TensorDescriptor

from opt_fuse import kernels
from opt_fuse.targets.gpus import Gpu

ROWS, COLUMNS = tl.constexpr(16), tl.constexpr(64)


@triton.jit
def _nibbles_by_magic(words):
    """Each word as eight bf16, in the order 0 4 2 6 1 5 3 7. 0x4300 | code is 128 + code."""
    shifted = tl.join(tl.join(words, words >> 4), tl.join(words >> 8, words >> 12))
    low, high = tl.inline_asm_elementwise(
        "{ .reg .b32 t; lop3.b32 t, $2, 0xf000f, 0x43004300, 0xea; mov.b32 {$0, $1}, t; }",
        "=h,=h,r",
        [shifted],
        (tl.bfloat16, tl.bfloat16),
        is_pure=True,
        pack=1,
    )
    return tl.join(low, high) - 136.0


@triton.jit
def _nibbles_by_conversion(words):
    even, odd = words & 0x0F0F0F0F, words >> 4 & 0x0F0F0F0F
    codes = tl.join(even[:, :, None] >> 8 * tl.arange(0, 4), odd[:, :, None] >> 8 * tl.arange(0, 4))
    floats = (codes & 255).to(tl.float32) - 8.0
    return (floats.to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _store_part(parts, total, m, n, M, N: tl.constexpr):
    at = (tl.program_id(1) * M + m[None, :]) * N + n[:, None]
    tl.store(parts + at, total, m[None, :] < M)


@triton.jit
def int4_kernel(
    x, packed, scales, parts, M, N: tl.constexpr, K: tl.constexpr, STEPS: tl.constexpr,
    GROUPS: tl.constexpr, STAGES: tl.constexpr, MAGIC: tl.constexpr,
):  # fmt: skip
    n, m = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, ROWS)
    packed = packed.to(tl.pointer_type(tl.int32)) + n[:, None] * (K // 8) + tl.arange(0, 16)
    x += m[:, None] * K + tl.arange(0, 128)
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    for step in tl.range(STEPS, num_stages=STAGES, loop_unroll_factor=GROUPS):
        group = tl.program_id(1) * STEPS + step
        words, tokens = tl.load(packed + group * 16), tl.load(x + group * 128, m[:, None] < M, 0.0)
        if MAGIC:  # Each of a row's four threads multiplies four whole words.
            weights = tl.reshape(_nibbles_by_magic(words), (COLUMNS, 4, 4, 2, 2, 2))
            weights = tl.permute(weights, (0, 2, 4, 3, 1, 5))
            tokens = tl.permute(tl.reshape(tokens, (ROWS, 4, 4, 2, 4)), (0, 2, 4, 1, 3))
        else:
            weights = _nibbles_by_conversion(words)
        product = tl.dot(tl.reshape(weights, (COLUMNS, 128)), tl.reshape(tokens, (ROWS, 128)).T)
        total += product * tl.load(scales + n * (K // 128) + group)[:, None]
    _store_part(parts, total, m, n, M, N)


@triton.jit
def blocks_kernel(
    x, x_scales, weights, scales, parts, M, N: tl.constexpr, K: tl.constexpr, STEPS: tl.constexpr,
    GROUPS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    n, m = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, ROWS)
    weights += n[:, None] * K + tl.arange(0, 128)
    x += m[:, None] * K + tl.arange(0, 128)
    scales += tl.program_id(0) * COLUMNS // 128 * (K // 128)
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    for step in tl.range(STEPS, num_stages=STAGES, loop_unroll_factor=GROUPS):
        group = tl.program_id(1) * STEPS + step
        tokens = tl.load(x + group * 128, m[:, None] < M, 0.0)
        scale = tl.load(x_scales + m * (K // 128) + group, m < M, 0.0) * tl.load(scales + group)
        total += tl.dot(tl.load(weights + group * 128), tokens.T) * scale[None, :]
    _store_part(parts, total, m, n, M, N)


@triton.jit
def add_parts_kernel(parts, out, size, PARTS: tl.constexpr):
    at = tl.program_id(0) * 512 + tl.arange(0, 512)
    total = tl.zeros((512,), tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(parts + part * size + at, at < size)
    tl.store(out + at, total, at < size)


def _by_groups(kernel, operands, n: int, k: int, gpu: Gpu, **constants) -> torch.Tensor:
    """Split K until each core has about two programs."""
    is_amd, m, groups, parts = gpu.arch.backend == "hip", len(operands[0]), k // 128, 1
    unrolled = min(4 if is_amd else 2, groups)
    while n // 64 * parts < 1.5 * gpu.cores and groups % (2 * parts * unrolled) == 0:
        parts *= 2
    out = operands[0].new_empty((m, n), dtype=torch.bfloat16)
    sums = out if parts == 1 else out.new_empty((parts, m, n), dtype=torch.float32)
    stages = 2 if is_amd else 5
    sizes = m, n, k, groups // parts, unrolled, stages
    kernel[n // 64, parts](*operands, sums, *sizes, num_stages=stages, **constants)
    if parts > 1:
        add_parts_kernel[(triton.cdiv(m * n, 512),)](sums, out, m * n, parts)
    return out


def w4a16(x, gain, packed, scales, gpu: Gpu) -> torch.Tensor:
    operands, magic = (kernels.rms_norm(x, gain), packed, scales), gpu.arch.backend == "cuda"
    return _by_groups(int4_kernel, operands, len(packed), x.shape[1], gpu, MAGIC=magic)


def block_fp8(x, weights, scales, gpu: Gpu) -> torch.Tensor:
    codes = kernels.quantize_fp8_blockwise(x, dtype=weights.dtype)
    return _by_groups(blocks_kernel, (*codes, weights, scales), *weights.shape, gpu)


@tl.core.extern
def _byte_dots(*operands, _semantic=None):
    """AMD's has a fourth operand, which would make it saturate."""
    symbol = "llvm.amdgcn.sdot4" if len(operands) == 4 else "llvm.nvvm.idp4a.s.s"
    table = {tuple(each.dtype for each in operands): (symbol, tl.int32)}
    return tl.core.extern_elementwise("", "", list(operands), table, True, _semantic=_semantic)


@triton.jit
def int8_row_kernel(
    x, weights, scales, out, K: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    OVERLAPS: tl.constexpr, AMD: tl.constexpr,
):  # fmt: skip
    """One row. All of a program's weights are in flight while it quantizes."""
    n, k = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    if OVERLAPS:
        gdc_wait()
        gdc_launch_dependents()
    word = tl.arange(0, BLOCK_K // 4)[None, :]
    weights = weights.to(tl.pointer_type(tl.int32)) + n[:, None] * (K // 4) + word
    tile, column_scales = tl.load(weights, word < K // 4, 0), tl.load(scales + n)
    row = tl.load(x + k, k < K, 0.0).to(tl.float32)
    scale = (tl.max(tl.abs(row)) / 127.0).to(x.dtype.element_ty).to(tl.float32)
    scale = tl.where(scale == 0, 1.0, scale)
    quotients = tl.div_rn(row, scale).to(x.dtype.element_ty).to(tl.float32)
    codes = tl.clamp(libdevice.nearbyint(quotients), -127.0, 127.0).to(tl.int32)
    codes = tl.sum(tl.reshape((codes & 255) << k % 4 * 8, (BLOCK_K // 4, 4)), 1)
    codes, zeros = tl.broadcast_to(codes[None, :], tile.shape), tl.zeros_like(tile)
    sums = _byte_dots(tile, codes, zeros, zeros != 0) if AMD else _byte_dots(tile, codes, zeros)
    tl.store(out + n, tl.sum(sums, 1).to(tl.float32) * scale * column_scales)


def w8a8(x, weights, scales, gpu: Gpu) -> torch.Tensor:
    (n, k), overlaps = weights.shape, gpu.arch.dependent_launch
    block_k, out = triton.next_power_of_2(k), x.new_empty(1, n)
    block_n = min(16, 2**16 // block_k)
    options = {"num_warps": 8} | ({"launch_pdl": True} if overlaps else {})
    constants = k, block_n, block_k, overlaps, gpu.arch.backend == "hip"
    int8_row_kernel[(n // block_n,)](x, weights, scales, out, *constants, **options)
    return out


@triton.jit
def persistent_kernel(
    x, x_scales, weights, scales, out, M, N: tl.constexpr, K: tl.constexpr, TERMS: tl.constexpr
):
    across: tl.constexpr = (N + 127) // 128
    for tile in tl.range(tl.program_id(0), M // 128 * across, tl.num_programs(0), flatten=True):
        row, column = (tile // (8 * across) * 8 + tile % 8) * 128, tile // 8 % across * 128
        total = tl.zeros((128, 128), tl.float32)
        for start in range(0, K, 128):
            left, right = x.load([row, start]), weights.load([column, start])
            total = tl.dot(left, right.T, total, max_num_imprecise_acc=TERMS)
        n = column + tl.arange(0, 128)
        total *= tl.load(x_scales + row + tl.arange(0, 128))[:, None]
        total *= tl.load(scales + n, n < N)[None, :]
        out.store([row, column], total.to(tl.bfloat16))


@triton.jit
def tiled_kernel(x, x_scales, weights, scales, out, N: tl.constexpr, K: tl.constexpr):
    m, n = tl.program_id(0) * 128 + tl.arange(0, 128), tl.program_id(1) * 128 + tl.arange(0, 128)
    x += m[:, None] * K + tl.arange(0, 128)
    weights += (n % N)[:, None] * K + tl.arange(0, 128)
    total = tl.zeros((128, 128), tl.float32)
    for start in range(0, K, 128):
        total = tl.dot(tl.load(x + start), tl.load(weights + start).T, total)
    total = total * tl.load(x_scales + m)[:, None] * tl.load(scales + n % N)[None, :]
    tl.store(out + m[:, None] * N + n, total, n[None, :] < N)


def row_fp8(x, weights, scales, gpu: Gpu) -> torch.Tensor:
    """M is a multiple of 1024."""
    (m, k), n = x.shape, len(weights)
    (codes, x_scales), out = kernels.quantize_fp8_rowwise(x, weights.dtype), x.new_empty(m, n)
    if not gpu.arch.descriptors:
        tiled_kernel[m // 128, triton.cdiv(n, 128)](codes, x_scales, weights, scales, out, n, k)
        return out
    left, right, result = (
        TensorDescriptor.from_tensor(t, [128, 128]) for t in (codes, weights, out)
    )
    terms = min(gpu.arch.imprecise_fp8_terms, 128)
    persistent_kernel[(gpu.cores,)](
        left, x_scales, right, scales, result, m, n, k, terms, num_warps=8, num_stages=4
    )
    return out


PEERS = {"w4a16": w4a16, "block-fp8": block_fp8, "w8a8": w8a8, "row-fp8": row_fp8}

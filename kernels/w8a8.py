"""A w8a8 linear layer as three ordinary Triton kernels: quantize, multiply, scale back.

Activations are bf16 or f16, and are quantized by rows as they arrive. Weights are int8, with a row
and a scale for each output feature. Nothing here knows about fusion.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from __future__ import annotations

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def quantize_kernel(x_ptr, q_ptr, scale_ptr, K, stride_m, stride_k, BLOCK_K: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    x_ptr += row * stride_m
    q_ptr += row * K
    dtype = x_ptr.dtype.element_ty

    largest = tl.zeros([BLOCK_K], tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        x = tl.load(x_ptr + k * stride_k, mask=k < K, other=0.0)
        largest = tl.maximum(largest, tl.abs(x.to(tl.float32)))
    scale = (tl.max(largest, 0) / 127.0).to(dtype)
    scale = tl.where(scale == 0, 1.0, scale).to(dtype)
    tl.store(scale_ptr + row, scale)

    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        x = tl.load(x_ptr + k * stride_k, mask=k < K, other=0.0)
        quotient = (x / scale).to(dtype)
        # Half to even. AMD's libdevice has no `rint` in Triton 3.6.
        code = libdevice.nearbyint(quotient.to(tl.float32))
        code = tl.minimum(tl.maximum(code, -127.0), 127.0)
        tl.store(q_ptr + k, code.to(tl.int8), mask=k < K)


@triton.jit
def matmul_kernel(
    a_ptr,
    b_ptr,
    c_ptr,
    M,
    N,
    K,
    stride_am,
    stride_ak,
    stride_bn,
    stride_bk,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr,
):
    # Programs go down GROUP_M rows of tiles before they move right, to share weights in L2.
    in_group = GROUP_M * tl.cdiv(N, BLOCK_N)
    first_m = tl.program_id(0) // in_group * GROUP_M
    height = tl.minimum(tl.cdiv(M, BLOCK_M) - first_m, GROUP_M)
    place = tl.program_id(0) % in_group
    m = (first_m + place % height).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    n = (place // height).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tl.arange(0, BLOCK_K)

    a_ptrs = a_ptr + m[:, None] * stride_am + k[None, :] * stride_ak
    b_ptrs = b_ptr + n[None, :] * stride_bn + k[:, None] * stride_bk
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.int32)
    for start in range(0, K, BLOCK_K):
        a = tl.load(a_ptrs, mask=(m[:, None] < M) & (k[None, :] < K - start), other=0)
        b = tl.load(b_ptrs, mask=(n[None, :] < N) & (k[:, None] < K - start), other=0)
        total = tl.dot(a, b, total, out_dtype=tl.int32)
        a_ptrs += BLOCK_K * stride_ak
        b_ptrs += BLOCK_K * stride_bk
    tl.store(c_ptr + m[:, None] * N + n[None, :], total, mask=(m[:, None] < M) & (n[None, :] < N))


@triton.jit
def dequantize_kernel(c_ptr, x_scale_ptr, w_scale_ptr, bias_ptr, y_ptr, N, BLOCK_N: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    product = tl.load(c_ptr + row * N + n, mask=n < N, other=0)
    x_scale = tl.load(x_scale_ptr + row)
    w_scale = tl.load(w_scale_ptr + n, mask=n < N, other=0.0)
    y = product.to(tl.float32) * x_scale.to(tl.float32) * w_scale.to(tl.float32)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + n, mask=n < N, other=0.0).to(tl.float32)
    tl.store(y_ptr + row * N + n, y.to(y_ptr.dtype.element_ty), mask=n < N)


def quantize(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The int8 codes of `x[M, K]`, and a scale in its type for each row: 1 for a row of zeros."""
    if x.ndim != 2 or x.dtype not in (torch.bfloat16, torch.float16):
        raise ValueError(f"expected a bfloat16 or float16 matrix, not {x.dtype}{list(x.shape)}")
    m, k = x.shape
    codes = torch.empty((m, k), dtype=torch.int8, device=x.device)
    scales = torch.empty(m, dtype=x.dtype, device=x.device)
    block = min(triton.next_power_of_2(max(k, 1)), 2048)
    quantize_kernel[(m,)](x, codes, scales, k, *x.stride(), BLOCK_K=block)
    return codes, scales


def matmul(a: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    """`a[M, K] @ w[N, K].T`, from int8 to int32."""
    (m, k), n = a.shape, w.shape[0]
    if w.shape != (n, k) or not a.dtype == w.dtype == torch.int8:
        raise ValueError(f"expected int8 weights of shape [N, {k}], not {w.dtype}{list(w.shape)}")
    product = torch.empty((m, n), dtype=torch.int32, device=a.device)
    block_m, block_n, block_k = (16, 32, 256) if m <= 16 else (64, 64, 128)
    if m > 256:
        block_m = block_n = 128
    grid = (triton.cdiv(m, block_m) * triton.cdiv(n, block_n),)
    matmul_kernel[grid](
        a, w, product, m, n, k, *a.stride(), *w.stride(), block_m, block_n, block_k, GROUP_M=8
    )
    return product


def dequantize(
    product: torch.Tensor,
    x_scale: torch.Tensor,
    w_scale: torch.Tensor,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """`product * x_scale[:, None] * w_scale + bias` in float32, rounded to `x_scale`'s type."""
    m, n = product.shape
    if w_scale.shape != (n,) or (bias is not None and bias.shape != (n,)):
        raise ValueError(f"expected {n} weight scales and as many biases, one for each feature")
    y = torch.empty((m, n), dtype=x_scale.dtype, device=product.device)
    block = min(triton.next_power_of_2(max(n, 1)), 1024)
    dequantize_kernel[m, triton.cdiv(n, block)](
        product.contiguous(),
        x_scale.contiguous(),
        w_scale.contiguous(),
        None if bias is None else bias.contiguous(),
        y,
        n,
        BLOCK_N=block,
        enable_fp_fusion=bias is None,  # An FMA would make the bits depend on the compiler.
    )
    return y


def linear(
    x: torch.Tensor, w: torch.Tensor, w_scale: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """`x[M, K] @ (w[N, K] * w_scale[:, None]).T + bias`, with `x` quantized: three launches."""
    codes, x_scale = quantize(x)
    return dequantize(matmul(codes, w), x_scale, w_scale, bias)


def quantize_weights(weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """int8 codes and float32 scales for `weights[N, K]`, in plain torch, to be done once."""
    scales = weights.float().abs().amax(dim=1) / 127
    scales = torch.where(scales == 0, 1.0, scales)
    codes = torch.round(weights.float() / scales[:, None]).to(torch.int8)
    return codes.contiguous(), scales

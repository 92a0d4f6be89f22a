"""GEMV kernels as authors write them, with sums and no dot, each with the value that it must give.

The data are small integers and powers of two, so every order of addition gives the same bits.
"""

import torch
import triton
import triton.language as tl

from few_rows import integers
from launch_kernels import scale


@triton.jit
def gemv_kernel(
    x,
    weights,
    scales,
    out,
    N: tl.constexpr,
    K: tl.constexpr,
    stride_n,
    stride_k,
    BITS: tl.constexpr,
    CHUNK: tl.constexpr,
    ATOMIC: tl.constexpr,
):
    """A program takes one chunk of K and adds it atomically, or else it takes them all."""
    n, row = tl.program_id(0) * 32 + tl.arange(0, 32)[None, :], tl.program_id(2)
    each: tl.constexpr = weights.dtype.element_ty.primitive_bitwidth // BITS
    total = tl.zeros((CHUNK, 32), tl.float32)
    for trip in range(1 if ATOMIC else tl.cdiv(K, CHUNK)):
        k = (trip + tl.program_id(1)) * CHUNK + tl.arange(0, CHUNK)[:, None]
        codes = tl.load(weights + n * stride_n + k // each * stride_k, (n < N) & (k < K), 0)
        if each > 1:
            codes = codes >> k % each * BITS & (1 << BITS) - 1
        scaled = codes.to(x.dtype.element_ty) * tl.load(
            scales + k // 64 * N + n, (n < N) & (k < K), 0
        )
        total += tl.load(x + row * K + k, k < K, 0).to(tl.float32) * scaled.to(tl.float32)
    if ATOMIC:
        tl.atomic_add(out + row * N + n, tl.sum(total, 0, keep_dims=True), n < N, sem="relaxed")
    else:
        tl.store(out + row * N + n, tl.sum(total, 0, keep_dims=True), n < N)


@triton.jit
def _less_its_maximum(x, out, K: tl.constexpr, BLOCK: tl.constexpr):
    k = tl.arange(0, BLOCK)
    values = tl.load(x + tl.program_id(0) * K + k, k < K, -99)
    tl.store(out + tl.program_id(0) * K + k, values - tl.max(values).to(values.dtype), k < K)


def between(m, n, k, dtype, bits, chunk, atomic):
    """A row's maximum before a GEMV and a map after it: the function, its arguments, its result.

    Bytes are contiguous along K. Narrower codes are packed in words, contiguous along N.
    """
    x, scales = integers(m, k), 2.0 ** integers(triton.cdiv(k, 64), n, low=-1, high=1)
    if bits == 8:
        codes = integers(n, k, low=-127, high=127)
        weights = codes.to(torch.int8)
    else:
        codes = integers(n, k, low=0, high=2**bits - 1)
        words = (codes.view(n, -1, 32 // bits) << torch.arange(0, 32, bits)).sum(2)
        weights = words.to(torch.int32).t().contiguous().t()

    def layer(x, weights, scales):
        shifted = torch.empty_like(x)
        _less_its_maximum[(m,)](x, shifted, k, triton.next_power_of_2(k))
        out = (torch.zeros if atomic else torch.empty)(m, n, device=x.device)
        grid = triton.cdiv(n, 32), triton.cdiv(k, chunk) if atomic else 1, m
        sizes = n, k, *weights.stride(), bits, chunk, atomic
        gemv_kernel[grid](shifted, weights, scales, out, *sizes)
        return scale(out.view(-1))

    matrix = codes.double() * scales.t().repeat_interleave(64, 1)[:, :k]
    expected = 2 * (x - x.amax(1, keepdim=True)).double() @ matrix.T
    return layer, (x.to(dtype), weights, scales.to(dtype)), expected.float().view(-1)


CASES = {
    "bytes": (1, 260, 600, torch.float16, 8, 64, False),
    "bytes-in-chunks": (1, 256, 576, torch.bfloat16, 8, 16, True),
    "nibbles": (1, 272, 704, torch.float16, 4, 64, False),
    "nibbles-in-words": (1, 259, 320, torch.bfloat16, 4, 8, True),
    "pairs-of-bits-in-chunks": (1, 256, 384, torch.float32, 2, 32, True),
}

"""Matmuls as Triton's users write them. Nothing of opt-fuse touches their code."""

import functools

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

BLOCK_M = BLOCK_N = BLOCK_K = tl.constexpr(64)


@triton.jit
def with_pointers(a, b, c, M, N, K, stride_k, stride_n):
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros([BLOCK_M, BLOCK_N], c.dtype.element_ty)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        left = tl.load(a + m * K + k[None, :], (m < M) & (k[None, :] < K), 0.0)
        right = tl.load(b + k[:, None] * stride_k + n * stride_n, (n < N) & (k[:, None] < K), 0.0)
        total = tl.dot(left, right, total, out_dtype=total.dtype)
    tl.store(c + m * N + n, total, (m < M) & (n < N))


@triton.jit
def with_descriptors(a, b, c, K, BLOCK: tl.constexpr, SPECIALIZE: tl.constexpr):
    m, n = tl.program_id(0) * BLOCK, tl.program_id(1) * BLOCK
    total = tl.zeros([BLOCK, BLOCK], c.dtype)
    for k in tl.range(0, K, BLOCK_K, warp_specialize=SPECIALIZE):
        total = tl.dot(a.load([m, k]), b.load([n, k]).T, total, out_dtype=total.dtype)
    c.store([m, n], total)


@triton.jit
def making_descriptors(a, b, c, M, N, K, BLOCK: tl.constexpr, SPECIALIZE: tl.constexpr):
    with_descriptors(
        tl.make_tensor_descriptor(a, [M, K], [K, 1], [BLOCK, BLOCK_K]),
        tl.make_tensor_descriptor(b, [N, K], [K, 1], [BLOCK, BLOCK_K]),
        tl.make_tensor_descriptor(c, [M, N], [N, 1], [BLOCK, BLOCK]),
        K,
        BLOCK,
        SPECIALIZE,
    )


def matmul(a, b, style="pointers", total=None):
    """`a[M, K] @ b[K, N]`. With descriptors, `b` must have unit stride along K."""
    (m, k), n = a.shape, b.shape[1]
    total = total or (torch.float32 if a.is_floating_point() else torch.int32)
    c = torch.empty(m, n, dtype=total, device=a.device)
    block = 128 if style == "specialized warps" else 64
    grid = triton.cdiv(m, block), triton.cdiv(n, block)
    if style == "pointers":
        with_pointers[grid](a, b, c, m, n, k, *b.stride())
    elif style == "host descriptors":
        descriptors = (TensorDescriptor.from_tensor(each, [64, 64]) for each in (a, b.T, c))
        with_descriptors[grid](*descriptors, k, block, False)
    else:
        triton.set_allocator(functools.partial(_allocate, a.device))
        making_descriptors[grid](a, b, c, m, n, k, block, style == "specialized warps")
    return c


def _allocate(device, size, alignment, stream):
    spare = torch.empty(size + alignment, dtype=torch.int8, device=device)
    return spare[-spare.data_ptr() % alignment :]


def operands(dtype, m=100, n=80, k=336, seed=0):
    """Whole numbers, so that the product is exact in any order. `b` has unit stride along K."""
    generator, limit = torch.Generator().manual_seed(seed), 128 if dtype == torch.int8 else 4
    a, b = (torch.randint(-limit, limit, (rows, k), generator=generator) for rows in (m, n))
    return a.to(dtype), b.to(dtype).T


def product(a, b):
    return a.double() @ b.double()

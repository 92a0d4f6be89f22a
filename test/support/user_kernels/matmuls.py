"""One int8 matmul, written in many ways. Each takes M by K and K by N, and returns i32."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

TILE = tl.constexpr(32)


def _sizes(a, b):
    """The output, the number of tiles each way, and M, N, K and the operands' strides."""
    (m, k), n = a.shape[-2:], b.shape[-1]
    c = a.new_empty(*a.shape[:-1], n, dtype=torch.int32)
    return (
        c,
        (triton.cdiv(m, 32), triton.cdiv(n, 32)),
        (m, n, k, *a.stride()[-2:], *b.stride()[-2:]),
    )


@triton.jit
def _lanes(tile):
    return tile * TILE + tl.arange(0, TILE)


@triton.jit
def _step(A, B, m, n, k, M, N, K, sam, sak, sbk, sbn):
    a = tl.load(A + m[:, None] * sam + k[None, :] * sak, (m[:, None] < M) & (k[None, :] < K), 0.0)
    b = tl.load(B + k[:, None] * sbk + n[None, :] * sbn, (k[:, None] < K) & (n[None, :] < N), 0.0)
    return tl.dot(a, b)


@triton.jit
def _put(C, m, n, M, N, tile):
    tl.store(C + m[:, None] * N + n[None, :], tile, (m[:, None] < M) & (n[None, :] < N))


@triton.jit
def _plain(A, B, C, M, N, K, sam, sak, sbk, sbn):
    m, n = _lanes(tl.program_id(0)), _lanes(tl.program_id(1))
    total = tl.zeros((TILE, TILE), C.dtype.element_ty)
    for step in range(tl.cdiv(K, TILE)):
        total += _step(A, B, m, n, _lanes(step), M, N, K, sam, sak, sbk, sbn)
    _put(C, m, n, M, N, total)


def plain(a, b, c=None):
    """Also multiplies floats, into f32."""
    out, grid, sizes = _sizes(a, b)
    if c is None:
        c = torch.empty_like(out, dtype=torch.float32) if a.is_floating_point() else out
    _plain[grid](a, b, c, *sizes)
    return c


@triton.autotune([triton.Config({"GROUP": 2}), triton.Config({"GROUP": 8})], key=["M"])
@triton.heuristics({"EVEN_K": lambda args: args["K"] % 32 == 0})
@triton.jit
def _swizzled(A, B, C, M, N, K, sam, sak, sbk, sbn, GROUP: tl.constexpr, EVEN_K: tl.constexpr):
    tl.assume(sam > 0)
    band, inside = tl.program_id(0) // (GROUP * tl.cdiv(N, TILE)), GROUP * tl.cdiv(N, TILE)
    height = min(tl.cdiv(M, TILE) - band * GROUP, GROUP)
    m = _lanes(band * GROUP + tl.program_id(0) % inside % height)
    n = _lanes(tl.program_id(0) % inside // height)
    k = tl.arange(0, TILE)
    left = (
        A + tl.max_contiguous(tl.multiple_of(m % M, TILE), TILE)[:, None] * sam + k[None, :] * sak
    )
    right = (
        B + k[:, None] * sbk + tl.max_contiguous(tl.multiple_of(n % N, TILE), TILE)[None, :] * sbn
    )
    total = tl.zeros((TILE, TILE), tl.int32)
    for remaining in range(K, 0, -TILE):
        if EVEN_K:
            a, b = tl.load(left), tl.load(right)
        else:
            a, b = tl.load(left, k[None, :] < remaining), tl.load(right, k[:, None] < remaining)
        total = tl.dot(a, b, total, out_dtype=tl.int32)
        left += TILE * sak
        right += TILE * sbk
    _put(C, m, n, M, N, total)


def swizzled(a, b):
    """Autotuned, grouped order, `% M`, hints that may be false, carried pointers, and EVEN_K."""
    c, (down, across), sizes = _sizes(a, b)
    _swizzled[(down * across,)](a, b, c, *sizes)
    return c


@triton.jit
def _carried_mask(A, B, C, M, N, K, sam, sak, sbk, sbn):
    m, n, k = _lanes(tl.program_id(1)), _lanes(tl.program_id(0)), tl.arange(0, TILE)
    left_mask = (m[:, None] < M) & (k[None, :] < K)
    right_mask = (n[:, None] < N) & (k[None, :] < K)
    total = tl.zeros((TILE, TILE), tl.int32)
    for _ in range(0, K, TILE):
        a = tl.load(A + m[:, None] * sam + k[None, :] * sak, left_mask)
        b = tl.load(B + n[:, None] * sbn + k[None, :] * sbk, right_mask)
        total += tl.dot(a, tl.trans(b))
        k += TILE
        left_mask &= k[None, :] < K
        right_mask &= k[None, :] < K
    _put(C, m, n, M, N, total)


def carried_mask(a, b):
    c, grid, sizes = _sizes(a, b)
    _carried_mask[grid[::-1]](a, b, c, *sizes)
    return c


@triton.jit
def _peeled(A, B, C, M, N, K, sam, sak, sbk, sbn):
    m, n = _lanes(tl.program_id(0)), _lanes(tl.program_id(1))
    total = tl.zeros((TILE, TILE), tl.int32)
    for step in range(K // TILE):
        k = _lanes(step)
        a = tl.load(A + (m % M)[:, None] * sam + k[None, :] * sak)
        total += tl.dot(a, tl.load(B + k[:, None] * sbk + (n % N)[None, :] * sbn))
    if K % TILE != 0:
        total += _step(A, B, m, n, _lanes(K // TILE), M, N, K, sam, sak, sbk, sbn)
    _put(C, m, n, M, N, total)


def peeled_tail(a, b):
    """Whole steps with no mask, then the ragged one behind a run-time branch."""
    c, grid, sizes = _sizes(a, b)
    _peeled[grid](a, b, c, *sizes)
    return c


@triton.jit
def _backwards(A, B, C, M, N, K, sam, sak, sbk, sbn):
    if (tl.program_id(0) * TILE < M) and (tl.program_id(1) * TILE < N):
        m, n = _lanes(tl.program_id(0).to(tl.int64)), _lanes(tl.program_id(1).to(tl.int64))
        total = tl.zeros((TILE, TILE), tl.int32)
        for step in range(tl.cdiv(K, TILE) - 1, -1, -1):
            total += _step(A, B, m, n, _lanes(step), M, N, K, sam, sak, sbk, sbn)
        _put(C, m, n, M, N, total)


def backwards(a, b):
    """A reversed K loop and 64-bit offsets, guarded on an over-sized grid."""
    c, (down, across), sizes = _sizes(a, b)
    _backwards[(down + 2, across + 1)](a, b, c, *sizes)
    return c


@triton.jit
def _persistent(A, B, C, M, N, K, sam, sak, sbk, sbn):
    across = tl.cdiv(N, TILE)
    for tile in range(tl.program_id(0), tl.cdiv(M, TILE) * across, tl.num_programs(0)):
        m, n = _lanes(tile // across), _lanes(tile % across)
        total = tl.zeros((TILE, TILE), tl.int32)
        for step in range(tl.cdiv(K, TILE)):
            total += _step(A, B, m, n, _lanes(step), M, N, K, sam, sak, sbk, sbn)
        _put(C, m, n, M, N, total)


def persistent(a, b):
    c, _, sizes = _sizes(a, b)
    _persistent[(3,)](a, b, c, *sizes)
    return c


@triton.jit
def _split(A, B, C, M, N, K, sam, sak, sbk, sbn, SPLITS: tl.constexpr, ATOMIC: tl.constexpr):
    m, n = _lanes(tl.program_id(0)), _lanes(tl.program_id(1))
    total = tl.zeros((TILE, TILE), tl.int32)
    for step in range(tl.program_id(2), tl.cdiv(K, TILE), SPLITS):
        total += _step(A, B, m, n, _lanes(step), M, N, K, sam, sak, sbk, sbn)
    if ATOMIC:
        tl.atomic_add(C + m[:, None] * N + n[None, :], total, (m[:, None] < M) & (n[None, :] < N))
    else:
        _put(C + tl.program_id(2) * M * N, m, n, M, N, total)


@triton.jit
def _add_splits(P, C, count, SPLITS: tl.constexpr):
    i = _lanes(tl.program_id(0))
    total = tl.zeros((TILE,), tl.int32)
    for split in range(SPLITS):
        total += tl.load(P + split * count + i, i < count)
    tl.store(C + i, total, i < count)


def split_by_atomics(a, b):
    c, grid, sizes = _sizes(a, b)
    _split[(*grid, 3)](a, b, c.zero_(), *sizes, 3, True)
    return c


def split_by_second_kernel(a, b):
    c, grid, sizes = _sizes(a, b)
    parts = c.new_empty(3, *c.shape)
    _split[(*grid, 3)](a, b, parts, *sizes, 3, False)
    _add_splits[(triton.cdiv(c.numel(), 32),)](parts, c, c.numel(), 3)
    return c


@triton.jit
def _block_pointers(A, B, C, M, N, K, sam, sak, sbk, sbn):
    top, left = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    a = tl.make_block_ptr(A, (M, K), (sam, sak), (top, 0), (TILE, TILE), (1, 0))
    b = tl.make_block_ptr(B, (K, N), (sbk, sbn), (0, left), (TILE, TILE), (0, 1))
    total = tl.zeros((TILE, TILE), tl.int32)
    for _ in range(0, K, TILE):
        x = tl.load(a, boundary_check=(0, 1), padding_option="zero")
        total += tl.dot(x, tl.load(b, boundary_check=(0, 1), padding_option="zero"))
        a, b = tl.advance(a, (0, TILE)), tl.advance(b, (TILE, 0))
    c = tl.make_block_ptr(C, (M, N), (N, 1), (top, left), (TILE, TILE), (1, 0))
    tl.store(c, total, boundary_check=(0, 1))


def block_pointers(a, b):
    c, grid, sizes = _sizes(a, b)
    _block_pointers[grid](a, b, c, *sizes)
    return c


@triton.jit
def _without_dot(A, B, C, M, N, K, sam, sak, sbk, sbn):
    n = _lanes(tl.program_id(1))
    total = tl.zeros((TILE, TILE), tl.int32)
    for step in range(tl.cdiv(K, TILE)):
        k = _lanes(step)
        a = tl.load(A + tl.program_id(0) * sam + k * sak, k < K, 0).to(tl.int32)
        b = tl.load(B + k[:, None] * sbk + n[None, :] * sbn, (k[:, None] < K) & (n[None, :] < N), 0)
        total += a[:, None] * b.to(tl.int32)
    tl.store(C + tl.program_id(0) * N + n, tl.sum(total, 0), n < N)


def vector_by_matrix(a, b):
    """As decode kernels do it: a row at a time, with a multiply and a sum."""
    c, (_, across), sizes = _sizes(a, b)
    _without_dot[(len(a), across)](a, b, c, *sizes)
    return c


STYLES = [
    *(plain, swizzled, carried_mask, peeled_tail, backwards, persistent, split_by_atomics),
    *(split_by_second_kernel, block_pointers, vector_by_matrix),
]


@triton.jit
def _descriptors(a, b, c, K):
    top, left = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    total = tl.zeros((TILE, TILE), tl.int32)
    for k in range(0, K, TILE):
        total += tl.dot(a.load([top, k]), b.load([left, k]).T)
    c.store([top, left], total)


def host_descriptors(a, b):
    c, grid, _ = _sizes(a, b)
    _descriptors[grid](*(TensorDescriptor.from_tensor(t, [32, 32]) for t in (a, b.t(), c)), len(b))
    return c


@triton.jit
def _make_descriptors(A, B, C, M, N, K):
    a = tl.make_tensor_descriptor(A, [M, K], [K, 1], [TILE, TILE])
    b = tl.make_tensor_descriptor(B, [N, K], [K, 1], [TILE, TILE])
    _descriptors(a, b, tl.make_tensor_descriptor(C, [M, N], [N, 1], [TILE, TILE]), K)


def device_descriptors(a, b):
    c, grid, sizes = _sizes(a, b)
    _make_descriptors[grid](a, b, c, *sizes[:3])
    return c


@triton.jit
def _batched(A, B, C, M, N, K, sam, sak, sbk, sbn, sab, sbb):
    batch = tl.program_id(2)
    _plain(A + batch * sab, B + batch * sbb, C + batch * M * N, M, N, K, sam, sak, sbk, sbn)


def batched(a, b):
    c, grid, sizes = _sizes(a, b)
    _batched[(*grid, len(a))](a, b, c, *sizes, a.stride(0), b.stride(0))
    return c


@triton.jit
def _packed(A, B, Z, C, M, N, K, PER_WORD: tl.constexpr):
    m, n = _lanes(tl.program_id(0)), _lanes(tl.program_id(1))
    zero = tl.load(Z + n % N)
    total = tl.zeros((TILE, TILE), tl.int32)
    for step in range(tl.cdiv(K, TILE)):
        k = _lanes(step)
        a = tl.load(A + (m % M)[:, None] * K + k[None, :], k[None, :] < K, 0)
        words = tl.load(B + (k // PER_WORD)[:, None] * N + (n % N)[None, :], k[:, None] < K)
        b = ((words >> (k % PER_WORD * 4)[:, None]) & 15) - zero[None, :]
        total += tl.dot(a, b.to(tl.int8))
    _put(C, m, n, M, N, total)


def packed_int4(a, words, zero_points):
    """Each word holds consecutive rows, the first in its low bits."""
    c, grid, sizes = _sizes(a, words)
    _packed[grid](a, words, zero_points, c, *sizes[:3], 2 * words.itemsize)
    return c


@triton.jit
def _group_scaled(A, B, S, T, C, M, N, K, sam, sak, sbk, sbn, GROUP: tl.constexpr):
    m, n = _lanes(tl.program_id(0)), _lanes(tl.program_id(1))
    total = tl.zeros((TILE, TILE), tl.float32)
    for step in range(K // TILE):
        group = step * TILE // GROUP
        part = _step(A, B, m, n, _lanes(step), M, N, K, sam, sak, sbk, sbn).to(tl.float32)
        # With no mask, the lanes past the edge read outside both buffers. No store sees them.
        total += part * tl.load(S + m * (K // GROUP) + group)[:, None] * tl.load(T + group * N + n)
    _put(C, m, n, M, N, total)


def group_scaled(a, b, a_scale, b_scale):
    c, grid, sizes = _sizes(a, b)
    c = torch.empty_like(c, dtype=torch.float32)
    _group_scaled[grid](a, b, a_scale, b_scale, c, *sizes, a.shape[1] // a_scale.shape[1])
    return c


@triton.jit
def _microscaled(A, S, B, T, C, M, N, K, FORMAT: tl.constexpr, PER_BYTE: tl.constexpr):
    m, n = _lanes(tl.program_id(0)), _lanes(tl.program_id(1))
    total = tl.zeros((TILE, TILE), tl.float32)
    for step in range(K // 64):
        k, group = step * 64 + tl.arange(0, 64), step * 2 + tl.arange(0, 2)
        byte = step * (64 // PER_BYTE) + tl.arange(0, 64 // PER_BYTE)
        a = tl.load(A + m[:, None] * K + k[None, :], m[:, None] < M, 0.0)
        a_scale = tl.load(S + (m % M)[:, None] * (K // 32) + group[None, :])
        b = tl.load(B + (n % N)[None, :] * (K // PER_BYTE) + byte[:, None])
        b_scale = tl.load(T + (n % N)[:, None] * (K // 32) + group[None, :])
        total = tl.dot_scaled(a, a_scale, "e4m3", b, b_scale, FORMAT, total)
    _put(C, m, n, M, N, total)


def microscaled(a, a_scale, b, b_scale, b_format):
    """mxfp8 times N by K weights in any MX format."""
    c, grid, sizes = _sizes(a, b.t())
    c = torch.empty_like(c, dtype=torch.float32)
    _microscaled[grid](a, a_scale, b, b_scale, c, *sizes[:3], b_format, 1 + (b_format == "e2m1"))
    return c

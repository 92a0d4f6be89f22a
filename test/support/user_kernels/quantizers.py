"""One row-wise int8 quantizer, written in many ways. Each returns codes and f32 scales."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice


def _buffers(x):
    return x.new_empty(x.shape, dtype=torch.int8), x.new_empty(x.shape[0], dtype=torch.float32)


@triton.jit
def scale_of(peak):
    return tl.maximum(peak, 1e-6) / 127.0


@triton.jit
def encode(x, scale):
    return libdevice.nearbyint(x.to(tl.float32) / scale).to(tl.int8)


@triton.jit
def _whole_row(X, Q, S, K, stride_m, stride_k, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    k = tl.arange(0, BLOCK)
    x = tl.load(X + row * stride_m + k * stride_k, mask=k < K).to(tl.float32)
    scale = scale_of(tl.max(tl.abs(x)))
    tl.store(Q + row * K + k, encode(x, scale), mask=k < K)
    tl.store(S + row, scale)


def whole_row(x, q=None, scale=None):
    """One block a row, 64-bit offsets, run-time strides, and a masked load without `other`."""
    q, scale = _buffers(x) if q is None else (q, scale)
    _whole_row[(len(x),)](x, q, scale, x.shape[1], *x.stride(), triton.next_power_of_2(x.shape[1]))
    return q, scale


@triton.jit
def _carried(X, Q, S, K, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    source = X + tl.program_id(0) * K + lanes
    peaks = tl.zeros([BLOCK], tl.float32)
    for left in range(K, 0, -BLOCK):
        peaks = tl.maximum(peaks, tl.abs(tl.load(source, lanes < left, 0.0).to(tl.float32)))
        source += BLOCK
    scale = scale_of(tl.max(peaks, 0))
    tl.store(S + tl.program_id(0), scale)
    # The second pass walks back over the row, which the first left in the cache.
    for start in range((tl.cdiv(K, BLOCK) - 1) * BLOCK, -1, -BLOCK):
        source -= BLOCK
        inside = start + lanes < K
        q = encode(tl.load(source, inside), scale)
        tl.store(Q + tl.program_id(0) * K + start + lanes, q, inside)


def there_and_back(x, block=32):
    """A pointer carried through a counted-down loop, and back through a reversed one."""
    q, scale = _buffers(x)
    _carried[(len(x),)](x, q, scale, x.shape[1], block)
    return q, scale


@triton.jit
def _clamped(X, Q, S, M, K, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    if tl.program_id(0) * ROWS >= M:
        return
    m = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    k = tl.arange(0, BLOCK)
    x = tl.load(X + tl.minimum(m, M - 1)[:, None] * K + tl.minimum(k, K - 1)[None, :])
    scale = scale_of(tl.max(tl.abs(x.to(tl.float32)), 1))
    inside = (m[:, None] < M) & (k[None, :] < K)
    tl.store(Q + m[:, None] * K + k[None, :], encode(x, scale[:, None]), inside)
    tl.store(S + m, scale, m < M)


def clamped(x):
    """Clamped indices, even along the reduction, on an over-sized grid with an early return."""
    q, scale = _buffers(x)
    _clamped[(len(x) // 4 + 5,)](x, q, scale, *x.shape, 4, triton.next_power_of_2(x.shape[1]))
    return q, scale


@triton.jit
def _persistent(X, Q, S, M, K, BLOCK: tl.constexpr):
    k = tl.arange(0, BLOCK)
    for row in tl.range(tl.program_id(0), M, tl.num_programs(0), num_stages=2):
        x = tl.load(X + row * K + k, k < K, other=0.0).to(tl.float32)
        scale = scale_of(tl.maximum(tl.max(x), -tl.min(x)))
        tl.store(Q + row * K + k, encode(x, scale), k < K)
        tl.store(S + row, scale)


def persistent(x):
    q, scale = _buffers(x)
    _persistent[(5,)](x, q, scale, *x.shape, triton.next_power_of_2(x.shape[1]))
    return q, scale


@triton.jit
def _block_pointers(X, Q, S, M, K, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    first = tl.program_id(0) * ROWS
    source = tl.make_block_ptr(X, (M, K), (K, 1), (first, 0), (ROWS, BLOCK), (1, 0))
    x = tl.load(source, boundary_check=(0, 1), padding_option="zero").to(tl.float32)
    scale = scale_of(tl.max(tl.abs(x), 1))
    target = tl.make_block_ptr(Q, (M, K), (K, 1), (first, 0), (ROWS, BLOCK), (1, 0))
    tl.store(target, encode(x, scale[:, None]), boundary_check=(0, 1))
    tl.store(tl.make_block_ptr(S, (M,), (1,), (first,), (ROWS,), (0,)), scale, boundary_check=(0,))


def block_pointers(x):
    q, scale = _buffers(x)
    block = triton.next_power_of_2(x.shape[1])
    _block_pointers[(triton.cdiv(len(x), 8),)](x, q, scale, *x.shape, 8, block)
    return q, scale


@triton.jit
def _partial_peaks(X, P, K, BLOCK: tl.constexpr):
    k = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + tl.program_id(0) * K + k, k < K, other=0.0).to(tl.float32)
    tl.store(P + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), tl.max(tl.abs(x)))


@triton.jit
def _scales_from_peaks(P, S, PARTS: tl.constexpr, BLOCK: tl.constexpr):
    part = tl.arange(0, BLOCK)
    peaks = tl.load(P + tl.program_id(0) * PARTS + part, part < PARTS, other=0.0)
    tl.store(S + tl.program_id(0), scale_of(tl.max(peaks)))


@triton.jit
def _flat(X, Q, S, count, K, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    scale = tl.load(S + i // K, i < count, other=1.0)
    tl.store(Q + i, encode(tl.load(X + i, i < count), scale), i < count)


def two_pass(x, width=64):
    """Partial maxima, their maximum, then a flat kernel that finds its row by division."""
    q, scale = _buffers(x)
    parts = triton.cdiv(x.shape[1], width)
    peaks = x.new_empty(len(x), parts, dtype=torch.float32)
    _partial_peaks[(len(x), parts)](x, peaks, x.shape[1], width)
    _scales_from_peaks[(len(x),)](peaks, scale, parts, triton.next_power_of_2(parts))
    _flat[(triton.cdiv(x.numel(), 256),)](x, q, scale, x.numel(), x.shape[1], 256)
    return q, scale


@triton.jit
def _atomic_peaks(X, P, K, BLOCK: tl.constexpr):
    k = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + tl.program_id(0) * K + k, k < K, other=0.0).to(tl.float32)
    tl.atomic_max(P + tl.program_id(0), tl.max(tl.abs(x)))


def atomic_absmax(x):
    q, scale = _buffers(x)
    peaks = x.new_zeros(len(x), dtype=torch.float32)
    _atomic_peaks[(len(x), triton.cdiv(x.shape[1], 64))](x, peaks, x.shape[1], 64)
    _scales_from_peaks[(len(x),)](peaks, scale, 1, 1)
    _flat[(triton.cdiv(x.numel(), 256),)](x, q, scale, x.numel(), x.shape[1], 256)
    return q, scale


STYLES = [whole_row, there_and_back, clamped, persistent, block_pointers, two_pass, atomic_absmax]


@triton.jit
def _asymmetric(X, Q, S, Z, K, BLOCK: tl.constexpr):
    row, k = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(X + row * K + k, k < K).to(tl.float32)
    low = tl.min(tl.where(k < K, x, float("inf")))
    scale = (tl.max(tl.where(k < K, x, float("-inf"))) - low) / 255.0
    zero = -128 - libdevice.nearbyint(low / scale).to(tl.int32)
    q = tl.minimum(libdevice.nearbyint(x / scale).to(tl.int32) + zero, 127)
    tl.store(Q + row * K + k, q, k < K)
    tl.store(S + row, scale)
    tl.store(Z + row, zero)


def asymmetric(x):
    """Codes, scales and zero points."""
    (q, scale), zero = _buffers(x), x.new_empty(len(x), dtype=torch.int32)
    _asymmetric[(len(x),)](x, q, scale, zero, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return q, scale, zero


@triton.jit
def _unguarded(X, Q, S, K, BLOCK: tl.constexpr):
    row, k = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(X + row * K + k, k < K, other=0.0).to(tl.float32)
    scale = tl.max(tl.abs(x)) / 448.0
    tl.store(Q + row * K + k, x / scale, k < K)
    tl.store(S + row, scale)


def unguarded_fp8(x):
    """Divides zero by zero in a row of zeros."""
    q, scale = torch.empty_like(x, dtype=torch.float8_e4m3fn), _buffers(x)[1]
    _unguarded[(len(x),)](x, q, scale, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return q, scale


@triton.jit
def _groups(X, Q, S, GROUP: tl.constexpr):
    i = tl.program_id(0) * GROUP + tl.arange(0, GROUP)
    x = tl.load(X + i).to(tl.float32)
    scale = scale_of(tl.max(tl.abs(x)))
    tl.store(Q + i, encode(x, scale))
    tl.store(S + tl.program_id(0), scale)


def groups(x, group):
    q, scale = _buffers(x)[0], x.new_empty(len(x), x.shape[1] // group, dtype=torch.float32)
    _groups[(scale.numel(),)](x, q, scale, group)
    return q, scale


@triton.jit
def _microscaling(X, Q, S, GROUPS: tl.constexpr):
    i = tl.program_id(0) * GROUPS * 32 + tl.arange(0, GROUPS * 32)
    x = tl.reshape(tl.load(X + i).to(tl.float32), (GROUPS, 32))
    exponent = tl.maximum((tl.max(tl.abs(x), 1).to(tl.int32, bitcast=True) >> 23) - 7, 1)
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    tl.store(Q + i, tl.reshape(x * inverse[:, None], (GROUPS * 32,)))
    tl.store(S + tl.program_id(0) * GROUPS + tl.arange(0, GROUPS), exponent)


def mxfp8(x):
    """e4m3 codes, and a biased power of two for each 32 of them."""
    q = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scale = x.new_empty(len(x), x.shape[1] // 32, dtype=torch.uint8)
    _microscaling[(scale.numel() // 2,)](x, q, scale, 2)
    return q, scale

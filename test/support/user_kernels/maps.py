"""Dequantizers, norms and activations, and two kernels that no analysis can raise."""

import torch
import triton
import triton.language as tl


def _flat_grid(tensor):
    return (triton.cdiv(tensor.numel(), 128),)


@triton.jit
def _dequantize(C, S, T, Bias, Y, count, N):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    inside = i < count
    y = tl.load(C + i, inside).to(tl.float32) * tl.load(S + i // N, inside) * tl.load(T + i % N)
    if Bias is not None:
        y = y.to(tl.bfloat16) + tl.load(Bias + i % N)
    tl.store(Y + i, y, inside)


def dequantize(c, row_scale, column_scale, bias=None, out=None):
    y = torch.empty_like(c, dtype=torch.bfloat16) if out is None else out
    _dequantize[_flat_grid(c)](c, row_scale, column_scale, bias, y, c.numel(), c.shape[-1])
    return y


@triton.jit
def _remove_zero_point(C, Z, Sums, Y, N, BLOCK: tl.constexpr):
    row, n = tl.program_id(0), tl.arange(0, BLOCK)
    c = tl.load(C + row * N + n, n < N) - tl.load(Z + row) * tl.load(Sums + n, n < N)
    tl.store(Y + row * N + n, c, n < N)


def remove_zero_point(c, zero_points, column_sums):
    y, n = torch.empty_like(c), c.shape[1]
    _remove_zero_point[(len(c),)](c, zero_points, column_sums, y, n, triton.next_power_of_2(n))
    return y


@triton.jit
def _elementwise(X, Y, Out, count, N, stride_m, stride_n, OP: tl.constexpr):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    x = tl.load(X + i, i < count).to(tl.float32)
    y = tl.load(Y + i, i < count).to(tl.float32)
    if OP == "add":
        x += y
    elif OP == "multiply":
        x *= y
    elif OP == "multiply-add":
        x = x * y + y
    elif OP == "silu":
        x = x * tl.sigmoid(x) * y
    else:
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    tl.store(Out + i // N * stride_m + i % N * stride_n, x, i < count)


def _apply(op, x, y, out):
    out = torch.empty_like(x) if out is None else out
    _elementwise[_flat_grid(x)](x, y, out, x.numel(), x.shape[1], *out.stride(), op)
    return out


def add(x, y, out=None):
    return _apply("add", x, y, out)


def multiply(x, y, out=None):
    return _apply("multiply", x, y, out)


def multiply_add(x, y):
    return _apply("multiply-add", x, y, None)


def silu_and_multiply(gate, up):
    return _apply("silu", gate, up, None)


def gelu(x):
    return _apply("gelu", x, x, None)


@triton.jit
def _rms_norm(X, W, Y, R, K, eps, BLOCK: tl.constexpr):
    X += tl.program_id(0) * K
    Y += tl.program_id(0) * K
    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, K, BLOCK):
        k = start + tl.arange(0, BLOCK)
        x = tl.load(X + k, k < K, other=0.0).to(tl.float32)
        squares += x * x
    inverse = tl.rsqrt(tl.sum(squares) / K + eps)
    tl.store(R + tl.program_id(0), inverse)
    for start in range(0, K, BLOCK):
        k = start + tl.arange(0, BLOCK)
        x = (tl.load(X + k, k < K).to(tl.float32) * inverse).to(tl.bfloat16)
        tl.store(Y + k, x * tl.load(W + k, k < K), k < K)


def rms_norm(x, gain):
    """The normed rows, and the inverse of each one's root mean square."""
    y, inverse = torch.empty_like(x), x.new_empty(len(x), dtype=torch.float32)
    block = min(1024, triton.next_power_of_2(x.shape[1]))
    _rms_norm[(len(x),)](x, gain, y, inverse, x.shape[1], 1e-6, block)
    return y, inverse


@triton.jit
def _layer_norm(X, W, B, Y, M, K, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    m, k = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    x = tl.load(X + m * K + k, (m < M) & (k < K), other=0.0).to(tl.float32)
    centred = tl.where(k < K, x - tl.sum(x, 1, keep_dims=True) / K, 0.0)
    deviation = tl.sqrt(tl.sum(centred * centred, 1, keep_dims=True) / K + 1e-5)
    y = centred / deviation * tl.load(W + k, k < K) + tl.load(B + k, k < K)
    tl.store(Y + m * K + k, y, (m < M) & (k < K))


def layer_norm(x, gain, bias):
    y, block = torch.empty_like(x), triton.next_power_of_2(x.shape[1])
    _layer_norm[(triton.cdiv(len(x), 2),)](x, gain, bias, y, *x.shape, 2, block)
    return y


@triton.jit
def _gather_rows(X, Order, Y, K, BLOCK: tl.constexpr):
    k = tl.arange(0, BLOCK)
    row = tl.load(X + tl.load(Order + tl.program_id(0)) * K + k, k < K)
    tl.store(Y + tl.program_id(0) * K + k, row, k < K)


def gather_rows(x, order):
    y = torch.empty_like(x)
    _gather_rows[(len(x),)](x, order, y, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return y


@triton.jit
def _running_sum(X, Y, K, BLOCK: tl.constexpr):
    i, inside = tl.program_id(0) * K + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < K
    tl.store(Y + i, tl.cumsum(tl.load(X + i, inside, other=0), 0), inside)


def running_sum(x):
    y = torch.empty_like(x)
    _running_sum[(len(x),)](x, y, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return y

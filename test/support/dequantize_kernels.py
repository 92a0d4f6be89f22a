"""Dequantize-then-matmul chains in plain Triton, for `fold-qdq`."""

import torch
import triton
import triton.language as tl


@triton.jit
def _dequantize(
    codes, scales, zeros, out, rows, depth, scale_row, scale_column,
    GROUP: tl.constexpr, FORM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = i < rows * depth
    parameter = i // depth * scale_row + i % depth // GROUP * scale_column
    q, scale = tl.load(codes + i, live), tl.load(scales + parameter, live)
    if FORM == "scale":
        value = q.to(tl.float32) * scale
    elif FORM == "divisor":
        value = q.to(tl.float32) / scale
    elif FORM == "zero point":
        value = (q.to(tl.int32) - tl.load(zeros + parameter, live)).to(tl.float32) * scale
    elif FORM == "float zero point":
        value = scale * (q.to(tl.float32) - tl.load(zeros + parameter, live).to(tl.float32))
    elif FORM == "offset":
        value = q.to(tl.float32) * scale + tl.load(zeros + parameter, live)
    tl.store(out + i, value, live)


@triton.jit
def _matmul(a, b, out, M, N, K, BLOCK: tl.constexpr):
    m = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, K, BLOCK):
        k = start + tl.arange(0, BLOCK)
        lhs = tl.load(a + m * K + k[None, :], (m < M) & (k[None, :] < K), 0.0)
        rhs = tl.load(b + n * K + k[:, None], (n < N) & (k[:, None] < K), 0.0)
        total = tl.dot(lhs, rhs, total)
    tl.store(out + m * N + n, total, (m < M) & (n < N))


def dequantize(codes, scales, zeros=None, form="scale", group=None):
    """`codes` is [rows, K]. `scales` and `zeros` are [1 or rows, 1 or groups]."""
    rows, depth = codes.shape
    out = torch.empty(rows, depth, dtype=torch.bfloat16, device=codes.device)
    strides = (scales.shape[1] if scales.shape[0] > 1 else 0), int(scales.shape[1] > 1)
    grid = (triton.cdiv(codes.numel(), 1024),)
    _dequantize[grid](codes, scales, zeros, out, rows, depth, *strides, group or depth, form, 1024)
    return out


def matmul(a, b):
    """`a @ b.T`, in f32."""
    (m, k), n = a.shape, b.shape[0]
    out = torch.empty(m, n, device=a.device)
    _matmul[triton.cdiv(m, 32), triton.cdiv(n, 32)](a, b, out, m, n, k, 32)
    return out

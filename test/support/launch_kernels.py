"""Small kernels, and ordinary code that launches them, for the tests of capture and replay."""

import torch
import triton
import triton.language as tl

from opt_fuse.kernels import w8a8


@triton.jit
def scale_kernel(x_ptr, y_ptr, factor, n, stride, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + i, tl.load(x_ptr + i * stride, mask=i < n) * factor, mask=i < n)


@triton.jit
def subtract_kernel(a_ptr, b_ptr, y_ptr, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    difference = tl.load(a_ptr + i, mask=i < n) - tl.load(b_ptr + i, mask=i < n)
    tl.store(y_ptr + i, difference, mask=i < n)


@triton.jit
def descriptor_kernel(source, y_ptr):
    block = source.load([8, 0])
    tl.store(y_ptr + tl.arange(0, 8)[:, None] * 16 + tl.arange(0, 16), block + 1)


@triton.jit
def device_descriptor_kernel(x_ptr, y_ptr):
    source = tl.make_tensor_descriptor(x_ptr, [12, 16], [16, 1], [8, 16])
    descriptor_kernel(source, y_ptr)


def scale(x, factor=2, out=None):
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device) if out is None else out
    n = x.shape[0]
    scale_kernel[(triton.cdiv(n, 32),)](x, out, factor, n, x.stride(0), BLOCK=32)
    return out


def subtract(a, b, out=None):
    out = torch.empty_like(a) if out is None else out
    subtract_kernel[(triton.cdiv(a.shape[0], 32),)](a, b, out, a.shape[0], BLOCK=32)
    return out


def chain(x, y, factor=2):
    """`x * factor - y`, in two launches that fuse into one."""
    return subtract(scale(x, factor), y)


def integers(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-99, 100, shape, generator=generator, dtype=torch.int32)


def layer(m, n, k, dtype=torch.bfloat16, device="cpu"):
    """Activations, int8 weights and their scales."""
    generator = torch.Generator().manual_seed(m + n + k)
    x, weights = (torch.randn(rows, k, generator=generator) for rows in (m, n))
    return [each.to(device) for each in (x.to(dtype), *w8a8.quantize_weights(weights))]


def linear_oracle(x, w, w_scale, bias=None):
    """What `w8a8.linear` computes, in plain torch on the CPU."""
    x, w, w_scale = x.cpu(), w.cpu(), w_scale.cpu()
    scales = (x.float().abs().amax(1, keepdim=True) / 127).to(x.dtype)
    scales[scales == 0] = 1
    codes = (x.float() / scales.float()).to(x.dtype).float().round().clamp(-127, 127)
    y = (codes.long() @ w.long().T).float() * scales.float() * w_scale.float()
    return (y if bias is None else y + bias.cpu().float()).to(x.dtype)

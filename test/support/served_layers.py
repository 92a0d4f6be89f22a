"""The quantized layers that are served most, as chains of the kernel library."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

import opt_fuse
from corpus.inputs import Inputs
from opt_fuse import kernels
from opt_fuse.kernels import w8a8
from opt_fuse.targets.gpus import gpu_named


def w4a16(x, gain, packed, scales):
    return kernels.matmul_int4(kernels.rms_norm(x, gain), packed, scales)


def block_fp8(x, weights, scales):
    codes = kernels.quantize_fp8_blockwise(x, dtype=weights.dtype)
    return kernels.matmul_fp8_blockwise(*codes, weights, scales)


def row_fp8(x, weights, scales):
    codes = kernels.quantize_fp8_rowwise(x, weights.dtype)
    return kernels.matmul_fp8_rowwise(*codes, weights, scales)


def _w4a16(data, fp8):
    packed = data.codes(data.n, data.k // 2, dtype=torch.uint8)
    return data.normal(data.k), packed, data.scales(data.n, data.k // 128)


def _block_fp8(data, fp8):
    return (data.normal(data.n, data.k) * 16).to(fp8), data.block_scales()


def _row_fp8(data, fp8):
    return (data.normal(data.n, data.k) * 16).to(fp8), data.scales(data.n)


def _w8a8(data, fp8):
    return data.codes(data.n, data.k), data.scales(data.n)


@dataclass(frozen=True)
class Layer:
    function: Callable
    weights: Callable
    bits: int

    def operands(self, m, n, k, target, device="meta"):
        data = Inputs(m, n, k, device)
        fp8 = next((getattr(torch, name) for name in gpu_named(target).arch.fp8_formats), None)
        return data.activations(), *self.weights(data, fp8)

    def capture(self, m, n, k, target):
        return opt_fuse.capture(self.function, *self.operands(m, n, k, target), target=target)


LAYERS = {
    "w4a16": Layer(w4a16, _w4a16, 4),
    "block-fp8": Layer(block_fp8, _block_fp8, 8),
    "w8a8": Layer(w8a8.linear, _w8a8, 8),
    "row-fp8": Layer(row_fp8, _row_fp8, 8),
}
ROWWISE = {
    "norm": Layer(kernels.rms_norm, lambda data, _: (data.normal(data.k),), 16),
    "int8-rows": Layer(lambda x: w8a8.quantize(x), lambda *_: (), 16),
    "fp8-blocks": Layer(lambda x: kernels.quantize_fp8_blockwise(x), lambda *_: (), 16),
    "gated": Layer(kernels.silu_mul, lambda data, _: (data.activations(),), 16),
}
"""The kernels between the products."""

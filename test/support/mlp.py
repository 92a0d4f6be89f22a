"""A transformer's MLP in fp8, made of the library's kernels."""

import torch

from opt_fuse import kernels


def fp8_mlp(x, gain, up, up_scales, down, down_scales):
    """`up` holds the gate's weights and the up projection's."""
    codes, scales = kernels.quantize_fp8_rowwise(kernels.rms_norm(x, gain))
    gate, lifted = kernels.matmul_fp8_rowwise(codes, scales, up, up_scales).chunk(2, -1)
    codes, scales = kernels.quantize_fp8_rowwise(kernels.silu_mul(gate, lifted))
    return kernels.matmul_fp8_rowwise(codes, scales, down, down_scales)


def fp8_weights(hidden, inner, make=torch.randn, dtype=torch.float8_e4m3fn):
    gain = make(hidden).bfloat16()
    up, down = (make(*shape).to(dtype) for shape in ((2 * inner, hidden), (hidden, inner)))
    return gain, up, torch.full((2 * inner,), 0.05), down, torch.full((hidden,), 0.05)

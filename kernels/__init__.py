"""Triton kernels that users call directly, and that the fuser can merge.

They run on NVIDIA and AMD GPUs, and on the evaluator for CPU tensors.
"""

from opt_fuse.kernels import w8a8
from opt_fuse.kernels.coalesce import coalesce_batches
from opt_fuse.kernels.combine import combine_inputs
from opt_fuse.kernels.experts import ExpertOrder, routed_matmul_fp8, routed_mlp_fp8, sort_by_expert
from opt_fuse.kernels.launching import fp8_dtype
from opt_fuse.kernels.layers import rms_norm, silu_mul
from opt_fuse.kernels.matmul import matmul_fp8_blockwise, matmul_fp8_rowwise, matmul_int4
from opt_fuse.kernels.microscaling import matmul_mx, quantize_mx
from opt_fuse.kernels.multiply import mul
from opt_fuse.kernels.quantize import quantize_fp8_blockwise, quantize_fp8_rowwise, quantize_int4

__all__ = [
    "ExpertOrder",
    "coalesce_batches",
    "combine_inputs",
    "fp8_dtype",
    "matmul_fp8_blockwise",
    "matmul_fp8_rowwise",
    "matmul_int4",
    "matmul_mx",
    "mul",
    "quantize_fp8_blockwise",
    "quantize_fp8_rowwise",
    "quantize_int4",
    "quantize_mx",
    "rms_norm",
    "routed_matmul_fp8",
    "routed_mlp_fp8",
    "silu_mul",
    "sort_by_expert",
    "w8a8",
]

"""Chains with one dot. Every kernel is called through its own package's wrapper."""

import torch

import opt_fuse
from corpus.inputs import FP8, Inputs
from corpus.registry import chain


@chain("torchao")
def torchao_blockwise_training(data):
    from torchao.prototype.blockwise_fp8_training import kernels

    def linear(x, w, w_scale):
        q, scale = kernels.triton_fp8_blockwise_act_quant_lhs(x)
        return kernels.triton_fp8_gemm_1x128_128x128(q, w, scale, w_scale)

    return linear, (data.activations(), data.weights(FP8), data.block_scales().t())


@chain("torchao")
def torchao_blockwise_both_sides(data):
    from torchao.prototype.blockwise_fp8_training import kernels

    def linear(x, w):
        q, scale = kernels.triton_fp8_blockwise_act_quant_lhs(x)
        w_q, w_scale = kernels.triton_fp8_blockwise_weight_quant_transposed_rhs(w)
        return kernels.triton_fp8_gemm_1x128_128x128(q, w_q, scale, w_scale, 128, torch.bfloat16)

    return linear, (data.activations(), data.normal(data.n, data.k))


@chain("torchao")
def torchao_deepseek(data):
    from torchao.kernel import blockwise_quantization as kernels

    def linear(x, w, w_scale):
        return kernels.blockwise_fp8_gemm(*kernels.fp8_blockwise_act_quant(x), w, w_scale)

    return linear, (data.activations(), data.weights(FP8).t(), data.block_scales())


@chain("torchao", "gemlite")
def torchao_int8_training(data):
    from gemlite.quant_utils import scale_activations_per_token_triton_v1 as quantize
    from torchao.prototype.quantized_training.int8_mm import scaled_int8_mm_cuda

    def linear(x, w, w_scale):
        q, scale = quantize(x, torch.int8)
        return scaled_int8_mm_cuda(q, w, scale, w_scale)

    return linear, (data.activations(), data.weights(), data.scales(data.n))


@chain("torchao", "conch")
def torchao_block_pointers(data):
    import triton
    from conch.ops.quantization.int8 import scaled_int8_quant
    from torchao.kernel.intmm_triton import int_matmul_kernel

    tile = triton.Config({"BLOCK_M": 32, "BLOCK_N": 64, "BLOCK_K": 64, "GROUP_M": 8})

    def linear(x, scale, w):
        product = x.new_empty((x.shape[0], w.shape[1]), dtype=torch.int32)
        return int_matmul_kernel(scaled_int8_quant(x, scale)[0], w, product, tile)

    return linear, (data.activations(), data.scales(1), data.weights())


@chain("torchao", "liger_kernel")
def torchao_hqq_after_swiglu(data):
    from liger_kernel.ops.swiglu import swiglu_forward
    from torchao.prototype.hqq.mixed_mm import triton_mixed_mm

    def linear(gate, up, packed, scales, zeros):
        return triton_mixed_mm(swiglu_forward(gate, up)[2], packed, scales, zeros, 32)

    half, groups = torch.float16, (data.k // 32, data.n)
    packed = data.codes(data.k // 2, data.n, dtype=torch.uint8)
    meta = data.scales(*groups, dtype=half), data.normal(*groups, dtype=half)
    return linear, (data.activations(half), data.activations(half), packed, *meta)


@chain("torchao", "flag_gems")
def torchao_dequantized_weights(data):
    from flag_gems.ops.mm import mm
    from torchao.kernel.blockwise_quantization import fp8_blockwise_weight_dequant

    def linear(x, w, w_scale):
        return mm(x, fp8_blockwise_weight_dequant(w, w_scale).t())

    return linear, (data.activations(torch.float32), data.weights(FP8).t(), data.block_scales())


def _gemlite_layer(data, layer, matmul, group=None, microscaled=False):
    """A layer's forward function, and the weights that it packed: int4 if they have groups."""
    from gemlite.core import GEMLITE_MATMUL_TYPES_MAPPING, forward_functional

    real, half = Inputs(data.m, data.n, data.k), torch.float16
    if group:
        shape = data.n * data.k // group, 1
        codes = real.codes(data.n, data.k, dtype=torch.uint8, high=15)
        weights = codes, real.scales(*shape, dtype=half), real.normal(*shape, dtype=half) + 8
    elif microscaled:
        scales = real.codes(data.n, data.k // 32, dtype=torch.uint8, low=118, high=122)
        weights = real.weights(FP8).t(), None, scales.view(torch.float8_e8m0fnu)
    else:
        weights = (real.normal(data.n, data.k, dtype=half),)
    with opt_fuse.evaluate_launches("h100"):
        packed = layer.from_weights(*weights)
    options = packed.get_meta_args(), GEMLITE_MATMUL_TYPES_MAPPING[matmul]

    def linear(x, *tensors):
        return forward_functional(x, None, list(tensors), *options)

    tensors = [tensor.detach().to(data.device) for tensor in packed.get_tensor_args()]
    return linear, (data.activations(half), *tensors)


@chain("gemlite")
def gemlite_int8(data):
    from gemlite.helper import A8W8_int8_dynamic

    return _gemlite_layer(data, A8W8_int8_dynamic("cpu"), "GEMM")


@chain("gemlite")
def gemlite_fp8(data):
    from gemlite.helper import A8W8_fp8_dynamic

    return _gemlite_layer(data, A8W8_fp8_dynamic("cpu"), "GEMM")


@chain("gemlite")
def gemlite_int8_split_k(data):
    from gemlite.helper import A8W8_int8_dynamic

    return _gemlite_layer(data, A8W8_int8_dynamic("cpu"), "GEMM_SPLITK")


@chain("gemlite")
def gemlite_int8_blocks(data):
    from gemlite.helper import A8W8_int8_dynamic

    return _gemlite_layer(data, A8W8_int8_dynamic("cpu", block_quant=True), "GEMM")


@chain("gemlite")
def gemlite_int8_gemv(data):
    from gemlite.helper import A8W8_int8_dynamic

    return _gemlite_layer(data, A8W8_int8_dynamic("cpu"), "GEMV_SPLITK")


@chain("gemlite")
def gemlite_fp8_by_int4(data):
    from gemlite.helper import A8W4_HQQ_INT_dynamic

    return _gemlite_layer(data, A8W4_HQQ_INT_dynamic("cpu"), "GEMM_SPLITK", group=128)


@chain("gemlite", "conch")
def gemlite_int4_after_norm(data):
    from conch.ops.normalization.rms_norm import rms_norm
    from gemlite.helper import A16W4_HQQ_INT

    matmul, (x, *weights) = _gemlite_layer(data, A16W4_HQQ_INT("cpu"), "GEMM", group=64)

    def linear(x, gain, *weights):
        return matmul(rms_norm(x, gain, 1e-6), *weights)

    return linear, (x, data.normal(data.k, dtype=x.dtype), *weights)


def _gemlite_int4_between(data, matmul):
    """A norm, a GEMV that adds into a zeroed output with f16 atomics, and an activation."""
    from conch.ops.normalization.rms_norm import rms_norm
    from gemlite.helper import A16W4_HQQ_INT
    from gemlite.triton_kernels import gemv_kernels
    from liger_kernel.ops.swiglu import swiglu_forward

    product, (x, *weights) = _gemlite_layer(data, A16W4_HQQ_INT("cpu"), matmul, group=128)
    # It passes a table for MXFP4, which it makes for each GPU and does not read for integers.
    gemv_kernels.fp4_mapping = {x.device.index: None}

    def linear(x, gain, up, *weights):
        return swiglu_forward(product(rms_norm(x, gain, 1e-6), *weights), up)[-1]

    gain, up = data.normal(data.k, dtype=x.dtype), data.normal(data.m, data.n, dtype=x.dtype)
    return linear, (x, gain, up, *weights)


@chain("gemlite", "conch", "liger_kernel")
def gemlite_int4_gemv(data):
    return _gemlite_int4_between(data, "GEMV")


@chain("gemlite", "conch", "liger_kernel")
def gemlite_int4_gemv_reversed(data):
    return _gemlite_int4_between(data, "GEMV_REVSPLITK")


@chain("gemlite")
def gemlite_mxfp8(data):
    from gemlite.helper import A8W8_MXFP_dynamic

    layer = A8W8_MXFP_dynamic("cpu", torch.float16, post_scale=False)
    return _gemlite_layer(data, layer, "GEMM", microscaled=True)


@chain("conch")
def conch_int8(data):
    from conch.ops.quantization.gemm import scaled_gemm
    from conch.ops.quantization.int8 import scaled_int8_quant

    def linear(x, scale, w, w_scale):
        return scaled_gemm(scaled_int8_quant(x, scale)[0], w, scale, w_scale, torch.bfloat16)

    return linear, (data.activations(), data.scales(1, 1), data.weights(), data.scales(data.n, 1))


@chain("conch")
def conch_norm_fp8(data):
    from conch.ops.normalization.rms_norm import rms_norm
    from conch.ops.quantization.fp8 import scaled_fp8_quant
    from conch.ops.quantization.gemm import scaled_gemm

    def linear(x, gain, scale, w, w_scale):
        q, _ = scaled_fp8_quant(rms_norm(x, gain, 1e-6), scale)
        return scaled_gemm(q, w, scale, w_scale, torch.bfloat16)

    weights = data.weights(FP8), data.scales(1, 1)
    return linear, (data.activations(), data.normal(data.k), data.scales(1, 1), *weights)


@chain("conch")
def conch_silu_int4(data):
    from conch.ops.activation.silu_and_mul import silu_and_mul
    from conch.ops.quantization.gemm import mixed_precision_gemm

    def linear(x, packed, scales, zeros):
        return mixed_precision_gemm(silu_and_mul(x), packed, scales, zeros, 4, 0, 128)

    half, groups = torch.float16, (data.k // 128, data.n)
    packed = data.codes(data.k // 8, data.n, dtype=torch.int32)
    meta = data.scales(*groups, dtype=half), data.codes(*groups, dtype=torch.int32, low=0, high=15)
    return linear, (data.activations(half, width=2), packed, *meta)


@chain("flag_gems")
def flag_gems_block_fp8(data):
    from flag_gems.ops.per_token_group_quant_fp8 import per_token_group_quant_fp8
    from flag_gems.ops.w8a8_block_fp8_matmul import w8a8_block_fp8_matmul

    def linear(x, w, w_scale):
        q, scale = per_token_group_quant_fp8(x, 128, dtype=FP8)
        return w8a8_block_fp8_matmul(q, w, scale, w_scale, [128, 128])

    return linear, (data.activations(), data.weights(FP8).t(), data.block_scales())


@chain("flag_gems")
def flag_gems_power_of_two_scales(data):
    from flag_gems.ops.act_quant import act_quant_triton
    from flag_gems.ops.fp8_matmul import fp8_matmul

    def linear(x, w, w_scale):
        return fp8_matmul(*act_quant_triton(x, scale_fmt="ue8m0"), w, w_scale)

    return linear, (data.activations(), data.weights(FP8).t(), data.block_scales())


@chain("flag_gems", "gemlite")
def flag_gems_scaled_mm_with_bias(data):
    from flag_gems.fused.cutlass_scaled_mm import cutlass_scaled_mm
    from gemlite.quant_utils import scale_activations_per_token_triton_v4 as quantize

    def linear(x, w, w_scale, bias):
        q, scale = quantize(x, torch.int8)
        out = x.new_empty(x.shape[0], w.shape[1])
        cutlass_scaled_mm(out, q, w, scale, w_scale, bias)
        return out

    return linear, (data.activations(), data.weights(), data.scales(data.n), data.normal(data.n))


@chain("flag_gems")
def flag_gems_mm_silu(data):
    from flag_gems.fused.silu_and_mul import silu_and_mul
    from flag_gems.ops.mm import mm

    def gated(x, w, up):
        return silu_and_mul(mm(x, w), up)

    return gated, (data.activations(), data.normal(data.k, data.n), data.normal(data.m, data.n))


@chain("flag_gems")
def flag_gems_addmm_gelu(data):
    from flag_gems.ops.addmm import addmm
    from flag_gems.ops.gelu import gelu

    def linear(x, w, bias):
        return gelu(addmm(bias, x, w.t()), approximate="tanh")

    return linear, (data.activations(), data.normal(data.n, data.k) / 16, data.normal(data.n))


@chain("liger_kernel", "torchao")
def liger_norm_blockwise(data):
    from liger_kernel.ops.rms_norm import rms_norm_forward

    matmul, (x, *weights) = torchao_blockwise_training(data)

    def linear(x, gain, w, w_scale):
        return matmul(rms_norm_forward(x, gain, 1e-6, 0.0, "llama", None)[0], w, w_scale)

    return linear, (x, data.normal(data.k), *weights)


@chain("bitsandbytes", "flag_gems")
def bitsandbytes_nf4_weights(data):
    from bitsandbytes.backends.triton.kernels_4bit import dequantize_4bit_impl
    from flag_gems.ops.mm import mm

    def linear(x, packed, absmax):
        w = x.new_empty(packed.shape[0], x.shape[1])
        dequantize_4bit_impl(packed, absmax, 64, "nf4", x.dtype, w)
        return mm(x, w.t())

    packed = data.codes(data.n, data.k // 2, dtype=torch.uint8)
    return linear, (data.activations(), packed, data.scales(data.n * data.k // 64))

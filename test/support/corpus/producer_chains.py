"""Chains with no dot: a norm or an activation and then a quantizer, or a quantizer and back."""

import torch

from corpus.inputs import FP8
from corpus.registry import chain


@chain("conch")
def conch_gelu_quantize(data):
    from conch.ops.activation.gelu_tanh_and_mul import gelu_tanh_and_mul
    from conch.ops.quantization.int8 import scaled_int8_quant

    def quantize(x, scale):
        return scaled_int8_quant(gelu_tanh_and_mul(x), scale)[0]

    return quantize, (data.activations(torch.float32, width=2), data.scales(1))


@chain("conch")
def conch_nf4_round_trip(data):
    from conch.ops.quantization.bitsandbytes.functional import dequantize_4bit, quantize_4bit

    def fake_quantize(x):
        return dequantize_4bit(*quantize_4bit(x, quant_type="nf4"), quant_type="nf4")

    return fake_quantize, (data.activations().flatten(),)


@chain("torchao", "flag_gems")
def torchao_rowwise_after_norm(data):
    from flag_gems.ops.rms_norm import rms_norm
    from torchao.prototype.moe_training.kernels import float8_rowwise

    def quantize(x, gain):
        return float8_rowwise.triton_fp8_rowwise_2d_scale_and_cast(rms_norm(x, gain.shape, gain))

    return quantize, (data.activations(), data.normal(data.k))


@chain("flag_gems")
def flag_gems_layer_norm_quantize(data):
    from flag_gems.ops.layernorm import layer_norm
    from flag_gems.ops.per_token_group_quant_fp8 import per_token_group_quant_fp8

    def quantize(x, gain, bias):
        normed = layer_norm(x, gain.shape, gain, bias)[0]
        return per_token_group_quant_fp8(normed, 128, dtype=FP8, column_major_scales=True)

    return quantize, (data.activations(), data.normal(data.k), data.normal(data.k))


@chain("flag_gems")
def flag_gems_residual_in_place(data):
    from flag_gems.fused.fused_add_rms_norm import fused_add_rms_norm
    from flag_gems.ops.act_quant import act_quant_triton

    def quantize(x, residual, gain):
        return act_quant_triton(fused_add_rms_norm(x, residual, gain.shape, gain)[0])

    return quantize, (data.activations(), data.activations(), data.normal(data.k))


@chain("liger_kernel", "gemlite")
def liger_residual_norm_quantize(data):
    from gemlite.quant_utils import scale_activations_per_token
    from liger_kernel.ops.fused_add_rms_norm import fused_add_rms_norm_forward

    def quantize(x, residual, gain):
        normed, summed, *_ = fused_add_rms_norm_forward(x, residual, gain, 1e-6, 0.0, "llama")
        return *scale_activations_per_token(normed, torch.int8), summed

    return quantize, (data.activations(), data.activations(), data.normal(data.k))


@chain("liger_kernel", "gemlite")
def liger_layer_norm_quantize(data):
    from gemlite.quant_utils import scale_activations_per_token_triton_v2 as quantize_rows
    from liger_kernel.ops.layer_norm import layer_norm_forward

    def quantize(x, gain, bias):
        return quantize_rows(layer_norm_forward(x, gain, bias, 1e-5)[0], torch.int8)

    return quantize, (data.activations(), data.normal(data.k), data.normal(data.k))


@chain("liger_kernel", "gemlite")
def liger_geglu_mxfp8(data):
    from gemlite.quant_utils import scale_activations_mxfp8_triton_v2 as quantize_groups
    from liger_kernel.ops.geglu import geglu_forward

    def quantize(gate, up):
        q, scale = quantize_groups(geglu_forward(gate, up)[2], FP8)
        return q, scale[: gate.shape[0]]

    return quantize, (data.activations(), data.activations())


@chain("bitsandbytes")
def bitsandbytes_fp4_round_trip(data):
    from bitsandbytes.backends.triton import kernels_4bit

    def fake_quantize(x):
        count = x.numel()
        absmax, packed = x.new_empty(count // 64), x.new_empty(count // 2, dtype=torch.uint8)
        kernels_4bit.quantize_4bit_blockwise_triton(
            x, 64, "fp4", count // 128, absmax, count, packed
        )
        out = torch.empty_like(x)
        kernels_4bit.dequantize_4bit_impl(packed, absmax, 64, "fp4", x.dtype, out)
        return out

    return fake_quantize, (data.activations(),)


@chain("torchao")
def torchao_tensorwise_scale(data):
    from torchao.float8.float8_training_tensor import LinearMMConfig
    from torchao.prototype.float8nocompile.kernels import fp8_dynamic_tensorwise as kernels

    def quantize(x):
        algorithm = kernels.KernelAlgorithm.ATOMIC_MAX
        tensor = kernels.hp_to_fp8_row_major(x, FP8, LinearMMConfig(), algo=algorithm)
        return tensor._data, tensor._scale

    return quantize, (data.activations(),)

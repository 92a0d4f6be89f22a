"""Routed layers as people write them, and a plain torch loop over experts to check them by."""

from dataclasses import dataclass
from unittest import mock

import torch
import triton.language as tl

import opt_fuse
from corpus.measure import importing_for
from opt_fuse import kernels


@dataclass(frozen=True)
class Sizes:
    m: int = 3
    top_k: int = 2
    experts: int = 4
    width: int = 128
    hidden: int = 128
    block: int = 16


def ids_for(pattern, sizes, device="cpu"):
    shape, generator = (sizes.m, sizes.top_k), torch.Generator().manual_seed(sizes.m)
    ids = torch.rand(sizes.m, sizes.experts, generator=generator).argsort()[:, : sizes.top_k]
    if pattern == "one expert":
        ids = torch.full(shape, sizes.experts - 1)
    elif pattern == "duplicates":
        ids = ids[:, :1].expand(shape)
    elif pattern == "other rank":
        ids = ids.masked_fill(ids % 2 == 1, -1)
    elif pattern == "unused expert":
        ids = ids.masked_fill(ids == 0, 1)
    return ids.int().contiguous().to(device)


PATTERNS = ("random", "one expert", "duplicates", "other rank", "unused expert")


def sorted_blocks(ids, sizes):
    """Padded pairs, each block's expert, and the padded count. Unused blocks hold rubbish."""
    flat, block = ids.flatten().tolist(), sizes.block
    pairs, owners = [], []
    for expert in sorted(set(flat)):
        own = [pair for pair, each in enumerate(flat) if each == expert]
        pairs += own + [len(flat)] * (-len(own) % block)
        owners += [expert] * -(-len(own) // block)
    used, most = len(pairs), min(len(flat), len(flat) // block + sizes.experts + 1)
    pairs += [0] * (most * block - used)
    owners += [10**6] * (most - len(owners))
    return tuple(torch.tensor(each, dtype=torch.int32) for each in (pairs, owners, [used]))


def quantized(x, dtype, block=(1, None)):
    """Codes, and a scale for each block of the last two axes."""
    rows, columns = block[0], block[1] or x.shape[-1]
    blocks = x.float().unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows))
    top = 127 if dtype == torch.int8 else torch.finfo(dtype).max
    scales = blocks.abs().amax((-3, -1), keepdim=True).clamp(min=1e-10) / top
    codes = (blocks / scales).round() if dtype == torch.int8 else blocks / scales
    return codes.reshape(x.shape).to(dtype), scales[..., 0, :, 0]


def dequantized(codes, scales):
    scales = scales[..., None] if scales.ndim < codes.ndim else scales
    for axis in (-2, -1):
        scales = scales.repeat_interleave(codes.shape[axis] // scales.shape[axis], axis)
    return codes.float() * scales


def by_a_loop(x, gate_up, down, ids, factors, requantize=lambda x: x):
    """The weights are floats. `requantize` is what a quantizer and its inverse do to rows."""
    out = torch.zeros(x.shape)
    for expert in range(len(gate_up)):
        tokens, choices = torch.where(ids == expert)
        if len(tokens):
            gate, up = (requantize(x[tokens].float()) @ gate_up[expert].T).chunk(2, -1)
            hidden = requantize(torch.nn.functional.silu(gate) * up)
            out.index_add_(0, tokens, hidden @ down[expert].T * factors[tokens, choices, None])
    return out


def _floats(sizes, device):
    torch.manual_seed(0)
    e, width, hidden = sizes.experts, sizes.width, sizes.hidden
    return (
        torch.randn(sizes.m, width, device=device).bfloat16(),
        torch.randn(e, 2 * hidden, width, device=device) / width**0.5,
        torch.randn(e, width, hidden, device=device) / hidden**0.5,
        torch.rand(sizes.m, sizes.top_k, device=device),
    )


@dataclass(frozen=True)
class Layer:
    function: object
    arguments: tuple
    expected: object
    """Gives the loop's result."""

    def capture(self, target="h100"):
        return opt_fuse.capture(self.function, *self.arguments, target=target)


def _dtype(kind, target):
    return torch.int8 if kind == "int8" else kernels.fp8_dtype(target)


def _round_trip(dtype, block=(1, None)):
    return lambda x: dequantized(*quantized(x, dtype, block))


def library(sizes, pattern="random", is_sorted=True, target="h100", device="cpu"):
    (x, *weights, factors), ids = _floats(sizes, device), ids_for(pattern, sizes, device)
    dtype = kernels.fp8_dtype(target)
    pairs = [(codes, scales[..., 0]) for codes, scales in (quantized(w, dtype) for w in weights)]
    order = kernels.sort_by_expert(ids, sizes.experts, sizes.block) if is_sorted else ()

    def function(x, w1, s1, w2, s2, ids, factors, *order):
        order = kernels.ExpertOrder(*order) if order else None
        return kernels.routed_mlp_fp8(x, (w1, s1), (w2, s2), ids, factors, order)

    def expected():
        floats = (dequantized(*pair) for pair in pairs)
        return by_a_loop(x, *floats, ids, factors, _round_trip(dtype))

    return Layer(function, (x, *pairs[0], *pairs[1], ids, factors, *order), expected)


def flag_gems(sizes, kind="fp8", pattern="random", is_sorted=True, target="h100", device="cpu"):
    """Its routed matmul and its sum, with conch's activation and a quantizer for each kind."""
    with importing_for("h100"):
        from conch.ops.activation.silu_and_mul import silu_and_mul
        from flag_gems.fused.fused_moe import invoke_fused_moe_triton_kernel
        from flag_gems.fused.moe_sum import moe_sum
        from flag_gems.ops.per_token_group_quant_fp8 import per_token_group_quant_fp8

    (x, *weights, factors), ids = _floats(sizes, device), ids_for(pattern, sizes)
    dtype, block = _dtype(kind, target), [128, 128] if kind == "block fp8" else None
    pairs = [quantized(w, dtype, block or (1, None)) for w in weights]
    route = sorted_blocks(ids, sizes) if is_sorted else (ids.flatten(),)
    config = {"BLOCK_SIZE_M": sizes.block, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 128}
    options = {"use_int8_w8a8" if kind == "int8" else "use_fp8_w8a8": True}
    options |= {"block_shape": block} if block else {"per_channel_quant": True}

    def quantize(x):
        if block:
            return per_token_group_quant_fp8(x, 128, dtype=dtype)
        codes, scales = (kernels.w8a8.quantize if kind == "int8" else kernels.quantize_fp8_rowwise)(
            x
        )
        return codes, scales.view(-1, 1)

    def product(x, w, scales, factors, route, top_k):
        codes, x_scales = quantize(x)
        out = x.new_empty(sizes.m, sizes.top_k, w.shape[1])
        weighs = top_k == 1 and x.shape[1] == sizes.hidden and w.shape[1] == sizes.width
        invoke_fused_moe_triton_kernel(
            *(codes, w, out, x_scales, scales, factors, *route, weighs, top_k),
            *(config | {"GROUP_SIZE_M": 2}, tl.bfloat16),
            **options,
        )
        return out

    def function(x, w1, s1, w2, s2, factors, *route):
        if not is_sorted:
            route = None, route[0], route[0].new_full((1,), ids.numel() * sizes.block)
        both = product(x, w1, s1, factors, route, sizes.top_k)
        parts = product(silu_and_mul(both.flatten(0, 1)), w2, s2, factors, route, 1)
        moe_sum(parts, out := torch.empty_like(x))
        return out

    def expected():
        floats = (dequantized(*pair) for pair in pairs)
        return by_a_loop(x, *floats, ids, factors, _round_trip(dtype, (1, block and 128)))

    route = tuple(each.to(device) for each in route)
    return Layer(function, (x, *pairs[0], *pairs[1], factors, *route), expected)


def liger(sizes, pattern="random", target="h100", device="cpu"):
    """Its grouped matmuls, whose rows lie between offsets, between its norm and an add."""
    with importing_for("h100"):
        from liger_kernel.ops import fused_moe as moe
        from liger_kernel.ops.rms_norm import rms_norm_forward

    (x, *weights, factors), ids = _floats(sizes, device), ids_for(pattern, sizes)
    weights, gain = [w.bfloat16() for w in weights], 1 + torch.rand_like(x[0]) / 4
    order = ids.flatten().argsort(stable=True)
    starts = torch.searchsorted(ids.flatten()[order], torch.arange(sizes.experts + 1))
    rows = moe.BLOCK_M_TOKEN
    tiles = [(at, e) for e in range(sizes.experts) for at in range(starts[e], starts[e + 1], rows)]
    route = starts, order // sizes.top_k, order.argsort(), *torch.tensor(tiles).T

    def function(x, gain, w1, w2, factors, starts, tokens, places, tile_rows, tile_experts):
        normed = rms_norm_forward(x, gain, 1e-6, 0.0, "llama", None)[0]
        found = None, starts, tokens, None, places, tile_rows, tile_experts
        choices = tokens.view(sizes.m, sizes.top_k)
        with torch.no_grad(), _routing_given(moe, found):
            return x + moe.LigerFusedMoEFunction.apply(normed, w1, w2, choices, factors)

    def expected():
        normed = torch.nn.functional.rms_norm(x.float(), gain.shape, gain.float(), 1e-6)
        return x + by_a_loop(normed, *(w.float() for w in weights), ids, factors)

    route = tuple(each.int().contiguous().to(device) for each in route)
    return Layer(function, (x, gain, *weights, factors, *route), expected)


def _routing_given(moe, found):
    """Its own routing reads a count back from the GPU."""

    return mock.patch.object(moe, "compute_routing_metadata", lambda *_: found)

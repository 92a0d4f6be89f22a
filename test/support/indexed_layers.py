"""Layers that read or write by loaded indices, other than routed MLPs. Each gives a `Layer`."""

import torch
import triton
import triton.language as tl

from corpus.measure import importing_for
from opt_fuse import kernels
from opt_fuse.kernels import w8a8
from routed_layers import Layer, ids_for, sorted_blocks


def _rotated(x, angles):
    (cos, sin), (low, high) = angles[:, None].chunk(2, -1), x.chunk(2, -1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), -1)


def cache_write(style, m=3, width=128, heads=(4, 2), size=32, device="cpu"):
    """The projection to q, k and v, the rotary embedding by position, and the write to slots."""
    torch.manual_seed(0)
    counts, slots = (heads[0], heads[1], heads[1]), 16 * (m // 8 + 2)
    with torch.device(device):
        x = torch.randn(m, width).bfloat16()
        weight = torch.randint(-127, 128, (sum(counts) * size, width), dtype=torch.int8)
        scales, table = torch.rand(len(weight)) / 1000, torch.randn(64, size).bfloat16()
        positions, places = torch.randint(64, (m,)), torch.randperm(slots)[:m]
        keys, values = (torch.randn(slots, heads[1], size).bfloat16() for _ in range(2))

    def in_torch(x, weight, scales, table, positions, places, keys, values):
        q, k, v = w8a8.linear(x, weight, scales).view(m, -1, size).split(counts, 1)
        angles = table.index_select(0, positions)
        keys.index_copy_(0, places, _rotated(k, angles))
        values[places] = v
        return _rotated(q, angles)

    if style == "torch":
        return Layer(in_torch, (x, weight, scales, table, positions, places, keys, values), None)
    with importing_for("h100"):
        from conch.ops.embedding.rotary_embedding import rotary_embedding
        from conch.ops.vllm.reshape_and_cache import reshape_and_cache

    def in_triton(x, weight, scales, table, positions, places, keys, values):
        q, k, v = w8a8.linear(x, weight, scales).split([n * size for n in counts], 1)
        q, k = rotary_embedding(positions, q, k, size, table)
        paged = (each.view(-1, 16, heads[1], size) for each in (keys, values))
        reshape_and_cache(k.view(m, -1, size), v.view(m, -1, size), *paged, places)
        return q, k, v

    places[1:2] = -1
    return Layer(in_triton, (x, weight, scales, table, positions, places, keys, values), None)


@triton.jit
def _from_nf4(packed, table, scales, out):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    code = tl.load(packed + at // 2) >> (at % 2 * 4).to(tl.uint8) & 15
    tl.store(out + at, tl.load(table + code) * tl.load(scales + tl.program_id(0)))


def nf4(m=3, n=64, k=256, device="cpu"):
    torch.manual_seed(0)
    with torch.device(device):
        x, packed = torch.randn(m, k).half(), torch.randint(256, (n, k // 2), dtype=torch.uint8)
        table, scales = torch.randn(16).sort().values, torch.rand(n * k // 64)

    def function(x, packed, table, scales):
        _from_nf4[(len(scales),)](packed, table, scales, weight := x.new_empty(n, k))
        return x @ weight.T

    def expected():
        codes = torch.stack((packed & 15, packed >> 4), -1).view(-1, 64).long()
        return x.float() @ (table[codes] * scales[:, None]).view(n, k).T

    return Layer(function, (x, packed, table, scales), expected)


def routed_int4(sizes, pattern="random", device="cpu"):
    """flag-gems' kernel for GPTQ and AWQ, after a norm."""
    with importing_for("h100"):
        from flag_gems.fused.fused_moe import invoke_fused_moe_wna16_triton_kernel

    torch.manual_seed(0)
    shape, ids = (sizes.experts, sizes.hidden, sizes.width), ids_for(pattern, sizes)
    with torch.device(device):
        x, gain = torch.randn(sizes.m, sizes.width).half(), torch.rand(sizes.width).half()
        codes = torch.randint(16, shape, dtype=torch.uint8)
        scales = torch.rand(*shape[:2], sizes.width // 64).half()
        factors = torch.rand(sizes.m, sizes.top_k)
    config = {"BLOCK_SIZE_M": sizes.block, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 64}

    def function(x, gain, packed, scales, factors, *route):
        out = x.new_empty(sizes.m, sizes.top_k, sizes.hidden)
        invoke_fused_moe_wna16_triton_kernel(
            *(kernels.rms_norm(x, gain), packed, out, scales, None, factors, *route, True),
            *(sizes.top_k, config | {"GROUP_SIZE_M": 1, "SPLIT_K": 1}, tl.float16),
            *(False, True, [0, 64]),
        )
        return out

    def expected():
        weights = (codes.float() - 8) * scales.float().repeat_interleave(64, -1)
        normed = torch.nn.functional.rms_norm(x.float(), gain.shape, gain.float(), 1e-6)
        products = torch.einsum("mk,mtnk->mtn", normed, weights[ids.long()])
        return products * (factors * (ids >= 0))[..., None]

    route = (each.to(device) for each in sorted_blocks(ids, sizes))
    packed = codes[..., ::2] | codes[..., 1::2] << 4
    return Layer(function, (x, gain, packed, scales, factors, *route), expected)


def microscaled(format, m=3, n=48, k=320, device="cpu"):
    """A quantizer, a block-scaled matmul and a multiply, all from the library."""
    torch.manual_seed(0)
    with torch.device(device):
        x, weight = torch.randn(m, k).bfloat16(), torch.randn(n, k)
        factors = torch.randn(m, n).bfloat16()
    pair = kernels.quantize_mx(weight, format)

    def function(x, codes, scales, factors):
        product = kernels.matmul_mx(*kernels.quantize_mx(x, format), codes, scales)
        return kernels.mul(product, factors)

    def expected():
        return from_mx(*kernels.quantize_mx(x, format)) @ from_mx(*pair).T * factors

    return Layer(function, (x, *pair, factors), expected)


E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def from_mx(codes, scales):
    if codes.dtype == torch.float4_e2m1fn_x2:
        pairs, table = codes.view(torch.uint8).long(), torch.cat((E2M1, -E2M1)).to(codes.device)
        codes = table[torch.stack((pairs & 15, pairs >> 4), -1).flatten(-2)]
    return codes.float() * scales.float().repeat_interleave(codes.shape[-1] // scales.shape[-1], -1)

"""Layers of whole numbers, whose products are exact, for the schedules of large batches."""

import torch

import opt_fuse
from layer_kernels import matmul, optimized
from opt_fuse import Tile, kernels
from opt_fuse.dialects_ext.builder import get_attribute
from opt_fuse.targets.gpus import gpu_named

KINDS = ("bfloat16", "int8", "rowwise", "blockwise")


def _numbers(shape, dtype, seed, device):
    if device == "meta":
        return torch.empty(shape, dtype=dtype, device=device)
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-2, 3, shape, generator=generator).to(dtype).to(device)


def operand(kind, rows, k, target, seed, device="cpu", block=1):
    """A matrix, and its scales if the kind has any. `block` rows share a block's scale."""
    if kind in ("bfloat16", "int8"):
        return [_numbers((rows, k), getattr(torch, kind), seed, device)]
    fp8 = getattr(torch, gpu_named(target).arch.fp8_formats[0])
    shape = (rows,) if kind == "rowwise" else (-(-rows // block), -(-k // 128))
    return [_numbers((rows, k), fp8, seed, device), _numbers(shape, torch.float32, seed, device)]


def operands(kind, m, n, k, target, weights=1, device="cpu"):
    ws = [operand(kind, n, k, target, 1 + seed, device, 128) for seed in range(weights)]
    return operand(kind, m, k, target, 0, device), *ws


def product(kind):
    scaled = {"rowwise": kernels.matmul_fp8_rowwise, "blockwise": kernels.matmul_fp8_blockwise}
    return lambda x, w: scaled.get(kind, matmul)(*x, *w)


def gate_and_up(kind):
    """Integer products have no activation, and are both returned."""

    def layer(x, gate, up):
        halves = product(kind)(x, gate), product(kind)(x, up)
        return halves if kind == "int8" else kernels.silu_mul(*halves)

    return layer


def oracle(x, w):
    def real(block, matrix, scales=None):
        values = matrix.cpu().double()
        if scales is None:
            return values
        if scales.ndim == 2:
            scales = scales.repeat_interleave(block, 0).repeat_interleave(128, 1)
        scales = scales.cpu().reshape(len(scales), -1)
        return values * scales[: len(values), : values.shape[1]]

    exact = real(1, *x) @ real(128, *w).T
    return exact.to(torch.int32 if x[0].dtype == torch.int8 else torch.bfloat16)


def emitted(function, arguments, target, tile=""):
    """One emitted kernel for the whole function, with this tile or else the model's."""
    program = opt_fuse.capture(function, *arguments, target=target)
    return optimized(program, "always", retile=True, tile=tile)


def tile_of(program):
    (launch,) = program.host.launches
    return Tile.from_dict(get_attribute(launch.op, "fuse.tile"))

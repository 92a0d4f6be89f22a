"""Layers for the schedules of small batches, each with a tile and the value that it must give.

The data are small integers and powers of two, so every order of addition gives the same bits.
"""

import functools
import random
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

import opt_fuse
from layer_kernels import matmul, optimized
from opt_fuse.kernels import w8a8
from opt_fuse.targets.gpus import gpu_named


@triton.jit
def packed_kernel(
    x,
    words,
    scales,
    out,
    M,
    N: tl.constexpr,
    K: tl.constexpr,
    stride_n,
    stride_k,
    BITS: tl.constexpr,
    EACH: tl.constexpr,
    FIRST: tl.constexpr,
    SIGNED: tl.constexpr,
    SCALES_SUMS: tl.constexpr,
):
    """A word has EACH fields. Position k is in field `k % EACH ^ FIRST`. Groups are 64 long."""
    m, n = tl.program_id(0) * 16 + tl.arange(0, 16), tl.program_id(1) * 16 + tl.arange(0, 16)
    total = tl.zeros((16, 16), tl.float32)
    for group in range(K // 64):
        k = group * 64 + tl.arange(0, 64)
        a = tl.load(x + m[:, None] * K + k[None, :], m[:, None] < M, 0.0)
        at = n[None, :] * stride_n + k[:, None] // EACH * stride_k
        word, field = tl.load(words + at, n[None, :] < N, 0).to(tl.int32), k[:, None] % EACH ^ FIRST
        if SIGNED:
            code = word << 32 - BITS - field * BITS >> 32 - BITS
        else:
            code = (word >> field * BITS & (1 << BITS) - 1) - 3
        scale = tl.load(scales + n * (K // 64) + group, n < N, 0.0)[None, :]
        if SCALES_SUMS:
            total += tl.dot(a, code.to(a.dtype)) * scale
        else:
            total += tl.dot(a, (code.to(tl.float32) * scale).to(a.dtype))
    tl.store(out + m[:, None] * N + n[None, :], total, (m[:, None] < M) & (n[None, :] < N))


def integers(*shape, low=-3, high=3):
    return torch.randint(low, high + 1, shape, generator=torch.Generator().manual_seed(sum(shape)))


def packed(m, n, k, target, dtype, word, bits=4, first=0, signed=False, sums=True, layout="nk"):
    each, x, scales = word.itemsize * 8 // bits, integers(m, k), 2.0 ** integers(n, k // 64)
    fields = integers(n, k, low=0, high=2**bits - 1)
    codes = fields - (fields >> bits - 1 << bits if signed else 3)
    shifts = bits * (torch.arange(each) ^ first)
    words = (fields.view(n, -1, each) << shifts).sum(2).to(word)
    if layout == "kn":
        words = words.t().contiguous().t()
    elif layout == "odd":  # No row but the first starts at a whole word.
        words = torch.cat([words, words[:, :1]], 1)[:, :-1]

    def layer(x, words, scales):
        out = torch.empty(m, n, device=x.device)
        grid, options = (triton.cdiv(m, 16), triton.cdiv(n, 16)), (bits, each, first, signed, sums)
        packed_kernel[grid](x, words, scales, out, m, n, k, *words.stride(), *options)
        return out

    weights = codes.double() * scales.repeat_interleave(64, 1)
    return layer, (x.to(dtype), words, scales), (x.double() @ weights.T).float()


def plain(m, n, k, target, dtype=None, scaled=False):
    dtype = dtype or getattr(torch, gpu_named(target).arch.fp8_formats[0])
    limit = 127 if dtype == torch.int8 and not scaled else 3
    a, b = (integers(rows, k, low=-limit, high=limit) for rows in (m, n))
    scales = [2.0 ** integers(rows, k // 128, low=-1, high=1) for rows in (m, n) if scaled]
    left, right = a.double(), b.double()
    if scaled:
        left, right = (
            x * s.repeat_interleave(128, 1) for x, s in zip((left, right), scales, strict=True)
        )
    result = torch.int32 if limit > 3 else torch.bfloat16 if dtype.itemsize == 1 else dtype
    return matmul, (a.to(dtype), b.to(dtype), *scales), (left @ right.T).to(result)


def quantized(m, n, k, target):
    """Each row's largest value is 127, so its scale is 1 and its codes are its values."""
    x, weights = integers(m, k, low=-127, high=127), integers(n, k, low=-128, high=127)
    x[:, 5], scales = 127, 2.0 ** integers(n)
    expected = ((x @ weights.T).float() * scales).bfloat16()
    return w8a8.linear, (x.bfloat16(), weights.to(torch.int8), scales), expected


def on(device, tensor):
    """With the same strides, gaps included."""
    options = {"dtype": tensor.dtype, "device": device}
    return torch.empty_strided(tensor.shape, tensor.stride(), **options).copy_(tensor)


@dataclass(frozen=True)
class Case:
    make: functools.partial
    shape: tuple[int, int, int]
    tile: str

    def build(self, target, device="cpu", **options):
        """The program with the tile, its arguments, and its result."""
        function, arguments, expected = self.make(*self.shape, target)
        arguments = [on(device, each) for each in arguments]
        program = opt_fuse.capture(function, *arguments, target=target)
        return (
            optimized(program, "always", tile=self.tile, retile=True, **options),
            arguments,
            expected,
        )


def case(make, shape, tile, *types, **options):
    names = ("dtype", "word")
    return Case(
        functools.partial(make, **dict(zip(names, types, strict=False)), **options), shape, tile
    )


BF16, F16, U8, I16, I32 = torch.bfloat16, torch.float16, torch.uint8, torch.int16, torch.int32
SWAP, WORDS, TWO, GEMV = ":swap_operands=1", ":word_loads=1", ":groups_per_trip=2", ":gemv=1"
CASES = {
    "swapped-fp8-groups": case(plain, (5, 70, 640), "16x64x128" + SWAP + TWO, scaled=True),
    "swapped-fp8-one-row": case(plain, (1, 64, 512), "16x64x128" + SWAP + TWO, scaled=True),
    "swapped-prologue": case(quantized, (1, 72, 272), "16x64x128" + SWAP),
    "words-of-bytes": case(packed, (3, 70, 256), "16x64x64" + SWAP + WORDS + TWO, BF16, U8),
    "words-high-first": case(
        packed, (1, 32, 320), "16x32x128" + WORDS, F16, U8, first=1, signed=True, sums=False
    ),
    "words-across": case(packed, (16, 64, 256), "16x64x64" + WORDS, F16, I32, layout="kn"),
    "words-of-2-bits": case(packed, (2, 64, 128), "16x64x64" + SWAP + WORDS, BF16, I32, bits=2),
    "words-of-16-bits": case(packed, (2, 32, 128), "16x32x64" + WORDS, F16, I16, layout="kn"),
    "words-wider-than-k": case(
        packed, (2, 32, 64), "16x32x16" + WORDS, F16, I32, bits=2, sums=False
    ),
    "words-unaligned": case(packed, (2, 32, 128), "16x32x64" + WORDS, BF16, U8, layout="odd"),
    "gemv-prologue": case(quantized, (1, 20, 272), "1x8x512" + GEMV),
    "gemv-odd-rows": case(plain, (1, 9, 301), "1x4x128" + GEMV, torch.int8),
    "gemv-fp8": case(plain, (2, 16, 256), "2x8x128" + GEMV),
    "gemv-packed": case(packed, (1, 16, 256), "1x8x256" + GEMV + WORDS, BF16, U8, sums=False),
}


def drawn(seed):
    """A layer, a shape and a schedule at random. Generated programs seldom pack their weights."""
    pick = random.Random(seed).choice
    split = pick([1, 1, 2, 4])
    m, n, k = pick([1, 1, 2, 5, 16, 23]), pick([16, 40, 64, 100]), 128 * split * pick([1, 2, 3])
    make, options, knobs = pick([packed, packed, plain, quantized]), {}, pick(["", SWAP])
    if make is packed:
        options = {
            "dtype": pick([BF16, F16]),
            "word": pick([U8, I16, I32]),
            "bits": pick([2, 4, 4]),
            "first": pick([0, 1]),
            "signed": pick([False, True]),
            "sums": pick([False, True]),
            "layout": pick(["nk", "nk", "kn", "odd"]),
        }
        knobs += pick(["", WORDS, WORDS])
    elif make is plain:
        options = {"scaled": True}
    if make is not quantized:
        knobs += f":groups_per_trip={pick([1, 2, 4])}"
    if split > 1:
        knobs += f":split_k={split}:one_launch={pick([0, 1, 1])}"
    tile = f"16x{pick([16, 32, 64])}x{64 if options.get('sums') else pick([64, 128])}"
    knobs += f":num_warps={pick([1, 2, 4])}:num_stages={pick([1, 2, 3])}"
    return case(make, (m, n, k), tile + knobs, **options)

"""Products of different widths that share an input, each with a tile and the values it must give.

The data are small integers and powers of two, so every order of addition gives the same bits.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

import few_rows
import opt_fuse
from few_rows import integers, on
from layer_kernels import matmul, optimized
from opt_fuse.kernels import w8a8


@triton.jit
def rotary_kernel(x, cos, sin, out, N, HEAD: tl.constexpr, FORM: tl.constexpr):
    """Each row of `x` holds heads. The forms that rotate halves compute the same."""
    row, half = tl.program_id(0), HEAD // 2
    start, d = row * N + tl.program_id(1) * HEAD, tl.arange(0, HEAD)
    if FORM == "modulo":
        other = tl.load(x + start + (d + half) % HEAD).to(tl.float32)
        other *= tl.where(d < half, -1.0, 1.0)
    elif FORM == "masks":
        high = tl.load(x + start + d + half, d < half, 0).to(tl.float32)
        low = tl.load(x + start + d - half, d >= half, 0).to(tl.float32)
        other = tl.where(d < half, high * -1.0, low)
    else:
        other = tl.load(x + start + (d ^ 1)).to(tl.float32) * tl.where(d % 2 == 0, -1.0, 1.0)
    own = tl.load(x + start + d).to(tl.float32)
    turned = own * tl.load(cos + row * HEAD + d) + other * tl.load(sin + row * HEAD + d)
    tl.store(out + start + d, turned)


def rotary(x, cos, sin, form="masks"):
    out, (rows, head) = torch.empty_like(x), cos.shape
    grid = (rows, x.shape[1] // head)
    rotary_kernel[grid](x, cos, sin, out, x.shape[1], head, form, enable_fp_fusion=False)
    return out


def rotated(x, cos, sin, form):
    """What `rotary` must give, in torch."""
    heads = x.float().view(len(x), -1, cos.shape[1])
    if form == "pairs":
        other = torch.stack([-heads[..., 1::2], heads[..., ::2]], -1).flatten(-2)
    else:
        low, high = heads.chunk(2, -1)
        other = torch.cat([-high, low], -1)
    return (heads * cos[:, None] + other * sin[:, None]).flatten(1).to(x.dtype)


def projections(make, m, widths, k, target, head=0, form="masks"):
    """A layer of `few_rows` for each width, all on one input. With `head`, the first two rotate."""
    layers = [make(m, n, k, target) for n in widths]
    x, counts = layers[0][1][0], [len(arguments) - 1 for _, arguments, _ in layers]
    tables = [2.0 ** integers(m + seed, head or 1, low=-1, high=1)[:m] for seed in (0, 1)]

    def function(x, cos, sin, *own):
        rest = iter(own)
        results = [
            layer(x, *[next(rest) for _ in range(count)])
            for (layer, _, _), count in zip(layers, counts, strict=True)
        ]
        return [rotary(y, cos, sin, form) if head and n < 2 else y for n, y in enumerate(results)]

    expected = [
        rotated(y, *tables, form) if head and n < 2 else y for n, (_, _, y) in enumerate(layers)
    ]
    return function, (x, *tables, *(t for _, each, _ in layers for t in each[1:])), expected


def shared_codes(m, widths, k, target):
    """One quantizer, whose codes and scales are also returned."""
    _, (x, *tables), _ = few_rows.quantized(m, sum(widths), k, target)
    weights, scales = (each.split(widths) for each in tables)

    def function(x, *own):
        codes, scale = w8a8.quantize(x)
        pairs = zip(own[: len(widths)], own[len(widths) :], strict=True)
        return [*(w8a8.dequantize(w8a8.matmul(codes, w), scale, s) for w, s in pairs), codes, scale]

    products = [
        ((x.long() @ w.long().T).float() * s).bfloat16()
        for w, s in zip(weights, scales, strict=True)
    ]
    own = [each.clone() for each in (*weights, *scales)]
    return function, (x, *own), [*products, x.to(torch.int8), x.new_ones(m)]


def appended(m, widths, k, target, head=32):
    """In torch. Each product's heads follow those of earlier tokens, and the first ones rotate."""
    x, weights = integers(m, k).half(), [integers(n, k).half() for n in widths]
    caches = [integers(n // head, 7, head).half() for n in widths]
    cos, sin = (2.0 ** integers(m + seed, head, low=-1, high=1)[:m].half() for seed in (0, 1))

    def function(x, cos, sin, *own):
        results = []
        for w, cache in zip(own[: len(widths)], own[len(widths) :], strict=True):
            y = (x @ w.T).view(m, -1, head).transpose(0, 1)
            if not results:
                low, high = y.chunk(2, -1)
                y = y * cos + torch.cat([-high, low], -1) * sin
            results.append(torch.cat([cache, y], 1))
        return results

    arguments = x, cos, sin, *weights, *caches
    return function, arguments, function(*arguments)


def only_rotated(m, widths, k, target, head=32):
    """No product: two rotary embeddings, as between a library's matmuls."""
    xs = [integers(m, n).half() for n in widths]
    tables = [2.0 ** integers(m + seed, head, low=-1, high=1)[:m] for seed in (0, 1)]
    expected = [rotated(x, *tables, "masks") for x in xs]
    return lambda cos, sin, *xs: [rotary(x, cos, sin) for x in xs], (*tables, *xs), expected


def weights_on_the_left(m, widths, k, target):
    x, weights = integers(m, k).half(), [integers(n, k).half() for n in widths]
    expected = [(w.double() @ x.double().T).half() for w in weights]
    return lambda x, *weights: [matmul(w, x) for w in weights], (x, *weights), expected


def differing(results, expected):
    pairs = enumerate(zip(results, expected, strict=True))
    return [position for position, (got, wanted) in pairs if not torch.equal(got.cpu(), wanted)]


@dataclass(frozen=True)
class Case:
    make: Callable
    shape: tuple[int, tuple[int, ...], int]
    tile: str
    launches: int = 1

    def build(self, target, device="cpu", **options):
        """The program with the tile, its arguments, and its results."""
        function, arguments, expected = self.make(*self.shape, target)
        arguments = [on(device, each) for each in arguments]
        program = opt_fuse.capture(function, *arguments, target=target)
        return optimized(program, "always", tile=self.tile, **options), arguments, expected


def of(make, **options):
    return functools.partial(projections, make, **options)


W8A8 = few_rows.quantized
HALVES = functools.partial(few_rows.plain, dtype=torch.float16)
INT4 = functools.partial(few_rows.packed, dtype=torch.bfloat16, word=torch.uint8)
SWAP, SPLIT = ":swap_operands=1", ":split_k=2"
COPIED = ":persistent=1:descriptor_loads=1:descriptor_stores=1"
CASES = {
    "gemv": Case(of(W8A8), (1, (40, 12, 9), 272), "1x8x512:gemv=1"),
    "gemv-rotary": Case(of(W8A8, head=32), (1, (64, 32, 24), 256), "1x8x256:gemv=1"),
    "ragged": Case(of(HALVES), (37, (70, 20, 33), 100), "16x32x32:group_m=2"),
    "rotary-modulo": Case(of(HALVES, head=32, form="modulo"), (5, (96, 32, 40), 64), "16x16x32"),
    "rotary-pairs": Case(of(HALVES, head=16, form="pairs"), (3, (64, 32, 40), 64), "16x32x32"),
    "swapped-fp8": Case(of(few_rows.plain), (5, (130, 64, 20), 256), "16x64x128" + SWAP),
    "words": Case(of(INT4), (1, (128, 64), 256), "16x64x64:word_loads=1:groups_per_trip=2" + SWAP),
    "split": Case(of(HALVES, head=32), (3, (64, 32, 40), 256), f"16x16x32{SPLIT}:one_launch=1"),
    "split-in-two": Case(of(HALVES), (3, (64, 32, 40), 256), "16x32x32" + SPLIT, launches=2),
    "descriptors": Case(of(HALVES), (70, (160, 48, 32), 64), "64x32x32" + COPIED),
    "persistent": Case(of(HALVES), (70, (160, 48, 32), 64), "32x32x32:persistent=1"),
    "shared-codes": Case(shared_codes, (3, (72, 16, 24), 128), "16x32x64"),
    "cache": Case(appended, (1, (64, 96), 128), "1x8x128:gemv=1"),
    "cache-split": Case(appended, (3, (64, 96), 128), f"16x16x32{SPLIT}:one_launch=1"),
    "cache-persistent": Case(appended, (20, (64, 32), 64), "16x16x32:persistent=1"),
    "no-product": Case(only_rotated, (5, (160, 64), 0), ""),
    "weights-on-the-left": Case(weights_on_the_left, (4, (80, 24), 64), "32x16x32"),
}

"""Kernels and inputs on which the emulator is compared with a card."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl

import opt_fuse
import stock_kernels
from assembly_chains import CHAINS, legalized
from card import Card
from launch_kernels import layer
from opt_fuse.kernels import w8a8
from opt_fuse.runtime.emulation import EmulatedKernel, Stream
from opt_fuse.runtime.emulator import Settings
from opt_fuse.runtime.evaluator import Memory, Pointer
from opt_fuse.targets.compile import compile_kernel
from rounding_chains import as_numpy, chain_text, hard_inputs, torch_type

_BLOCK = 1024
_FLOATS = ["float64", "float32", "float16", "bfloat16"]
_FP8 = ["e4m3", "e5m2"]
_INTEGERS = ["int8", "uint8", "int16", "int32", "uint32", "int64"]


class Unsupported(Exception):
    """The card lacks what a case needs."""


@dataclass(frozen=True)
class Case:
    inputs: Sequence[torch.Tensor]
    """On the CPU."""
    on_card: Callable[[Sequence[torch.Tensor]], torch.Tensor]
    emulated: Callable[[Settings], torch.Tensor]
    is_exact: bool = True
    """Whether the instruction set defines the result."""


def _captured(
    card: Card,
    function: Callable[..., torch.Tensor],
    inputs: Sequence[torch.Tensor],
    is_exact: bool = True,
    fusion: str | None = None,
) -> Case:
    """Both executors of a program take their binaries from one cache."""
    program = opt_fuse.capture(function, *inputs, target=card.gpu.name)
    program = program.optimize(fusion) if fusion else program
    return Case(
        inputs,
        lambda tensors: program.run(*tensors, executor="triton"),
        lambda settings: program.run(*inputs, executor="emulator", settings=settings),
        is_exact,
    )


def _dtype(name: str, card: Card) -> torch.dtype:
    if name in _FP8:
        formats = [each for each in card.gpu.arch.fp8_formats if name in each]
        if not formats:
            raise Unsupported(f"{card.gpu.name} has no fp8")
        name = formats[0]
    return getattr(torch, name)


def _whole_matmul(name: str, style: str, card: Card) -> Case:
    if style == "specialized warps" and not card.gpu.arch.descriptors:
        raise Unsupported(f"{card.gpu.name} does not specialize warps")
    operands = stock_kernels.operands(_dtype(name, card), m=200)
    return _captured(card, functools.partial(stock_kernels.matmul, style=style), operands)


def _float_matmul(name: str, k: int, is_positive: bool, card: Card) -> Case:
    """With terms of one sign nothing cancels, so that units in the last place mean something."""
    a, b = torch.randn(2, 64, card.size(k, min(k, 128)), generator=torch.Generator().manual_seed(k))
    a, b = ((x.abs() if is_positive else x).to(_dtype(name, card)) for x in (a, b))
    return _captured(card, stock_kernels.matmul, [a, b.T], is_exact=False)


def _chain(shape: tuple[int, int, int], fusion: str | None, card: Card) -> Case:
    shape = card.size(shape, [min(size, 256) for size in shape])
    return _captured(card, w8a8.linear, layer(*shape), fusion=fusion)


def _assembly(steps: list[tuple[object, ...]], source: str, card: Card) -> Case:
    text, result = chain_text(source, steps)
    x = _special_values(torch_type(source), card)
    module, kernel = legalized(text, card.gpu)
    grid = (len(x) // _BLOCK, 1, 1)

    def on_card(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        out = torch.empty_like(tensors[0], dtype=torch_type(result))
        with module.context:
            compile_kernel(kernel, card.gpu, {}).kernel[grid](*tensors, out)
        return out

    def emulated(settings: Settings) -> torch.Tensor:
        out = torch.empty_like(x, dtype=torch_type(result))
        pointers = [Pointer(Memory(as_numpy(each))) for each in (x, out)]
        with module.context:
            EmulatedKernel(kernel, card.gpu, {}).launch(Stream(settings), grid, pointers)
        return out

    return Case([x], on_card, emulated)


@triton.jit
def _elementwise_kernel(x_ptr, y_ptr, out, WHAT: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, y = tl.load(x_ptr + i), tl.load(y_ptr + i)
    if WHAT == "convert":
        z = x.to(out.dtype.element_ty)
    elif WHAT == "x / y":
        z = x / y
    elif WHAT == "x / 127":
        z = x / 127.0
    elif WHAT == "x * y + x":
        z = x * y + x
    elif WHAT == "exp2":
        z = tl.exp2(x)
    elif WHAT == "sqrt":
        z = tl.sqrt(x)
    elif WHAT == "rsqrt":
        z = tl.rsqrt(x)
    elif WHAT == "div_rn":
        z = tl.div_rn(x, y)
    elif WHAT == "sqrt_rn":
        z = tl.sqrt_rn(x)
    elif WHAT == "fma":
        z = tl.fma(x, y, x)
    elif WHAT == "maximum":
        z = tl.maximum(x, y)
    elif WHAT == "clamp":
        z = tl.clamp(x, -127.0, 127.0)
    else:
        z = tl.inline_asm_elementwise(WHAT, "=r,r,r", [x, y], tl.float32, True, 1)
    tl.store(out + i, z)


def _elementwise(what: str, dtype: torch.dtype, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    out = torch.empty(x.shape, dtype=dtype, device=x.device)
    _elementwise_kernel[(len(x) // _BLOCK,)](x, y, out, what, _BLOCK)
    return out


def _conversion(source: str, result: str, card: Card) -> Case:
    x, dtype = _special_values(_dtype(source, card), card), _dtype(result, card)
    return _captured(card, lambda x: _elementwise("convert", dtype, x, x), [x])


def _arithmetic(what: str, is_exact: bool, is_special: bool, card: Card) -> Case:
    if "$" in what and card.gpu.arch.backend != "cuda":
        raise Unsupported("this is an instruction of PTX")
    generator = torch.Generator().manual_seed(0)
    if is_special:
        x = _special_values(torch.float32, card)
    else:  # The manual bounds the error of a sine in this range alone.
        x = (torch.rand(card.size(1 << 15, _BLOCK), generator=generator) * 2 - 1) * torch.pi
        x = x.abs() if "sqrt" in what or "lg2" in what else x
    y = x[torch.randperm(len(x), generator=generator)]
    return _captured(card, functools.partial(_elementwise, what, torch.float32), [x, y], is_exact)


def _special_values(dtype: torch.dtype, card: Card) -> torch.Tensor:
    """Every code of a narrow type. Of a wide one: ties, limits, NaNs, and their neighbours."""
    random, width = np.random.default_rng(0), 8 * dtype.itemsize
    bits = np.dtype(f"u{dtype.itemsize}")
    if width <= 16:
        codes = np.arange(1 << width).astype(bits)
    else:
        powers = bits.type(1) << np.arange(width, dtype=bits)
        # Two or three bits that are set make every tie, and every case of rounding twice.
        sparse = (powers[:, None] | powers[None, :]).ravel()
        if dtype.is_floating_point:
            scales = torch.tensor([2.0**e for e in (-149, -133, -126, -24, -16, -14, -9, -6)])
            scales = torch.cat(
                [scales, 2.0 ** torch.tensor([0, 7, 8, 15, 16, 31, 32, 63, 64, 127])]
            )
            limits = torch.tensor([0, 448, 464, 57344, 61440, 65504, 65520, torch.inf, torch.nan])
            heads = as_numpy(torch.cat([scales, limits]).to(dtype)).view(bits)
            hard = as_numpy(hard_inputs(f"f{width}")).view(bits)[::3]
            sparse = np.concatenate([(heads[:, None] | sparse[:: width // 2 + 1]).ravel(), heads])
            sparse = np.concatenate([sparse, (heads[:, None] | powers).ravel()])
            codes = np.concatenate([sparse, sparse | powers[-1], hard])
        else:
            codes = np.concatenate([sparse, -sparse])
        noise = np.frombuffer(random.bytes(4096 * dtype.itemsize), bits)
        codes = np.concatenate([codes, codes + bits.type(1), codes - bits.type(1), noise])
    count = card.size(-(-len(codes) // _BLOCK) * _BLOCK, 2 * _BLOCK)
    # Shuffled, so that a wrong order within a pack shows.
    shuffled = np.resize(random.permutation(codes), count)
    return torch.from_numpy(shuffled.view(np.uint8)).view(dtype)


def _cases() -> dict[str, Callable[[Card], Case]]:
    cases, case = {}, functools.partial
    shapes = [(1, 4096, 4096), (16, 512, 1024), (128, 512, 1024), (37, 101, 203)]
    for shape, fusion in itertools.product(shapes, ("always", None)):
        name = f"{'fused' if fusion else 'unfused'} w8a8 {' x '.join(map(str, shape))}"
        cases[name] = case(_chain, shape, fusion)
    for (name, steps), source in itertools.product(CHAINS.items(), ("f32", "bf16")):
        widened = [("extf", "f32")] * (source == "bf16") + steps
        cases[f"legalized {source}, {name}"] = case(_assembly, widened, source)
    styles = ["pointers", "host descriptors", "device descriptors"]
    for name, style in itertools.product(("int8", "float16", "bfloat16", "e4m3"), styles):
        cases[f"{name} matmul, {style}"] = case(_whole_matmul, name, style)
    cases["float16 matmul, specialized warps"] = case(_whole_matmul, "float16", "specialized warps")
    for name in ("float16", "bfloat16", "e4m3", "float32"):
        cases[f"{name} sums of 64"] = case(_float_matmul, name, 64, False)
        cases[f"{name} sums of 1024, all positive"] = case(_float_matmul, name, 1024, True)
    inexact = {what: what for what in ("x / y", "x / 127", "x * y + x", "exp2", "sqrt", "rsqrt")}
    for name in ("rcp", "lg2", "sin", "cos", "tanh"):
        inexact[f"{name}.approx"] = f"{name}.approx.f32 $0, $1;"
    inexact["div.approx"] = "div.approx.f32 $0, $1, $2;"
    # LLVM contracts the first `x * y + x` itself. This one is left to `ptxas`.
    inexact["mul, then add"] = "{ .reg .f32 t; mul.f32 t, $1, $2; add.f32 $0, t, $1; }"
    for name, what in inexact.items():
        cases[name] = case(_arithmetic, what, False, False)
    for what in ("x / y", "exp2", "sqrt"):
        cases[f"{what}, special values"] = case(_arithmetic, what, False, True)
    for what in ("div_rn", "sqrt_rn", "fma", "maximum", "clamp"):
        cases[f"{what}, special values"] = case(_arithmetic, what, True, True)
    pairs = [
        *itertools.permutations(_FLOATS, 2),
        *itertools.product(_FLOATS[1:], _FP8),
        *itertools.product(_FP8, _FLOATS[1:]),
        *itertools.product(_FLOATS, _INTEGERS),
        *itertools.product(_INTEGERS, _FLOATS),
    ]
    return cases | {f"{a} to {b}": case(_conversion, a, b) for a, b in pairs}


CASES = _cases()

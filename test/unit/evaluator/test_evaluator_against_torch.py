"""Kernels in the types that Triton's interpreter gets wrong, and inline assembly."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from lone_kernels import evaluate_kernel
from opt_fuse.dialects_ext.numerics.formats import format_named


def as_array(tensor):
    return tensor.contiguous().view(torch.uint8).numpy().view(format_named(str(tensor.dtype)).numpy)


def seeded(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@triton.jit
def product(a, b, out):
    lanes = tl.arange(0, 1024).reshape(32, 32)
    result = tl.dot(tl.load(a + lanes), tl.load(b + lanes), out_dtype=tl.float32)
    tl.store(out + lanes, result.to(tl.bfloat16) * 3 + 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_narrow_dot_and_its_bf16_epilogue(dtype):
    a, b = seeded(2, 32, 32).to(dtype)
    out = torch.zeros(32, 32, dtype=torch.bfloat16)
    evaluate_kernel(product, [1], *map(as_array, (a, b, out)))
    assert torch.equal(out, (a.double() @ b.double()).float().bfloat16() * 3 + 1)


@triton.jit
def long_integer_dot(a, out):
    tile = tl.load(a + tl.arange(0, 16 * 4096).reshape(16, 4096))
    tl.store(out + tl.arange(0, 256).reshape(16, 16), tl.dot(tile, tile.T))


def test_an_integer_dot_is_exact_past_the_digits_of_f32():
    a, out = np.zeros((16, 4096), np.int8), np.zeros(256, np.int32)
    a[:, :2049] = 127
    evaluate_kernel(long_integer_dot, [1], a, out)
    assert (out == 33_048_321).all()


@triton.jit
def scaled_product(a, a_scales, b, b_scales, out):
    scales = tl.arange(0, 64).reshape(32, 2)
    left = tl.load(a + tl.arange(0, 2048).reshape(32, 64))
    right = tl.load(b + tl.arange(0, 1024).reshape(32, 32))
    result = tl.dot_scaled(
        left, tl.load(a_scales + scales), "e4m3", right, tl.load(b_scales + scales), "e2m1"
    )
    tl.store(out + tl.arange(0, 1024).reshape(32, 32), result)


def test_a_scaled_dot_of_fp8_and_packed_fp4():
    a, codes = seeded(32, 64).to(torch.float8_e4m3fn), (seeded(64, 32) * 99).long() % 16
    a_scales, b_scales = (seeded(2, 32, 2) * 2 + 127).to(torch.uint8)
    packed, out = (codes[0::2] | codes[1::2] << 4).to(torch.uint8), torch.zeros(32, 32)
    evaluate_kernel(scaled_product, [1], *map(as_array, (a, a_scales, packed, b_scales, out)))
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
    left, right = (2 ** (x.double() - 127).repeat_interleave(32, 1) for x in (a_scales, b_scales))
    expected = (a.double() * left) @ (torch.cat([magnitudes, -magnitudes])[codes] * right.T)
    assert torch.equal(out, expected.float())


@triton.jit
def larger_first(a, b):
    if a > b:
        return a, b
    return b, a


@triton.jit
def ordered(x, y):
    lanes = tl.program_id(0) * 16 + tl.arange(0, 16)
    larger, smaller = tl.map_elementwise(larger_first, tl.load(x + lanes), tl.load(y + lanes))
    tl.store(x + lanes, larger)
    tl.store(y + lanes, smaller)


def test_a_branch_inside_an_elementwise_map():
    pair = seeded(2, 32)
    expected = pair.sort(0, descending=True).values
    evaluate_kernel(ordered, [2], *pair.numpy())
    assert torch.equal(pair, expected)


@triton.jit
def assembly(x, out, TEXT: tl.constexpr, CONSTRAINTS: tl.constexpr, PACK: tl.constexpr):
    lanes = tl.arange(0, 4)
    values = [tl.load(x + lanes)]
    result = tl.inline_asm_elementwise(TEXT, CONSTRAINTS, values, out.dtype.element_ty, True, PACK)
    tl.store(out + lanes, result)


def words(*numbers):
    return np.array(numbers, np.uint32)


HALVES = np.array([0.5, 1.5, -2.5, 300], np.float32)
WORDS = words(0x80FF1234, 1, 0x7F, 0xF0)


@pytest.mark.parametrize(
    ("text", "x", "expected"),
    [
        ("cvt.rni.s32.f32 $0, $1;", HALVES, np.array([0, 2, -2, 300], np.int32)),
        ("cvt.rzi.sat.s8.f32 $0, $1;", HALVES, np.array([0, 1, -2, 127], np.int32)),
        ("cvt.rmi.f32.f32 $0, $1;", HALVES, np.floor(HALVES)),
        ("tanh.approx.f32 $0, $1;", HALVES, np.tanh(HALVES.astype(float)).astype(np.float32)),
        (
            "rcp.approx.ftz.f32 $0, $1;",
            words(1, 1 << 30, 0, 0x7F400000),
            words(255, 126, 255, 0) << 23,
        ),
        ("fma.rn.f32 $0, $1, 2.0, 0f3F800000;", HALVES, HALVES * 2 + 1),
        # The first source takes the upper half, as in `__floats2bfloat162_rn` in cuda_bf16.hpp.
        ("cvt.rn.bf16x2.f32 $0, $1, 1.0;", HALVES, HALVES.view(np.uint32) | 0x3F80),
        (
            "cvt.pack.sat.s8.s32.b32 $0, $1, -2, 0x1234;",
            WORDS,
            words(128, 1, 127, 127) << 8 | 0x123400FE,
        ),
        ("cvt.rp.satfinite.ue8m0x2.f32 $0, 0.0, $1;", HALVES, words(126, 128, 129, 136)),
        ("cvt.rn.satfinite.e2m1x2.f32 $0, 1.0, $1;", HALVES, words(0x21, 0x23, 0x2C, 0x27)),
        ("cvt.pack.sat.u8.s32.b32 $0, 7, $1, 0;", WORDS, words(0, 1, 127, 240) | 0x700),
        ("prmt.b32 $0, $1, 0, 0x8B01;", WORDS, words(0x00FF3412, 0x100, 0x7F00, 0xFF00F000)),
        ("lop3.b32 $0, $1, 0x0F, 0x6400, 0xEA;", WORDS, WORDS & 15 | 0x6400),
        ("shr.s32 $0, $1, 40;", WORDS, words(0xFFFFFFFF, 0, 0, 0)),
        (
            "{ .reg .b16 a, b; mov.b32 {a, b}, $1; mov.b32 $0, {b, a}; }",
            WORDS,
            WORDS << 16 | WORDS >> 16,
        ),
        (
            "{ .reg .pred p; setp.lt.s32 p, $1, 2; selp.b32 $0, 5, $1, p; }",
            WORDS,
            words(5, 5, 127, 240),
        ),
    ],
)
def test_an_instruction(text, x, expected):
    out = np.zeros_like(expected)
    evaluate_kernel(assembly, [1], x, out, TEXT=text, CONSTRAINTS="=r,r", PACK=1)
    np.testing.assert_array_equal(out, expected)


def test_narrow_lanes_share_a_register_with_the_first_lowest():
    x, out = np.array([1, 2, 3, 4], np.uint8), np.zeros(4, np.uint16)
    text = "prmt.b32 $0, $2, 0, 0x4140; prmt.b32 $1, $2, 0, 0x4342;"
    evaluate_kernel(assembly, [1], x, out, TEXT=text, CONSTRAINTS="=r,=r,r", PACK=4)
    assert out.tolist() == [1, 2, 3, 4]

"""Right results as a GPU may give them, computed here in NumPy, pass the comparison.

The evaluator sums a dot in f64 and contracts nothing, so it alone would never test the limits.
"""

import functools

import ml_dtypes
import numpy as np
import pytest
import torch

import opt_fuse
import planted_errors
from opt_fuse import kernels
from opt_fuse.runtime.checking.compare import Guarantee, compare
from user_kernels import maps, matmuls, quantizers

bf16, e4m3, f32 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.float32
OUTPUTS = 256
DEPTHS = [512, pytest.param(4096, marks=pytest.mark.slow)]


def promised(function, *layouts):
    arguments = [torch.empty(shape, dtype=dtype, device="meta") for dtype, *shape in layouts]
    return opt_fuse.capture(function, *arguments, target="h100").optimize("always").guarantees


def activations(kind, rows, depth):
    x = np.random.default_rng(depth).standard_normal((rows, depth))
    if kind == "outliers":
        x[:, ::97] *= 30
    if kind == "positive":
        x = np.abs(x)
    return x.astype(bf16).astype(f32)


def in_lanes(terms, lanes):
    """Each lane adds its own terms in turn, and then the lanes meet in a tree."""
    sums = np.cumsum(terms.reshape(len(terms), -1, lanes), 1, dtype=f32)[:, -1]
    while sums.shape[1] > 1:
        sums = sums[:, ::2] + sums[:, 1::2]
    return sums


def truncated(values, exponents, bits):
    return np.ldexp(np.trunc(np.ldexp(values, bits - exponents)), exponents - bits)


def matrix_unit(a, b, width, bits, promote=None):
    """Adds `width` products at a time to its accumulator, all cut to `bits` below the largest.

    Every `promote` terms the accumulator is added to one in f32, and cleared.
    """
    total, partial = np.zeros((len(a), len(b)), f32), np.zeros((len(a), len(b), 1))
    for k in range(0, a.shape[1], width):
        products = a[:, None, k : k + width].astype(float) * b[None, :, k : k + width]
        terms = np.concatenate([partial, products], -1)
        exponents = np.frexp(np.abs(terms).max(-1, keepdims=True))[1]
        partial = truncated(terms, exponents, bits).sum(-1, keepdims=True)
        partial = truncated(partial, np.frexp(partial)[1], bits)
        if promote and (k + width) % promote == 0:
            total, partial = total + partial[..., 0].astype(f32), partial * 0
    return total + partial[..., 0].astype(f32)


def normed(x, lanes, inverse_type=f32, nudge=1):
    inverse = 1 / np.sqrt(in_lanes(-np.sort(-x * x), lanes) / f32(x.shape[1]) + f32(1e-6))
    inverse = (inverse * f32(nudge)).astype(inverse_type).astype(f32)
    gain = activations("normal", 1, x.shape[1])[:, ::-1]
    return (x * inverse * gain).astype(bf16).astype(f32)


def quantized(x, dtype):
    scale = np.abs(x).max(1, keepdims=True) / f32(127 if dtype is np.int8 else 448)
    return (np.rint(x / scale) if dtype is np.int8 else x / scale).astype(dtype), scale


def weights(dtype, depth):
    return quantized(np.random.default_rng(1).standard_normal((OUTPUTS, depth), f32), dtype)[0]


def assert_agree(first, second, guarantee):
    assert not np.array_equal(first, second)
    assert compare(first, second, guarantee) is None
    assert compare(second, first, guarantee) is None


def assert_faults_show(expected, actual, guarantee):
    for error in (planted_errors.scaled, planted_errors.wrong_row, planted_errors.smallest_zeroed):
        assert compare(expected, error(actual), guarantee), error.__name__


@functools.cache
def fp8_layer(depth):
    def linear(x, gain, w, scale):
        codes = kernels.quantize_fp8_rowwise(kernels.rms_norm(x, gain))
        return kernels.matmul_fp8_rowwise(*codes, w, scale)

    half, weight = torch.bfloat16, (torch.float8_e4m3fn, OUTPUTS, depth)
    return promised(linear, (half, 4, depth), (half, depth), weight, (torch.float32, OUTPUTS))[0]


@functools.cache
def int8_layer(depth):
    """The guarantees of the codes, and of the product."""

    def linear(x, gain, w, w_scale):
        q, scale = quantizers.whole_row(maps.rms_norm(x, gain)[0])
        return q, maps.dequantize(matmuls.plain(q, w.t()), scale, w_scale)

    half, weight = torch.bfloat16, (torch.int8, OUTPUTS, depth)
    return promised(linear, (half, 4, depth), (half, depth), weight, (torch.float32, OUTPUTS))


def of_dot(dtype, depth):
    def linear(a, b, row_scale, column_scale):
        return maps.dequantize(matmuls.plain(a, b.t()), row_scale, column_scale)

    scales = (torch.float32, 4), (torch.float32, OUTPUTS)
    return promised(linear, (dtype, 4, depth), (dtype, OUTPUTS, depth), *scales)[0]


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("kind", ["normal", "outliers", "positive"])
@pytest.mark.parametrize("rows", [1, 8])
def test_an_fp8_dot_with_and_without_hoppers_short_accumulator(rows, kind, depth):
    a, b = quantized(activations(kind, rows, depth), e4m3)[0], weights(e4m3, depth)
    a, b, guarantee = a.astype(f32), b.astype(f32), of_dot(torch.float8_e4m3fn, depth)
    short = matrix_unit(a, b, 32, 14).astype(bf16)
    for other in (a @ b.T, matrix_unit(a, b, 32, 14, promote=128)):
        assert_agree(short, other.astype(bf16), guarantee)
        assert_faults_show(short, other.astype(bf16), guarantee)


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("kind", ["normal", "positive"])
def test_a_bf16_dot_that_truncates_against_one_split_four_ways(kind, depth):
    a, b = activations(kind, 8, depth), activations(kind, OUTPUTS, depth)[::-1]
    parts = zip(np.split(a, 4, 1), np.split(b, 4, 1), strict=True)
    whole, split = matrix_unit(a, b, 16, 24), sum(x @ w.T for x, w in parts)
    assert_agree(whole, split, of_dot(torch.bfloat16, depth))


def test_a_tf32_dot_against_a_full_one():
    a, b = (
        activations("normal", 8, 512) / f32(3),
        activations("normal", OUTPUTS, 512)[::-1] / f32(7),
    )
    cut = [(x.view(np.uint32) & np.uint32(0xFFFFE000)).view(f32) for x in (a, b)]
    products = (cut[0] @ cut[1].T).astype(bf16), (a @ b.T).astype(bf16)
    assert_agree(*products, of_dot(torch.float32, 512))


def test_a_multiply_and_add_contracted_or_not():
    (guarantee,) = promised(lambda x: maps.multiply_add(maps.add(x, x), x), (torch.float32, 4, 64))
    x, y = np.split(activations("normal", 64, 512) / f32(3), 2)
    assert_agree(x * y + x, (x.astype(float) * y + x).astype(f32), guarantee)


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("kind", ["normal", "outliers"])
@pytest.mark.parametrize("dtype", [np.int8, e4m3])
def test_a_norm_in_another_order_through_a_quantizer_and_a_dot(dtype, kind, depth):
    """Few rows differ, so those that do are also compared alone, as when decoding."""
    x, w = activations(kind, 2**21 // depth, depth), weights(dtype, depth).astype(f32)
    both = [quantized(normed(x, lanes), dtype) for lanes in (1, 128)]
    first, second = ((q.astype(f32) @ w.T * scale).astype(bf16) for q, scale in both)
    guarantee = fp8_layer(depth) if dtype is e4m3 else int8_layer(depth)[1]
    assert_agree(first, second, guarantee)
    assert_faults_show(first, second, guarantee)
    for row in np.flatnonzero((first != second).any(1)):
        assert compare(first[row], second[row], guarantee) is None
    if dtype is np.int8:
        assert_agree(both[0][0], both[1][0], int8_layer(depth)[0])


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("dtype", [np.int8, e4m3])
def test_a_row_whose_norm_crosses_a_rounding(dtype, depth):
    """Its factor moves by a step of bf16, which moves many codes. That may befall any one row."""
    x, w = activations("normal", 64, depth), weights(dtype, depth).astype(f32)
    both = [quantized(normed(x, 32, bf16, nudge), dtype) for nudge in (1, 1 + 2**-8)]
    first, second = ((q.astype(f32) @ w.T * scale).astype(bf16) for q, scale in both)
    guarantee = fp8_layer(depth) if dtype is e4m3 else int8_layer(depth)[1]
    for row in range(len(x)):
        assert compare(first[row], second[row], guarantee) is None
        among_others = np.where(np.arange(len(x))[:, None] == row, second, first)
        assert compare(first, among_others, guarantee) is None
        if dtype is np.int8:
            assert compare(both[0][0][row], both[1][0][row], int8_layer(depth)[0]) is None


@pytest.mark.parametrize("floor", [-np.inf, 0], ids=["plain", "relu"])
@pytest.mark.parametrize("contracted_first", [False, True])
def test_products_that_cancel_leave_zero_or_a_rounding(contracted_first, floor):
    generator = np.random.default_rng(0)
    scale, left, right = generator.standard_normal((3, 48, 128), np.float32)
    right[:, ::8] = -left[:, ::8]
    apart = scale * left + scale * right
    contracted = (scale.astype(np.float64) * left + scale * right).astype(np.float32)
    pair = (contracted, apart) if contracted_first else (apart, contracted)
    pair = [np.maximum(each, np.float32(floor)) for each in pair]
    assert compare(*pair, Guarantee(tolerance=2.0**-14, reasons=("contraction",))) is None

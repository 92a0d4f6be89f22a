"""However the kernels of a quantized layer are written, they become one with the same bits."""

import pytest
import torch

from user_kernels import maps, matmuls, oracles, quantizers
from user_kernels.oracles import assert_exact, codes, fused, layer, normal

DECODE, RAGGED, ALIGNED = (1, 40, 96), (37, 101, 203), (96, 64, 128)
SHAPES = pytest.mark.parametrize(
    "shape", [DECODE, RAGGED, pytest.param(ALIGNED, marks=pytest.mark.slow)], ids=str
)


def linear_of(quantize=quantizers.whole_row, matmul=matmuls.plain):
    def linear(x, w, w_scale):
        q, scale = quantize(x)
        return maps.dequantize(matmul(q, w), scale, w_scale)

    return linear


def check(function, *arguments, target="h100"):
    assert_exact(fused(function, *arguments, target=target), arguments, oracles.linear(*arguments))


@SHAPES
@pytest.mark.parametrize("quantize", quantizers.STYLES)
def test_quantizer_styles(quantize, shape):
    check(linear_of(quantize=quantize), *layer(*shape))


@SHAPES
@pytest.mark.parametrize("matmul", matmuls.STYLES[1:])
def test_matmul_styles(matmul, shape):
    check(linear_of(matmul=matmul), *layer(*shape))


@pytest.mark.parametrize("target", ["h100", "mi300x"])
@pytest.mark.parametrize("shape", [DECODE, (37, 100, 208)], ids=str)
@pytest.mark.parametrize("matmul", [matmuls.host_descriptors, matmuls.device_descriptors])
def test_tensor_descriptors(matmul, shape, target):
    check(linear_of(matmul=matmul), *layer(*shape), target=target)


VIEWS = {
    "transposed": lambda matrix: matrix.t().contiguous().t(),
    "row-major": lambda matrix: matrix.contiguous(),
    "sliced": lambda matrix: torch.nn.functional.pad(matrix, (3, 5, 1, 2))[1:-2, 3:-5],
    "stepped": lambda matrix: matrix.repeat_interleave(2, 1)[:, ::2],
    "broadcast": lambda matrix: matrix[:1].expand_as(matrix),
}


@pytest.mark.parametrize("view", VIEWS)
def test_operands_that_are_views(view):
    x, w, w_scale = layer(*RAGGED)
    check(linear_of(), VIEWS[view](x), VIEWS[view](w), w_scale)


def test_a_slice_of_the_codes_feeds_the_dot():
    def linear(x, w, w_scale):
        q, scale = quantizers.whole_row(x)
        return maps.dequantize(matmuls.plain(q[5:, 7:107], w[:100]), scale[5:], w_scale)

    x, w, w_scale = arguments = layer(*RAGGED)
    q, scale = oracles.quantized(x)
    expected = oracles.scaled(oracles.product(q[5:, 7:107], w[:100]), scale[5:], w_scale)
    assert_exact(fused(linear, *arguments), arguments, expected)


@pytest.mark.parametrize("m", [1, 19])
def test_batch_axis(m):
    def linear(x, w, w_scale):
        q, scale = quantizers.whole_row(x.flatten(0, 1))
        return maps.dequantize(matmuls.batched(q.view(x.shape), w), scale, w_scale)

    check(linear, normal(3, m, 70), codes(3, 45, 70).mT, layer(m, 45, 70)[2])


@SHAPES
def test_both_operands_quantized(shape):
    def linear(x, w):
        (q, scale), (w_q, w_scale) = quantizers.clamped(x), quantizers.whole_row(w)
        return maps.dequantize(matmuls.plain(q, w_q.t()), scale, w_scale)

    m, n, k = shape
    x, w = arguments = normal(m, k), normal(n, k)
    w_q, w_scale = oracles.quantized(w)
    assert_exact(fused(linear, *arguments), arguments, oracles.linear(x, w_q.t(), w_scale))


@pytest.mark.parametrize("m", [1, 37])
@pytest.mark.parametrize("word", [torch.uint8, torch.int32])
def test_packed_int4_weights_with_zero_points(word, m):
    def linear(x, words, zero_points, w_scale):
        q, scale = quantizers.whole_row(x)
        return maps.dequantize(matmuls.packed_int4(q, words, zero_points), scale, w_scale)

    x, _, w_scale = layer(m, 45, 200)
    nibbles, zero_points = (
        codes(45, 200, low=0, high=15, dtype=torch.uint8),
        codes(45, low=5, high=9),
    )
    words = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(word).t().contiguous()
    arguments = x, words, zero_points.int(), w_scale
    expected = oracles.linear(x, nibbles.t().int() - zero_points, w_scale)
    assert_exact(fused(linear, *arguments), arguments, expected)


@SHAPES
def test_bias_keeps_the_rounding_before_it(shape):
    def linear(x, w, w_scale, bias):
        q, scale = quantizers.whole_row(x)
        return maps.dequantize(matmuls.swizzled(q, w), scale, w_scale, bias)

    arguments = *layer(*shape), normal(shape[1])
    expected = oracles.linear(*arguments[:3]) + arguments[3]
    oracles.assert_equal(fused(linear, *arguments).run(*arguments), expected)


@pytest.mark.parametrize("m", [1, 37])
@pytest.mark.parametrize("group", [32, 64])
def test_scales_loaded_inside_the_k_loop(group, m):
    def linear(x, w, w_scale):
        q, scale = quantizers.groups(x, group)
        return matmuls.group_scaled(q, w, scale, w_scale)

    x, w, _ = layer(m, 45, 192)
    w_scale = normal(192 // group, 45, dtype=torch.float32)
    program = fused(linear, x, w, w_scale)
    q, scale = oracles.quantized(x.view(m, -1, group))
    weights = w.double() * w_scale.repeat_interleave(group, 0)
    expected = (q.double() * scale[..., None]).view(m, -1) @ weights
    assert not program.guarantees[0].exact
    torch.testing.assert_close(program.run(x, w, w_scale).double(), expected, rtol=0, atol=2e-3)


E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.mark.parametrize(("m", "target"), [(1, "h100"), (37, "b200"), (64, "mi350x")])
@pytest.mark.parametrize("weight_format", ["e4m3", "e5m2", "e2m1"])
def test_microscaling_formats(weight_format, m, target):
    def linear(x, w, w_scale, gain):
        return maps.multiply(
            matmuls.microscaled(*quantizers.mxfp8(x), w, w_scale, weight_format), gain
        )

    if weight_format == "e2m1":
        nibbles = codes(40, 128, low=0, high=15, dtype=torch.uint8)
        w, weights = nibbles[:, ::2] | nibbles[:, 1::2] << 4, E2M1[nibbles.long()]
    else:
        w = normal(40, 128).to(
            {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}[weight_format]
        )
        weights = w.float()
    x, gain = normal(m, 128), normal(m, 40, dtype=torch.float32)
    w_scale = codes(40, 4, low=124, high=128, dtype=torch.uint8)
    program = fused(linear, x, w, w_scale, gain, target=target)

    blocks = x.double().view(m, 4, 32)
    scale = 2 ** (blocks.abs().amax(-1, keepdim=True).log2().floor() - 7)
    rounded = ((blocks / scale).to(torch.float8_e4m3fn).double() * scale).view(m, 128)
    expected = (
        rounded @ (weights * 2 ** (w_scale.double() - 127).repeat_interleave(32, 1)).t() * gain
    )
    torch.testing.assert_close(
        program.run(x, w, w_scale, gain).double(), expected, rtol=0, atol=1e-3
    )

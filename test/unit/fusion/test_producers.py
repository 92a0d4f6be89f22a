"""A norm or an activation and the quantizer after it become one kernel."""

import pytest
import torch
from torch.nn import functional

import opt_fuse
from user_kernels import maps, matmuls, oracles, quantizers
from user_kernels.oracles import assert_equal, assert_exact, fused, layer, normal


def rms_norm_oracle(x, gain, _):
    return functional.rms_norm(x.float(), gain.shape, eps=1e-6).bfloat16() * gain


PRODUCERS = {
    "rms-norm": (lambda x, gain, _: maps.rms_norm(x, gain)[0], rms_norm_oracle),
    "layer-norm": (
        lambda x, gain, _: maps.layer_norm(x, gain, gain),
        lambda x, gain, _: functional.layer_norm(x.float(), gain.shape, *[gain.float()] * 2),
    ),
    "residual": (lambda x, _, y: maps.add(x, y), lambda x, _, y: x + y),
    "silu": (
        lambda x, _, y: maps.silu_and_multiply(x, y),
        lambda x, _, y: functional.silu(x.float()) * y,
    ),
    "gelu": (lambda x, *_: maps.gelu(x), lambda x, *_: functional.gelu(x.float())),
}


def assert_within_a_step(actual, values):
    q, scale = oracles.quantized(values.bfloat16())
    assert (actual[0].int() - q).abs().max() <= 1
    assert (actual[0] != q).float().mean() < 0.01
    torch.testing.assert_close(actual[1], scale, rtol=2**-7, atol=0)


@pytest.mark.parametrize(
    ("shape", "quantize"),
    [
        ((1, 256), quantizers.whole_row),
        ((37, 203), quantizers.two_pass),
        ((64, 128), quantizers.clamped),
    ],
)
@pytest.mark.parametrize("name", PRODUCERS)
def test_producer_then_quantizer(name, shape, quantize):
    producer, oracle = PRODUCERS[name]
    arguments = normal(*shape), normal(shape[1]), normal(*shape, seed=1)
    program = fused(lambda *given: quantize(producer(*given)), *arguments)
    assert_within_a_step(program.run(*arguments), oracle(*arguments))
    if name == "residual" or "norm" in name:
        assert [each.exact for each in program.guarantees] == [name == "residual"] * 2


@pytest.mark.parametrize("k", [20_011, 1 << 17])
def test_rows_too_long_for_one_block(k):
    def quantize(x, gain):
        return quantizers.there_and_back(maps.rms_norm(x, gain)[0], block=2048)

    x, gain = normal(2, k), normal(k)
    program = fused(quantize, x, gain)
    assert_within_a_step(program.run(x, gain), rms_norm_oracle(x, gain, None))
    if k > 100_000:
        assert [launch.spill_bytes for launch in program.compile()] == [0]


@pytest.mark.parametrize("shape", [(1, 256), (37, 203)], ids=str)
def test_several_outputs_each_have_their_own_guarantee(shape):
    def block(x, residual, gain):
        summed = maps.add(x, residual)
        normed, inverse = maps.rms_norm(summed, gain)
        return summed, normed, inverse, *quantizers.whole_row(normed)

    x, residual, gain = arguments = normal(*shape), normal(*shape, seed=1), normal(shape[1])
    program = fused(block, *arguments)
    summed, normed, inverse, *quantized = program.run(*arguments)
    assert [each.exact for each in program.guarantees] == [True, False, False, False, False]
    assert_equal(summed, x + residual)
    torch.testing.assert_close(inverse, summed.float().square().mean(1).add(1e-6).rsqrt())
    torch.testing.assert_close(normed, rms_norm_oracle(summed, gain, None))
    assert_equal(tuple(quantized), oracles.quantized(normed))


def test_group_quantizer_after_a_norm():
    x, gain = normal(5, 256), normal(256)
    program = fused(lambda x, gain: quantizers.groups(maps.rms_norm(x, gain)[0], 64), x, gain)
    q, scale = program.run(x, gain)
    assert_within_a_step((q.view(5, 4, 64), scale), rms_norm_oracle(x, gain, None).view(5, 4, 64))


def gate_and_up(x, gate, gate_scale, up, up_scale):
    q, scale = quantizers.whole_row(x)
    return tuple(
        maps.dequantize(matmuls.plain(q, w), scale, w_scale)
        for w, w_scale in ((gate, gate_scale), (up, up_scale))
    )


@pytest.mark.parametrize("m", [1, 37])
@pytest.mark.parametrize("multiplied", [False, True])
def test_gate_and_up_share_a_launch(multiplied, m):
    x, *gate = layer(m, 72, 100)
    up = gate[0].flip(0), gate[1].flip(0)
    expected = oracles.linear(x, *gate), oracles.linear(x, *up)
    function = (lambda *given: maps.multiply(*gate_and_up(*given))) if multiplied else gate_and_up
    program = fused(function, x, *gate, *up)
    assert_exact(program, (x, *gate, *up), expected[0] * expected[1] if multiplied else expected)


def test_a_dot_never_feeds_a_dot_in_one_kernel():
    def linear(x, w, w_scale):
        q, scale = quantizers.whole_row(x)
        return maps.dequantize(matmuls.plain(q, w), scale, w_scale)

    x, w, w_scale = arguments = layer(5, 64, 64)
    program = fused(lambda x, *w: linear(linear(x, *w), *w), *arguments, launches=2)
    assert_exact(program, arguments, oracles.linear(oracles.linear(*arguments), w, w_scale))


def test_at_large_m_the_quantizer_joins_its_producer_and_not_the_dot():
    def block(x, gain, w, w_scale):
        q, scale = quantizers.whole_row(maps.rms_norm(x, gain)[0])
        return maps.dequantize(matmuls.swizzled(q, w), scale, w_scale)

    with torch.device("meta"):
        x, gain = torch.empty(2048, 4096).bfloat16(), torch.empty(4096).bfloat16()
        w, w_scale = torch.empty(4096, 4096, dtype=torch.int8).t(), torch.empty(4096)
    text = str(opt_fuse.capture(block, x, gain, w, w_scale, target="h100").optimize("auto"))
    kernels = text.split("tt.func")[1:]
    assert sorted(("tt.dot" in each, "tt.reduce" in each) for each in kernels) == [
        (False, True),
        (True, False),
    ]

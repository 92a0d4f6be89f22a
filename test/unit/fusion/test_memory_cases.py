"""Mistakes with shapes and memory that have shipped in public kernels."""

import pytest
import torch

import opt_fuse
from differential import refusals
from user_kernels import maps, matmuls, oracles, quantizers
from user_kernels.oracles import assert_equal, assert_exact, codes, fused, layer, normal


def test_a_row_of_zeros_keeps_the_guard_that_its_author_wrote():
    def linear(x, w, w_scale):
        q, scale = quantizers.whole_row(x)
        return maps.dequantize(matmuls.plain(q, w), scale, w_scale), scale

    x, *_ = arguments = layer(3, 40, 50)
    x[1] = 0
    y, scale = fused(linear, *arguments).run(*arguments)
    assert_equal(y, oracles.linear(*arguments))
    assert scale[1] == torch.tensor(1e-6) / torch.tensor(127.0)


@pytest.mark.parametrize("k", [64, 50])
def test_a_row_of_zeros_keeps_the_nan_of_an_author_who_wrote_none(k):
    def linear(x, w, w_scale):
        q, scale = quantizers.unguarded_fp8(x)
        return maps.dequantize(matmuls.plain(q, w), scale, w_scale)

    x, w = normal(3, k), normal(40, k).to(torch.float8_e4m3fn).t()
    x[1] = 0
    y = fused(linear, x, w, torch.ones(40)).run(x, w, torch.ones(40))
    assert y.isnan().all(1).tolist() == y.isnan().any(1).tolist() == [False, True, False]


def test_a_group_of_zeros_adds_nothing():
    def linear(x, w, w_scale):
        q, scale = quantizers.groups(x, 32)
        return matmuls.group_scaled(q, w, scale, w_scale)

    x = torch.full((3, 96), 127.0)
    x[:, 32:64] = 0
    arguments = x, torch.ones(40, 96, dtype=torch.int8).t(), torch.ones(3, 40)
    assert_equal(fused(linear, *arguments).run(*arguments), torch.full((3, 40), 64 * 127.0))


@pytest.mark.parametrize("k", [34, 1, 31, 33, 257])
def test_the_tail_of_k_is_counted_and_its_padding_is_not(k):
    def count(x, w):
        return matmuls.plain(maps.add(x, x, out=torch.empty_like(x, dtype=torch.int8)), w)

    arguments = torch.full((3, k), 0.5), torch.ones(40, k, dtype=torch.int8).t()
    assert_exact(fused(count, *arguments), arguments, torch.full((3, 40), k, dtype=torch.int32))


@pytest.mark.parametrize("k", [34, 203])
@pytest.mark.parametrize("weight_offset", [False, True])
def test_padding_does_not_quantize_to_the_zero_point(weight_offset, k):
    """With an offset on both sides, neither operand's padding is 0 unless it is masked again."""

    def linear(x, words, w_zero, column_sums):
        q, _, zero = quantizers.asymmetric(x)
        return maps.remove_zero_point(matmuls.packed_int4(q, words, w_zero), zero, column_sums)

    x = normal(5, k).abs() + 1
    nibbles = codes(k + k % 2, 40, low=0, high=15, dtype=torch.uint8)
    w_zero = torch.full((40,), 8 * weight_offset, dtype=torch.int32)
    w = nibbles[:k].int() - w_zero
    low, high = x.float().aminmax(dim=1, keepdim=True)
    scale = (high - low) / torch.tensor(255.0)
    centred = torch.minimum(torch.round(x.float() / scale), 255 + torch.round(low / scale))
    arguments = x, nibbles[::2] | nibbles[1::2] << 4, w_zero, w.sum(0).int()
    assert_exact(fused(linear, *arguments), arguments, oracles.product(centred, w))


@pytest.mark.parametrize(("scales", "total"), [([1, 8], 288), ([1, 8, 2, 16, 4], 992)])
def test_each_group_in_a_k_tile_has_its_own_scale(scales, total):
    def linear(a, b, a_scale, b_scale, gain):
        return maps.multiply(matmuls.group_scaled(a, b, a_scale, b_scale), gain)

    k = 32 * len(scales)
    ones = torch.ones(3, k, dtype=torch.int8), torch.ones(40, k, dtype=torch.int8).t()
    arguments = (
        *ones,
        torch.tensor([scales] * 3).float(),
        torch.ones(k // 32, 40),
        torch.ones(3, 40),
    )
    assert_equal(fused(linear, *arguments).run(*arguments), torch.full((3, 40), float(total)))


@pytest.mark.parametrize("m", [1, 17])
def test_an_int8_dot_is_summed_in_integers(m):
    def product(x, w):
        return matmuls.swizzled(quantizers.there_and_back(x, block=512)[0], w)

    arguments = torch.ones(m, 2049), torch.full((32, 2049), 127, dtype=torch.int8).t()
    expected = torch.full((m, 32), 33_048_321, dtype=torch.int32)
    assert_exact(fused(product, *arguments), arguments, expected)


def test_lanes_outside_a_buffer_that_reach_no_store_are_neither_refused_nor_read():
    """The evaluator fails the optimized program if a value from outside reaches a store."""

    def linear(x, w, w_scale):
        q, scale = quantizers.groups(x, 32)
        return matmuls.group_scaled(q, w, scale, w_scale)

    arguments = (
        torch.full((1, 64), 127.0),
        torch.ones(3, 64, dtype=torch.int8).t(),
        torch.ones(2, 3),
    )
    program = fused(linear, *arguments)
    assert not refusals(program)
    assert_equal(program.run(*arguments), torch.full((1, 3), 64 * 127.0))


def test_lanes_outside_a_buffer_that_reach_a_store_are_refused():
    def too_far(x, short):
        return maps.add(maps.multiply(x, x), short)

    program = opt_fuse.capture(too_far, normal(4, 64), normal(3, 64)).optimize("always")
    assert program.launch_count == 2
    assert any("bounds" in remark.name for remark in refusals(program))


@pytest.mark.parametrize("shape", [(0, 40, 64), (3, 0, 64)], ids=str)
def test_an_empty_axis(shape):
    def linear(x, w, w_scale, other):
        q, scale = quantizers.whole_row(x)
        return maps.dequantize(matmuls.plain(q, w), scale, w_scale), maps.add(other, other)

    arguments = *layer(*shape), normal(2, 3)
    y, doubled = fused(linear, *arguments, launches=(1, 2)).run(*arguments)
    assert y.shape == shape[:2]
    assert_equal(doubled, 2 * arguments[3])

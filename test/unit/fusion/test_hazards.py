"""Around a hazard, what is legal still fuses, and memory ends as torch says that it should."""

import inspect

import pytest
import torch

from differential import copies, refusals
from user_kernels import maps, matmuls, oracles, quantizers
from user_kernels.oracles import assert_equal, assert_exact, fused, layer, normal

SHAPES = pytest.mark.parametrize("shape", [(1, 96, 96), (37, 203, 203)], ids=str)


def finish(q, scale, w, w_scale, out=None):
    return maps.dequantize(matmuls.plain(q, w), scale, w_scale, out=out)


def run_on_copies(program, arguments):
    arguments = copies(arguments)
    return program.run(*arguments), arguments


def assert_explained(program, *modules):
    """A refusal names its reason, a line of the user's, and what would lift it."""
    assert refusals(program)
    for remark in refusals(program):
        assert remark.name and remark.remedy and remark.where.line > 0
        assert remark.where.file in [__file__, *map(inspect.getfile, modules)]


@SHAPES
def test_intermediates_that_are_returned_are_still_written(shape):
    def linear(x, w, w_scale):
        q, scale = quantizers.whole_row(x)
        product = matmuls.plain(q, w)
        return maps.dequantize(product, scale, w_scale), q, scale, product

    x, w, _ = arguments = layer(*shape)
    q, scale = oracles.quantized(x)
    expected = oracles.linear(*arguments), q, scale, oracles.product(q, w)
    assert_exact(fused(linear, *arguments), arguments, expected)


@SHAPES
def test_an_intermediate_that_torch_reads_later(shape):
    def linear(x, w, w_scale):
        q, scale = quantizers.whole_row(x)
        return finish(q, scale, w, w_scale), q.flip(1)

    arguments = layer(*shape)
    expected = oracles.linear(*arguments), oracles.quantized(arguments[0])[0].flip(1)
    assert_exact(fused(linear, *arguments), arguments, expected)


@SHAPES
def test_an_intermediate_in_the_callers_workspace(shape):
    def linear(x, w, w_scale, q, scale):
        return finish(*quantizers.whole_row(x, q, scale), w, w_scale)

    x, *_ = inputs = layer(*shape)
    arguments = *inputs, torch.ones_like(x, dtype=torch.int8), torch.ones(len(x))
    y, after = run_on_copies(fused(linear, *arguments), arguments)
    assert_equal((y, *after[3:]), (oracles.linear(*inputs), *oracles.quantized(x)))


@SHAPES
@pytest.mark.parametrize("by_kernel", [False, True])
def test_an_input_overwritten_in_between(by_kernel, shape):
    def linear(x, w, w_scale):
        q, scale = quantizers.whole_row(x)
        maps.multiply(x, x, out=x) if by_kernel else x.mul_(x)
        return finish(q, scale, w, w_scale)

    x, *_ = arguments = layer(*shape)
    program = fused(linear, *arguments, launches=2 if by_kernel else (1, 2))
    y, after = run_on_copies(program, arguments)
    assert_equal((y, after[0]), (oracles.linear(*arguments), x * x))


@SHAPES
def test_an_intermediate_changed_in_between(shape):
    def linear(x, w, w_scale):
        q, scale = quantizers.whole_row(x)
        q[:, 3:9] = 5
        return finish(q, scale, w, w_scale)

    x, w, w_scale = arguments = layer(*shape)
    q, scale = oracles.quantized(x)
    q[:, 3:9] = 5
    expected = oracles.scaled(oracles.product(q, w), scale, w_scale)
    assert_exact(fused(linear, *arguments, launches=(1, 2)), arguments, expected)


@SHAPES
@pytest.mark.parametrize("shift", [0, 1, 48])
def test_an_output_that_overlaps_the_input(shift, shape):
    """One program would overwrite a row of x that the others have yet to quantize."""

    def linear(x, w, w_scale, out):
        return finish(*quantizers.whole_row(x), w, w_scale, out)

    x, w, w_scale = layer(*shape)
    memory = torch.cat([x.flatten(), torch.ones(shift, dtype=x.dtype)])
    arguments = memory[: x.numel()].view_as(x), w, w_scale, memory[shift:].view_as(x)
    program = fused(linear, *arguments, launches=2)
    assert_equal(run_on_copies(program, arguments)[1][3], oracles.linear(x, w, w_scale))
    assert_explained(program, quantizers, matmuls, maps)


def test_views_of_one_buffer_that_do_not_overlap():
    def linear(both, w, w_scale):
        finish(*quantizers.whole_row(both[0]), w, w_scale, both[1])

    x, w, w_scale = layer(37, 64, 64)
    arguments = torch.stack([x, x]), w, w_scale
    after = run_on_copies(fused(linear, *arguments), arguments)[1][0]
    assert_equal(after, torch.stack([x, oracles.linear(x, w, w_scale)]))


@SHAPES
def test_a_residual_updated_in_place_by_the_epilogue(shape):
    def block(x, w, w_scale, residual):
        maps.add(finish(*quantizers.whole_row(x), w, w_scale), residual, out=residual)

    *inputs, residual = arguments = *layer(*shape), normal(*shape[:2], seed=1)
    after = run_on_copies(fused(block, *arguments), arguments)[1][3]
    assert_equal(after, oracles.linear(*inputs) + residual)


def test_a_producer_in_place_then_its_quantizer():
    def block(x, residual):
        return quantizers.there_and_back(maps.add(x, residual, out=residual))

    x, residual = arguments = normal(37, 203), normal(37, 203, seed=1)
    quantized, after = run_on_copies(fused(block, *arguments), arguments)
    assert_equal((*quantized, after[1]), (*oracles.quantized(x + residual), x + residual))


def test_a_transposed_write_over_the_input():
    def square_then_transpose(x, y):
        maps.add(maps.multiply(x, x), y, out=x.t())

    x, y = arguments = normal(96, 96), normal(96, 96, seed=1)
    after = run_on_copies(fused(square_then_transpose, *arguments, launches=2), arguments)[1]
    assert_equal(after[0], (x * x + y).t())


@pytest.mark.parametrize("rest", ["zeros", "argument", "another kernel"])
def test_a_partly_written_buffer(rest):
    def linear(x, w, w_scale, cache):
        padded = cache if rest == "argument" else torch.zeros_like(cache)
        if rest == "another kernel":
            maps.add(x, x, out=padded[:, 50:])
        maps.multiply(x, x, out=padded[:, :50])
        return finish(*quantizers.whole_row(padded), w, w_scale)

    x, (cache, w, w_scale) = normal(37, 50), layer(37, 45, 100)
    tail = {"zeros": torch.zeros_like(x), "argument": cache[:, 50:], "another kernel": x + x}[rest]
    arguments = x, w, w_scale, cache
    program = fused(linear, *arguments, launches=(1, 3 if rest == "another kernel" else 2))
    assert_exact(program, arguments, oracles.linear(torch.cat([x * x, tail], 1), w, w_scale))


def test_a_workspace_used_by_two_layers():
    def two_layers(x, y, w, w_scale):
        q, scale = quantizers.whole_row(x)
        first = finish(q, scale, w, w_scale)
        return first, finish(*quantizers.whole_row(y, q, scale), w, w_scale)

    (x, *weights), y = layer(5, 45, 100), normal(5, 100, seed=1)
    expected = oracles.linear(x, *weights), oracles.linear(y, *weights)
    assert_exact(fused(two_layers, x, y, *weights, launches=(1, 2)), (x, y, *weights), expected)


@SHAPES
@pytest.mark.parametrize("is_imported", [True, False])
def test_a_torch_op_in_the_middle(shape, is_imported):
    def linear(x, w, w_scale):
        q, scale = quantizers.whole_row(maps.add(x, x))
        return finish(q.flip(1) if is_imported else q.rot90(2).flip(0), scale, w, w_scale)

    x, w, w_scale = arguments = layer(*shape)
    expected = oracles.linear((x + x).flip(1), w, w_scale)
    assert_exact(fused(linear, *arguments, launches=1 if is_imported else 2), arguments, expected)


def test_an_unrelated_torch_op_does_not_get_in_the_way():
    def linear(x, w, w_scale):
        q, scale = quantizers.whole_row(x)
        return finish(q, scale, w.flip(0), w_scale * 2)

    x, w, w_scale = arguments = layer(37, 45, 100)
    assert_exact(fused(linear, *arguments), arguments, oracles.linear(x, w.flip(0), w_scale * 2))


def test_a_gather_in_the_middle():
    def linear(x, order, w, w_scale):
        q, scale = quantizers.whole_row(maps.add(x, x))
        return finish(maps.gather_rows(q, order), scale, w, w_scale)

    (x, w, w_scale), order = layer(37, 45, 100), torch.arange(37) * 5 % 37
    q, scale = oracles.quantized(x + x)
    program = fused(linear, x, order, w, w_scale)
    expected = oracles.scaled(oracles.product(q[order], w), scale, w_scale)
    assert_exact(program, (x, order, w, w_scale), expected)


def test_a_scan_in_the_middle():
    def linear(x, w, w_scale):
        q, scale = quantizers.whole_row(x)
        return maps.dequantize(maps.running_sum(matmuls.plain(q, w)), scale, w_scale)

    x, w, w_scale = arguments = layer(37, 45, 100)
    q, scale = oracles.quantized(x)
    program = fused(linear, *arguments, launches=3)
    assert_exact(
        program, arguments, oracles.scaled(oracles.product(q, w).cumsum(1), scale, w_scale)
    )
    assert_explained(program, maps)

"""GEMV kernels that are written as sums: their values, their merges, and their compiled loops."""

import importlib.util
import itertools

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import opt_fuse
from corpus import CHAINS
from corpus.inputs import Inputs
from corpus.measure import capture
from layer_kernels import capture_w8a8, optimized
from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.builder import get_attribute
from opt_fuse.dialects_ext.expr.index import Index
from opt_fuse.dialects_ext.expr.scalar_ir import evaluate_op
from opt_fuse.dialects_ext.numerics.formats import BF16, F16, F32, I32
from opt_fuse.kernels import w8a8
from opt_fuse.passes.planning.fields import without_conversion
from opt_fuse.targets.tiles import ImpossibleTile
from vector_products import CASES, between, gemv_kernel

_EMULATED = {"bytes-in-chunks": "h100", "nibbles": "mi300x", "nibbles-in-words": "h100"}


@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param(name, target, marks=() if _EMULATED.get(name) == target else pytest.mark.slow)
        for name, target in itertools.product(CASES, ["h100", "mi300x"])
    ],
)
def test_a_prologue_and_an_epilogue_merge_and_give_the_exact_product(name, target):
    function, arguments, expected = between(*CASES[name])
    program = opt_fuse.capture(function, *arguments, target=target).optimize("always")
    (launch,) = program.host.launches
    assert launch.grid[0] > 1
    assert "fuse.fill" not in str(program)
    assert torch.equal(program.run(*arguments, executor="emulator"), expected)


@pytest.mark.parametrize("format", [F16, BF16, F32], ids=lambda format: format.name)
def test_a_field_becomes_the_same_float_without_a_conversion(format):
    word = expr.load(I32, 0, Index.of(0))
    words = np.random.default_rng(0).integers(-(2**31), 2**31, 64).astype(np.int32)
    words[:2] = 0, -1

    def value(node):
        if isinstance(node, expr.Op):
            return evaluate_op(node, [value(operand) for operand in node.operands])
        return words if node is word else np.full(len(words), node.array)

    for shift, width in itertools.product(range(32), range(1, 10)):
        moved = expr.op("arith.shrsi", [word, expr.const(shift, I32)])
        field = expr.op("arith.andi", [moved, expr.const(2**width - 1, I32)])
        converted = expr.op("arith.sitofp", [field], format)
        rewritten = without_conversion(converted)
        assert value(rewritten).tobytes() == value(converted).tobytes()
        assert rewritten is not converted or width not in (1, 2, 4, 8) or shift % width


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("k", [4096, 14336])
@pytest.mark.parametrize("name", ["gemlite-int4-gemv", "gemlite-int4-gemv-reversed"])
def test_auto_merges_gemlites_kernels_and_shares_the_prologue_among_columns(name, k):
    if not all(map(importlib.util.find_spec, CHAINS[name].packages)):
        pytest.skip("a package of the corpus is not installed")
    program = capture(CHAINS[name], Inputs(1, 4096, k, "meta"))[0].optimize()
    (launch,) = program.host.launches
    assert get_attribute(launch.op, "fuse.tile")["block_n"] >= 8
    assert launch.grid[0] >= 128


@triton.jit
def _less_each_groups_sum(x, out, GROUP: tl.constexpr):
    lanes = tl.arange(0, 128)
    at = tl.program_id(0) * GROUP + lanes
    values = tl.load(x + at, lanes < GROUP, 0)
    tl.store(out + at, values - tl.sum(values), lanes < GROUP)


@pytest.mark.parametrize(("group", "launches"), [(128, 1), (127, 2)])
def test_auto_merges_no_sum_that_each_element_would_repeat(group, launches):
    n, k = 4096, 32 * group

    def layer(x, weights, scales):
        centred, out = torch.empty_like(x), x.new_empty(n)
        _less_each_groups_sum[(k // group,)](x, centred, group)
        gemv_kernel[(n // 32,)](centred, weights, scales, out, n, k, k, 1, 8, 64, False)
        return out

    with torch.device("meta"):
        arguments = torch.empty(k), torch.empty(n, k, dtype=torch.int8), torch.empty(64, n)
    assert opt_fuse.capture(layer, *arguments, target="h100").optimize().launch_count == launches


def test_a_tile_whose_reduction_triton_compiles_wrongly_gives_way():
    torch.manual_seed(0)
    codes, weights = torch.randint(-60, 60, (2, 64)), torch.randint(-127, 128, (8, 64)).char()
    codes[0, 5], codes[1, 50] = 127, -127
    x = (codes * torch.tensor([[1], [4]])).bfloat16()
    expected = (x.double() @ weights.double().T).bfloat16()
    program = opt_fuse.capture(w8a8.linear, x, weights, torch.ones(8), target="mi300x")
    fused = optimized(program, "always", retile=True, tile="2x4x64:gemv=1")
    assert torch.equal(fused.run(x, weights, torch.ones(8), executor="emulator"), expected)


def test_a_gemv_tile_too_large_for_a_tensor_is_impossible():
    with pytest.raises(ImpossibleTile, match="more than a Triton tensor"):
        optimized(capture_w8a8(128, 128, 128, "h100"), "always", tile="128x128x128:gemv=1")

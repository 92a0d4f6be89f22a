"""A split K that the last program of each tile finishes, and the counters at which they meet."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import opt_fuse
import opt_fuse.jax
from launch_kernels import layer, linear_oracle, scale, subtract
from layer_kernels import capture_matmul, matmul, optimized
from opt_fuse import kernels
from opt_fuse.dialects_ext.builder import get_attribute
from opt_fuse.kernels import w8a8
from opt_fuse.passes.planning.launch_cost import launch_costs
from opt_fuse.runtime.emulator import launch as emulator
from opt_fuse.runtime.evaluator import launch as evaluator
from opt_fuse.runtime.evaluator.errors import RaceError
from opt_fuse.support.errors import InvalidProgram
from opt_fuse.targets.cost.problems import plain_matmul
from opt_fuse.targets.cost.ranking import best_tile, microseconds
from opt_fuse.targets.cost.search_space import variations
from opt_fuse.targets.gpus import gpu_named
from opt_fuse.targets.tiles import Tile
from resized import optimized_quickly, summary
from stand_in import StandIn

TWO = "16x16x128:num_stages=2:split_k=4"
ONE = f"{TWO}:one_launch=1"
TARGETS = ["h100", "mi300x"]
QUICK = ["h100", pytest.param("mi300x", marks=pytest.mark.slow)]


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def codes(*shape):
    return (normal(*shape) * 40).clamp(-127, 127).to(torch.int8)


def fills(program):
    return str(program).count('"fuse.fill"')


def tiles(program):
    given = (get_attribute(launch.op, "fuse.tile") for launch in program.host.launches)
    return [tile and Tile.from_dict(tile) for tile in given]


def scaled_product(m):
    """Operands with a scale for each 128 of K, and their product in f64."""
    a, b, *scales = normal(m, 1024).half(), normal(24, 1024).half(), normal(m, 8), normal(24, 8)
    left, right = (
        x.double() * s.repeat_interleave(128, 1) for x, s in zip((a, b), scales, strict=True)
    )
    return (a, b, *scales), left @ right.T


@pytest.mark.parametrize(
    ("target", "m"), [pytest.param("h100", 1, marks=pytest.mark.slow), ("h100", 19), ("mi300x", 3)]
)
def test_it_has_the_bits_of_two_launches_in_any_order_of_programs(target, m, monkeypatch):
    tensors, expected = scaled_product(m)
    program = opt_fuse.capture(matmul, *tensors, target=target)
    one, two = (optimized(program, tile=tile) for tile in (ONE, TWO))
    assert (one.launch_count, two.launch_count) == (1, 2)
    result = two.run(*tensors, executor="emulator")
    torch.testing.assert_close(result, expected.half(), rtol=2e-3, atol=2e-2)
    assert torch.equal(one.run(*tensors, executor="emulator"), result)
    order = np.random.default_rng(m).permutation(one.host.launches[0].grid[0])
    batch = emulator.Batch
    monkeypatch.setattr(emulator, "_BATCH_THREADS", 3 * 256)
    monkeypatch.setattr(emulator, "Batch", lambda at, ids, *rest: batch(at, order[ids], *rest))
    assert torch.equal(one.run(*tensors, executor="emulator"), result)
    monkeypatch.setattr(evaluator, "LANES_PER_BATCH", 3 * 16 * 128)
    assert torch.equal(one.run(*tensors), two.run(*tensors))


@pytest.mark.parametrize(
    ("pattern", "edit"),
    [
        (r'"ttg.barrier"\(\) : \(\) -> \(\)', "arith.constant true"),
        ("add, acq_rel", "add, relaxed"),
        ("add, acq_rel", "add, acquire"),
        ("add, acq_rel", "add, release"),
        (r"tt.atomic_rmw .* -> i32", "arith.constant 3 : i32"),
    ],
    ids=["no barrier", "relaxed", "no release", "no acquire", "no atomic"],
)
def test_the_evaluator_reports_parts_that_are_not_handed_over(pattern, edit):
    tensors, _ = scaled_product(3)
    text = str(optimized(opt_fuse.capture(matmul, *tensors), tile=ONE))
    edited, count = re.subn(pattern, edit, text)
    assert count == 1
    with pytest.raises(RaceError):
        opt_fuse.parse(edited).run(*tensors)


def gate_and_up(x, gate, up, residual):
    """Two products, of which one is a result too, and an update in place."""
    gates, ups = matmul(x, gate), matmul(x, up)
    difference = subtract(gates.view(-1), ups.view(-1))
    subtract(residual.view(-1), difference, out=residual.view(-1))
    return gates, scale(difference, 3)


@pytest.mark.parametrize("target", QUICK)
def test_two_products_with_several_results_and_one_in_place(target):
    x, gate, up = codes(5, 512), codes(24, 512), codes(24, 512).flip(0)
    residual = torch.ones(5, 24, dtype=torch.int32)
    program = opt_fuse.capture(gate_and_up, x, gate, up, residual, target=target)
    one = optimized(program, "always", tile=ONE)
    assert [tile.split_k for tile in tiles(one)] == [4]
    gates, tripled = one.run(x, gate, up, residual, executor="emulator")
    difference = x.int() @ (gate.int() - up.int()).T
    assert torch.equal(gates, x.int() @ gate.int().T)
    assert torch.equal(tripled.view(5, 24), 3 * difference)
    assert torch.equal(residual, 1 - difference)


def test_groups_of_packed_weights():
    x, weights = normal(3, 1024).bfloat16(), kernels.quantize_int4(normal(24, 1024).bfloat16())
    program = opt_fuse.capture(kernels.matmul_int4, x, *weights, target="h100")
    one, two = (optimized(program, tile=tile).run(x, *weights) for tile in (ONE, TWO))
    assert torch.equal(one, two)
    torch.testing.assert_close(one, program.run(x, *weights))


def two_layers(target="h100"):
    """A quantizer that zeroes the counters of one product, which zeroes those of the next."""

    def function(x, w, w_scale):
        return w8a8.linear(x, w, w_scale), w8a8.linear(x, w, w_scale)

    tensors = layer(3, 24, 512)
    program = opt_fuse.capture(function, *tensors, target=target)
    return optimized(program, "never", tile=ONE, retile=True), tensors


def test_an_earlier_launch_zeroes_the_counters_and_else_a_fill_does():
    program, tensors = two_layers()
    assert (fills(program), str(program).count("fuse.clears")) == (0, 2)
    assert str(opt_fuse.parse(str(program)).optimize()) == str(program)
    assert len(launch_costs(program.module, gpu_named("h100"))) == program.launch_count
    merged = program.optimize("always")
    for each in (program, program.retargeted("mi300x"), merged):
        assert all(torch.equal(y, linear_oracle(*tensors)) for y in each.run(*tensors))
    assert fills(optimized(capture_matmul(3, 24, 512, "int8", "int8", "h100"), tile=ONE)) == 1


def test_a_merge_of_the_launch_that_zeroed_them_brings_a_fill():
    def function(y, a, b):
        return scale(scale(y)), matmul(a, b)

    y, a, b = torch.arange(40), codes(3, 512), codes(24, 512)
    apart = optimized(opt_fuse.capture(function, y, a, b), "never", tile=ONE, retile=True)
    merged = apart.optimize("always")
    assert (fills(apart), fills(merged), merged.launch_count) == (0, 1, 2)
    assert torch.equal(merged.run(y, a, b)[1], a.int() @ b.int().T)


def test_the_position_of_the_counters_is_verified():
    text = str(optimized(capture_matmul(3, 24, 512, "int8", "int8", "h100"), tile=ONE))
    with pytest.raises(InvalidProgram, match="must be the position of a buffer"):
        opt_fuse.parse(re.sub(r"fuse.counts = \d+", "fuse.counts = 40", text))


@pytest.mark.parametrize("target", QUICK)
def test_each_call_through_tritons_launcher_has_its_own_counters(target):
    program, tensors = two_layers(target)
    with StandIn(target):
        for _ in range(2):
            results = program.run(*tensors, executor="triton")
            assert all(torch.equal(y, linear_oracle(*tensors)) for y in results)


def test_xla_zeroes_them_on_each_call():
    def function(a, b):
        return matmul(a, b), matmul(a, b[:16])

    a, b = codes(3, 512), codes(24, 512)
    call = opt_fuse.jax.call(optimized(opt_fuse.capture(function, a, b), "never", tile=ONE))
    for _ in range(2):
        whole, part = call(a.numpy(), b.numpy())
        assert np.array_equal(whole, a.int() @ b.int().T)
        assert np.array_equal(part, whole[:, :16])


def test_a_split_that_spills_gives_way_to_another():
    tile = "128x128x32:num_warps=2:split_k=2:one_launch=1"
    a, b = codes(128, 8192), codes(128, 8192)
    fitted = optimized(opt_fuse.capture(matmul, a, b, target="h100"), tile=tile).fitted()
    (kept,) = tiles(fitted)
    assert kept != Tile.parse(tile)
    assert kept.split_k > 1
    assert fills(fitted) == 1
    assert torch.equal(fitted.run(a, b), a.int() @ b.int().T)


def test_specialized_warps_leave_the_parts_to_a_second_launch():
    program = capture_matmul(3, 24, 512, "int8", "int8", "h100")
    split = optimized(program, tile=f"{ONE}:warp_specialize=1")
    assert split.launch_count == 2
    assert "parts-cannot-meet" in [remark.name for remark in split.remarks]


@pytest.mark.parametrize("target", TARGETS)
def test_the_model_takes_it_only_where_the_counters_cost_nothing(target):
    gpu, alone = gpu_named(target), plain_matmul(16, 512, 16384, "bfloat16", "int8", "NT")
    alone = replace(alone, any_schedule=True)
    after = replace(alone, zeroed_counters=True)
    one, two = (best_tile(problem, gpu)[0] for problem in (after, alone))
    assert (one.one_launch, two.one_launch) == (True, False)
    assert microseconds(alone, one, gpu) > microseconds(after, one, gpu) + 1
    offered = {(tile.split_k, tile.one_launch) for tile in variations(one, after, gpu)}
    assert {(1, False), (one.split_k, False)} <= offered


def narrow_layer(x, gain, w):
    return matmul(kernels.rms_norm(x, gain), w)


def test_an_authors_norm_is_emitted_to_zero_them_and_a_bucket_shares_the_plan(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("OPT_FUSE_CACHE_DIR", str(tmp_path))
    w, gain = normal(32, 8192).bfloat16(), torch.ones(8192).bfloat16()
    for rows in (16, 11):
        x = normal(rows, 8192).bfloat16()
        original = opt_fuse.capture(narrow_layer, x, gain, w, target="h100")
        program, is_quick = optimized_quickly(original, fusion="auto")
        assert is_quick == (rows == 11)
        assert summary(program) == summary(original.optimize())
        assert ([tile.one_launch for tile in tiles(program)], fills(program)) == ([False, True], 0)
    normed = x.double() * x.double().square().mean(1, keepdim=True).rsqrt()
    expected = normed.bfloat16().double() @ w.double().T
    torch.testing.assert_close(program.run(x, gain, w), expected.bfloat16(), rtol=2e-2, atol=0.1)


def test_each_wave_of_cdna_waits_for_its_stores_before_the_barrier():
    program = optimized(capture_matmul(3, 24, 512, "int8", "int8", "h100"), tile=ONE)
    (launch,) = program.compile("mi300x")
    code = [f"{each.opcode} {each.operands}" for each in launch.listing.instructions]
    atomic = next(n for n, line in enumerate(code) if "atomic_add" in line)
    barrier = max(n for n in range(atomic) if code[n].startswith("s_barrier"))
    store = max(n for n in range(barrier) if re.match("(global|buffer)_store", code[n]))
    assert any("vmcnt(0)" in line for line in code[store:barrier])

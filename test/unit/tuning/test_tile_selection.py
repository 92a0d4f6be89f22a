from dataclasses import replace

import pytest
import torch

import opt_fuse
from layer_kernels import capture_matmul, capture_w8a8, matmul, meta, optimized
from opt_fuse import Tile
from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.expr.group import Buffer, Computation, groups_of
from opt_fuse.dialects_ext.expr.index import Axis, Index
from opt_fuse.dialects_ext.numerics.formats import F32
from opt_fuse.kernels import w8a8
from opt_fuse.passes.pipeline import default_pipeline, run_pipeline
from opt_fuse.passes.planning.launch_cost import launch_costs
from opt_fuse.passes.planning.workload import describe, tuning_key
from opt_fuse.targets import compile as compiling
from opt_fuse.targets.gpus import GPUS

H100 = GPUS["h100"]


def computation_of(program):
    """What the one group computes, once everything is fused."""
    fusing = [
        step for step in default_pipeline("always") if step.name.startswith(("raise", "fuse"))
    ]
    run_pipeline(program.module, fusing)
    with program.module.context:
        (group,) = groups_of(program.host)
    return group.computation


def remarks_named(program, name):
    return [remark.message for remark in program.remarks if remark.name == name]


@pytest.mark.parametrize("target", ["h100", "mi300x"])
@pytest.mark.parametrize(("m", "launches"), [(1, 1), (64, 2), (4096, 2)])
def test_auto_quantizes_inside_the_dot_only_at_small_m(target, m, launches, monkeypatch):
    monkeypatch.delattr(compiling, "_compile_text")  # Optimizing never compiles.
    program = capture_w8a8(m, 4096, 4096, target).optimize()
    assert program.launch_count == launches
    declined = remarks_named(program, "not-profitable")
    assert bool(declined) == (launches == 2)
    assert all("us merged and" in each and "repeat the prologue" in each for each in declined)


def test_a_fused_quantizer_is_described():
    problem = describe(computation_of(capture_w8a8(37, 512, 1024, "h100")), H100)
    assert (problem.m, problem.n, problem.k, problem.kind) == (37, 512, 1024, "int8")
    assert (problem.lhs.bits, problem.lhs.sweeps) == (16, 1)
    assert problem.lhs.instructions > 5 > problem.lhs.sweep_instructions > 0
    assert (problem.rhs.bits, problem.rhs.instructions, problem.rhs.sweeps) == (8, 0, 0)


def test_packing_scale_groups_and_precision_are_described():
    def described(*types, **options):
        return describe(
            computation_of(capture_matmul(64, 256, 1024, *types, "h100", **options)), H100
        )

    packed = described("bfloat16", "int4")
    assert (packed.kind, packed.rhs.bits, packed.rhs.along_k) == ("float16", 4, True)
    scaled = described("float8_e4m3fn", "float8_e4m3fn", scaled=True)
    assert (scaled.kind, scaled.k, scaled.k_group, scaled.batch) == ("float8", 1024, 128, 1)
    assert scaled.group_instructions >= 3
    assert [described(name, name).kind for name in ("tf32", "float32")] == ["tf32", "float32"]


@pytest.mark.parametrize("shares_weights", [True, False])
def test_the_groups_of_one_dot_are_not_taken_for_those_of_another(shares_weights):
    pair = Axis("pair", 2)

    def total(depth, lhs_step, rhs_step):
        k = Axis("k", depth)
        lhs, rhs = (
            expr.load(F32, slot, pair.index * step + k.index)
            for slot, step in enumerate((lhs_step, rhs_step))
        )
        return expr.reduce("arith.maximumf", expr.dot(lhs, rhs, k, F32), pair)

    value = expr.op("arith.addf", [total(64, 64, 0 if shares_weights else 64), total(16, 16, 16)])
    computation = Computation((Buffer(F32, 512, 16),) * 3, (expr.Write(2, (), Index.of(0), value),))
    problem = describe(computation, H100)
    sizes = (problem.batch, problem.m, problem.n, problem.k)
    assert sizes == ((1, 2, 1, 64) if shares_weights else (1, 1, 1, 128))


@pytest.mark.parametrize(("start", "width", "vector"), [(0, 1040, 16), (4, 1040, 4), (0, 1026, 2)])
def test_a_slice_limits_the_loads(start, width, vector):
    def sliced(a, b):
        return matmul(a[:, start : start + 1024], b)

    operands = meta(64, width, name="int8"), meta(256, 1024, name="int8")
    problem = describe(computation_of(opt_fuse.capture(sliced, *operands, target="h100")), H100)
    assert (problem.lhs.vector_bytes, problem.rhs.vector_bytes) == (vector, 16)


def test_one_key_serves_a_bucket_of_m():
    def key(m, n=512):
        return tuning_key(computation_of(capture_w8a8(m, n, 1024, "h100")), H100)

    assert key(1000) == key(1024) != key(1025)
    assert key(1024) != key(1024, n=256)


def test_an_authors_kernel_is_replaced_only_if_its_tile_is_poor():
    def after_auto(tile, fusion="auto"):
        program = capture_matmul(2048, 2048, 2048, "float16", "float16", "h100", tile)
        (launch,) = (result := program.optimize(fusion)).host.launches
        return launch.kernel_name, result

    name, kept = after_auto(Tile(128, 128, 64, 4, 4))
    assert name == "matmul_kernel"
    assert "us emitted and" in remarks_named(kept, "kept")[0]
    assert after_auto(Tile(16, 16, 16, 4, 1))[0] == "fused_matmul"
    assert after_auto(Tile(16, 16, 16, 4, 1), "never")[0] == "matmul_kernel"


def layer(m, n, k):
    generator = torch.Generator().manual_seed(k)
    x = torch.randn(m, k, generator=generator).bfloat16()
    return x, *w8a8.quantize_weights(torch.randn(n, k, generator=generator))


@pytest.mark.parametrize("m", [1, 5])
def test_an_integer_split_keeps_the_bits_and_its_epilogue(m):
    tensors = layer(m, 40, 512)
    program = opt_fuse.capture(w8a8.linear, *tensors, target="h100")
    split = optimized(program, "always", tile="16x16x64:split_k=4")
    assert [launch.grid[0] for launch in split.host.launches][0] == 3 * 4
    assert split.launch_count == 2
    assert all(guarantee.exact for guarantee in split.guarantees)
    assert torch.equal(split.run(*tensors), program.run(*tensors))


@pytest.mark.parametrize("scaled", [False, True])
def test_a_float_split_is_bounded_and_uses_no_atomics(scaled):
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randn(rows, 1024, generator=generator).half() for rows in (3, 24))
    scales = [torch.rand(rows, 8, generator=generator) for rows in (3, 24)] * scaled
    program = opt_fuse.capture(matmul, a, b, *scales, target="h100")
    split = optimized(program, tile="16x16x128:split_k=4")
    assert split.launch_count == 2
    assert "atomic" not in str(split)
    assert not split.guarantees[0].exact
    weighted = [
        side.double() * (scale.repeat_interleave(128, 1) if scaled else 1)
        for side, scale in zip((a, b), scales or (1, 1), strict=True)
    ]
    expected = (weighted[0] @ weighted[1].T).half()
    torch.testing.assert_close(split.run(a, b, *scales), expected, rtol=2e-3, atol=2e-3)
    assert str(split.optimize()) == str(split)


def test_a_tile_that_spills_gives_way_when_compiled_even_after_a_round_trip():
    tensors = layer(128, 128, 256)
    program = opt_fuse.capture(w8a8.linear, *tensors, target="h100")
    text = str(optimized(program, "always", tile="128x128x32:num_warps=2"))
    spilling = opt_fuse.parse(text)
    (launch,) = spilling.compile()
    assert launch.spill_bytes == 0
    assert "spills" in remarks_named(spilling.fitted(), "gave-way")[0]
    assert str(spilling) == text
    assert torch.equal(spilling.fitted().run(*tensors), program.run(*tensors))


def test_shared_memory_is_tritons_figure_not_the_estimate():
    program = capture_matmul(4096, 4096, 4096, "int8", "int8", "h100", Tile(128, 256, 128, 8, 4))
    (launch,) = program.compile()
    assert launch.shared_bytes == launch.kernel.metadata.shared >= 4 * 384 * 128
    assert launch.excess is None
    assert (
        f"needs {launch.shared_bytes} bytes of shared" in replace(launch, gpu=GPUS["l40s"]).excess
    )


def test_each_launch_has_a_cost():
    program = capture_w8a8(16, 512, 1024, "h100")
    quantize, product, dequantize = launch_costs(program.module, H100)
    assert quantize.bytes == 16 * 1024 * 3 + 16 * 2
    assert (product.bytes, product.operations) == (528 * 1024 + 16 * 512 * 4, 2 * 16 * 512 * 1024)
    assert (product.tile, product.peak) == (Tile(16, 32, 256, 4, 3), 1979e12)
    assert dequantize.bound == "launch"
    (fused,) = launch_costs(program.optimize("always").module, H100)
    assert fused.bytes == 16 * 1024 * 2 + 512 * 1024 + 512 * 4 + 16 * 512 * 2

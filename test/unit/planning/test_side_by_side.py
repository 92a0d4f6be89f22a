"""Products of different widths in one launch: their values, their plans and their code."""

import pytest
import torch

import opt_fuse
from few_rows import integers
from fuzzer import campaign
from fuzzer.check import check
from fuzzer.choices import Choices
from layer_kernels import matmul, matmul_kernel, optimized
from opt_fuse.dialects_ext.bindings import walk
from opt_fuse.dialects_ext.text.reader import parse_module
from opt_fuse.passes.planning.launch_cost import launch_costs
from opt_fuse.targets.gpus import gpu_named
from resized import optimized_quickly, summary
from side_by_side import CASES, HALVES, W8A8, differing, projections

EMULATED = {("split", "h100"), ("persistent", "mi300x"), ("rotary-pairs", "mi300x")}


@pytest.mark.parametrize("name", CASES)
def test_each_schedule_gives_the_exact_products(name):
    program, arguments, expected = CASES[name].build("h100")
    assert program.launch_count == CASES[name].launches
    assert not differing(program.run(*arguments), expected)


@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param(name, target, marks=[] if (name, target) in EMULATED else pytest.mark.slow)
        for name in CASES
        for target in ("h100", "mi300x")
        if (name, target) != ("descriptors", "mi300x")
    ],
)
def test_so_does_its_compiled_code(name, target):
    program, arguments, expected = CASES[name].build(target)
    assert program.launch_count == CASES[name].launches
    assert not differing(program.run(*arguments, executor="emulator"), expected)


def captured(make, m, widths, k, target="h100", **options):
    function, arguments, expected = projections(make, m, widths, k, target, **options)
    return opt_fuse.capture(function, *arguments, target=target), arguments, expected


def test_no_product_is_computed_twice_or_padded():
    """With a rotary embedding a program has 16 columns of each half of a head. Else it has 32."""
    original, *_ = captured(HALVES, 16, (128, 64, 96), 64, head=32)
    program = optimized(original, "always", tile="16x16x32")
    assert [launch.grid[0] for launch in program.host.launches] == [(128 + 64 + 96) // 32]
    (cost,) = launch_costs(program.module, gpu_named("h100"))
    assert cost.operations == 2 * 16 * (128 + 64 + 96) * 64


def test_products_of_one_width_share_their_loop():
    original, *_ = captured(HALVES, 16, (64, 64), 128)
    program = optimized(original, "always", tile="16x32x32")
    names = [op.name for op in walk(program.module.operation)]
    assert (names.count("scf.for"), names.count("tt.dot"), names.count("scf.if")) == (1, 2, 0)


def test_a_product_may_not_overwrite_what_its_sibling_reads():
    def function(x, narrow, square):
        first = matmul(x, narrow)
        matmul_kernel[1, 1](x, square, None, None, x, 16, 64, 64, 64, 64, 16, 64, 64, False, "ieee")
        return first

    x, narrow, square = (integers(rows, 64).half() for rows in (16, 32, 64))
    program = optimized(opt_fuse.capture(function, x, narrow, square), "always", tile="16x16x32")
    changed = x.clone()
    assert torch.equal(program.run(changed, narrow, square), x @ narrow.T)
    assert torch.equal(changed, x @ square.T)
    assert "scf.if" not in str(program)


def test_it_goes_through_text():
    original, arguments, expected = captured(HALVES, 3, (64, 32, 40), 64, head=32)
    program = original.optimize("always")
    read = opt_fuse.Program(parse_module(str(program)))
    assert str(read.optimize("always")) == str(program)
    assert not differing(read.run(*arguments), expected)


@pytest.mark.parametrize("head", [0, 32])
def test_a_bucket_takes_the_passes_once(head, tmp_path, monkeypatch):
    monkeypatch.setenv("OPT_FUSE_CACHE_DIR", str(tmp_path))
    for m in (64, 33):
        original, arguments, expected = captured(HALVES, m, (96, 32, 40), 64, head=head)
        program, is_quick = optimized_quickly(original, fusion="always")
        assert (program.launch_count, is_quick) == (1, m != 64)
        assert not differing(program.run(*arguments), expected)
    assert summary(program) == summary(original.optimize("always"))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["h100", "mi300x"])
@pytest.mark.parametrize("m", [1, 16, 256])
def test_auto_makes_q_k_and_v_one_launch_that_does_not_spill(m, target):
    original, *_ = captured(W8A8, m, (4096, 1024, 1024), 4096, target, head=128)
    program = original.optimize()
    assert program.launch_count <= (1 if m == 1 else 3)
    assert not any(launch.spill_bytes or launch.excess for launch in program.compile())


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 100), marks=pytest.mark.slow)])
def test_the_fuzzer_finds_nothing(seeds):
    found = campaign.Summary()
    for seed in seeds:
        found.add(seed, check(Choices(seed, {"generator": "projections"})))
    assert not found.failures, found
    assert found.share_fused >= 0.6, found

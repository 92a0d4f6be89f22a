"""Mixture-of-experts layers: their launches, and their values against a loop over experts."""

import functools
import importlib.util

import pytest
import torch

import opt_fuse
from compiled import compiled_mismatches
from differential import mismatches, outputs
from indexed_layers import routed_int4
from opt_fuse import kernels
from opt_fuse.passes.planning.launch_cost import launch_costs
from opt_fuse.runtime.emulator import CORNERS
from opt_fuse.targets.gpus import GPUS
from routed_layers import PATTERNS, Sizes, flag_gems, library, liger

pytestmark = pytest.mark.filterwarnings("ignore")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
MAKERS = {"library": library} | {
    kind: functools.partial(flag_gems, kind=kind) for kind in ("fp8", "int8", "block fp8")
}


def make(name, sizes, **options):
    if name != "library":
        needs("flag_gems", "conch")
    return MAKERS[name](sizes, **options)


def needs(*packages):
    if not all(map(importlib.util.find_spec, packages)):
        pytest.skip("a package of the corpus is not installed")


def check(layer, launches, target="h100", emulated=False):
    original, arguments = layer.capture(target), layer.arguments
    fused = original.optimize("always")
    assert fused.launch_count + fused.operator_count == launches
    if emulated:
        assert not compiled_mismatches(original, fused, arguments, CORNERS[:1])
    else:
        expected, actual = outputs(original.run, arguments), outputs(fused.run, arguments)
        assert not mismatches(expected, actual, fused.guarantees)
    result = fused.run(*arguments, executor="emulator" if emulated else "evaluator").float()
    # The loop rounds elsewhere, so a few of the second quantizer's codes differ.
    error, size = (result - layer.expected()).norm(dim=-1), layer.expected().norm(dim=-1)
    assert (error <= 0.06 * size).all()


@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.parametrize("pattern", [p if p == "other rank" else slow(p) for p in PATTERNS])
@pytest.mark.parametrize("name", ["library", "int8", slow("fp8"), slow("block fp8")])
def test_six_launches_become_three_at_most(name, pattern, is_sorted):
    check(make(name, Sizes(), pattern=pattern, is_sorted=is_sorted), 2 + is_sorted)


@pytest.mark.slow
@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.parametrize("m", [1, 16, 37])
@pytest.mark.parametrize("name", MAKERS)
def test_at_any_m(name, m, is_sorted):
    check(make(name, Sizes(m), pattern="other rank", is_sorted=is_sorted), 2 + is_sorted)


@pytest.mark.slow
@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize(("name", "target"), [("library", "mi300x"), ("int8", "h100")])
def test_on_the_emulator(name, target, pattern, is_sorted):
    layer = make(name, Sizes(), pattern=pattern, is_sorted=is_sorted, target=target)
    check(layer, 2 + is_sorted, target, emulated=True)


@pytest.mark.parametrize("emulated", [False, slow(True)])
@pytest.mark.parametrize("pattern", ["unused expert", slow("one expert"), slow("duplicates")])
def test_groups_between_offsets(pattern, emulated):
    needs("liger_kernel")
    check(liger(Sizes(), pattern), 3, emulated=emulated)


@pytest.mark.parametrize("emulated", [False, slow(True)])
def test_packed_int4_weights(emulated):
    needs("flag_gems")
    check(routed_int4(Sizes(), "other rank"), 1, emulated=emulated)


def test_column_major_codes_do_not_make_each_element_find_its_rows_maximum():
    def function(x, weight, scales, ids):
        codes, x_scales = kernels.quantize_fp8_rowwise(x)
        return kernels.routed_matmul_fp8(
            codes.t().contiguous().t(), x_scales, weight, scales, ids, order
        )

    with torch.device("meta"):
        x, ids = torch.empty(3, 8192), torch.empty(3, 2, dtype=torch.int32)
        order = kernels.sort_by_expert(ids, 4)
        weights = kernels.quantize_fp8_rowwise(torch.empty(4, 64, 8192))
    fused = opt_fuse.capture(function, x, *weights, ids, target="h100").optimize("always")
    assert any(remark.name == "costly-index" for remark in fused.remarks)


DECODING = Sizes(m=1, top_k=8, experts=128, width=2048, hidden=768)


@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.parametrize("name", ["library", slow("fp8"), slow("int8")])
def test_auto_merges_one_token(name, is_sorted):
    fused = make(name, DECODING, is_sorted=is_sorted, device="meta").capture().optimize()
    assert fused.launch_count + fused.operator_count <= 3


def test_only_the_experts_that_can_be_hit_are_priced():
    fused = library(DECODING, is_sorted=False, device="meta").capture().optimize()
    seconds = sum(cost.seconds for cost in launch_costs(fused.module, GPUS["h100"]))
    hit = 8 * 3 * 2048 * 768 / (GPUS["h100"].terabytes_per_second * 1e12)
    assert hit < seconds < 3 * hit


def test_the_library_takes_any_id_off_the_axis_for_another_rank():
    layer = library(Sizes(), is_sorted=False)
    *others, ids, factors = layer.arguments
    far, absent = ids.masked_fill(ids > 1, 99), ids.masked_fill(ids > 1, -1)
    fused = opt_fuse.fuse(layer.function, strict=True)
    order = kernels.sort_by_expert(far, 4, 16)
    expected = layer.function(*others, absent, factors)
    assert torch.equal(layer.function(*others, far, factors, *order), expected)
    torch.testing.assert_close(fused(*others, far, factors), expected, atol=0.02, rtol=0.02)

"""After `legalize-round-even`, any chain of rounding steps gives what torch gives."""

import random
import re

import pytest
import torch

from lone_kernels import evaluate_module
from opt_fuse.dialects_ext.host import kernels_of
from opt_fuse.dialects_ext.numerics.formats import FORMATS
from opt_fuse.dialects_ext.text.reader import parse_module, print_module
from opt_fuse.passes.legalize_round_even import LegalizeRoundEven
from opt_fuse.passes.pipeline import run_pipeline
from opt_fuse.targets.compile import compile_kernel
from opt_fuse.targets.gpus import gpu_named
from rounding_chains import as_numpy, chain_oracle, chain_text, hard_inputs, torch_type

FLOATS = ["bf16", "f16", "f32", "f64"]
SETTINGS = [("h100", True), ("h100", False), ("mi300x", True), ("mi350x", True)]
ROUND, TO_I8 = ("round",), ("fptosi", "i8")
THROUGH_BF16 = [("truncf", "bf16"), ("extf", "f32")]

MERGED = {
    "clamp": [ROUND, ("clamp", -127, 127, "none"), TO_I8],
    "clamp first": [("clamp", -128, 127, "none"), ROUND, TO_I8],
    "clamp that keeps NaN": [ROUND, ("clamp", -127, 127, "all"), TO_I8],
    "max then min": [ROUND, ("maxnumf", -127), ("minnumf", 127), TO_I8],
    "min then max": [ROUND, ("minnumf", 127), ("maxnumf", -128), TO_I8],
    "saturating": [("nan", 0), ROUND, ("maxnumf", -128), ("minnumf", 127), TO_I8],
    "unsigned": [ROUND, ("maxnumf", 0), ("minnumf", 255), ("fptoui", "i8")],
    "four bits": [ROUND, ("maximumf", -8), ("minimumf", 7), ("fptosi", "i32")],
    "fractional limits": [ROUND, ("clamp", -7.5, 6.5, "none"), ("fptosi", "i64")],
}


def check(source, steps, target, inline_asm, module=None):
    """Legalize a chain, compare it with torch, and return the module and the pass's counters."""
    text, result = chain_text(source, steps)
    module = module or parse_module(text, trusted=True)
    report = run_pipeline(module, [LegalizeRoundEven(inline_asm)], target)
    x = hard_inputs(source)
    if re.search(r"fpto.i .*[fi]64|llrint", print_module(module)):  # NaN need not give 0 in these.
        x = x.where(~x.isnan(), 0)
    out = torch.zeros(len(x), dtype=torch_type(result))
    evaluate_module(module, [len(x) // 1024], as_numpy(x), as_numpy(out))
    torch.testing.assert_close(out, chain_oracle(x, steps), rtol=0, atol=0, equal_nan=True)
    legal = print_module(module)
    assert "math.roundeven" not in legal
    assert "inline_asm" not in legal or (inline_asm and target == "h100")
    run_pipeline(module, [LegalizeRoundEven(inline_asm)], target)
    assert print_module(module) == legal
    return module, {name for _, name in report.counters}


@pytest.mark.parametrize(("target", "inline_asm"), SETTINGS)
@pytest.mark.parametrize("form", MERGED)
def test_a_quantizer_is_merged_and_keeps_its_codes(form, target, inline_asm):
    for source, prefix in [*((source, []) for source in FLOATS), ("f32", THROUGH_BF16)]:
        assert check(source, prefix + MERGED[form], target, inline_asm)[1] == {"merged"}


@pytest.mark.parametrize(("target", "inline_asm"), SETTINGS)
def test_limits_on_the_integers_are_merged_too(target, inline_asm):
    steps = [ROUND, ("fptosi", "i32"), ("maxsi", -127), ("minsi", 127), ("trunci", "i8")]
    assert check("f32", steps, target, inline_asm)[1] == {"merged"}


@pytest.mark.parametrize(("target", "inline_asm"), SETTINGS)
@pytest.mark.parametrize("ending", [[], [("trunci", "i8")]])
def test_llrint_of_a_clamped_value_is_merged(ending, target, inline_asm):
    steps = [("clamp", -128, 127, "none"), ("llrint",), *ending]
    assert check("f32", steps, target, inline_asm)[1] == {"merged"}


@pytest.mark.parametrize("target", ["h100", "mi300x"])
@pytest.mark.parametrize("source", FLOATS)
def test_rounding_alone_is_exact_and_compiles(source, target):
    module, counters = check(source, [ROUND], target, True)
    assert counters == {"lowered"}
    gpu = gpu_named(target)
    assembly = compile_kernel(kernels_of(module)["chain"], gpu, {}).asm[gpu.arch.assembly]
    assert ("cvt.rni" if target == "h100" else "v_rndne") in assembly


@pytest.mark.parametrize("form", ["clamp", "saturating", "unsigned"])
def test_assembly_comes_out_again_for_another_vendor(form):
    steps = THROUGH_BF16 + MERGED[form]
    module, _ = check("f32", steps, "h100", True)
    assert "cvt.pack" in print_module(module)
    check("f32", steps, "mi300x", True, module)


@pytest.mark.parametrize("block", [1, 2, 4])
def test_tiles_around_the_size_of_a_pack_compile(block):
    module = parse_module(chain_text("f32", MERGED["clamp"], block)[0], trusted=True)
    run_pipeline(module, [LegalizeRoundEven()], "h100")
    ptx = compile_kernel(kernels_of(module)["chain"], gpu_named("h100"), {}).asm["ptx"]
    assert ("cvt.pack" in ptx) == (block == 4)


def random_chain(choose):
    source = type_ = choose(FLOATS)
    low, high = choose(
        [(-127, 127), (-128, 127), (0, 255), (-8, 7), (-448, 448), (2, 9), (-3, 300)]
    )
    steps = [ROUND]
    for _ in range(choose(range(6))):
        kind, nudge = choose(["numf", "numf", "imumf"]), choose([0, 0, 0, 0.5, -1])
        extra = [
            [(f"max{kind}", low + nudge), (f"min{kind}", high)][:: choose([1, -1])],
            [(f"min{kind}", high + nudge)],
            [("clamp", low, high + nudge, choose(["none", "all"]))],
            [("nan", choose([0, 3, 200]))],
            [("resize",)],
        ]
        at = choose(range(len(steps) + 1))
        steps[at:at] = choose(extra)
    typed = []
    for step in steps:
        if step == ("resize",):
            wider = FORMATS[type_].bits == 16
            type_ = choose(["f16", "bf16", "f64"]) if type_ == "f32" else "f32"
            step = ("extf" if wider or type_ == "f64" else "truncf", type_)
        typed.append(step)
    endings = [
        [TO_I8],
        [("fptoui", "i8")],
        [("fptosi", "i16")],
        [("fptosi", "i32"), ("trunci", "i8")],
        [("fptosi", "i32"), ("minsi", high), ("maxsi", low), ("trunci", choose(["i8", "i16"]))],
    ]
    return source, typed + choose(endings)


@pytest.mark.parametrize(
    "count", [300, pytest.param(6000, marks=pytest.mark.slow)], ids=["some", "many"]
)
def test_random_chains_keep_their_codes_whether_merged_or_not(count):
    choose = random.Random(count).choice
    outcomes = [check(*random_chain(choose), *choose(SETTINGS))[1] for _ in range(count)]
    assert sum("merged" in counters for counters in outcomes) > count / 5
    assert sum("unclamped-conversion" in counters for counters in outcomes) > count / 5

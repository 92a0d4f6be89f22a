"""The legalized arithmetic, and each sequence of inline assembly, on every input."""

import numpy as np
import pytest
import torch

from exact_division import COUNT, division_text
from opt_fuse.dialects_ext.host import kernels_of
from opt_fuse.dialects_ext.reader import parse_module
from opt_fuse.passes.pipeline import default_pipeline, run_pipeline
from opt_fuse.targets.compile import compile_kernel
from opt_fuse.targets.gpus import present_gpu
from rounding_chains import chain_oracle, chain_text, hard_inputs, torch_type

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.parametrize("inline_asm", [True, False], ids=["assembly", "no assembly"]),
]

DEVICE = "cuda"
CHUNK = 1 << 26
ROUND = ("round",)
SATURATE = [("nan", 0), ROUND, ("maxnumf", -128), ("minnumf", 127), ("fptosi", "i8")]
CHAINS = {
    "signed pack": SATURATE,
    "unsigned pack": [("nan", 0), ROUND, ("maxnumf", 0), ("minnumf", 255), ("fptoui", "i8")],
    "through bf16": [("truncf", "bf16"), ("extf", "f32"), *SATURATE],
    "NaN to the low limit": [ROUND, ("maxnumf", -127), ("minnumf", 127), ("fptosi", "i8")],
    "NaN to the high limit": [ROUND, ("minnumf", 7), ("maxnumf", -8), ("fptosi", "i32")],
}


def launcher(text, inline_asm, **options):
    module = parse_module(text, trusted=True)
    run_pipeline(module, default_pipeline(inline_asm=inline_asm), present_gpu().name)
    (kernel,) = kernels_of(module).values()
    return compile_kernel(kernel, present_gpu(), options).kernel


def mismatches(actual, expected):
    return int(((actual != expected) & ~(actual.isnan() & expected.isnan())).sum())


@pytest.mark.parametrize("chain", CHAINS)
def test_every_f32_becomes_the_right_code(chain, inline_asm):
    text, result = chain_text("f32", CHAINS[chain])
    kernel = launcher(text, inline_asm)
    lanes = torch.arange(CHUNK, dtype=torch.int32, device=DEVICE)
    out = torch.empty(CHUNK, dtype=torch_type(result), device=DEVICE)
    for start in range(-(2**31), 2**31, CHUNK):
        # Scrambled, so that neighbouring lanes differ and a wrong order within a pack shows.
        x = ((lanes + start) * 0x3C6EF35F).view(torch.float32)
        kernel[(CHUNK // 1024, 1, 1)](x, out)
        assert mismatches(out, chain_oracle(x, CHAINS[chain])) == 0


@pytest.mark.parametrize("source", ["bf16", "f16", "f32", "f64"])
def test_rounding_alone(source, inline_asm):
    x = hard_inputs(source).to(DEVICE)
    out = torch.empty_like(x)
    launcher(chain_text(source, [ROUND])[0], inline_asm)[(len(x) // 1024, 1, 1)](x, out)
    assert mismatches(out, x.round()) == 0


def test_a_symmetric_clamp_treats_nan_as_it_did(inline_asm):
    """Without the rounding, no pass touches the chain, and on whole numbers it is the same."""
    limit = [("clamp", -127, 127, "none"), ("fptosi", "i8")]
    x = torch.tensor([0, 1, -1, 300], device=DEVICE).repeat(256) / torch.zeros(1024, device=DEVICE)
    results = torch.empty(2, 1024, dtype=torch.int8, device=DEVICE)
    for steps, out in zip((limit, [ROUND, *limit]), results, strict=True):
        launcher(chain_text("f32", steps)[0], inline_asm)[(1, 1, 1)](x, out)
    assert torch.equal(*results)


@pytest.mark.parametrize("form", ["shared", "per-lane"])
def test_every_pair_of_bf16_divides_correctly(form, inline_asm):
    kernel = launcher(division_text(form), inline_asm, num_warps=16)
    bits = np.random.default_rng(0).permutation(COUNT).astype(np.uint16).view(np.int16)
    every = torch.from_numpy(bits).view(torch.bfloat16).to(DEVICE)
    out = torch.empty(CHUNK // COUNT, COUNT, dtype=torch.bfloat16, device=DEVICE)
    for divisors in every.split(len(out)):
        kernel[(len(out), 1, 1)](every, divisors, out)
        assert mismatches(out, (every.double() / divisors.double()[:, None]).bfloat16()) == 0

"""The legalized arithmetic, and each sequence of inline assembly, on every input."""

import numpy as np
import pytest
import torch

from assembly_chains import CHAINS, ROUND, legalized
from exact_division import COUNT, division_text
from opt_fuse.targets.compile import compile_kernel
from rounding_chains import chain_oracle, chain_text, hard_inputs, torch_type

pytestmark = pytest.mark.parametrize("inline_asm", [True, False], ids=["assembly", "no assembly"])

CHUNK = 1 << 26


def launcher(card, text, inline_asm, **options):
    _module, kernel = legalized(text, card.gpu, inline_asm)
    return compile_kernel(kernel, card.gpu, options).kernel


def mismatches(actual, expected):
    return int(((actual != expected) & ~(actual.isnan() & expected.isnan())).sum())


@pytest.mark.parametrize("chain", CHAINS)
def test_every_f32_becomes_the_right_code(card, chain, inline_asm):
    text, result = chain_text("f32", CHAINS[chain])
    kernel = launcher(card, text, inline_asm)
    count = card.size(CHUNK, 1 << 14)
    lanes = torch.arange(count, dtype=torch.int32, device=card.device)
    out = torch.empty(count, dtype=torch_type(result), device=card.device)
    for start in range(-(2**31), 2**31, card.size(CHUNK, 2**31)):
        # Scrambled, so that neighbouring lanes differ and a wrong order within a pack shows.
        x = ((lanes + start) * 0x3C6EF35F).view(torch.float32)
        kernel[(count // 1024, 1, 1)](x, out)
        assert mismatches(out, chain_oracle(x, CHAINS[chain])) == 0


@pytest.mark.parametrize("source", ["bf16", "f16", "f32", "f64"])
def test_rounding_alone(card, source, inline_asm):
    x = hard_inputs(source).to(card.device)
    out = torch.empty_like(x)
    launcher(card, chain_text(source, [ROUND])[0], inline_asm)[(len(x) // 1024, 1, 1)](x, out)
    assert mismatches(out, x.round()) == 0


def test_a_symmetric_clamp_treats_nan_as_it_did(card, inline_asm):
    """Without the rounding, no pass touches the chain, and on whole numbers it is the same."""
    limit = [("clamp", -127, 127, "none"), ("fptosi", "i8")]
    x = (torch.tensor([0, 1, -1, 300]).repeat(256) / torch.zeros(1024)).to(card.device)
    results = torch.empty(2, 1024, dtype=torch.int8, device=card.device)
    for steps, out in zip((limit, [ROUND, *limit]), results, strict=True):
        launcher(card, chain_text("f32", steps)[0], inline_asm)[(1, 1, 1)](x, out)
    assert torch.equal(*results)


@pytest.mark.parametrize("form", ["shared", "per-lane"])
def test_every_pair_of_bf16_divides_correctly(card, form, inline_asm):
    kernel = launcher(card, division_text(form), inline_asm, num_warps=16)
    bits = np.random.default_rng(0).permutation(COUNT).astype(np.uint16).view(np.int16)
    every = torch.from_numpy(bits).view(torch.bfloat16).to(card.device)
    out = torch.empty(card.size(CHUNK // COUNT, 2), COUNT, dtype=torch.bfloat16, device=card.device)
    for divisors in every[: card.size(COUNT, 2)].split(len(out)):
        kernel[(len(out), 1, 1)](every, divisors, out)
        assert mismatches(out, (every.double() / divisors.double()[:, None]).bfloat16()) == 0

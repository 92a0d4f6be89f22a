"""Routed matmuls, the cache's write, a table and block-scaled dots, each against its original."""

import functools

import pytest

from differential import mismatches, outputs
from few_rows import on
from indexed_layers import cache_write, microscaled, nf4
from routed_layers import PATTERNS, Sizes, library


def check(card, layer, fusion):
    arguments = [on(card.device, each) for each in layer.arguments]
    original = type(layer)(layer.function, arguments, None).capture(card.gpu.name)
    fused = original.optimize(fusion)
    expected, actual = (
        outputs(functools.partial(each.run, executor=card.executor), arguments)
        for each in (original, fused)
    )
    assert not mismatches(expected, actual, fused.guarantees)


@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_routed_mlp(card, pattern, is_sorted):
    if not card.gpu.arch.fp8:
        pytest.skip("needs a GPU with fp8")
    sizes = card.size(Sizes(19, 2, 8, 1024, 512), Sizes())
    check(card, library(sizes, pattern, is_sorted, card.gpu.name), "always")


@pytest.mark.parametrize("fusion", ["auto", "always"])
@pytest.mark.parametrize("m", [1, 19])
def test_the_caches_write_and_a_table(card, m, fusion):
    check(card, cache_write("torch", m, card.size(2048, 128)), fusion)
    check(card, nf4(m, *card.size((1024, 2048), (64, 256))), fusion)


@pytest.mark.parametrize("m", [1, 130])
@pytest.mark.parametrize("format", ["mxfp4", "mxfp8", "nvfp4"])
def test_a_block_scaled_dot(real_card, format, m):
    arch = real_card.gpu.arch
    if format != "mxfp4" and arch.fp8 != "ocp":
        pytest.skip("needs a GPU with OCP's fp8")
    if format == "nvfp4" and not (arch.microscaling and arch.backend == "cuda"):
        pytest.skip("needs a GPU with NVFP4")
    check(real_card, microscaled(format, m, 256, 512), "always")

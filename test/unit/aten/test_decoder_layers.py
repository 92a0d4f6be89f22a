"""Hugging Face's layers under torchao: how many GPU calls are left, and what they compute."""

import functools

import pytest
import torch

pytest.importorskip("transformers")
pytest.importorskip("torchao")

import hf_layers  # noqa: E402

CALLS = {
    ("int8-dynamic", "h100"): (5, 9),
    ("int8-dynamic", "mi300x"): (5, 10),
    ("int8-weight-only", "h100"): (7, 9),
    ("int8-weight-only", "mi300x"): (7, 10),
    ("fp8-rowwise", "h100"): (6, 12),
    ("fp8-rowwise", "mi300x"): (5, 15),
}
"""The most at 1 and at 256 rows, with attention. The goals are 8 and 16."""


def case(*values, in_ci=False):
    return pytest.param(*values, marks=[] if in_ci else pytest.mark.slow)


def calls(program):
    return program.launch_count + program.operator_count


@pytest.mark.parametrize(
    ("form", "target", "m", "most"),
    [
        case(
            *key,
            m,
            most,
            in_ci=(*key, m) in {("int8-dynamic", "h100", 1), ("int8-weight-only", "mi300x", 256)},
        )
        for key, counts in CALLS.items()
        for m, most in zip((1, 256), counts, strict=True)
    ],
)
def test_a_llama_layer_is_few_calls(form, target, m, most):
    with hf_layers.int_mm_as_on_a_gpu():
        program = hf_layers.layer(form, m).capture(target)
    assert calls(program.optimize()) <= most


@pytest.mark.slow
@pytest.mark.parametrize("target", ["h100", "mi300x"])
def test_a_growing_cache_is_copied_by_few_programs_of_the_same_launch(target):
    program = hf_layers.layer("int8-dynamic", 1, cached=512).capture(target).optimize()
    assert calls(program) == 5
    assert program.host.launches[0].grid[0] < 2000


@pytest.mark.slow
@pytest.mark.parametrize("form", hf_layers.QUANTIZED)
def test_with_a_mask_the_copies_of_keys_and_values_are_one_call(form):
    layer = hf_layers.layer(form, 1, cached=128)
    layer.module.forward = functools.partial(
        layer.module.forward,
        attention_mask=torch.ones(1, 1, 1, 129, dtype=torch.bool, device="meta"),
    )
    with hf_layers.int_mm_as_on_a_gpu():
        assert calls(layer.capture().optimize()) <= 8


@pytest.mark.parametrize(
    ("family", "form", "m", "cached"),
    [
        case("llama", "int8-dynamic", 1, 9),
        case("llama", "int8-dynamic", 19, 0),
        case("llama", "int8-weight-only", 3, 9),
        case("llama", "fp8-rowwise", 3, 0),
        *(case(name, "int8-dynamic", 3, 9) for name in ("qwen2", "qwen3", "gemma2", "phi3")),
        *(case(name, "bf16", 3, 0) for name in ("gpt_neox", "gpt2", "t5")),
    ],
)
@pytest.mark.parametrize("fusion", ["auto", "always"])
def test_a_small_layer_is_near_eager(family, form, m, cached, fusion):
    layer = hf_layers.layer(form, m, family, hf_layers.TINY, "cpu", cached)
    with torch.no_grad():
        original = layer.capture()
        program = original.optimize(fusion)
        actual, expected = program.run(*layer.args).float(), layer(*layer.args).float()
    assert calls(program) < calls(original) / 2
    # The input passes through the layer, and would hide a fault in what is added to it.
    added = expected - layer.args[0].float()
    assert (actual - expected).norm() < 0.03 * added.norm()

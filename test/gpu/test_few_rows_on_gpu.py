"""The schedules for small batches, where the card's own instructions unpack and multiply."""

import pytest
import torch

from few_rows import CASES, drawn


@pytest.mark.parametrize("name", CASES)
def test_a_schedule_gives_the_exact_product(card, name):
    if "fp8" in name and not card.gpu.arch.fp8:
        pytest.skip("needs a GPU with fp8")
    program, arguments, expected = CASES[name].build(card.gpu.name, card.device)
    assert torch.equal(program.run(*arguments, executor=card.executor).cpu(), expected)


@pytest.mark.parametrize("seed", range(30))
def test_a_drawn_layer_and_schedule_give_the_exact_product(card, seed):
    if not card.gpu.arch.fp8:
        pytest.skip("needs a GPU with fp8")
    program, arguments, expected = drawn(seed).build(card.gpu.name, card.device)
    assert torch.equal(program.run(*arguments, executor=card.executor).cpu(), expected)

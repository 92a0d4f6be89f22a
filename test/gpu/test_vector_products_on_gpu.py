"""GEMV kernels that are written as sums, merged with a prologue and an epilogue."""

import pytest
import torch

import opt_fuse
from vector_products import CASES, between


@pytest.mark.parametrize("name", CASES)
def test_a_merged_gemv_gives_the_exact_product(card, name):
    function, arguments, expected = between(*CASES[name])
    arguments = [each.to(card.device) for each in arguments]
    program = opt_fuse.capture(function, *arguments).optimize("always")
    assert torch.equal(program.run(*arguments, executor=card.executor).cpu(), expected)

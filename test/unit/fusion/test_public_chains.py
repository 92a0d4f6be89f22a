"""Kernels from public packages, imported unmodified. `python -m corpus` runs them all."""

import importlib.util
import itertools

import pytest

from corpus import CHAINS
from corpus.inputs import Inputs
from corpus.measure import measure

pytestmark = pytest.mark.filterwarnings("ignore")


def check(name, m):
    chain = CHAINS[name]
    for package in chain.packages:
        if not importlib.util.find_spec(package):
            pytest.skip(f"{package} is not installed")
    outcome = measure(chain, Inputs(m, 256, 512))
    assert not [str(mismatch) for mismatch in outcome.mismatches]
    assert outcome.optimized.launch_count == 1, outcome.refusals
    return outcome


@pytest.mark.parametrize("m", [16, 64])
def test_torchao_quantizer_and_fp8_gemm_become_one_launch(m):
    outcome = check("torchao-blockwise-training", m)
    assert (outcome.original.launch_count, outcome.optimized.launch_count) == (2, 1)


@pytest.mark.parametrize(("name", "m"), [*zip(CHAINS, itertools.cycle([37, 1, 128]))])
def test_chain(name, m):
    check(name, m)

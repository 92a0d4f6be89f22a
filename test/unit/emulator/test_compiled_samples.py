"""A sample of `make corpus ARGS="--emulate GPU"` and `make fuzz ARGS="--emulate GPU"`."""

import importlib.util

import pytest

from corpus import CHAINS
from corpus.inputs import Inputs
from corpus.measure import compare_compiled
from fuzzer.check import check
from fuzzer.choices import Choices

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    ("target", "name"),
    [("h100", "torchao-deepseek"), ("h100", "conch-nf4-round-trip"), ("mi300x", "conch-int8")],
)
def test_a_public_chain(target, name):
    for package in CHAINS[name].packages:
        if not importlib.util.find_spec(package):
            pytest.skip(f"{package} is not installed")
    optimized, mismatches = compare_compiled(CHAINS[name], Inputs(1, 128, 256), target)
    assert (optimized.launch_count, mismatches) == (1, [])


@pytest.mark.parametrize(("target", "seeds"), [("h100", [5, 6]), ("mi300x", [3, 4])])
def test_generated_programs(target, seeds):
    """Seed 4 has packed weights whose lanes share addresses, which AMD's back end finds hard."""
    for seed in seeds:
        verdict = check(Choices(seed, {"emulate": target}))
        assert (verdict.failure, verdict.emulated) == ("", True), verdict.detail

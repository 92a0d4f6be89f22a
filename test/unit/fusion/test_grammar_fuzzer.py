"""A short seeded run of the generator from Triton's grammar, and the proof that it can fail."""

from unittest import mock

import pytest

from fuzzer import campaign, coverage
from fuzzer.check import check
from fuzzer.choices import Choices
from fuzzer.generators import generate
from fuzzer.grammar.promises import as_launched
from fuzzer.grammar.types import BF16, F16, I8, U8
from fuzzer.shrink import shrink
from opt_fuse.passes.raising import trips

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


def seeded(seed):
    return Choices(seed, {"generator": "grammar"})


def run(seeds):
    summary = campaign.Summary()
    for seed in seeds:
        summary.add(seed, check(seeded(seed)))
    assert not summary.failures, summary
    return summary


def test_a_seeded_run_finds_nothing():
    summary = run(range(30))
    assert summary.counts["bitwise"] == 30
    assert summary.counts["rewritten"] >= summary.counts["before"] / 2, summary
    assert summary.share_fused >= 0.25, summary


@pytest.mark.slow
def test_a_long_run_finds_nothing():
    run(range(50, 1000))


def test_a_case_replays_its_seed():
    for seed in range(100):
        choices = seeded(seed)
        assert generate(choices).source() == generate(Choices(fixed=choices.case)).source()


def test_a_planted_fault_is_caught_and_shrunk():
    """The fault: no loop is thought to run more than once."""
    with mock.patch.object(trips, "ceil_div", lambda span, step: min(span, 1)):
        verdicts = (check(seeded(seed)) for seed in range(20))
        found = next(verdict for verdict in verdicts if verdict.failure)
        small = shrink(found, check, attempts=15)
    assert small.failure == found.failure
    assert len(small.source) < len(found.source)
    assert not check(Choices(fixed=small.case)).failure


def test_a_lost_option_is_a_failure():
    case = {"generator": "grammar", "k0.stage": "new", "k1.stage": "new"}
    case |= {"k0.option1.given": True, "k1.option1.given": True}
    assert check(Choices(fixed=case)).after == 1
    assert not check(Choices(fixed=case)).failure
    with mock.patch("opt_fuse.passes.fusion.proposals.common_options", return_value={}):
        assert check(Choices(fixed=case)).failure == "changed option"


@pytest.mark.parametrize(
    ("type", "given", "passed"),
    [(U8, 300, 44), (I8, 200, -56), (BF16, 1.999, 1.9921875), (F16, 1.9999, 2.0)],
)
def test_scalars_are_expected_as_triton_launches_them(type, given, passed):
    assert as_launched(type, given) == passed


def test_coverage_lists_only_what_never_ran():
    with coverage.traced() as reached:
        check(Choices(fixed={"generator": "grammar"}))
    missed = coverage.report(reached).splitlines()[1:]
    assert any(line.startswith("  loops.py") for line in missed)
    assert 0 < len(missed) < len(coverage.report(set()).splitlines()) - 100

"""A short seeded run of the fuzzer, and the proof that it can fail."""

import os
from unittest import mock

import pytest

from fuzzer import campaign
from fuzzer.chains import generate
from fuzzer.check import Verdict, check
from fuzzer.choices import Choices
from fuzzer.faults import FAULTS
from fuzzer.shrink import shrink

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated", "ignore:.*fork")


def test_a_seeded_run_finds_nothing():
    summary = campaign.Summary()
    for seed in range(20):
        summary.add(seed, check(Choices(seed)))
    assert not summary.failures, summary
    assert summary.share_fused >= 0.8, summary


def failures(seeds):
    return (verdict for seed in seeds if (verdict := check(Choices(seed))).failure)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault):
    with FAULTS[fault]():
        caught = next(failures(range(60)))
    assert caught.failure.startswith(("wrong bits", "out of bound", "PoisonError in the optimized"))
    assert not check(Choices(fixed=caught.case)).failure


def test_a_failure_shrinks_to_two_kernels():
    with FAULTS["dropped-rounding"]():
        found = next(failures(range(60)))
        small = shrink(found, check, attempts=40)
    assert small.failure == found.failure
    assert small.before == 2
    assert len(small.case) < len(found.case) / 2


def test_a_case_replays_its_seed():
    for seed in range(200):
        choices = Choices(seed)
        assert generate(choices).source() == generate(Choices(fixed=choices.case)).source()


def test_a_process_that_dies_costs_only_its_own_program():
    def die_on_seed_three(choices, compile):
        if generate(choices).source() == generate(Choices(3)).source():
            os._exit(9)
        return Verdict({}, "", [], None)

    with mock.patch.object(campaign, "check", die_on_seed_three):
        found = {seed: verdict.failure for seed, verdict, _ in campaign.verdicts(range(8), jobs=2)}
    assert found == dict.fromkeys(range(8), "") | {3: "the process died (9)"}

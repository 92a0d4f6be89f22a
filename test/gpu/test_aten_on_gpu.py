"""Each imported operator, as a kernel of ours, against eager torch on the card."""

import multiprocessing
import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import pytest

pytest.importorskip("torch")

from eager_cases import ELEMENTWISE, SUMS, outcome_on_card, pairs_for

PAIRS = [(name, name) for name in ("bf16", "f32", "f16", "i8")]
PAIRS += [("bf16", "f32"), ("i32", "bf16"), ("u8", "i64")]
CASES = [(each, pair) for each in ELEMENTWISE + SUMS for pair in pairs_for(each, PAIRS)]


def test_every_operator_gives_eagers_values(card):
    if card.is_rehearsal:
        cases = CASES[::150]
        outcomes = [outcome_on_card(case, "cpu", card.executor) for case in cases]
    else:
        # Each case compiles a kernel, which is nearly all of the time.
        cases, jobs = CASES, min(len(os.sched_getaffinity(0)), 14)
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
            outcomes = list(pool.map(outcome_on_card, cases, chunksize=8))
    counts = Counter(outcome.status for outcome in outcomes)
    wrong = [
        f"{expression} in {' and '.join(types)}: {outcome.detail}"
        for (expression, types), outcome in zip(cases, outcomes, strict=True)
        if outcome.status == "wrong"
    ]
    print(dict(counts))
    if wrong:
        pytest.fail("\n".join([str(dict(counts)), *wrong]), pytrace=False)
    assert counts["exact"] + counts["bounded"] > 0.7 * len(cases), counts

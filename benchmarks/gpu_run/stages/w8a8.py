"""The contenders of `w8a8_on_gpu.py`, each checked and then timed."""

from __future__ import annotations

import functools

from card import Card
from gpu_run.cold import time_cold
from gpu_run.worker import Fields, Worker
from opt_fuse.runtime.tuning.timing import measure
from w8a8_on_gpu import Problem, contenders

ROWS = {1: 1, 16: 16, 256: 24, 4096: 40}
"""Each M, and what a rehearsal takes in its place."""

_problem = functools.lru_cache(maxsize=1)(Problem)


def run(worker: Worker) -> None:
    names = list(contenders())
    worker.run_items(
        {f"{name}, M = {m}": functools.partial(_time, name, m) for m in ROWS for name in names}
    )


def _time(name: str, rows: int, card: Card) -> Fields:
    m, n, k = card.size((rows, 4096, 4096), (ROWS[rows], 128, 256))
    layer, is_exact = contenders()[name]
    problem, fields = _problem(card.device, m, n, k), {"contender": name, "m": m, "n": n, "k": k}
    if not problem.is_solved_by(layer, is_exact):
        return fields | {"status": "wrong", "note": "its values are wrong, so it was not timed"}
    with card.only_timing():
        fields |= measure(card.site, functools.partial(layer, *problem.operands), card.size(20, 2))
    return fields | time_cold(card, layer, problem.operands)

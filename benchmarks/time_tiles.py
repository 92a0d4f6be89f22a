"""Times the served layers with many tiles each, which is what the cost model is scored on.

    python benchmarks/time_tiles.py OUT.jsonl [--seconds N] [--only REGEX] [--deepest N]

It needs a GPU, and runs from a bare checkout. Processes compile side by side, and take turns on the
card. A row is a whole layer, with its operands read from memory and its values checked. The exit
status is 1 after a wrong value or a failure.
"""

from __future__ import annotations

import argparse
import functools
import json
import multiprocessing
import os
import random
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / folder) for folder in ("src", "test/support")]

_FEW = [(4096, 4096), (4096, 14336), (28672, 4096), (1536, 7168)]
_ALL = ("w4a16", "block-fp8", "w8a8", "row-fp8")
_ROWWISE = ("norm", "int8-rows", "fp8-blocks", "gated")
CASES = [
    *((layer, m, n, k) for layer in _ALL[:3] for m in (1, 16) for n, k in _FEW),
    *(("row-fp8", m, 6144, 4096) for m in (1, 16)),
    *((layer, m, 14336, 4096) for layer in _ALL for m in (64, 256)),
    *((layer, 4096, 4096, 4096) for layer in _ALL),
    ("row-fp8", 2048, 7168, 2048),
    ("row-fp8", 2048, 576, 7168),
    *((layer, m, 1, 4096) for layer in _ROWWISE for m in (1, 16, 256, 4096)),
    *((layer, m, 1, 14336) for layer in _ROWWISE[1:] for m in (1, 1024)),
]
_BEST, _PART = 8, 10
"""So many of the first picks are timed, and then a sample of the rest, in parts of so many."""
_TOLERANCE = 2**-6
"""Of the largest result."""


@dataclass(frozen=True)
class Form:
    """One way to run a layer."""

    kind: str
    """`original`, `auto`, `plain` or `by hand`; or with a tile, `apart` from the prologue or
    `joined` to it."""
    tile: str = ""


def _passes(kind: str) -> tuple[list[Any], list[Any]]:
    """Those that merge, and those that emit every group."""
    from opt_fuse.passes.pipeline import default_pipeline
    from opt_fuse.passes.select_tiles import SelectTiles

    left_out = ("fuse-prologue", "fuse-producers") if kind == "apart" else ()
    passes = [each for each in default_pipeline("always") if each.name not in left_out]
    at = [each.name for each in passes].index(SelectTiles.name)
    return passes[:at], [SelectTiles(retile=True), *passes[at + 1 :]]


def after(program: Any, passes: list[Any]) -> Any:
    from opt_fuse import Program
    from opt_fuse.dialects_ext.text.reader import clone_module
    from opt_fuse.passes.pipeline import run_pipeline

    module = clone_module(program.module)
    return Program(module, run_pipeline(module, passes, program.target).remarks)


def problems_of(original: Any, kind: str) -> list[Any]:
    """What the model is told of each launch. The product is the last."""
    from opt_fuse.dialects_ext.expr.group import groups_of
    from opt_fuse.passes.planning.counters import with_counters
    from opt_fuse.passes.planning.workload import describe_bucket
    from opt_fuse.targets.gpus import gpu_named

    raised = after(original, _passes(kind)[0])
    with raised.module.context:
        groups, gpu = groups_of(raised.host), gpu_named(original.target)
        return [with_counters(describe_bucket(x.computation, gpu), len(groups) > 1) for x in groups]


def _forced(original: Any, form: Form) -> Any:
    from opt_fuse import Tile
    from opt_fuse.dialects_ext.expr.group import groups_of
    from opt_fuse.passes.select_tiles import set_tile

    merging, emitting = _passes(form.kind)
    raised = after(original, merging)
    with raised.module.context:
        set_tile(groups_of(raised.host)[-1], Tile.parse(form.tile))
    return after(raised, emitting)


def _forms(original: Any, m: int, gpu: Any) -> Iterator[Form]:
    from opt_fuse.targets.cost.ranking import ranked_space
    from opt_fuse.targets.cost.search_space import variations
    from opt_fuse.targets.strategies.launches import as_plain

    if original.launch_count == 1:
        ranked = list(ranked_space(problems_of(original, "apart")[0], gpu))
        drawn = random.Random(0).sample(ranked[4:60], min(14, len(ranked[4:60])))
        tiles = (*ranked[:4], as_plain(ranked[0]), *drawn)
        yield from (Form("original"), *(Form("apart", str(tile)) for tile in tiles))
        return
    yield from map(Form, ("original", "auto", "plain", "by hand"))
    rest = []
    for kind in ("apart", "joined")[: 1 + (m <= 16)]:
        ranked = list(ranked_space(problem := problems_of(original, kind)[-1], gpu))
        first = ranked[: _BEST if kind == "apart" else _BEST // 2]
        yield from (Form(kind, str(tile)) for tile in first)
        if kind == "apart" or m == 1:
            rest += [Form(kind, str(tile)) for tile in variations(ranked[0], problem, gpu)]
            rest += [Form(kind, str(ranked[0].with_knobs(prefetch_kb=0)))]
    draw, pools = random.Random(0), []
    for kind in ("apart", "apart", "joined")[: 2 + (m <= 16)]:
        ranked = list(ranked_space(problems_of(original, kind)[-1], gpu))
        ranked = ranked[: max(len(ranked) // 2, 40)]
        # Places are drawn evenly in their square root, so good tiles come more often.
        pools.append(
            [Form(kind, str(ranked[int(draw.random() ** 2 * len(ranked))])) for _ in ranked]
        )
    yield from (form for form in rest if "warp_specialize" not in form.tile)
    yield from (form for forms in zip(*pools, strict=False) for form in forms)


class _Case:
    def __init__(self, case: tuple[str, int, int, int], card: Any) -> None:
        import opt_fuse
        from gpu_run.cold import copies_of
        from served_layers import LAYERS, ROWWISE

        self.name, self.card, layer = case[0], card, (LAYERS | ROWWISE)[case[0]]
        shape = card.size(case[1:], (min(case[1], 1024), 128, 256))
        with _turn:
            self.inputs = layer.operands(*shape, card.gpu.name, str(card.device))
            self.copies = copies_of(card, self.inputs)
            card.interface.synchronize()
        self.original = opt_fuse.capture(layer.function, *self.inputs, target=card.gpu.name)
        self.forms = list(dict.fromkeys(_forms(self.original, case[1], card.gpu)))
        launch = self.original.launcher(card.device)
        with _turn:
            self.expected = launch(*self.inputs)[0].float()
            self.slack = _TOLERANCE * float(self.expected.abs().max())

    def program(self, form: Form) -> Any:
        import opt_fuse
        from hand_written import PEERS

        if form.tile:
            return _forced(self.original, form)
        if form.kind == "by hand":
            peer = functools.partial(PEERS[self.name], gpu=self.card.gpu)
            return opt_fuse.capture(peer, *self.inputs, target=self.card.gpu.name)
        if form.kind == "original":
            return self.original
        return self.original.optimize(plain=form.kind == "plain")

    def measure(self, form: Form) -> dict[str, Any]:
        from gpu_run.cold import time_copies
        from opt_fuse.dialects_ext.builder import get_attribute
        from opt_fuse.targets.tiles import Tile

        program, card = self.program(form), self.card
        if form.tile and program.fitted(card.gpu.name) is not program:
            return {"status": "misfit"}
        launch = program.launcher(card.device)
        with _turn:
            samples = time_copies(card, launch, self.copies)
            error = float((launch(*self.inputs)[0].float() - self.expected).abs().max())
        launches = program.fitted(card.gpu.name).host.launches
        tiles = [get_attribute(each.op, "fuse.tile") for each in launches]
        return {
            "status": "passed" if error <= self.slack else "wrong",
            "us": round(statistics.median(samples), 2),
            "launches": [tile and str(Tile.from_dict(tile)) for tile in tiles],
        }


_turn: Any = None
"""Held by the process that has the card."""


def _work(tasks: Any, turn: Any, arguments: argparse.Namespace, deadline: float) -> None:
    global _turn
    from card import is_process_sound, open_card

    _turn = turn
    with open_card() as card:
        if card is None:
            sys.exit("there is no GPU, so nothing is timed")
        prepared: Callable[[Any], _Case] = functools.lru_cache(1)(lambda case: _Case(case, card))
        for case, part in iter(tasks.get, None):
            for form in prepared(case).forms[part * _PART :][:_PART]:
                if time.time() > deadline:
                    return
                if form.kind == "by hand" and not _has_peer(*case[:2]):
                    continue
                try:
                    row = prepared(case).measure(form)
                except Exception as error:
                    row = {"status": "failed", "note": f"{type(error).__name__}: {error}"[:400]}
                row = {"gpu": card.gpu.name, "case": case} | asdict(form) | row
                with arguments.out.open("a", encoding="utf-8") as file:
                    file.write(json.dumps(row) + "\n")
                if not is_process_sound():
                    os._exit(1)


def _has_peer(layer: str, m: int) -> bool:
    return {"w8a8": m == 1, "row-fp8": m % 1024 == 0}.get(layer, m <= 16)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("out", type=Path)
    add("--seconds", type=float, default=240)
    add("--only", default="", help='the cases that match, as in "w4a16 16 4096 14336"')
    add("--deepest", type=int, default=60, help="the most rows for a case")
    add("--jobs", type=int, default=max(1, len(os.sched_getaffinity(0)) - 1))
    arguments = parser.parse_args()
    arguments.out.write_text("")
    os.environ["OMP_NUM_THREADS"] = "1"
    context, deadline = multiprocessing.get_context("spawn"), time.time() + arguments.seconds
    tasks, turn = context.Queue(), context.Lock()
    cases = [case for case in CASES if re.search(arguments.only, " ".join(map(str, case)))]
    parts = range(-(-arguments.deepest // _PART))
    for task in [*((case, part) for part in parts for case in cases), *[None] * arguments.jobs]:
        tasks.put(task)
    given = tasks, turn, arguments, deadline
    workers = [context.Process(target=_work, args=given) for _ in range(arguments.jobs)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(max(0, deadline + 5 - time.time()))
        worker.kill()
    tasks.cancel_join_thread()
    rows = [json.loads(line) for line in arguments.out.read_text().splitlines()]
    faults = [row for row in rows if row["status"] in ("wrong", "failed")]
    print(*faults[:5], f"{len(rows)} rows, of which {len(faults)} are wrong or failed", sep="\n")
    return int(bool(faults) or not rows)


if __name__ == "__main__":
    raise SystemExit(main())

"""The tuner: times the model's best few tiles, and the original launches, and stores what wins.

It starts from everything that may be fused. Each kernel in that program is a problem: the tuner
times it with several tiles, then tunes the smaller kernels that it would otherwise be, down to the
author's own, and keeps the faster. Every timing is of the whole program.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TextIO

from opt_fuse.dialects_ext.expr.group import groups_of
from opt_fuse.dialects_ext.text.reader import clone_module
from opt_fuse.passes.framework import Pass
from opt_fuse.passes.pipeline import default_pipeline, run_pipeline
from opt_fuse.passes.planning.counters import may_be_cleared, with_counters
from opt_fuse.passes.planning.plain import plain_tile
from opt_fuse.passes.planning.workload import describe, tuning_key
from opt_fuse.passes.remarks import Refusal
from opt_fuse.passes.select_tiles import SelectTiles
from opt_fuse.runtime.program import Program
from opt_fuse.runtime.tuning.bench import Bench, Timer, WrongValues
from opt_fuse.support.errors import OptFuseError
from opt_fuse.targets.cost.problems import Matmul, Problem
from opt_fuse.targets.cost.ranking import ranked_space
from opt_fuse.targets.cost.search_space import variations
from opt_fuse.targets.store import Key, Store, Verdict
from opt_fuse.targets.strategies.launches import as_plain
from opt_fuse.targets.tiles import Tile

NOISE = 0.02
"""A candidate must be this much faster than an earlier one to displace it."""

Verdicts = dict[Key, Verdict]


@dataclass(frozen=True)
class Tuned:
    program: Program
    """What `optimize("auto")` now gives."""
    microseconds: float
    original_microseconds: float
    log: tuple[str, ...]
    """A line for each problem."""
    rejected: tuple[str, ...]
    """Each candidate that was not timed, and why."""


@dataclass(frozen=True)
class _Problem:
    key: Key
    label: str
    sizes: Problem

    def __str__(self) -> str:
        each = self.sizes
        sizes = (
            (each.m, each.n, each.k)
            if isinstance(each, Matmul)
            else (each.rows, each.columns, each.depth)
        )
        return f"{self.label} {'x'.join(map(str, sizes))}"


def tune(
    program: Program,
    *tensors: Any,
    tiles: int = 5,
    force: bool = False,
    timer: Timer | None = None,
    log: TextIO | bool = True,
    batch_invariant: bool = False,
) -> Tuned:
    """Tune a program that has not been optimized, on the present GPU, and store the winners.

    It runs on copies of `tensors`, or else on seeded data. Each problem is timed with the first
    `tiles` of the ranking, then with variations of the fastest. Problems that are in the store are
    skipped, unless `force` is set. `timer` stands in for the GPU's clock: it is given a candidate
    `Program` and returns microseconds. Progress goes to `log`, by default standard error.
    With `batch_invariant`, the problems are those of `optimize(batch_invariant=True)`.
    """
    if not isinstance(tiles, int) or tiles < 1:
        raise ValueError(f"tiles must be a positive integer, not {tiles!r}")
    with program.lock:
        if any("fuse.tile" in launch.op.attributes for launch in program.host.launches):
            raise OptFuseError("this program is already optimized; tune the one that it came from")
    bench = Bench(program, tensors, timer)
    store = Store(bench.gpu)
    store.create()
    stream = sys.stderr if log is True else log or None
    passes = default_pipeline("auto", batch_invariant=batch_invariant)
    return _Search(program, passes, bench, store, tiles, force, _Progress(stream)).run()


class _Progress:
    """Lines that stay, and on a terminal one that the next overwrites."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream
        self._erase = "\r\x1b[K" if stream and stream.isatty() else ""

    def status(self, text: str) -> None:
        if self._erase:
            print(self._erase + text[-79:], end="", file=self._stream, flush=True)

    def line(self, text: str) -> None:
        if self._stream:
            print(self._erase + text, file=self._stream, flush=True)


class _Search:
    def __init__(
        self,
        original: Program,
        passes: Sequence[Pass],
        bench: Bench,
        store: Store,
        tiles: int,
        force: bool,
        progress: _Progress,
    ) -> None:
        self.original, self.bench, self.store, self.progress = original, bench, store, progress
        self.passes, self.tiles, self.force = passes, tiles, force
        self.times: dict[str, float] = {}
        self.log: list[str] = []
        self.rejected: list[str] = []

    def run(self) -> Tuned:
        before = self.bench.time_original()
        verdicts: Verdicts = {}
        while problems := self.undecided(verdicts):
            decided = self.decide(problems[0], verdicts, [each.key for each in problems])
            self.save(decided, verdicts)
            verdicts = decided
        best, asked = self.build(verdicts, self.passes)
        # The merges on the way to a winner must be made again, whatever the model thinks of them.
        self.save(asked, verdicts)
        after = self.time(verdicts, "the result")
        self.progress.line(
            f"{self.original.launch_count} -> {best.launch_count} launches "
            f"on {self.bench.gpu.name}: {before:.1f} us as written, {after:.1f} us tuned"
        )
        return Tuned(best, after, before, tuple(self.log), tuple(self.rejected))

    def decide(self, problem: _Problem, verdicts: Verdicts, besides: Sequence[Key]) -> Verdicts:
        """Add a verdict on one problem, and on those that take its place if it is declined."""
        key, stored = problem.key, self.stored(problem.key)
        if stored and stored.microseconds is not None:
            self.say(f"{problem}: already tuned")
            return verdicts | {key: stored}
        tile, emitted, timed = self.best_tile(problem, verdicts)
        declined = verdicts | {key: Verdict(False, tile)}
        while smaller := [each for each in self.undecided(declined) if each.key not in besides]:
            declined = self.decide(
                smaller[0], declined, [*besides, *(each.key for each in smaller)]
            )
        apart = self.time(declined, f"{problem}, not emitted")
        # Near a tie, fewer launches win, since they also save the host's time.
        program, asked = self.build(verdicts | {key: Verdict(True, tile)}, self.passes)
        is_fewer = program.launch_count < self.build(declined, self.passes)[0].launch_count
        wins = emitted < apart * (1 + NOISE if is_fewer else 1 - NOISE)
        if wins:
            declined |= {
                k: replace(declined[k], emit=True)
                for k in asked.keys() & declined.keys() - verdicts.keys()
            }
        outcome = f"{emitted:.1f} us with {tile}, the best of {timed}" if tile else "no tile works"
        self.say(f"{problem}: {outcome}; {apart:.1f} us without it: {'wins' if wins else 'loses'}")
        return declined | {key: Verdict(wins, tile, emitted if tile else 0.0)}

    def best_tile(self, problem: _Problem, verdicts: Verdicts) -> tuple[Tile | None, float, int]:
        """The fastest tile that gives the right values, its time, and how many were timed."""
        best: Tile | None = None
        fastest, timed, gpu = math.inf, 0, self.store.calibrated_gpu()

        def attempt(tile: Tile) -> None:
            nonlocal best, fastest, timed
            self.progress.status(f"{problem}: {timed} timed, trying {tile}")
            supposed = verdicts | {problem.key: Verdict(True, tile)}
            microseconds = self.time(supposed, f"{problem} with {tile}", tile)
            timed += microseconds < math.inf
            if microseconds < fastest * (1 - NOISE):
                best, fastest = tile, microseconds

        for tile in itertools.islice(_varied(ranked_space(problem.sizes, gpu)), 3 * self.tiles):
            if timed < self.tiles:
                attempt(tile)
        if best and isinstance(problem.sizes, Matmul):
            for tile in (*variations(best, problem.sizes, gpu), plain_tile(problem.sizes, gpu)):
                attempt(tile)
        elif best and gpu.arch.dependent_launch:
            attempt(as_plain(best))
        return best, fastest, timed

    def time(self, verdicts: Verdicts, label: str, tile: Tile | None = None) -> float:
        """Microseconds, or infinity for a candidate that fails. Equal programs are timed once."""
        program = self.build(verdicts, self.passes)[0]
        if (text := str(program)) not in self.times:
            try:
                self.times[text] = self.bench.time(program, tile)
            except OptFuseError as error:
                self.times[text] = math.inf
                self.rejected.append(f"{label}: {error.message}")
                if isinstance(error, WrongValues):
                    self.progress.line(f"warning: {self.rejected[-1]}")
        return self.times[text]

    def undecided(self, verdicts: Verdicts) -> list[_Problem]:
        """The kernels that would be emitted under these verdicts, and have none yet."""
        fusing = itertools.takewhile(lambda step: not isinstance(step, SelectTiles), self.passes)
        raised, gpu = self.build(verdicts, list(fusing))[0], self.bench.gpu
        problems: dict[Key, _Problem] = {}
        with raised.module.context:
            for group in groups_of(raised.host):
                with contextlib.suppress(Refusal):
                    sizes, key = (
                        with_counters(describe(group.computation, gpu), may_be_cleared([group])),
                        tuning_key(group.computation, gpu),
                    )
                    if key not in verdicts and (isinstance(sizes, Matmul) or not group.has_origin):
                        problems.setdefault(key, _Problem(key, group.label, sizes))
        return list(problems.values())

    def build(self, verdicts: Verdicts, passes: Sequence[Pass]) -> tuple[Program, Verdicts]:
        """The program that these verdicts give, and every answer that its passes were given."""
        asked: Verdicts = {}

        def answer(key: Key) -> Verdict:
            return asked.setdefault(key, verdicts.get(key) or self.stored(key) or Verdict(True))

        with self.original.lock:
            module = clone_module(self.original.module)
        report = run_pipeline(module, passes, self.bench.gpu.name, verdicts=answer)
        return Program(module, report.remarks, self.original.captured), asked

    def stored(self, key: Key) -> Verdict | None:
        return None if self.force else self.store.get(key)

    def save(self, verdicts: Verdicts, already: Verdicts) -> None:
        for key, verdict in verdicts.items():
            if key not in already and verdict != self.store.get(key):
                self.store.put(key, verdict)

    def say(self, line: str) -> None:
        self.log.append(line)
        self.progress.line(line)


def _varied(ranked: Iterable[Tile]) -> Iterator[Tile]:
    """The ranking, with at most two tiles of each shape: more would tell little."""
    seen: Counter[tuple[int, int, int]] = Counter()
    for tile in ranked:
        seen[shape := (tile.block_m, tile.block_n, tile.split_k)] += 1
        if seen[shape] <= 2:
            yield tile

"""Checks many seeds in child processes, so that even an abort is a result, and sums them up."""

import contextlib
import gc
import multiprocessing
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from multiprocessing import connection

from fuzzer import coverage
from fuzzer.check import Settings, Verdict, check
from fuzzer.choices import Choices
from fuzzer.generators import generate

_BATCH = 200
"""Triton keeps every kernel that it has seen, so a child retires after this many programs."""


def verdicts(seeds, compile_every=0, jobs=1, generator="layers", traces=False, emulate=""):
    """Yields each seed with its verdict and the processor time that it took."""
    context = multiprocessing.get_context("fork")
    interrupted, running, fixed = [], {}, {"generator": generator, "emulate": emulate}
    try:
        while seeds or interrupted or running:
            while (seeds or interrupted) and len(running) < jobs:
                if interrupted:
                    batch = interrupted.pop()
                else:
                    size = min(_BATCH, -(-len(seeds) // jobs))
                    batch, seeds = list(seeds[:size]), seeds[size:]
                receiver, sender = context.Pipe(duplex=False)
                arguments = batch, fixed, compile_every, traces, sender
                child = context.Process(target=_check_batch, args=arguments)
                child.start()
                sender.close()
                running[receiver] = child, batch
            for receiver in connection.wait(list(running)):
                child, batch = running[receiver]
                seed = batch.pop(0)
                try:
                    yield seed, *receiver.recv()
                    if batch:
                        continue
                except EOFError:
                    child.join()
                    yield seed, _death(Choices(seed, fixed), child.exitcode), 0.0
                    interrupted += [batch] * bool(batch)
                running.pop(receiver)[0].join()
    finally:
        for child, _ in running.values():
            child.kill()


def _death(choices, status):
    program = generate(choices)
    settings, failure = Settings.draw(choices, program), f"the process died ({status})"
    return Verdict(choices.case, program.source(), program.hazards, settings, failure)


def _check_batch(seeds, fixed, compile_every, traces, sender):
    gc.freeze()  # Or each collection would go through all of torch.
    for seed in seeds:
        start = time.process_time()
        compiles = bool(compile_every) and seed % compile_every == 0
        with coverage.traced() if traces else contextlib.nullcontext(set()) as reached:
            verdict = check(Choices(seed, fixed), compile=compiles)
        verdict.reached = reached
        sender.send((verdict, time.process_time() - start))


@dataclass
class Summary:
    counts: Counter = field(default_factory=Counter)
    hazards: Counter = field(default_factory=Counter)
    refusals: Counter = field(default_factory=Counter)
    failures: dict = field(default_factory=lambda: defaultdict(list))
    """The seeds of each kind of failure."""
    reached: set = field(default_factory=set)

    def add(self, seed, verdict, seconds=0.0):
        before, after = verdict.before + verdict.operators[0], verdict.after + verdict.operators[1]
        is_plain = not verdict.hazards and before > 1
        self.counts.update(
            programs=1,
            seconds=seconds,
            before=verdict.before,
            after=verdict.after,
            raised=verdict.raised,
            rewritten=verdict.rewritten,
            operators_before=verdict.operators[0],
            operators_after=verdict.operators[1],
            emulated=int(verdict.emulated),
            bitwise=int(verdict.bitwise),
            plain=int(is_plain),
            plain_fused=int(is_plain and after < before),
        )
        self.hazards.update(set(verdict.hazards))
        self.refusals.update(set(verdict.refusals))
        self.reached |= verdict.reached
        if verdict.failure:
            self.failures[verdict.failure].append(seed)

    @property
    def share_fused(self):
        """Of the chains without a hazard, the share that lost a launch."""
        return self.counts["plain_fused"] / max(self.counts["plain"], 1)

    def __str__(self):
        counts = self.counts

        def listed(counter):
            return ", ".join(f"{name} {count}" for name, count in counter.most_common()) or "none"

        failed = sum(map(len, self.failures.values()))
        lines = [
            f"{counts['programs']} programs in {counts['seconds']:.0f} CPU s: {failed} failed",
            f"{counts['bitwise']} had to keep every bit, and the rest their bound",
            f"{counts['before']} launches became {counts['after']}: {counts['raised']} raised,"
            f" and {counts['rewritten']} gave way to an emitted kernel",
            f"{counts['operators_before']} calls of torch became {counts['operators_after']}",
            f"{self.share_fused:.1%} of {counts['plain']} chains without a hazard lost a launch",
            f"hazards: {listed(self.hazards)}",
            f"refusals: {listed(self.refusals)}",
        ]
        if counts["emulated"]:
            lines.append(f"{counts['emulated']} ran as compiled code, original and fused")
        for kind, seeds in self.failures.items():
            lines.append(
                f"FAILED {len(seeds)} times: {kind}; seeds {' '.join(map(str, seeds[:12]))}"
            )
        return "\n".join(lines)

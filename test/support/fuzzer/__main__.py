"""Generate chains of kernels and torch operators, and compare each with its optimized form."""

import argparse
import contextlib
import functools
import gc
import importlib
import json
import sys
import time
import warnings

from fuzzer import coverage
from fuzzer.campaign import Summary, verdicts
from fuzzer.check import EMULATED, check
from fuzzer.choices import Choices
from fuzzer.faults import FAULTS, OPERATOR_FAULTS
from fuzzer.generators import GENERATORS
from fuzzer.shrink import shrink


def main():
    faults = FAULTS | OPERATOR_FAULTS
    parser = argparse.ArgumentParser(prog="python -m fuzzer", description=__doc__)
    add = parser.add_argument
    add("--generator", choices=GENERATORS, default="layers", help="what writes the programs")
    add("--seed", type=int, default=0, help="the first seed; each program has its own")
    add("--programs", type=int, help="how many to check (default: 100, or no limit with --minutes)")
    add("--minutes", type=float, help="stop after this long")
    add("--compile-every", type=int, default=0, metavar="N", help="also compile every Nth program")
    add("--emulate", choices=EMULATED, default="", metavar="GPU", help="also compare compiled code")
    add("--jobs", type=int, default=1, help="how many processes to use")
    add("--plant", choices=faults, help="break the compiler on purpose, to see the fault caught")
    add("--coverage", action="store_true", help="list the raiser's statements that never ran")
    add("--no-shrink", action="store_true", help="do not reduce the first failure of each kind")
    add("--show", type=int, metavar="SEED", help="check one program, reduce it, and print it")
    add("--case", type=json.loads, metavar="JSON", help="replay a reduced case, and print it")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", message=".*is deprecated")
    with faults[options.plant]() if options.plant else contextlib.nullcontext():
        if options.case is not None or options.show is not None:
            choices = Choices(options.show, fixed_by(options) | (options.case or {}))
            return show(choices, options, reduce=options.case is None and not options.no_shrink)
        return campaign(options)


def fixed_by(options):
    return {"generator": options.generator, "emulate": options.emulate}


def show(choices, options, reduce):
    checker = functools.partial(check, compile=bool(options.compile_every))
    verdict = checker(choices)
    if verdict.failure and reduce:
        verdict = shrink(verdict, checker)
    print(verdict.source)
    print(f"# {verdict.before} launches became {verdict.after}; refusals: {verdict.refusals}")
    print(f"# {verdict.settings}")
    print(f"# replay with: python -m fuzzer --case '{json.dumps(verdict.case)}'")
    for line in f"{verdict.failure or 'passed'}\n{verdict.detail}".strip().splitlines():
        print(f"# {line}")
    return int(bool(verdict.failure))


def campaign(options):
    count = options.programs or (1 << 40 if options.minutes else 100)
    deadline = time.monotonic() + 60 * (options.minutes or float("inf"))
    summary, fixed = Summary(), fixed_by(options)
    check(Choices(0))  # Children inherit the imports that these two make.
    importlib.import_module("torch._dynamo")
    gc.freeze()
    gc.set_threshold(100_000)
    with contextlib.suppress(KeyboardInterrupt):
        seeds = range(options.seed, options.seed + count)
        how = options.compile_every, options.jobs, options.generator, options.coverage
        for seed, verdict, seconds in verdicts(seeds, *how, options.emulate):
            summary.add(seed, verdict, seconds)
            if verdict.failure:
                last_line = "".join(verdict.detail.strip().splitlines()[-1:])
                print(f"seed {seed}: {verdict.failure}: {last_line[:200]}", flush=True)
            if summary.counts["programs"] % 500 == 0:
                print("; ".join(str(summary).splitlines()[:5]), file=sys.stderr, flush=True)
            if time.monotonic() > deadline:
                break
    print(summary, flush=True)
    if options.coverage:
        print(coverage.report(summary.reached), flush=True)
    for kind, seeds in summary.failures.items():
        if not options.no_shrink and "died" not in kind:
            show(Choices(seeds[0], fixed), options, reduce=True)
    return int(bool(summary.failures))


sys.exit(main())

"""Optimize chains of public Triton kernels, and print what became of each."""

import argparse
import itertools
import sys
import traceback
from collections import Counter

from corpus.arguments import parse_with_chains
from corpus.inputs import Inputs
from corpus.measure import VENDORS, DoesNotCompile, compare_compiled, measure, spills
from opt_fuse import OptFuseError

_ROW = "{:32} {:>4}  {:8} {:6} {:20} {:>11} {:>13}  {}"


def main():
    parser = argparse.ArgumentParser(prog="python -m corpus", description=__doc__)
    add = parser.add_argument
    add("--fusion", choices=["always", "auto"], default="always")
    add(
        "--no-compile",
        action="store_true",
        help="leave out the spills, which take most of the time",
    )
    add("--emulate", metavar="GPU", help="instead, compare compiled original and compiled fused")
    add("--verbose", action="store_true", help="print refusals and errors in full")
    chains, options = parse_with_chains(parser)
    if options.emulate:
        return emulate(chains, options)

    headings = (f"{vendor} spills" for vendor in VENDORS)
    print(_ROW.format("chain", "M", "launches", "raised", "values", *headings, "refusals"))
    table = {chain: [report(chain, m, options) for m in options.m] for chain in chains}
    outcomes = [outcome for row in table.values() for outcome in row if outcome]
    whole = {chain: row for chain, row in table.items() if all(row)}
    shorter = [
        chain
        for chain, row in whole.items()
        if all(each.optimized.launch_count < each.original.launch_count for each in row)
    ]
    single = [
        c for c, row in whole.items() if all(each.optimized.launch_count == 1 for each in row)
    ]
    packages = {package for chain in shorter for package in chain.packages}
    raised = sum(outcome.raised for outcome in outcomes)
    launches = sum(outcome.original.launch_count for outcome in outcomes)
    wrong = sum(bool(outcome.mismatches) for outcome in outcomes)
    print(
        f"\n{len(shorter)} of {len(chains)} chains, from {len(packages)} packages, lose launches "
        f"at every M, and {len(single)} go down to 1.\n{raised} of {launches} launches raise. "
        f"{wrong} results are wrong, and {len(chains) - len(whole)} chains fail."
    )
    return int(bool(wrong or len(whole) < len(chains)))


def emulate(chains, options):
    counts = Counter()
    for chain, m in itertools.product(chains, options.m):
        data, details = Inputs(m, options.n, options.k), []
        try:
            optimized, details = compare_compiled(chain, data, options.emulate, options.fusion)
            exact = all(guarantee.exact for guarantee in optimized.guarantees)
            outcome = "WRONG" if details else "exact" if exact else "bounded"
        except DoesNotCompile as error:
            outcome, details = "does not compile", [error]
        except Exception as error:
            outcome = "FAILED"
            details = [traceback.format_exc() if options.verbose else repr(error)]
        counts[outcome] += 1
        print(f"{chain.name:32} {m:4}  {outcome}", *details, sep="\n    ", flush=True)
    print("\n" + ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    return int(bool(counts["WRONG"] or counts["FAILED"]))


def report(chain, m, options):
    try:
        outcome = measure(chain, Inputs(m, options.n, options.k), options.fusion)
    except Exception as error:
        print(f"{chain.name:32} {m:4}  FAILED: {type(error).__name__}: {error}", flush=True)
        if options.verbose:
            traceback.print_exc()
        return None
    exact = all(guarantee.exact for guarantee in outcome.optimized.guarantees)
    agreement = "exact" if exact else "bounded, same bits" if outcome.identical else "bounded"
    before, after = outcome.original.launch_count, outcome.optimized.launch_count
    row = _ROW.format(
        chain.name,
        m,
        f"{before} -> {after}",
        f"{outcome.raised}/{before}",
        "WRONG" if outcome.mismatches else agreement,
        *(spilled(outcome.original, vendor, options) for vendor in VENDORS),
        ", ".join(sorted({remark.name for remark in outcome.refusals})),
    )
    print(row.rstrip(), flush=True)
    for line in outcome.mismatches + outcome.refusals * options.verbose:
        print(f"    {line}")
    return outcome


def spilled(program, target, options):
    if options.no_compile:
        return "-"
    try:
        return spills(program, target, options.fusion)
    except OptFuseError as error:
        if options.verbose:
            print(f"    {error}")
        return "refused"


sys.exit(main())

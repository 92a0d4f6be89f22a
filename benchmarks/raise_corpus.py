"""The time and memory that it takes to raise each launch of the public corpus, at 4096 cubed.

Each launch is raised in a new process, so no cache is warm. Exits with 1 if a budget is missed.
"""

import argparse
import gc
import logging
import multiprocessing
import resource
import sys
import time
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "test" / "support"))

from corpus import CHAINS
from corpus.inputs import Inputs
from corpus.measure import capture
from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.passes.raise_kernels import LaunchRaiser
from opt_fuse.passes.remarks import Refusal

BUDGET_SECONDS, BUDGET_MEGABYTES = 0.3, 500


def raise_one(program, launch, sender):
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    start, refusal = time.process_time(), ""
    with program.module.context, ir.Location.unknown():
        try:
            LaunchRaiser(program.host)(launch)
        except Refusal as error:
            refusal = error.reason.name
    seconds = time.process_time() - start
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - resident
    sender.send((seconds, grown / 1024, refusal))


def measure(program, launch):
    """Processor seconds, the growth of the resident set in MB, and the refusal if there is one."""
    gc.freeze()  # Or a collection in the child would walk, and so copy, the heap of every package.
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=raise_one, args=(program, launch, sender))
    child.start()
    sender.close()
    found = receiver.recv()
    child.join()
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the chains whose name contains one of these")
    parser.add_argument("--shape", type=int, nargs=3, default=[4096] * 3, metavar=("M", "N", "K"))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    rows = []
    for chain in CHAINS.values():
        if any(name in chain.name for name in options.names or [""]):
            program, _ = capture(chain, Inputs(*options.shape, device="meta"))
            for launch in program.host.launches:
                seconds, megabytes, refusal = measure(program, launch)
                rows.append((seconds, megabytes, refusal))
                figures = f"{seconds * 1000:5.0f} ms {megabytes:5.0f} MB"
                print(
                    f"{chain.name:31} {launch.kernel_name[:48]:48} {figures} {refusal}", flush=True
                )
    if not rows:
        parser.error(f"no chain matches; they are {', '.join(CHAINS)}")
    seconds, megabytes, refusals = zip(*rows, strict=True)
    print(f"\n{refusals.count('')} of {len(rows)} launches raise.")
    print(f"The slowest takes {max(seconds):.2f} s, of a budget of {BUDGET_SECONDS}.")
    print(f"The largest takes {max(megabytes):.0f} MB, of a budget of {BUDGET_MEGABYTES}.")
    return int(max(seconds) > BUDGET_SECONDS or max(megabytes) > BUDGET_MEGABYTES)


if __name__ == "__main__":
    sys.exit(main())

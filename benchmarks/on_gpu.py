"""Everything that needs a GPU, in one command that runs from a bare checkout.

    python benchmarks/on_gpu.py --out FOLDER

It runs test/gpu, times the w8a8 layer against torch, measures bandwidth and the cost of a launch,
checks the emulator against the card, times the schedules against the plain one, sets predicted
times beside measured ones, and times whole layers against eager torch and Inductor. The exit status
is 1 after a wrong value or a failure, and 3 if nothing failed but the time ran out.
"""

from __future__ import annotations

import argparse
import os
import re
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCES = [str(ROOT / folder) for folder in ("src", "benchmarks", "test/support")]


def parser() -> argparse.ArgumentParser:
    from gpu_run.schedule import STAGES

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="FOLDER", help="where the results go")
    add("--seconds", type=float, help="the time budget (default: 560, or 3600 in a rehearsal)")
    add("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 16), help="processes at once")
    add("--stages", nargs="+", choices=STAGES, default=list(STAGES), help="run these alone")
    add("--only", default="", metavar="REGEX", help="run the items whose names match")
    add("--rehearse", metavar="GPU", help="use no GPU, but a stand-in for this one, at small sizes")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    sys.path[:0] = SOURCES
    from gpu_run.schedule import run
    from opt_fuse.support.errors import OptFuseError
    from opt_fuse.targets.gpus import gpu_named

    arguments = parser().parse_args(argv)
    if arguments.seconds is None:
        arguments.seconds = 3600 if arguments.rehearse else 560
    if not arguments.seconds > 0 or arguments.jobs < 1:
        parser().error("--seconds and --jobs must be positive")
    try:
        re.compile(arguments.only)
        if arguments.rehearse is not None:
            gpu_named(arguments.rehearse)
        arguments.out.mkdir(parents=True, exist_ok=True)
    except re.error as error:
        parser().error(f"--only is no regular expression: {error}")
    except (OptFuseError, OSError) as error:
        parser().error(str(error))
    return run(arguments, SOURCES)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())

"""The time and memory that each emulator takes for the 1 x 4096 x 4096 layer, beside the evaluator.

Each run has a process of its own. Exits with 1 if the fused layer misses a budget.
"""

import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import opt_fuse
from opt_fuse.runtime.checking.seeded import seeded_arrays

EXAMPLE = Path(__file__).resolve().parent.parent / "examples" / "w8a8_decode.mlir"
BUDGET_SECONDS, BUDGET_GIGABYTES = 10, 2


def measure(target: str, fused: bool) -> tuple[float, float, float]:
    """Processor seconds on the emulator, the process's peak GB, and seconds on the evaluator."""
    program = opt_fuse.load(EXAMPLE).retargeted(target)
    program = program.optimize() if fused else program
    program.compile()
    inputs = seeded_arrays(program.parameters)
    start = time.process_time()
    emulated = program.run(*inputs, executor="emulator")
    middle, peak = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    evaluated = program.run(*inputs, executor="evaluator")
    if emulated.tobytes() != evaluated.tobytes():
        raise SystemExit(f"the emulator of {target} and the evaluator disagree")
    return middle - start, peak * 1024 / 1e9, time.process_time() - middle


def main() -> int:
    print(f"{'target':8}{'program':10}{'seconds':>8}{'GB':>6}{'x evaluator':>13}")
    misses = 0
    for target in ("h100", "a100", "mi300x"):
        for fused in (True, False):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seconds, gigabytes, baseline = pool.submit(measure, target, fused).result()
            name = "fused" if fused else "original"
            print(f"{target:8}{name:10}{seconds:8.1f}{gigabytes:6.2f}{seconds / baseline:13.1f}")
            misses += fused and (seconds > BUDGET_SECONDS or gigabytes > BUDGET_GIGABYTES)
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())

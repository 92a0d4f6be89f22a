"""How the time to optimize grows with the length of a chain of launches.

Prints processor time for each length, and the ratio to a tenth of that length. Exits 1 if ten times
the launches take over 15 times as long. Each run is a new process, so that no cache is warm, and
follows one unrelated launch, so that imports are not counted.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import sys
import time

import torch
import triton
import triton.language as tl

import opt_fuse

MOST_GROWTH = 15
ROWS, COLUMNS = 60, 50


@triton.jit
def _transpose(X, Y, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    live = i < ROWS * COLUMNS
    tl.store(Y + i, tl.load(X + i % ROWS * COLUMNS + i // ROWS, live) + 1, live)


@triton.jit
def _scale(X, Y, count):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(Y + i, tl.load(X + i, i < count) * 3, i < count)


def transposes(x: torch.Tensor, length: int) -> torch.Tensor:
    """Each reads the last result as the same shape, so that no two cancel."""
    for _ in range(length):
        x, source = torch.empty_like(x), x
        _transpose[(triton.cdiv(x.numel(), 1024),)](source, x, ROWS, COLUMNS)
    return x


def intermediates(x: torch.Tensor, length: int) -> list[torch.Tensor]:
    """Elementwise launches, all of whose results are returned."""
    results = [x]
    for _ in range(length):
        results.append(torch.empty_like(x))
        _scale[(triton.cdiv(x.numel(), 1024),)](results[-2], results[-1], x.numel())
    return results[1:]


CHAINS = {"transposes": transposes, "intermediates": intermediates}


def measure(name: str, length: int, fusion: str) -> tuple[float, int]:
    """The seconds that `optimize` takes, and the launches left."""
    opt_fuse.capture(intermediates, torch.empty(64), 2, target="h100").optimize(fusion)
    program = opt_fuse.capture(CHAINS[name], torch.empty(ROWS * COLUMNS), length, target="h100")
    start = time.process_time()
    optimized = program.optimize(fusion)
    return time.process_time() - start, optimized.launch_count


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[10, 100, 1000])
    parser.add_argument("--fusion", choices=["auto", "always"], default="auto")
    parser.add_argument("--repeats", type=int, default=3, help="the least time of these counts")
    options = parser.parse_args()
    os.environ["OPT_FUSE_RAISE_INTERNAL_ERRORS"] = "1"  # Giving up would be fast.
    worst = 0.0
    print(f"{'chain':14} {'launches':>8} {'left':>5} {'seconds':>8} {'ratio':>6}")
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for name in CHAINS:
            seconds: dict[float, float] = {}
            for length in options.lengths:
                job = name, length, options.fusion
                seconds[length], left = min(
                    pool.apply(measure, job) for _ in range(options.repeats)
                )
                ratio = seconds[length] / seconds[length / 10] if length / 10 in seconds else 0
                worst = max(worst, ratio)
                shown = f"{ratio:6.1f}" if ratio else ""
                print(f"{name:14} {length:8} {left:5} {seconds[length]:8.2f} {shown}", flush=True)
    return int(worst > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())

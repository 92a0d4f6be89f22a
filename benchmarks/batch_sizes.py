"""What a new batch size costs: binaries, the time of its first call, and memory.

    python benchmarks/batch_sizes.py

The subject is the example's fp8 MLP with the sizes of Llama 3 8B. Its launches go through Triton's
own launcher to a stand-in driver that returns at once, so this needs no GPU and measures none.
The caches start empty. The exit status is 1 if a figure is over its limit.
"""

from __future__ import annotations

import argparse
import ctypes
import gc
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import opt_fuse
from opt_fuse.passes.planning.buckets import bucket_of
from opt_fuse.support.nesting import map_leaves

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / "examples"), str(ROOT / "test" / "support")]
from quantized_mlp import mlp_arguments, rowwise_mlp  # noqa: E402

from stand_in import StandIn  # noqa: E402

HIDDEN, INNER = 4096, 14336
MOST_BINARIES, MOST_MILLISECONDS, MOST_GROWTH = 32, 50, 0.05


def resident_mib() -> float:
    """Without the pages that malloc only keeps for later."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def sweep(call: Callable[[int], object], sizes: range) -> list[float]:
    """The milliseconds of processor time for each size but the first of its kind in its bucket.

    Triton compiles an author's kernel once for the multiples of 16, and once for the other sizes.
    """
    times, compiled = [], set()
    for m in sizes:
        kind, start = (bucket_of(m), m % 16 == 0), time.process_time()
        call(m)
        if kind in compiled:
            times.append((time.process_time() - start) * 1e3)
        compiled.add(kind)
    return times


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--target", default="h100")
    parser.add_argument("--sizes", type=int, default=2000, help="how many, for the memory")
    parser.add_argument("--pure", action="store_true")
    options = parser.parse_args()
    folder = tempfile.TemporaryDirectory()
    os.environ["OPT_FUSE_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = folder.name
    shapes = mlp_arguments(
        "fp8-rowwise", max(options.sizes, 256), HIDDEN, INNER, options.target, "meta"
    )
    x, *weights = map_leaves(lambda each: torch.zeros_like(each, device="cpu"), shapes)
    fused = opt_fuse.fuse(
        rowwise_mlp, executor="triton", verify=False, strict=True, pure=options.pure
    )

    def call(m: int) -> object:
        return fused(x[:m], *weights)

    with StandIn(options.target, evaluate=False) as gpu:
        start = time.perf_counter()
        times = sorted(sweep(call, range(1, 257)))
        binaries, seconds = len(gpu.loads), time.perf_counter() - start
        median, tail = statistics.median(times), times[len(times) * 95 // 100]
        print(f"M = 1 to 256: {binaries} binaries, {seconds:.0f} s")
        print(
            f"a new M in a compiled bucket: median {median:.0f} ms, 95th percentile {tail:.0f} ms,"
        )
        print(f"  most {times[-1]:.0f} ms, over {len(times)} sizes")
        marks = []
        for quarter in range(4):
            sweep(call, range(options.sizes - quarter, 256, -4))
            marks.append(resident_mib())
        print(f"resident MiB after each quarter of {options.sizes} sizes:", *map(round, marks))
    is_flat = marks[-1] <= marks[0] * (1 + MOST_GROWTH)
    return 0 if binaries <= MOST_BINARIES and tail < MOST_MILLISECONDS and is_flat else 1


if __name__ == "__main__":
    sys.exit(main())

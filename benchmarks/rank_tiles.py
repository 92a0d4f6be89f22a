"""Times `rank_tiles` on problems that it has not seen before.

    python benchmarks/rank_tiles.py

The exit status is 1 if the median for any target is 5 ms or more.
"""

from __future__ import annotations

import random
import time

import numpy as np

from opt_fuse import rank_tiles

TYPES = [("bfloat16", "bfloat16"), ("bfloat16", "int8"), ("int8", "int8"), ("float32", "float32")]
LIMIT_MILLISECONDS = 5


def main() -> int:
    chance, slowest = random.Random(0), 0.0
    print("| target | tiles ranked | median ms | 99th percentile |\n|---|---|---|---|")
    for target in ("a100", "h100", "mi300x"):
        counts, times = [], []
        for _ in range(300):
            m, (n, k) = (
                round(2 ** chance.uniform(0, 13)),
                (128 * chance.randint(2, 128) for _ in "nk"),
            )
            lhs, rhs = chance.choice(TYPES)
            start = time.process_time()
            counts.append(len(rank_tiles(m, n, k, lhs, rhs, target=target)))
            times.append(1e3 * (time.process_time() - start))
        median, worst = np.percentile(times, [50, 99])
        print(f"| {target} | {np.median(counts):.0f} | {median:.2f} | {worst:.2f} |")
        slowest = max(slowest, median)
    return 0 if slowest < LIMIT_MILLISECONDS else 1


if __name__ == "__main__":
    raise SystemExit(main())

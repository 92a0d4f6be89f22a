"""Seeded inputs, with the ties and the extremes that tell one operation from a similar one."""

import numpy as np
import torch

SMALL = 4
"""The largest magnitude among whole numbers whose sums and dots are exact in any order."""


def sample(size, dtype, kind, seed):
    """`small` is whole numbers up to `SMALL`, and `mixed` is anything, but often a tie."""
    generator = np.random.default_rng(seed)
    values = generator.integers(-SMALL, SMALL + 1, size)
    if dtype == torch.bool:
        return torch.from_numpy(generator.random(size) < generator.choice([0.15, 0.5, 0.85]))
    if kind == "mixed" and dtype.is_floating_point:
        edges = [0.0, -0.0, 0.5, -2.5, 127.5, 257.0, 6e4, 1e-6, 1e-39, np.inf, -np.inf, np.nan]
        kinds = [values, generator.standard_normal(size) * 3, generator.choice(edges, size)]
        values = np.choose(generator.choice(3, size, p=[0.2, 0.7, 0.1]), kinds)
    elif kind == "mixed":
        bits = generator.integers(0, 1 << 64, size, np.uint64).view(np.int64)
        near_the_end = (np.int64(1) << 8 * dtype.itemsize - 1) + values
        values = np.choose(
            generator.choice(3, size, p=[0.4, 0.5, 0.1]), [values, bits, near_the_end]
        )
    return torch.from_numpy(values).to(dtype)

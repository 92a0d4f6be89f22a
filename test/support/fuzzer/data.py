"""Seeded tensors for generated programs."""

import numpy as np
import torch


def sample(shape, dtype, kind, seed):
    """`normal` has rows of unlike sizes, `small` few bits, `edges` the values that go wrong."""
    generator = np.random.default_rng(seed)
    if kind == "rows":
        return torch.from_numpy(generator.integers(0, max(shape), shape)).to(dtype)
    if not dtype.is_floating_point:
        return torch.from_numpy(generator.integers(0, 256, shape)).to(dtype)
    values = generator.standard_normal(shape)
    if kind == "scales":
        values = (np.abs(values) + 0.5) / 64
    elif kind == "small":
        values = np.clip(np.rint(values * 6), -16, 16) / 4
    elif kind == "normal":
        values *= 2.0 ** generator.integers(-2, 3, (shape[0], 1))
    elif kind == "edges":
        edges = [0.0, -0.0, 0.5, -1.5, 2.5, 0.49999997, 127.0, -127.5, 257.0, 2.0**-14, 1e-39]
        values = np.where(generator.random(shape) < 0.3, generator.choice(edges, shape), values)
        row = values[generator.integers(shape[0])]
        special = generator.integers(6)
        if special < 3:
            row[:] = [np.zeros_like(row), -np.abs(row) - 1, np.abs(row) + 1][special]
        elif special < 5 and dtype.itemsize > 1:
            row[generator.integers(shape[1])] = [np.nan, np.inf][special - 3]
    return torch.from_numpy(values).to(dtype)


def keep_pairs(weights, seed):
    """Leave two powers of two in each column, one of them near the ragged end."""
    generator = np.random.default_rng(seed)
    rows, columns = weights.shape
    values = np.zeros((rows, columns))
    for first in (0, max(rows - 4, 0)):
        chosen = generator.integers(first, rows, columns)
        values[chosen, np.arange(columns)] = generator.choice([1, -1, 2, -2], columns)
    weights.copy_(torch.from_numpy(values))

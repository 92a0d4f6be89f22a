"""The one comparison of the numerics contract: whether an output keeps its guarantee."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opt_fuse.dialects_ext.numerics.bounds import Limits
from opt_fuse.runtime.checking.differences import Differences, Flags, as_rows, unequal
from opt_fuse.runtime.checking.guarantees import Guarantee, guarantees

__all__ = ["Guarantee", "Mismatch", "compare", "guarantees"]

_TIED_SHARE = 1 / 32
_TIED_COUNT = 4
"""So many elements may move by a step for no error at all, since equal values share a tie."""

_PACKED_SHARE = 1 / 8
_DEVIATIONS = 5
"""How many standard deviations are put down to chance."""

_FEWEST_FOR_BIAS = 16


@dataclass(frozen=True)
class Mismatch:
    """How an output breaks its guarantee."""

    guarantee: Guarantee
    detail: str
    count: int = 0
    """How many elements are wrong. Where only the whole is, how many differ."""
    index: tuple[int, ...] = ()
    """The first of them."""

    def __str__(self) -> str:
        return f"{self.guarantee.name}: {self.detail}"


def compare(
    expected: NDArray[Any], actual: NDArray[Any], guarantee: Guarantee | None = None
) -> Mismatch | None:
    """Check an output of the optimized program against the original's. None means it agrees.

    All NaNs are equal, and so are the two zeros. Without a guarantee the rest must be identical.
    """
    guarantee = guarantee or Guarantee()
    expected, actual = np.asarray(expected), np.asarray(actual)
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return Mismatch(
            guarantee,
            f"expected {expected.dtype}{list(expected.shape)}, "
            f"got {actual.dtype}{list(actual.shape)}",
        )
    if not expected.size:
        return None
    want, got = as_rows(expected), as_rows(actual)
    differing = unequal(want, got)
    if not differing.any():
        return None
    for wrong, how in _faults(want, got, differing, guarantee):
        count = int(wrong.sum())
        index = tuple(int(i) for i in np.unravel_index(wrong.argmax(), expected.shape))
        return Mismatch(
            guarantee,
            f"{count} of {expected.size} elements differ{how}; at {list(index)} "
            f"expected {expected[index].item()!r}, got {actual[index].item()!r}",
            count,
            index,
        )
    return None


def _faults(
    expected: NDArray[Any], actual: NDArray[Any], differing: Flags, guarantee: Guarantee
) -> Iterator[tuple[Flags, str]]:
    """For each limit that is broken, the elements to blame and the end of a sentence."""
    if guarantee.exact:
        yield differing, ""
        return
    tolerance = guarantee.tolerance
    limits = guarantee.limits or Limits(tolerance, tolerance, tolerance)
    if guarantee.packed:
        # A byte holds codes of up to 16 levels, and each moves as often as its error reaches one.
        share = min(_TIED_SHARE + 4 * limits.bias, _PACKED_SHARE)
        most = min(share * expected.size + _TIED_COUNT, math.ceil(_PACKED_SHARE * expected.size))
        if differing.sum() > most:
            yield differing, f", and at most {int(most)} may"
        return
    shifted_rows = min(1, 2 / len(expected) + 1 / 16)
    error = limits.error + shifted_rows * (limits.row_error - limits.error)
    rows = Differences.between(expected, actual, tolerance, error)
    if rows.beyond.any():
        yield rows.beyond, f" by more than {tolerance:.2g} of their row"
    # For codes the mean magnitude may be mostly a zero point, which no error scales.
    is_codes = expected.dtype.kind in "iu" and expected.itemsize == 1
    for how in (
        _too_many(rows),
        _biased(rows, limits.bias, max(0.5, 256 * tolerance) if is_codes else math.inf),
        _too_large(rows, error),
        _lopsided(rows),
    ):
        if how:
            yield differing, how
    row_errors = rows.excess / rows.magnitude / np.maximum(rows.count, 1)
    if (worst := row_errors.max()) > limits.row_error:
        how = f" in rows that are off by up to {worst:.2g}, where {limits.row_error:.2g} is allowed"
        yield differing & (row_errors > limits.row_error)[:, None], how


def _too_many(rows: Differences) -> str:
    likely = rows.movable.sum() + _TIED_SHARE * rows.count.sum()
    most = likely + _DEVIATIONS * math.sqrt(rows.movable.sum()) + _TIED_COUNT
    return f", and at most {int(most)} may" if rows.moved.sum() > most else ""


def _biased(rows: Differences, limit: float, ceiling: float) -> str:
    """`ceiling` limits the mean difference too, in the output's own units."""
    count = rows.count.sum()
    if count < _FEWEST_FOR_BIAS:
        return ""
    steps = (rows.count * rows.step / rows.magnitude).sum()
    allowed = (rows.count * np.minimum(limit, ceiling / rows.magnitude)).sum()
    allowed += steps * (_TIED_SHARE + _TIED_COUNT / count) + (rows.largest / rows.magnitude).max()
    for sums, scatter, words in (
        (rows.outward, rows.outward_scatter, ("small", "large")),
        (rows.upward, rows.upward_scatter, ("low", "high")),
    ):
        total = (sums / rows.magnitude).sum()
        chance = _DEVIATIONS * math.hypot(*np.sqrt(scatter) / rows.magnitude)
        if abs(total) > allowed + chance:
            return (
                f", and are too {words[int(total > 0)]} by {abs(total) / count:.2g} on average,"
                f" where {(allowed + chance) / count:.2g} is allowed"
            )
    return ""


def _too_large(rows: Differences, limit: float) -> str:
    error = (np.maximum(rows.excess, 0) / rows.magnitude).sum() / max(rows.count.sum(), 1)
    return f", by {error:.2g} on average, where {limit:.2g} is allowed" if error > limit else ""


def _lopsided(rows: Differences) -> str:
    """Small values hide in every sum. But an error takes them to zero no more often than away."""
    collapsed, emerged = rows.collapsed.sum(), rows.emerged.sum()
    both = collapsed + emerged
    # Noise that takes some elements there and back moves others as well.
    chance = 4 * math.sqrt(min(both, rows.moved.sum() - both))
    if abs(collapsed - emerged) <= max(chance, both / 2, _TIED_COUNT, rows.count.sum() / 256):
        return ""
    return f", of which {int(collapsed)} fell to nearly nothing and {int(emerged)} rose from it"

"""Measures how two outputs differ: element by element, and summed over each row."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from opt_fuse.dialects_ext.numerics.formats import E8M0

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

_SHORTEST_ROW = 32
"""Fewer values may all cancel by chance, so they take their magnitude from the whole output."""

_SMALLEST_MASK = 512.0
_MASK_GAP = 32
"""Large values that stand this many times above the rest of their row are masks, like -1e9."""

_RESIDUE = 2.0**-36, 2.0**-20
"""What terms that cancel mostly leave, as shares of their row's largest value."""

_MASKS_IN_A_ROW = 3
_ELEMENTS_AT_ONCE = 1 << 20


def as_rows(array: NDArray[Any]) -> NDArray[Any]:
    """A row is the last axis, or the whole output if that axis is short."""
    is_long = array.ndim and array.shape[-1] >= _SHORTEST_ROW
    return array.reshape(-1, array.shape[-1] if is_long else array.size)


def unequal(first: NDArray[Any], second: NDArray[Any]) -> Flags:
    """All NaNs are equal, and so are the two zeros."""
    bits = f"u{first.itemsize}"
    found = np.asarray(first.view(bits) != second.view(bits))
    one, other = first[found], second[found]
    with np.errstate(all="ignore"):
        found[found.copy()] = (one != other) & ((one == one) | (other == other))
    return found


@dataclass(frozen=True)
class Differences:
    """Each field but the first has an entry for each row, and leaves masks out."""

    beyond: Flags
    """For each element, whether it is neither a neighbour nor within the tolerance."""
    count: Floats
    magnitude: Floats
    """The mean magnitude of the expected values. It is positive."""
    step: Floats
    """The mean gap between them and their neighbours."""
    moved: Floats
    """How many elements differ at all."""
    movable: Floats
    """How many would, if each had an error of the given size before its last rounding."""
    excess: Floats
    """The sum of the differences of more than one step, but for the two largest."""
    largest: Floats
    upward: Floats
    outward: Floats
    """The sums of the differences, counted as positive upwards, and away from zero."""
    upward_scatter: Floats
    outward_scatter: Floats
    """The sums of their squares, less what a common offset or a common factor explains."""
    collapsed: Floats
    emerged: Floats
    """How many elements shrank to under a quarter, and how many grew over fourfold."""

    @staticmethod
    def between(
        expected: NDArray[Any], actual: NDArray[Any], tolerance: float, error: float
    ) -> Differences:
        """Both arrays are `as_rows`. Large ones are taken in parts, to save memory."""
        height = max(1, _ELEMENTS_AT_ONCE // expected.shape[1])
        with np.errstate(all="ignore"):
            parts = [
                _measure(expected[row : row + height], actual[row : row + height], tolerance, error)
                for row in range(0, len(expected), height)
            ]
        names = (field.name for field in fields(Differences))
        return Differences(*(np.concatenate([getattr(p, name) for p in parts]) for name in names))


def _measure(
    expected: NDArray[Any], actual: NDArray[Any], tolerance: float, error: float
) -> Differences:
    want, got = expected.astype(np.float64), actual.astype(np.float64)
    finite = np.isfinite(want)
    whole_sizes = np.where(finite, np.abs(want), 0.0)
    live = finite & ~_masks(whole_sizes)
    sizes, count = whole_sizes * live, live.sum(1)
    is_long = count >= _SHORTEST_ROW
    scale = np.where(is_long, sizes.max(1), np.minimum(sizes.max(), whole_sizes.max(1)))
    mean = np.where(is_long, sizes.sum(1) / count, sizes.sum() / max(count.sum(), 1))

    moved, neighbours = unequal(expected, actual), _are_neighbours(expected, actual)
    near = np.abs(got - want) <= tolerance * np.maximum(scale[:, None], whole_sizes)
    counted = moved & live & np.isfinite(got)
    upward = np.where(counted, got - want, 0.0)
    outward, distance = upward * np.sign(np.where(live, want, 0.0)), np.abs(upward)
    steps = _steps(sizes, expected.dtype)
    terms = np.maximum(count, 1)
    step = np.maximum((steps * live).sum(1) / terms, np.finfo(np.float64).tiny)
    excess = distance * ~neighbours
    # Zeros count as the other sign, since a ReLU makes them of negative sums.
    may_cancel = ((want <= 0) & live).any(1) & ((want > 0) & live).any(1)
    collapsed, emerged = counted & (4 * np.abs(got) < sizes), counted & (np.abs(got) > 4 * sizes)
    residues = _residues(collapsed | emerged, distance, may_cancel * scale)
    gain = np.nan_to_num(outward.sum(1) / sizes.sum(1))
    return Differences(
        beyond=moved & ~(near | neighbours),
        count=count.astype(np.float64),
        magnitude=np.maximum(mean, step),
        step=step,
        moved=counted.sum(1, np.float64),
        movable=(np.fmin(error * (sizes + mean[:, None]) / steps, 1) * live).sum(1),
        excess=excess.sum(1) - 2 * excess.max(1),
        largest=distance.max(1),
        upward=upward.sum(1),
        outward=outward.sum(1),
        upward_scatter=((upward - (upward.sum(1) / terms)[:, None]) ** 2 * live).sum(1),
        outward_scatter=((outward - gain[:, None] * sizes) ** 2).sum(1),
        collapsed=(collapsed & ~residues).sum(1, np.float64),
        emerged=(emerged & ~residues).sum(1, np.float64),
    )


def _residues(changed: Flags, distance: Floats, scale: Floats) -> Flags:
    """Terms that cancel leave 0 or a few roundings of f32, by their order and by contraction.

    Where most of a row's small changes are far smaller, as in the tail of a sigmoid, none is that.
    """
    tiny, small = (changed & (distance <= (scale * share)[:, None]) for share in _RESIDUE)
    return np.asarray(small & (2 * tiny.sum(1) <= small.sum(1))[:, None])


def _masks(sizes: Floats) -> Flags:
    masks = np.zeros(sizes.shape, np.bool_)
    for _ in range(_MASKS_IN_A_ROW):
        rest = sizes * ~masks
        top = rest.max(1, keepdims=True)
        highest = rest >= np.maximum(top / 4, _SMALLEST_MASK)
        if not highest.any():
            break
        masks |= highest & (_MASK_GAP * (rest * ~highest).max(1, keepdims=True) <= top)
    return masks


def _is_integer(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biu"


def _steps(sizes: Floats, dtype: np.dtype[Any]) -> Floats:
    """The gap from each magnitude to the next one up."""
    if _is_integer(dtype):
        return np.ones_like(sizes)
    about = ml_dtypes.finfo(dtype)
    exponents = np.frexp(np.maximum(sizes, float(about.smallest_normal)))[1]
    steps: Floats = np.ldexp(1.0, exponents - 1 - int(about.nmant))
    return steps


def _are_neighbours(first: NDArray[Any], second: NDArray[Any]) -> Flags:
    """Whether no value of the type lies between the two. True is no neighbour of false."""
    if first.dtype.kind == "b":
        return np.zeros(first.shape, np.bool_)
    if _is_integer(first.dtype):
        return np.asarray(np.maximum(first, second) - np.minimum(first, second) == 1)
    are_numbers = (first == first) & (second == second)
    return np.asarray(are_numbers & (np.abs(_rank(first) - _rank(second)) <= 1))


def _rank(floats: NDArray[Any]) -> NDArray[np.int64]:
    """Sign and magnitude as one integer, which counts the floats between zero and each."""
    codes = floats.view(f"u{floats.itemsize}").astype(np.uint64)
    if floats.dtype == E8M0.numpy:
        return codes.astype(np.int64)
    sign = np.uint64(1 << (8 * floats.itemsize - 1))
    magnitude = (codes & (sign - np.uint64(1))).astype(np.int64)
    return np.where(codes & sign, -magnitude, magnitude)

"""Conversions between number formats, each with a single rounding.

NumPy and ml_dtypes reach the narrow formats by way of f32, which rounds twice. Here the first
step rounds to odd: it keeps a sticky last bit, so the second step sees which side of a tie the
value was on.
"""

from __future__ import annotations

from functools import cache
from typing import Any, Literal

import ml_dtypes
import numpy as np

from opt_fuse.dialects_ext.numerics.formats import F32, F64, I1, Format

Array = np.ndarray[Any, np.dtype[Any]]
Rounding = Literal["rn", "rz", "ru", "rd"]
"""To nearest with ties to even, towards zero, up and down, as PTX spells them."""


def unsigned(values: Array) -> Array:
    """The same bits as unsigned integers."""
    return values.view(_UNSIGNED[values.dtype.itemsize])


_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


def signed(values: Array) -> Array:
    """Integers as two's complement numbers, so that a true i1 is -1."""
    return -values.astype(np.int8) if values.dtype == np.bool_ else values


def wrap(values: Array, to: Format) -> Array:
    """The low bits of integers."""
    if to is I1 and values.dtype != np.bool_:
        values = values & 1
    return values.astype(to.numpy, copy=False)


def widen(values: Array) -> Array:
    """Floats as f32, or as they are if f64. Nothing is rounded."""
    if values.dtype.itemsize == 1:
        return _byte_values(values.dtype).take(unsigned(values))
    return values.astype(np.float32) if values.dtype.itemsize == 2 else values


def as_f64(values: Array) -> Array:
    return widen(values).astype(np.float64, copy=False)


@cache
def _byte_values(dtype: np.dtype[Any]) -> Array:
    return np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)


@cache
def largest(format_: Format) -> float:
    """The largest finite value of a float format."""
    return float(ml_dtypes.finfo(format_.numpy).max)


def round_to_odd(nearest: Array, error: Array) -> Array:
    """Given a value rounded to nearest, and the sign of what that lost, round it to odd."""
    inexact = ((error > 0) | (error < 0)) & np.isfinite(nearest)
    overshot = inexact & ((error < 0) != np.signbit(nearest))
    odd: Array = (unsigned(nearest) - overshot) | inexact
    return odd.view(nearest.dtype)


def round_float(
    values: Array, to: Format, rounding: Rounding = "rn", saturate: bool = False
) -> Array:
    """Floats in another float format. `saturate` turns overflow into the largest finite value."""
    exact = widen(values)
    if saturate:
        exact = np.clip(exact, -largest(to), largest(to))
    once = exact
    if exact.dtype == np.float64 and to not in (F32, F64):
        single = exact.astype(np.float32)
        with np.errstate(invalid="ignore"):  # An infinity leaves NaN, which counts as no rest.
            once = round_to_odd(single, exact - single)
    nearest = once.astype(to.numpy, copy=False)
    if rounding == "rn":
        return nearest
    result, negative = widen(nearest), np.signbit(exact)
    away = np.where(negative, rounding == "rd", rounding == "ru")
    too_large = (np.abs(result) > np.abs(exact)) & ~away
    too_small = (np.abs(result) < np.abs(exact)) & away
    stepped: Array = unsigned(nearest) - too_large + too_small
    if "FNUZ" in to.name:  # The bits of -0 mean NaN there.
        stepped = np.where(too_large & (stepped == 0x80), 0, stepped)
    return stepped.view(to.numpy)


def integer_to_float(values: Array, to: Format, rounding: Rounding = "rn") -> Array:
    """Integers, signed or unsigned as their NumPy type says, as floats."""
    if values.dtype.itemsize <= 2:
        return round_float(values.astype(np.float32), to, rounding)
    if values.dtype.itemsize == 4:
        return round_float(values.astype(np.float64), to, rounding)
    # Each half of a 64-bit integer is exact in f64, and so is the error of their sum.
    high = (values >> 32).astype(np.float64) * 2.0**32
    low = (values & 0xFFFFFFFF).astype(np.float64)
    return rounded_sum(high, low, to, rounding)


def rounded_sum(left: Array, right: Array, to: Format, rounding: Rounding = "rn") -> Array:
    """The exact sum of two f64 arrays, rounded once."""
    total: Array = left + right
    part = total - left
    error = (left - (total - part)) + (right - part)
    if to is not F64:
        return round_float(round_to_odd(total, error), to, rounding)
    if rounding == "rn":
        return total
    up, down = error > 0, error < 0
    step = {"ru": up, "rd": down, "rz": np.where(total > 0, down, up)}[rounding]
    return np.where(step, np.nextafter(total, np.copysign(np.inf, error)), total)


def float_to_integer(values: Array, to: Format, is_signed: bool = True) -> Array:
    """Truncate towards zero and saturate, with NaN giving 0."""
    magnitude_bits = to.bits - is_signed
    lowest, highest = -(1 << magnitude_bits) * is_signed, (1 << magnitude_bits) - 1
    carrier = np.dtype(f"{'i' if is_signed else 'u'}{to.bytes}")
    exact = widen(values) if to.bits <= 16 else as_f64(values)
    result = np.where(exact == exact, np.clip(exact, lowest, highest), 0).astype(carrier)
    if to.bits == 64:  # The upper limit is no f64.
        result = np.where(exact >= float(highest), carrier.type(highest), result)
    return wrap(result, to)


def with_ptx_nan(values: Array, integers: Array) -> Array:
    """PTX converts NaN to the top bit alone, not to 0, if the source or the result has 64 bits."""
    size = integers.dtype.itemsize
    if 8 not in (values.dtype.itemsize, size):
        return integers
    top_bit = np.array(1 << 8 * size - 1, _UNSIGNED[size]).view(integers.dtype)
    return np.where(np.isnan(widen(values)), top_bit, integers)

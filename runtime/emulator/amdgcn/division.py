"""The three instructions that make a correctly rounded quotient of an approximate reciprocal.

Taken at its word, the manual's pseudocode for them does not divide: it scales by 2**64 and back
by 2**32. These are the rules that AMD's own emulator, rocjitsu, has from measurements.
"""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np

from opt_fuse.runtime.emulator import floats
from opt_fuse.runtime.emulator.amdgcn.formats import Mode
from opt_fuse.runtime.emulator.errors import UnknownInstruction
from opt_fuse.runtime.emulator.floats import F16, F32, F64, Array, FloatType

_SCALES = {F32: 64, F64: 128}
_FAR_APART = {F32: 96, F64: 768}
_TINY = {F32: 24, F64: 53}


def exponent(numbers: Array, kind: FloatType) -> Array:
    """The field of the number's code, and so 0 for a subnormal."""
    biased = (numbers.view(np.int64) >> 52 & 0x7FF) - 1023 + kind.bias
    field: Array = np.clip(biased, 0, 2 * kind.bias + 1)
    return field


def scale(kind: FloatType, value: Array, divisor: Array, dividend: Array) -> tuple[Array, Array]:
    """`value` is one of the others. The mask says that the quotient must be scaled back."""
    top, bottom = exponent(dividend, kind), exponent(divisor, kind)
    is_divisor = value == divisor
    is_huge, is_small = top - bottom >= _FAR_APART[kind], top - bottom <= -_FAR_APART[kind]
    has_subnormal_reciprocal = bottom >= 2 * kind.bias - 1
    direction = np.select(
        [is_huge, bottom == 0, has_subnormal_reciprocal, is_small, top <= _TINY[kind]],
        [is_divisor * 1, 1, (is_divisor | ~is_small) * -1, ~is_divisor * 1, 1],
    )
    scaled = np.ldexp(value, direction * _SCALES[kind])
    return np.where((divisor == 0) | (dividend == 0), np.nan, scaled), is_huge | is_small


def fma_and_scale(kind: FloatType, mode: Mode, a: Array, b: Array, c: Array, mask: Array) -> Array:
    """It rounds once, after scaling. The estimate `c` shows which way the quotient was scaled."""
    result = floats.fma(a, b, c, kind, mode.rounding(kind))
    if not mask.any():
        return result
    powers = mask * np.where(abs(c) >= 2, _SCALES[kind], -_SCALES[kind])
    scaled: Array = np.ldexp(result, powers)
    if kind is F64:
        if mode.rounding(kind) != "nearest":
            raise UnknownInstruction("a scaled f64 division is emulated only to nearest")
        again = mask & (abs(scaled) <= kind.smallest_normal) & (result != 0)
        lanes = (np.broadcast_to(each, again.shape)[again].tolist() for each in (a, b, c, powers))
        scaled[again] = [_scaled_exactly(*lane) for lane in zip(*lanes, strict=True)]
    return scaled


def _scaled_exactly(a: float, b: float, c: float, power: int) -> float:
    return float((Fraction(a) * Fraction(b) + Fraction(c)) * Fraction(2) ** power)


def fix_up(kind: FloatType, quotient: Array, divisor: Array, dividend: Array) -> Array:
    """Give the quotient its sign, and replace it where an operand or the result is extreme."""
    size = np.where(np.isfinite(quotient), abs(quotient), math.inf if kind is F64 else 1e300)
    if kind is not F16:
        gap = exponent(dividend, kind) - exponent(divisor, kind)
        size = np.where(gap < -(kind.bias + kind.fraction_bits), 0 if kind is F64 else 1e-300, size)
    is_special = (divisor == 0) | (dividend == 0) | ~np.isfinite(divisor) | ~np.isfinite(dividend)
    true_quotient = dividend / divisor
    return np.where(is_special, true_quotient, np.copysign(size, true_quotient))

"""Floating point from its definition, apart from the evaluator's and the passes'.

Numbers are held in f64. An operation returns a number that `encode` then rounds correctly: the
exact result, or the exact result rounded to odd, which a second rounding cannot spoil.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]
Rounding = Literal["nearest", "zero", "down", "up"]

TO_WHOLE: dict[Rounding, Callable[[Array], Array]] = {
    "nearest": np.rint,
    "zero": np.trunc,
    "down": np.floor,
    "up": np.ceil,
}


@dataclass(frozen=True)
class FloatType:
    bits: int
    fraction_bits: int
    bias: int
    largest: int
    """The code of the largest finite number."""
    nan: int
    """The code that `encode` gives a NaN."""
    has_infinity: bool = True

    @property
    def sign(self) -> int:
        return 1 << self.bits - 1

    @property
    def storage(self) -> np.dtype[Any]:
        return np.dtype(f"u{self.bits // 8}")

    @property
    def smallest_normal(self) -> float:
        return math.ldexp(1, 1 - self.bias)


F64 = FloatType(64, 52, 1023, 0x7FEFFFFFFFFFFFFF, 0x7FFFFFFFFFFFFFFF)
F32 = FloatType(32, 23, 127, 0x7F7FFFFF, 0x7FFFFFFF)
F16 = FloatType(16, 10, 15, 0x7BFF, 0x7FFF)
BF16 = FloatType(16, 7, 127, 0x7F7F, 0x7FFF)
E5M2 = FloatType(8, 2, 15, 0x7B, 0x7F)
E4M3 = FloatType(8, 3, 7, 0x7E, 0x7F, has_infinity=False)
E5M2_FNUZ = FloatType(8, 2, 16, 0x7F, 0x80, has_infinity=False)
E4M3_FNUZ = FloatType(8, 3, 8, 0x7F, 0x80, has_infinity=False)


def decode(codes: Array, kind: FloatType) -> Array:
    """The numbers in the low bits of unsigned integers."""
    codes = codes.astype(kind.storage, copy=False)
    if kind.bits >= 32:
        return codes.view(f"f{kind.bits // 8}").astype(np.float64, copy=False)
    return _every_number(kind).take(codes)


@functools.cache
def _every_number(kind: FloatType) -> Array:
    codes = np.arange(kind.sign)
    exponent, fraction = np.divmod(codes, 1 << kind.fraction_bits)
    significand = fraction + (np.minimum(exponent, 1) << kind.fraction_bits)
    sizes = np.ldexp(significand * 1.0, np.maximum(exponent, 1) - kind.bias - kind.fraction_bits)
    sizes[kind.largest + 1 :] = np.nan
    if kind.has_infinity:
        sizes[kind.largest + 1] = np.inf
    numbers = np.concatenate([sizes, -sizes])
    numbers[kind.nan] = np.nan
    return numbers


def encode(
    numbers: Array, kind: FloatType, rounding: Rounding = "nearest", saturate: bool = False
) -> Array:
    """Round once. With `saturate` an overflow or an infinity gives the largest finite number."""
    codes: Array
    if kind.bits == 64 or (kind.bits == 32 and rounding == "nearest" and not saturate):
        codes = numbers.astype(f"f{kind.bits // 8}").view(kind.storage)
    else:
        codes = _round(numbers, kind, rounding, saturate)
    is_nan = np.isnan(numbers)
    return np.where(is_nan, kind.storage.type(kind.nan), codes) if is_nan.any() else codes


def _round(numbers: Array, kind: FloatType, rounding: Rounding, saturate: bool) -> Array:
    lowest, negative = 1 - kind.bias, np.signbit(numbers)
    exponent = np.frexp(np.maximum(abs(numbers), kind.smallest_normal))[1] - 1
    units = abs(TO_WHOLE[rounding](np.ldexp(numbers, kind.fraction_bits - exponent)))
    # The leading bit is counted in `units`, so a carry out of the fraction raises the exponent.
    codes = np.ldexp((exponent - lowest) * 1.0, kind.fraction_bits) + units
    limit: Any = kind.largest + (not saturate)
    if rounding != "nearest":
        inward = {"zero": True, "down": ~negative, "up": negative}[rounding]
        limit = np.where(inward & np.isfinite(numbers), kind.largest, limit)
    sizes = np.fmin(codes, limit).astype(kind.storage)
    if kind.nan == kind.sign:  # In these types the code of -0 is the NaN.
        negative = negative & (sizes != 0)
    signed: Array = sizes | negative.astype(kind.storage) << kind.bits - 1
    return signed


def rounded(numbers: Array, kind: FloatType, rounding: Rounding = "nearest") -> Array:
    return decode(encode(numbers, kind, rounding), kind)


def flush(numbers: Array, kind: FloatType) -> Array:
    """Subnormal numbers become zeros of their sign."""
    return np.where(abs(numbers) < kind.smallest_normal, numbers * 0, numbers)


def nudge(numbers: Array, kind: FloatType, units: int) -> Array:
    """Round to nearest, then grow by so many units in the last place. Zeros and infinities stay."""
    codes = encode(numbers, kind)
    sizes = (codes & kind.sign - 1).astype(np.int64)
    moved = np.clip(sizes + units, 0, kind.largest).astype(kind.storage) | codes & kind.sign
    return decode(np.where((sizes == 0) | (sizes > kind.largest), codes, moved), kind)


def add(a: Array, b: Array, kind: FloatType, rounding: Rounding = "nearest") -> Array:
    if kind.bits == 64 and rounding != "nearest":
        return fma(a, np.ones(()), b, kind, rounding)
    if rounding == "nearest":  # f64 has over twice the bits, so rounding twice is harmless.
        total: Array = a + b
        return total
    return sum_to_odd(a, b, rounding)


def multiply(a: Array, b: Array, kind: FloatType, rounding: Rounding = "nearest") -> Array:
    product: Array = a * b
    if kind.bits == 64 and rounding != "nearest":
        return _exactly(lambda x, y: x * y, [a, b], product, (a != 0) & (b != 0), rounding)
    return product


def divide(a: Array, b: Array, kind: FloatType, rounding: Rounding = "nearest") -> Array:
    quotient: Array = a / b
    if kind.bits == 64 and rounding != "nearest":
        return _exactly(lambda x, y: x / y, [a, b], quotient, (a != 0) & (b != 0), rounding)
    return quotient


def square_root(a: Array, kind: FloatType, rounding: Rounding = "nearest") -> Array:
    root: Array = np.sqrt(a)
    if kind.bits < 64 or rounding == "nearest":
        return root
    fraction, exponent = np.frexp(root)  # Scaled to about 1, the excess cannot underflow.
    excess = fma(fraction, fraction, -np.ldexp(a, -2 * exponent), kind)
    toward = np.inf if rounding == "up" else -np.inf
    return np.where(excess * toward < 0, np.nextafter(root, toward), root)


def fma(a: Array, b: Array, c: Array, kind: FloatType, rounding: Rounding = "nearest") -> Array:
    product = a * b
    if kind.bits < 64:
        return sum_to_odd(product, c, rounding)
    # Boldo and Melquiond's method holds while no partial product overflows or underflows.
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    lost = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    high, low = _two_sum(product, c)
    is_plain = (abs(product) > 1e-270) & (abs(a) + abs(b) + abs(c) + abs(product) < 1e290)
    is_finite = np.isfinite(a) & np.isfinite(b)
    special = sum_to_odd(np.where(is_finite, np.sign(a) * np.sign(b) * 0, product), c, rounding)
    special = np.where(product == 0, sum_to_odd(product, c, rounding), special)
    result = np.where(is_plain, high + sum_to_odd(low, lost), special)
    is_hard = (a != 0) & (b != 0) & (~is_plain | (rounding != "nearest"))
    return _exactly(lambda x, y, z: x * y + z, [a, b, c], result, is_hard, rounding)


def from_integer(integers: Array, kind: FloatType, rounding: Rounding = "nearest") -> Array:
    if integers.itemsize < 8:
        return integers.astype(np.float64)
    high, low = (integers >> 32) * 2.0**32, (integers & 0xFFFFFFFF) * 1.0
    total = add(high, low, kind, rounding) if kind.bits == 64 else sum_to_odd(high, low)
    return np.where(integers == 0, 0.0, total)


def to_integer(whole: Array, dtype: np.dtype[Any]) -> Array:
    """Whole numbers as integers, saturating, with NaN giving 0."""
    limits = np.iinfo(dtype)
    inside = np.fmax(np.where(whole < limits.max, whole, 0), limits.min).astype(dtype)
    return np.where(whole >= limits.max, dtype.type(limits.max), inside)


def sum_to_odd(a: Array, b: Array, rounding: Rounding = "nearest") -> Array:
    """The sum, or if f64 cannot hold it, the neighbour whose last bit is set.

    `rounding` decides only the sign of a sum that cancels.
    """
    if rounding == "down":
        return -sum_to_odd(-a, -b)
    total, lost = _two_sum(a, b)
    moves = (abs(lost) > 0) & (total.view(np.int64) & 1 == 0)
    if not moves.any():
        return total
    return np.where(moves, np.nextafter(total, np.copysign(np.inf, lost)), total)


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _halves(numbers: Array) -> tuple[Array, Array]:
    spread = numbers * (2.0**27 + 1)
    high = spread - (spread - numbers)
    return high, numbers - high


def _exactly(
    operation: Callable[..., Fraction],
    operands: list[Array],
    otherwise: Array,
    chosen: Array,
    rounding: Rounding,
) -> Array:
    """An f64 result by rational arithmetic, for the chosen lanes whose operands are finite."""
    if not chosen.any():
        return otherwise
    *operands, result, chosen = np.broadcast_arrays(*operands, otherwise, chosen)
    chosen = chosen & np.isfinite(operands).all(axis=0)
    result = result.copy()
    lanes = zip(*(each[chosen].tolist() for each in operands), strict=True)
    result[chosen] = [_to_f64(operation(*map(Fraction, lane)), rounding) for lane in lanes]
    return result


def _to_f64(exact: Fraction, rounding: Rounding) -> float:
    if not exact:
        return -0.0 if rounding == "down" else 0.0
    try:
        nearest = float(exact)
    except OverflowError:
        nearest = math.inf if exact > 0 else -math.inf
    if rounding == "zero":
        rounding = "down" if exact > 0 else "up"
    if rounding == "down" and nearest > exact:
        return math.nextafter(nearest, -math.inf)
    if rounding == "up" and nearest < exact:
        return math.nextafter(nearest, math.inf)
    return nearest

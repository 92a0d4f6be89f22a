"""Mathematical functions on arrays that NumPy lacks, or defines otherwise than C."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from statistics import NormalDist

import numpy as np

from opt_fuse.dialects_ext.numerics.conversions import (
    Array,
    Rounding,
    as_f64,
    rounded_sum,
    unsigned,
)
from opt_fuse.dialects_ext.numerics.formats import F64, Format


def fused_multiply_add(
    left: Array, right: Array, addend: Array, to: Format, rounding: Rounding = "rn"
) -> Array:
    if to is F64:
        return _lane_by_lane(_f64_fma)(left, right, addend)
    return rounded_sum(as_f64(left) * as_f64(right), as_f64(addend), to, rounding)


def _f64_fma(left: float, right: float, addend: float) -> float:
    if not (math.isfinite(left) and math.isfinite(right)):
        return left * right + addend
    if not math.isfinite(addend):
        return addend
    exact = Fraction(left) * Fraction(right) + Fraction(addend)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def round_half_away(values: Array) -> Array:
    whole = np.trunc(values)
    return np.where(np.abs(values - whole) >= 0.5, whole + np.sign(values), whole)


def multiply_high(left: Array, right: Array) -> Array:
    """The upper half of the product of integers, signed or unsigned as their type says."""
    bits = left.dtype.itemsize * 8
    wide = object if bits == 64 else np.dtype(f"{left.dtype.kind}8")
    product: Array = left.astype(wide) * right.astype(wide)
    return np.asarray(product >> bits).astype(left.dtype)


def count_ones(values: Array) -> Array:
    bits = unsigned(values)
    return np.asarray(sum((bits >> place) & 1 for place in range(bits.dtype.itemsize * 8)))


def leading_zeros(values: Array) -> Array:
    bits = unsigned(values)
    return np.asarray(sum((bits >> place) == 0 for place in range(bits.dtype.itemsize * 8)))


def trailing_zeros(values: Array) -> Array:
    return count_ones(~values & (values - 1))


def reverse_bits(values: Array) -> Array:
    bits, last = unsigned(values), values.dtype.itemsize * 8 - 1
    return np.asarray(sum(((bits >> place) & 1) << (last - place) for place in range(last + 1)))


def permute_bytes(low: Array, high: Array, selector: Array) -> Array:
    """PTX's `prmt.b32`: each nibble picks one of eight bytes, or with bit 3 that byte's sign."""
    source = unsigned(high).astype(np.uint64) << 32 | unsigned(low)
    result = np.zeros((), np.uint64)
    for place in range(4):
        nibble = (unsigned(selector).astype(np.uint64) >> (4 * place)) & 15
        byte = (source >> ((nibble & 7) * 8)) & 255
        result = result | np.where(nibble & 8, (byte >> 7) * 255, byte) << (8 * place)
    return result.astype(np.uint32)


def _lane_by_lane(function: Callable[..., float]) -> Callable[..., Array]:
    def total(*numbers: float) -> float:
        try:
            return function(*numbers)
        except OverflowError:
            return math.inf
        except ValueError:
            return math.nan

    return np.vectorize(total, otypes=[np.float64])


def _normal_quantile(probability: float) -> float:
    if probability in (0, 1):
        return math.copysign(math.inf, probability - 0.5)
    return NormalDist().inv_cdf(probability)


def _inverse_erf(value: float) -> float:
    if abs(value) < 1e-5:  # 1 - value would lose the digits.
        return math.sqrt(math.pi) / 2 * value * (1 + math.pi / 12 * value * value)
    return math.copysign(_normal_quantile((1 - abs(value)) / 2) / math.sqrt(2), value)


REAL_FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sinh", "cosh", "tanh")},
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "sqrt", "cbrt", "hypot")},
    **{name: getattr(np, name) for name in ("log", "log2", "log10", "log1p")},
    **{name: _lane_by_lane(getattr(math, name)) for name in ("erf", "erfc", "remainder")},
    "exp10": lambda x: np.power(10.0, x),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "rhypot": lambda x, y: 1 / np.hypot(x, y),
    "pow": np.float_power,  # `np.power` takes a square root for 0.5, which differs at -inf.
    "sinpi": lambda x: np.sin(np.pi * np.fmod(x, 2)),
    "cospi": lambda x: np.cos(np.pi * np.fmod(x, 2)),
    "erfinv": _lane_by_lane(_inverse_erf),
    "erfcinv": _lane_by_lane(lambda x: -_normal_quantile(x / 2) / math.sqrt(2)),
    "normcdf": _lane_by_lane(lambda x: math.erfc(-x / math.sqrt(2)) / 2),
    "normcdfinv": _lane_by_lane(_normal_quantile),
    "lgamma": _lane_by_lane(lambda x: math.inf if x <= 0 and x % 1 == 0 else math.lgamma(x)),
    "tgamma": _lane_by_lane(lambda x: math.gamma(x) if x else math.copysign(math.inf, x)),
    "cyl_bessel_i0": np.i0,
    "i0": np.i0,
}
"""Functions that are computed in f64 and then rounded, by their names in C."""

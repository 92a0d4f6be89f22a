"""What the functions of NVIDIA's libdevice and AMD's ocml compute."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache
from typing import cast

import numpy as np

from opt_fuse.dialects_ext.numerics import elementary
from opt_fuse.dialects_ext.numerics.conversions import (
    Array,
    Rounding,
    as_f64,
    float_to_integer,
    integer_to_float,
    round_float,
    rounded_sum,
    unsigned,
    widen,
    wrap,
)
from opt_fuse.dialects_ext.numerics.formats import F64, Format

Function = Callable[..., Array]

FENCES = {"cuda": "llvm.arithmetic.fence", "hip": "llvm.amdgcn.softwqm"}
"""An identity that LLVM does not look through. Its symbol ends in the type, as `.f32`.

The first stops AMD's back end with a fatal error if all lanes hold one value. The second is a plain
copy outside pixel shaders.
"""

BYTE_DOTS = {"cuda": "llvm.nvvm.idp4a.s.s", "hip": "llvm.amdgcn.sdot4"}
"""Adds the products of the signed bytes of two words to a third, and wraps.

The second has a fourth operand, which is false. As inline assembly it would lack its wait states.
"""


def call_attributes(symbol: str) -> dict[str, object]:
    """The attributes of a `tt.extern_elementwise` that calls this function."""
    return {"libname": "", "libpath": "", "pure": True, "symbol": symbol}


def _exponent(values: Array) -> Array:
    special = np.where(values == 0, -np.inf, np.abs(values))
    return np.where(np.isfinite(special) & (values != 0), np.frexp(values)[1] - 1, special)


_ON_FLOATS: dict[str, Function] = {
    **{name: getattr(np, name) for name in ("floor", "ceil", "trunc", "fabs", "copysign", "fmod")},
    **{name: getattr(np, name) for name in ("isnan", "isinf", "isfinite", "signbit", "nextafter")},
    **dict.fromkeys(("rint", "nearbyint", "llrint"), np.rint),
    **dict.fromkeys(("round", "llround"), elementary.round_half_away),
    **dict.fromkeys(("ldexp", "scalbn"), np.ldexp),
    **dict.fromkeys(("powi", "pown"), lambda base, power: np.power(as_f64(base), power)),
    **dict.fromkeys(("logb", "ilogb"), _exponent),
    "finite": np.isfinite,
    "fmax": np.fmax,
    "fmin": np.fmin,
    "fdim": lambda x, y: np.where(x <= y, 0, x - y),
    "fdivide": np.divide,
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
}
_ON_INTEGERS: dict[str, Function] = {
    **dict.fromkeys(("abs", "llabs", "iabs"), np.abs),
    **dict.fromkeys(("clz", "clzll"), elementary.leading_zeros),
    **dict.fromkeys(("popc", "popcll"), elementary.count_ones),
    **dict.fromkeys(("brev", "brevll"), elementary.reverse_bits),
    **dict.fromkeys(("ffs", "ffsll"), lambda x: (elementary.trailing_zeros(x) + 1) * (x != 0)),
    **dict.fromkeys(("mulhi", "mul64hi"), elementary.multiply_high),
    **dict.fromkeys(
        ("umulhi", "umul64hi"), lambda x, y: elementary.multiply_high(unsigned(x), unsigned(y))
    ),
    "mul24": lambda x, y: (x << 8 >> 8) * (y << 8 >> 8),
    "umul24": lambda x, y: (x & 0xFFFFFF) * (y & 0xFFFFFF),
    "hadd": lambda x, y: (x.astype(np.int64) + y) >> 1,
    "rhadd": lambda x, y: (x.astype(np.int64) + y + 1) >> 1,
    "sad": lambda x, y, z: np.abs(x.astype(np.int64) - y) + z,
    "byte_perm": lambda x, y, selector: elementary.permute_bytes(x, y, selector & 0x7777),
}
_KNOWN = {*_ON_FLOATS, *_ON_INTEGERS, *elementary.REAL_FUNCTIONS, "fma"}
_TO_WHOLE: dict[str, Function] = {"rn": np.rint, "rz": np.trunc, "ru": np.ceil, "rd": np.floor}


def is_fence(symbol: str) -> bool:
    return symbol.rpartition(".")[0] in FENCES.values()


def fence_symbol(backend: str, format_: Format) -> str:
    return f"{FENCES[backend]}.{format_.name}"


@cache
def function_name(symbol: str) -> str:
    """A symbol without its vendor and its type: "rint" for `__nv_rintf` and `__ocml_rint_f32`."""
    name = re.sub(r"^__(nv|ocml|triton_hip)_(fast_|native_)?|_f(16|32|64)$", "", symbol)
    return name[:-1] if name not in _KNOWN and name[:-1] in _KNOWN and name[-1] in "fd" else name


@cache
def library_function(symbol: str, result: Format) -> Function | None:
    """The function behind a `tt.extern_elementwise`, or None if it is not known."""
    name = function_name(symbol)
    if is_fence(symbol):
        return lambda values: values
    if symbol in BYTE_DOTS.values():
        return _byte_dot
    if name == "fma":
        return lambda *operands: _arithmetic("fma", "rn", result)(*operands)
    if real := elementary.REAL_FUNCTIONS.get(name):
        return lambda *operands: round_float(real(*map(as_f64, operands)), result)
    if on_integers := _ON_INTEGERS.get(name):
        return lambda *operands: wrap(on_integers(*operands), result)
    if on_floats := _ON_FLOATS.get(name):
        return lambda first, *rest: _as_result(on_floats(widen(first), *rest), result)
    if re.fullmatch(r"\w+_as_\w+", name):
        return lambda values: values.view(result.numpy)
    if match := re.fullmatch(r"(\w+)2(\w+)_(r[nzud])", name):
        return _conversion(match[1], match[2], cast(Rounding, match[3]), result)
    match = re.fullmatch(r"(?:[fd](add|sub|mul|div|rcp|r?sqrt)|(fma)f?)_(r[nzud])", name)
    if match and (result is not F64 or match[3] == "rn"):
        return _arithmetic(match[1] or match[2], cast(Rounding, match[3]), result)
    return None


def _byte_dot(left: Array, right: Array, total: Array, saturates: Array | bool = False) -> Array:
    products = ((left << shift >> 24) * (right << shift >> 24) for shift in range(0, 32, 8))
    exact = sum(products, total.astype(np.int64))
    return np.where(saturates, np.clip(exact, -(2**31), 2**31 - 1), exact).astype(np.int32)


def _as_result(values: Array, result: Format) -> Array:
    if values.dtype == np.bool_:
        return values.astype(result.numpy)
    return round_float(values, result) if result.is_float else float_to_integer(values, result)


def _conversion(source: str, destination: str, rounding: Rounding, result: Format) -> Function:
    if not result.is_float:
        is_signed = not destination.startswith("u")
        return lambda x: float_to_integer(_TO_WHOLE[rounding](x), result, is_signed)
    if source == "double":
        return lambda x: round_float(x, result, rounding)
    return lambda x: integer_to_float(unsigned(x) if source[0] == "u" else x, result, rounding)


def _arithmetic(name: str, rounding: Rounding, result: Format) -> Function:
    if name == "fma":
        return lambda x, y, z: elementary.fused_multiply_add(x, y, z, result, rounding)
    if name in ("add", "sub"):
        sign = 1 if name == "add" else -1
        return lambda x, y: rounded_sum(as_f64(x), sign * as_f64(y), result, rounding)
    basic: dict[str, Function] = {"mul": np.multiply, "div": np.divide, "rcp": np.reciprocal}
    function = basic.get(name) or elementary.REAL_FUNCTIONS[name]
    return lambda *operands: round_float(function(*map(as_f64, operands)), result, rounding)

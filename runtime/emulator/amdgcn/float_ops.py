"""The vector unit's operations on floats."""

from __future__ import annotations

import operator
from functools import partial

import numpy as np

from opt_fuse.runtime.emulator import bits, floats
from opt_fuse.runtime.emulator.amdgcn import approximate, division, formats
from opt_fuse.runtime.emulator.amdgcn.formats import FORMATS, Mode
from opt_fuse.runtime.emulator.amdgcn.operation import Table
from opt_fuse.runtime.emulator.floats import F16, F32, F64, Array, FloatType

OPERATIONS = Table()
_define = OPERATIONS.define

FP8_KINDS = {"fp8": floats.E4M3_FNUZ, "bf8": floats.E5M2_FNUZ}
_TESTS: dict[str, bits.Function] = {
    **bits.ORDERS,
    "lg": lambda a, b: (a < b) | (a > b),
    "o": lambda a, b: (a == a) & (b == b),
    "f": lambda a, b: np.zeros((1, 1), bool),
}
_OPPOSITES = {"o": "u", "f": "tru"}
_TO_WHOLE = {"trunc": np.trunc, "floor": np.floor, "ceil": np.ceil, "rndne": np.rint}


def _rounding_by_mode(function: bits.Function, kind: FloatType) -> bits.Function:
    return lambda mode, *numbers: function(*numbers, kind, mode.rounding(kind))


def _rounding_twice(mode: Mode, a: Array, b: Array, c: Array) -> Array:
    product = floats.flush(floats.rounded(a * b, F16, mode.rounding(F16)), F16)
    return floats.add(product, c, F16, mode.rounding(F16))


def _extreme(wins: bits.Function, kind: FloatType, mode: Mode, *codes: Array) -> Array:
    """A number beats a quiet NaN, and -0 is less than 0. In IEEE mode a signaling NaN wins."""
    best, quiet = codes[0], formats.quiet_bit(kind)
    for other in codes[1:]:
        result = np.where(wins(_ordinal(best, kind), _ordinal(other, kind)), best, other)
        best_is_nan, other_is_nan = formats.is_nan(best, kind), formats.is_nan(other, kind)
        if best_is_nan.any() or other_is_nan.any():
            result = np.where(best_is_nan, other, np.where(other_is_nan, best, result))
            for each, is_nan in ((other, other_is_nan), (best, best_is_nan)):
                result = np.where(is_nan & (each & quiet == 0) & mode.ieee, each | quiet, result)
        best = result
    return best


def _ordinal(codes: Array, kind: FloatType) -> Array:
    """Integers that are in the order of the floats."""
    signed = codes.view(f"i{codes.itemsize}")
    ordinal: Array = signed ^ signed >> kind.bits - 1 & kind.sign - 1
    return ordinal


def _median(kind: FloatType, mode: Mode, a: Array, b: Array, c: Array) -> Array:
    least, most = (partial(_extreme, wins, kind, mode) for wins in (operator.lt, operator.gt))
    top = floats.decode(most(a, b, c), kind)
    is_a, is_b = top == floats.decode(a, kind), top == floats.decode(b, kind)
    median = most(np.where(is_a, b, a), np.where(is_a | is_b, c, b))
    has_nan = formats.is_nan(a, kind) | formats.is_nan(b, kind) | formats.is_nan(c, kind)
    return np.where(has_nan, least(a, b, c), median) if has_nan.any() else median


def _is_of_class(kind: FloatType, codes: Array, classes: Array) -> Array:
    """The bits of `classes` are the two kinds of NaN, and then go from -inf up to inf."""
    size = formats.magnitude(codes, kind)
    rank = (size > 0) * 1 + (size >> kind.fraction_bits > 0) + (size > kind.largest)
    bit = np.where(codes & kind.sign, 5 - rank, 6 + rank)
    bit = np.where(formats.is_nan(codes, kind), size & formats.quiet_bit(kind) != 0, bit)
    is_set: Array = classes >> bit & 1 != 0
    return is_set


def _fraction(kind: FloatType, mode: Mode, a: Array) -> Array:
    below_one = 1 - 2.0 ** -(kind.fraction_bits + 1)
    fraction: Array = np.minimum(floats.add(a, -np.floor(a), kind, mode.rounding(kind)), below_one)
    return fraction


def _load_exponent(kind: FloatType, a: Array, power: Array) -> Array:
    limit = 4 * (kind.bias if kind is not F16 else 32)  # Far enough, but within the range of f64.
    scaled: Array = np.ldexp(a, np.clip(power, -limit, limit))
    return scaled


def _to_integer(name: str, to_whole: bits.Function, a: Array) -> Array:
    return floats.to_integer(to_whole(a), FORMATS[name].dtype)


def _to_fp8(kind: FloatType, mode: Mode, a: Array, b: Array) -> Array:
    return bits.pack([floats.encode(each, kind, saturate=mode.saturates) for each in (a, b)])


def _from_fp8(kind: FloatType, count: int, codes: Array) -> Array:
    numbers = [floats.decode(codes >> 8 * index, kind) for index in range(count)]
    nan = formats.default_nan(F32)
    return bits.pack([np.where(np.isnan(each), nan, floats.encode(each, F32)) for each in numbers])


def _to_halves_toward_zero(a: Array, b: Array) -> Array:
    return bits.pack([floats.encode(each, F16, "zero") for each in (a, b)])


def _dot_halves(a: Array, b: Array, total: Array) -> Array:
    low, high = (
        floats.flush(floats.decode(a >> shift, F16), F16)
        * floats.flush(floats.decode(b >> shift, F16), F16)
        for shift in (0, 16)
    )
    return floats.rounded(floats.sum_to_odd(low + high, total), F32)


def _define_type(kind: FloatType) -> None:
    f = f"f{kind.bits}"
    unary, binary, ternary = (f"{f} =" + f" {f}" * count for count in (1, 2, 3))
    integer = "i16" if kind is F16 else "i32"
    add, fused = _rounding_by_mode(floats.add, kind), _rounding_by_mode(floats.fma, kind)

    _define(f"add_{f}", binary, add, takes_mode=True)
    _define(f"mul_{f}", binary, _rounding_by_mode(floats.multiply, kind), takes_mode=True)
    _define(f"fma_{f}", ternary, fused, takes_mode=True, keeps_half=True)
    _define(f"fract_{f}", unary, partial(_fraction, kind), takes_mode=True)
    _define(f"ldexp_{f}", f"{f} = {f} {integer}", partial(_load_exponent, kind))
    _define(f"frexp_mant_{f}", unary, lambda a: np.frexp(a)[0])
    _define(
        f"frexp_exp_{integer}_{f}", f"{integer} = {f}", lambda a: np.frexp(a)[1] * np.isfinite(a)
    )
    _define(f"div_fixup_{f}", ternary, partial(division.fix_up, kind), keeps_half=True)
    for name, to_whole in _TO_WHOLE.items():
        _define(f"{name}_{f}", unary, to_whole)

    for name, test in _TESTS.items():
        _define(f"cmp_{name}_{f}", f"mask = {f} {f}", test)
        opposite = _OPPOSITES.get(name, f"n{name}")
        _define(f"cmp_{opposite}_{f}", f"mask = {f} {f}", lambda a, b, test=test: ~test(a, b))
    of_class = partial(_is_of_class, kind)
    _define(f"cmp_class_{f}", f"mask = {f} u32", of_class, on_codes=True, subnormals="kept")

    choosing = partial(_define, takes_mode=True, on_codes=True)
    for name, wins in (("min", operator.lt), ("max", operator.gt)):
        choosing(f"{name}_{f}", binary, partial(_extreme, wins, kind))
        if kind is not F64:
            choosing(f"{name}3_{f}", ternary, partial(_extreme, wins, kind), keeps_half=True)

    for name in ("rcp", "rsq", "sqrt") if kind is F64 else approximate.FUNCTIONS:
        subnormals = "flushed" if kind is F32 and name not in ("sin", "cos") else "by mode"
        estimate = partial(approximate.estimate, name, kind)
        _define(f"{name}_{f}", unary, estimate, takes_mode=True, subnormals=subnormals)

    if kind is not F64:
        choosing(f"med3_{f}", ternary, partial(_median, kind), keeps_half=True)
        _define(f"sub_{f}", binary, lambda mode, a, b: add(mode, a, -b), takes_mode=True)
        _define(f"subrev_{f}", binary, lambda mode, a, b: add(mode, b, -a), takes_mode=True)
    if kind is not F16:
        _define(f"fmac_{f}", ternary, fused, takes_mode=True, last_source="result")
        _define(f"div_scale_{f}", f"{f} mask = {f} {f} {f}", partial(division.scale, kind))
        scaled = partial(division.fma_and_scale, kind)
        _define(f"div_fmas_{f}", f"{ternary} mask", scaled, takes_mode=True, last_source="vcc")

    for name in (integer, integer.replace("i", "u")):
        _define(f"cvt_{f}_{name}", f"{f} = {name}", lambda a: a.astype(np.float64))
        _define(f"cvt_{name}_{f}", f"{name} = {f}", partial(_to_integer, name, np.trunc))


def _define_conversions() -> None:
    for result, source in (("f16", "f32"), ("f32", "f16"), ("f32", "f64"), ("f64", "f32")):
        _define(f"cvt_{result}_{source}", f"{result} = {source}", lambda a: a)
    for byte in range(4):
        _define(f"cvt_f32_ubyte{byte}", "f32 = u32", lambda a, at=8 * byte: (a >> at & 255) * 1.0)
    _define("cvt_flr_i32_f32", "i32 = f32", partial(_to_integer, "i32", np.floor))
    _define("cvt_rpi_i32_f32", "i32 = f32", lambda a: _to_integer("i32", np.floor, a + 0.5))
    _define("cvt_off_f32_i4", "f32 = i32", lambda a: (a << 28 >> 28) / 16)
    _define("pack_b32_f16", "u32 = f16 f16", lambda a, b: bits.pack([a, b]), on_codes=True)
    _define("cvt_pkrtz_f16_f32", "u32 = f32 f32", _to_halves_toward_zero)
    for name, kind in FP8_KINDS.items():
        to_fp8 = partial(_to_fp8, kind)
        _define(f"cvt_pk_{name}_f32", "u16 = f32 f32", to_fp8, takes_mode=True, keeps_half=True)
        _define(f"cvt_f32_{name}", "u32 = u32", partial(_from_fp8, kind, 1))
        _define(f"cvt_pk_f32_{name}", "u64 = u32", partial(_from_fp8, kind, 2))


def _define_all() -> None:
    for kind in (F16, F32, F64):
        _define_type(kind)
    _define_conversions()
    # The constant of fmaak and fmamk is written where it stands in the formula.
    for alias, name in (("fmaak", "fma"), ("fmamk", "fma"), ("rcp_iflag", "rcp")):
        OPERATIONS[f"v_{alias}_f32"] = OPERATIONS[f"v_{name}_f32"]
    halves = "f16 = f16 f16 f16"
    _define("fma_legacy_f16", halves, _rounding_by_mode(floats.fma, F16), takes_mode=True)
    _define("div_fixup_legacy_f16", halves, partial(division.fix_up, F16))
    unfused = partial(_define, takes_mode=True, subnormals="flushed")
    for name in ("mad_legacy", "madak", "madmk"):
        unfused(f"{name}_f16", halves, _rounding_twice)
    unfused("mad_f16", halves, _rounding_twice, keeps_half=True)
    unfused("mac_f16", halves, _rounding_twice, last_source="result")
    dot = partial(_define, types="f32 = u32 u32 f32", function=_dot_halves, subnormals="flushed")
    dot("dot2_f32_f16")
    dot("dot2c_f32_f16", last_source="result")
    _define("trig_preop_f64", "f64 = f64 u32", approximate.segment_of_two_over_pi)


_define_all()

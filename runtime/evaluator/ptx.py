"""PTX instructions, as the ISA manual defines them. Registers are arrays of uint64."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import cast

import ml_dtypes
import numpy as np

from opt_fuse.dialects_ext.numerics import elementary, scalar_ops
from opt_fuse.dialects_ext.numerics.conversions import (
    Array,
    Rounding,
    float_to_integer,
    integer_to_float,
    round_float,
    unsigned,
    widen,
    with_ptx_nan,
)
from opt_fuse.dialects_ext.numerics.formats import E2M1, FORMATS, Format

Semantics = Callable[..., Array]
"""From the bits of the sources to the bits of the destination."""

_FLOATS = {name: FORMATS[name] for name in ("f16", "bf16", "f32", "f64")} | {
    "e4m3": FORMATS["f8E4M3FN"],
    "e5m2": FORMATS["f8E5M2"],
}
_DIRECTIONS: dict[str, Rounding] = {"rn": "rn", "rz": "rz", "rp": "ru", "rm": "rd"}
_TO_WHOLE: dict[str, Semantics] = {"rn": np.rint, "rz": np.trunc, "rp": np.ceil, "rm": np.floor}
_INTEGER = r"([bsu](?:8|16|32|64))"
_FLOAT = r"(f16|bf16|f32|f64)"

_DEFINITIONS: list[tuple[re.Pattern[str], Callable[..., Semantics]]] = []


def semantics_of(opcode: str) -> Semantics | None:
    """The meaning of an opcode with all its modifiers, or None if any part is not known."""
    for pattern, define in _DEFINITIONS:
        if match := pattern.fullmatch(opcode):
            return define(*match.groups())
    return None


def _defines(pattern: str) -> Callable[[Callable[..., Semantics]], None]:
    return lambda define: _DEFINITIONS.append((re.compile(pattern), define))


def _read(bits: Array, type_: str) -> Array:
    if type_ in _FLOATS:
        return bits.astype(f"u{_FLOATS[type_].bytes}").view(_FLOATS[type_].numpy)
    return bits.astype(f"{'i' if type_[0] == 's' else 'u'}{int(type_[1:]) // 8}")


def _bits(values: Array) -> Array:
    return unsigned(values).astype(np.uint64)


def _in_halves(half: Semantics, pairs: str | None) -> Semantics:
    if not pairs:
        return half
    return lambda *xs: half(*xs) | half(*[x >> 16 for x in xs]) << 16


@_defines(r"mov\.(?:[bsuf](?:16|32|64)|pred)")
def _move() -> Semantics:
    return lambda source: source


@_defines(r"cvt\.(r[nzpm])i(?:\.sat)?\.([su])(8|16|32|64)\." + _FLOAT)
def _to_integer(direction: str, sign: str, width: str, source: str) -> Semantics:
    def convert(x: Array) -> Array:
        whole = _TO_WHOLE[direction](widen(_read(x, source)))
        number = with_ptx_nan(whole, float_to_integer(whole, FORMATS[f"i{width}"], sign == "s"))
        return (number if sign == "s" else unsigned(number)).astype(np.uint64)

    return convert


@_defines(rf"cvt\.(r[nzpm])i\.{_FLOAT}\.\2")
def _to_whole(direction: str, type_: str) -> Semantics:
    to = _FLOATS[type_]
    return lambda x: _bits(round_float(_TO_WHOLE[direction](widen(_read(x, type_))), to))


@_defines(rf"cvt\.(r[nzpm])\.{_FLOAT}\.{_INTEGER}")
def _from_integer(direction: str, to: str, source: str) -> Semantics:
    return lambda x: _bits(integer_to_float(_read(x, source), _FLOATS[to], _DIRECTIONS[direction]))


@_defines(rf"cvt\.{_INTEGER}\.{_INTEGER}")
def _resize_integer(to: str, source: str) -> Semantics:
    return lambda x: _read(_read(x, source), to).astype(np.uint64)


@_defines(rf"cvt(?:\.(r[nzpm]))?\.{_FLOAT}\.{_FLOAT}")
def _resize_float(direction: str | None, to: str, source: str) -> Semantics:
    return lambda x: _bits(
        round_float(_read(x, source), _FLOATS[to], _DIRECTIONS[direction or "rn"])
    )


@_defines(r"cvt\.(r[nz])(\.satfinite)?\.(f16|bf16|e4m3|e5m2)x2\.f32")
def _to_pair(direction: str, saturates: str | None, to: str) -> Semantics:
    def narrow(x: Array) -> Array:
        rounding = cast(Rounding, direction)
        return _bits(round_float(_read(x, "f32"), _FLOATS[to], rounding, bool(saturates)))

    return lambda upper, lower: narrow(upper) << _FLOATS[to].bits | narrow(lower)


@_defines(r"cvt\.rn\.satfinite\.e2m1x2\.(f32|f16x2|bf16x2)")
def _to_nibbles(source: str) -> Semantics:
    def narrow(x: Array) -> Array:
        # NaN becomes the largest positive value.
        finite = np.fmin(np.maximum(widen(_read(x, source.removesuffix("x2"))) * 1, -6), 6)
        return _bits(finite.astype(E2M1.numpy))

    if source != "f32":
        return lambda pair: narrow(pair >> 16) << 4 | narrow(pair)
    return lambda upper, lower: narrow(upper) << 4 | narrow(lower)


@_defines(r"cvt\.(r[zp])(\.satfinite)?\.ue8m0x2\.f32")
def _to_exponents(direction: str, saturates: str | None) -> Semantics:
    """The format holds the powers of two from 2^-127 to 2^127, and 255 is NaN."""

    def narrow(x: Array) -> Array:
        size = np.abs(_read(x, "f32")).astype(np.float64)
        fraction, exponent = np.frexp(np.clip(size, 2.0**-127, 2.0 ** (127 if saturates else 128)))
        field = exponent + 126 + ((fraction > 0.5) & (direction == "rp"))
        return np.where(np.isnan(size), 255, field).astype(np.uint64)

    return lambda upper, lower: narrow(upper) << 8 | narrow(lower)


@_defines(r"cvt\.pack\.sat\.([su])([248])\.s32\.b32")
def _pack(sign: str, width: str) -> Semantics:
    size = int(width)
    lowest = -(1 << size - 1) if sign == "s" else 0

    def field(x: Array) -> Array:
        clipped = np.clip(_read(x, "s32"), lowest, lowest + 2**size - 1)
        return _bits(clipped & (2**size - 1))

    return lambda a, b, c: (c << 2 * size | field(a) << size | field(b)) & 0xFFFFFFFF


_INTEGER_OPS: dict[str, Semantics] = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "add": np.add,
    "sub": np.subtract,
    "mul.lo": np.multiply,
    "mul.hi": elementary.multiply_high,
    "mad.lo": lambda a, b, c: a * b + c,
    "min": np.minimum,
    "max": np.maximum,
    "neg": np.negative,
    "abs": np.abs,
}


@_defines(rf"({'|'.join(map(re.escape, _INTEGER_OPS))})\.{_INTEGER}")
def _integer_arithmetic(name: str, type_: str) -> Semantics:
    return lambda *xs: _bits(_INTEGER_OPS[name](*[_read(x, type_) for x in xs]))


@_defines(rf"sh([lr])\.{_INTEGER}")
def _shift(direction: str, type_: str) -> Semantics:
    """A count beyond the width acts as the width, as it does in NumPy."""
    shift = np.left_shift if direction == "l" else np.right_shift
    return lambda x, by: _bits(
        shift(_read(x, type_), _read(np.minimum(_read(by, "u32"), 64), type_))
    )


@_defines(r"prmt\.b32")
def _permute() -> Semantics:
    return lambda *xs: _bits(elementary.permute_bytes(*[_read(x, "u32") for x in xs]))


@_defines(r"lop3\.b32")
def _truth_table() -> Semantics:
    def look_up(a: Array, b: Array, c: Array, table: Array) -> Array:
        rows = (
            (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
            for row in range(8)
        )
        return np.asarray(sum(x * (table >> row & 1) for row, x in enumerate(rows)) & 0xFFFFFFFF)

    return look_up


@_defines(r"setp\.(eq|ne|lt|le|gt|ge)\.(f32|[bsu](?:16|32|64))")
def _compare(relation: str, type_: str) -> Semantics:
    def holds(a: Array, b: Array) -> Array:
        a, b = _read(a, type_), _read(b, type_)
        less, equal, greater = a < b, a == b, a > b
        outcomes = {"eq": equal, "ne": less | greater, "lt": less, "gt": greater}
        return _bits((outcomes | {"le": less | equal, "ge": greater | equal})[relation])

    return holds


@_defines(r"selp\.[bsuf](?:16|32|64)")
def _select() -> Semantics:
    return lambda a, b, predicate: np.asarray(np.where(predicate != 0, a, b))


_FLOAT_OPS = {
    **{name: f"arith.{name}f" for name in ("add", "sub", "mul", "div", "neg")},
    **{name: f"math.{name}" for name in ("fma", "tanh", "sqrt", "rsqrt", "sin", "cos")},
    **{"min": "arith.minnumf", "max": "arith.maxnumf", "abs": "math.absf"},
    **{"ex2": "math.exp2", "lg2": "math.log2", "rcp": "arith.divf"},
}


@_defines(rf"({'|'.join(_FLOAT_OPS)})(?:\.(?:rn|approx|full))?(\.ftz)?\.{_FLOAT}(x2)?")
def _float_arithmetic(name: str, flushes: str | None, type_: str, pairs: str | None) -> Semantics:
    """An approximate instruction gives the correctly rounded result, as everywhere here."""
    format_ = _FLOATS[type_]
    function = scalar_ops.bind(_FLOAT_OPS[name], {}, format_)

    def compute(*sources: Array) -> Array:
        values = [_read(x, type_) for x in sources]
        values = [np.ones(1, format_.numpy), *values] if name == "rcp" else values
        if flushes:
            return _bits(_flushed(function(*[_flushed(x, format_) for x in values]), format_))
        return _bits(function(*values))

    return _in_halves(compute, pairs)


def _flushed(values: Array, format_: Format) -> Array:
    tiny = np.abs(widen(values)) < float(ml_dtypes.finfo(format_.numpy).smallest_normal)
    return np.where(tiny, values * format_.numpy.type(0), values)

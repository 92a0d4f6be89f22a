"""The vector unit's operations on integers."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from opt_fuse.runtime.emulator import bits
from opt_fuse.runtime.emulator.amdgcn.operation import Table
from opt_fuse.runtime.emulator.amdgcn.waves import LANE_IDS, join
from opt_fuse.runtime.emulator.bits import Function, shift_left, shift_right
from opt_fuse.runtime.emulator.floats import Array

OPERATIONS = Table()
_define = OPERATIONS.define
_LOWER_LANES = (np.uint64(1) << LANE_IDS.astype(np.uint64))[None] - 1


def _reversed(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b, *rest: function(b, a, *rest)


def _multiply_add(a: Array, b: Array, c: Array) -> Array:
    result: Array = a.astype(c.dtype) * b + c
    return result


def _multiply_add_wide(a: Array, b: Array, c: Array) -> tuple[Array, Array]:
    """The second result is bit 64 of the exact sum."""
    product = a.astype(c.dtype) * b
    total = product + c
    if c.dtype.kind == "u":
        return total, total < c
    return total, np.where((product < 0) == (c < 0), c < 0, total < 0)


def _product_24(sign: str, a: Array, b: Array) -> Array:
    a, b = (each.astype(f"{sign}4") << 8 >> 8 for each in (a, b))
    product: Array = bits.wide(a) * b
    return product


def _median(a: Array, b: Array, c: Array) -> Array:
    median: Array = np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))
    return median


def _permute(high: Array, low: Array, selectors: Array) -> Array:
    pair = join(low, high)
    result: Array = np.zeros((1, 1), np.uint32)
    for place in (0, 8, 16, 24):
        selector = selectors >> place & 0xFF
        byte = (pair >> (selector & 7) * 8).astype(np.uint32) & 0xFF
        if (selector > 7).any():
            is_negative = pair >> (selector & 3) * 16 + 15 & 1 != 0
            is_full = np.where(selector < 12, is_negative, selector > 12)
            byte = np.where(selector < 8, byte, is_full * np.uint32(0xFF))
        result = result | byte << place
    return result


def _parts(words: Array, width: int, sign: str) -> list[Array]:
    words = words.astype(f"{sign}4")
    return [bits.wide(words << top >> 32 - width) for top in range(0, 32, width)]


def _dot(width: int, sign: str, a: Array, b: Array, total: Array) -> Array:
    for left, right in zip(_parts(a, width, sign), _parts(b, width, sign), strict=True):
        total = total + left * right
    return total


def _sum_of_distances(width: int, a: Array, b: Array, total: Array) -> Array:
    for left, right in zip(_parts(a, width, "u"), _parts(b, width, "u"), strict=True):
        total = total + abs(left - right)
    return total


def _pack_saturated(dtype: str, low: Array, high: Array) -> Array:
    limits = np.iinfo(dtype)
    low, high = (np.clip(bits.wide(each), limits.min, limits.max) for each in (low, high))
    packed: Array = low & (1 << limits.bits) - 1 | high << limits.bits
    return packed


def _define_ordered(name: str) -> None:
    """What every integer type has."""
    constant = {"f": lambda a, b: np.False_, "t": lambda a, b: np.True_}
    for test, compare in {**bits.ORDERS, "ne": operator.ne, **constant}.items():
        _define(f"cmp_{test}_{name}", f"mask = {name} {name}", compare)
    width, is_signed = name[1:], name[0] == "i"
    shift = f"{name} = u32 {name}"
    if is_signed:
        _define(f"ashrrev_{name}", shift, _reversed(shift_right))
    else:
        _define(f"lshlrev_b{width}", shift, _reversed(shift_left))
        _define(f"lshrrev_b{width}", shift, _reversed(shift_right))


def _define_arithmetic(name: str) -> None:
    """What the types of 16 and 32 bits have."""
    binary, ternary = f"{name} = {name} {name}", f"{name} = {name} {name} {name}"
    _define(f"add_{name}", binary, operator.add, saturates=True, keeps_half=name == "i16")
    _define(f"sub_{name}", binary, operator.sub, saturates=True, keeps_half=name == "i16")
    _define(f"min_{name}", binary, np.minimum)
    _define(f"max_{name}", binary, np.maximum)
    for opcode, function in {
        "min3": lambda a, b, c: np.minimum(np.minimum(a, b), c),
        "max3": lambda a, b, c: np.maximum(np.maximum(a, b), c),
        "med3": _median,
    }.items():
        _define(f"{opcode}_{name}", ternary, function, keeps_half=True)
    if name[0] == "u":
        _define(f"subrev_{name}", binary, _reversed(operator.sub), saturates=True)
        _define(f"mul_lo_{name}", binary, operator.mul)


def _define_products(sign: str) -> None:
    half, word, pair = f"{sign}16", f"{sign}32", f"{sign}64"
    binary, ternary = f"{word} = {word} {word}", f"{word} = {word} {word} {word}"
    product_24 = functools.partial(_product_24, sign)
    _define(f"mul_hi_{word}", binary, bits.multiply_high)
    _define(f"mul_{word}_{sign}24", binary, product_24, saturates=True)
    _define(f"mul_hi_{word}_{sign}24", binary, lambda a, b: product_24(a, b) >> 32)
    _define(f"mad_{word}_{sign}24", ternary, lambda a, b, c: product_24(a, b) + c, saturates=True)
    _define(f"mad_{word}_{half}", f"{word} = {half} {half} {word}", _multiply_add, saturates=True)
    _define(f"mad_{pair}_{word}", f"{pair} mask = {word} {word} {pair}", _multiply_add_wide)
    halves = f"{half} = {half} {half} {half}"
    _define(f"mad_{half}", halves, _multiply_add, saturates=True, keeps_half=True)
    _define(f"mad_legacy_{half}", halves, _multiply_add, saturates=True)
    _define(f"bfe_{word}", f"{word} = {word} u32 u32", lambda a, b, c: bits.field(a, b, c & 31))
    _define(f"cvt_pk_{half}_{word}", binary, functools.partial(_pack_saturated, f"{sign}2"))
    for width in (16, 8, 4):
        name, dot = f"{word}_{sign}{width}", functools.partial(_dot, width, sign)
        _define(f"dot{32 // width}_{name}", ternary, dot, saturates=True)
        if sign == "i":
            _define(f"dot{32 // width}c_{name}", ternary, dot, last_source="result")


def _define_carries() -> None:
    for plain, chained, function in (
        ("add", "addc", bits.add_with_carry),
        ("sub", "subb", bits.subtract_with_borrow),
        ("subrev", "subbrev", _reversed(bits.subtract_with_borrow)),
    ):
        _define(f"{plain}_co_u32", "u32 mask = u32 u32", function, saturates=True)
        _define(f"{chained}_co_u32", "u32 mask = u32 u32 mask", function, saturates=True)


_ON_WORDS: dict[int, dict[str, Function]] = {
    1: {
        **{f"accvgpr_{verb}_b32": lambda a: a for verb in ("read", "write", "mov")},
        "not_b32": operator.invert,
        "bfrev_b32": bits.reverse,
        "ffbh_u32": bits.leading_zeros,
        "ffbh_i32": lambda a: bits.leading_signs(a.view(np.int32)),
        "ffbl_b32": bits.trailing_zeros,
        "sat_pk_u8_i16": lambda a: _pack_saturated("u1", *_parts(a, 16, "i")[::-1]),
    },
    2: {
        **{f"{name}_b32": bits.LOGIC[name] for name in ("and", "or", "xor", "xnor")},
        "bfm_b32": lambda a, b: bits.field_mask(a, b, "u4"),
        "bcnt_u32_b32": lambda a, b: np.bitwise_count(a) + b,
        "mbcnt_lo_u32_b32": lambda a, b: np.bitwise_count(a & _LOWER_LANES) + b,
        "mbcnt_hi_u32_b32": lambda a, b: np.bitwise_count(a & _LOWER_LANES >> 32) + b,
    },
    3: {
        "add3_u32": lambda a, b, c: a + b + c,
        "or3_b32": lambda a, b, c: a | b | c,
        "and_or_b32": lambda a, b, c: a & b | c,
        "xad_u32": lambda a, b, c: (a ^ b) + c,
        "lshl_add_u32": lambda a, b, c: shift_left(a, b) + c,
        "lshl_or_b32": lambda a, b, c: shift_left(a, b) | c,
        "add_lshl_u32": lambda a, b, c: shift_left(a + b, c),
        "bfi_b32": lambda a, b, c: a & b | ~a & c,
        "alignbit_b32": lambda a, b, c: join(b, a) >> (c & 31),
        "alignbyte_b32": lambda a, b, c: join(b, a) >> (c & 3) * 8,
        "perm_b32": _permute,
    },
}


def _define_all() -> None:
    for sign in "ui":
        _define_products(sign)
        for width in (16, 32, 64):
            _define_ordered(f"{sign}{width}")
        for width in (16, 32):
            _define_arithmetic(f"{sign}{width}")
    _define_carries()
    for count, functions in _ON_WORDS.items():
        for name, function in functions.items():
            _define(name, "u32 =" + " u32" * count, function)
    for width in (8, 16, 32):
        distances = functools.partial(_sum_of_distances, width)
        _define(f"sad_u{width}", "u32 = u32 u32 u32", distances, saturates=True)
    _define("mov_b32", "u32 = b32", lambda a: a)
    _define("mov_b64", "u64 = u64", lambda a: a)
    _define("cndmask_b32", "u32 = b32 b32 mask", lambda a, b, mask: np.where(mask, b, a))
    _define("lshl_add_u64", "u64 = u64 u32 u64", lambda a, b, c: (a << (b & 7)) + c)


_define_all()

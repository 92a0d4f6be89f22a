"""Operations on bits that the two emulators, or the units of one, have in common."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opt_fuse.runtime.emulator.floats import Array

Function = Callable[..., Array]

UNSIGNED: dict[int, np.dtype[Any]] = {1: np.dtype(bool)} | {
    bits: np.dtype(f"u{bits // 8}") for bits in (8, 16, 32, 64)
}
LOGIC: dict[str, Function] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
}
ORDERS: dict[str, Function] = {
    name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")
}
BINARY: dict[str, Function] = {
    **{name: LOGIC[name] for name in ("and", "or", "xor")},
    "add": np.add,
    "sub": np.subtract,
    "min": np.minimum,
    "max": np.maximum,
}
ATOMICS: dict[str, Function] = {
    **BINARY,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "swap": lambda old, new: new,
}
"""What an atomic operation on integers leaves, from the old value and its operand."""
_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)


def pack(parts: Sequence[Array]) -> Array:
    """Equal parts as one unsigned integer, the first lowest."""
    width = 8 * parts[0].itemsize
    whole = UNSIGNED[width * len(parts)]
    packed = parts[0].view(UNSIGNED[width]).astype(whole, copy=False)
    for index, part in enumerate(parts[1:], 1):
        packed = packed | part.view(UNSIGNED[width]).astype(whole) << index * width
    return packed


def unpack(value: Array, count: int) -> list[Array]:
    if count == 1:
        return [value]
    width = 8 * value.itemsize // count
    return [(value >> index * width).astype(UNSIGNED[width]) for index in range(count)]


def wide(values: Array) -> Array:
    return values.astype(np.int64)


def _count(values: Array, count: Array) -> Array:
    """AMD's shifts take their count modulo the width of the values."""
    return (count & 8 * values.itemsize - 1).astype(values.dtype)


def shift_left(values: Array, count: Array) -> Array:
    return values << _count(values, count)


def shift_right(values: Array, count: Array) -> Array:
    return values >> _count(values, count)


def multiply_high(a: Array, b: Array) -> Array:
    product: Array = a.astype(f"{a.dtype.kind}8") * b
    return product >> 32


def field(values: Array, offset: Array, width: Array) -> Array:
    """So many bits from an offset, with their sign extended if the values are signed."""
    bits = 8 * values.itemsize
    spare = (bits - np.minimum(width, bits)).astype(values.dtype)
    extracted: Array = shift_right(values, offset) << spare >> spare
    return np.where(width == 0, values.dtype.type(0), extracted)


def field_mask(width: Array, offset: Array, dtype: str) -> Array:
    return shift_left(shift_left(np.ones((1, 1), dtype), width) - 1, offset)


def reverse(values: Array) -> Array:
    each_byte = np.ascontiguousarray(values)[..., None].view(np.uint8)
    mirrored: Array = _REVERSED_BYTES.take(each_byte[..., ::-1])
    return mirrored.view(values.dtype)[..., 0]


def trailing_zeros(values: Array) -> Array:
    """Or -1 if no bit is set."""
    return np.where(values == 0, -1, wide(np.bitwise_count(~values & values - 1)))


def leading_zeros(values: Array) -> Array:
    return trailing_zeros(reverse(values))


def leading_signs(values: Array) -> Array:
    return leading_zeros(values ^ values >> 8 * values.itemsize - 1)


def add_with_carry(a: Array, b: Array, carry: Array | int = 0) -> tuple[Array, Array]:
    total = wide(a) + b + carry
    return total, total >> 32 != 0


def subtract_with_borrow(a: Array, b: Array, borrow: Array | int = 0) -> tuple[Array, Array]:
    total = wide(a) - b - borrow
    return total, total < 0

"""Operations on bits that the scalar and the vector unit both have."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np

from opt_fuse.runtime.emulator.floats import Array

Function = Callable[..., Array]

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
_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)
_ONES_IN_BYTES = np.array([byte.bit_count() for byte in range(256)], np.uint32)


def wide(values: Array) -> Array:
    return values.astype(np.int64)


def _count(values: Array, count: Array) -> Array:
    """A shift uses as many bits of its count as the width of the values needs."""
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


def _bytes(values: Array) -> Array:
    return np.ascontiguousarray(values)[..., None].view(np.uint8)


def reverse(values: Array) -> Array:
    mirrored: Array = _REVERSED_BYTES.take(_bytes(values)[..., ::-1])
    return mirrored.view(values.dtype)[..., 0]


def ones(values: Array) -> Array:
    counts: Array = _ONES_IN_BYTES.take(_bytes(values)).sum(axis=-1, dtype=np.uint32)
    return counts


def trailing_zeros(values: Array) -> Array:
    """Or -1 if no bit is set."""
    return np.where(values == 0, -1, wide(ones(~values & values - 1)))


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

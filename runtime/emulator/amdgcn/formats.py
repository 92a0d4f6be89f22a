"""The types of operands, and the MODE register that says how floats are treated."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from opt_fuse.runtime.emulator.floats import F16, F32, F64, Array, FloatType, Rounding

_ROUNDINGS: tuple[Rounding, ...] = ("nearest", "up", "down", "zero")


@dataclass(frozen=True)
class Format:
    bits: int
    dtype: np.dtype[Any]
    """For a float, that of its codes."""
    kind: FloatType | None = None
    has_sign_bit: bool = False
    """Whether the modifiers `neg` and `abs` apply."""

    def of(self, bits: Array) -> Array:
        """The values in the low bits of integers."""
        if bits.itemsize == self.dtype.itemsize:
            return bits.view(self.dtype)
        return bits.astype(self.dtype)

    @property
    def registers(self) -> int:
        return -(-self.bits // 32)


MASK = Format(64, np.dtype(bool))
"""A bit for each lane, in a pair of scalar registers."""
FORMATS = {
    "mask": MASK,
    "b32": Format(32, np.dtype("u4"), has_sign_bit=True),
    **{f"f{kind.bits}": Format(kind.bits, kind.storage, kind, True) for kind in (F16, F32, F64)},
    **{
        f"{sign}{bits}": Format(bits, np.dtype(f"{sign}{bits // 8}"))
        for sign in "ui"
        for bits in (8, 16, 32, 64)
    },
}
U32, U64 = FORMATS["u32"], FORMATS["u64"]


def signature(text: str) -> tuple[tuple[Format, ...], tuple[Format, ...]]:
    """The results and the sources that a text such as "u32 mask = u32 u32" names."""
    results, sources = (tuple(FORMATS[name] for name in side.split()) for side in text.split("="))
    return results, sources


@dataclass(frozen=True)
class Mode:
    register: int
    approximation: int

    KNOWN_BITS = 0x3FF | 1 << 23

    def rounding(self, kind: FloatType) -> Rounding:
        return _ROUNDINGS[self.register >> (0 if kind is F32 else 2) & 3]

    def flushes_inputs(self, kind: FloatType) -> bool:
        return not self.register >> (4 if kind is F32 else 6) & 1

    def flushes_outputs(self, kind: FloatType) -> bool:
        return not self.register >> (5 if kind is F32 else 7) & 1

    @property
    def clamps_nan(self) -> bool:
        """DX10_CLAMP."""
        return bool(self.register >> 8 & 1)

    @property
    def ieee(self) -> bool:
        return bool(self.register >> 9 & 1)

    @property
    def saturates(self) -> bool:
        """FP16_OVFL, which holds for conversions to fp8 too."""
        return bool(self.register >> 23 & 1)


def infinity(kind: FloatType) -> int:
    return kind.largest + 1


def quiet_bit(kind: FloatType) -> int:
    return 1 << kind.fraction_bits - 1


def default_nan(kind: FloatType) -> Array:
    """What an invalid operation gives."""
    return np.full((1, 1), kind.sign | infinity(kind) | quiet_bit(kind), kind.storage)


def magnitude(codes: Array, kind: FloatType) -> Array:
    return codes & kind.sign - 1


def is_nan(codes: Array, kind: FloatType) -> Array:
    return magnitude(codes, kind) > infinity(kind)


def flush_codes(codes: Array, kind: FloatType) -> Array:
    return np.where(codes & infinity(kind), codes, codes & kind.sign)

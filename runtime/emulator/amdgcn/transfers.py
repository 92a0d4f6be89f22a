"""What the instructions of every address space share: widths of data, and atomic operations."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass

import numpy as np

from opt_fuse.runtime.emulator import floats
from opt_fuse.runtime.emulator.amdgcn.counters import Queue
from opt_fuse.runtime.emulator.amdgcn.waves import Waves
from opt_fuse.runtime.emulator.bits import ATOMICS, Function
from opt_fuse.runtime.emulator.floats import BF16, F16, F32, F64, Array, FloatType


@dataclass(frozen=True)
class Width:
    """How the bytes of one lane's access lie in its registers."""

    size: int
    is_signed: bool = False
    half: int | None = None
    """Which half of the register it uses. gfx942's ECC makes a load zero the other half."""

    @property
    def registers(self) -> int:
        return -(-self.size // 4)

    def deliver(self, waves: Waves, queue: Queue, first: int, data: Array) -> None:
        """Load waves × 64 × bytes."""
        if self.size >= 4:
            words = np.ascontiguousarray(data.view(np.uint32).transpose(2, 0, 1))
            waves.deliver(queue, first, list(words))
            return
        word = data.view(f"{'i' if self.is_signed else 'u'}{self.size}")[..., 0].astype(np.uint32)
        if self.half is not None:
            word = ((word & 0xFFFF) << 16 * self.half).astype(np.uint32)
        waves.deliver(queue, first, [word])

    def stored(self, waves: Waves, first: int) -> Array:
        start = 2 * (self.half or 0)
        return waves.read_bytes(first, self.registers)[..., start : start + self.size]


@dataclass(frozen=True)
class Atomic:
    dtype: str
    function: Function
    """Of the old value, the data, and for a swap that compares, what it expects."""
    operands: int = 1
    parts: int = 1
    """Of packed data."""

    @property
    def size(self) -> int:
        return np.dtype(self.dtype).itemsize * self.parts

    def combine(self, old: Array, data: Array) -> Array:
        """Rows of bytes, where those of `data` hold each operand in turn."""
        operands = np.split(np.ascontiguousarray(data).view(self.dtype), self.operands, axis=1)
        new = self.function(old.view(self.dtype), *operands)
        return np.ascontiguousarray(new, self.dtype).view(np.uint8)


def _on_floats(function: Function, kind: FloatType, a: Array, b: Array) -> Array:
    return floats.encode(function(floats.decode(a, kind), floats.decode(b, kind)), kind)


def float_atomic(function: Function, kind: FloatType) -> Atomic:
    on_codes = functools.partial(_on_floats, function, kind)
    return Atomic(kind.storage.str, on_codes, parts=2 if kind.bits == 16 else 1)


def _compare_and_swap(old: Array, new: Array, expected: Array) -> Array:
    return np.where(old == expected, new, old)


def integer_atomics(size: int) -> dict[str, Atomic]:
    """By their names in instructions on global memory."""
    unsigned, signed = f"u{size}", f"i{size}"
    atomics = {name: Atomic(unsigned, function) for name, function in ATOMICS.items()}
    for name in ("min", "max"):
        atomics[f"u{name}"], atomics[f"s{name}"] = atomics.pop(name), Atomic(signed, ATOMICS[name])
    atomics["cmpswap"] = Atomic(unsigned, _compare_and_swap, 2)
    return atomics


FLOAT_ATOMICS = {
    "add_f32": float_atomic(operator.add, F32),
    "add_f64": float_atomic(operator.add, F64),
    "min_f64": float_atomic(np.fmin, F64),
    "max_f64": float_atomic(np.fmax, F64),
    "pk_add_f16": float_atomic(operator.add, F16),
    "pk_add_bf16": float_atomic(operator.add, BF16),
}

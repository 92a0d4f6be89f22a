"""The buffers that launches read and write, and the arguments that refer to them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from opt_fuse.dialects_ext.numerics.conversions import Array


class Memory:
    """One storage, changed in place. It remembers which bytes were ever written."""

    def __init__(self, data: Array, written: bool = True, address: int | None = None) -> None:
        if data.dtype != np.uint8 or data.ndim != 1 or not data.flags.c_contiguous:
            raise ValueError("a Memory takes a flat, contiguous array of uint8")
        self.data = data
        self.address: int = data.ctypes.data if address is None else address
        """What a pointer to the first byte is as an integer: by default, the array's own."""
        self.defined: Array | None = None if written else np.zeros(len(data), np.bool_)
        """A flag for each byte, or None where all were written."""

    def mark_written(self, start: int = 0, stop: int | None = None) -> None:
        """Say that something other than a launch wrote these bytes."""
        if self.defined is not None:
            self.defined[start:stop] = True


@dataclass(frozen=True)
class Pointer:
    memory: Memory
    byte_offset: int = 0


@dataclass(frozen=True)
class Descriptor:
    """A tensor descriptor made on the host. Its block's shape and type are the kernel's.

    It stands for one kernel argument. The sizes and strides that Triton's front end adds after
    that argument may follow it in the list of arguments, or be left out.
    """

    base: Pointer
    shape: Sequence[int]
    strides: Sequence[int]
    """In elements."""
    padding: Literal["zero", "nan"] = "zero"
    round_to_tf32: bool = False
    """Whether a load rounds f32 elements to 10 bits of fraction."""


Argument = bool | int | float | Pointer | Descriptor | None


class Cells:
    """Where the elements of one access lie in a buffer, as indices of equal cells.

    A cell is an element, unless the access is not aligned to the buffer's start.
    """

    def __init__(self, offsets: Array, size: int) -> None:
        low_bits = int(np.bitwise_or.reduce(offsets, axis=None)) | size if size > 1 else 1
        self.offsets = offsets
        self.size = size
        self.width = low_bits & -low_bits
        self._index = self._cell_numbers(self.width)

    def index(self, width: int) -> Array:
        """With a last axis over the cells of that many bytes in each element."""
        return self._index if width == self.width else self._cell_numbers(width)

    def _cell_numbers(self, width: int) -> Array:
        first = (self.offsets >> (width.bit_length() - 1) if width > 1 else self.offsets)[..., None]
        return first if width == self.size else first + np.arange(self.size // width)

    def _cells_of(self, bytes_: Array) -> Array:
        return bytes_[: len(bytes_) // self.width * self.width].view(f"u{self.width}")

    def read(self, bytes_: Array) -> Array:
        """The elements, as unsigned integers."""
        cells: Array = np.ascontiguousarray(self._cells_of(bytes_).take(self._index))
        return cells.view(f"u{self.size}")[..., 0]

    def write(self, bytes_: Array, elements: Array) -> None:
        cells = np.ascontiguousarray(elements)[..., None].view(f"u{self.width}")
        self._cells_of(bytes_)[self._index] = cells

    def undefined(self, memory: Memory) -> Array | None:
        """Which elements hold a byte that was never written, or None if none does."""
        if memory.defined is None:
            return None
        missing: Array = self.read(memory.defined.view(np.uint8)) != self._all_flags()
        return missing if missing.any() else None

    def define(self, memory: Memory) -> None:
        if memory.defined is not None:
            self._cells_of(memory.defined.view(np.uint8))[self._index] = self._all_flags(self.width)

    def _all_flags(self, size: int = 0) -> int:
        return int.from_bytes(b"\x01" * (size or self.size), "little")

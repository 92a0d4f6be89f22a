"""The threads of a batch of programs: their registers, and what they have in flight.

A register is an array of unsigned integers, with an axis of programs and one of threads. An axis
along which it does not vary has length 1, so work that all programs repeat is done once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opt_fuse.runtime.emulator import floats
from opt_fuse.runtime.emulator.bits import UNSIGNED, pack, unpack
from opt_fuse.runtime.emulator.errors import UnknownInstruction
from opt_fuse.runtime.emulator.floats import Array
from opt_fuse.runtime.emulator.launch import Batch
from opt_fuse.runtime.emulator.memory import JUNK, allocate
from opt_fuse.runtime.emulator.ptx.in_flight import Groups, MemoryBarriers, PendingRegisters
from opt_fuse.runtime.emulator.ptx.syntax import (
    Address,
    Code,
    FloatLiteral,
    Negated,
    Operand,
    bits_of,
)
from opt_fuse.runtime.emulator.shared import Access, SharedMemory

WARP = 32
FLOAT_TYPES = {
    "f64": floats.F64,
    "f32": floats.F32,
    "f16": floats.F16,
    "bf16": floats.BF16,
    "e4m3": floats.E4M3,
    "e5m2": floats.E5M2,
}
_PARAMETER_PITCH = 128


def dtype_of(type_: str) -> np.dtype[Any]:
    """What holds one element of a type. A float is held as its bits."""
    bits = bits_of(type_.removesuffix("x2"))
    return np.dtype(f"i{bits // 8}") if type_[0] == "s" else UNSIGNED[bits]


@dataclass(frozen=True)
class Product:
    """A multiply that `ptxas` may fuse into an add."""

    type_: str
    factors: list[tuple[Array, Array]]
    holders: Array | bool = True
    """The threads whose register has it. Others took another path, or have written since."""


class Threads:
    def __init__(self, code: Code, batch: Batch) -> None:
        self.code, self.batch = code, batch
        self.settings, self.memory = batch.settings, batch.memory
        programs, threads = self.shape = len(batch.programs), batch.launch.threads
        self.count = programs * threads
        self.mask: Array | None = None
        """The threads that the current instruction acts for, or None for all."""
        self.registers = _special_registers(batch)
        self.shared = SharedMemory(
            programs, threads // WARP, batch.launch.shared_bytes, batch.launch.is_contracted
        )
        self.local = np.full((self.count, code.local_bytes), JUNK, np.uint8)
        self.parameters = allocate(_PARAMETER_PITCH * len(code.parameters))
        for index, name in enumerate(code.parameters):
            data = batch.launch.parameters[index]
            place = self.parameters[index * _PARAMETER_PITCH :]
            place[: len(data)] = np.frombuffer(data, np.uint8)
            self.registers[name] = np.full((1, 1), index * _PARAMETER_PITCH, np.uint64)
        self.products: dict[Operand, Product] = {}
        """By register."""
        self.copies, self.bulk_copies, self.dots = (Groups(self.count) for _ in range(3))
        self.pending = PendingRegisters(self.dots, self.shape)
        self.barriers = MemoryBarriers(self.shared)
        self.has_waited_for_grid = np.zeros(self.shape, bool)
        self.has_polled = False
        """Whether something was read that a loop may be waiting for another warp to change."""
        self._everyone = np.arange(self.count)

    def bits(self, operand: Operand, width: int) -> Array:
        """The low bits of an operand."""
        if isinstance(operand, str):
            value = self.registers.get(operand)
            if value is None:
                if operand not in self.code.widths:
                    raise UnknownInstruction(f"the operand {operand} is not emulated")
                value = np.full((1, 8), JUNK, np.uint8).view(np.uint64)
            return value.astype(UNSIGNED[width], copy=False)
        if isinstance(operand, int):
            low = operand != 0 if width == 1 else operand & (1 << width) - 1
            return np.array([[low]], UNSIGNED[width])
        if isinstance(operand, tuple):
            return pack([self.bits(part, width // len(operand)) for part in operand])
        if isinstance(operand, Negated):
            return ~self.bits(operand.predicate, 1)
        if isinstance(operand, FloatLiteral):
            code = self.bits(operand.code, operand.bits)
            if operand.bits == width:
                return code
            number = floats.decode(code, FLOAT_TYPES[f"f{operand.bits}"])
            return floats.encode(number, FLOAT_TYPES[f"f{width}"])
        raise UnknownInstruction("an address as a value is not emulated")

    def integers(self, operand: Operand, type_: str) -> Array:
        return self.bits(operand, bits_of(type_)).view(dtype_of(type_))

    def elements(self, operand: Operand, type_: str) -> list[Array]:
        """An operand's one element, or the two of a packed type, lowest first."""
        count = 2 if type_.endswith("x2") else 1
        parts = unpack(self.bits(operand, bits_of(type_)), count)
        return [part.view(dtype_of(type_)) for part in parts]

    def numbers(self, operand: Operand, type_: str) -> list[Array]:
        kind = FLOAT_TYPES[type_.removesuffix("x2")]
        return [floats.decode(each, kind) for each in self.elements(operand, type_)]

    def put(self, operand: Operand, value: Array) -> None:
        """Write the active threads' register. A wider one gets the value extended by its sign."""
        if isinstance(operand, tuple):
            for part, piece in zip(operand, unpack(value, len(operand)), strict=True):
                self.put(part, piece)
        elif operand != "_":
            if not isinstance(operand, str) or operand not in self.code.widths:
                raise UnknownInstruction(f"the result {operand} is not emulated")
            width = self.code.widths[operand]
            value = value.astype(UNSIGNED[width], copy=False)
            if self.mask is not None:
                value = np.where(self.mask, value, self.bits(operand, width))
            self.registers[operand] = value
            if (old := self.products.pop(operand, None)) and self.mask is not None:
                self.products[operand] = replace(old, holders=old.holders & ~self.mask)

    def note_product(self, register: Operand, product: Product) -> None:
        """Say that the active threads have just put this product in a register."""
        if not isinstance(register, str):
            return
        if (mask := self.mask) is not None:
            old = self.product_in(register, product.type_) or replace(product, holders=False)
            factors = [
                (np.where(mask, x, old_x), np.where(mask, y, old_y))
                for (x, y), (old_x, old_y) in zip(product.factors, old.factors, strict=True)
            ]
            product = Product(product.type_, factors, np.where(mask, product.holders, old.holders))
        self.products[register] = product

    def product_in(self, operand: Operand, type_: str) -> Product | None:
        product = self.products.get(operand)
        return product if product and product.type_ == type_ else None

    def active(self) -> Array:
        """The numbers of the active threads, through all programs."""
        return self._everyone if self.mask is None else np.flatnonzero(self.whole(self.mask))

    def whole(self, value: Array) -> Array:
        """A value for each thread, flat."""
        if value.shape != self.shape:
            value = np.broadcast_to(value, self.shape)
        return value.reshape(-1)

    def gather(self, value: Array, threads: Array) -> Array:
        flat = self.whole(value)
        return flat if threads is self._everyone else flat[threads]

    def table(self, operands: Sequence[Operand], width: int, threads: Array) -> Array:
        """A row for each of these threads, and a column for each operand."""
        table = np.empty((*self.shape, len(operands)), UNSIGNED[width])
        for column, operand in enumerate(operands):
            table[:, :, column] = self.bits(operand, width)
        table = table.reshape(self.count, -1)
        return table if threads is self._everyone else table[threads]

    def put_table(self, operands: Sequence[Operand], table: Array, threads: Array) -> None:
        if threads is self._everyone:
            columns = np.ascontiguousarray(table.T)
        else:
            columns = np.zeros((len(operands), self.count), table.dtype)
            columns[:, threads] = table.T
        for operand, column in zip(operands, columns, strict=True):
            self.put(operand, column.reshape(self.shape))

    def address(self, operand: Operand, width: int = 64) -> Array:
        """The int64 value of an operand in brackets. Shared and local addresses have 32 bits."""
        if not isinstance(operand, Address):
            raise UnknownInstruction("it needs an address in brackets")
        total = self.bits(operand.base, width) + self.bits(operand.offset, width)
        return total.astype(np.int64)

    def in_shared(self, operand: Operand, threads: Array, width: int) -> Access:
        offsets = self.gather(self.address(operand, 32), threads)
        return self.shared.locate(threads // WARP, offsets, width)

    def uniform(self, operand: Operand) -> int:
        """An operand that all active threads must agree on."""
        if isinstance(operand, int):
            return operand
        values = self.gather(self.bits(operand, 32), self.active())
        if (values != values[0]).any():
            raise UnknownInstruction("its threads give it different operands")
        return int(values[0])


def _special_registers(batch: Batch) -> dict[str, Array]:
    thread = np.arange(batch.launch.threads)[None, :]
    lane = thread % WARP
    values: dict[str, Any] = {
        "%laneid": lane,
        "%warpid": thread // WARP,
        "WARP_SZ": WARP,
        "%lanemask_eq": 1 << lane,
        "%lanemask_lt": (1 << lane) - 1,
        "%lanemask_le": (2 << lane) - 1,
        "%lanemask_gt": -(2 << lane),
        "%lanemask_ge": -(1 << lane),
    }
    for axis, program, size in zip("xyz", batch.program_ids, batch.launch.grid, strict=True):
        values[f"%tid.{axis}"] = thread if axis == "x" else 0
        values[f"%ntid.{axis}"] = batch.launch.threads if axis == "x" else 1
        values[f"%ctaid.{axis}"] = program[:, None] if size > 1 else 0
        values[f"%nctaid.{axis}"] = size
    return {name: np.atleast_2d(value).astype(np.uint32) for name, value in values.items()}

"""The host function of a program: its buffers, their views, and its launches.

A buffer is an argument or a `memref.alloc`. An argument's first element is the origin of its
views. Arguments may carry these attributes:

- `fuse.storage`: arguments with the same number share memory.
- `fuse.offset`: bytes from the start of that shared memory to the first element.
- `fuse.alignment`: the bytes to which the first element is aligned, where that is under 16.
- `fuse.part`: at capture, its tensor's storage went on beyond all the arguments in it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from opt_fuse.dialects_ext.bindings import ir, ops_in, source_line
from opt_fuse.dialects_ext.builder import (
    constant_value,
    create,
    defining_op,
    get_attribute,
    python_value,
)
from opt_fuse.dialects_ext.numerics.formats import Format, format_of
from opt_fuse.dialects_ext.traits import TRAITS
from opt_fuse.support.errors import InvalidProgram

FORMAT_VERSION = 2
GATHERS = "fuse.gathers"
"""On a launch that was raised or emitted, and takes indices from its data."""
PLAN = "fuse.plan"
"""The op that stores what an emitted launch computes, and the launch's attribute that names it."""
BATCH_INVARIANT = "fuse.batch_invariant"
"""On a module: no pass may make a row's bits depend on the size of its batch."""
ALIGNMENT = 16
PART = "fuse.part"
"""The alignment in bytes of an allocation, and of an argument that states no other."""

PACKED = "fuse.packed"
"""On an argument or a result: the 4-bit tensor type whose elements its bytes hold, two each."""

VIEW_OPS = tuple(name for name, traits in TRAITS.items() if traits.is_view)


@dataclass(frozen=True)
class Storage:
    """One piece of memory, however many values refer to it."""

    root: ir.Value
    """The allocation, or the argument that starts lowest in it. Offsets count from here."""
    bytes: int
    alignment: int
    is_argument: bool


@dataclass(frozen=True)
class View:
    """Where a host value lies in its storage."""

    storage: Storage
    offset: int
    """In bytes."""
    format: Format
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements."""

    @property
    def end(self) -> int:
        """The offset in bytes just past the last element."""
        return self.offset + span(self.shape, self.strides) * self.format.bytes

    @property
    def is_dense(self) -> bool:
        """Whether every byte from `offset` to `end` is in the view."""
        reach = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride > reach:
                return False
            reach += (size - 1) * stride
        return True

    @property
    def alignment(self) -> int:
        return math.gcd(self.storage.alignment, self.offset)


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from the first of a strided layout to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def layout_of(type_: ir.Type) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    """The shape, strides and offset of a memref type, in elements."""
    if not type_.shape:
        strided = isinstance(type_.layout, ir.StridedLayoutAttr)
        return (), (), type_.layout.offset if strided else 0
    strides, offset = type_.get_strides_and_offset()
    if 0 in type_.shape:  # MLIR calls the strides outside an empty axis dynamic.
        strides = [max(stride, 0) for stride in strides]
    return tuple(type_.shape), tuple(strides), offset


@dataclass(frozen=True)
class Launch:
    """A `fuse.launch` op: one kernel, its grid, its arguments and its compile options."""

    op: ir.Operation

    @property
    def kernel_name(self) -> str:
        return str(self.op.attributes["kernel"].value)

    @property
    def grid(self) -> tuple[int, int, int]:
        x, y, z = self.op.attributes["grid"]
        return x, y, z

    @property
    def operands(self) -> list[ir.Value]:
        return list(self.op.operands)

    @property
    def options(self) -> dict[str, Any]:
        return launch_options({name: get_attribute(self.op, name) for name in self.op.attributes})

    @staticmethod
    def create(
        kernel_name: str, grid: Sequence[int], operands: Sequence[ir.Value], **attributes: Any
    ) -> Launch:
        attributes["kernel"] = ir.FlatSymbolRefAttr.get(kernel_name)
        attributes["grid"] = ir.DenseI32ArrayAttr.get([*grid, 1, 1, 1][:3])
        return Launch(create("fuse.launch", operands, (), attributes))


def launch_options(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Triton's compile options: a launch's attributes but the kernel, the grid and `fuse.*`."""
    return {
        name: value
        for name, value in attributes.items()
        if name not in ("kernel", "grid") and not name.startswith("fuse.")
    }


def symbol_name(op: ir.Operation) -> str:
    return str(op.attributes["sym_name"].value)


def kernels_of(module: ir.Module) -> dict[str, ir.Operation]:
    """The module's `tt.func`s by name."""
    return {symbol_name(op): op for op in ops_in(module.body) if op.name == "tt.func"}


def argument_attributes(function: ir.Operation) -> list[dict[str, Any]]:
    """The attributes of each argument of a `func.func` or a `tt.func`."""
    if "arg_attrs" not in function.attributes:
        return [{} for _ in function.regions[0].blocks[0].arguments]
    return [python_value(entry) for entry in function.attributes["arg_attrs"]]


class HostFunction:
    """The `func.func` that launches a module's kernels."""

    def __init__(self, module: ir.Module, op: ir.Operation) -> None:
        self.module = module
        self.op = op
        self.block = op.regions[0].blocks[0]
        # Reading a type through the bindings is slow, and a model has few different ones.
        self._layout_of = cache(lambda type_: (*layout_of(type_), format_of(type_)))
        self._bytes_spanned = cache(bytes_spanned)

    @staticmethod
    def find(module: ir.Module) -> HostFunction | None:
        """The module's `@main`, else its first `func.func`; None in a file of kernels alone."""
        functions = [op for op in ops_in(module.body) if op.name == "func.func"]
        functions.sort(key=lambda op: symbol_name(op) != "main")
        return HostFunction(module, functions[0]) if functions else None

    @property
    def is_batch_invariant(self) -> bool:
        return BATCH_INVARIANT in self.module.operation.attributes

    @property
    def arguments(self) -> list[ir.Value]:
        return list(self.block.arguments)

    @property
    def results(self) -> list[ir.Value]:
        return list(self.block.operations[len(self.block.operations) - 1].operands)

    @property
    def ops(self) -> list[ir.Operation]:
        return ops_in(self.block)

    @property
    def launches(self) -> list[Launch]:
        return [Launch(op) for op in self.ops if op.name == "fuse.launch"]

    def scalar(self, value: ir.Value) -> int | float | None:
        """The number that a launch operand holds, or None for memory."""
        return constant_value(value)

    def view(self, value: ir.Value) -> View | None:
        """Where a memref or a descriptor lies, or None for a scalar."""
        op = defining_op(value)
        if op is not None and op.name == "fuse.descriptor":
            return self.view(op.operands[0])
        if not isinstance(value.type, ir.MemRefType):
            return None
        shape, strides, offset, element = self._layout_of(value.type)
        storage, origin = self._origin(value)
        if op is not None and op.name == "memref.reinterpret_cast":
            origin += offset * element.bytes
        return View(storage, origin, element, shape, strides)

    def _origin(self, value: ir.Value) -> tuple[Storage, int]:
        """The storage of a memref, and the byte from which its views count their offsets."""
        op = defining_op(value)
        while op is not None and op.name == "memref.reinterpret_cast":
            value = op.operands[0]
            op = defining_op(value)
        if op is None:
            return self._argument_origins[value]
        if op.name == "memref.alloc":
            return Storage(value, self._bytes_spanned(value.type), ALIGNMENT, is_argument=False), 0
        if op.name == "fuse.bitcast" and (source := self.view(op.operands[0])):
            return source.storage, source.offset
        raise InvalidProgram(f"'{op.name}' cannot define a buffer", source_line(op.location))

    @cached_property
    def _argument_origins(self) -> dict[ir.Value, tuple[Storage, int]]:
        sharing: dict[object, list[tuple[int, int, ir.Value]]] = {}
        for value, attributes in zip(self.arguments, argument_attributes(self.op), strict=True):
            if isinstance(value.type, ir.MemRefType):
                sharing.setdefault(attributes.get("fuse.storage", value), []).append(
                    (
                        attributes.get("fuse.offset", 0),
                        attributes.get("fuse.alignment", ALIGNMENT),
                        value,
                    )
                )
        origins: dict[ir.Value, tuple[Storage, int]] = {}
        for members in sharing.values():
            start, alignment, root = min(members, key=lambda member: member[0])
            end = max(offset + bytes_spanned(value.type) for offset, _, value in members)
            storage = Storage(root, end - start, alignment, is_argument=True)
            origins |= {value: (storage, offset - start) for offset, _, value in members}
        return origins


def bytes_spanned(type_: ir.Type) -> int:
    shape, strides, _ = layout_of(type_)
    return span(shape, strides) * format_of(type_).bytes

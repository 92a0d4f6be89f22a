"""A `fuse.group` op, read as expressions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.bindings import ir, ops_in, source_line
from opt_fuse.dialects_ext.builder import get_attribute
from opt_fuse.dialects_ext.expr import (
    Const,
    Dot,
    Expr,
    Load,
    Order,
    Param,
    Scatter,
    Variable,
    Write,
)
from opt_fuse.dialects_ext.expr.affine import apply_affine_map
from opt_fuse.dialects_ext.expr.combiners import COMBINERS
from opt_fuse.dialects_ext.expr.index import Axis, Index, join_digits
from opt_fuse.dialects_ext.expr.scalar_ir import attributes_of
from opt_fuse.dialects_ext.group_ops import BUFFER_USES, GroupOp
from opt_fuse.dialects_ext.host import HostFunction, Storage, launch_options
from opt_fuse.dialects_ext.launch_options import Options, value_options
from opt_fuse.dialects_ext.numerics import bounds
from opt_fuse.dialects_ext.numerics.formats import Format, format_of, shape_of
from opt_fuse.support.errors import InvalidProgram

_SCATTER_ATTRIBUTES = ("rows", "stride", "combiner")


@dataclass(frozen=True)
class Buffer:
    """What a computation knows of a storage."""

    format: Format
    """The element type of the pointer that a kernel is given."""
    bytes: int
    alignment: int
    width: int = 1
    """The elements of one row: its last axis, if it has several. It only guides planning."""

    @staticmethod
    def of(storage: Storage) -> Buffer:
        type_ = storage.root.type
        width = type_.shape[-1] if len(type_.shape) > 1 else 1
        return Buffer(format_of(type_).signless, storage.bytes, storage.alignment, width)


@dataclass(frozen=True)
class Computation:
    """A group apart from its program. Equal layers give equal computations, so cache on these."""

    buffers: tuple[Buffer, ...]
    writes: tuple[Write, ...]

    @cached_property
    def nodes(self) -> list[Expr]:
        return list(expr.nodes(write.value for write in self.writes))

    @cached_property
    def loads(self) -> list[Load]:
        return [node for node in self.nodes if isinstance(node, Load)]

    @cached_property
    def dots(self) -> list[Dot]:
        return [node for node in self.nodes if isinstance(node, Dot)]


def renumber(writes: Sequence[Write], slots: dict[int, int]) -> tuple[Write, ...]:
    """The same writes, with each buffer at another slot."""
    if all(old == new for old, new in slots.items()):
        return tuple(writes)
    return _renumbered(tuple(writes), tuple(slots.items()))


@lru_cache(maxsize=1 << 10)
def _renumbered(writes: tuple[Write, ...], pairs: tuple[tuple[int, int], ...]) -> tuple[Write, ...]:
    slots = dict(pairs)

    def rule(node: Expr) -> Expr:
        return replace(node, buffer=slots[node.buffer]) if isinstance(node, Load) else node

    moved = expr.rewrite_writes(writes, rule)
    return tuple(replace(write, buffer=slots[write.buffer]) for write in moved)


def used_slots(writes: Sequence[Write]) -> list[int]:
    """The buffers that are read, in order of first use, and then those only written."""
    loads = [n.buffer for n in expr.nodes(w.value for w in writes) if isinstance(n, Load)]
    return list(dict.fromkeys(loads + [write.buffer for write in writes]))


@dataclass(frozen=True)
class Group:
    """A `fuse.group` in its host function. A buffer's slot is its position in `storages`."""

    op: ir.Operation
    storages: tuple[Storage, ...]
    computation: Computation

    @staticmethod
    def read(host: HostFunction, op: ir.Operation) -> Group:
        roots = GroupOp(op).buffers
        storages = []
        for root in roots:
            view = host.view(root)
            if view is None or view.storage.root != root or view.storage in storages:
                message = (
                    "'fuse.group' takes each storage once, by its allocation or first argument"
                )
                raise InvalidProgram(message, source_line(op.location))
            storages.append(view.storage)
        reader = _Reader(roots)
        members = ops_in(op.regions[0].blocks[0])
        writes = [reader.write(w) for w in members if BUFFER_USES.get(w.name) == "writes"]
        return Group(
            op, tuple(storages), Computation(tuple(map(Buffer.of, storages)), tuple(writes))
        )

    @property
    def names(self) -> list[str]:
        return list(get_attribute(self.op, "names"))

    @property
    def label(self) -> str:
        """How remarks call this group."""
        return "+".join(f"@{name}" for name in self.names)

    @property
    def has_origin(self) -> bool:
        """Whether this is still one author's launch or torch operator, which can run as it was."""
        return "origin" in self.op.attributes

    @property
    def operator(self) -> str | None:
        """The name of the torch operator that is its origin, if one is."""
        return GroupOp(self.op).operator

    @property
    def options(self) -> Options:
        """The launch options that change its values. Raises a `Refusal` for an unknown one."""
        if self.operator:
            return {}
        given = get_attribute(self.op, "origin" if self.has_origin else "options", {})
        return value_options(launch_options(given))

    @property
    def inherited_bound(self) -> bounds.Bound:
        """How far earlier rewrites, which its expressions no longer show, may move its results."""
        entries = get_attribute(self.op, bounds.ATTRIBUTE, [])
        return bounds.union(bounds.from_attribute(entries).values())

    @property
    def tile(self) -> dict[str, Any] | None:
        tile: dict[str, Any] | None = get_attribute(self.op, "tile")
        return tile


def groups_of(host: HostFunction) -> list[Group]:
    return [Group.read(host, op) for op in host.ops if op.name == "fuse.group"]


class _Reader:
    """Finds the expression for one element of a tensor, by walking back from its position."""

    def __init__(self, buffers: Sequence[ir.Value]) -> None:
        self._slots = {buffer: slot for slot, buffer in enumerate(buffers)}
        self._elements: dict[tuple[ir.Value, tuple[Index, ...]], Expr] = {}

    def write(self, op: ir.Operation) -> Write:
        buffer, tensor, *others = op.operands
        axes = [Axis(f"i{n}", size) for n, size in enumerate(shape_of(tensor.type))]
        position = tuple(axis.index for axis in axes)
        (offset,) = apply_affine_map(op.attributes["offset"], position)
        value = self._element(tensor, position)
        if others:
            row, mask = (self._element(each, position) for each in others)
            rows, stride, combiner = (get_attribute(op, n, "") for n in _SCATTER_ATTRIBUTES)
            value = Scatter(value.format, value, row, mask, rows, stride, offset, combiner)
            offset = join_digits(position, shape_of(tensor.type))
        elif not offset.is_affine:
            raise InvalidProgram("'fuse.write' needs a strided offset", source_line(op.location))
        return Write(self._slots[buffer], tuple(a for a in axes if a.size > 1), offset, value)

    def _element(self, tensor: ir.Value, position: tuple[Index, ...]) -> Expr:
        if (tensor, position) not in self._elements:
            self._elements[tensor, position] = self._compute(tensor.owner.operation, position)
        return self._elements[tensor, position]

    def _compute(self, op: ir.Operation, position: tuple[Index, ...]) -> Expr:
        format = format_of(op.result.type)

        def mapped(name: str) -> tuple[Index, ...]:
            present = name in op.attributes
            return apply_affine_map(op.attributes[name], position) if present else ()

        match op.name:
            case "fuse.read":
                slot = self._slots[op.operands[0]]
                return expr.load(format, slot, mapped("offset")[0], mapped("guards"))
            case "fuse.iota":
                return expr.iota(mapped("index")[0], format)
            case "fuse.within":
                return expr.within(mapped("conditions"))
            case "fuse.reindex":
                return self._element(op.operands[0], mapped("from"))
            case "fuse.map":
                return _read_body(op, [self._element(value, position) for value in op.operands])
        axis = Axis("r1", shape_of(op.operands[0].type)[-1])
        while any(axis in index.grains for index in position):
            axis = Axis(axis.name + "'", axis.size)
        if op.name == "fuse.gather":
            body = self._element(op.operands[0], (*position, axis.index))
            return expr.gather(body, axis, self._element(op.operands[1], position))
        order = Order(get_attribute(op, "order", Order.ANY))
        if op.name == "fuse.reduce":
            if (combiner := get_attribute(op, "combiner")) not in COMBINERS:
                message = f"'{combiner}' is not a combiner; they are {', '.join(COMBINERS)}"
                raise InvalidProgram(message, source_line(op.location))
            body = self._element(op.operands[0], (*position, axis.index))
            return expr.reduce(combiner, body, axis, order)
        lhs, rhs = (
            self._element(value, (*(position[n] for n in get_attribute(op, name)), axis.index))
            for value, name in zip(op.operands, ("lhs_axes", "rhs_axes"), strict=True)
        )
        options = op.attributes["options"] if "options" in op.attributes else ()  # noqa: SIM401
        return expr.dot(lhs, rhs, axis, format, {each.name: each.attr for each in options}, order)


def _read_body(map_op: ir.Operation, arguments: Sequence[Expr]) -> Expr:
    block = map_op.regions[0].blocks[0]
    values = dict(zip(block.arguments, arguments, strict=True))
    *body, last = ops_in(block)
    for op in body:
        format = format_of(op.result.type)
        if op.name in ("arith.constant", "fuse.param"):
            kind = Param if op.name == "fuse.param" else Const
            values[op.result] = expr.const(op.attributes["value"].value, format, kind)
        elif op.name == "fuse.variable":
            values[op.result] = Variable(format, get_attribute(op, "number"))
        else:
            operands = [values[value] for value in op.operands]
            contract = "fuse.contract" in op.attributes
            values[op.result] = expr.op(op.name, operands, format, attributes_of(op), contract)
    return values[last.operands[0]]

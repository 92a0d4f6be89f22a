"""A StableHLO function as a graph of tensors, with its calls inlined and its repeats merged."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from opt_fuse.dialects_ext.bindings import ir, ops_in, source_line, source_lines, walk
from opt_fuse.dialects_ext.builder import get_attribute
from opt_fuse.dialects_ext.host import HostFunction, symbol_name
from opt_fuse.dialects_ext.stablehlo import PLACEHOLDER
from opt_fuse.passes.importing.stablehlo.elements import ELEMENTS, NOT_IMPORTED, Element
from opt_fuse.support.errors import InvalidProgram

_IDENTITIES = ("sdy.sharding_constraint",)
_EFFECTFUL = ("custom_call", "rng", "infeed", "outfeed", "send", "recv")
_INSTALLED = ("/site-packages/", "/dist-packages/")


@dataclass(eq=False)
class Tensor:
    """An argument, or a result of a node. What it says of its op, an argument cannot answer."""

    type: ir.Type
    node: Node | None = None

    @property
    def is_storable(self) -> bool:
        """Whether a memref can hold it."""
        return (
            isinstance(self.type, ir.RankedTensorType)
            and self.type.has_static_shape
            and str(self.type.element_type) in ELEMENTS
        )

    @property
    def element(self) -> Element:
        if not self.is_storable:
            raise NOT_IMPORTED(f"no kernel can hold a {self.type}")
        return ELEMENTS[str(self.type.element_type)]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.type.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def name(self) -> str:
        return self.node.name if self.node else ""

    @property
    def operands(self) -> list[Tensor]:
        return self.node.operands if self.node else []

    def attribute(self, name: str) -> Any:
        assert self.node is not None
        return get_attribute(self.node.op, name)


@dataclass(eq=False)
class Node:
    """One execution of an op. An op in a function that is called twice is two nodes."""

    op: ir.Operation
    inputs: dict[ir.Value, Tensor]
    """The op's operands, and the outer values that its regions use."""
    location: ir.Location
    results: list[Tensor] = field(default_factory=list)

    @property
    def name(self) -> str:
        """The op's name without its dialect."""
        dialect, _, name = self.op.name.partition(".")
        return str(name if dialect in ("stablehlo", "chlo") else self.op.name)

    @property
    def operands(self) -> list[Tensor]:
        return [self.inputs[value] for value in self.op.operands]

    @property
    def is_placeholder(self) -> bool:
        return bool(get_attribute(self.op, "call_target_name") == PLACEHOLDER)


class Graph:
    """The nodes of `main`, in the order in which they run."""

    def __init__(self, main: HostFunction) -> None:
        self.functions = {
            symbol_name(op): op for op in ops_in(main.module.body) if op.name == "func.func"
        }
        self.nodes: list[Node] = []
        self._known: dict[object, Node] = {}
        self.arguments = [Tensor(value.type) for value in main.arguments]
        self.results = self._inline(main.op, self.arguments, [])

    def _inline(
        self, function: ir.Operation, arguments: Sequence[Tensor], calls: list[ir.Operation]
    ) -> list[Tensor]:
        blocks = function.regions[0].blocks
        if len(blocks) != 1 or len(set(calls)) < len(calls):
            message = f"@{symbol_name(function)} must be one block, and must not call itself"
            raise InvalidProgram(message, source_line(function.location))
        tensors = dict(zip(blocks[0].arguments, arguments, strict=True))
        *body, last = ops_in(blocks[0])
        for op in body:
            operands = [tensors[value] for value in op.operands]
            if op.name in ("func.call", "stablehlo.composite"):
                callee = op.attributes["callee" if op.name == "func.call" else "decomposition"]
                results = self._inline(self.functions[callee.value], operands, [op, *calls])
            elif op.name in _IDENTITIES:
                results = operands
            else:
                used = (value for user in (op, *walk(op)) for value in user.operands)
                inputs = {value: tensors[value] for value in used if value in tensors}
                results = self._add(Node(op, inputs, _users_location([op, *calls]))).results
            tensors.update(zip(op.results, results, strict=True))
        return [tensors[value] for value in last.operands]

    def _add(self, node: Node) -> Node:
        op = node.op
        node.results = [Tensor(value.type, node) for value in op.results]
        if not len(op.regions) and node.name not in _EFFECTFUL:
            attributes = tuple((name, op.attributes[name]) for name in op.attributes)
            key = (op.name, *node.operands, attributes, *(value.type for value in op.results))
            if (known := self._known.setdefault(key, node)) is not node:
                return known
        self.nodes.append(node)
        return node


def _users_location(ops: Sequence[ir.Operation]) -> ir.Location:
    """The innermost line of a call stack that is not in an installed library such as Qwix."""
    lines = [line for op in ops for line in source_lines(op.location)]
    own = [line for line in lines if not any(folder in line.file for folder in _INSTALLED)]
    where = next(iter(own or lines), None)
    return ir.Location.file(where.file, where.line, where.column) if where else ops[0].location

"""Counts the values, instructions and bytes of expressions."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from opt_fuse.dialects_ext.expr import Expr, Load, Op, Reduce
from opt_fuse.dialects_ext.expr.group import Buffer, Computation
from opt_fuse.dialects_ext.expr.index import Axis, Index, ceil_div
from opt_fuse.dialects_ext.expr.loaded import all_nodes
from opt_fuse.dialects_ext.expr.scaled import SCALED
from opt_fuse.dialects_ext.numerics import scalar_ops
from opt_fuse.dialects_ext.numerics.formats import Format
from opt_fuse.passes.analysis.shuffles import as_shuffle
from opt_fuse.passes.planning.gathers import without_gathers
from opt_fuse.passes.planning.schedule import (
    Schedule,
)
from opt_fuse.targets.cost.problems import (
    VECTOR_BYTES,
)

_ASSEMBLY_INSTRUCTIONS = 3
_SHUFFLE_INSTRUCTIONS = 4
"""For each lane, as counted in the PTX of a 128-point butterfly."""


@dataclass(frozen=True)
class Access:
    """A load or a store."""

    elements: int
    format: Format
    offset: Index
    alignment: int

    @property
    def bytes(self) -> int:
        return self.elements * self.format.bytes

    def is_contiguous_along(self, axis: Axis | None) -> bool:
        return any(step == 1 and axis in atom.grains for atom, step in self.offset.terms.items())

    @property
    def vector_bytes(self) -> int:
        """The widest load that is always aligned. With gaps, that is one element."""
        steps = list(self.offset.terms.values())
        if 1 not in steps:
            return self.format.bytes
        others = (step * self.format.bytes for step in (*steps, self.offset.constant) if step != 1)
        return max(self.format.bytes, math.gcd(VECTOR_BYTES, self.alignment, *others))


def size_of(axes: Iterable[Axis | None]) -> int:
    return math.prod(axis.size for axis in axes if axis)


def values_of(node: Expr) -> int:
    """How many distinct values a node takes."""
    return math.prod(ceil_div(axis.size, grain) for axis, grain in node.grains.items())


def computed_values(node: Expr) -> int:
    """How many values of a node a loop computes. Lanes share one only in runs of a power of two,
    so the sum over a group of 100 is done again for every 4 elements."""
    return math.prod(ceil_div(axis.size, grain & -grain) for axis, grain in node.grains.items())


def instructions_of(nodes: Iterable[Expr], values: Callable[[Expr], int] = values_of) -> int:
    """By the table of scalar ops, for every value of these nodes."""
    total, nodes = 0, list(nodes)
    masking = {node.children[0] for node in nodes if as_shuffle(node)}
    for node in nodes:
        if node in masking:
            continue
        if as_shuffle(node):
            total += _SHUFFLE_INSTRUCTIONS * values(node)
        elif isinstance(node, Op) and scalar_ops.is_scalar_op(node.name):
            total += scalar_ops.cost(node.name, node.attributes.typed, node.format) * values(node)
        elif isinstance(node, Op) and node.name != SCALED:
            total += _ASSEMBLY_INSTRUCTIONS * values(node)
        elif isinstance(node, Reduce):
            total += values(node) * node.axis.size
    return total


def loads_of(nodes: Iterable[Expr], buffers: Sequence[Buffer]) -> list[Access]:
    return [
        Access(values_of(node), node.format, node.offset, buffers[node.buffer].alignment)
        for node in nodes
        if isinstance(node, Load)
    ]


def stores_of(plan: Schedule, buffers: Sequence[Buffer]) -> list[Access]:
    writes = (store.write for store in plan.stores)
    return [
        Access(
            size_of(write.axes), write.value.format, write.offset, buffers[write.buffer].alignment
        )
        for write in writes
    ]


def bytes_moved(computation: Computation) -> int:
    """The least traffic: what it writes, and what it reads of each buffer, counted once."""
    read: dict[int, int] = defaultdict(int)
    for load in all_nodes(without_gathers(write.value) for write in computation.writes):
        if isinstance(load, Load):
            read[load.buffer] += values_of(load) * load.format.bytes
    written = sum(
        min(size_of(write.axes) * write.value.format.bytes, computation.buffers[write.buffer].bytes)
        for write in computation.writes
    )
    return written + sum(min(size, computation.buffers[slot].bytes) for slot, size in read.items())

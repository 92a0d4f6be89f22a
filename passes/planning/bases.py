"""Moves each buffer's constant offset out of a kernel, so that equal slices share a binary."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.expr import Expr, Load, Write
from opt_fuse.dialects_ext.expr.group import Computation
from opt_fuse.dialects_ext.host import ALIGNMENT
from opt_fuse.passes.analysis.overlap import as_load


def bases_of(computation: Computation) -> list[int]:
    """For each buffer, the bytes before its first access. They keep the pointer's alignment."""
    starts: list[list[int]] = [[] for _ in computation.buffers]
    for load in (*computation.loads, *map(as_load, computation.writes)):
        starts[load.buffer].append(load.offset.bounds[0] * load.format.bytes)
    return [
        max(0, min(own, default=0)) // ALIGNMENT * ALIGNMENT * (buffer.alignment >= ALIGNMENT)
        for buffer, own in zip(computation.buffers, starts, strict=True)
    ]


def from_bases(writes: Sequence[Write], bases: Sequence[int]) -> tuple[Write, ...]:
    """The same writes, for pointers that are so many bytes into their buffers."""

    def rule(node: Expr) -> Expr:
        if not isinstance(node, Load):
            return node
        return replace(node, offset=node.offset - bases[node.buffer] // node.format.bytes)

    if not any(bases):
        return tuple(writes)
    return tuple(
        _moved_back(each, bases[each.buffer]) for each in expr.rewrite_writes(writes, rule)
    )


def _moved_back(write: Write, base: int) -> Write:
    elements = base // write.value.format.bytes
    if scatter := write.scatter:
        return replace(write, value=replace(scatter, offset=scatter.offset - elements))
    return replace(write, offset=write.offset - elements)

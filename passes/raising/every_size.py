"""Proves that a launch does the same to each row, at every batch size of a range."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.expr import Write
from opt_fuse.dialects_ext.expr.index import Index
from opt_fuse.passes.analysis.rows import by_rows
from opt_fuse.passes.raising.launch import LaunchShape, raise_launch
from opt_fuse.passes.raising.sizes import Size
from opt_fuse.passes.remarks import Reason, Refusal

Number = TypeVar("Number", int, Index)

_MOST_PIECES = 64

SIZE_BY_SIZE = Reason(
    "size-by-size",
    "The program is not proven to do the same to each row at every batch size of its bucket, so "
    "each new size goes through the passes. It still shares its bucket's binaries.",
    "Keep the batch on the slowest axis of each tensor, and pass its size only to mask rows",
)


@dataclass(frozen=True)
class Formula:
    """A number of a program, as `base + factor * ceil(rows * per_row / block)`."""

    base: int
    factor: int = 0
    per_row: int = 1
    block: int = 1

    def at(self, rows: Number) -> Number:
        return (rows * self.per_row + (self.block - 1)) // self.block * self.factor + self.base


@dataclass(frozen=True)
class Growth:
    """How a launch changes with the batch size. What is not listed stays as it is."""

    grid: tuple[Formula, ...]
    arguments: Mapping[int, Formula]
    buffers: Mapping[int, Formula]
    """The bytes of each buffer that holds the batch, by slot. The factor is its pitch."""


def prove_every_size(
    kernel: ir.Operation, shape: LaunchShape, growth: Growth, sizes: range
) -> None:
    """Raise a `Refusal` unless, at each size, the launch is the first rows of that at the top.

    A swizzle divides by the number of tiles, which is no index while that number is unknown. So
    where the whole range fails, each run of sizes with one grid is proven apart.
    """
    pieces = _pieces(growth, sizes)
    if len(pieces) > 1:
        with suppress(Refusal):
            _rows_written(kernel, shape, growth, sizes)
            return
    top = _rows_written(kernel, shape, growth, pieces[-1])
    for piece in pieces[:-1]:
        first_rows = [expr.first_part(write, piece[-1], sizes[-1]) for write in top]
        if _rows_written(kernel, shape, growth, piece) != first_rows:
            raise SIZE_BY_SIZE(f"it computes something else at {piece[-1]} rows", kernel)


def _pieces(growth: Growth, sizes: range) -> list[range]:
    """The runs of sizes that share a grid, if they are few and long."""
    runs = itertools.groupby(sizes, lambda rows: [count.at(rows) for count in growth.grid])
    starts = [next(run) for _, run in itertools.islice(runs, _MOST_PIECES + 1)]
    if len(starts) > min(_MOST_PIECES, len(sizes) // 2):
        return [sizes]
    return [range(*ends) for ends in itertools.pairwise([*starts, sizes.stop])]


def _rows_written(
    kernel: ir.Operation, shape: LaunchShape, growth: Growth, sizes: range
) -> list[Write]:
    """The writes at the top size, whose first rows are proven to be those at each other size."""
    size, top = Size(sizes), sizes[-1]
    buffers, arguments = list(shape.buffers), list(shape.arguments)
    for slot, formula in growth.buffers.items():
        buffers[slot] = replace(buffers[slot], bytes=formula.at(top))
    for position, formula in growth.arguments.items():
        arguments[position] = formula.at(size.rows)
    unknown = replace(
        shape,
        grid=tuple(count.at(size.rows) for count in growth.grid),
        buffers=tuple(buffers),
        arguments=tuple(arguments),
        size=size if len(sizes) > 1 else None,
    )
    pitches = {slot: formula.factor for slot, formula in growth.buffers.items()}
    writes = []
    for write in raise_launch(kernel, unknown):
        if size in write.value.grains:
            raise SIZE_BY_SIZE("what it stores depends on the batch size", kernel)
        if write.buffer not in pitches and not write.scatter:
            raise SIZE_BY_SIZE("it writes a buffer that does not grow with the batch", kernel)
        if (split := by_rows(write, top, pitches)) is None:
            raise SIZE_BY_SIZE("it does not keep to one row of the batch at a time", kernel)
        writes.append(split)
    return writes

"""Guesses how a program's numbers change with its batch size. Each guess is then proved."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress

from opt_fuse.dialects_ext.bindings import ir, walk
from opt_fuse.dialects_ext.expr import Load, nodes
from opt_fuse.dialects_ext.host import HostFunction, Launch, Storage
from opt_fuse.dialects_ext.numerics.formats import shape_of
from opt_fuse.dialects_ext.traits import Effect, traits_of
from opt_fuse.passes.raise_kernels import LaunchRaiser
from opt_fuse.passes.raising.every_size import Formula, Growth
from opt_fuse.passes.remarks import Refusal
from opt_fuse.runtime.resizing.outline import Outline, leading_counts, value_names

_BLOCKS = tuple(1 << n for n in range(9))
_MOST_GUESSES = 8
_WIDENING_OPS = ("tt.splat", "arith.extsi")


class Guesser:
    """Works from one program, or from what differs in an `earlier` one of another size."""

    def __init__(
        self,
        host: HostFunction,
        raiser: LaunchRaiser,
        outline: Outline,
        sizes: range,
        earlier: Outline | None,
    ) -> None:
        self._host, self._raiser, self._outline, self._rows = host, raiser, outline, outline.rows
        self._sizes = sizes
        self._earlier = earlier if earlier and earlier.rows != outline.rows else None

    def storages(self) -> dict[Storage, Formula]:
        """The bytes of each storage that holds the batch."""
        pitches = self._pitches_between(self._earlier) if self._earlier else self._pitches()
        return {
            storage: Formula(storage.bytes - pitch * self._rows, pitch)
            for storage, pitch in pitches.items()
            if pitch * (self._rows - 1) < storage.bytes <= pitch * self._rows
        }

    def _pitches_between(self, earlier: Outline) -> dict[Storage, int]:
        names, pitches = value_names(self._host), {}
        for view in filter(None, map(self._host.view, names)):
            added = view.storage.bytes - earlier.numbers[f"{names[view.storage.root]} bytes"]
            pitches[view.storage] = added // (self._rows - earlier.rows)
        return pitches

    def _pitches(self) -> dict[Storage, int]:
        """The arguments with as many rows as the batch, and what is computed from those."""
        pitches: dict[Storage, int] = {}
        seen: set[Storage] = set()
        for view in filter(None, map(self._host.view, self._host.arguments)):
            seen.add(view.storage)
            if self._rows in (counts := leading_counts(view.shape)):
                pitches[view.storage] = view.strides[counts.index(self._rows)] * view.format.bytes
        if len(pitches) > 1:
            pitches = {each: pitches[each] for each in pitches.keys() - self._shared_by_rows()}
        for op in self._host.ops:
            if op.name in ("fuse.launch", "fuse.torch"):
                given = {view.storage for view in filter(None, map(self._host.view, op.operands))}
                if not given.isdisjoint(pitches):
                    pitches |= {storage: storage.bytes // self._rows for storage in given - seen}
                seen |= given
        return self._made_up_rows() | pitches

    def _made_up_rows(self) -> dict[Storage, int]:
        """What has as many rows as the batch and comes from no argument, as `zeros_like` gives."""
        pitches: dict[Storage, int] = {}
        computed: set[Storage] = set()
        for op in self._host.ops:
            if op.name not in ("fuse.launch", "fuse.torch", "fuse.fill"):
                continue
            views = list(filter(None, map(self._host.view, op.operands)))
            storages = {view.storage for view in views}
            if op.name == "fuse.launch" or any(it.is_argument or it in computed for it in storages):
                computed |= storages - pitches.keys()
                continue
            for view in views:
                if self._rows in leading_counts(view.shape):
                    pitches[view.storage] = view.storage.bytes // self._rows
        return pitches

    def _shared_by_rows(self) -> set[Storage]:
        """What all rows of some result read alike, such as a weight as high as the batch."""
        shared = set()
        for launch in self._host.launches:
            with suppress(Refusal):
                storages, writes = self._raiser(launch)
                for write in (write for write in writes if write.axes):
                    loads = [node for node in nodes([write.value]) if isinstance(node, Load)]
                    by_row = {load.buffer for load in loads if write.leading_axis in load.grains}
                    shared |= {storages[load.buffer] for load in loads if load.buffer not in by_row}
        return shared

    def growths(
        self, name: str, launch: Launch, kernel: ir.Operation, batch: Mapping[Storage, Formula]
    ) -> list[Growth]:
        """How a launch may change with the batch size, the likeliest first."""
        views = filter(None, map(self._host.view, launch.operands))
        storages = dict.fromkeys(view.storage for view in views)
        buffers = {slot: batch[each] for slot, each in enumerate(storages) if each in batch}
        options = [found := self._scalars(name, launch.op, kernel, batch)]
        if len(found) > 1 and self._earlier is None:  # Another size may equal the batch's.
            options += [{position: formula} for position, formula in found.items()]
        guesses = [
            (rank, Growth(grid, scalars, buffers))
            for scalars in options
            for rank, grid in enumerate(self._grids(name, kernel, scalars))
        ]
        return [each for _, each in sorted(guesses, key=lambda guess: guess[0])[:_MOST_GUESSES]]

    def _scalars(
        self, name: str, op: ir.Operation, kernel: ir.Operation, batch: Mapping[Storage, Formula]
    ) -> dict[int, Formula]:
        """The integers of a launch that count its rows or their elements, by position."""
        views = filter(None, map(self._host.view, op.operands))
        counts = {self._rows} | {math.prod(view.shape) for view in views if view.storage in batch}
        found = {}
        for position, parameter in enumerate(kernel.regions[0].blocks[0].arguments):
            key = f"{name} operand {position}"
            if (number := self._outline.numbers.get(key, 0)) <= 0 or number % self._rows:
                continue
            formula = Formula(0, number // self._rows)
            if self._earlier:
                grows = formula.at(self._earlier.rows) == self._earlier.numbers[key]
            else:
                grows = number in counts and not _is_stride(parameter)
            if grows:
                found[position] = formula
        return found

    def _grids(
        self, name: str, kernel: ir.Operation, scalars: Mapping[int, Formula]
    ) -> list[tuple[Formula, ...]]:
        """The likeliest first. Within the bucket, no two are the same."""
        keys = [f"{name} grid {axis}" for axis in range(3)]
        fixed = tuple(Formula(self._outline.numbers[key]) for key in keys)
        grids = []
        for per_row, block in _tilings(kernel, scalars):
            tiles = Formula(0, 1, per_row, block).at(self._rows)
            axes = [axis for axis in range(3) if fixed[axis].base % tiles == 0]
            for axis in sorted(axes, key=lambda axis: fixed[axis].base):
                count = Formula(0, fixed[axis].base // tiles, per_row, block)
                if per_row == 1 or count.factor == 1:  # A flat grid has no columns of tiles.
                    grids.append((*fixed[:axis], count, *fixed[axis + 1 :]))
        ends = (self._sizes[0], self._sizes[len(self._sizes) // 3], self._sizes[-1])
        distinct: dict[tuple[int, ...], tuple[Formula, ...]] = {}
        for grid in [*grids, fixed]:
            if (earlier := self._earlier) is None or all(
                count.at(earlier.rows) == earlier.numbers[key]
                for count, key in zip(grid, keys, strict=True)
            ):
                distinct.setdefault(tuple(count.at(n) for n in ends for count in grid), grid)
        return list(distinct.values())


def _is_stride(value: ir.Value) -> bool:
    users = [use.owner.operation for use in value.uses]
    return any(
        op.name == "arith.muli" or (op.name in _WIDENING_OPS and _is_stride(op.result))
        for op in users
    )


def _tilings(kernel: ir.Operation, scalars: Mapping[int, Formula]) -> Iterator[tuple[int, int]]:
    """How many items a row may have, and how many of them a program may take."""
    stores = (op for op in walk(kernel) if traits_of(op).effect in (Effect.WRITE, Effect.ATOMIC))
    shapes = [shape_of(op.operands[1].type) for op in stores if len(op.operands) > 1]
    for shape in sorted(shapes, key=math.prod, reverse=True):
        yield from ((each.factor, math.prod(shape)) for each in scalars.values() if each.factor > 1)
        yield 1, shape[0] if len(shape) > 1 else 1
    yield from ((1, block) for block in _BLOCKS)

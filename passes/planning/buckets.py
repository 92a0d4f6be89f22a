"""Buckets of batch sizes. A kernel is planned for the top of its bucket, and told its own size."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.expr import Expr, Load, Write
from opt_fuse.dialects_ext.expr.group import Buffer, Computation
from opt_fuse.dialects_ext.expr.index import Axis, Index, ceil_div
from opt_fuse.dialects_ext.expr.loaded import moved
from opt_fuse.dialects_ext.host import ALIGNMENT
from opt_fuse.passes.planning.schedule import Schedule, Store, largest_dot, schedule, sides_of
from opt_fuse.targets.cost.search_space import covering

_LEAST_STEP = 64
"""Between two powers of two, buckets end at multiples of a tile's rows."""
_STEPS = 4
_LONGEST_AXIS = 1 << 30
"""A kernel is told the length as an i32, and rounds it up to whole tiles."""


def bucket_of(rows: int) -> range:
    """The batch sizes that are planned as one. No bucket spans a power of two."""
    top = covering(rows)
    step = max(1, min(top // 2, max(_LEAST_STEP, top // (2 * _STEPS))))
    last = ceil_div(rows, step) * step
    return range(last - step + 1, last + 1)


@dataclass(frozen=True)
class Batch:
    """The axis of a kernel's grid whose length is a run-time argument."""

    axis: Axis
    """As long as the top of the bucket makes it."""
    length: int
    """What this launch passes."""
    unit: int
    """The positions in one row. Each length is a multiple of it."""
    alignment: int
    """What the kernel is promised that the length is a multiple of, to keep its vectors whole."""
    column_major: frozenset[int]
    """The buffers whose strides are multiples of the length, and so are not constants either."""


@dataclass(frozen=True)
class Bucketed:
    """A computation's schedule and buffers at the top of its bucket."""

    schedule: Schedule
    buffers: tuple[Buffer, ...]
    batch: Batch | None = None


@lru_cache(maxsize=1 << 10)
def bucketed(computation: Computation) -> Bucketed:
    """Raises a `Refusal` if the computation has no safe schedule.

    The added positions are not computed: a kernel masks all that lies beyond `batch.length`.
    """
    exact = schedule(computation.writes)
    if (axis := _batch_axis(exact)) is None:
        return Bucketed(exact, computation.buffers)
    accesses = [(store.write.buffer, store.write.offset) for store in exact.stores]
    accesses += [(node.buffer, node.offset) for node in exact.nodes if isinstance(node, Load)]
    unit = 1 if exact.dots else _unit(axis, accesses, computation.buffers)
    rows = axis.size // unit
    wide = Axis(axis.name, bucket_of(rows)[-1] * unit)
    if rows == 1 or wide.size > _LONGEST_AXIS:
        return Bucketed(exact, computation.buffers)

    along = [(slot, offset) for slot, offset in accesses if offset.terms.get(axis) == 1]
    is_alone = len(exact.grid) == 1 and not exact.stores[0].loops
    has_vectors = any(len(offset.terms) > 1 or is_alone for _, offset in along)
    batch = Batch(
        wide,
        axis.size,
        unit,
        alignment=ALIGNMENT if has_vectors and axis.size % ALIGNMENT == 0 else 1,
        column_major=frozenset(
            slot for slot, offset in along if axis.size in offset.terms.values()
        ),
    )
    growing = {slot for slot, offset in accesses if axis in offset.grains}
    buffers = tuple(
        replace(buffer, bytes=buffer.bytes * wide.size // axis.size) if slot in growing else buffer
        for slot, buffer in enumerate(computation.buffers)
    )
    stores = {store: _widened(store, axis, wide) for store in exact.stores}
    grid = tuple(wide if each == axis else each for each in exact.grid)
    overwritten = frozenset(stores[store] for store in exact.overwritten)
    return Bucketed(Schedule(grid, tuple(stores.values()), overwritten), buffers, batch)


def _batch_axis(exact: Schedule) -> Axis | None:
    """The rows of a product, or else the slowest axis of the grid."""
    axis = sides_of(largest_dot(exact))[0] if exact.dots else next(iter(exact.grid), None)
    return axis if axis in exact.grid else None


def _unit(axis: Axis, accesses: Sequence[tuple[int, Index]], buffers: Sequence[Buffer]) -> int:
    """An axis may run through whole rows of a matrix, as an elementwise kernel's does."""
    for slot, offset in accesses:
        if buffers[slot].width > 1 and offset.terms.get(axis, 0) > 0:
            unit, rest = divmod(buffers[slot].width, offset.terms[axis])
            return unit if unit and not rest and axis.size % unit == 0 else 1
    return 1


def _widened(store: Store, axis: Axis, wide: Axis) -> Store:
    def change(index: Index) -> Index:
        return moved(index, axis, wide.index, widened)

    def widened(root: Expr) -> Expr:
        return expr.rewrite(root, lambda leaf: expr.map_indices(leaf, change))

    write = store.write
    axes = tuple(wide if each == axis else each for each in write.axes)
    return replace(
        store,
        write=Write(write.buffer, axes, change(write.offset), widened(write.value)),
        conditions=tuple(map(change, store.conditions)),
    )

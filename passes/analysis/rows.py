"""Whether a write keeps to its rows: each row of it reads that same row of the batch, or none."""

from __future__ import annotations

from collections.abc import Mapping

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.expr import Load, Write
from opt_fuse.dialects_ext.expr.index import Axis
from opt_fuse.dialects_ext.expr.ranges import lies_in
from opt_fuse.passes.analysis.normal_form import reindex
from opt_fuse.passes.analysis.overlap import as_load


def by_rows(write: Write, rows: int, pitches: Mapping[int, int]) -> Write | None:
    """The write with the row as its first axis, or None unless it is proven to keep to its rows.

    `pitches` has the bytes from one row to the next, for each buffer that holds the batch. A
    scatter must go to another.
    """
    if not write.axes or (write.buffer in pitches) == bool(write.scatter):
        return None
    leading = write.leading_axis
    per_row, uneven = divmod(leading.size, rows)
    if uneven:
        return None
    row, inside = Axis("row", rows), Axis("inside", per_row)
    axes = [row, inside, *(axis for axis in write.axes if axis != leading)]
    split = reindex(write, axes, {leading: row.index * per_row + inside.index})

    def keeps_to_row(load: Load) -> bool:
        if load.buffer not in pitches:
            return True
        pitch, uneven = divmod(pitches[load.buffer], load.format.bytes)
        rest = load.offset - row.index * pitch
        return not uneven and row not in rest.grains and lies_in(rest, 0, pitch - 1, load.guards)

    loads = (node for node in expr.nodes([split.value]) if isinstance(node, Load))
    return split if keeps_to_row(as_load(split)) and all(map(keeps_to_row, loads)) else None

"""Which element of a write, if any, an access touches."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from opt_fuse.dialects_ext.expr import Load, Write
from opt_fuse.dialects_ext.expr.index import Axis, Index
from opt_fuse.dialects_ext.expr.ranges import Conditions, divide, extent, undecided
from opt_fuse.dialects_ext.expr.tables import tidy
from opt_fuse.dialects_ext.numerics.formats import Format


@dataclass(frozen=True)
class Overlap:
    position: dict[Axis, Index]
    """The point of the write, wherever the conditions hold."""
    conditions: Conditions
    """When the access is inside the write. Empty if it always is."""


def locate(
    axes: Sequence[Axis], written: Index, offset: Index, facts: Conditions
) -> Overlap | None:
    """Solve `written == offset` for the axes. None if they never meet."""
    low, high = extent(offset, facts)
    if high < written.bounds[0] or low > written.bounds[1]:
        return None
    rest, position, conditions = offset - written.constant, {}, []
    for axis in sorted(axes, key=lambda axis: -written.terms[axis]):
        digit, rest = divide(rest, written.terms[axis], facts)
        position[axis] = digit = tidy(digit)
        conditions += [digit, axis.size - 1 - digit]
    left = undecided([*conditions, rest, -rest], facts)
    return None if left is None else Overlap(position, left)


def byte_range(offset: Index, format: Format, facts: Conditions = ()) -> range:
    low, high = extent(offset, facts)
    return range(low * format.bytes, (high + 1) * format.bytes)


def ranges_meet(first: range, second: range) -> bool:
    return first.start < second.stop and second.start < first.stop


def as_load(write: Write) -> Load:
    """The elements that a write may store, as a load of them."""
    return Load(write.value.format, write.buffer, write.reach)


def may_overlap(write: Write, load: Load) -> bool:
    """Whether a load may touch a byte of a write, given that both are of one buffer."""
    if write.value.format.bytes == load.format.bytes and not write.scatter:
        return locate(write.axes, write.offset, load.offset, load.guards) is not None
    read = byte_range(load.offset, load.format, load.guards)
    return ranges_meet(byte_range(write.reach, write.value.format), read)


def covers(outer: Write, inner: Write) -> bool:
    """Whether one write replaces every element of another, given that both are of one buffer."""
    if outer.value.format.bytes != inner.value.format.bytes or outer.scatter:
        return False
    found = locate(outer.axes, outer.offset, inner.reach, ())
    return found is not None and not found.conditions


def box_of(parts: Sequence[Write], whole: Write) -> dict[Axis, range] | None:
    """The span of each axis of a write that some others replace, if they fill just that box."""
    found = [locate(whole.axes, whole.offset, part.offset, ()) for part in parts]
    positions = [each.position for each in found if each and not each.conditions]
    pairs = itertools.combinations(parts, 2)
    if len(positions) < len(parts) or any(may_overlap(a, as_load(b)) for a, b in pairs):
        return None
    box = {}
    for axis in whole.axes:
        lows, highs = zip(*(extent(each[axis], ()) for each in positions), strict=True)
        box[axis] = range(max(0, min(lows)), min(axis.size, max(highs) + 1))
    count = sum(math.prod(axis.size for axis in part.axes) for part in parts)
    return box if count == math.prod(map(len, box.values())) else None

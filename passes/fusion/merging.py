"""The writes of two groups as those of one, and when that cannot be."""

from __future__ import annotations

import math
from collections.abc import Sequence

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.expr import Expr, Load, Op, Write
from opt_fuse.dialects_ext.expr.index import Axis
from opt_fuse.dialects_ext.expr.ranges import lies_in
from opt_fuse.dialects_ext.numerics.scalar_ops import CHECKED
from opt_fuse.dialects_ext.refusals import cached_with_refusals
from opt_fuse.passes.analysis import boundaries
from opt_fuse.passes.analysis.normal_form import normalize, reindex
from opt_fuse.passes.analysis.overlap import as_load, box_of, covers, locate, may_overlap
from opt_fuse.passes.fusion.unfolding import unfold
from opt_fuse.passes.planning.gathers import without_gathers
from opt_fuse.passes.planning.schedule import check_indices, check_size, dots_in
from opt_fuse.passes.raising.reductions import simplify_reductions
from opt_fuse.passes.remarks import Reason

_MOST_BATCH_GROWTH = 16

DOT_FEEDS_DOT = Reason(
    "dot-feeds-dot",
    "One dot's result is an operand of the other, each of whose tiles needs whole rows of it.",
    "Nothing: two launches are the least for two dots in a row",
)
TANGLED_DOT = Reason(
    "tangled-dot",
    "The consumer's indices mix the rows and columns of a dot, so its result would have no tiles.",
    "Index the dot's result by row and column, and keep each group inside one row",
)
REINTERPRETED = Reason(
    "reinterpreted",
    "The consumer reads the producer's bytes as elements of another size.",
    "Store and load the intermediate as one type, and pack or unpack it with shifts",
)
OVERLAPPING_WRITES = Reason(
    "overlapping-writes",
    "The second kernel overwrites a part of what the first writes, and the rest is used later.",
    "Write the two results to separate buffers",
)
SCATTERED = Reason(
    "scattered",
    "The consumer reads what the producer scatters. Which elements that stores is data, so the "
    "consumer cannot compute them instead.",
    "Have the producer store its rows in order, and gather them in the consumer",
)
COMPUTED_INDEX = Reason(
    "computed-index",
    "A torch operator checks its indices. Were they computed in its kernel, the padding of a tile "
    "could fail that check.",
    "Compute the indices earlier, for all that use them",
)


@cached_with_refusals
def merge(
    first: tuple[Write, ...], second: tuple[Write, ...], needed: tuple[bool, ...]
) -> tuple[Write, ...]:
    """`first`, then `second`, over the same slots. `needed` says which of all are used later.

    Raises a `Refusal`.
    """
    later = [w for w, used in zip(second, needed[len(first) :], strict=True) if used]
    merged = expr.with_values(later, [forward(write.value, first) for write in later])
    check_indices(merged, [*first, *second])
    merged = [piece for write in merged for piece in unfold(normalize(write))]
    for write, used in zip(first, needed, strict=False):
        clashes = [w for w in later if w.buffer == write.buffer and may_overlap(w, as_load(write))]
        if used and not any(covers(other, write) for other in clashes):
            merged += _left_by(clashes, write) if clashes else [write]
    check_dots(merged)
    check_size(merged)
    if (count := _batch_size(merged)) > _MOST_BATCH_GROWTH * _batch_size([*first, *second]):
        raise TANGLED_DOT(f"the dot would fall apart into {count:,} small ones")
    return tuple(merged)


def _left_by(clashes: Sequence[Write], write: Write) -> list[Write]:
    """The rest of a product, one box of which is overwritten, as q and k are beside v."""
    is_plain = all(
        not it.scatter and it.value.format.bytes == write.value.format.bytes
        for it in (write, *clashes)
    )
    if not (is_plain and dots_in([write.value]) and (box := box_of(clashes, write))):
        raise OVERLAPPING_WRITES("the second overwrites only a part of the first's result")
    pieces, spans = [], {axis: range(axis.size) for axis in write.axes}
    for axis, inside in box.items():
        for span in filter(None, (range(inside.start), range(inside.stop, axis.size))):
            part = spans | {axis: span}
            axes = {old: Axis(old.name, len(part[old])) for old in write.axes}
            moved = {old: new.index + part[old].start for old, new in axes.items()}
            pieces.append(normalize(reindex(write, list(axes.values()), moved)))
        spans[axis] = inside
    return pieces


def check_dots(writes: Sequence[Write]) -> None:
    """No emitted kernel holds a dot of a dot, though an author's may."""
    if any(dots_in(dot.children) for dot in dots_in(write.value for write in writes)):
        raise DOT_FEEDS_DOT("the result of one dot is an operand of the other")


def _batch_size(writes: Sequence[Write]) -> int:
    """The most products that any dot stands for: an axis of both operands cannot be tiled."""
    dots = dots_in(without_gathers(write.value) for write in writes)
    shared = (
        [a for a in dot.grains if a in dot.lhs.grains and a in dot.rhs.grains] for dot in dots
    )
    return max((math.prod(axis.size for axis in axes) for axes in shared), default=1)


def forward(value: Expr, writes: Sequence[Write]) -> Expr:
    """Replace each load of what the writes stored by the value stored, rounding and all."""
    done: dict[Expr, Expr] = {}

    def visit(node: Expr) -> Expr:
        if node not in done:
            if isinstance(node, Load):
                done[node] = _stored(node, [w for w in writes if w.buffer == node.buffer])
            else:
                done[node] = expr.rebuild(node, [visit(child) for child in node.children])
            is_check = isinstance(node, Op) and node.name == CHECKED and done[node] is not node
            if is_check and not _is_loaded(done[node].children[0]):
                raise COMPUTED_INDEX("torch checks each index that the first computes")
        return done[node]

    forwarded = visit(value)
    return value if forwarded is value else simplify_reductions(forwarded)


def _is_loaded(index: Expr) -> bool:
    """Whether an index is sure to be 0 in the padding of a tile."""
    is_cast = isinstance(index, Op) and index.name in ("arith.extsi", "arith.extui", "arith.trunci")
    return _is_loaded(index.children[0]) if is_cast else isinstance(index, Load)


def _stored(load: Load, writes: Sequence[Write]) -> Expr:
    value: Expr = load
    writes = [write for write in writes if not write.scatter or may_overlap(write, load)]
    for write in writes:
        if write.scatter:
            raise SCATTERED("it reads what a scatter may write")
        if write.value.format.bytes != load.format.bytes:
            if may_overlap(write, load):
                raise REINTERPRETED(f"{write.value.format} elements are read back as {load.format}")
        elif overlap := locate(write.axes, write.offset, load.offset, load.guards):
            stored = boundaries.stored(expr.opaque(expr.substitute(write.value, overlap.position)))
            if stored.format is not load.format:
                stored = expr.op("tt.bitcast", [stored], load.format)
            whole = not overlap.conditions or (value is load and _leave_no_gap(writes, load))
            value = stored if whole else expr.select(expr.within(overlap.conditions), stored, value)
    return value


def _leave_no_gap(writes: Sequence[Write], load: Load) -> bool:
    """Whether the writes, which never overlap, leave no gap where the load reads."""
    low = min(write.offset.bounds[0] for write in writes)
    high = max(write.offset.bounds[1] for write in writes)
    count = sum(math.prod(axis.size for axis in write.axes) for write in writes)
    same_size = all(write.value.format.bytes == load.format.bytes for write in writes)
    return same_size and count == high - low + 1 and lies_in(load.offset, low, high, load.guards)

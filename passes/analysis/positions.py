"""What is known of an index that is data, without the data."""

from __future__ import annotations

from collections.abc import Sequence

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.expr import Const, Expr, Gather, Load, Op, Write
from opt_fuse.dialects_ext.numerics.formats import I1


def unbounded_buffers(writes: Sequence[Write]) -> set[int]:
    """The slots for which only the data says whether each index stays inside."""
    found = {write.buffer for write in writes if write.scatter and write.scatter.stride}
    for node in expr.nodes(write.value for write in writes):
        if isinstance(node, Gather) and not _stays_inside(node):
            found |= {each.buffer for each in expr.nodes([node.body]) if isinstance(each, Load)}
    return found


def _stays_inside(node: Gather) -> bool:
    low, high = span_of(node.position)
    return low >= 0 and high < node.axis.size


def span_of(value: Expr) -> tuple[int, int]:
    """Limits of a signed integer, by the ops that unpack a code. They hold in padding too."""
    half = 1 << value.format.bits - 1
    match value:
        case Const():
            return int(value.number), int(value.number)
        case Op(name="arith.extsi", operands=[narrow]) if narrow.format is not I1:
            return span_of(narrow)
        case Op(name="arith.extui", operands=[narrow]):
            low, high = span_of(narrow)
            return (low, high) if low >= 0 else (0, (1 << narrow.format.bits) - 1)
        case Op(name="arith.andi", operands=sides) if masks := [
            high for low, high in map(span_of, sides) if low >= 0
        ]:
            return 0, min(masks)
        case Op(name="arith.shrui", operands=[whole, Const() as count]) if (
            0 < count.bits < value.format.bits
        ):
            low, high = span_of(whole)
            return 0, (high if low >= 0 else 2 * half - 1) >> count.bits
        case Op(name="arith.minui", operands=[_, Const() as limit]) if limit.number >= 0:
            return 0, int(limit.number)
        case Op(name="arith.select", operands=[_, *sides]):
            lows, highs = zip(*map(span_of, sides), strict=True)
            return min(lows), max(highs)
    return -half, half - 1

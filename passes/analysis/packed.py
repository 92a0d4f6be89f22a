"""Finds the operands of a dot that are small integers, packed side by side in memory."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce

import numpy as np

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.expr import Const, Expr, Load, Op
from opt_fuse.dialects_ext.expr.group import Buffer
from opt_fuse.dialects_ext.expr.index import Axis
from opt_fuse.dialects_ext.expr.scalar_ir import evaluate_op
from opt_fuse.dialects_ext.expr.tables import Array
from opt_fuse.dialects_ext.numerics import scalar_ops
from opt_fuse.dialects_ext.numerics.formats import BF16, F16, F32, I8, I16, I32

WORD_BYTES = 4
_FIELD_BITS = (2, 4)
_FORMATS = (I8, I16, I32, F16, BF16, F32)


@dataclass(frozen=True)
class Packed:
    """A value that is exactly `(field ^ flip) - zero`, for one field of a loaded integer."""

    node: Expr
    word: Load
    """It holds `len(fields)` neighbouring positions of the axis."""
    fields: tuple[int, ...]
    """For each of those positions, which field it is, counted from the lowest."""
    flip: int
    zero: int

    @property
    def bits(self) -> int:
        return self.word.format.bits // len(self.fields)


@lru_cache(maxsize=1 << 10)
def packed_in(root: Expr, axis: Axis, buffers: tuple[Buffer, ...]) -> tuple[Packed, ...]:
    """The outermost such values in an operand, each with the widest word that holds it."""
    found, pending, seen = [], [root], set()
    while pending:
        node = pending.pop()
        if node not in seen and isinstance(node, Op) and axis in node.grains:
            seen.add(node)
            if packed := _as_packed(node, axis, buffers):
                found.append(packed)
            else:
                pending += node.operands
    return tuple(found)


def word_of(load: Load, axis: Axis, positions: int, buffers: Sequence[Buffer]) -> Load | None:
    """The aligned 32 bits that hold what a load reads for so many neighbours along an axis."""
    each = WORD_BYTES // load.format.bytes
    if not each or axis.size % positions or buffers[load.buffer].alignment < WORD_BYTES:
        return None
    run = Axis("run", axis.size // positions)
    parts = [expr.substitute(load, {axis: run.index * positions + n}) for n in range(positions)]
    if not isinstance(first := parts[0], Load):
        return None
    whole, rest = first.offset.split(each)
    offsets = (first.offset + n * each // positions for n in range(positions))
    neighbours = [Load(load.format, load.buffer, offset, first.guards) for offset in offsets]
    if rest.value != 0 or parts != neighbours:
        return None
    word = expr.substitute(
        Load(I32, load.buffer, whole, first.guards), {run: axis.index // positions}
    )
    return word if isinstance(word, Load) else None


def _as_packed(node: Op, axis: Axis, buffers: Sequence[Buffer]) -> Packed | None:
    loads = [each for each in expr.nodes([node]) if isinstance(each, Load)]
    if len(loads) != 1 or node.height or node.format not in _FORMATS:
        return None
    (load,), count = loads, loads[0].grains.get(axis, 0)
    if load.format.is_float or not count or load.format.bits / count not in _FIELD_BITS:
        return None
    if load.format.bytes > WORD_BYTES or axis.size % count:
        return None
    run, bits = Axis("run", axis.size // count), load.format.bits // count
    read = [_read(expr.substitute(node, {axis: run.index * count + n}), bits) for n in range(count)]
    fields = [each[0] for each in read if each]
    if len(set(fields)) < count or len(meanings := {each[1:] for each in read if each}) != 1:
        return None
    ((flip, zero),) = meanings
    if word := word_of(load, axis, I32.bits // bits, buffers):
        fields = [start + field for start in range(0, I32.bits // bits, count) for field in fields]
    return Packed(node, word or load, tuple(fields), flip, zero)


def _read(node: Expr, bits: int) -> tuple[int, int, int] | None:
    """The one field that a value depends on, and its flip and zero. Every code is tried."""
    nodes = list(expr.nodes([node]))
    if not all(map(_is_known, nodes)):
        return None
    used = _union(_sources(nodes)[node])
    field = (used.bit_length() - 1) // bits
    if not used or used & ~((1 << bits) - 1 << field * bits):
        return None
    codes, values = np.arange(1 << bits), dict[Expr, Array]()
    for each in nodes:
        if isinstance(each, Op):
            values[each] = evaluate_op(each, [values[operand] for operand in each.operands])
        elif isinstance(each, Const):
            values[each] = np.full(len(codes), each.array)
        else:
            values[each] = (codes << field * bits).astype(each.format.numpy)
    for flip in (0, 1 << bits - 1):
        for zero in range(1 << bits):
            expected = ((codes ^ flip) - zero).astype(node.format.numpy)
            is_exact = np.array_equal(expected.astype(np.float64), (codes ^ flip) - zero)
            if is_exact and expected.tobytes() == values[node].tobytes():
                return field, flip, zero
    return None


_MOVING = ("arith.shli", "arith.shrui", "arith.shrsi")
_EXACT = {
    *(f"arith.{name}" for name in ("extui", "extsi", "trunci", "andi", "ori", "xori", "select")),
    *(f"arith.{name}" for name in ("addi", "subi", "muli", "cmpi", "addf", "subf", "mulf")),
    *(f"arith.{name}" for name in ("sitofp", "uitofp", "extf", "truncf")),
    *("tt.bitcast", scalar_ops.STORED),
}
"""The ops that every GPU computes as the table of scalar ops does, on small numbers."""


def _is_known(node: Expr) -> bool:
    if isinstance(node, Op) and node.name in _MOVING:
        count = node.operands[1]
        return isinstance(count, Const) and count.bits < node.format.bits
    return isinstance(node, Const | Load) or (isinstance(node, Op) and node.name in _EXACT)


def _sources(nodes: Sequence[Expr]) -> dict[Expr, list[int]]:
    """For each bit of each node, lowest first, a mask of the loaded bits that can change it."""
    found: dict[Expr, list[int]] = {}
    for node in nodes:
        if isinstance(node, Op):
            found[node] = _through(node, [found[operand] for operand in node.operands])
        else:
            found[node] = [isinstance(node, Load) << bit for bit in range(node.format.bits)]
    return found


def _through(node: Op, operands: Sequence[list[int]]) -> list[int]:
    width, first, last = node.format.bits, operands[0], node.operands[-1]
    count = last.bits if isinstance(last, Const) else 0
    masks = [each.bits for each in node.operands if isinstance(each, Const)]
    match node.name:
        case "arith.extui" | "arith.trunci" | "tt.bitcast":
            return [*first, *[0] * width][:width]
        case "arith.extsi":
            return [*first, *first[-1:] * width][:width]
        case "arith.shli":
            return [*[0] * count, *first][:width]
        case "arith.shrui":
            return [*first[count:], *[0] * count]
        case "arith.shrsi":
            return [*first[count:], *first[-1:] * count]
        case "arith.andi" | "arith.ori" | "arith.xori":
            kept = masks[0] if masks and node.name == "arith.andi" else -1
            pairs = enumerate(zip(*operands, strict=True))
            return [one | other if kept >> bit & 1 else 0 for bit, (one, other) in pairs]
    return [_union(map(_union, operands))] * width


def _union(masks: Iterable[int]) -> int:
    return reduce(operator.or_, masks, 0)

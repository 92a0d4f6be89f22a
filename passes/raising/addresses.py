"""Addresses that depend on data: as sums of loaded terms, and then as a row of their buffer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.expr import Expr, Load, Variable
from opt_fuse.dialects_ext.expr.group import Buffer
from opt_fuse.dialects_ext.expr.index import Index, ceil_div
from opt_fuse.dialects_ext.expr.loaded import Loaded
from opt_fuse.dialects_ext.expr.ranges import Conditions, extent
from opt_fuse.dialects_ext.expr.tables import tidy
from opt_fuse.dialects_ext.numerics.formats import Format
from opt_fuse.passes.raising import integers
from opt_fuse.passes.raising.reasons import DATA_DEPENDENT, OUT_OF_BOUNDS


class _MayWrap(Loaded):
    """A term of a sum that the kernel computes in 32 bits."""


def require_loaded(value: Expr, what: str) -> None:
    """Raises a `Refusal` unless a new kernel can take `value` for data, as its author does."""
    nodes = list(expr.nodes([value]))
    if any(isinstance(node, Variable) for node in nodes):
        raise DATA_DEPENDENT(f"{what} depends on a variable")
    if not any(isinstance(node, Load) for node in nodes):
        raise DATA_DEPENDENT(f"{what} depends on approximate values")


def as_term(value: Expr) -> Index:
    require_loaded(value, "an address")
    half = 1 << value.format.bits - 1
    return Loaded(value, (-half, half - 1)).index


def observed(index: Index, bits: int, facts: Conditions) -> Index:
    """`integers.observed`. A sum with data is taken not to wrap, and is marked if it could."""
    if not index.has_data:
        return integers.observed(index, bits, facts)
    if bits == 64 or index.reach <= 1 << bits - 1:
        return index
    return index.map_atoms(
        lambda it: _MayWrap(it.value, it.bounds).index if isinstance(it, Loaded) else Index({it: 1})
    )


def linear_op(name: str, operands: Sequence[Index], bits: int, facts: Conditions) -> Index:
    """An op on integers of so many bits, some of which hold data. Raises a `Refusal`."""
    first, last = operands[0], operands[-1]
    match name.removeprefix("arith."):
        case "addi":
            return first + last
        case "subi":
            return first - last
        case "extsi" if bits >= 32:
            return observed(first, bits, facts)
        case "muli" if first.value is not None or last.value is not None:
            factor, other = (first, last) if first.value is not None else (last, first)
            return other * factor.wrapped(bits).constant
        case "shli" if last.value is not None and 0 <= last.value < bits:
            return first * (1 << last.constant)
    raise DATA_DEPENDENT(f"an address depends on '{name}' of data")


def is_sum_of_data(index: Index) -> bool:
    return not any(operand.has_data for atom in index.terms for operand in atom.operands)


@dataclass(frozen=True)
class Rows:
    """An offset as `row * stride + rest`. Only `0 <= row < count` can reach the buffer."""

    row: Expr
    count: int
    stride: int
    rest: Index
    is_whole: bool
    """Whether all those rows lie in the buffer, and apart from each other."""

    @staticmethod
    def of(
        offset: Index, buffer: Buffer, format: Format, facts: Conditions, flat: bool = False
    ) -> Rows:
        """With `flat`, each element is a row. Raises a `Refusal`."""
        if not is_sum_of_data(offset):
            raise DATA_DEPENDENT("which data an address depends on differs between lanes")
        data = {atom: c for atom, c in offset.terms.items() if isinstance(atom, Loaded)}
        # Modulo 2^32, at most one of the exact offset and the kernel's is then in the buffer.
        if buffer.bytes > 1 << 32 and any(isinstance(atom, _MayWrap) for atom in data):
            raise OUT_OF_BOUNDS("an i32 offset that depends on data cannot span its buffer")
        stride, elements = 1 if flat else math.gcd(*data.values()), buffer.bytes // format.bytes
        whole, rest = map(tidy, (offset - Index(dict(data.items()))).split(stride))
        low, high = extent(rest, facts)
        first, last = ceil_div(-high, stride), (elements - 1 - low) // stride
        if first > last:
            raise OUT_OF_BOUNDS("no loaded index could put an access inside its buffer")
        is_whole = first * stride + low >= 0 and last * stride + high < elements
        terms = [(atom.value, weight // stride) for atom, weight in data.items()]
        row = expr.weighted_sum(terms, whole - first)
        count, rest = last - first + 1, rest + first * stride
        return Rows(row, count, stride, rest, is_whole and high - low < stride)

"""A canonical form for the axes of a write, whatever tiles or flat indices it came from."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.expr import Dot, Write
from opt_fuse.dialects_ext.expr.index import (
    Axis,
    Index,
    Quotient,
    Remainder,
    join_digits,
    split_digits,
)
from opt_fuse.passes.analysis.shuffles import is_true_reduction, shuffles_in

_PACKED = 8
"""The most elements that share a word. So short an axis is better left inside its neighbour."""


def reindex(write: Write, axes: Sequence[Axis], mapping: dict[Axis, Index]) -> Write:
    """The same write over other axes, given each old axis that changes in terms of them."""
    value = expr.substitute(write.value, mapping)
    return Write(write.buffer, tuple(axes), write.offset.substitute(mapping), value)


def split_axis(write: Write, axis: Axis, inner_size: int) -> Write:
    outer = Axis(f"{axis.name}.0", axis.size // inner_size)
    inner = Axis(f"{axis.name}.1", inner_size)
    at = write.axes.index(axis)
    axes = (*write.axes[:at], outer, inner, *write.axes[at + 1 :])
    return reindex(write, axes, {axis: outer.index * inner_size + inner.index})


@lru_cache(maxsize=1 << 10)
def normalize(write: Write) -> Write:
    """Axes by falling stride, split just where the value treats their parts differently."""
    moving = [axis for axis in write.axes if axis.size > 1]
    axes = sorted(moving, key=lambda axis: -write.offset.terms[axis])
    offset = write.offset
    if write.scatter:
        offset = join_digits([axis.index for axis in axes], [axis.size for axis in axes])
    write = _join(Write(write.buffer, tuple(axes), offset, write.value), lambda *_: True)
    while cut := max(_cuts(write), key=lambda cut: (cut[1], cut[0]), default=None):
        write = split_axis(write, *cut)
    inside = expr.nodes([write.value] if write.value.height else [])
    reductions = [node for node in inside if is_true_reduction(node)]
    shuffled = bool(shuffles_in([write.value]))
    dots = [node for node in reductions if isinstance(node, Dot)]
    over_dots = [node for node in reductions if not set(dots).isdisjoint(expr.nodes(node.children))]
    deciding = [*over_dots, *(side for dot in dots for side in dot.children)] or reductions

    strides = write.scatter.offset.terms if write.scatter else {}

    def alike(outer: Axis, inner: Axis) -> bool:
        if outer in strides and inner in strides and strides[outer] != strides[inner] * inner.size:
            return False
        packed = inner.size <= _PACKED and inner.size & inner.size - 1 == 0
        same_role = all((outer in node.grains) == (inner in node.grains) for node in deciding)
        return same_role and (bool(dots) or packed or shuffled)

    return _join(write, alike)


def _join(write: Write, allowed: Callable[[Axis, Axis], bool]) -> Write:
    """Join neighbouring axes that are contiguous in memory, and name the axes by position."""
    strides = write.offset.terms
    runs = [[axis] for axis in write.axes[:1]]
    for outer, inner in itertools.pairwise(write.axes):
        if strides[outer] != strides[inner] * inner.size or not allowed(outer, inner):
            runs.append([])
        runs[-1].append(inner)
    axes, mapping = list[Axis](), dict[Axis, Index]()
    for position, run in enumerate(runs):
        axes.append(Axis(f"i{position}", strides[run[0]] * run[0].size // strides[run[-1]]))
        mapping |= dict(zip(run, split_digits(axes[-1].index, [a.size for a in run]), strict=True))
    return reindex(write, axes, {old: new for old, new in mapping.items() if new.atom != old})


def _cuts(write: Write) -> Iterator[tuple[Axis, int]]:
    """Each axis and divisor of its size by which the value takes the axis apart."""
    if write.value.is_affine:
        return
    indices = (index for node in expr.nodes([write.value]) for index in node.indices)
    for atom in (atom for index in indices for atom in index.atoms()):
        if isinstance(atom, Quotient | Remainder):
            size = atom.divisor if isinstance(atom, Quotient) else atom.modulus
            source = atom.inner.atom
            if isinstance(source, Quotient):
                size *= source.divisor
                source = source.inner.atom
            if isinstance(source, Axis) and source in write.axes and source.size % size == 0:
                yield source, size

"""A batch size that is unknown within a range, and the stores that it cuts short."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from opt_fuse.dialects_ext.expr.index import Atom, Axis, Index, Quotient, split_digits
from opt_fuse.dialects_ext.expr.ranges import Conditions
from opt_fuse.dialects_ext.expr.tables import Array, fits_int64, tidy


class Size(Axis):
    """Counts through some batch sizes."""

    def __init__(self, sizes: range) -> None:
        super().__init__("size", len(sizes))
        self.sizes = sizes

    @property
    def rows(self) -> Index:
        return self.index + self.sizes[0]

    def at_top(self, index: Index) -> Index:
        return index.substitute({self: Index.of(self.size - 1)})

    def separated(self, condition: Index) -> tuple[Array, Index] | None:
        """A condition as a number for each size, plus an index that is the same for all."""
        own = Index({atom: c for atom, c in condition.terms.items() if self in atom.grains})
        if own.grains.keys() - {self} or not fits_int64([condition]):
            return None
        numbers = own.evaluate({self: np.arange(self.size)})
        return np.broadcast_to(numbers, self.size), condition - own

    def is_weakest_at_top(self, condition: Index) -> bool:
        """Whether a condition that holds at any size is proven to hold at the top one."""
        if self not in condition.grains:
            return True
        parts = self.separated(condition)
        return parts is not None and bool((parts[0] <= parts[0][-1]).all())


def keeps_first_rows(
    size: Size, axes: Sequence[Axis], offset: Index, conditions: Conditions
) -> bool:
    """Prove that at each size, the conditions hold on just the first `size / top` of a box.

    The box is all that a store covers at the top size. Its axes are by falling stride.
    """
    run = list(axes[:1])
    for axis in axes[1:]:
        if offset.terms[run[-1]] != offset.terms[axis] * axis.size:
            break
        run.append(axis)
    count = Axis("count", math.prod(axis.size for axis in run))
    per_row, uneven = divmod(count.size, size.sizes[-1])
    if uneven:
        return False
    digits = dict(zip(run, split_digits(count.index, [axis.size for axis in run]), strict=True))
    ends, is_cut = np.array(size.sizes) * per_row, np.zeros(size.size, bool)
    for condition in conditions:
        if (parts := size.separated(condition)) is None:
            return False
        slack, rest = parts[0], tidy(parts[1].substitute(digits))
        if np.any(slack + _limits(rest, count, 0, ends - 1)[0] < 0):
            return False
        is_cut |= slack + _limits(rest, count, ends, count.size - 1)[1] < 0
    return bool(is_cut[:-1].all())


def _limits(index: Index, axis: Axis, first: Array | int, last: Array | int) -> tuple[Array, Array]:
    """`Index.bounds`, for many ranges of one axis at once."""

    def of_atom(atom: Atom) -> tuple[Array | int, Array | int]:
        if isinstance(atom, Quotient):
            low, high = _limits(atom.inner, axis, first, last)
            return low // atom.divisor, high // atom.divisor
        return (first, last) if atom == axis else atom.bounds

    low = high = np.array(index.constant, np.int64)
    for atom, coefficient in index.terms.items():
        one, other = (coefficient * end for end in of_atom(atom))
        low, high = low + np.minimum(one, other), high + np.maximum(one, other)
    return low, high

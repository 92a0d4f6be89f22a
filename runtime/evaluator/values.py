"""An SSA value in every program of a batch at once.

Programs that are known to hold the same value share one row of its array. So a tile that a whole
row of programs loads and quantizes is computed once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opt_fuse.dialects_ext.numerics.conversions import Array
from opt_fuse.runtime.evaluator.memory import Memory

CAUSE = np.uint16
"""The type of a poison array: 0 in a defined lane, else the number of what made it undefined."""


class Sharing:
    """Which row of a value's array each program of a batch reads."""

    def __init__(self, row_of: Array, known: dict[bytes, Sharing]) -> None:
        self.row_of = row_of
        _, self.first_program, self.sizes = np.unique(row_of, return_index=True, return_counts=True)
        self._known = known
        self._joints: dict[Sharing, Sharing] = {}

    @staticmethod
    def unshared(programs: int) -> Sharing:
        sharing = Sharing(np.arange(programs), {})
        sharing._known[sharing.row_of.tobytes()] = sharing
        return sharing

    def by_key(self, keys: Array) -> Sharing:
        """The sharing in which programs with equal keys share. Equal sharings are one object."""
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        row_of = np.argsort(np.argsort(first))[inverse]
        if (name := row_of.tobytes()) not in self._known:
            self._known[name] = Sharing(row_of, self._known)
        return self._known[name]

    def joint(self, other: Sharing) -> Sharing:
        """The sharing of a value that is computed from values with these two."""
        if other not in self._joints:
            self._joints[other] = self.by_key(self.row_of * len(other.sizes) + other.row_of)
        return self._joints[other]


@dataclass(slots=True)
class Value:
    """`data` has an axis of rows, then the tensor's axes. Any axis may be 1 and broadcast."""

    data: Array
    sharing: Sharing | None = None
    """None where all programs share one row."""
    poison: Array | None = None
    """Of the shape of `data`, or None where every lane is defined."""
    memory: Memory | None = None
    """What these pointers were derived from, where that is one known buffer."""

    @staticmethod
    def of(number: Any, dtype: Any) -> Value:
        return Value(np.array([number], dtype))

    def rearranged(self, move: Callable[[Array], Array]) -> Value:
        """The same lanes in other places."""
        poison = None if self.poison is None else move(self.poison)
        return Value(move(self.data), self.sharing, poison, self.memory)

    def holding(self, data: Array) -> Value:
        """Other numbers in the same lanes, undefined where these are."""
        return Value(data, self.sharing, self.poison)

    def spread(self, shape: tuple[int, ...]) -> Value:
        """With the tensor's axes at their full size."""
        if self.data.shape[1:] == shape:
            return self
        return self.with_rank(len(shape)).rearranged(
            lambda array: np.broadcast_to(array, (len(array), *shape))
        )

    def with_rank(self, rank: int) -> Value:
        """A scalar as a tensor of that rank, and a tensor as it is."""
        missing = max(rank + 1 - self.data.ndim, 0)
        return self.rearranged(lambda array: array[(..., *[None] * missing)]) if missing else self

    def shared_as(self, sharing: Sharing | None) -> Value:
        """With the rows of a finer sharing. A single row stays, and broadcasts."""
        if self.sharing is None or sharing is None or self.sharing is sharing:
            return self
        rows = self.sharing.row_of[sharing.first_program]
        moved = self.rearranged(lambda array: array[rows])
        moved.sharing = sharing
        return moved

    def deduplicated(self) -> Value:
        """An integer scalar with one row for each distinct number."""
        if self.sharing is None or self.poison is not None:
            return self
        if (self.data == self.data[0]).all():
            return Value(self.data[:1], memory=self.memory)
        if len(self.data) < 4 or len(set(self.data.tolist())) == len(self.data):
            return self
        numbers = self.data[self.sharing.row_of]
        sharing = self.sharing.by_key(numbers)
        return Value(numbers[sharing.first_program], sharing, memory=self.memory)


def align(values: Sequence[Value]) -> tuple[Sharing | None, Sequence[Value]]:
    """The values with rows and ranks that broadcast against each other, and their sharing."""
    sharing, rank, differ = None, values[0].data.ndim, False
    for value in values:
        if value.data.ndim != rank:
            rank, differ = max(rank, value.data.ndim), True
        if value.sharing is not None and value.sharing is not sharing:
            differ = differ or sharing is not None
            sharing = value.sharing if sharing is None else sharing.joint(value.sharing)
    if differ:
        values = [value.shared_as(sharing).with_rank(rank - 1) for value in values]
    return sharing, values


def with_same_rows(values: Sequence[Value]) -> list[Value]:
    """The values with one sharing, and a row for each of its rows."""
    sharing, values = align(values)
    rows = max(len(value.data) for value in values)
    return [_filled(value, (rows, *value.data.shape[1:]), sharing) for value in values]


def broadcast_together(values: Sequence[Value], shape: tuple[int, ...] = ()) -> list[Value]:
    """The values with one sharing and one shape, which is at least `shape`."""
    sharing, values = align([value.with_rank(len(shape)) for value in values])
    full = np.broadcast_shapes(*(value.data.shape for value in values), shape)
    return [_filled(value, full, sharing) for value in values]


def _filled(value: Value, shape: tuple[int, ...], sharing: Sharing | None) -> Value:
    if value.data.shape != shape:
        value = value.rearranged(lambda array: np.broadcast_to(array, shape))
    return Value(value.data, sharing, value.poison, value.memory)


def either_poison(poisons: Sequence[Array | None], shape: tuple[int, ...]) -> Array | None:
    """The poison of a value that is undefined wherever one of these is."""
    result = None
    for poison in poisons:
        if poison is not None:
            result = poison if result is None else np.maximum(result, poison)
    return np.broadcast_to(result, shape) if result is not None and result.any() else None


def poison_or_zeros(value: Value) -> Array:
    return np.zeros(value.data.shape, CAUSE) if value.poison is None else value.poison


def lanewise(function: Callable[..., Array], *values: Value) -> Value:
    """Apply a function whose result is undefined wherever an operand is."""
    sharing, operands = align(values)
    data = function(*[operand.data for operand in operands])
    return Value(data, sharing, either_poison([operand.poison for operand in operands], data.shape))


def select(condition: Value, if_true: Value, if_false: Value) -> Value:
    """Only the chosen lane can make the result undefined."""
    sharing, (condition, if_true, if_false) = align([condition, if_true, if_false])
    data = np.where(condition.data, if_true.data, if_false.data)
    chosen = None
    if if_true.poison is not None or if_false.poison is not None:
        chosen = np.where(condition.data, poison_or_zeros(if_true), poison_or_zeros(if_false))
    poison = either_poison([chosen, condition.poison], data.shape)
    return Value(data, sharing, poison, common_memory([if_true, if_false]))


def common_memory(values: Sequence[Value]) -> Memory | None:
    first = values[0].memory
    return first if all(value.memory is first for value in values) else None


def combined(function: Callable[[list[Array]], Array], values: Sequence[Value]) -> Value:
    """Lay the lanes of several values of one shape out as one value."""
    poison = None
    if any(value.poison is not None for value in values):
        poison = function([poison_or_zeros(value) for value in values])
    data = function([value.data for value in values])
    return Value(data, values[0].sharing, poison, common_memory(values))

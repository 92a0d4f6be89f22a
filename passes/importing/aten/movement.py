"""Operators that copy, cast, join or make up elements. A view is no operator in a program."""

from __future__ import annotations

import math
from collections.abc import Sequence

from opt_fuse.passes.importing.aten.table import Call, imports
from opt_fuse.passes.importing.aten.values import (
    BOOL,
    INT64,
    Number,
    Operand,
    Value,
    apply,
    axis_of,
    broadcast,
    mapped,
    number,
    reshaped,
    where,
)
from opt_fuse.passes.importing.common.elements import F32_INTEGERS, INT32, NotImported
from opt_fuse.passes.importing.common.primitives import (
    Concatenate,
    Iota,
    Pad,
    Slice,
    at,
    position_in,
)

# The tensor that is written already has the type and the layout that `**placement` asks for.


@imports("_to_copy", "default")
@imports("clone", "default")
def _copy_of(call: Call, self: Value, **placement: object) -> Value:
    return self


@imports("copy", "default")
def _copy(call: Call, self: Value, src: Operand, non_blocking: bool = False) -> Value:
    return broadcast(call.cast(src, call.element), call.shape)


@imports("fill", "Scalar Tensor")
@imports("full", "default")
@imports("full_like", "default")
def _full(call: Call, like: object, value: Operand, **placement: object) -> Value:
    return broadcast(call.cast(value, call.element), call.shape)


@imports("new_full", "default")
def _new_full(call: Call, like: Value, size: object, value: Number, **placement: object) -> Value:
    return _full(call, like, value)


@imports("scalar_tensor", "default")
def _scalar_tensor(call: Call, value: Number, **placement: object) -> Value:
    return _full(call, None, value)


@imports("arange", "default")
def _arange(call: Call, end: Number, **placement: object) -> Value:
    return _arange_from(call, 0, end)


@imports("arange", "start start_step")
def _arange_from(
    call: Call, start: Number, end: Number, step: Number = 1, **placement: object
) -> Value:
    """Of whole numbers that f32 holds, since each device adds up other steps in its own way."""
    numbers = start, end, step
    if call.element == BOOL or any(abs(n) > F32_INTEGERS // 2 or n % 1 for n in numbers):
        raise NotImported("its numbers are not small integers")
    if call.element.bits < 32 and not call.element.holds(INT32):
        limit = 2 << (call.element.host.mantissa_bits or 5)
        if max(abs(start), abs(end)) > limit or (min(numbers) < 0 and not call.element.signed):
            raise NotImported(f"{call.element.host.torch_name} does not hold all of its numbers")
    return apply(Iota(0), [], INT32, call.shape) * int(step) + int(start)


@imports("cat")
def _cat(call: Call, tensors: Sequence[Value], dim: int = 0) -> Value:
    parts = [part for part in tensors if part.tensor.size]
    if len({part.element for part in tensors}) > 1:
        common = call.common_type(*tensors)
        parts = [call.cast(part, common) for part in parts]
    axis, shape = axis_of(dim, parts[0]), list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return apply(Concatenate(axis), parts, parts[0].element, shape)


@imports("stack")
def _stack(call: Call, tensors: Sequence[Value], dim: int = 0) -> Value:
    axis = dim % (len(tensors[0].shape) + 1)
    parts = [reshaped(each, (*each.shape[:axis], 1, *each.shape[axis:])) for each in tensors]
    return _cat(call, parts, axis)


@imports("constant_pad_nd", "default")
def _pad(call: Call, self: Value, pad: Sequence[int], value: Number = 0) -> Value:
    before = [0] * (len(self.shape) - len(pad) // 2) + list(pad[::2][::-1])
    filler = number(value, self.element)
    return apply(Pad(tuple(before)), [self, filler], self.element, call.shape)


@imports("flip", "default")
def _flip(call: Call, self: Value, dims: Sequence[int]) -> Value:
    axes = {axis_of(dim, self) for dim in dims}
    starts = tuple(size - 1 if axis in axes else 0 for axis, size in enumerate(self.shape))
    strides = tuple(-1 if axis in axes else 1 for axis in range(len(self.shape)))
    return apply(Slice(starts, strides), [self], self.element, self.shape)


@imports("roll", "default")
def _roll(call: Call, self: Value, shifts: Sequence[int], dims: Sequence[int] = ()) -> Value:
    value = self if dims else reshaped(self, [self.tensor.size])
    position = position_in(value.shape)
    for shift, dim in zip(shifts, dims or [0], strict=True):
        axis = axis_of(dim, value)
        position[axis] = (position[axis] + -shift % value.shape[axis]) % value.shape[axis]
    return reshaped(Value(value.tensor, at(value.expression, value.shape, position)), self.shape)


@imports("repeat", "default")
def _repeat(call: Call, self: Value, repeats: Sequence[int]) -> Value:
    shape = (1,) * (len(repeats) - len(self.shape)) + self.shape
    apart = reshaped(self, [each for size in shape for each in (1, size)])
    tiled = broadcast(apart, [each for pair in zip(repeats, shape, strict=True) for each in pair])
    return reshaped(tiled, list(map(math.prod, zip(repeats, shape, strict=True))))


def _above_diagonal(value: Value) -> Value:
    rank = len(value.shape)
    rows, columns = (apply(Iota(axis), [], INT64, value.shape) for axis in (rank - 2, rank - 1))
    return columns - rows


@imports("tril")
def _tril(call: Call, self: Value, diagonal: int = 0) -> Value:
    return where(mapped("le", _above_diagonal(self), diagonal), self, 0)


@imports("triu")
def _triu(call: Call, self: Value, diagonal: int = 0) -> Value:
    return where(mapped("ge", _above_diagonal(self), diagonal), self, 0)

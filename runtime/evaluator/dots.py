"""Matrix products. Integer ones are exact; float ones sum in f64 and round once."""

from __future__ import annotations

import numpy as np

from opt_fuse.dialects_ext.numerics.conversions import Array, as_f64, round_float, unsigned, wrap
from opt_fuse.dialects_ext.numerics.formats import BF16, E2M1, E8M0, F16, I8
from opt_fuse.runtime.evaluator.batch import Batch
from opt_fuse.runtime.evaluator.code import Handler, Step, Type, handles
from opt_fuse.runtime.evaluator.values import (
    Value,
    align,
    either_poison,
    lanewise,
    poison_or_zeros,
)

_INSTRUCTION_DEPTH = 32
"""How many int8 products NVIDIA's matrix instruction adds before it saturates."""


@handles("tt.dot")
def _dot(step: Step) -> Handler:
    left_type, right_type, _ = step.operand_types
    if left_type.format.is_float:
        convert = as_f64
    else:
        # BLAS is many times faster than integer loops, and exact while every sum fits the mantissa.
        largest_sum = left_type.shape[-1] << (2 * left_type.format.bits - 2)
        dtype = np.float32 if largest_sum <= 2**24 else float if largest_sum <= 2**53 else np.int64

        def convert(values: Array) -> Array:
            return values.astype(dtype)

    def run(batch: Batch, left: Value, right: Value, accumulator: Value) -> Value:
        left, right = left.spread(left_type.shape), right.spread(right_type.shape)
        left, right = left.holding(convert(left.data)), right.holding(convert(right.data))
        if saturates and np.abs(accumulator.data, dtype=np.int64).max() + (depth << 14) >= 1 << 31:
            for start in range(0, depth, _INSTRUCTION_DEPTH):
                parts = _terms_from(start, left), _swapped(_terms_from(start, _swapped(right)))
                accumulator = _accumulate(step.type, *parts, accumulator, saturates=True)
            return accumulator
        return _accumulate(step.type, left, right, accumulator)

    depth, saturates = left_type.shape[-1], _saturates(step)
    return run


def _saturates(step: Step) -> bool:
    left, rows = step.operand_types[0], step.deviations.wrapping_dot_rows
    wraps = rows and len(left.shape) == 2 and left.shape[0] % rows == 0
    return left.format is I8 and step.deviations.saturates_int8_dots and not wraps


def _terms_from(start: int, value: Value) -> Value:
    return value.rearranged(lambda array: array[..., start : start + _INSTRUCTION_DEPTH])


def _accumulate(
    result: Type, left: Value, right: Value, accumulator: Value, saturates: bool = False
) -> Value:
    sharing, (left, right) = align([left, right])
    data = np.matmul(left.data, right.data)
    poisons = [
        _poisoned_rows(left, right, result),
        _transposed(_poisoned_rows(_swapped(right), _swapped(left), result)),
    ]
    product = Value(data, sharing, either_poison(poisons, data.shape))
    if result.format.is_float:
        return lanewise(
            lambda x, y: round_float(x + as_f64(y), result.format), product, accumulator
        )
    if saturates:
        limits = -(1 << 31), (1 << 31) - 1
        return lanewise(
            lambda x, y: np.clip(x.astype(np.int64) + y, *limits).astype(np.int32),
            product,
            accumulator,
        )
    return lanewise(lambda x, y: wrap(x.astype(np.int64), result.format) + y, product, accumulator)


def _swapped(value: Value) -> Value:
    return value.rearranged(lambda array: array.swapaxes(-1, -2))


def _transposed(array: Array | None) -> Array | None:
    return None if array is None else array.swapaxes(-1, -2)


def _poisoned_rows(left: Value, right: Value, result: Type) -> Array | None:
    """An undefined float may be NaN, but an undefined integer times zero is zero."""
    if left.poison is None:
        return None
    causes: Array = left.poison.max(axis=-1, keepdims=True)
    if result.format.is_float:
        return causes
    counts = (right.data != 0) | (poison_or_zeros(right) != 0)
    reached = np.matmul((left.poison != 0).astype(np.float32), counts.astype(np.float32))
    return np.asarray(causes * (reached > 0))


@handles("tt.dot_scaled")
def _scaled_dot(step: Step) -> Handler:
    attributes = step.attributes
    present = attributes["operandSegmentSizes"][3:]
    elements = [attributes[name].format for name in ("a_elem_type", "b_elem_type")]
    is_narrow = all(each.bits <= 8 for each in elements)
    is_native = is_narrow and step.deviations.scales_narrow_elements
    common = F16 if F16 in elements else BF16

    def scaled(values: Array, scales: Array) -> Array:
        product: Array = values * scales
        if step.deviations.scales_in_16_bits and not is_native:
            return as_f64(round_float(product, common))
        return product

    def operand(value: Value, scale: Value | None, side: int) -> Value:
        """With K as the last axis, on both sides."""
        element = elements[side]
        value = _swapped(value) if side else value
        if element is E2M1:
            along_k = attributes.get(("lhs_k_pack", "rhs_k_pack")[side], True)
            value = _nibbles(value) if along_k else _swapped(_nibbles(_swapped(value)))
        value = value.holding(as_f64(value.data.view(element.numpy)))
        if scale is None:
            return value
        if scale.data.dtype == np.int8:
            scale = scale.holding(scale.data.view(E8M0.numpy))
        group = value.data.shape[-1] // scale.data.shape[-1]
        scale = scale.holding(as_f64(scale.data)).rearranged(lambda x: x.repeat(group, -1))
        return lanewise(scaled, value, scale)

    def run(batch: Batch, *values: Value) -> Value:
        left, right, accumulator, *scales = (
            value.spread(type_.shape)
            for value, type_ in zip(values, step.operand_types, strict=True)
        )
        left = operand(left, scales[0] if present[0] else None, 0)
        right = operand(right, scales[-1] if present[1] else None, 1)
        return _accumulate(step.type, left, _swapped(right), accumulator)

    return run


def _nibbles(value: Value) -> Value:
    """Two lanes for each byte of the last axis, the low nibble first."""
    doubled = value.rearranged(lambda array: array.repeat(2, -1))
    shifts = np.tile(np.array([0, 4], np.uint8), value.data.shape[-1])
    return doubled.holding((unsigned(doubled.data) >> shifts) & 15)

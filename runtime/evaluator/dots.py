"""Matrix products. Integer ones are exact; float ones sum in f64 and round once."""

from __future__ import annotations

import numpy as np

from opt_fuse.dialects_ext.numerics.conversions import Array, as_f64, round_float, unsigned, wrap
from opt_fuse.dialects_ext.numerics.formats import BF16, E2M1, E8M0, F16, I8
from opt_fuse.runtime.evaluator.batch import Batch
from opt_fuse.runtime.evaluator.code import Handler, Instruction, Type, handles, runs
from opt_fuse.runtime.evaluator.values import Value, align, either_poison, lanewise, poison_or_zeros

_INSTRUCTION_DEPTH = 32
"""How many int8 products NVIDIA's matrix instruction adds before it saturates."""


@runs("tt.dot")
def _dot(inst: Instruction, batch: Batch, left: Value, right: Value, start: Value) -> Value:
    left_type, right_type, _ = inst.operand_types
    left, right = left.spread(left_type.shape), right.spread(right_type.shape)
    left, right = (side.holding(_widened(side.data, left_type)) for side in (left, right))
    depth, total = left_type.shape[-1], start
    if not _saturates(inst) or np.abs(start.data, dtype=np.int64).max() + (depth << 14) < 1 << 31:
        return _accumulate(inst.type, left, right, start)
    for first in range(0, depth, _INSTRUCTION_DEPTH):
        parts = _terms_from(first, left), _swapped(_terms_from(first, _swapped(right)))
        total = _accumulate(inst.type, *parts, total, saturates=True)
    return total


def _widened(values: Array, left: Type) -> Array:
    """An operand in the type that its products are summed in."""
    if left.format.is_float:
        return as_f64(values)
    # BLAS is many times faster than integer loops, and exact while every sum fits the mantissa.
    largest = left.shape[-1] << (2 * left.format.bits - 2)
    dtype = np.float32 if largest <= 2**24 else float if largest <= 2**53 else np.int64
    return values.astype(dtype)


def _saturates(inst: Instruction) -> bool:
    left, rows = inst.operand_types[0], inst.deviations.wrapping_dot_rows
    wraps = rows and len(left.shape) == 2 and left.shape[0] % rows == 0
    return left.format is I8 and inst.deviations.saturates_int8_dots and not wraps


def _terms_from(start: int, value: Value) -> Value:
    return value.rearranged(lambda array: array[..., start : start + _INSTRUCTION_DEPTH])


def _accumulate(
    result: Type, left: Value, right: Value, accumulator: Value, saturates: bool = False
) -> Value:
    sharing, (left, right) = align([left, right])
    data = np.matmul(left.data, right.data)
    poisons = [_poisoned_rows(left, right, result)]
    if (columns := _poisoned_rows(_swapped(right), _swapped(left), result)) is not None:
        poisons.append(columns.swapaxes(-1, -2))
    product = Value(data, sharing, either_poison(poisons, data.shape))

    def add(x: Array, y: Array) -> Array:
        if result.format.is_float:
            return round_float(x + as_f64(y), result.format)
        if saturates:
            return np.clip(x.astype(np.int64) + y, -(1 << 31), (1 << 31) - 1).astype(np.int32)
        return np.asarray(wrap(x.astype(np.int64), result.format) + y)

    return lanewise(add, product, accumulator)


def _swapped(value: Value) -> Value:
    return value.rearranged(lambda array: array.swapaxes(-1, -2))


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
def _scaled_dot(inst: Instruction) -> Handler:
    attributes = inst.attributes
    present = attributes["operandSegmentSizes"][3:]
    elements = [attributes[name].format for name in ("a_elem_type", "b_elem_type")]
    is_narrow = all(each.bits <= 8 for each in elements)
    is_native = is_narrow and inst.deviations.scales_narrow_elements
    common = F16 if F16 in elements else BF16

    def scaled(values: Array, scales: Array) -> Array:
        product: Array = values * scales
        if inst.deviations.scales_in_16_bits and not is_native:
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
            for value, type_ in zip(values, inst.operand_types, strict=True)
        )
        left = operand(left, scales[0] if present[0] else None, 0)
        right = operand(right, scales[-1] if present[1] else None, 1)
        return _accumulate(inst.type, left, _swapped(right), accumulator)

    return run


def _nibbles(value: Value) -> Value:
    """Two lanes for each byte of the last axis, the low nibble first."""
    doubled = value.rearranged(lambda array: array.repeat(2, -1))
    shifts = np.tile(np.array([0, 4], np.uint8), value.data.shape[-1])
    return doubled.holding((unsigned(doubled.data) >> shifts) & 15)

"""Constants, program ids, and the ops that work lane by lane."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from opt_fuse.dialects_ext.numerics import scalar_ops
from opt_fuse.dialects_ext.numerics.conversions import Array, round_float, wrap
from opt_fuse.dialects_ext.numerics.formats import F32, I1, Format
from opt_fuse.runtime.evaluator.batch import Batch
from opt_fuse.runtime.evaluator.code import Handler, Instruction, handles, runs
from opt_fuse.runtime.evaluator.deviations import on_target
from opt_fuse.runtime.evaluator.errors import Unsupported
from opt_fuse.runtime.evaluator.values import Value, align, either_poison, lanewise, select

_ABSORBING = {"arith.andi": 0, "arith.muli": 0, "arith.ori": -1}
"""A defined operand with this value decides the result, whatever the other holds."""


def number_as(number: float, format_: Format) -> Array:
    if format_.is_float:
        return round_float(np.array([number], np.float64), format_)
    return wrap(np.array([int(number) % 2**64], np.uint64), format_)


@handles("arith.constant")
def _constant(inst: Instruction) -> Handler:
    literal, type_ = inst.attributes["value"], inst.type
    if not type_.shape:
        value = Value(number_as(literal, type_.format))
    elif literal.is_splat:
        value = Value(number_as(literal.get_splat_value().value, type_.format))
    elif type_.format.is_numpy_builtin:
        value = Value(np.array(literal).astype(type_.format.numpy).reshape(1, *type_.shape))
    else:
        raise Unsupported(f"a {type_.format} constant whose lanes differ")
    value = value.with_rank(len(type_.shape))
    return lambda batch: value


@runs("ub.poison")
def _poison(inst: Instruction, batch: Batch) -> Value | tuple[Value, ...]:
    rank = len(inst.type.shape)
    if inst.type.is_descriptor:
        return (Value.of(0, np.int64),) * (2 * rank + 2)
    poison = batch.launch.poison(np.ones(1, np.bool_), inst, "an undefined value")
    return Value(np.zeros(1, inst.type.held.numpy), None, poison).with_rank(rank)


@handles("tt.make_range")
def _range(inst: Instruction) -> Handler:
    value = Value(np.arange(inst.attributes["start"], inst.attributes["end"], dtype=np.int32)[None])
    return lambda batch: value


@runs("tt.get_program_id")
def _program_id(inst: Instruction, batch: Batch) -> Value:
    axis, grid = inst.attributes["axis"], batch.launch.grid
    ids = batch.programs // math.prod(grid[:axis]) % grid[axis]
    return Value(ids.astype(np.int32), batch.unshared).deduplicated()


@runs("tt.get_num_programs")
def _program_count(inst: Instruction, batch: Batch) -> Value:
    return Value.of(batch.launch.grid[inst.attributes["axis"]], np.int32)


@handles(*scalar_ops.SCALAR_OPS)
def _scalar_op(inst: Instruction) -> Handler:
    if inst.name == "arith.select":
        return _select
    if inst.type.is_pointer:  # A bitcast, which keeps the address.
        return lambda batch, pointer: pointer
    function = on_target(inst, scalar_ops.bind(inst.name, inst.attributes, inst.type.format))
    undefined = scalar_ops.SCALAR_OPS[inst.name].undefined
    what = "a shift by the width or more" if "sh" in inst.name else "an integer division by zero"
    is_index = not inst.type.shape and not inst.type.format.is_float
    is_approximate = inst.name == "arith.divf" and inst.type.format is F32

    def run(batch: Batch, *values: Value) -> Value:
        sharing, operands = align(values)
        data = function(*[operand.data for operand in operands])
        if is_approximate and batch.launch.divide_error:
            data = _off_by(batch.launch.divide_error, data, operands)
        poisons = [operand.poison for operand in operands if operand.poison is not None]
        if poisons and inst.name in _ABSORBING:
            poisons = [poison * ~_decided(inst, operands) for poison in poisons]
        if undefined is not None:
            lanes = undefined(operands[0].data, operands[1].data)
            if (poison := batch.launch.poison(lanes, inst, what)) is not None:
                poisons.append(poison)
        result = Value(data, sharing, either_poison(poisons, data.shape) if poisons else None)
        return result.deduplicated() if is_index and data.ndim == 1 else result

    return run


def _select(batch: Batch, condition: Value, if_true: Value, if_false: Value) -> object:
    if isinstance(if_true, tuple):  # A descriptor is a tuple of values.
        return tuple(select(condition, *pair) for pair in zip(if_true, if_false, strict=True))
    result = select(condition, if_true, if_false)
    is_index = result.data.ndim == 1 and result.data.dtype.kind in "ib"
    return result.deduplicated() if is_index else result


def _decided(inst: Instruction, operands: Sequence[Value]) -> Array:
    absorbing = _ABSORBING[inst.name]
    target = bool(absorbing) if inst.type.format is I1 else absorbing
    left, right = (
        (operand.data == target) & (True if operand.poison is None else operand.poison == 0)
        for operand in operands
    )
    return np.asarray(left | right)


def _off_by(ulps: int, quotient: Array, operands: Sequence[Value]) -> Array:
    """Move the magnitude of each quotient that the hardware has to approximate."""
    bits = quotient.view(np.int32)
    magnitude = bits & 0x7FFFFFFF
    moved = np.clip(magnitude + np.int32(ulps), 0, 0x7F800000) | (bits ^ magnitude)
    dividend, divisor = (operand.data for operand in operands)
    ordinary = np.isfinite(dividend) & (dividend != 0) & np.isfinite(divisor) & (divisor != 0)
    return np.where(ordinary, moved, bits).view(np.float32)


@runs("tt.addptr")
def _add_pointer(inst: Instruction, batch: Batch, pointer: Value, offset: Value) -> Value:
    size = np.int64(inst.type.format.bytes)
    moved = lanewise(np.add, pointer, offset.holding(offset.data * size))
    moved.memory = pointer.memory
    return moved


@runs("tt.int_to_ptr", "tt.ptr_to_int")
def _address(inst: Instruction, batch: Batch, value: Value) -> Value:
    return value.holding(value.data)

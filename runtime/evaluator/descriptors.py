"""Tensor descriptors. One is a tuple of values: base, sizes, strides, and whether it pads NaN."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from opt_fuse.dialects_ext.attributes import DescriptorReduction, Padding
from opt_fuse.dialects_ext.numerics import scalar_ops
from opt_fuse.runtime.evaluator.accesses import load, store, update
from opt_fuse.runtime.evaluator.arithmetic import number_as
from opt_fuse.runtime.evaluator.batch import Batch
from opt_fuse.runtime.evaluator.code import Handler, Instruction, Type, handles, runs
from opt_fuse.runtime.evaluator.errors import Unsupported
from opt_fuse.runtime.evaluator.values import Value, lanewise, select

Fields = tuple[Value, ...]


@runs("tt.make_tensor_descriptor")
def _make(inst: Instruction, batch: Batch, base: Value, *layout: Value) -> Fields:
    pads_nan = Value.of(inst.attributes.get("padding") is Padding.NAN, np.int64)
    return base, *(value.holding(value.data.astype(np.int64)) for value in layout), pads_nan


def _block(
    type_: Type, fields: Fields, starts: Sequence[Value], shape: tuple[int, ...]
) -> tuple[Value, Value]:
    """The pointers of a block, and which are inside the tensor, in the shape of the op's tensor.

    A start that is a tensor lists the rows of a gather or a scatter.
    """
    rank = len(type_.shape)
    pointer, inside = fields[0], Value.of(True, np.bool_)
    for axis, start in enumerate(starts):
        size, stride = fields[1 + axis], fields[1 + rank + axis]
        lanes = np.arange(type_.shape[axis]).reshape(1, *[1] * axis, -1, *[1] * (rank - axis - 1))
        index = lanewise(np.add, start, Value(lanes))
        offset = lanewise(lambda i, by: i * by * type_.format.bytes, index, stride)
        pointer = lanewise(np.add, pointer, offset)
        inside = lanewise(lambda so_far, i, n: so_far & (i >= 0) & (i < n), inside, index, size)
    pointer.memory = fields[0].memory
    pointer = pointer.rearranged(lambda array: array.reshape(-1, *shape))
    return pointer, inside.rearranged(lambda array: array.reshape(-1, *shape))


@handles("tt.descriptor_load", "tt.descriptor_gather")
def _load(inst: Instruction) -> Handler:
    format_ = inst.type.format
    zero, nan = (Value(number_as(x, format_)) for x in (0, np.nan if format_.is_float else 0))

    def run(batch: Batch, fields: Fields, *starts: Value) -> Value:
        pointer, inside = _block(inst.operand_types[0], fields, starts, inst.type.shape)
        padding = select(fields[-1].holding(fields[-1].data != 0), nan, zero)
        return load(inst, batch, pointer, inside, padding)

    return run


@runs("tt.descriptor_store", "tt.descriptor_scatter")
def _store(inst: Instruction, batch: Batch, fields: Fields, *operands: Value) -> None:
    position = 3 if inst.name == "tt.descriptor_scatter" else 1
    type_ = inst.operand_types[position]
    starts = list(operands)
    value = starts.pop(position - 1)
    pointer, inside = _block(inst.operand_types[0], fields, starts, type_.shape)
    store(batch, type_.format, pointer, value, inside)


_REDUCTIONS = {
    DescriptorReduction.ADD: ("addi", "addi", "addf"),
    DescriptorReduction.MIN: ("minsi", "minui", "minnumf"),
    DescriptorReduction.MAX: ("maxsi", "maxui", "maxnumf"),
    DescriptorReduction.AND: ("andi",) * 3,
    DescriptorReduction.OR: ("ori",) * 3,
    DescriptorReduction.XOR: ("xori",) * 3,
}
"""The op for signed, unsigned and float elements."""


@handles("tt.descriptor_reduce")
def _reduce(inst: Instruction) -> Handler:
    descriptor, type_ = inst.operand_types[:2]
    if inst.attributes["kind"] not in _REDUCTIONS:
        raise Unsupported("the evaluator cannot run a descriptor's increment or decrement")
    column = 2 if type_.format.is_float else int(descriptor.format is not type_.format)
    name = f"arith.{_REDUCTIONS[inst.attributes['kind']][column]}"
    combine = scalar_ops.bind(name, {}, type_.format)

    def run(batch: Batch, fields: Fields, value: Value, *starts: Value) -> None:
        pointer, inside = _block(descriptor, fields, starts, type_.shape)
        update(batch, type_.format, combine, pointer, [value], inside, type_.shape)

    return run

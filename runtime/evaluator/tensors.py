"""The ops that move lanes, and those that combine them along an axis."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from opt_fuse.runtime.evaluator.batch import Batch
from opt_fuse.runtime.evaluator.code import Instruction, runs
from opt_fuse.runtime.evaluator.control_flow import run_region
from opt_fuse.runtime.evaluator.values import (
    Value,
    broadcast_together,
    combined,
    either_poison,
    with_same_rows,
)


@runs("tt.splat")
def _splat(inst: Instruction, batch: Batch, value: Value) -> Value:
    return value.with_rank(len(inst.type.shape))


@runs("tt.broadcast")
def _broadcast(inst: Instruction, batch: Batch, value: Value) -> Value:
    return value


@runs("tt.expand_dims")
def _expand_dims(inst: Instruction, batch: Batch, value: Value) -> Value:
    index = (*[slice(None)] * (inst.attributes["axis"] + 1), None)
    return value.rearranged(lambda array: array[index])


@runs("tt.reshape", "tt.unsplat")
def _reshape(inst: Instruction, batch: Batch, value: Value) -> Value:
    source, shape = inst.operand_types[0].shape, inst.type.shape
    return value.spread(source).rearranged(lambda x: x.reshape(-1, *shape))


@runs("tt.trans")
def _transpose(inst: Instruction, batch: Batch, value: Value) -> Value:
    order = [0, *(axis + 1 for axis in inst.attributes["order"])]
    return value.rearranged(lambda array: array.transpose(order))


@runs("tt.join")
def _join(inst: Instruction, batch: Batch, *pair: Value) -> Value:
    return combined(lambda xs: np.stack(xs, -1), broadcast_together(pair))


@runs("tt.cat")
def _concatenate(inst: Instruction, batch: Batch, *pair: Value) -> Value:
    shape = inst.operand_types[0].shape
    return _concatenated([value.spread(shape) for value in pair], 1)


@runs("tt.split")
def _split(inst: Instruction, batch: Batch, value: Value) -> list[Value]:
    return [_part(value, value.data.ndim - 1, side) for side in (0, -1)]


@runs("tt.gather")
def _gather(inst: Instruction, batch: Batch, source: Value, indices: Value) -> Value:
    axis, shape = inst.attributes["axis"] + 1, inst.operand_types[0].shape
    indices = indices.spread(inst.type.shape)
    outside = (indices.data < 0) | (indices.data >= shape[axis - 1])
    invalid = batch.launch.poison(outside, inst, "a gather out of bounds")
    poison = either_poison([indices.poison, invalid], outside.shape)
    inside = Value(np.where(outside, 0, indices.data), indices.sharing, poison)
    source, inside = with_same_rows([source.spread(shape), inside])
    result = source.rearranged(lambda array: np.take_along_axis(array, inside.data, axis))
    result.poison = either_poison([result.poison, inside.poison], result.data.shape)
    return result


@runs("tt.histogram")
def _histogram(inst: Instruction, batch: Batch, values: Value, mask: Value | None = None) -> Value:
    (bins,) = inst.type.shape
    values, mask = broadcast_together(
        [values, mask or Value.of(True, np.bool_)], inst.operand_types[0].shape
    )
    rows = len(values.data)
    counted = mask.data & (values.data >= 0) & (values.data < bins)
    places = (values.data + np.arange(rows)[:, None] * bins)[counted]
    counts = np.bincount(places, minlength=rows * bins).reshape(rows, bins)
    masked = None if values.poison is None else values.poison * mask.data
    poisons = [None if p is None else p.max(1, keepdims=True) for p in (masked, mask.poison)]
    data = counts.astype(inst.type.format.numpy)
    return Value(data, values.sharing, either_poison(poisons, data.shape))


def _part(value: Value, axis: int, which: slice | int) -> Value:
    index = (*[slice(None)] * axis, which)
    return value.rearranged(lambda array: array[index])


def _parts(values: Sequence[Value], axis: int, which: slice | int) -> list[Value]:
    return [_part(value, axis, which) for value in values]


def _concatenated(values: Sequence[Value], axis: int) -> Value:
    return combined(lambda arrays: np.concatenate(arrays, axis), with_same_rows(values))


def _combine(batch: Batch, inst: Instruction, left: list[Value], right: list[Value]) -> list[Value]:
    """Run a combiner on whole tensors: its scalar ops take arrays of any rank."""
    results = run_region(batch, inst.regions[0], [*left, *right])
    return [result.spread(left[0].data.shape[1:]) for result in results]


@runs("tt.reduce")
def _reduce(inst: Instruction, batch: Batch, *operands: Value) -> list[Value]:
    """Combine neighbours pairwise. Triton's sizes are powers of two."""
    axis, shape = inst.attributes["axis"] + 1, inst.operand_types[0].shape
    values = [operand.spread(shape) for operand in operands]
    while values[0].data.shape[axis] > 1:
        even, odd = (_parts(values, axis, slice(start, None, 2)) for start in (0, 1))
        values = _combine(batch, inst, even, odd)
    return _parts(values, axis, 0)


@runs("tt.scan")
def _scan(inst: Instruction, batch: Batch, *operands: Value) -> list[Value]:
    """Each round combines a lane with the one at twice the previous distance."""
    axis, shape = inst.attributes["axis"] + 1, inst.type.shape
    direction = slice(None, None, -1 if inst.attributes["reverse"] else 1)
    values = _parts([operand.spread(shape) for operand in operands], axis, direction)
    distance = 1
    while distance < shape[axis - 1]:
        earlier = _parts(values, axis, slice(-distance))
        sums = _combine(batch, inst, earlier, _parts(values, axis, slice(distance, None)))
        done = _parts(values, axis, slice(distance))
        values = [_concatenated(pair, axis) for pair in zip(done, sums, strict=True)]
        distance *= 2
    return _parts(values, axis, direction)


@runs("tt.map_elementwise")
def _map(inst: Instruction, batch: Batch, *operands: Value) -> list[Value]:
    pack, shape = inst.attributes["pack"], inst.type.shape
    packs = [x.spread(shape).rearranged(lambda a: a.reshape(len(a), -1, pack)) for x in operands]
    lanes = [_part(value, 2, lane) for value in packs for lane in range(pack)]
    results = broadcast_together(
        run_region(batch, inst.regions[0], lanes), packs[0].data.shape[1:2]
    )
    return [
        combined(lambda xs: np.stack(xs, -1).reshape(-1, *shape), results[i : i + pack])
        for i in range(0, len(results), pack)
    ]

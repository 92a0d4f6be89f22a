"""The ops that move lanes, and those that combine them along an axis."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from opt_fuse.runtime.evaluator.batch import Batch
from opt_fuse.runtime.evaluator.code import Handler, Step, handles
from opt_fuse.runtime.evaluator.control_flow import run_region
from opt_fuse.runtime.evaluator.values import (
    Value,
    broadcast_together,
    combined,
    either_poison,
    with_same_rows,
)


@handles("tt.splat")
def _splat(step: Step) -> Handler:
    return lambda batch, value: value.with_rank(len(step.type.shape))


@handles("tt.broadcast")
def _broadcast(step: Step) -> Handler:
    return lambda batch, value: value


@handles("tt.expand_dims")
def _expand_dims(step: Step) -> Handler:
    index = (*[slice(None)] * (step.attributes["axis"] + 1), None)
    return lambda batch, value: value.rearranged(lambda array: array[index])


@handles("tt.reshape", "tt.unsplat")
def _reshape(step: Step) -> Handler:
    source, shape = step.operand_types[0].shape, step.type.shape
    return lambda batch, value: value.spread(source).rearranged(lambda x: x.reshape(-1, *shape))


@handles("tt.trans")
def _transpose(step: Step) -> Handler:
    order = [0, *(axis + 1 for axis in step.attributes["order"])]
    return lambda batch, value: value.rearranged(lambda array: array.transpose(order))


@handles("tt.join")
def _join(step: Step) -> Handler:
    return lambda batch, *pair: combined(lambda xs: np.stack(xs, -1), broadcast_together(pair))


@handles("tt.cat")
def _concatenate(step: Step) -> Handler:
    shape = step.operand_types[0].shape
    return lambda batch, *pair: _concatenated([value.spread(shape) for value in pair], 1)


@handles("tt.split")
def _split(step: Step) -> Handler:
    return lambda batch, value: [_part(value, value.data.ndim - 1, side) for side in (0, -1)]


@handles("tt.gather")
def _gather(step: Step) -> Handler:
    axis, shape = step.attributes["axis"] + 1, step.operand_types[0].shape

    def run(batch: Batch, source: Value, indices: Value) -> Value:
        indices = indices.spread(step.type.shape)
        outside = (indices.data < 0) | (indices.data >= shape[axis - 1])
        invalid = batch.launch.poison(outside, step, "a gather out of bounds")
        poison = either_poison([indices.poison, invalid], outside.shape)
        inside = Value(np.where(outside, 0, indices.data), indices.sharing, poison)
        source, inside = with_same_rows([source.spread(shape), inside])
        result = source.rearranged(lambda array: np.take_along_axis(array, inside.data, axis))
        result.poison = either_poison([result.poison, inside.poison], result.data.shape)
        return result

    return run


@handles("tt.histogram")
def _histogram(step: Step) -> Handler:
    (bins,) = step.type.shape

    def run(batch: Batch, values: Value, mask: Value | None = None) -> Value:
        values, mask = broadcast_together(
            [values, mask or Value.of(True, np.bool_)], step.operand_types[0].shape
        )
        rows = len(values.data)
        counted = mask.data & (values.data >= 0) & (values.data < bins)
        places = (values.data + np.arange(rows)[:, None] * bins)[counted]
        counts = np.bincount(places, minlength=rows * bins).reshape(rows, bins)
        masked = None if values.poison is None else values.poison * mask.data
        poisons = [None if p is None else p.max(1, keepdims=True) for p in (masked, mask.poison)]
        data = counts.astype(step.type.format.numpy)
        return Value(data, values.sharing, either_poison(poisons, data.shape))

    return run


def _part(value: Value, axis: int, which: slice | int) -> Value:
    index = (*[slice(None)] * axis, which)
    return value.rearranged(lambda array: array[index])


def _parts(values: Sequence[Value], axis: int, which: slice | int) -> list[Value]:
    return [_part(value, axis, which) for value in values]


def _concatenated(values: Sequence[Value], axis: int) -> Value:
    return combined(lambda arrays: np.concatenate(arrays, axis), with_same_rows(values))


def _combine(batch: Batch, step: Step, left: list[Value], right: list[Value]) -> list[Value]:
    """Run a combiner on whole tensors: its scalar ops take arrays of any rank."""
    results = run_region(batch, step.regions[0], [*left, *right])
    return [result.spread(left[0].data.shape[1:]) for result in results]


@handles("tt.reduce")
def _reduce(step: Step) -> Handler:
    """Combine neighbours pairwise. Triton's sizes are powers of two."""
    axis, shape = step.attributes["axis"] + 1, step.operand_types[0].shape

    def run(batch: Batch, *operands: Value) -> list[Value]:
        values = [operand.spread(shape) for operand in operands]
        while values[0].data.shape[axis] > 1:
            even, odd = (_parts(values, axis, slice(start, None, 2)) for start in (0, 1))
            values = _combine(batch, step, even, odd)
        return _parts(values, axis, 0)

    return run


@handles("tt.scan")
def _scan(step: Step) -> Handler:
    """Each round combines a lane with the one at twice the previous distance."""
    axis, shape = step.attributes["axis"] + 1, step.type.shape
    direction = slice(None, None, -1 if step.attributes["reverse"] else 1)

    def run(batch: Batch, *operands: Value) -> list[Value]:
        values = _parts([operand.spread(shape) for operand in operands], axis, direction)
        distance = 1
        while distance < shape[axis - 1]:
            earlier = _parts(values, axis, slice(-distance))
            sums = _combine(batch, step, earlier, _parts(values, axis, slice(distance, None)))
            done = _parts(values, axis, slice(distance))
            values = [_concatenated(pair, axis) for pair in zip(done, sums, strict=True)]
            distance *= 2
        return _parts(values, axis, direction)

    return run


@handles("tt.map_elementwise")
def _map(step: Step) -> Handler:
    pack, shape = step.attributes["pack"], step.type.shape

    def run(batch: Batch, *operands: Value) -> list[Value]:
        packs = [
            x.spread(shape).rearranged(lambda a: a.reshape(len(a), -1, pack)) for x in operands
        ]
        lanes = [_part(value, 2, lane) for value in packs for lane in range(pack)]
        results = broadcast_together(
            run_region(batch, step.regions[0], lanes), packs[0].data.shape[1:2]
        )
        return [
            combined(lambda xs: np.stack(xs, -1).reshape(-1, *shape), results[i : i + pack])
            for i in range(0, len(results), pack)
        ]

    return run

"""A stretch of a call in canonical form, so that two which do the same share a program."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from opt_fuse.dialects_ext.host import ALIGNMENT
from opt_fuse.frontends.aliasing import overlapping
from opt_fuse.frontends.capture.recorder import Recorder
from opt_fuse.frontends.capture.trace import (
    Buffer,
    DescriptorArgument,
    Ref,
    Trace,
    TracedCall,
    TracedData,
    TracedFill,
    TracedLaunch,
    TracedOp,
    Variable,
    operands,
)
from opt_fuse.support.nesting import leaves
from opt_fuse.targets.gpus import Gpu


class Segment:
    """Its inputs are the tensors that its ops use, and its outputs the buffers that outlive it.

    Both are in the order of their first use.
    """

    def __init__(self, recorded: Trace, outputs: Sequence[Buffer]) -> None:
        self._numbers: dict[Buffer, int] = {}
        steps = tuple(map(self._step, recorded.ops))
        for buffer in outputs:
            self._numbers.setdefault(buffer, len(self._numbers))
        given, kept = set(recorded.inputs), set(outputs)
        self.inputs = [each for each in self._numbers if each in given]
        self.outputs = [each for each in self._numbers if each in kept]
        results = tuple(each.extent for each in self.outputs)
        self.trace = dataclasses.replace(
            recorded,
            inputs=self.inputs,
            argument_count=len(self.inputs),
            result=results[0] if len(results) == 1 else results or None,
        )
        self.variables = self.trace.variables
        wholes = [each.whole for each in self.inputs]
        memory = tuple(
            (self._value(each.whole), each.whole.address % ALIGNMENT)
            if each in given
            else (self._value(each.extent), None)
            for each in list(self._numbers)
        )
        aliasing = overlapping([each.address for each in wholes], [each.bytes for each in wholes])
        self.key: Hashable = steps, memory, aliasing, recorded.is_batch_invariant, recorded.eager
        """Equal for two segments that do the same. It leaves out the values of the variables."""
        self.kept = tuple(self._numbers[each] for each in self.outputs)
        """With the key, equal for two segments if one program serves both."""

    def _step(self, op: TracedOp) -> Hashable:
        match op:
            case TracedLaunch():
                return op.text, op.grid, self._value(op.arguments), repr(op.options)
            case TracedFill():
                return "fill", self._value((op.destination, op.value))
            case TracedData():
                return "data", self._value(op.destination), op.data
            case TracedCall():
                return op.operator, self._value((op.args, [*op.kwargs.items()], op.results))

    def _value(self, value: Any) -> Any:
        kind = type(value)
        if kind is Ref:
            number = self._numbers.setdefault(value.buffer, len(self._numbers))
            offset = value.offset - value.buffer.whole.offset
            return number, offset, value.dtype, value.shape, value.strides
        if kind is int or kind is str:
            return value
        if kind is Variable:
            return kind
        if kind is DescriptorArgument:
            return self._value(value.base), value.padding, value.round_to_tf32
        if isinstance(value, tuple | list):
            return tuple(map(self._value, value))
        return kind, repr(value)  # Unlike the numbers themselves, this tells 0.0 from -0.0.


def returned_segment(recorder: Recorder, result: Any) -> Segment:
    """All that was recorded, for a function that keeps nothing but what it returns."""
    buffers = (ref.buffer for ref in leaves(recorder.refs(result), Ref))
    return Segment(recorder.trace, [each for each in buffers if each not in recorder.trace.inputs])


class LayerKeys(Recorder):
    """Records a call for the keys of its segments alone."""

    def __init__(self, gpu: Gpu, device: torch.device) -> None:
        super().__init__(gpu, device)
        self.cuts_layers = True
        self.keys: list[Hashable] = []

    def end_layer(self) -> None:
        self.keys.append(Segment(self.trace, ()).key)
        self.start_trace()


def launches_of(ops: Sequence[TracedOp]) -> list[Hashable]:
    """What the launches among some ops are, wherever their tensors lie."""

    def plain(value: Any) -> Any:
        value = getattr(value, "base", value)
        return (value.dtype, value.shape, value.strides) if isinstance(value, Ref) else repr(value)

    return [
        (
            op.text,
            op.grid,
            repr(op.options),
            *(plain(getattr(it, "value", it)) for it in op.arguments),
        )
        for op in ops
        if isinstance(op, TracedLaunch)
    ]


def likely_varying(trace: Trace) -> frozenset[int]:
    """The variables that are no size of their launch's tensors: seeds and positions, as a rule.

    A size may bound a mask, and then its launch fuses only if a pass may rely on it.
    """
    flags = []
    for op in trace.ops:
        if isinstance(op, TracedLaunch):
            refs = operands(op)
            sizes = {size for ref in refs for size in (*ref.shape, *ref.strides[:-1])}
            sizes |= {math.prod(ref.shape[:end]) for ref in refs for end in (-1, None)}
            flags += [it.value not in sizes for it in op.arguments if isinstance(it, Variable)]
    return frozenset(number for number, varies in enumerate(flags) if varies)

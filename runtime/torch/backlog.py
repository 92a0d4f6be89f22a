"""Run the ops of a recording after all, as the user called them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from opt_fuse.frontends.capture.recorder import tensors, written_by
from opt_fuse.frontends.capture.segments import Segment
from opt_fuse.frontends.capture.trace import (
    Buffer,
    CaptureError,
    Ref,
    Trace,
    TracedCall,
    TracedFill,
    TracedLaunch,
    TracedOp,
    operands,
)
from opt_fuse.frontends.torch_internals import result_slots, storage_id, use_count
from opt_fuse.runtime.torch.calls import copied_storage
from opt_fuse.runtime.torch.first_use import Observed


class Backlog:
    """Follows a trace and its allocations as they grow."""

    def __init__(
        self,
        trace: Trace,
        allocations: dict[int, Buffer],
        launch: Callable[[Any, Any, dict[str, Any], Any], Any],
    ) -> None:
        self._ops, self._allocations, self._launch = trace.ops, allocations, launch
        self.done = 0
        """How many of the ops have run."""
        self._prepared = 0
        self._snapshots: dict[int, torch.Tensor] = {}
        """The inputs' storages as they were before the first write."""
        self._missing: dict[Buffer, str] = {}
        """The results that an operator did not give as its meta kernel said."""

    def release_dropped(self) -> None:
        """Give back the memory of the buffers that only the trace still holds."""
        for buffer in self._allocations.values():
            is_dropped = use_count(buffer.storage) == 1 and not buffer.is_literal
            if is_dropped and not buffer.released_bytes and buffer.storage.resizable():
                buffer.released_bytes = buffer.size
                buffer.storage.resize_(0)

    def catch_up(self, observes: bool = False) -> None:
        """To observe is to keep what a check needs: the old inputs, and cleared buffers."""
        for buffer in list(self._allocations.values())[self._prepared :]:
            if buffer.released_bytes:
                buffer.storage.resize_(buffer.released_bytes)
                buffer.released_bytes = 0
            if observes and not buffer.is_literal:
                buffer.storage.fill_(0)
        self._prepared = len(self._allocations)
        # After an error the rest is dropped, since the original would have stopped there too.
        pending, self.done = self._ops[self.done :], len(self._ops)
        for op in pending:
            self._require([ref.buffer for ref in operands(op)] if self._missing else [])
            if observes:
                self._snapshot(written_by(op))
            self._perform(op)

    def require_held(self) -> None:
        """Raise if the call holds a result that it was not given."""
        self._require([each for each in self._missing if use_count(each.storage) > 1])

    def _require(self, buffers: Sequence[Buffer]) -> None:
        for buffer in buffers:
            if buffer in self._missing:
                raise CaptureError(self._missing[buffer], buffer.where)

    def observed(self, segment: Segment) -> Observed:
        after = [each.whole.real.tensor() for each in segment.inputs]
        before = [self._as_it_was(each) for each in after]
        return Observed(before, after, [each.extent.real.tensor() for each in segment.outputs])

    def _as_it_was(self, tensor: torch.Tensor) -> torch.Tensor:
        if (snapshot := self._snapshots.get(storage_id(tensor.untyped_storage()))) is None:
            return tensor
        start = snapshot.storage_offset() // tensor.itemsize + tensor.storage_offset()
        layout = start, tensor.shape, tensor.stride()
        return tensor.new_empty(0).set_(snapshot.untyped_storage(), *layout)

    def _snapshot(self, refs: Sequence[Ref]) -> None:
        for ref in refs:
            key = storage_id(ref.buffer.storage)
            if key not in self._allocations and key not in self._snapshots:
                self._snapshots[key] = copied_storage(ref.tensor())

    def _perform(self, op: TracedOp) -> None:
        match op:
            case TracedLaunch(source=(kernel, args, kwargs)):
                self._launch(kernel, tensors(args), tensors(kwargs), op.grid)
            case TracedFill():
                self._perform(op.source)
            case TracedCall():
                outputs = result_slots(op.operator(*tensors(op.args), **tensors(op.kwargs)))
                for ref, output in zip(op.results, outputs, strict=True):
                    if ref is not None:
                        self._receive(ref, output, op)

    def _receive(self, ref: Ref, output: torch.Tensor | None, op: TracedCall) -> None:
        if output is not None and output.shape == ref.shape and output.dtype == ref.dtype:
            ref.tensor().copy_(output)
        else:
            self._missing[ref.buffer] = f"{op.operator} and its meta kernel disagree on a result"

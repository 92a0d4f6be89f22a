"""Record a function's launches and torch operators instead of running them.

The function gets real tensors with the right layouts and no contents. If it then needs contents,
as `.item()` does, a recorder with a `Launcher` catches up on what it put off and runs the rest
as it comes. Either way the function is called once.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opt_fuse.dialects_ext.numerics.formats import FORMATS
from opt_fuse.frontends.capture import operators
from opt_fuse.frontends.capture.addresses import pointed_tensor
from opt_fuse.frontends.capture.launches import describe_launch, untraced
from opt_fuse.frontends.capture.pretend import DRIVER_PATCHES
from opt_fuse.frontends.capture.trace import (
    Buffer,
    CaptureError,
    Ref,
    Trace,
    TracedCall,
    TracedData,
    TracedFill,
    TracedLaunch,
    TracedOp,
    identity,
    is_plain_tensor,
    tensor_arguments,
    user_line,
)
from opt_fuse.frontends.torch_internals import no_function_modes, schema_of, storage_id, use_count
from opt_fuse.support.nesting import leaves, map_leaves
from opt_fuse.targets.gpus import Gpu
from opt_fuse.targets.triton_internals import CompileTimeAssertionFailure, TensorWrapper

_DTYPES = {getattr(torch, row.torch_name, None) for row in FORMATS.values()}
_MOVES = ("_to_copy", "copy_", "fill_", "index", "index_put_")
"""Operators that do the same with a literal on the host as with one on the device."""


@dataclass(frozen=True)
class Launcher:
    """How a recorder runs a launch after all."""

    run: Callable[[Any, Any, dict[str, Any], Any], Any]
    """Takes the kernel, its arguments and keywords, and the grid."""
    tunes: bool
    """Whether it is a device on which autotuners can time their configs."""
    is_strict: bool = False
    """Whether to raise at an obstacle all the same."""


class Recorder:
    """Records one call."""

    def __init__(self, gpu: Gpu, device: torch.device, launcher: Launcher | None = None) -> None:
        self.gpu = gpu
        self.device = device
        self.trace = Trace()
        self.obstacle: CaptureError | None = None
        """Why the call cannot be replayed. Recording stops there."""
        self.is_live = False
        """Whether the ops so far have run, and further ones run as they are recorded."""
        self.live_result: Any = None
        """What the function returned, if there was an obstacle."""
        self._tracks_gradients = torch.is_grad_enabled()
        self.input_tensors: list[torch.Tensor] = []
        """The tensor behind each of the trace's inputs."""
        self._launcher = launcher
        self._postponed: list[Callable[[], object]] = []
        self._allocations: dict[int, Buffer] = {}
        self._literals: set[int] = set()
        self._input_views: dict[tuple[Any, ...], Buffer] = {}
        self._arguments: dict[int, Buffer] = {}

    def begin(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """The function is about to be called with these."""
        arguments = tensor_arguments(args, kwargs)
        for tensor in arguments:
            self._arguments.setdefault(id(tensor), self._add_input(tensor))
        self.trace.argument_count = len(self.trace.inputs)
        self.refs(arguments)

    def raised(self) -> None:
        """The function raised, and its caller may rely on what it did before that."""
        if self._launcher is not None and self.obstacle is None:
            self.go_live()

    def returned(self, result: Any) -> None:
        """The function returned this, which goes to `trace.result`."""
        if self.obstacle is not None:
            self.unsupported("")  # Raises again if the function swallowed the error.
        else:
            self.trace.result = self.refs(result)
            if not all(self._is_here(ref.buffer.storage.device) for ref in self.trace.returned):
                self.unsupported(f"it returns a tensor that is not on {self.device}")
        self.live_result = None if self.obstacle is None else result

    def escaped(self) -> Buffer | None:
        """A buffer that the function allocated and kept, as a cache of packed weights would."""

        def held() -> Buffer | None:
            buffers = self._allocations.values()
            return next((each for each in buffers if use_count(each.storage) > 1), None)

        if held() is not None:
            gc.collect()
        return held()

    def go_live(self) -> None:
        self.is_live = True
        postponed, self._postponed = self._postponed, []
        with untraced():
            for action in postponed:
                action()

    def unsupported(self, what: str) -> None:
        """Give up on replaying: raise, or from here on just run the function."""
        self.obstacle = self.obstacle or CaptureError(what, user_line())
        if self._launcher is None or self._launcher.is_strict:
            raise self.obstacle
        self.go_live()

    def may_tune(self) -> bool:
        if self._launcher is not None and self._launcher.tunes:
            self.go_live()
            return True
        return False

    def launch(self, kernel: Any, args: Any, kwargs: dict[str, Any], grid: Any) -> None:
        self.trace.saw_launch = True
        launcher = self._launcher
        if self.obstacle is None:
            try:
                grid = self._record_launch(kernel, args, kwargs, grid)
            except CompileTimeAssertionFailure:
                raise  # An autotuner goes on to its next config.
            except Exception as error:
                if launcher is None or self.obstacle is not None:
                    raise
                self.unsupported(f"{kernel.__name__} could not be captured: {error}")
        if launcher is not None and self.is_live:
            with untraced():
                launcher.run(kernel, args, kwargs, grid)
        elif launcher is not None:
            args, kwargs = self.refs((args, kwargs))
            self._postponed.append(
                lambda: launcher.run(kernel, tensors(args), tensors(kwargs), grid)
            )

    def _record_launch(self, kernel: Any, args: Any, kwargs: dict[str, Any], grid: Any) -> Any:
        call = describe_launch(kernel, args, kwargs, grid, self.gpu)
        arguments = self.refs(call.arguments)
        if 0 not in call.grid:
            op = TracedLaunch(user_line(), call.text, call.grid, arguments, call.options)
            self.trace.ops.append(op)
        return call.grid

    def operator(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Stand for a torch operator that has no body to look into."""
        name = operators.aten_name(operator)
        if self.obstacle is None and name == "lift_fresh":
            return self._literal(args[0])
        if self.obstacle is None and name in operators.ALLOCATIONS:
            return self._allocated(operator(*args, **kwargs))
        if self.obstacle is None:
            self.refs((args, kwargs))
        if self.obstacle is None and (operator.is_view or torch.Tag.inplace_view in operator.tags):
            return self._view(operator, args, kwargs)
        meta = self._meta_run(operator, args, kwargs) if self.obstacle is None else None
        if meta is None:
            return operator(*args, **kwargs)
        outputs = leaves(meta.result, torch.Tensor)
        mutated = operators.mutated_tensors(operator, args, kwargs)
        if outputs and not mutated and all(meta.aliased(each) is not None for each in outputs):
            return self._view(operator, args, kwargs)
        for tensor, twin in meta.resized():
            self._view(torch.ops.aten.resize_.default, (tensor, twin.shape), {})
        result = map_leaves(lambda each: self._placeholder(each, meta), meta.result)
        fresh = [
            None if meta.aliased(twin) is not None else self.refs(tensor)
            for twin, tensor in zip(outputs, leaves(result, torch.Tensor), strict=True)
        ]
        op = TracedCall(
            user_line(), operator, self.refs(args), self.refs(kwargs), self.refs(mutated), fresh
        )
        self._add(_simplified(op), lambda: _run_call(op))
        return result

    def _meta_run(
        self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> operators.MetaRun | None:
        name = operator.name()
        devices = [each.device for each in leaves((args, kwargs), torch.Tensor)]
        if operators.aten_name(operator) in _MOVES:
            devices = [] if kwargs.get("device") else devices[:1]
        devices += leaves(kwargs, torch.device)
        if operators.aten_name(operator) in ("_local_scalar_dense", "equal", "is_nonzero"):
            self.unsupported("it reads a tensor's value, with .item() or in a condition")
        elif operators.draws_random_numbers(operator, args, kwargs):
            self.unsupported(f"{name} draws random numbers")
        elif strays := [each for each in devices if not self._is_here(each)]:
            self.unsupported(f"{name} uses {strays[0]}, and the program runs on {self.device}")
        else:
            try:
                with DRIVER_PATCHES.using(None):
                    return operators.MetaRun(operator, args, kwargs)
            except Exception as error:
                reason = str(error).partition("\n")[0]
                self.unsupported(f"the result of {name} is not known without running it: {reason}")
        return None

    def _add(self, op: TracedOp, action: Callable[[], object]) -> None:
        self.trace.ops.append(op)
        self._postponed.append(action)
        if self.is_live:
            self.go_live()

    def _placeholder(self, twin: Any, meta: operators.MetaRun) -> Any:
        if not isinstance(twin, torch.Tensor):
            return twin
        if (argument := meta.aliased(twin)) is not None:
            return argument
        layout = twin.shape, twin.stride()
        return self._allocated(torch.empty_strided(*layout, dtype=twin.dtype, device=self.device))

    def _allocated(self, tensor: torch.Tensor) -> torch.Tensor:
        buffer = Buffer(tensor.untyped_storage(), user_line())
        buffer.whole = Ref.of(buffer, tensor)
        self._allocations[storage_id(buffer.storage)] = buffer
        return tensor

    def _literal(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.untyped_storage().resizable() or not tensor.is_contiguous():
            self.unsupported("it makes a tensor that shares the memory of a NumPy array")
            return tensor
        self._literals.add(storage_id(self._allocated(tensor).untyped_storage()))
        if tensor.numel():
            data = tensor.reshape(-1).view(torch.uint8).cpu().numpy().tobytes()
            self.trace.ops.append(TracedData(user_line(), self.refs(tensor), data))
        return tensor

    def _view(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        source = self.refs(args[0])
        is_input = source.buffer in self.trace.inputs
        if operators.aten_name(operator) == "set_" or (
            schema_of(operator).is_mutable and any(args[0] is each for each in self.input_tensors)
        ):
            self.unsupported(f"{operator.name()} changes the layout of a tensor in place")
        result = operator(*args, **kwargs)
        for view in leaves(result, torch.Tensor) if is_input else ():
            self._input_views[identity(view)] = source.buffer
        return result

    def _add_input(self, tensor: torch.Tensor) -> Buffer:
        buffer = Buffer(tensor.untyped_storage(), user_line())
        buffer.whole = Ref.of(buffer, tensor)
        self.trace.inputs.append(buffer)
        self.input_tensors.append(tensor)
        self._input_views.setdefault(identity(tensor), buffer)
        return buffer

    def _is_here(self, device: torch.device) -> bool:
        if self.device.type == "meta":
            return device.type in ("meta", "cpu")
        return device.type == self.device.type and device.index in (None, self.device.index)

    def refs(self, value: Any) -> Any:
        """A nested value with a `Ref` for each tensor. One not seen before becomes an input."""
        with no_function_modes():
            return map_leaves(self._ref, value)

    def _ref(self, tensor: Any) -> Any:
        if (pointed := pointed_tensor(tensor)) is not tensor:
            return _Reinterpreted(self._ref(pointed), tensor.dtype)
        if not isinstance(tensor, torch.Tensor):
            return tensor
        self.trace.inspected.add(id(tensor))
        if not is_plain_tensor(tensor):
            self.unsupported("it uses a tensor that is not a plain strided one")
            return tensor
        if tensor.requires_grad and self._tracks_gradients:
            self.unsupported("an input needs gradients; call it under torch.no_grad()")
        if tensor.dtype not in _DTYPES:
            self.unsupported(f"it uses a tensor of {tensor.dtype}")
        storage = storage_id(tensor.untyped_storage())
        if not self._is_here(tensor.device) and storage not in self._literals:
            self.unsupported(f"it uses tensors on both {self.device} and {tensor.device}")
        buffer = (
            self._allocations.get(storage)
            or self._arguments.get(id(tensor))
            or self._input_views.get(identity(tensor))
            or self._add_input(tensor)
        )
        return Ref.of(buffer, tensor)


@dataclass(frozen=True)
class _Reinterpreted:
    """What `triton.reinterpret` gives, without the tensor."""

    base: Ref
    dtype: Any


def tensors(value: Any) -> Any:
    """The inverse of `Recorder.refs`."""

    def tensor(each: Any) -> Any:
        if isinstance(each, _Reinterpreted):
            return TensorWrapper(each.base.tensor(), each.dtype)
        return each.tensor() if isinstance(each, Ref) else each

    return map_leaves(tensor, value, (Ref, _Reinterpreted))


def _simplified(op: TracedCall) -> TracedOp:
    """A fill in place of the many operators that are one."""
    destination = next(filter(None, (*op.mutated, *op.results)), None)
    if destination is not None:
        value = operators.fill_value(op.operator, op.args, destination.dtype)
        if value is not None:
            return TracedFill(op.where, destination, value)
    return op


def _run_call(op: TracedCall) -> None:
    outputs = leaves(op.operator(*tensors(op.args), **tensors(op.kwargs)), torch.Tensor)
    for destination, output in zip(op.results, outputs, strict=True):
        if destination is not None:
            destination.tensor().copy_(output)

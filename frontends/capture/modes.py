"""The hooks through which a recorder sees what a function does with its tensors."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from opt_fuse.frontends import torch_internals
from opt_fuse.frontends.capture.addresses import Address, is_only_tested, is_pointer_wrapper
from opt_fuse.frontends.capture.calls import unwatched, watching_calls
from opt_fuse.frontends.capture.descriptions import description_of, revision
from opt_fuse.frontends.capture.launches import intercept_launches
from opt_fuse.frontends.capture.operators import ATTENTION, is_understood, with_defaults
from opt_fuse.frontends.capture.pretend import DRIVER_PATCHES, PretendTensors, pretend_again
from opt_fuse.frontends.capture.recorder import Recorder
from opt_fuse.frontends.capture.subclasses import is_wrapper
from opt_fuse.frontends.capture.texts import is_only_searched, unread_text
from opt_fuse.frontends.capture.trace import Buffer, Ref, is_machinery, is_plain_tensor
from opt_fuse.support.nesting import leaves

_READS_VALUES = frozenset(
    {"tolist", "numpy", "__array__", "__dlpack__", "__repr__", "__format__", "__reduce_ex__"}
    | {"__deepcopy__", "apply_", "map_", "map2_", "share_memory_"}
)
_READS_LAYOUT = frozenset(
    {"size", "stride", "dim", "ndimension", "numel", "nelement", "element_size", "get_device"}
    | {"type", "dim_order", "storage_offset", "register_hook", "__get__", "__len__", "__hash__"}
    | {"__iter__", "__dir__", "data_ptr", "untyped_storage", "device", "_parse_to", "sym_int"}
    | {"sym_size", "sym_stride", "sym_numel", "_debug_has_internal_overlap"}
)
"""What may give a number or an object without an operator. Anything else may have read memory."""
_SAYS_NO_VALUES = (type(None), type(NotImplemented), bool, torch.Tensor, torch.dtype, torch.device)
_ADDRESSES = ("data_ptr", "untyped_storage", "_typed_storage")
_LITERALS = (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor)
_MAY_SEE_STORAGES = tuple(
    os.path.join(torch.__path__[0], each)
    for each in ("_library", "_subclasses", "_dynamo", "utils")
)
"""The parts of torch that ask for a storage only to tell which tensors share one."""


def record(
    recorder: Recorder, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Call `function`, and tell the recorder all that it does."""
    with (
        _without_cached_casts(),
        intercept_launches(recorder),
        _Operators(recorder),
        _Methods(recorder),
        watching_calls(recorder, (_Operators, _Methods, PretendTensors)),
    ):
        return function(*args, **kwargs)


@contextlib.contextmanager
def _without_cached_casts() -> Iterator[None]:
    """Autocast keeps its copies of weights. One would pass for an input, or outlive the call."""
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()


def unrecorded() -> contextlib.AbstractContextManager[Any]:
    """Take the recorder's modes away, and leave the function's own."""
    return torch_internals.without_modes((_Operators, _Methods))


class _Operators(torch_internals.EagerDispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    @torch_internals.hide_from_dynamo
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        recorder, kwargs = self.recorder, kwargs or {}
        if not recorder.is_recording:
            body = torch_internals.python_body(func) if DRIVER_PATCHES.state else None
            return self._look_inside(body, args, kwargs) if body else func(*args, **kwargs)
        recorder.dispatched += 1
        if isinstance(func, torch_internals.HigherOrderOperator):
            if body := torch_internals.eager_body(func):
                return self._look_inside(body, args, kwargs)
            return recorder.higher_order(func, args, kwargs)
        if types and not all(map(is_plain_tensor, leaves((args, kwargs), torch.Tensor))):
            recorder.unwraps(types[0])
            return NotImplemented  # The subclass unwraps its tensors, and they come back here.
        if func.namespace != "aten":
            recorder.trace.settings.add(revision)
        if (description := description_of(func)) and func not in recorder.described:
            args, kwargs = with_defaults(func, args, kwargs)
            with unwatched(), unrecorded():
                is_trusted = recorder.trusts(description, args, kwargs)
            if not is_trusted:
                return recorder.ordered(func, args, kwargs)
            recorder.described.add(func)
            try:
                return self._look_inside(description.function, args, kwargs)
            finally:
                recorder.described.remove(func)
        if func not in recorder.opaque and (body := torch_internals.python_body(func)):
            inside = functools.partial(self._look_inside, body, args, kwargs)
            return recorder.custom(func, inside, args, kwargs)
        if body := torch_internals.composite_body(func, recorder.device):
            with self:
                return body(*args, **kwargs)
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        if not is_understood(func, args, kwargs):
            return recorder.ordered(func, args, kwargs)
        with unwatched(), torch_internals.no_function_modes():
            return recorder.operator(func, args, kwargs)

    def _look_inside(self, body: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        with self, pretend_again(), _Methods(self.recorder):
            return body(*args, **kwargs)


class _Methods(TorchFunctionMode):  # type: ignore[misc]
    """Sees the tensor methods that reach memory without going through an operator."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    @torch_internals.hide_from_dynamo
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if not self.recorder.is_recording:
            return func(*args, **kwargs)
        caller = sys._getframe(1)
        if types and _goes_to_a_subclass(types):
            for tensor in leaves((args, kwargs), torch.Tensor):
                if not is_plain_tensor(tensor):
                    self.recorder.unwraps(type(tensor))
            return NotImplemented  # Torch then calls the subclass with this mode still on.
        if name == "__repr__" and is_only_searched(_users_frame(caller)):
            return self._text(args[0])
        if name in _READS_VALUES:
            self.recorder.unsupported(f"it reads a tensor's values, with {name}()")
        elif name == "__set__" and func.__self__ is torch_internals.DATA:
            self.recorder.unsupported("it assigns to a tensor's .data")
        elif name == "storage_offset" or (name == "as_strided" and len(args) + len(kwargs) > 3):
            self.recorder.trace.depends_on_offsets = True
        elif "attention" in name:
            self.recorder.trace.settings.update(torch_internals.ATTENTION_SETTINGS)
            if name == "scaled_dot_product_attention" and self.recorder.device.type == "meta":
                with unwatched(), unrecorded():  # Only a real device chooses a fused kernel.
                    return self.recorder.operator(ATTENTION, args, kwargs)
        elif name == "storage" or (name in _ADDRESSES and _may_read_through(caller)):
            return self._address(func, args[0], caller)
        elif _reads_operands(func, name, args, kwargs):
            self.recorder.unsupported(f"it reads a tensor's values, with {name}()")
        elif func in _LITERALS and self.recorder.device.type == "meta":
            # A literal made on the meta device has already lost its values when it is dispatched.
            return func(*args, **kwargs | {"device": "cpu"}).to("meta")
        dispatched = self.recorder.dispatched
        result = func(*args, **kwargs)
        if dispatched != self.recorder.dispatched or name in _READS_LAYOUT:
            return result
        says_nothing = all(isinstance(each, _SAYS_NO_VALUES) for each in leaves(result))
        if says_nothing or not self.recorder.is_recording or not leaves(args, torch.Tensor):
            return result
        self.recorder.unsupported(f"it may read a tensor's values, with {name}()")
        return func(*args, **kwargs)

    def _text(self, tensor: torch.Tensor) -> str:
        def read() -> str:
            self.recorder.unsupported("it reads a tensor's values, with __repr__()")
            return repr(tensor)

        return unread_text(tensor, read)

    def _address(self, method: Any, tensor: torch.Tensor, caller: FrameType) -> Any:
        def misused() -> None:
            self.recorder.unsupported(f"it takes a tensor's address, with {method.__name__}()")

        if is_pointer_wrapper(caller.f_locals.get("self")):
            return method(tensor)
        if method.__name__ != "data_ptr" or not is_only_tested(caller):
            misused()
            return method(tensor)
        address = Address(Ref.of(Buffer(tensor.untyped_storage()), tensor).address)
        address.misused = misused
        return address


def _goes_to_a_subclass(types: Sequence[type[torch.Tensor]]) -> bool:
    """Whether a subclass's `__torch_function__` is the next to see a call."""
    return (
        any(map(is_wrapper, types))
        and any(map(torch_internals.overrides_functions, types))
        and torch_internals.sees_subclasses()
        and all(
            isinstance(it, PretendTensors | _Methods) for it in torch_internals.function_modes()
        )
    )


def _users_frame(frame: FrameType) -> FrameType:
    while frame.f_back is not None and is_machinery(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def _may_read_through(caller: FrameType) -> bool:
    """Whether the code that asks for an address or a storage may go on to use the memory."""
    filename = caller.f_code.co_filename
    if filename.startswith(os.path.join(torch.__path__[0], "")):
        return not filename.startswith(_MAY_SEE_STORAGES)
    return not is_machinery(filename)


def _reads_operands(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """The functions that read a tensor directly, though they also dispatch an operator."""
    if name == "__get__":
        return func.__self__ is torch.Tensor.__cuda_array_interface__
    if name == "tensor_split":
        return len(leaves((args, kwargs), torch.Tensor)) > 1
    given = (*args, *kwargs.values()) if func in _LITERALS else ()
    return any(leaves(each, torch.Tensor) for each in given if isinstance(each, list | tuple))

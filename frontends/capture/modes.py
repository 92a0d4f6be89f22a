"""The hooks through which a recorder sees what a function does with its tensors."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from opt_fuse.frontends import torch_internals
from opt_fuse.frontends.capture.addresses import Address, is_only_tested, is_pointer_wrapper
from opt_fuse.frontends.capture.launches import intercept_launches
from opt_fuse.frontends.capture.pretend import pretend_again
from opt_fuse.frontends.capture.recorder import Recorder
from opt_fuse.frontends.capture.trace import Buffer, Ref, is_machinery, is_plain_tensor
from opt_fuse.support.nesting import leaves

_READS_VALUES = frozenset(("tolist", "numpy", "__array__", "__dlpack__", "__repr__", "__format__"))
_LITERALS = (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor)
_KNOWN_EXTENSIONS = ("torch", "triton", "jaxlib", "optree")


def record(
    recorder: Recorder, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> None:
    """Call `function`, and tell the recorder all that it does."""
    recorder.begin(args, kwargs)
    try:
        with (
            intercept_launches(recorder),
            _Operators(recorder),
            _Methods(recorder),
            _watching_extensions(recorder),
        ):
            result = function(*args, **kwargs)
    except BaseException:
        recorder.raised()
        raise
    recorder.returned(result)


@contextlib.contextmanager
def _watching_extensions(recorder: Recorder) -> Iterator[None]:
    """A C++ extension can launch kernels that no mode sees. Only a profiler sees it called."""

    def hook(frame: FrameType, event: str, function: Any) -> None:
        if (
            event == "c_call"
            and _is_pybind(function)
            and not is_machinery(frame.f_code.co_filename)
        ):
            module = function.__module__ or ""
            if module.partition(".")[0] not in _KNOWN_EXTENSIONS:
                recorder.unsupported(f"it calls {module}.{function.__name__}, a C++ extension")

    if sys.getprofile() is not None:
        yield
        return
    sys.setprofile(hook)
    try:
        yield
    finally:
        sys.setprofile(None)


def _is_pybind(function: Any) -> bool:
    return type(function.__self__).__name__.startswith(("PyCapsule", "pybind11"))


class _Operators(torch_internals.EagerDispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if types and not all(map(is_plain_tensor, leaves((args, kwargs), torch.Tensor))):
            return NotImplemented  # The subclass unwraps its tensors, and they come back here.
        if body := torch_internals.python_body(func):
            with self, pretend_again(), _Methods(self.recorder):
                return body(*args, **kwargs)
        if body := torch_internals.composite_body(func):
            with self:
                return body(*args, **kwargs)
        with torch_internals.no_function_modes():
            return self.recorder.operator(func, args, kwargs)


class _Methods(TorchFunctionMode):  # type: ignore[misc]
    """Sees the tensor methods that reach memory without going through an operator."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        self.recorder.trace.inspected.update(map(id, args))
        is_users = not is_machinery(sys._getframe(1).f_code.co_filename)
        if name in _READS_VALUES:
            self.recorder.unsupported(f"it reads a tensor's values, with {name}()")
        elif name == "__set__" and func.__self__ is torch_internals.DATA:
            self.recorder.unsupported("it assigns to a tensor's .data")
        elif name == "storage_offset" or (name == "as_strided" and len(args) + len(kwargs) > 3):
            self.recorder.trace.depends_on_offsets = True
        elif name == "storage" or (name in ("data_ptr", "untyped_storage") and is_users):
            return self._address(func, args[0], sys._getframe(1))
        elif func in _LITERALS and self.recorder.device.type == "meta":
            # A literal made on the meta device has already lost its values when it is dispatched.
            return func(*args, **kwargs | {"device": "cpu"}).to("meta")
        return func(*args, **kwargs)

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

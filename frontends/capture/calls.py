"""Watch for the calls that no torch mode sees. Only a profiler does."""

from __future__ import annotations

import contextlib
import queue
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from opt_fuse.frontends.capture.recorder import Recorder
from opt_fuse.frontends.capture.trace import is_machinery
from opt_fuse.frontends.torch_internals import (
    DEVICE_WAITS,
    DLPACK_EXPORTS,
    STREAM_CHANGES,
    changes_a_setting,
    is_compiled_call,
)

_KNOWN_EXTENSIONS = ("torch", "triton", "jaxlib", "optree")
_STREAM_CLASSES = (torch.Stream, torch.Event, torch.cuda.Event)
_WAITS = DEVICE_WAITS | {"start_new_thread", "start_joinable_thread"}
_NOTIFY = threading.Condition.notify.__code__
"""By which a queue, an event or a future wakes another thread."""
_TORCH_BINDINGS = "torch._C"
_FAST_PATHS = frozenset(
    each.forward.__code__
    for each in (
        torch.nn.MultiheadAttention,
        torch.nn.TransformerEncoderLayer,
        torch.nn.TransformerEncoder,
    )
)
"""These run other kernels, with other roundings, if they find a function mode."""


class _Watcher:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.apart: FrameType | None = None
        """The outermost running call that the recorder stays out of."""
        self.around = contextlib.ExitStack()

    def __call__(self, frame: FrameType, event: str, function: Any) -> None:
        if self.apart is not None:
            if event == "return" and frame is self.apart:
                self.apart = None
                self.around.close()
        elif event == "c_call":
            self.native_call(frame, function)
        elif event != "call":
            return
        elif frame.f_code is _NOTIFY:
            self.recorder.waits()
        elif is_compiled_call(frame):
            self.around.enter_context(self.recorder.compiled_call())
            self.apart = frame
        elif frame.f_code in _FAST_PATHS and (around := self.recorder.fast_path()):
            self.around.enter_context(around)
            self.apart = frame

    def native_call(self, frame: FrameType, function: Any) -> None:
        owner, name = type(function.__self__), function.__name__
        if issubclass(owner, _STREAM_CLASSES):
            self.recorder.uses_streams(f"{owner.__name__}.{name}()")
        elif name in STREAM_CHANGES:
            self.recorder.uses_streams("set_stream()")
        elif name in _WAITS or owner is queue.SimpleQueue:
            self.recorder.waits()
        elif name in DLPACK_EXPORTS:
            self.recorder.unsupported("it hands a tensor's memory on, with DLPack")
        elif function.__module__ == _TORCH_BINDINGS and changes_a_setting(name):
            self.recorder.changes_setting(name)
        elif _is_pybind(owner) and not is_machinery(frame.f_code.co_filename):
            module = function.__module__ or ""
            if module.partition(".")[0] not in _KNOWN_EXTENSIONS:
                self.recorder.unsupported(f"it calls {module}.{name}, a C++ extension")


def _is_pybind(owner: type) -> bool:
    return owner.__name__.startswith(("PyCapsule", "pybind11"))


def can_watch() -> bool:
    """Python has room for one profiler."""
    return sys.getprofile() is None or isinstance(sys.getprofile(), _Watcher)


@contextlib.contextmanager
def watching_calls(recorder: Recorder) -> Iterator[None]:
    if not can_watch():
        yield
        return
    outer, watcher = sys.getprofile(), _Watcher(recorder)
    with watcher.around:
        sys.setprofile(watcher)
        try:
            yield
        finally:
            sys.setprofile(outer)


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For our own work, which the watcher would slow down, and take for the function's."""
    if not isinstance(watcher := sys.getprofile(), _Watcher):
        yield
        return
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.setprofile(watcher)

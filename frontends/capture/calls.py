"""Watch for the calls that no torch mode sees. Only a profiler does."""

from __future__ import annotations

import contextlib
import enum
import queue
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from opt_fuse.frontends import inductor_internals as inductor
from opt_fuse.frontends.capture.inductor import replaced
from opt_fuse.frontends.capture.recorder import Recorder
from opt_fuse.frontends.capture.trace import is_machinery
from opt_fuse.frontends.torch_internals import (
    DEVICE_WAITS,
    DLPACK_EXPORTS,
    STREAM_CHANGES,
    changes_a_setting,
    hide_from_dynamo,
    is_compiled_call,
    without_modes,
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


class _State(enum.Enum):
    RECORDING = enum.auto()
    APART = enum.auto()
    """The recorder stays out."""
    GUARDING = enum.auto()
    """Dynamo is looking for its code for a call. Work is still put off, but the modes are away."""
    COMPILED = enum.auto()
    """Recording, inside one graph of Inductor's."""


@dataclass
class _Stretch:
    """The time until a frame returns."""

    frame: FrameType | None
    state: _State
    around: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    modes: Any = None
    """While GUARDING: gives a context in which the recorder's modes are back."""


class _Watcher:
    def __init__(self, recorder: Recorder, modes: tuple[type, ...]) -> None:
        self.recorder, self.modes = recorder, modes
        self.stretches = [_Stretch(None, _State.RECORDING)]

    @hide_from_dynamo
    def __call__(self, frame: FrameType, event: str, function: Any) -> None:
        last = self.stretches[-1]
        if event == "return":
            if frame is last.frame:
                self.stretches.pop().around.close()
        elif last.state is _State.APART:
            return
        elif last.state is _State.GUARDING:
            if event == "call":
                self._after_guards(frame, last)
        elif event == "c_call":
            self.native_call(frame, function)
        elif event == "call":
            self._python_call(frame, last)

    def close(self) -> None:
        while self.stretches:
            self.stretches.pop().around.close()

    def _begin(self, frame: FrameType, state: _State, *contexts: Any) -> None:
        self.stretches.append(stretch := _Stretch(frame, state))
        for context in contexts:
            stretch.modes = stretch.around.enter_context(context)

    def _python_call(self, frame: FrameType, last: _Stretch) -> None:
        recorder, code = self.recorder, frame.f_code
        if code is _NOTIFY:
            recorder.waits()
        elif is_compiled_call(frame):
            if recorder.is_recording and inductor.writes_triton(frame, recorder.device):
                away = without_modes(self.modes)
                self._begin(frame, _State.GUARDING, recorder.inductor_call(), away)
            else:
                self._begin(frame, _State.APART, recorder.compiled_call())
        elif code in _FAST_PATHS and (around := recorder.fast_path()):
            self._begin(frame, _State.APART, around)
        elif inductor.is_generated_wrapper(frame):
            if (visible := inductor.visible_globals(frame)) is None:
                self._begin(frame, _State.APART, recorder.opaque_graph())
            else:
                self._begin(frame, _State.COMPILED, replaced(frame.f_globals, visible))
        elif code is inductor.AUTOGRAD_ENTRY and last.state is _State.COMPILED:
            self._begin(frame, _State.APART, recorder.opaque_graph())

    def _after_guards(self, frame: FrameType, guarding: _Stretch) -> None:
        if inductor.is_one_graph(frame.f_code):
            self._begin(frame, _State.COMPILED, guarding.modes(), self.recorder.inductor_graph())
        elif not inductor.computes_nothing(frame):
            if (apart := self.recorder.uncompiled_call()) is None:
                self._begin(frame, _State.RECORDING, guarding.modes())
            else:
                guarding.state = _State.APART
                guarding.around.enter_context(apart)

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
def watching_calls(recorder: Recorder, modes: tuple[type, ...]) -> Iterator[None]:
    """`modes` are the classes of the modes that Dynamo must not find."""
    if not can_watch():
        yield
        return
    outer, watcher = sys.getprofile(), _Watcher(recorder, modes)
    with contextlib.closing(watcher):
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

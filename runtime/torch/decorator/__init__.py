"""`@opt_fuse.fuse`: trace a function once for each signature, and replay it fused."""

from __future__ import annotations

import copy
import functools
import os
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import opt_fuse.frontends.capture  # noqa: F401 (it says what to install if torch is missing)

# isort: split
import torch
from torch.compiler import is_dynamo_compiling
from triton import KernelInterface

from opt_fuse.frontends.capture import capture_module, capture_target, name_of
from opt_fuse.frontends.capture.launches import INTERCEPTION
from opt_fuse.frontends.capture.recorder import Recorder
from opt_fuse.frontends.capture.trace import tensor_arguments
from opt_fuse.passes.framework import Policy
from opt_fuse.runtime.disk_cache import optimize_cached
from opt_fuse.runtime.program import EXECUTORS, Program, check_choice
from opt_fuse.runtime.torch.decorator.mentions import Mentions
from opt_fuse.runtime.torch.decorator.shapes import NoLaunches, has_no_values, shapes_only
from opt_fuse.runtime.torch.decorator.tracing import Call, ChangesState, Entry, FirstCall, Options
from opt_fuse.support.caches import BoundedCache
from opt_fuse.support.errors import OptFuseError
from opt_fuse.targets.gpus import gpu_named

DISABLE_VARIABLE = "OPT_FUSE_DISABLE"
MOST_SIGNATURES = 256
_MOST_ALIKE = 16
"""The most entries with one key, since a call tries their guards in turn."""
_MOST_STATE_CHANGES = 256
"""How many calls with one key may each initialise something new: one for each layer, say."""

# `os.environ.get` would encode the name on every call, and takes ten times as long.
_environment: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]  # noqa: SLF001
_DISABLE = DISABLE_VARIABLE.encode()
_Tensor = torch.Tensor
_KEYED = (int, str, float)


class FallbackWarning(UserWarning):
    """A decorated function runs as it was written, unfused."""


class CacheInfo(NamedTuple):
    traces: int
    signatures: int
    fallbacks: int
    """How many of the signatures run the original function."""


class Fused:
    """A function whose Triton launches are fused. See `fuse`."""

    __slots__ = (
        *("options", "most_signatures", "_entries", "_lock", "_mentions", "_traces"),
        *("_state_changes", "_warned", "__dict__", "__weakref__"),
    )
    __wrapped__: Callable[..., Any]

    def __init__(
        self, function: Callable[..., Any], options: Options, most_signatures: int
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.options = options
        self.most_signatures = most_signatures
        self._lock = threading.RLock()
        self._warned: set[str] = set()
        self.cache_clear()

    def cache_clear(self) -> None:
        """Forget every signature, so that the next calls trace again."""
        with self._lock:
            self._entries: BoundedCache[tuple[Entry, ...]] = BoundedCache(self.most_signatures, len)
            """By a cheap, rough key."""
            self._mentions = Mentions()
            self._traces = 0
            self._state_changes: Counter[Any] = Counter()

    def cache_info(self) -> CacheInfo:
        with self._lock:
            entries = [entry for alike in self._entries.values() for entry in alike]
            return CacheInfo(self._traces, len(entries), sum(each.run is None for each in entries))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            from opt_fuse.runtime.torch.decorator.dynamo import call_in_graph

            return call_in_graph(self, args, kwargs)
        if INTERCEPTION.users and isinstance(INTERCEPTION.state, Recorder | NoLaunches):
            return self.__wrapped__(*args, **kwargs)  # The caller's own capture fuses it.
        if _environment.get(_DISABLE, b"0") not in (b"0", b""):
            return self._call(args, kwargs).run_original()
        for entry in self._entries.get(_key(args, kwargs)) or ():
            inputs = entry.guard(self.__wrapped__, args, kwargs)
            if inputs is not None:
                if entry.run is None:
                    return self._call(args, kwargs).run_original()
                return entry.assemble(entry.run(*inputs))
        return self._miss(args, kwargs)

    def program(self, /, *args: Any, **kwargs: Any) -> Program:
        """The optimized program for these arguments. It runs no kernel."""
        if (found := self._find(args, kwargs)) and (program := found[0].program):
            captured = found[1][len(tensor_arguments(args, kwargs)) :]
            return program.with_captured(captured)
        target = self.options.target or capture_target()
        module, captured = capture_module(self.__wrapped__, args, kwargs, target)
        return optimize_cached(Program(module, captured=captured), **self.options.passes)

    def _call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        return Call(self.__wrapped__, args, kwargs, self.options)

    def _find(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Entry, Any] | None:
        for entry in self._entries.get(_key(args, kwargs)) or ():
            if (inputs := entry.guard(self.__wrapped__, args, kwargs)) is not None:
                return entry, inputs
        return None

    def _miss(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        call = self._call(args, kwargs)
        if has_no_values(args, kwargs):
            return shapes_only(self.__wrapped__, args, kwargs, call.target)
        if self.options.verify and (site := call.site) is not None and site.is_capturing():
            # Checking must wait for the device, and so for a later call.
            return call.run_original()
        with self._lock:
            if self._find(args, kwargs) is None:
                return self._trace(call)
        return self(*args, **kwargs)

    def _trace(self, call: Call) -> Any:
        key = _key(call.args, call.kwargs)
        self._traces += 1
        first = FirstCall(call, self._mentions)
        entry = None
        fault: Exception | None = None
        try:
            entry = first.compile()
        except ChangesState as change:
            fault = change if self._keeps_changing(key, change) else None
        except Exception as error:
            if first.is_beyond_help:
                raise
            fault = error
        if fault is not None and self.options.strict:
            first.abandon()
            raise fault
        if fault is not None:
            fault.__traceback__ = None  # A cycle through it would keep the call's tensors alive.
            entry = first.fallback()
        result = first.answer()
        if entry is not None:
            alike = (entry, *(self._entries.get(key) or ()))
            self._entries.put(key, alike[: min(_MOST_ALIKE, self.most_signatures)])
        if fault is not None:
            self.fall_back(fault)
        return result

    def _keeps_changing(self, key: Any, change: ChangesState) -> bool:
        changes = self._state_changes
        if len(changes) > 16 * _MOST_STATE_CHANGES:
            changes.clear()
        changes.update([(key, None), (key, change.what)])
        return changes[key, change.what] > 1 or changes[key, None] > _MOST_STATE_CHANGES

    def fall_back(self, fault: Exception) -> None:
        """Say why the original function runs: with an error if strict, else with one warning."""
        if self.options.strict:
            raise fault
        is_ours = not isinstance(fault, OptFuseError)
        reason = f"opt-fuse failed with {fault!r}" if is_ours else str(fault)
        if reason not in self._warned:
            self._warned.add(reason)
            message = f"{name_of(self.__wrapped__)} runs unfused: {reason}"
            warnings.warn(message, FallbackWarning, stacklevel=5)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else FusedMethod(self, instance)

    def __deepcopy__(self, memo: dict[int, Any]) -> Fused:
        return Fused(copy.deepcopy(self.__wrapped__, memo), self.options, self.most_signatures)

    def __reduce__(self) -> str | tuple[Any, ...]:
        name = getattr(self, "__qualname__", "")
        found: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return (
            name
            if found is self
            else (Fused, (self.__wrapped__, self.options, self.most_signatures))
        )

    def __repr__(self) -> str:
        return f"<fused {name_of(self.__wrapped__)}>"


class FusedMethod:
    """A decorated method, bound to its object."""

    __slots__ = ("__func__", "__self__")

    def __init__(self, fused: Fused, instance: Any) -> None:
        self.__func__ = fused
        self.__self__ = instance

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def program(self, /, *args: Any, **kwargs: Any) -> Program:
        return self.__func__.program(self.__self__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__func__"), name)


def _key(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    key = []
    for value in (*args, *kwargs.values()) if kwargs else args:
        while type(value) in (list, tuple) and value:
            value = value[0]
        if isinstance(value, _Tensor):
            key.append(value.shape)
        elif type(value) in _KEYED and value == value:
            key.append(value)
    return tuple(key)


def fuse(
    function: Callable[..., Any] | None = None,
    /,
    *,
    target: str | None = None,
    fusion: str = "auto",
    executor: str = "auto",
    verify: bool = True,
    strict: bool = False,
    inline_asm: bool = True,
    fold_qdq: bool = False,
    max_signatures: int = MOST_SIGNATURES,
) -> Any:
    """Fuse the Triton launches of a function.

    The first call with each signature traces the function, and later ones replay it. `verify`
    checks the fused kernels against the originals on a GPU's first call. What cannot be replayed
    runs as it was, with one `FallbackWarning`, or with `strict` raises.
    """
    check_choice("fusion", fusion, list(Policy))
    check_choice("executor", executor, EXECUTORS)
    if target is not None:
        gpu_named(target)
    if type(max_signatures) is not int or max_signatures < 1:
        raise ValueError(f"max_signatures must be a positive integer, not {max_signatures!r}")
    passes = {"fusion": fusion, "inline_asm": inline_asm, "fold_qdq": fold_qdq}
    options = Options(target, executor, verify, strict, passes)

    def decorate(function: Callable[..., Any]) -> Fused:
        if isinstance(function, KernelInterface) or not callable(function):
            raise TypeError(f"fuse takes a function that launches kernels, not {function!r}")
        return Fused(function, options, max_signatures)

    return decorate if function is None else decorate(function)

"""`@opt_fuse.fuse`: record a function's launches, and replay them fused."""

from __future__ import annotations

import copy
import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import opt_fuse.frontends.capture  # noqa: F401 (it says what to install if torch is missing)

# isort: split
from torch.compiler import is_dynamo_compiling
from triton import KernelInterface

from opt_fuse.frontends.capture import name_of
from opt_fuse.frontends.capture.launches import INTERCEPTION
from opt_fuse.frontends.capture.recorder import Recorder
from opt_fuse.frontends.graphs.launches import require_batch_invariance
from opt_fuse.frontends.torch_internals import count_dispatch_modes, hide_from_dynamo
from opt_fuse.runtime.program import Program
from opt_fuse.runtime.torch.decorator.programs import program_for
from opt_fuse.runtime.torch.decorator.routes import Routes
from opt_fuse.runtime.torch.decorator.shapes import NoLaunches
from opt_fuse.runtime.torch.options import (
    DISABLE,
    ENVIRONMENT,
    MOST_SIGNATURES,
    Options,
    must_run_as_written,
)
from opt_fuse.runtime.torch.options import DISABLE_VARIABLE as DISABLE_VARIABLE
from opt_fuse.runtime.torch.replays import CacheInfo as CacheInfo
from opt_fuse.runtime.torch.replays import FallbackWarning as FallbackWarning
from opt_fuse.runtime.torch.signatures import MISS


class Fused:
    """A function whose Triton launches are fused. See `fuse`."""

    __slots__ = ("options", "pure", "routes", "__dict__", "__weakref__")
    __wrapped__: Callable[..., Any]

    def __init__(
        self,
        function: Callable[..., Any],
        options: Options,
        most_signatures: int,
        pure: bool = False,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.options = dataclasses.replace(options, max_signatures=most_signatures)
        self.pure = pure
        self.cache_clear()

    @property
    def most_signatures(self) -> int:
        return self.options.max_signatures

    def cache_clear(self) -> None:
        """Forget every signature, so that the next calls trace again."""
        self.routes = Routes(self.__wrapped__, self.options, self.pure)

    def cache_info(self) -> CacheInfo:
        return self.routes.cache_info()

    @hide_from_dynamo  # After a graph break, it would compile the frames of a call one by one.
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            from opt_fuse.runtime.torch.decorator.inlined import call_in_graph

            return call_in_graph(self, args, kwargs)
        if INTERCEPTION.users and _is_being_recorded():
            if self.options.batch_invariant:
                require_batch_invariance()
            return self.__wrapped__(*args, **kwargs)  # The caller's own capture fuses it.
        if (DISABLE in ENVIRONMENT or count_dispatch_modes()) and must_run_as_written():
            return self.routes.run_original(args, kwargs)
        result = self.routes.quickest(args, kwargs)
        return self.routes.call(args, kwargs) if result is MISS else result

    def program(self, /, *args: Any, **kwargs: Any) -> Program:
        """The optimized program for these arguments. It runs no kernel."""
        return program_for(self.__wrapped__, args, kwargs, self.routes.replays)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else FusedMethod(self, instance)

    def __deepcopy__(self, memo: dict[int, Any]) -> Fused:
        function = copy.deepcopy(self.__wrapped__, memo)
        return Fused(function, self.options, self.most_signatures, self.pure)

    def __reduce__(self) -> str | tuple[Any, ...]:
        name = getattr(self, "__qualname__", "")
        found: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        state = self.__wrapped__, self.options, self.most_signatures, self.pure
        return name if found is self else (Fused, state)

    def __repr__(self) -> str:
        return f"<fused {name_of(self.__wrapped__)}>"


def _is_being_recorded() -> bool:
    return isinstance(INTERCEPTION.state, Recorder | NoLaunches)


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
    batch_invariant: bool = False,
    pure: bool = False,
) -> Any:
    """Fuse the Triton launches of a function.

    Dynamo's guards decide whether a call may replay an earlier one. `pure` promises that the
    function depends on its arguments alone, and then only they are compared. `verify` checks the
    fused kernels against the function itself on a GPU's first call. What cannot be replayed runs as
    it was, with one `FallbackWarning`, or with `strict` raises.
    """
    options = Options(
        target,
        fusion,
        executor,
        verify,
        strict,
        inline_asm,
        fold_qdq,
        batch_invariant,
        max_signatures,
    )

    def decorate(function: Callable[..., Any]) -> Fused:
        if isinstance(function, KernelInterface) or not callable(function):
            raise TypeError(f"fuse takes a function that launches kernels, not {function!r}")
        return Fused(function, options, max_signatures, pure)

    return decorate if function is None else decorate(function)

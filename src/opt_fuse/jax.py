"""JAX functions as fused kernels, which XLA launches through a custom call."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

try:
    import jax
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'opt_fuse.jax needs JAX, which the [jax] extra installs: pip install "opt-fuse[jax]"'
    ) from error

from opt_fuse.frontends.equations import LEFT_TO_XLA
from opt_fuse.passes.framework import Policy
from opt_fuse.runtime.jax import layouts, registration
from opt_fuse.runtime.jax.custom_call import EVALUATE_CALL, LAUNCH_CALL
from opt_fuse.runtime.jax.functions import FusedFunction, program_function
from opt_fuse.runtime.jax.host_tracer import UnsupportedInJax
from opt_fuse.runtime.jax.plan import Options
from opt_fuse.runtime.jax.primitives import FusionWarning
from opt_fuse.runtime.jax.registration import HandlerUnavailable
from opt_fuse.runtime.program import Program, check_choice
from opt_fuse.targets.gpus import gpu_named

__all__ = [
    "FusedFunction",
    "FusionWarning",
    "HandlerUnavailable",
    "UnsupportedInJax",
    "call",
    "fuse",
    "k_minor",
    "leave_to_xla",
    "register",
]


def fuse(
    fn: Callable[..., Any] | None = None,
    target: str | None = None,
    fusion: str = "auto",
    *,
    fold_qdq: bool = False,
    inline_asm: bool = True,
    batch_invariant: bool = False,
) -> Any:
    """`fn` as a `FusedFunction`. What cannot be imported stays with XLA, with a remark.

    `target` defaults to the GPU that is present. `fusion` is "auto", "always" or "never".
    `fold_qdq` allows a rewrite that changes rounding. With `batch_invariant`, a row's bits do not
    depend on the size of its batch. Without `fn`, this is a decorator.
    """
    check_choice("fusion", fusion, list(Policy))
    if target is not None:
        gpu_named(target)

    def decorate(function: Callable[..., Any]) -> FusedFunction:
        if not callable(function):
            raise TypeError(f"fuse takes a function, not a {type(function).__name__}")
        return FusedFunction(
            function, Options(target, fusion, fold_qdq, inline_asm, batch_invariant)
        )

    return decorate if fn is None else decorate(fn)


def leave_to_xla(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, with nothing inside it imported when a fused function calls it."""
    if not callable(fn):
        raise TypeError(f"leave_to_xla takes a function, not a {type(fn).__name__}")

    @functools.wraps(fn, updated=())
    def left(*args: Any, **kwargs: Any) -> Any:
        with jax.named_scope(LEFT_TO_XLA):
            return fn(*args, **kwargs)

    return left


def k_minor(tree: Any) -> Any:
    """A tree whose int8 and fp8 `[..., K, N]` arrays have K contiguous, with the same shapes.

    From then on, fused functions ask XLA for that layout for every array of such a type and size.
    """
    return layouts.k_minor(tree)


def call(program: Program) -> Callable[..., Any]:
    """Any program as a JAX function. It returns the results, then each argument that it writes."""
    if not isinstance(program, Program):
        raise TypeError(f"call takes a Program, not a {type(program).__name__}")
    return program_function(program)


def register(platform: str | None = None) -> None:
    """Give XLA the handler for "cpu", "cuda" or "rocm"; by default, for each that is present.

    Lowering does this by itself. Call it before you run a function that was exported elsewhere.
    """
    present = filter(registration.is_present, ("cpu", "cuda", "rocm"))
    for name in present if platform is None else [platform]:
        registration.register(name)


# `jax.export` refuses a custom call whose format might change, and these carry their version. JAX
# has no public way to say so; without this list, pass it `DisabledSafetyCheck.custom_call`.
with contextlib.suppress(ImportError):
    from jax._src.export._export import _CUSTOM_CALL_TARGETS_GUARANTEED_STABLE  # noqa: PLC2701

    _CUSTOM_CALL_TARGETS_GUARANTEED_STABLE.update((LAUNCH_CALL, EVALUATE_CALL))

# An exported function may be loaded with no lowering. This starts no backend.
registration.register("cpu")

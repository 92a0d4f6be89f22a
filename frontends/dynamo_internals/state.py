"""For whom Dynamo is tracing in this thread."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Container
from typing import Any

from torch._dynamo.symbolic_convert import InstructionTranslator

OWNERS = "opt_fuse_owners"
"""On a graph that is being built: the decorated functions that are running, outermost first."""
OWNER = "opt_fuse.owner"
"""In a node's `meta`: the outermost decorated function that it came from."""


class _Tracing(threading.local):
    """Set during `trace_whole`."""

    is_tracing = False
    opaque: Container[Any] = ()
    inlined: set[Any]
    context: dict[Any, list[tuple[Any, Any]]]
    """For each context variable, the token and the value of each `set` that is not yet reset."""
    sets_context = False


TRACING = _Tracing()


def current_output() -> Any:
    """The graph that Dynamo is building in this thread, if it is."""
    with contextlib.suppress(AttributeError):
        return InstructionTranslator.current_tx().output
    return None


def is_our_backend(output: Any) -> bool:
    if TRACING.is_tracing:
        return True
    backend = output.compiler_fn
    while backend is not None and not getattr(backend, "takes_launches", False):
        backend = getattr(backend, "_torchdynamo_orig_backend", None) or getattr(
            backend, "compiler_fn", None
        )
    return backend is not None


def takes_launches() -> bool:
    """Whether Dynamo is tracing, in this thread, code whose launches will come to us."""
    output = current_output()
    return output is not None and (bool(getattr(output, OWNERS, ())) or is_our_backend(output))

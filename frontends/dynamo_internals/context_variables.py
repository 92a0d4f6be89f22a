"""Teach `trace_whole` a `ContextVar`. Hugging Face's layers read one when they are not compiled."""

from __future__ import annotations

import contextvars
import functools
from typing import Any

from torch._dynamo import guards, source, variables
from torch._dynamo.variables import builder

from opt_fuse.frontends.dynamo_internals.state import TRACING
from opt_fuse.frontends.torch_internals import custom_operator

_UNSET = object()


class _Token:
    """What `set` returns."""


def install() -> None:
    theirs = variables.UserDefinedObjectVariable.call_method

    @functools.wraps(theirs)
    def call_method(self: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        is_ours = TRACING.is_tracing and type(self.value) is contextvars.ContextVar
        if not is_ours or name not in ("get", "set", "reset") or kwargs or self.source is None:
            return theirs(self, tx, name, args, kwargs)
        guards.install_guard(self.source.make_guard(guards.GuardBuilder.ID_MATCH))
        settings = TRACING.context.setdefault(self.value, [])
        if name == "get":
            return settings[-1][1] if settings else _from_outside(tx, self.value, args)
        if name == "set":
            (value,), token = args, _Token()
            settings.append((token, value))
            TRACING.sets_context = True
            return variables.UserDefinedObjectVariable(token)
        if not settings or getattr(args[0].realize(), "value", None) is not settings.pop()[0]:
            raise RuntimeError("it resets a context variable out of order")
        return variables.ConstantVariable.create(None)

    variables.UserDefinedObjectVariable.call_method = call_method


def _from_outside(tx: Any, variable: contextvars.ContextVar[Any], default: Any) -> Any:
    """Its value at the start of the call, with guards."""

    def read() -> Any:
        try:
            return variable.get(*(_UNSET for _ in default))
        except LookupError:
            return _UNSET

    def guarded(function: Any) -> Any:
        name = tx.output.install_global_by_id("__opt_fuse_context", function)
        called = source.CallFunctionNoArgsSource(source.GlobalSource(name))
        return builder.VariableBuilder(tx, called)(function()).realize()

    if not guarded(lambda: read() is _UNSET).as_python_constant():
        return guarded(read)
    if not default:
        raise RuntimeError(f"the context variable {variable.name} has no value")
    return default[0]


def check_unobserved(graph: Any) -> None:
    """A graph sets no variable, so raise if anything but the traced code could see that."""
    if any(TRACING.context.values()):
        raise RuntimeError("it leaves a context variable changed")
    if TRACING.sets_context and any(custom_operator(node.target) for node in graph.nodes):
        raise RuntimeError("it sets a context variable, which an operator of its might read")

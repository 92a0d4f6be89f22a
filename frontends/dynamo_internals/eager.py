"""Make the graph of `trace_whole` do what the function does in eager torch."""

from __future__ import annotations

from typing import Any

import torch
from torch._dynamo import source, variables
from torch._dynamo.variables import builder, functions

from opt_fuse.frontends.capture.descriptions import description_of
from opt_fuse.frontends.capture.trace import is_machinery
from opt_fuse.frontends.dynamo_internals.state import (
    TRACING,
)
from opt_fuse.frontends.torch_internals import custom_operator, plain_body

_IS_COMPILING = (
    torch.compiler.is_compiling,
    torch.compiler.is_dynamo_compiling,
    torch._dynamo.is_compiling,
)


def install() -> None:
    in_graph, wrapper = (
        variables.TorchInGraphFunctionVariable,
        functions.WrapperUserFunctionVariable,
    )
    their_call, their_wrapped_call = in_graph.call_function, wrapper.call_function

    def call(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if not TRACING.is_tracing:
            return their_call(self, tx, args, kwargs)
        if self.value in _IS_COMPILING and not is_machinery(tx.f_code.co_filename):
            return variables.ConstantVariable.create(False)
        operator = custom_operator(self.value)
        is_called = operator is None or operator in TRACING.opaque or description_of(operator)
        if is_called or not (body := plain_body(operator)):
            return their_call(self, tx, args, kwargs)
        TRACING.inlined.add(operator)  # Traced, its Python has guards.
        name = tx.output.install_global_by_id("__opt_fuse_body", body)
        function = builder.VariableBuilder(tx, source.GlobalSource(name))(body)
        return function.call_function(tx, args, kwargs)

    def wrapped_call(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        graph = tx.output.current_tracer.graph
        before = len(graph.nodes)
        result = their_wrapped_call(self, tx, args, kwargs)
        # Dynamo ignores a cache, so its graph would make anew what the function made once.
        is_cache = TRACING.is_tracing and hasattr(self.wrapper_obj, "cache_info")
        if is_cache and (len(graph.nodes) != before or not _is_immutable(result)):
            raise RuntimeError("it takes a tensor or an object from a cache of functools")
        return result

    in_graph.call_function, wrapper.call_function = call, wrapped_call


def _is_immutable(variable: Any) -> bool:
    """Also true of an object that was there before the call."""
    if isinstance(variable := variable.realize(), variables.TupleVariable):
        return all(map(_is_immutable, variable.items))
    return variable.source is not None or isinstance(variable, variables.ConstantVariable)

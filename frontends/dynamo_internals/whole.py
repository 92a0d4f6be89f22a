"""Trace a whole call into one graph, with its guards, outside `torch.compile`."""

from __future__ import annotations

import builtins
import contextlib
import random
import types
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo import config, convert_frame, guards, pgo, utils
from torch._dynamo.variables import torch_function

from opt_fuse.frontends.dynamo_internals.context_variables import check_unobserved
from opt_fuse.frontends.dynamo_internals.state import (
    TRACING,
)

_STRICT_GUARDS = {
    "skip_nnmodule_hook_guards": False,
    "skip_no_tensor_aliasing_guards_on_parameters": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_guards_on_constant_func_defaults": False,
    "use_recursive_dict_tags_for_guards": False,
    "assume_dunder_attributes_remain_unchanged": False,
    "specialize_float": True,
    "record_runtime_overhead": False,
    "automatic_dynamic_local_pgo": False,
}
_modules = torch.nn.modules.module
_GLOBAL_HOOKS = _modules._global_forward_hooks, _modules._global_forward_pre_hooks


class _Guards(guards.CheckFunctionManager):  # type: ignore[misc]
    """Some guards compare an `id`, which another object may get once that one is gone."""

    def __init__(self, *args: Any) -> None:
        self.gone: list[str] = []
        super().__init__(*args)

    def invalidate(self, obj_str: str) -> None:
        self.gone.append(obj_str)


@dataclass(frozen=True)
class Traced:
    """One call, as Dynamo saw it."""

    graph: torch.fx.GraphModule
    inputs: list[Any]
    inlined: set[Any]
    """The custom operators whose bodies are in the graph in their place."""
    holds: Callable[[dict[str, Any]], bool]
    """Takes the traced function's arguments by name, and tests the guards."""
    gone: list[str]
    """Not empty once the guards are no longer to be trusted."""
    finish: Callable[[Callable[..., Any]], Callable[..., Any]]
    """Takes what runs the graph. Gives the traced function, with its effects and its result."""


def trace_whole(
    function: types.FunctionType,
    args: Sequence[Any],
    dynamic: Mapping[str, Sequence[int]],
    opaque: Container[Any],
) -> Traced:
    """Trace a call into one graph, running nothing. Raises what Dynamo raises.

    `dynamic` gives other sizes for some tensors, by Dynamo's names, as if an earlier call had them.
    The custom operators in `opaque` are not looked into.
    """
    scope = {"__builtins__": vars(builtins), **function.__globals__}
    private = types.FunctionType(function.__code__, scope)
    settings = {name: value for name, value in _STRICT_GUARDS.items() if hasattr(config, name)}
    with (
        convert_frame.compile_lock,
        config.patch(settings),
        _tracing(opaque) as inlined,
        utils.get_metrics_context(),
        utils.dynamo_timed("fullgraph_capture"),
        torch_function.torch_function_mode_stack_state_mgr,
    ):
        state = pgo.get_code_state()[pgo.CodeId.make(private.__code__)]
        for name, sizes in dynamic.items():
            state.automatic_dynamic[name] |= pgo.FrameStateSizeEntry.make_size(tuple(sizes))
        capture = convert_frame.preserve_global_state(convert_frame.fullgraph_capture)
        output = capture(private, tuple(args))
        given, code = output.backend_input, output.graph_capture_output.bytecode
        if given is None:
            raise RuntimeError("it has no graph")
        check_unobserved(given.graph_module.graph)
        manager = _Guards(private.__code__, output.graph_capture_output.output_graph)
    name, root = given.backend_id, manager.guard_manager.root
    if not any(_GLOBAL_HOOKS):  # Dynamo then calls a module's `forward`, with no guard on these.
        root.add_lambda_guard(lambda _: not any(_GLOBAL_HOOKS), ["no global hooks"], None)

    def finish(run: Callable[..., Any]) -> Callable[..., Any]:
        scope[name] = run
        return types.FunctionType(code, scope)

    inputs = [hint_of(each) for each in given.example_inputs]
    return Traced(given.graph_module, inputs, inlined, root.check, manager.gone, finish)


def hint_of(value: Any) -> Any:
    """The value that a symbolic number had when it was traced. It adds no guard."""
    is_symbolic = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
    return value.node.pytype(value.node.hint) if is_symbolic else value


@contextlib.contextmanager
def _tracing(opaque: Container[Any]) -> Iterator[set[Any]]:
    TRACING.is_tracing, numbers = True, random.getstate()
    TRACING.opaque, TRACING.inlined = opaque, set()
    TRACING.context, TRACING.sets_context = {}, False
    try:
        yield TRACING.inlined
    finally:
        TRACING.is_tracing, TRACING.context = False, {}
        random.setstate(numbers)

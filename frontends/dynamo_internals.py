"""Every private name of Dynamo that opt-fuse uses. Importing this takes seconds.

It also teaches Dynamo, while it traces for us, to put a launch in the graph as the user wrote it.
Dynamo's own handling needs a GPU, refuses `num_ctas`, and copies autotuners.
"""

from __future__ import annotations

import builtins
import collections
import contextlib
import enum
import functools
import math
import random
import threading
import types
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from opt_fuse.frontends.graphs.launches import GraphLaunch, configs_of, layers_of
from opt_fuse.frontends.torch_internals import custom_operator, plain_body
from opt_fuse.support.versions import require_supported
from opt_fuse.targets.triton_internals import Autotuner, JITFunction

require_supported("torch")

from torch._dynamo import config, convert_frame, guards, pgo, source, utils, variables
from torch._dynamo.comptime import comptime as comptime
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import builder, functions, torch_function

_STRICT_GUARDS = {
    "skip_nnmodule_hook_guards": False,
    "skip_no_tensor_aliasing_guards_on_parameters": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_guards_on_constant_func_defaults": False,
    "use_recursive_dict_tags_for_guards": False,
    "assume_dunder_attributes_remain_unchanged": False,
    "allow_unspec_int_on_nn_module": True,
    "specialize_float": True,
    "record_runtime_overhead": False,
    "automatic_dynamic_local_pgo": False,
}
_OWNERS = "opt_fuse_owners"
OWNER = "opt_fuse.owner"
"""In a node's `meta`: the outermost decorated function that it came from."""
_DictGuards = torch._C._dynamo.guards.DictGuardManager
_PLAIN_DICTS = (dict, collections.OrderedDict, collections.defaultdict)


class _Local(threading.local):
    is_tracing = False
    opaque: Container[Any] = ()
    inlined: set[Any]


_local = _Local()


# Launches.


def _output() -> Any:
    """The graph that Dynamo is building in this thread, if it is."""
    with contextlib.suppress(AttributeError):
        return InstructionTranslator.current_tx().output
    return None


def _is_our_backend(output: Any) -> bool:
    if _local.is_tracing:
        return True
    backend = output.compiler_fn
    while backend is not None and not getattr(backend, "takes_launches", False):
        backend = getattr(backend, "_torchdynamo_orig_backend", None) or getattr(
            backend, "compiler_fn", None
        )
    return backend is not None


def takes_launches() -> bool:
    """Whether Dynamo is tracing, in this thread, code whose launches will come to us."""
    output = _output()
    return output is not None and (bool(getattr(output, _OWNERS, ())) or _is_our_backend(output))


def _constant(variable: Any, tx: Any) -> tuple[bool, Any]:
    """Whether an argument is a constant that has a guard, and its value."""
    if isinstance(variable, functions.TritonKernelVariable):
        return True, variable.kernel
    if isinstance(variable, variables.ConstantVariable):
        return True, variable.value
    if isinstance(variable, variables.TupleVariable):
        items = [_constant(each.realize(), tx) for each in variable.items]
        return all(is_constant for is_constant, _ in items), tuple(value for _, value in items)
    value = getattr(variable, "value", None)
    if isinstance(value, tl.constexpr):
        name = variables.ConstantVariable.create("value")
        inner = variables.VariableTracker.build(tx, getattr).call_function(tx, [variable, name], {})
        if isinstance(inner := inner.realize(), variables.SymNodeVariable):
            return True, tl.constexpr(inner.evaluate_expr())
        is_constant, value = _constant(inner, tx)
        return is_constant, tl.constexpr(value)
    if isinstance(value, tl.dtype | enum.Enum):
        if variable.source is not None:
            guards.install_guard(variable.source.make_guard(guards.GuardBuilder.ID_MATCH))
        return True, value
    return False, None


def _is_in_graph(variable: Any) -> bool:
    if isinstance(variable := variable.realize(), variables.TupleVariable):
        return all(map(_is_in_graph, variable.items))
    kinds = variables.TensorVariable, variables.SymNodeVariable, variables.ConstantVariable
    # Dynamo holds NumPy's values, and some of Python's numbers, in tensors.
    numbers = (
        variables.UnspecializedPythonVariable,
        variables.NumpyNdarrayVariable,
        variables.FakeItemVariable,
    )
    return isinstance(variable, kinds) and not isinstance(variable, numbers)


def _grids(hopifier: Any, variable: Any, named: dict[str, Any], tx: Any) -> list[Any]:
    """The grid for each config. Tracing the heuristics also guards what they read."""
    *outer, inner = layers_of(variable.kernel)
    if any(not hasattr(layer, "values") for layer in outer[1:]):
        hopifier.raise_unsupported("it has two autotuners")
    is_computed = hopifier.is_callable(variable.grid)
    if not is_computed and len(outer) < 2:
        return [hopifier.check_grid(variable.grid)]
    build = functools.partial(variables.VariableTracker.build, tx)
    defaults = {each.name: each.default for each in inner.params if each.has_default}
    grids = []
    for choice in configs_of(variable.kernel)[: 1 if _makes_configs(variable) else None]:
        meta = named | {name: build(value) for name, value in choice.items()}
        for layer in outer[1:]:
            for name, heuristic in layer.values.items():
                given = variables.ConstDictVariable({build(k): v for k, v in meta.items()})
                meta[name] = hopifier.call_user_defined_fn(heuristic, [given], {}, tx, variable)
        meta |= {name: build(value) for name, value in defaults.items() if name not in meta}
        given = variables.ConstDictVariable({build(k): v for k, v in meta.items()})
        grid = variable.grid.call_function(tx, [given], {}) if is_computed else variable.grid
        grids.append(hopifier.check_grid(grid.realize()))
    return grids


def _makes_configs(variable: Any) -> bool:
    """A pruner may give configs of its own, whose grids cannot be worked out beforehand."""
    is_computed = isinstance(variable.grid, functions.BaseUserFunctionVariable)
    return is_computed and getattr(variable.kernel, "early_config_prune", None) is not None


def _grid_function(hopifier: Any, grid: Any, tx: Any) -> tuple[Callable[..., Any], list[Any]]:
    """What makes the user's grid function again, and the contents of its closure."""
    if not isinstance(grid, functions.NestedUserFunctionVariable):
        function = grid.get_function()
        if function.__closure__:
            hopifier.raise_unsupported("it has a pruner, and a grid function made elsewhere")
        return lambda: function, []
    cells = (
        [tx.output.side_effects.load_cell(it) for it in grid.closure.items] if grid.closure else []
    )
    if grid.defaults or not all(map(_is_in_graph, cells)):
        hopifier.raise_unsupported("it has a pruner, and a grid function that uses objects")
    code, scope = grid.get_code(), grid.f_globals

    def make(*values: Any) -> Any:
        return types.FunctionType(code, scope, closure=tuple(map(types.CellType, values)))

    return make, [each.realize().as_proxy() for each in cells]


def _trace_launch(hopifier: Any, variable: Any, args: Any, kwargs: Any, tx: Any) -> Any:
    if variable.grid is None or len(args) > len(variable.kernel.arg_names):
        hopifier.raise_unsupported("it has no grid, or too many arguments")
    variable.grid = variable.grid.realize()
    named = dict(zip(variable.kernel.arg_names, args, strict=False)) | kwargs
    grids = _grids(hopifier, variable, named, tx)
    make_grid = None
    if _makes_configs(variable):
        make_grid, grids = _grid_function(hopifier, variable.grid, tx)
    constants, given, descriptors = {}, {}, set()
    for name, lazy in named.items():
        is_constant, value = _constant(argument := lazy.realize(), tx)
        if is_constant:
            constants[name] = value
        elif isinstance(argument, functions.TMADescriptorStableVariable):
            given[name] = argument.tensor.as_proxy(), argument.block_shape.as_proxy()
            descriptors.add(name)
        elif _is_in_graph(argument):
            given[name] = argument.as_proxy()
        else:
            hopifier.raise_unsupported(f"its argument {name} is a {argument.python_type_name()}")
    owners = getattr(tx.output, _OWNERS, ())
    is_invariant = any(owner.options.batch_invariant for owner, _ in owners)
    launch = GraphLaunch(
        variable.kernel, len(args), constants, frozenset(descriptors), is_invariant, make_grid
    )
    target = torch.fx.node.has_side_effect(launch.target())
    tx.output.create_proxy("call_function", target, (grids, given), {})
    return variables.ConstantVariable.create(None)


class _MakeDescriptor(functions.CreateTMADescriptorStableVariable):  # type: ignore[misc]
    def call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
        if len(args) + len(kwargs) > 2:  # Dynamo would drop them.
            functions.DynamoTritonHOPifier().raise_unsupported("a descriptor has options")
        return super().call_function(tx, args, kwargs)


def _take_launches() -> None:
    hopifier = functions.DynamoTritonHOPifier
    their_launch, their_run = hopifier.call_triton_kernel, hopifier.call_run
    their_wrap = builder.VariableBuilder._wrap

    def call_triton_kernel(*arguments: Any) -> Any:
        return (_trace_launch if takes_launches() else their_launch)(*arguments)

    def call_run(self: Any, variable: Any, args: Any, kwargs: Any, tx: Any) -> Any:
        # Dynamo would take a warm-up for a launch.
        if takes_launches() and "warmup" in kwargs and kwargs["warmup"].as_python_constant():
            self.raise_unsupported("it is only warmed up")
        return their_run(self, variable, args, kwargs, tx)

    def wrap(self: Any, value: Any) -> Any:
        # Dynamo does the same, but only if there is a GPU.
        if issubclass(type(value), JITFunction | Autotuner) and takes_launches():
            self.install_guards(guards.GuardBuilder.ID_MATCH)
            return functions.TritonKernelVariable(value, None, None, source=self.source)
        if value is TensorDescriptor.from_tensor and takes_launches():
            return _MakeDescriptor()
        return their_wrap(self, value)

    hopifier.call_triton_kernel, hopifier.call_run = call_triton_kernel, call_run
    builder.VariableBuilder._wrap = wrap


def _look_inside_operators() -> None:
    """For `trace_whole`: trace the Python of a custom operator too, so that it has guards."""
    theirs = variables.TorchInGraphFunctionVariable.call_function

    def call_function(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        operator = custom_operator(self.value) if _local.is_tracing else None
        if operator is None or operator in _local.opaque or not (body := plain_body(operator)):
            return theirs(self, tx, args, kwargs)
        _local.inlined.add(operator)
        name = tx.output.install_global_by_id("__opt_fuse_body", body)
        function = builder.VariableBuilder(tx, source.GlobalSource(name))(body)
        return function.call_function(tx, args, kwargs)

    variables.TorchInGraphFunctionVariable.call_function = call_function


def _close_holes() -> None:
    """Three of Dynamo's guards pass where they should not. This mends them for `trace_whole`."""
    theirs = guards.GuardBuilder
    their_equals, their_manager = theirs.EQUALS_MATCH, theirs.get_guard_manager_from_source

    @functools.wraps(their_equals)
    def equals(self: Any, guard: Any, *args: Any, **kwargs: Any) -> None:
        their_equals(self, guard, *args, **kwargs)
        if _local.is_tracing and type(number := self.get(guard)) is float and not number:
            sign = math.copysign(1, number)  # 0.0 equals -0.0.
            check = self.get_guard_manager(guard).add_lambda_guard
            check(lambda given: math.copysign(1, given) == sign, ["the sign of a zero"], None)

    def manager(self: Any, source: Any) -> Any:
        if _local.is_tracing and hasattr(source, "member"):
            owner = self.get(source.base)
            if isinstance(owner, dict) and not owner and type(owner) not in _PLAIN_DICTS:
                raise RuntimeError("the attributes of an empty dict have no guards")
        found = their_manager(self, source)
        if _local.is_tracing and isinstance(found, _DictGuards):
            value = self.get(source)  # `move_to_end` leaves the order that Dynamo compares.
            if isinstance(value, collections.OrderedDict) and len(keys := list(value)) > 1:
                seen = vars(self).setdefault("opt_fuse_ordered", set())
                if source not in seen:
                    seen.add(source)
                    found.add_lambda_guard(lambda given: list(given) == keys, ["the order"], None)
        return found

    theirs.EQUALS_MATCH, theirs.get_guard_manager_from_source = equals, manager


_take_launches()
_look_inside_operators()
_close_holes()


# Decorated functions inside a graph.


def enter_decorated(context: Any, wrap_backend: Callable[[Any], Any]) -> None:
    """From a `comptime` callback: the function in the local variable `fused` starts here."""
    output = _output()
    variable = context.get_local("fused")._i_will_not_complain_if_bc_breaks_VariableTracker()
    if not hasattr(output, _OWNERS):
        setattr(output, _OWNERS, [])
        if not _is_our_backend(output):
            output.compiler_fn = wrap_backend(output.compiler_fn)
    known = set(output.current_tracer.graph.nodes)
    getattr(output, _OWNERS).append((variable.realize().guard_as_python_constant(), known))


def leave_decorated(context: Any) -> None:
    output = _output()
    owner, known = getattr(output, _OWNERS).pop()
    for node in output.current_tracer.graph.nodes:
        if node not in known:
            node.meta[OWNER] = owner


def proxies_of(context: Any, name: str) -> Any:
    """From a `comptime` callback: a local variable, with a node for each tensor in it."""
    nested = context.get_local(name).as_proxy()
    return torch.fx.node.map_aggregate(nested, lambda each: getattr(each, "node", each))


def has_side_effects() -> bool:
    """From a `comptime` callback: whether the code so far changes an object from outside."""
    effects = _output().side_effects
    changed = (each for each in effects.id_to_variable.values() if effects.is_modified(each))
    return any(
        each.source is not None and "New" not in type(each.mutation_type).__name__
        for each in changed
    )


# Tracing a whole call.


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
        manager = _Guards(private.__code__, output.graph_capture_output.output_graph)
    name = given.backend_id

    def finish(run: Callable[..., Any]) -> Callable[..., Any]:
        scope[name] = run
        return types.FunctionType(code, scope)

    inputs = [hint_of(each) for each in given.example_inputs]
    return Traced(
        given.graph_module, inputs, inlined, manager.guard_manager.root.check, manager.gone, finish
    )


def hint_of(value: Any) -> Any:
    """The value that a symbolic number had when it was traced. It adds no guard."""
    is_symbolic = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
    return value.node.pytype(value.node.hint) if is_symbolic else value


@contextlib.contextmanager
def _tracing(opaque: Container[Any]) -> Iterator[set[Any]]:
    _local.is_tracing, numbers = True, random.getstate()
    _local.opaque, _local.inlined = opaque, set()
    try:
        yield _local.inlined
    finally:
        _local.is_tracing = False
        random.setstate(numbers)


def reason_of(error: Exception) -> tuple[str, list[Any]]:
    """Why Dynamo gave up, and the user's stack there, outermost first."""
    stack = list(getattr(error, "real_stack", None) or ())
    return first_line(str(getattr(error, "msg", error)) or repr(error)), stack


def first_line(message: str) -> str:
    """The line of one of Dynamo's messages that says most."""
    lines = [line.strip() for line in message.splitlines()]
    explained = (line.partition(": ")[2] for line in lines if line.startswith("Explanation: "))
    return next(explained, next(iter(lines), ""))


@contextlib.contextmanager
def noting_graph_breaks() -> Iterator[list[Any]]:
    """Afterwards the list has an object for each, with its `reason` and its `user_stack`."""
    found: list[Any] = []
    start = len(utils.graph_break_reasons)
    try:
        with config.patch(recompile_limit=config.accumulated_recompile_limit):
            yield found
    finally:
        found += utils.graph_break_reasons[start:]

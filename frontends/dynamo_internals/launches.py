"""Teach Dynamo, while it traces for us, to put a launch in the graph as the user wrote it.

Its own handling needs a GPU, refuses `num_ctas`, and copies autotuners.
"""

from __future__ import annotations

import enum
import functools
import types
from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl
from torch._dynamo import config, guards, variables
from torch._dynamo.variables import builder, functions
from triton.tools.tensor_descriptor import TensorDescriptor

from opt_fuse.frontends.dynamo_internals.state import (
    OWNER,
    OWNERS,
    takes_launches,
)
from opt_fuse.frontends.graphs.launches import GraphLaunch, configs_of, layers_of
from opt_fuse.targets.triton_internals import Autotuner, JITFunction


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
    owners = getattr(tx.output, OWNERS, ())
    is_invariant = any(owner.options.batch_invariant for owner, _ in owners)
    launch = GraphLaunch(
        variable.kernel, len(args), constants, frozenset(descriptors), is_invariant, make_grid
    )
    target = torch.fx.node.has_side_effect(launch.target())
    node = tx.output.create_proxy("call_function", target, (grids, given), {}).node
    if owners:
        node.meta[OWNER] = owners[0][0]
    return variables.ConstantVariable.create(None)


class _MakeDescriptor(functions.CreateTMADescriptorStableVariable):  # type: ignore[misc]
    def call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
        if len(args) + len(kwargs) > 2:  # Dynamo would drop them.
            functions.DynamoTritonHOPifier().raise_unsupported("a descriptor has options")
        return super().call_function(tx, args, kwargs)


def install() -> None:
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
        if type(value) is int and takes_launches():  # A module's seed or position may change.
            with config.patch(allow_unspec_int_on_nn_module=True):
                return their_wrap(self, value)
        return their_wrap(self, value)

    hopifier.call_triton_kernel, hopifier.call_run = call_triton_kernel, call_run
    builder.VariableBuilder._wrap = wrap

"""What a `comptime` callback can do with the graph that is being built."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from opt_fuse.frontends.dynamo_internals.state import (
    OWNER,
    OWNERS,
    current_output,
    is_our_backend,
)


def enter_decorated(context: Any, wrap_backend: Callable[[Any], Any]) -> None:
    """The function in the local variable `fused` starts here."""
    output = current_output()
    variable = context.get_local("fused")._i_will_not_complain_if_bc_breaks_VariableTracker()
    if not hasattr(output, OWNERS):
        setattr(output, OWNERS, [])
        if not is_our_backend(output):
            output.compiler_fn = wrap_backend(output.compiler_fn)
    known = set(output.current_tracer.graph.nodes)
    getattr(output, OWNERS).append((variable.realize().guard_as_python_constant(), known))


def leave_decorated(context: Any) -> None:
    output = current_output()
    owner, known = getattr(output, OWNERS).pop()
    for node in output.current_tracer.graph.nodes:
        if node not in known:
            node.meta[OWNER] = owner


def proxies_of(context: Any, name: str) -> Any:
    """A local variable, with a node for each tensor in it."""
    nested = context.get_local(name).as_proxy()
    return torch.fx.node.map_aggregate(nested, lambda each: getattr(each, "node", each))


def has_side_effects() -> bool:
    """Whether the code so far changes an object from outside."""
    effects = current_output().side_effects
    changed = (each for each in effects.id_to_variable.values() if effects.is_modified(each))
    return any(
        each.source is not None and "New" not in type(each.mutation_type).__name__
        for each in changed
    )

"""`.program(...)`: the program of a call that is not made."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable
from typing import Any

import torch

from opt_fuse.frontends.capture import capture_target, record_call
from opt_fuse.frontends.capture.lowering import lower
from opt_fuse.frontends.capture.recorder import Recorder, written_by
from opt_fuse.frontends.capture.segments import likely_varying, returned_segment
from opt_fuse.frontends.capture.trace import (
    Buffer,
    Trace,
    TracedCall,
    TracedLaunch,
    TracedOp,
    operands,
)
from opt_fuse.frontends.graphs.regions import Region, call_node, facts_of
from opt_fuse.frontends.torch_internals import has_modes, no_autocast
from opt_fuse.runtime.disk_cache import optimize_cached
from opt_fuse.runtime.program import Program
from opt_fuse.runtime.torch.backlog import Backlog
from opt_fuse.runtime.torch.decorator.guarded import Untraceable, collected_afterwards, trace_call
from opt_fuse.runtime.torch.replays import Replays
from opt_fuse.support.errors import OptFuseError
from opt_fuse.support.nesting import leaves


def program_for(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], replays: Replays
) -> Program:
    options, place = replays.options, None
    target = options.target or capture_target()
    with contextlib.suppress(OptFuseError):  # It takes no GPU to plan for one.
        place = options.place(leaves((args, kwargs), torch.Tensor))
        target = target if place.site is None else place.gpu.name
    with collected_afterwards():
        function = _without_side_effects(function, args, kwargs)
    recorder = record_call(function, args, kwargs, target, _fill_tables)
    trace = recorder.trace
    replay = place and replays.find(returned_segment(recorder, trace.result), place)
    module = lower(
        trace, target or recorder.gpu.name, replay.varying if replay else likely_varying(trace)
    )
    original = Program(module, captured=recorder.input_tensors[trace.argument_count :])
    if replay and replay.is_original:
        return original
    return optimize_cached(original, **options.passes(trace.is_batch_invariant))


def _fill_tables(recorder: Recorder, kept: list[Buffer]) -> bool:
    """Compute what a function keeps, if that takes no kernel and changes nothing else."""
    needed = set(kept)
    ops: list[TracedOp] = []
    for op in reversed(recorder.trace.ops):
        results = op.results if isinstance(op, TracedCall) else []
        written = {ref.buffer for ref in (*written_by(op), *results) if ref is not None}
        if written & needed:
            is_ordered = isinstance(op, TracedCall) and op.is_ordered
            if isinstance(op, TracedLaunch) or is_ordered or written & {*recorder.trace.inputs}:
                return False
            needed.update(ref.buffer for ref in operands(op))
            ops.insert(0, op)
    with no_autocast():
        Backlog(Trace(ops=ops), {}, lambda *launch: None).catch_up()
    return True


class _All:
    """No custom operator is looked into: a capture does that."""

    def __contains__(self, operator: object) -> bool:
        return True


def _call(function, args, kwargs):  # type: ignore[no-untyped-def]
    result = function(*args, **kwargs)
    comptime(note)  # type: ignore[name-defined]  # noqa: F821
    return result


def _without_side_effects(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Callable[..., Any]:
    """The function, or if Dynamo sees it change an object, its graph, which does not."""
    from opt_fuse.frontends import dynamo_internals

    results: list[Any] = []

    def note(context: Any) -> None:
        results.clear()
        if dynamo_internals.has_side_effects():
            results.append(dynamo_internals.proxies_of(context, "result"))

    scope = {"__name__": __name__, "comptime": dynamo_internals.comptime, "note": note}
    trampoline = types.FunctionType(_call.__code__, scope)
    try:
        traced = None if has_modes() else trace_call(trampoline, function, args, kwargs, _All())
    except Untraceable:
        return function
    if traced is None or not results:
        return function
    graph = traced.graph.graph
    nodes = [node for node in graph.nodes if node.op.startswith("call")]
    given = dict(zip(graph.find_nodes(op="placeholder"), traced.inputs, strict=True))
    given |= {node: getattr(traced.graph, node.target) for node in graph.find_nodes(op="get_attr")}
    region = Region(tuple(nodes), tuple(given), tuple(leaves(results, torch.fx.Node)))

    def step(node: torch.fx.Node, args: Any, kwargs: Any) -> Any:
        return call_node(node, args, kwargs, facts_of(node).where)

    def pure(*args: Any, **kwargs: Any) -> Any:
        outputs = region.run(list(given.values()), step)
        return _filled(results[0], dict(zip(region.outputs, outputs, strict=True)))

    pure.__qualname__ = getattr(function, "__qualname__", type(function).__name__)
    return pure


def _filled(nested: Any, values: dict[torch.fx.Node, Any]) -> Any:
    """`map_arg` would give lists and dicts that cannot be changed."""
    if isinstance(nested, dict):
        return {key: _filled(item, values) for key, item in nested.items()}
    if isinstance(nested, list | tuple):
        items = [_filled(item, values) for item in nested]
        return items if isinstance(nested, list) else tuple(items)
    return values[nested] if isinstance(nested, torch.fx.Node) else nested

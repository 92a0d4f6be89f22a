"""A decorated function inside `torch.compile`.

Dynamo traces it as any other code, and so guards it. Our backend then fuses it with the rest. For
another backend, each region around its launches first becomes one custom operator.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from opt_fuse.frontends import dynamo_internals
from opt_fuse.frontends.capture import choose_gpu, device_for
from opt_fuse.frontends.capture.modes import record
from opt_fuse.frontends.capture.recorder import Recorder, written_by
from opt_fuse.frontends.dynamo_internals import OWNER, comptime
from opt_fuse.frontends.graphs.launches import launch_of
from opt_fuse.frontends.graphs.regions import (
    Facts,
    Region,
    call_node,
    facts_of,
    hoist_numbers,
    items_of,
    regions_of,
    replace_regions,
    values_of,
)
from opt_fuse.frontends.torch_internals import no_dispatch_modes, no_fake_mode, storage_id
from opt_fuse.runtime.torch.graphs import FusedRegion
from opt_fuse.runtime.torch.lazy import LazyCall
from opt_fuse.support.errors import OptFuseError

_library = torch.library.Library("opt_fuse", "FRAGMENT")
_calls: weakref.WeakValueDictionary[int, _Call] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_KINDS = {torch.SymInt: "SymInt", int: "SymInt", torch.SymBool: "bool", bool: "bool"}


def call_in_graph(fused: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    comptime(_enter)
    try:
        return fused.__wrapped__(*args, **kwargs)
    finally:
        comptime(dynamo_internals.leave_decorated)


def _enter(context: Any) -> None:
    dynamo_internals.enter_decorated(context, _with_operators)


def _with_operators(backend: Callable[..., Any]) -> Callable[..., Any]:
    def compile_graph(module: GraphModule, inputs: Sequence[Any]) -> Any:
        graphs = [each for each in module.modules() if isinstance(each, GraphModule)]
        calls = [call for each in graphs for call in _replace_regions(each, each is not module)]
        compiled = backend(module, inputs)

        def run(*inputs: Any, _kept_alive: Any = calls) -> Any:
            return compiled(*inputs)

        return run

    compile_graph.__name__ = getattr(backend, "__name__", "backend")
    return compile_graph


def _replace_regions(module: GraphModule, is_inner: bool) -> list[_Call]:
    graph = module.graph
    facts = {node: facts_of(node) for node in graph.nodes}
    owners = [node.meta[OWNER] for node in graph.nodes if OWNER in node.meta]
    for node in graph.nodes if is_inner and owners else ():  # A branch, or an autograd.Function.
        node.meta.setdefault(OWNER, owners[0])
    left_out = hoist_numbers(graph, facts) | {it for it in graph.nodes if OWNER not in it.meta}
    # A subclass does not know our operator. Code with no launch is the other backend's to fuse.
    left_out |= {it for it in graph.nodes if facts[it].subclasses and not facts[it].custom}
    while True:
        regions = [
            region
            for region in regions_of(graph, facts, left_out)
            if any(facts[node].may_launch for node in region.nodes)
        ]
        unfit = {node for region in regions for node in _unfit(region)}
        if not unfit:
            break
        left_out |= unfit
    calls = [_Call(region, facts) for region in regions]
    module.graph = replace_regions(graph, {each.region: each.add_to for each in calls})
    return calls


def _unfit(region: Region) -> Iterator[Node]:
    """The nodes that keep a region from being an operator, whose results must be new tensors."""
    for node in region.inputs:
        if not isinstance(
            node.meta.get("example_value"), (torch.Tensor, torch.SymFloat, float, *_KINDS)
        ):
            yield from (user for user in node.users if user in region.nodes and not launch_of(user))
    given = [each for node in region.inputs for each in values_of(node)]
    taken = {_storage(each) for each in given if isinstance(each, torch.Tensor)}
    for node in region.outputs:
        value = node.meta.get("example_value")
        if (
            not isinstance(value, torch.Tensor)
            or _storage(value) in taken
            or value.storage_offset()
        ):
            yield node
        else:
            taken.add(_storage(value))


def _storage(tensor: torch.Tensor) -> int:
    return storage_id(tensor.untyped_storage())


class _Call:
    """One region, as a call of an operator."""

    def __init__(self, region: Region, facts: dict[Node, Facts]) -> None:
        self.region, self.facts = region, facts
        self.owner = region.nodes[-1].meta[OWNER]
        self.examples = [node.meta["example_value"] for node in region.inputs]
        self.written = self._written()
        self.fused: FusedRegion | None = None
        self.number = next(_numbers)
        _calls[self.number] = self

    def add_to(self, graph: Graph, inputs: list[Node]) -> list[Node]:
        parameters = ["int call"]
        for position, example in enumerate(self.examples):
            kind = _KINDS.get(type(example), "float")
            if isinstance(example, torch.Tensor):
                kind = f"Tensor(a{position}!)" if position in self.written else "Tensor"
            parameters.append(f"{kind} input{position}")
        count = len(self.region.outputs)
        schema = f"({', '.join(parameters)}) -> ({', '.join(['Tensor'] * count)})"
        # The name is in the keys of torch's caches, which outlive the process.
        digest = hashlib.sha256(
            repr([schema, *(it.format_node() for it in self.region.nodes)]).encode()
        )
        operator = _operator(f"region_{digest.hexdigest()[:16]}", schema)
        node = graph.call_function(operator, (self.number, *inputs))
        values = [each.meta["example_value"] for each in self.region.outputs]
        outputs = [node] if count == 1 else items_of(graph, node, count)
        node.meta["example_value"] = tuple(values) or None
        for output, value in zip(outputs, values, strict=True):
            output.meta["example_value"] = value
        return outputs

    def _written(self) -> set[int]:
        """The inputs that the region writes, by a rehearsal at the sizes that Dynamo saw."""
        tensors = [n for n, each in enumerate(self.examples) if isinstance(each, torch.Tensor)]
        with no_fake_mode(), no_dispatch_modes(), contextlib.suppress(Exception):
            args = [_stand_in(each) for each in self.examples]
            options, meta = self.owner.options, torch.device("meta")
            recorder = Recorder(choose_gpu(options.target, self.examples[tensors[0]].device), meta)
            with torch.no_grad(), device_for(recorder.gpu, meta):
                record(recorder, self.region.run, (args, _on_meta), {})
            written = {
                storage_id(ref.buffer.storage)
                for op in recorder.trace.ops
                for ref in written_by(op)
            }
            if recorder.trace.saw_launch:
                # Torch keeps two arguments in one buffer only if both are declared written.
                shared = {
                    _storage(self.examples[n]) for n in tensors if _storage(args[n]) in written
                }
                return {n for n in tensors if _storage(self.examples[n]) in shared}
        return set(tensors)

    def run(self, *args: Any) -> Any:
        replays = self.owner.routes.replays
        if self.fused is None or self.fused.replays is not replays:
            self.fused = FusedRegion(self.region, self.facts, replays, self._check_writes)
        with torch.no_grad():
            return _as_returned(self.fused.function(*args))

    def _check_writes(self, call: LazyCall, args: Sequence[Any], troubled: Any) -> None:
        declared = {_storage(args[position]) for position in self.written}
        if not call.written <= declared:
            raise OptFuseError(
                f"{self.owner} writes a tensor at this size that it did not write at the first;"
                " pass dynamic=False to torch.compile"
            )

    def shapes(self, *args: Any) -> Any:
        def step(node: Node, args: Any, kwargs: Any) -> Any:
            return None if launch_of(node) else call_node(node, args, kwargs)

        with torch.no_grad():
            return _as_returned(self.region.run(args, step))


def _as_returned(outputs: tuple[Any, ...]) -> Any:
    return outputs if len(outputs) > 1 else next(iter(outputs), None)


def _on_meta(node: Node, args: Any, kwargs: Any) -> Any:
    args, kwargs = torch.fx.node.map_aggregate(
        (args, kwargs),
        lambda each: torch.device("meta") if isinstance(each, torch.device) else each,
    )
    return call_node(node, args, kwargs)


def _stand_in(example: Any) -> Any:
    """A meta tensor or a number, with no guard added on a dynamic size."""
    if isinstance(example, torch.Tensor):
        sizes, strides = ([*map(_stand_in, each)] for each in (example.shape, example.stride()))
        return torch.empty_strided(sizes, strides, dtype=example.dtype, device="meta")
    return dynamo_internals.hint_of(example)


@functools.cache
def _operator(name: str, schema: str) -> Any:
    _library.define(name + schema, tags=[torch.Tag.needs_exact_strides])
    _library.impl(name, lambda call, *args: _calls[call].run(*args), "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    shapes = lambda call, *args: _calls[call].shapes(*args)  # noqa: E731
    torch.library.register_fake(f"opt_fuse::{name}", shapes, lib=_library)
    return getattr(torch.ops.opt_fuse, name).default

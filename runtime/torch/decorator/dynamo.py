"""A fused function inside `torch.compile`: one opaque operator that calls it.

Dynamo imports this module when it first meets a fused function, and traces `call_in_graph`. The
operator is told every tensor that the call reads or writes, those of closures and modules too, so
that the graph orders its own work around it.
"""

# mypy: disable-error-code="untyped-decorator"

from __future__ import annotations

import ctypes
import enum
import functools
import hashlib
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental import symbolic_shapes

from opt_fuse.frontends import torch_internals
from opt_fuse.frontends.capture.trace import CaptureError, Ref
from opt_fuse.frontends.torch_internals import (
    no_dispatch_modes,
    no_fake_mode,
    no_function_modes,
    pytree,
)
from opt_fuse.runtime.torch.decorator.mentions import Mentions
from opt_fuse.runtime.torch.decorator.shapes import shapes_only
from opt_fuse.runtime.torch.decorator.surroundings import Path
from opt_fuse.runtime.torch.decorator.tracing import Call, FirstCall
from opt_fuse.support.nesting import leaves

comptime = torch_internals.import_comptime()
Fused = Any
"""The decorator's class. Its module imports this one."""
_CONSTANT, _TENSOR, _NUMBER, _STATE, _FRESH = range(5)
_PLAIN = (bool, str, enum.Enum, torch.dtype, torch.device)
_Route = tuple[tuple[str, Any], ...]


@dataclass
class _CallSite:
    """One call of a fused function in one graph."""

    fused: Fused
    constants: list[Any] = field(default_factory=list)
    kinds: tuple[int, ...] = ()
    """For each leaf of the arguments: a constant, a tensor or a number."""
    structure: Any = None
    plan: _Plan | None = None
    """None where Dynamo must trace the original function instead."""
    is_examined: bool = False
    is_evaluated: bool = False
    has_only_real_objects: bool = True
    """An object that the graph makes does not exist until the graph has run."""
    assigned: frozenset[str] = frozenset()
    """The variables that the graph has set so far, which also happens only after it has run."""

    def arguments(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> Any:
        sources = {_CONSTANT: iter(self.constants), _TENSOR: iter(tensors), _NUMBER: iter(numbers)}
        return pytree.tree_unflatten([next(sources[kind]) for kind in self.kinds], self.structure)


@dataclass
class _Plan:
    name: str
    """Tells programs apart in the keys of torch's caches, which outlive the process."""
    state: list[_Route]
    """Where the tensors lie that the function finds by itself. They follow the arguments'."""
    written: list[int]
    results: list[tuple[int, Any]]
    """For each leaf of the result: a constant, an input's position, or a fresh tensor's."""
    structure: Any
    layouts: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype, bool]]
    """Of each fresh result: shape, strides, type, and whether it starts inside its buffer."""
    operator: Any


class _CallSites:
    """Has an attribute for each site. Dynamo would read a dict only once, before it is filled."""


_sites = _CallSites()
_numbers = itertools.count()


def call_in_graph(fused: Fused, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    flat, structure = pytree.tree_flatten((args, kwargs))
    key = _open_site(id(fused))
    tensors, numbers, kinds = [], [], []
    for leaf in flat:
        if isinstance(leaf, torch.Tensor):
            tensors.append(leaf)
            kinds.append(_TENSOR)
        elif isinstance(leaf, int) and not isinstance(leaf, bool):
            numbers.append(leaf)
            kinds.append(_NUMBER)
        else:
            if isinstance(leaf, float):
                _add_constant(key, symbolic_shapes.guard_scalar(leaf))
            elif leaf is None or isinstance(leaf, _PLAIN):
                _add_constant(key, leaf)
            else:
                comptime(_check_origin)
                _add_object(key, id(leaf))
            kinds.append(_CONSTANT)
    _set_structure(key, tuple(kinds), pytree.tree_unflatten([0] * len(flat), structure))
    comptime(_note_assignments)
    _examine(key, tensors, numbers)
    site = getattr(_sites, key)
    plan = site.plan
    if plan is None and site.is_evaluated:
        return _outside_the_graph(fused, args, kwargs)
    if plan is None:
        return fused.__wrapped__(*args, **kwargs)
    inputs = tensors + [_follow(path, fused, args, kwargs) for path in plan.state]
    read = [each for position, each in enumerate(inputs) if position not in plan.written]
    written = [inputs[position] for position in plan.written]
    fresh = plan.operator(read, written, numbers, key, plan.name)
    fresh = (fresh,) if len(plan.layouts) == 1 else fresh
    results = [
        fresh[value] if kind == _FRESH else inputs[value] if kind == _TENSOR else value
        for kind, value in plan.results
    ]
    return pytree.tree_unflatten(results, plan.structure)


def _follow(path: _Route, fused: Fused, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    value: Any = None
    in_table = False
    for how, key in path:
        if how == "root":
            value = args if key == "args" else kwargs if key == "kwargs" else fused.__wrapped__
        elif how == "object":
            value = key.value
        elif how == "call":
            value = key()
        elif how == "item":
            value = getattr(value, key) if in_table else value[key]
        elif key != "__dict__":
            value = getattr(value, key)
        in_table = how == "attribute" and key == "__dict__"
    return value


def _traceable(path: Path, fused: Fused, args: Sequence[Any], kwargs: dict[str, Any]) -> _Route:
    """Dynamo reads a variable of a closure reliably only through a function that shares it."""
    cells = [index for index, step in enumerate(path) if step == ("attribute", "cell_contents")]
    if not cells:
        return path
    cell = _follow(path[: cells[-1]], fused, args, kwargs)
    reader = FunctionType((lambda: cell).__code__, globals(), closure=(cell,))
    return (("call", reader), *path[cells[-1] + 1 :])


@torch.compiler.assume_constant_result
def _open_site(identity: int) -> str:
    key = f"site{next(_numbers)}"
    setattr(_sites, key, _CallSite(_object_at(identity)))
    return key


@torch.compiler.assume_constant_result
def _add_constant(key: str, value: Any) -> None:
    getattr(_sites, key).constants.append(value)


@torch.compiler.assume_constant_result
def _add_object(key: str, identity: int) -> None:
    site = getattr(_sites, key)
    site.constants.append(_object_at(identity) if site.has_only_real_objects else None)


def _check_origin(context: Any) -> None:
    site = getattr(_sites, context.get_local("key").as_python_constant())
    site.has_only_real_objects &= torch_internals.predates_graph(context.get_local("leaf"))


def _note_assignments(context: Any) -> None:
    site = getattr(_sites, context.get_local("key").as_python_constant())
    effects = torch_internals.side_effects(context)
    site.assigned = frozenset(
        name
        for owner, values in effects.store_attr_mutations.items()
        for name, value in values.items()
        if owner.source is not None and not value.is_tensor()
    )


@torch.compiler.disable
def _outside_the_graph(fused: Fused, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return fused(*args, **kwargs)


def _object_at(identity: int) -> Any:
    """Dynamo in torch 2.11 hands over no object, only the `id` of one that it holds and guards."""
    return ctypes.cast(identity, ctypes.py_object).value


@torch.compiler.assume_constant_result
def _set_structure(key: str, kinds: tuple[int, ...], example: Any) -> None:
    site = getattr(_sites, key)
    site.kinds, site.structure = kinds, pytree.tree_structure(example)


@torch.compiler.allow_in_graph
def _examine(key: str, tensors: list[Any], numbers: list[Any]) -> None:
    """Dynamo runs this on its fake tensors as it traces. It adds nothing to the final graph."""
    site = getattr(_sites, key)
    if site.is_examined:
        return
    site.is_examined = True
    with no_fake_mode(), no_dispatch_modes(), no_function_modes():
        twins = [_zeros_like(each) for each in tensors]
    with no_fake_mode(), no_dispatch_modes():
        args, kwargs = site.arguments(twins, [_hint(each) for each in numbers])
        call = Call(site.fused.__wrapped__, args, kwargs, site.fused.options)
        site.is_evaluated = not call.launches
        try:
            site.plan = _plan(site, call)
        except Exception as error:
            site.fused.fall_back(error)


def _hint(size: Any) -> int:
    return int(size.node.hint) if isinstance(size, torch.SymInt) else int(size)


def _zeros_like(fake: Any) -> torch.Tensor:
    shape, strides = ([_hint(each) for each in sizes] for sizes in (fake.shape, fake.stride()))
    twin = torch.empty_strided(shape, strides, dtype=fake.dtype, device=fake.device)
    twin.untyped_storage().fill_(0)
    return twin.requires_grad_(fake.requires_grad)


def _plan(site: _CallSite, call: Call) -> _Plan:
    if not site.has_only_real_objects:
        raise CaptureError("it is given an object that was made under torch.compile")
    fused, args, kwargs = site.fused, call.args, call.kwargs
    mentions = Mentions()
    trace, paths, program = FirstCall(call, mentions).rehearse()
    if late := site.assigned & {*mentions.names, "cell_contents"}:
        raise CaptureError(f"it may read {min(late)}, which is set under torch.compile")
    inputs = [buffer.whole for buffer in trace.inputs]
    flat, structure = pytree.tree_flatten(trace.result)
    fresh = [ref for ref in trace.returned if ref not in inputs]
    buffers = [*trace.inputs, *(ref.buffer for ref in fresh)]
    if len(set(buffers)) < len(buffers):
        raise CaptureError(
            "under torch.compile, its results may not be views of its inputs or of each other"
        )
    if any(leaves(leaf, Ref) for leaf in flat if not isinstance(leaf, Ref)):
        raise CaptureError("under torch.compile, its results may not be dataclasses")

    def source(leaf: Any) -> tuple[int, Any]:
        if not isinstance(leaf, Ref):
            return _CONSTANT, leaf
        return (_FRESH, fresh.index(leaf)) if leaf in fresh else (_TENSOR, inputs.index(leaf))

    return _Plan(
        hashlib.sha256(str(program).encode()).hexdigest()[:16],
        [_traceable(path, fused, args, kwargs) for path in paths[trace.argument_count :]],
        program.parameters.written,
        [source(leaf) for leaf in flat],
        structure,
        [(ref.shape, ref.strides, ref.dtype, bool(ref.offset)) for ref in fresh],
        _operator(len(fresh), bool(program.parameters.written)),
    )


def _unpack(key: str, read: Any, written: Any, numbers: Any) -> Any:
    site = getattr(_sites, key)
    plan = site.plan
    assert plan is not None
    inputs = list(read)
    for position, tensor in zip(plan.written, written, strict=True):
        inputs.insert(position, tensor)
    return site, plan, inputs, *site.arguments(inputs, numbers)


def _fresh_in(result: Any, plan: _Plan) -> Any:
    pairs = zip(plan.results, pytree.tree_leaves(result), strict=True)
    fresh = {value: leaf for (kind, value), leaf in pairs if kind == _FRESH}
    return _returned(fresh.values(), plan)


def _returned(fresh: Iterable[torch.Tensor], plan: _Plan) -> Any:
    # Inductor takes an operator's results to be aligned.
    pairs = zip(fresh, plan.layouts, strict=True)
    tensors = tuple(each.clone() if has_offset else each for each, (*_, has_offset) in pairs)
    return tensors if len(tensors) > 1 else next(iter(tensors), None)


def _run(read: Any, written: Any, numbers: Any, key: str, name: str) -> Any:
    site, plan, inputs, args, kwargs = _unpack(key, read, written, numbers)
    # The function finds its state by itself, but the graph may be working on a newer copy.
    start = len(inputs) - len(plan.state)
    state = {
        start + i: _follow(path, site.fused, args, kwargs) for i, path in enumerate(plan.state)
    }
    stale = {i: own for i, own in state.items() if own.data_ptr() != inputs[i].data_ptr()}
    saved = {position: own.clone() for position, own in stale.items()}
    for position, own in stale.items():
        own.data.copy_(inputs[position])
    try:
        return _fresh_in(site.fused(*args, **kwargs), plan)
    finally:
        for position, own in stale.items():
            if position in plan.written:
                inputs[position].copy_(own)
            own.data.copy_(saved[position])


def _fake(read: Any, written: Any, numbers: Any, key: str, name: str) -> Any:
    site, plan, inputs, args, kwargs = _unpack(key, read, written, numbers)
    if symbolic_shapes.has_free_symbols([*inputs, *numbers]):
        with mock.patch.object(inputs[0].fake_mode, "allow_non_fake_inputs", True):
            result = shapes_only(site.fused.__wrapped__, args, kwargs, site.fused.options.target)
        return _fresh_in(result, plan)
    fresh = (
        inputs[0].new_empty_strided(shape, strides, dtype=dtype)
        for shape, strides, dtype, _ in plan.layouts
    )
    return _returned(fresh, plan)


_LIBRARY = torch.library.Library("opt_fuse", "FRAGMENT")


@functools.cache
def _operator(count: int, writes: bool) -> Any:
    """The operator with that many results: torch cannot functionalize one that returns a list."""
    name = f"call_{'in_place_' * writes}{count}"
    parameters = (
        f"Tensor[] read, Tensor{'(a!)' * writes}[] written, SymInt[] numbers, str site, str name"
    )
    results = ", ".join(["Tensor"] * count)
    _LIBRARY.define(f"{name}({parameters}) -> ({results})", tags=(torch.Tag.needs_exact_strides,))
    _LIBRARY.impl(name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"opt_fuse::{name}", _fake, lib=_LIBRARY)
    return getattr(torch.ops.opt_fuse, name).default

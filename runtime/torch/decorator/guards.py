"""Write the test of whether a call is like the one that was traced."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from opt_fuse.dialects_ext.host import ALIGNMENT, span
from opt_fuse.frontends.aliasing import overlapping
from opt_fuse.frontends.capture.trace import CaptureError, Trace, identity
from opt_fuse.frontends.torch_internals import is_autocasting
from opt_fuse.runtime.devices import LaunchSite
from opt_fuse.runtime.source import FunctionSource
from opt_fuse.runtime.torch.decorator.surroundings import (
    ARGS,
    KWARGS,
    Path,
    Snapshot,
    Survey,
    fingerprint,
)
from opt_fuse.support.nesting import leaves
from opt_fuse.targets.triton_internals import ACTIVE_DRIVER_FIELD, driver

Guard = Callable[[Any, Sequence[Any], dict[str, Any]], "tuple[torch.Tensor, ...] | None"]
"""Takes the function, the arguments and the keywords. Gives the program's inputs, if it fits."""

_MOST_PAIRS = 15
"""Up to this many pairs of tensors, testing each for overlap is faster than sorting them."""


def input_paths(survey: Survey, trace: Trace) -> list[Path] | None:
    """Where a later call finds each of the program's inputs, or None if one was not reached."""
    paths: dict[tuple[Any, ...], Path] = {}
    for path, snapshot in survey.snapshots.items():
        if snapshot.kind == "tensor" and id(snapshot.value) in trace.inspected:
            paths.setdefault(identity(snapshot.value), path)
    if any(buffer.whole.identity not in paths for buffer in trace.inputs):
        return None
    return [paths[buffer.whole.identity] for buffer in trace.inputs]


def check_lookups(survey: Survey) -> None:
    """Refuse a table that is keyed by the call's own objects: another object has another row."""
    objects = {
        id(snapshot.value)
        for snapshot in survey.snapshots.values()
        if snapshot.kind in ("tensor", "object")
    }
    for snapshot in survey.snapshots.values():
        for key in leaves(snapshot.summary) if snapshot.kind == "mapping" else ():
            if id(key) in objects or (type(key) is int and key in objects):
                raise CaptureError("it looks things up by the identity of a tensor or an object")


def write_guard(
    survey: Survey,
    trace: Trace,
    inputs: Sequence[Path],
    ignored: Collection[Path],
    site: LaunchSite | None,
) -> Guard:
    """A guard on all that the survey saw, except at the `ignored` paths. It holds no tensor."""
    writer = _Writer(survey, trace)
    with writer.source.block("try"):
        writer.settings(site)
        for path, snapshot in survey.snapshots.items():
            is_ignored = any(path[: len(each)] == each for each in ignored)
            is_used = snapshot.kind == "tensor" and id(snapshot.value) in trace.inspected
            if path in inputs or (is_used and not is_ignored):
                writer.tensor(path, snapshot.value)
            elif snapshot.is_guarded and not is_ignored:
                writer.value(path, snapshot)
        writer.aliasing()
        writer.source.line(f"return ({''.join(writer.variable(path) + ', ' for path in inputs)})")
    with writer.source.block("except Exception"):  # Something on a path is no longer there.
        writer.source.line("return None")
    return writer.source.function()


class _Writer:
    def __init__(self, survey: Survey, trace: Trace) -> None:
        self.survey = survey
        self.trace = trace
        self.source = FunctionSource("guard", "function, args, kwargs")
        self.refer = self.source.refer
        self.variables: dict[Path, str] = {}
        self.addresses: dict[str, torch.Tensor] = {}

    def unless(self, *conditions: str) -> None:
        self.source.line(f"if not ({' and '.join(conditions)}): return None")

    def variable(self, path: Path) -> str:
        if path not in self.variables:
            how, key = path[-1]
            if how == "root":
                return str(key)
            if how == "object":
                return self.refer(key.value)
            parent = self.variable(path[:-1])
            name = self.variables[path] = f"value{len(self.variables)}"
            if how == "item":
                self.source.line(f"{name} = {parent}[{self.refer(key)}]")
            else:
                self.source.line(f"{name} = {parent}.{key}")
        return self.variables[path]

    def settings(self, site: LaunchSite | None) -> None:
        """The state of torch and Triton that changes what a function does."""
        refer = self.refer
        self.unless(f"{refer(torch.get_default_dtype)}() is {refer(torch.get_default_dtype())}")
        if is_autocasting():
            self.unless(f"{refer(_autocast)}() == {refer(_autocast())}")
        else:
            self.unless(f"not {refer(is_autocasting)}()")
        if site is not None and (site.device.type != "cuda" or not self.trace.inputs):
            self.unless(f"{refer(driver)}.{ACTIVE_DRIVER_FIELD} is {refer(site.driver)}")
            self.unless(f"{refer(site.driver.get_current_device)}() == {site.index}")

    def tensor(self, path: Path, tensor: torch.Tensor) -> None:
        name, refer = self.variable(path), self.refer
        place = f"{name}.is_cpu" if tensor.is_cpu else f"{name}.device == {refer(tensor.device)}"
        self.unless(
            f"type({name}) is {refer(type(tensor))}",
            f"{name}.dtype is {refer(tensor.dtype)}",
            f"{name}.shape == {refer(tensor.shape)}",
            f"{name}.stride() == {refer(tensor.stride())}",
            place,
        )
        gradients = f"({name}.requires_grad and {refer(torch.is_grad_enabled)}())"
        self.unless(
            gradients if tensor.requires_grad and torch.is_grad_enabled() else f"not {gradients}"
        )
        if self.trace.depends_on_offsets:
            self.unless(f"{name}.storage_offset() == {tensor.storage_offset()}")
        address = f"address{len(self.addresses)}"
        self.addresses[address] = tensor
        self.source.line(f"{address} = {name}.data_ptr()")
        self.unless(f"{address} % {ALIGNMENT} == {tensor.data_ptr() % ALIGNMENT}")

    def aliasing(self) -> None:
        names, tensors = list(self.addresses), self.addresses.values()
        sizes = [span(each.shape, each.stride()) * each.itemsize for each in tensors]
        groups = overlapping([each.data_ptr() for each in tensors], sizes)
        pairs = list(itertools.combinations([i for i, size in enumerate(sizes) if size], 2))
        if groups or len(pairs) > _MOST_PAIRS:
            found = f"{self.refer(overlapping)}([{', '.join(names)}], {self.refer(sizes)})"
            self.unless(f"{found} == {self.refer(groups)}")
            return
        for one, other in pairs:
            self.unless(f"not {-sizes[other]} < {names[other]} - {names[one]} < {sizes[one]}")

    def value(self, path: Path, snapshot: Snapshot) -> None:
        if path[-1][0] == "object":
            return
        name, refer = self.variable(path), self.refer
        value, summary = snapshot.value, snapshot.summary
        same_type = f"type({name}) is {refer(type(value))}"
        match snapshot.kind:
            case "same":
                self.unless(f"{name} is {self.variable(summary)}")
            case "fixed" if type(value).__weakrefoffset__ and path[0] in (*ARGS, *KWARGS):
                self.unless(f"{name} is {refer(weakref.ref(value))}() is not None")
            case "fixed":
                self.unless(f"{name} is {refer(value)}")
            case "constant" if summary is value:
                self.unless(same_type, f"{name} == {refer(value)}")
            case "constant" if isinstance(value, float) and value == value and value:
                self.unless(same_type, f"{name} == {refer(value)}")
            case "constant":
                self.unless(same_type, f"{refer(fingerprint)}({name}) == {refer(summary)}")
            case "sequence":
                self.unless(same_type, f"len({name}) == {summary}")
            case "mapping" if summary:
                self.unless(same_type, f"tuple({name}) == {refer(summary)}")
            case "mapping":
                self.unless(same_type, f"not {name}")
            case "function":
                self.unless(f"{name}.__code__ is {refer(summary)}", same_type)
                self.unless(f"{name}.__globals__ is {refer(value.__globals__)}")
            case "object" if isinstance(value, torch.Tensor):
                layout = (value.shape, value.dtype)
                self.unless(same_type, f"({name}.shape, {name}.dtype) == {refer(layout)}")
            case "object" if summary:
                self.unless(same_type, f"len({name}.__dict__) == {summary}")
            case "object":
                self.unless(same_type, f"not getattr({name}, '__dict__', None)")
            case _:
                self.unless(same_type)


def _autocast() -> list[Any]:
    kinds = ("cpu", "cuda")
    return [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in kinds]

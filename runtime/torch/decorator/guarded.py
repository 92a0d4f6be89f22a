"""The decorator's short way into Dynamo: a graph for each state, behind Dynamo's guards."""

from __future__ import annotations

import contextlib
import gc
import itertools
import types
import warnings
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from opt_fuse.frontends.capture.modes import record
from opt_fuse.frontends.capture.recorder import Recorder
from opt_fuse.frontends.capture.segments import LayerKeys, launches_of, returned_segment
from opt_fuse.frontends.capture.trace import CaptureError, users_among
from opt_fuse.runtime.torch.graphs import FusedGraph
from opt_fuse.runtime.torch.lazy import LazyCall
from opt_fuse.runtime.torch.replays import Replays
from opt_fuse.runtime.torch.signatures import MISS
from opt_fuse.support.errors import SourceLine

if TYPE_CHECKING:
    from opt_fuse.frontends.dynamo_internals import Traced

MOST_GRAPHS = 32
"""For one module, or for a function that is no method. Further states are recorded on each call."""
MOST_FAILURES = 4
_MOST_OWNERS = 4096
_numbers = itertools.count()


def _call(function, args, kwargs):  # type: ignore[no-untyped-def]
    return function(*args, **kwargs)


@dataclass(frozen=True, eq=False, slots=True)
class _Entry:
    holds: Callable[[dict[str, Any]], bool]
    gone: list[str]
    run: Callable[[Any, Any, Any], Any]


class Untraceable(CaptureError):
    """No graph of Dynamo's stands for a call."""


class Graphs:
    """Those of one decorated function."""

    def __init__(self, function: Callable[..., Any], replays: Replays) -> None:
        self.function, self.replays = function, replays
        self.recent: list[_Entry] = []
        """All of them, with the last one used first."""
        self._by_owner: dict[int, _Entry] = {}
        """The last one that served each first argument: layers take turns, and may differ."""
        self._counts: Counter[Hashable] = Counter()
        self._failures = 0
        self._opaque: set[Any] = set()
        """The custom operators that the last trace did not look into."""
        # Dynamo learns which sizes change by the name of the code.
        code = _call.__code__.replace(co_name=f"call_{next(_numbers)}")
        self._trampoline = types.FunctionType(code, {"__name__": __name__})

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The function's result, or `MISS` if no graph's guards hold."""
        function = self.function
        given = {"function": function, "args": args, "kwargs": kwargs}
        likely = self._by_owner.get(id(args[0])) if args and self._by_owner else None
        if likely is not None and likely.holds(given) and not likely.gone:
            return likely.run(function, args, kwargs)
        for entry in self.recent:
            if entry is not likely and entry.holds(given) and not entry.gone:
                if entry is not self.recent[0]:
                    self._prefer(entry, args)
                return entry.run(function, args, kwargs)
        return MISS

    def _prefer(self, entry: _Entry, args: Sequence[Any]) -> None:
        self.recent = [entry, *(it for it in self.recent if it is not entry and not it.gone)]
        if (owner := owner_of(args)) is not None:
            if len(self._by_owner) > _MOST_OWNERS:
                self._by_owner = {}
            self._by_owner[owner] = entry

    def trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Candidate | str:
        """Trace a call before it runs, or say why not."""
        owner, most = owner_of(args), max(self.replays.options.max_signatures, MOST_GRAPHS)
        if len(self._counts) > _MOST_OWNERS:
            self._counts.clear()
        if len(self.recent) >= most or self._counts[owner] >= MOST_GRAPHS:
            return "it is called in more states than are worth a graph each"
        # A number that first differs in another module is that module's, and not a counter.
        is_new = owner is not None and not self._counts[owner] and owner not in self._by_owner
        self._counts[owner] += 1
        self._opaque = set(self.replays.opaque)
        with collected_afterwards():
            try:
                return self._candidate(args, kwargs, is_new)
            except Untraceable as error:
                return str(error)
            except Exception as error:
                return f"opt-fuse failed on its graph with {error!r}"

    def _candidate(self, args: tuple[Any, ...], kwargs: dict[str, Any], is_new: bool) -> Candidate:
        call = self.function, args, kwargs
        traced = trace_call(self._trampoline, *call, self._opaque, not self.recent)
        graph = FusedGraph(traced.graph, traced.inputs, self.replays, is_new)
        run = traced.finish(lambda *inputs: graph.forward(*inputs))
        return Candidate(
            _Entry(traced.holds, traced.gone, run), graph, traced.inputs, traced.inlined
        )

    @property
    def is_hopeless(self) -> bool:
        return self._failures >= MOST_FAILURES

    def settle(self, candidate: Candidate | str, call: LazyCall, args: Sequence[Any]) -> str | None:
        """Use a graph from now on if it does what the call then did, or give the reason not to."""
        if call.opaque != self._opaque:  # It looked into an operator that is better called.
            return None
        if isinstance(candidate, str):
            self._failures += 1
            return candidate
        if reason := _difference(candidate, call):
            self._failures += 1
            return reason
        candidate.graph.prepare(candidate.inputs, call.place)
        self._prefer(candidate.entry, args)
        return None


@dataclass(frozen=True)
class Candidate:
    entry: _Entry
    graph: FusedGraph
    inputs: list[Any]
    inlined: set[Any]


@contextlib.contextmanager
def collected_afterwards() -> Iterator[None]:
    """Dynamo leaves cycles that hold the arguments. Kept young, they are quick to collect."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.collect(0)
        if was_enabled:
            gc.enable()


def _difference(candidate: Candidate, call: LazyCall) -> str | None:
    """Why a graph cannot stand for the call that it was traced for, if it cannot."""
    if call.unguarded:
        return call.unguarded
    for operator in call.entered - candidate.inlined:
        return f"it launches inside {operator}, which Dynamo cannot look into"
    if not call.cuts and len(call.played) == 1 and candidate.graph.count_stretches() > 1:
        return "its graph has a node between two launches that they could not fuse across"
    recorder = (Recorder if call.cuts else LayerKeys)(call.gpu, call.device)
    recorder.opaque = call.opaque
    try:
        with call.place.stage():
            result = record(recorder, candidate.graph.as_traced(), candidate.inputs, {})
    except Exception as error:
        return f"its graph cannot be compared with it: {error}"
    if isinstance(recorder, LayerKeys) and call.played:
        keys = [*recorder.keys, returned_segment(recorder, result).key]
        is_same = keys == [segment.key for segment, _ in call.played]
    else:
        is_same = launches_of(recorder.trace.ops) == call.launches
    return None if is_same else "it does something else when Dynamo traces it"


def owner_of(args: Sequence[Any]) -> int | None:
    return id(args[0]) if args and isinstance(args[0], torch.nn.Module) else None


def trace_call(
    trampoline: types.FunctionType,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    opaque: Container[Any],
    expects_batches: bool = False,
) -> Traced:
    """Dynamo's trace of `trampoline(function, args, kwargs)`. Raises `Untraceable`."""
    from opt_fuse.frontends import dynamo_internals

    # Dynamo makes a size dynamic once it has changed, which would stall the second batch size.
    dynamic = {}
    for position, value in enumerate(args if expects_batches else ()):
        if type(value) is torch.Tensor:
            batch = [size + (size > 1) for size in value.shape[:-1]]
            dynamic[f"L['args'][{position}]"] = [*batch, *value.shape[-1:]]
            break
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return dynamo_internals.trace_whole(
                trampoline, (function, args, kwargs), dynamic, opaque
            )
    except Exception as error:
        reason, stack = dynamo_internals.reason_of(error)
        where = users_among(SourceLine(each.filename, each.lineno) for each in reversed(stack))
    raise Untraceable(f"Dynamo cannot trace it: {reason}", where)

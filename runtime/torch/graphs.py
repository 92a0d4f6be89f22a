"""Run one of Dynamo's graphs, with each of its regions replayed fused."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from opt_fuse.frontends.capture import device_of
from opt_fuse.frontends.capture.descriptions import description_of, revision
from opt_fuse.frontends.capture.modes import record
from opt_fuse.frontends.capture.recorder import Recorder
from opt_fuse.frontends.capture.segments import returned_segment
from opt_fuse.frontends.capture.subclasses import is_self_contained
from opt_fuse.frontends.capture.trace import CaptureError, TrackedInt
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
)
from opt_fuse.frontends.torch_internals import count_dispatch_modes
from opt_fuse.passes.importing.native_operators import undescribed
from opt_fuse.runtime.torch.lazy import LazyCall
from opt_fuse.runtime.torch.options import DISABLE, ENVIRONMENT, Place, must_run_as_written
from opt_fuse.runtime.torch.pure import Entries, only_replay
from opt_fuse.runtime.torch.replays import Replays
from opt_fuse.runtime.torch.signatures import MISS, Signature, Unsignable
from opt_fuse.support.nesting import leaves

ORDERED = "it may have effects beyond its results, or needs gradients"
_MOST_NUMBERS = 256
"""After this many recordings, a graph's numbers are not taken for indices of layers."""
_MOST_IDLE = 8
"""A region that has gained nothing at this many sizes in a row is not recorded again."""
_NO_KEYWORDS: dict[str, Any] = {}


class FusedRegion:
    """A region as a function. `learn` is told the nodes that it would be better without."""

    def __init__(
        self,
        region: Region,
        facts: dict[Node, Facts],
        replays: Replays,
        learn: Callable[[LazyCall, Sequence[Any], dict[Node, str]], None],
    ) -> None:
        self.region, self.facts, self.replays, self.learn = region, facts, replays, learn
        self.variables = region.variables()
        self._idle_recordings = 0
        self.entries = entries = Entries(replays.options.max_signatures, self.variables)

        def fused(*args: Any) -> Any:
            if (DISABLE in ENVIRONMENT or count_dispatch_modes()) and must_run_as_written():
                return self._unfused(device_of(leaves(args, torch.Tensor)), *args)
            result = entries.recent(args, _NO_KEYWORDS)
            if result is MISS and (result := entries.call(args, _NO_KEYWORDS)) is MISS:
                return self._record(args)
            return result

        self.function = fused

    def _record(self, args: Sequence[Any]) -> Any:
        try:
            signature = Signature(args, _NO_KEYWORDS, False, self.variables)
        except Unsignable:
            signature = None
        call = LazyCall(self.replays, self.replays.options.place(leaves(args, torch.Tensor)))
        call.imports &= signature is not None
        call.tracks_gradients = False  # No node of a region needs them.
        troubled: dict[Node, str] = {}
        reasons: dict[Node, str] = {}
        faults: list[Exception] = []

        def step(node: Node, args: Any, kwargs: Any) -> Any:
            def on_obstacle(obstacle: CaptureError) -> None:
                if launch_of(node) is not None:
                    faults.append(obstacle)
                reasons[node] = obstacle.message

            cuts = call.cuts
            with call.unit(on_obstacle):
                value = call_node(node, args, kwargs, self.facts[node].where)
            # A subclass may take an ordered step and then launch, in one node.
            if call.cuts > cuts and launch_of(node) is None and not call.unguarded:
                troubled[node] = reasons.get(node, ORDERED)
            return value

        result = call.run(self.region.run, (self._tracked(args), step), {})
        is_repeated = signature is not None and not troubled
        if signature is not None and is_repeated:
            is_repeated = self._add_entry(signature, call, result, bool(faults))
        if not call.saw_launch and not troubled:
            troubled = self._better_left_out(call, is_repeated)
        self.learn(call, args, troubled)
        for fault in faults + call.faults:
            self.replays.fall_back(fault)
        return result

    def _add_entry(self, signature: Signature, call: LazyCall, result: Any, failed: bool) -> bool:
        """Whether calls like this one need no recording, once they have a program."""
        try:
            if failed or call.faults:
                unfused = functools.partial(self._unfused, call.device)
                self.entries.add_unfused(signature, call.place, unfused)
            elif call.unguarded or call.entered:
                return False
            elif self.replays.listener is not None or only_replay(call)[1] is None:
                return True
            elif call.is_idle:
                self.entries.add_unfused(signature, call.place, self._as_written)
            else:
                self.entries.add(signature, *only_replay(call), call.place, result)
        except Unsignable:
            return False
        return True

    def _better_left_out(self, call: LazyCall, is_repeated: bool) -> dict[Node, str]:
        """The nodes of a region with no launch for which a replay costs more than it gains."""
        nodes = [node for node in self.region.nodes if launch_of(node) is None]
        unguarded = {
            node: f"no guard covers the tensor subclass {kind.__name__}"
            for node in nodes
            for kind in self.facts[node].subclasses
            if not is_self_contained(kind)
        }
        self._idle_recordings = self._idle_recordings + 1 if call.is_idle else -sys.maxsize
        is_trivial = sum(len(segment.trace.ops) for segment, _ in call.played) < 2
        is_idle = call.is_idle and (is_trivial or not call.imports)
        if is_idle or not is_repeated or self._idle_recordings >= _MOST_IDLE:
            return unguarded or dict.fromkeys(nodes, "")
        return {}

    @functools.cached_property
    def _as_written(self) -> Callable[..., Any]:
        return self.region.as_function()

    def _unfused(self, device: torch.device, *args: Any) -> Any:
        with self.replays.options.as_written(device):
            return self._as_written(*args)

    def prepare(self, args: Sequence[Any], place: Place) -> None:
        """If there is a program for these arguments, have the next such call go straight to it."""
        recorder = Recorder(place.gpu, place.device)
        recorder.tracks_gradients = False
        with contextlib.suppress(Unsignable, CaptureError), place.stage():
            result = record(recorder, self.region.run, (self._tracked(args), call_node), {})
            segment = returned_segment(recorder, result)
            signature = Signature(args, _NO_KEYWORDS, False, self.variables)
            self.entries.add(signature, segment, self.replays.find(segment, place), place, result)

    def _tracked(self, args: Sequence[Any]) -> list[Any]:
        return [_tracked(each, n) if n in self.variables else each for n, each in enumerate(args)]


def _tracked(value: Any, position: int) -> Any:
    if type(value) is not int:
        return value
    tracked = TrackedInt(value)
    tracked.position = position
    return tracked


class FusedGraph:
    """Its `forward` stands for the graph's, and is replaced as regions turn out to be smaller.

    `keeps_numbers` is for numbers that are known to take few values, as a layer's index does.
    """

    def __init__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        replays: Replays,
        keeps_numbers: bool = False,
    ) -> None:
        self.replays, self.keeps_numbers = replays, keeps_numbers
        self.recordings = 0
        self.device = device_of(leaves(inputs, torch.Tensor))
        self.graph = Graph()
        self.graph.output(self.graph.graph_copy(module.graph, {}))
        self.facts = {node: facts_of(node) for node in self.graph.nodes}
        self._hoisted = hoist_numbers(self.graph, self.facts)
        self.left_out = set(self._hoisted)
        self.attributes = {
            node.target: functools.reduce(getattr, node.target.split("."), module)
            for node in self.graph.nodes
            if node.op in ("get_attr", "call_module")
        }
        for node in self.graph.nodes:
            node.meta.clear()  # It holds Dynamo's state, and through that the first call's tensors.
        self.regions: dict[Region, FusedRegion] = {}
        self._split()
        if replays.listener is not None:
            inside = {node for region in self.regions for node in region.nodes}
            nodes = list(self.graph.nodes)
            places = [position for position, node in enumerate(nodes) if node in inside] or [0]
            between = [it for it in nodes[places[0] : places[-1]] if it.op.startswith("call")]
            between += [it for it in nodes if self.facts[it].custom]
            self._note({it: ORDERED for it in between if not self.facts[it].is_recordable})

    def count_stretches(self) -> int:
        """How many regions would have launches if no size or number ever changed."""
        regions = regions_of(self.graph, self.facts, self.left_out, lambda _: frozenset())
        return sum(
            any(launch_of(it) or self.facts[it].custom for it in each.nodes) for each in regions
        )

    def as_traced(self) -> Callable[..., Any]:
        module = GraphModule(self.attributes, replace_regions(self.graph, {}))
        forward: Callable[..., Any] = module.forward
        return forward

    def prepare(self, inputs: Sequence[Any], place: Place) -> None:
        """`FusedRegion.prepare`, for the regions that take nothing but the graph's inputs."""
        given = dict(zip(self.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for region, fused in self.regions.items():
            if all(node in given for node in region.inputs):
                fused.prepare([given[node] for node in region.inputs], place)

    def _note(self, reasons: dict[Node, str]) -> None:
        for node, reason in reasons.items() if self.replays.listener else ():
            custom = self.facts[node].custom
            if reason == ORDERED and custom and (refusal := undescribed(str(custom))):
                reason = f"{refusal.detail}. {refusal.reason.remedy}"
            if reason:
                name = custom or getattr(node.target, "__name__", node.target)
                self.replays.splits[f"{self.facts[node].where}: {name}: {reason}"] = None

    def _split(self) -> None:
        facts, opaque = self.facts, self.replays.opaque
        called = [each for each in opaque if not description_of(each)]
        self.left_out.update(node for node in facts if facts[node].custom in called)
        symbols_of = operator.attrgetter("sizes" if self.keeps_numbers else "symbols")
        self.regions = {
            region: self.regions.get(region)
            or FusedRegion(region, facts, self.replays, self._learn)
            for region in regions_of(self.graph, facts, self.left_out, symbols_of)
        }
        calls = {each: functools.partial(_add_call, self.regions[each]) for each in self.regions}
        graph = replace_regions(self.graph, calls)  # type: ignore[arg-type]
        module = GraphModule(self.attributes, graph)
        forward: Callable[..., Any] = module.forward
        options = self.replays.options

        def on_the_cpu(*inputs: Any) -> Any:
            with options.as_written(self.device):
                return forward(*inputs)

        # A node that stays with torch may launch too, and on the CPU that needs the evaluator.
        inside = {node for region in self.regions for node in region.nodes}
        may_launch = self.attributes or any(
            facts[it].may_launch for it in facts.keys() - inside if it.op.startswith("call")
        )
        is_staged = may_launch and not options.launches_on(self.device)
        self.forward = on_the_cpu if is_staged else forward
        if any(each.custom for each in facts.values()):
            self.forward = self._until_described(self.forward)

    def _until_described(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """A change of descriptions changes which nodes belong in regions."""
        known = revision()

        def checked(*inputs: Any) -> Any:
            if revision() == known:
                return forward(*inputs)
            self.left_out = set(self._hoisted)
            self._split()
            return self.forward(*inputs)

        return checked

    def _learn(self, call: LazyCall, args: Sequence[Any], troubled: dict[Node, str]) -> None:
        self.recordings += 1
        is_mistaken = self.keeps_numbers and self.recordings > _MOST_NUMBERS
        if troubled or is_mistaken:
            self.keeps_numbers &= not is_mistaken
            self.left_out.update(troubled)
            self._note(troubled)
            self._split()


def _add_call(fused: FusedRegion, graph: Graph, inputs: list[Node]) -> list[Node]:
    node = graph.call_function(fused.function, tuple(inputs))
    return items_of(graph, node, len(fused.region.outputs))

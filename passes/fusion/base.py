"""What the fusion passes share: finding pairs of groups, and merging those that may be merged."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from opt_fuse.dialects_ext import variables
from opt_fuse.dialects_ext.bindings import erase, ir
from opt_fuse.dialects_ext.builder import attribute, defining_op
from opt_fuse.dialects_ext.expr import Write
from opt_fuse.dialects_ext.expr.group import Buffer, Computation, Group, renumber
from opt_fuse.dialects_ext.expr.group_builder import create_group
from opt_fuse.dialects_ext.host import HostFunction, Storage
from opt_fuse.dialects_ext.launch_options import Options, common_options
from opt_fuse.dialects_ext.numerics import bounds
from opt_fuse.passes.analysis.dependences import Dependences, Node
from opt_fuse.passes.failures import contained
from opt_fuse.passes.framework import HostPass, Policy
from opt_fuse.passes.fusion import policy
from opt_fuse.passes.fusion.fills import with_known_zeros
from opt_fuse.passes.fusion.merging import merge
from opt_fuse.passes.fusion.orders import check_orders
from opt_fuse.passes.fusion.pinning import rely_on
from opt_fuse.passes.planning.schedule import TOO_LARGE, schedule
from opt_fuse.passes.remarks import Refusal, Report
from opt_fuse.support.errors import OptFuseError

_FIRST_MOST_RESULTS = 8
"""The most results of a merge in the first round. Each round doubles it.

A merge takes time in proportion to its groups' size, so growing one group by a launch at a time
would take quadratic time.
"""


@dataclass(frozen=True)
class FusionPass(HostPass):
    """Merges pairs of groups until none is left. A subclass says which pairs are its own."""

    fusion: Policy = Policy.AUTO

    def partners(self, node: Node, dependences: Dependences) -> Iterable[Node]:
        """The earlier nodes that a group might merge with."""
        return dependences.producers(node)

    def takes(self, first: Group, second: Group) -> bool:
        raise NotImplementedError

    def takes_result(self, writes: Sequence[Write]) -> bool:
        """Whether a merge still belongs to this pass, now that its result is known."""
        return True

    def run(self, host: HostFunction, report: Report) -> None:
        if self.fusion is not Policy.NEVER:
            self.fuse(host, Dependences(host), report)

    def fuse(self, host: HostFunction, dependences: Dependences, report: Report) -> None:
        refused: dict[tuple[Node, Node], Refusal] = {}
        postponed: list[Node] = []
        most_results = _FIRST_MOST_RESULTS

        def grown(second: Node) -> Node | None:
            for first in self.partners(second, dependences):
                earlier = refused.get((first, second))
                if earlier is not None and earlier.reason is TOO_LARGE:
                    continue
                if _results(first) + _results(second) > most_results:
                    postponed.append(second)
                    continue
                try:
                    with contained(OptFuseError):
                        if merged := self._try(host, dependences, first, second, report):
                            return merged
                except Refusal as refusal:
                    refused[first, second] = refusal
            return None

        # A merge may remove what stood between two other groups, so go round until none is made.
        while True:
            nodes = dependences.nodes
            for node in nodes:
                while node.group and node in dependences and (merged := grown(node)):
                    node = merged
            if not postponed and len(dependences.nodes) == len(nodes):
                break
            postponed.clear()
            most_results *= 2
        for (first, second), reason in refused.items():
            if first in dependences and second in dependences:
                report.apart(first.op, second.op, reason, f"{first.label} and {second.label}")

    def _try(
        self,
        host: HostFunction,
        dependences: Dependences,
        first: Node,
        second: Node,
        report: Report,
    ) -> Node | None:
        if not (first.group and second.group and self.takes(first.group, second.group)):
            return None
        parts = first.group, second.group
        for name in (*parts[0].names, *parts[1].names):
            if name in report.barred:
                raise report.barred[name]
        storages = list(dict.fromkeys(parts[0].storages + parts[1].storages))
        slots = {storage: slot for slot, storage in enumerate(storages)}
        needed = tuple(
            dependences.is_needed(node, write, ignoring=second)
            for node, part in zip((first, second), parts, strict=True)
            for write in part.computation.writes
        )
        early, late = (
            renumber(
                with_known_zeros(host, dependences, node),
                {old: slots[storage] for old, storage in enumerate(part.storages)},
            )
            for node, part in zip((first, second), parts, strict=True)
        )
        try:
            writes = merge(early, late, needed)
            if not writes or not self.takes_result(writes):
                return None
            if host.is_batch_invariant:
                check_orders(early, late, writes, report.context.gpu)
            options = common_options(parts[0].options, parts[1].options)
            place = dependences.meeting_place(first, second)
            schedule(writes)
        except RecursionError:
            raise TOO_LARGE("their expressions nest too deeply") from None
        why = ""
        if self.fusion is Policy.AUTO:
            merged = Computation(tuple(map(Buffer.of, storages)), writes)
            why = ": " + policy.judge(host, merged, parts, report.context)
        _keep_pins(host, dependences, first, second, place, needed)
        group = _replace(parts, storages, writes, options, place.op)
        report.passed(group.op, "fused", f"{first.label} and {second.label} are one kernel{why}")
        for node in (first, second):
            dependences.remove(node)
            report.withdraw(node.op)
            erase(node.op)
        dependences.add(node := Node.of_group(group, place.position))
        return node


def _keep_pins(
    host: HostFunction,
    dependences: Dependences,
    first: Node,
    second: Node,
    place: Node,
    needed: Sequence[bool],
) -> None:
    """A merge relies on what the other launches touch: to move, to drop writes, to know zeros."""
    if not variables.pinned(host):
        return
    moved, is_needed = first if place is second else second, iter(needed)
    rely_on(host, dependences, range(first.position, second.position + 1), {*moved.storages})
    for node in (first, second):
        group = node.group
        assert group is not None
        writes = group.computation.writes
        dropped = {group.storages[write.buffer] for write in writes if not next(is_needed)}
        rely_on(host, dependences, range(node.position, sys.maxsize), dropped)
        if tuple(with_known_zeros(host, dependences, node)) != writes:
            rely_on(host, dependences, range(node.position), {*node.reads})


def _results(node: Node) -> int:
    return len(node.group.computation.writes) if node.group else 0


def _replace(
    parts: Sequence[Group],
    storages: Sequence[Storage],
    writes: Sequence[Write],
    options: Options,
    place: ir.Operation,
) -> Group:
    """Build the merged group before `place`, at the line of its dot if it has one."""
    names = list(dict.fromkeys(name for part in parts for name in part.names))
    located = max(reversed(parts), key=lambda part: bool(part.computation.dots))
    with ir.InsertionPoint(place), located.op.location:
        group = create_group(storages, writes, names, options=options)
    if inherited := bounds.union(part.inherited_bound for part in parts):
        group.op.attributes[bounds.ATTRIBUTE] = attribute(bounds.to_attribute({0: inherited}))
    moved_up = place != parts[-1].op
    for storage in group.storages:
        allocation = defining_op(storage.root)
        if moved_up and allocation is not None and not allocation.is_before_in_block(group.op):
            allocation.move_before(group.op)
    return group

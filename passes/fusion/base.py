"""What the fusion passes share: finding pairs of groups, and merging those that may be merged."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from opt_fuse.dialects_ext.expr import Write
from opt_fuse.dialects_ext.expr.group import Group
from opt_fuse.dialects_ext.host import HostFunction
from opt_fuse.passes.analysis.dependences import Dependences, Node
from opt_fuse.passes.failures import contained
from opt_fuse.passes.framework import HostPass, Policy
from opt_fuse.passes.fusion.proposals import make, propose
from opt_fuse.passes.planning.schedule import TOO_LARGE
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

    def rivals(self, node: Node, dependences: Dependences) -> Iterable[Node]:
        """The earlier groups that a group joins instead, where `auto` predicts more gain there."""
        return ()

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
        """What stands in the place of `second` after a merge, if one is made."""
        if not (first.group and second.group and self.takes(first.group, second.group)):
            return None
        proposed = partial(propose, host, dependences, report, self.fusion, self.takes_result)
        if (own := proposed(first, second)) is None:
            return None
        for rival in self.rivals(first, dependences) if own.benefit else ():
            with suppress(Refusal):
                if (other := proposed(rival, first)) and other.gain > own.gain:
                    make(host, dependences, other, report)
                    return second
        return make(host, dependences, own, report)


def _results(node: Node) -> int:
    return len(node.group.computation.writes) if node.group else 0

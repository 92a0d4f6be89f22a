from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from opt_fuse.dialects_ext.expr.group import Group
from opt_fuse.passes.analysis.dependences import Dependences, Node
from opt_fuse.passes.fusion.base import FusionPass


@dataclass(frozen=True)
class FusePrologue(FusionPass):
    """Merge producers, with their row and group reductions, into the operands of a dot.

    Every column of tiles repeats a prologue, so under `auto` a quantizer joins only at small M.
    A map joins the dot-free group before it instead, if that is predicted to gain more.
    """

    name = "fuse-prologue"

    def rivals(self, node: Node, dependences: Dependences) -> Iterable[Node]:
        if node.group is None or any(write.value.height for write in node.group.computation.writes):
            return ()
        producers = dependences.producers(node)
        return [each for each in producers if each.group and not each.group.computation.dots]

    def takes(self, first: Group, second: Group) -> bool:
        return bool(second.computation.dots) and not first.computation.dots

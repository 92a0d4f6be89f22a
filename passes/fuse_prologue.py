from __future__ import annotations

from dataclasses import dataclass

from opt_fuse.dialects_ext.expr.group import Group
from opt_fuse.passes.fusion.base import FusionPass


@dataclass(frozen=True)
class FusePrologue(FusionPass):
    """Merge producers, with their row and group reductions, into the operands of a dot.

    Every column of tiles repeats a prologue, so under `auto` a quantizer joins only at small M.
    """

    name = "fuse-prologue"

    def takes(self, first: Group, second: Group) -> bool:
        return bool(second.computation.dots) and not first.computation.dots

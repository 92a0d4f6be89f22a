from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from opt_fuse.dialects_ext.expr import Write
from opt_fuse.dialects_ext.expr.group import Group
from opt_fuse.passes.fusion.base import FusionPass
from opt_fuse.passes.planning.schedule import reductions_of_dots


@dataclass(frozen=True)
class FuseEpilogue(FusionPass):
    """Merge the elementwise consumers of a dot into its group: scales, bias, activation, cast.

    Two dots whose results one consumer joins end up side by side.
    """

    name = "fuse-epilogue"

    def takes(self, first: Group, second: Group) -> bool:
        return bool(first.computation.dots)

    def takes_result(self, writes: Sequence[Write]) -> bool:
        # A reduction along the result's rows does better in the prologue of the next dot.
        return not reductions_of_dots(write.value for write in writes)

"""Which other launches a merge relies on, where what they touch depends on a pinned variable."""

from __future__ import annotations

from collections.abc import Set

from opt_fuse.dialects_ext import variables
from opt_fuse.dialects_ext.host import HostFunction, Storage
from opt_fuse.passes.analysis.dependences import Dependences


def rely_on(
    host: HostFunction, dependences: Dependences, positions: range, storages: Set[Storage]
) -> None:
    """Keep the pins of the groups at these positions whose launches are given these storages.

    At another value of its variables, such a launch may touch any part of them.
    """
    if not (storages and variables.pinned(host)):
        return
    for node in dependences.nodes:
        operands = list(node.op.operands)
        if node.position in positions and variables.tentative(operands):
            given = (view.storage for value in operands if (view := host.view(value)))
            if not storages.isdisjoint(given):
                variables.keep_pinned(operands)

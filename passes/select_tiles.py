from __future__ import annotations

import math
from dataclasses import dataclass

from opt_fuse.dialects_ext.builder import attribute
from opt_fuse.dialects_ext.host import HostFunction
from opt_fuse.passes.analysis.expr import Reduction
from opt_fuse.passes.analysis.group import Computation, groups_of
from opt_fuse.passes.analysis.schedule import schedule, sides_of
from opt_fuse.passes.emission.blocks import power_of_two_above
from opt_fuse.passes.framework import HostPass, Policy, target_name
from opt_fuse.passes.remarks import Report
from opt_fuse.targets.gpus import Gpu, gpu_named
from opt_fuse.targets.tiles import Tile


def pick_tile(computation: Computation, gpu: Gpu) -> Tile:
    plan = schedule(computation.writes)
    if plan.dots:
        m, n = (axis.size if axis else 1 for axis in sides_of(plan.dots[0]))
        block_m = max(gpu.arch.min_block_m, min(64, power_of_two_above(m)))
        return Tile(
            block_m,
            32 if m <= 16 else 64,
            256 if m <= 16 else 128,
            4,
            3 if gpu.arch.async_copy else 2,
        )
    loops = math.prod(power_of_two_above(axis.size) for axis in plan.stores[0].loops)
    reduced = [power_of_two_above(n.axis.size) for n in plan.nodes if isinstance(n, Reduction)]
    block_k = min(max([loops, *reduced]), 4096)
    last = power_of_two_above(plan.grid[-1].size) if plan.grid and loops == 1 else 1
    block_n = min(last, max(1, 1024 // block_k))
    return Tile(max(1, 1024 // (block_k * block_n)), block_n, block_k, 4, 1)


@dataclass(frozen=True)
class SelectTiles(HostPass):
    """Choose a tile for each group that was merged or imported."""

    name = "select-tiles"
    fusion: Policy = Policy.AUTO
    retile: bool = False

    def run(self, host: HostFunction, report: Report) -> None:
        gpu = gpu_named(target_name(host.op))
        for group in groups_of(host):
            if group.tile is None and (self.retile or not group.has_origin):
                group.op.attributes["tile"] = attribute(pick_tile(group.computation, gpu).as_dict())

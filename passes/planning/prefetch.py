"""Which lines of its weights a program requests before anything else."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.expr import Dot, Expr, Load
from opt_fuse.dialects_ext.expr.index import ZERO, Axis, ceil_div
from opt_fuse.passes.planning.plan import Block, KernelPlan, Lane
from opt_fuse.passes.planning.schedule import dots_in
from opt_fuse.targets.cost.search_space import covering
from opt_fuse.targets.strategies import Role

LINE_BYTES = 128
_MOST_REQUESTS = 16
"""For each thread. Each is an instruction and its address."""


@dataclass(frozen=True)
class _Weights:
    load: Load
    across: Mapping[Axis, int]
    """How much of each axis of the weights' own side a program holds at once."""
    along: tuple[Axis, ...]
    """The axes of K, the fastest first."""

    def stride(self, axis: Axis) -> float:
        """In elements, on average: a half where two codes share one."""
        offset = self.load.offset
        low, high = offset.substitute({a: ZERO for a in offset.grains if a != axis}).bounds
        return max(high - low, 1) / max(axis.size - 1, 1)

    def bytes_in(self, extents: Mapping[Axis, int]) -> float:
        grains = self.load.offset.grains
        shares = (max(1, n * min(self.stride(a), 1 / grains[a])) for a, n in extents.items())
        return self.load.format.bytes * math.prod(shares)

    @property
    def bytes(self) -> float:
        return self.bytes_in({**self.across, **{axis: axis.size for axis in self.along}})

    def step(self, axis: Axis) -> int:
        """How many positions apart two requests are."""
        in_line = int(LINE_BYTES / self.load.format.bytes / self.stride(axis))
        return max(self.load.offset.grains[axis], covering(in_line + 1) // 2)


def first_lines(plan: KernelPlan, values: Iterable[Expr], scalars: Collection[Axis]) -> list[Load]:
    """Loads with one lane in each line, guarded as the dots' own are, and so inside their buffers.

    `values` are what one program computes, and `scalars` are the axes that say which program it is.
    """
    if (role := plan.start.weights) is None:
        return []
    found = {}
    for dot in dots_in(values):
        for each in _weights_of(dot, role, plan.side(role).lanes, scalars):
            first = each.load.offset.substitute(dict.fromkeys(each.along, ZERO))
            found[each.load.buffer, first] = each
    # Scales and zero points are too few to matter.
    most = max((each.bytes for each in found.values()), default=0)
    large = [each for each in found.values() if 4 * each.bytes > most]
    requests = _MOST_REQUESTS * plan.tile.num_warps * plan.gpu.arch.warp_size
    lines = []
    for each in large:
        programs = math.prod(axis.size for axis in each.load.offset.grains if axis in scalars)
        wanted = plan.start.core_bytes * max(1, plan.gpu.cores * plan.share / programs)
        lines.append(_lines(each, wanted / len(large), requests // len(large)))
    return [each for each in lines if isinstance(each, Load)]


def _weights_of(dot: Dot, role: Role, lanes: int, scalars: Collection[Axis]) -> Iterable[_Weights]:
    side, other = (dot.lhs, dot.rhs) if role is Role.ROW else (dot.rhs, dot.lhs)
    for load in (node for node in expr.nodes([side]) if isinstance(node, Load)):
        only_guarded = load.grains.keys() - load.offset.grains.keys() - set(scalars)
        first = expr.substitute(load, dict.fromkeys(only_guarded, ZERO))
        axes = sorted(axis for axis in load.offset.grains if axis not in scalars)
        looped = side.grains.keys() - other.grains.keys() - {dot.axis}
        across = {a: min(a.size, lanes) for a in axes if isinstance(a, Lane) or a in looped}
        along = sorted((a for a in axes if a not in across), key=lambda axis: axis != dot.axis)
        if along and isinstance(first, Load):
            yield _Weights(first, across, tuple(along))


def _lines(weights: _Weights, wanted: float, most: int) -> Expr:
    """The first positions of K that hold `wanted` bytes, or else that take `most` requests."""
    extents = {**weights.across, **dict.fromkeys(weights.along, 1)}

    def count(axis: Axis) -> int:
        return covering(ceil_div(extents[axis], weights.step(axis)))

    for axis in weights.along:
        while extents[axis] < axis.size and weights.bytes_in(extents) < wanted:
            if 2 * math.prod(map(count, extents)) > most:
                break
            extents[axis] = min(2 * extents[axis], axis.size)
    mapping = {}
    for number, axis in enumerate(sorted(extents, key=weights.stride, reverse=True)):
        mapping[axis] = Lane(Block(count(axis), Role.DEPTH), 3, number).index * weights.step(axis)
    return expr.substitute(weights.load, mapping)

"""Divides a kernel into sections: writes that share no work, each done by programs of their own."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import lru_cache

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.expr import Dot, Load, Write
from opt_fuse.dialects_ext.expr.group import Computation
from opt_fuse.passes.analysis.normal_form import normalize
from opt_fuse.passes.analysis.overlap import may_overlap
from opt_fuse.passes.planning.schedule import dots_in, schedule
from opt_fuse.targets.cost.problems import Matmul

Section = tuple[Write, ...]


def sections_of(computation: Computation) -> list[Computation]:
    """The first has the most dots, and then the most work. Each has all the buffers."""
    if len(found := sections(computation.writes)) == 1:
        return [computation]
    return [Computation(computation.buffers, writes) for writes in found]


def check_schedule(writes: tuple[Write, ...]) -> None:
    """Raises a `Refusal` if no order of the loads and stores is safe."""
    for section in sections(writes):
        schedule(section)


@lru_cache(maxsize=1 << 10)
def sections(writes: tuple[Write, ...]) -> tuple[Section, ...]:
    """Products of different shapes get a section each, and the first takes the other writes.

    Products of one shape stay together, since one K loop then loads their input once.
    """
    if len(writes) < 2:
        return (writes,)
    products = {write: dots_in([normalize(write).value]) for write in writes}
    found = _connected({w: set(map(identity_of, dots)) for w, dots in products.items() if dots})
    shapes = [
        sorted({identity_of(d): _shape(d) for w in each for d in products[w]}.values())
        for each in found
    ]
    if all(shape == shapes[0] for shape in shapes):
        return (writes,)
    work = {each: sum(map(math.prod, shape)) for each, shape in zip(found, shapes, strict=True)}
    counts = dict(zip(found, map(len, shapes), strict=True))
    found.sort(key=lambda each: (-counts[each], -work[each]))
    found[0] += tuple(write for write in writes if not products[write])
    return (writes,) if _race(found) else tuple(found)


def identity_of(dot: Dot) -> Hashable:
    """What two dots share if they are one product, whatever their axes are called."""
    return tuple(
        frozenset((load.buffer, load.offset.bounds[0]) for load in _loads([side]))
        for side in dot.children
    )


def _shape(dot: Dot) -> list[int]:
    return [dot.axis.size, *sorted(axis.size for axis in dot.grains)]


def _loads(roots: Sequence[expr.Expr]) -> list[Load]:
    return [node for node in expr.nodes(roots) if isinstance(node, Load)]


def _connected(uses: dict[Write, set[Hashable]]) -> list[Section]:
    """The writes in sets that use nothing in common, all in their given order."""
    found: list[tuple[set[Write], set[Hashable]]] = []
    for write, used in uses.items():
        members = {write}
        for other in [each for each in found if not used.isdisjoint(each[1])]:
            found.remove(other)
            members, used = members | other[0], used | other[1]
        found.append((members, used))
    return [tuple(write for write in uses if write in members) for members, _ in found]


def _race(found: Sequence[Section]) -> bool:
    """Whether one section may read what another writes. Their programs run in any order."""
    loads = {each: _loads([write.value for write in each]) for each in found}
    return any(
        write.buffer == load.buffer and may_overlap(write, load)
        for writer, reader in itertools.permutations(found, 2)
        for write in writer
        for load in loads[reader]
    )


def as_one_product(problems: Sequence[Matmul]) -> Matmul:
    """Sections share a tile, so it is chosen for the one whose programs hold the most.

    That one is widened until it has the work of all, and is offered only what suits them all.
    """
    lead = max(problems, key=lambda p: (p.column_sweeps, p.dots, p.rhs.bits, p.operations))
    growth = sum(problem.operations for problem in problems) / lead.operations
    if lead.column_sweeps:
        lead = replace(lead, batch=math.ceil(lead.batch * growth))
    elif len({problem.m for problem in problems}) > 1:
        lead = replace(lead, m=math.ceil(lead.m * growth))
    else:
        widest = max(problem.tiled_n for problem in problems if problem.dots == lead.dots)
        lead = replace(lead, n=math.ceil(lead.n * growth), n_run=widest)
    operands = (problem.lhs for problem in problems)
    return replace(
        lead,
        lhs=max([lead.lhs, *operands], key=lambda lhs: lhs.instructions + lhs.sweep_instructions),
        splittable=all(
            p.splittable and (p.k, p.k_group) == (lead.k, lead.k_group) for p in problems
        ),
        fixed_depth=max(problem.fixed_depth for problem in problems),
        exact_products=all(problem.exact_products for problem in problems),
        is_precise_fp8=any(problem.is_precise_fp8 for problem in problems),
        has_one_loop=all(problem.has_one_loop for problem in problems),
        scales_each_column=any(problem.scales_each_column for problem in problems),
    )

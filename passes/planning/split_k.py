"""Deterministic split-K: the parts of a sum, and the second group that may add them in order."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import reduce

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.bindings import erase, ir
from opt_fuse.dialects_ext.builder import attribute
from opt_fuse.dialects_ext.expr import Dot, Expr, Reduce, Reduction, Write
from opt_fuse.dialects_ext.expr.group import Group
from opt_fuse.dialects_ext.expr.group_builder import create_group
from opt_fuse.dialects_ext.expr.index import Axis, Index, join_digits
from opt_fuse.dialects_ext.host import ALIGNMENT, Storage
from opt_fuse.dialects_ext.host_ops import create_alloc
from opt_fuse.dialects_ext.numerics import bounds
from opt_fuse.passes.analysis.normal_form import normalize
from opt_fuse.passes.planning.dot_work import sums_over_k
from opt_fuse.passes.planning.plan import KernelPlan
from opt_fuse.passes.planning.sections import check_schedule
from opt_fuse.passes.planning.workload import describe
from opt_fuse.passes.remarks import Reason
from opt_fuse.targets.cost.problems import Matmul

PARTS_CANNOT_MEET = Reason(
    "parts-cannot-meet",
    "A tile asks that a split K finish in one launch, and the kernel's programs do not each hold "
    "one equal part of each sum.",
    "Leave out `one_launch`, so that a second launch adds the parts",
)


def part_of(node: Reduction, part: Axis) -> Expr:
    """The sum over one of as many equal runs of a reduction's axis as `part` is long."""
    assert node.axis.size % part.size == 0, "the parts would leave terms out, or repeat them"
    step = Axis("step", node.axis.size // part.size)
    position = part.index * step.size + step.index
    if isinstance(node, Reduce):
        return expr.reduce(node.combiner, expr.substitute(node.body, {node.axis: position}), step)
    return expr.bind(expr.rebound(node, step, position))


def sums_of(section: KernelPlan) -> list[Reduction]:
    return sums_over_k([store.write.value for store in section.schedule.stores])


def check_parts(plan: KernelPlan) -> None:
    """Raises a `Refusal` unless the last program of each tile can add the plan's parts."""
    problem = describe(plan.computation, plan.gpu)
    sums = [(node, section) for section in plan.sections for node in sums_of(section)]
    is_even = not any(node.axis.size % plan.parts for node, _ in sums)
    if not (isinstance(problem, Matmul) and problem.splittable and is_even):
        raise PARTS_CANNOT_MEET(f"its K does not split in {plan.parts}")
    if any(not node.grains.keys() <= section.grid.keys() for node, section in sums):
        raise PARTS_CANNOT_MEET("each program loops over several tiles of a product")
    if plan.specializes_warps:
        raise PARTS_CANNOT_MEET("its warps are specialized, and so share no barrier")


def split_k(group: Group, parts: int) -> tuple[Group, Group]:
    """Replace a group by two. `parts` divides its sums. Raises a `Refusal`, and changes nothing,
    if the second has no safe schedule."""
    writes = [normalize(write) for write in group.computation.writes]
    sums = sums_over_k([write.value for write in writes])
    part = Axis("part", parts)
    partials: list[Write] = []
    totals: dict[Expr, Expr] = {}
    for slot, node in enumerate(sums, len(group.storages)):
        assert isinstance(node, Dot | Reduce)
        # With the parts inside the rows, no stride depends on the batch size.
        outputs = sorted(node.grains)
        axes = (*outputs[:-1], part, *outputs[-1:])
        offset = join_digits([axis.index for axis in axes], [axis.size for axis in axes])
        partials.append(Write(slot, axes, offset, part_of(node, part)))
        offsets = (offset.substitute({part: Index.of(number)}) for number in range(parts))
        terms = [expr.load(node.format, slot, each) for each in offsets]
        # A chain of additions, unlike a reduction, has one order whatever the tile.
        totals[node] = reduce(lambda *pair, name=node.combiner: expr.op(name, pair), terms)
    finished = tuple(
        replace(write, value=expr.rewrite(write.value, lambda node: totals.get(node, node)))
        for write in writes
    )
    check_schedule(finished)

    moved, options = group.inherited_bound, group.options
    with ir.InsertionPoint(group.op), group.op.location:
        storages = [*group.storages, *map(_allocate, partials)]
        first = create_group(storages, partials, [*group.names, "partial"], options=options)
        second = create_group(storages, finished, [*group.names, "sum"], options=options)
    if moved:
        second.op.attributes[bounds.ATTRIBUTE] = attribute(bounds.to_attribute({0: moved}))
    erase(group.op)
    return first, second


def _allocate(write: Write) -> Storage:
    shape, format = [axis.size for axis in write.axes], write.value.format
    buffer = create_alloc(ir.MemRefType.get(shape, format.type))
    return Storage(buffer, math.prod(shape) * format.bytes, ALIGNMENT, is_argument=False)

"""One merge of two groups: working out whether it is legal and pays, and then making it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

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
from opt_fuse.passes.context import Context
from opt_fuse.passes.framework import Policy
from opt_fuse.passes.fusion import policy
from opt_fuse.passes.fusion.fills import with_known_zeros
from opt_fuse.passes.fusion.merging import merge
from opt_fuse.passes.fusion.orders import check_orders
from opt_fuse.passes.fusion.pinning import rely_on
from opt_fuse.passes.planning.schedule import TOO_LARGE
from opt_fuse.passes.planning.sections import check_schedule
from opt_fuse.passes.planning.workload import describe_bucket
from opt_fuse.passes.remarks import Refusal, Report
from opt_fuse.targets.cost.problems import FEW_ROWS, Matmul
from opt_fuse.targets.gpus import Gpu

_MOST_ROWS = 4 * FEW_ROWS


@dataclass(frozen=True)
class Proposal:
    first: Node
    second: Node
    place: Node
    """The one of the two where the merged group goes."""
    storages: Sequence[Storage]
    writes: tuple[Write, ...]
    needed: Sequence[bool]
    options: Options
    benefit: policy.Benefit | None = None
    """None if no prediction was asked for."""

    @property
    def gain(self) -> float:
        return self.benefit.microseconds if self.benefit else 0

    @property
    def parts(self) -> tuple[Group, Group]:
        assert self.first.group and self.second.group
        return self.first.group, self.second.group


def propose(
    host: HostFunction,
    dependences: Dependences,
    report: Report,
    fusion: Policy,
    is_wanted: Callable[[Sequence[Write]], bool],
    first: Node,
    second: Node,
) -> Proposal | None:
    """Changes nothing. Raises a `Refusal` if the merge is not legal, or does not pay."""
    assert first.group and second.group
    parts = first.group, second.group
    for name in (*parts[0].names, *parts[1].names):
        if name in report.barred:
            raise report.barred[name]
    storages = list(dict.fromkeys(parts[0].storages + parts[1].storages))
    needed = tuple(
        dependences.is_needed(node, write, ignoring=second)
        for node, part in zip((first, second), parts, strict=True)
        for write in part.computation.writes
    )
    early, late = (
        _over(storages, part, with_known_zeros(host, dependences, node))
        for node, part in zip((first, second), parts, strict=True)
    )
    try:
        writes = merge(early, late, needed)
        if not writes or not is_wanted(writes):
            return None
        if host.is_batch_invariant:
            check_orders(early, late, writes, report.context.gpu)
        options = common_options(parts[0].options, parts[1].options)
        place = dependences.meeting_place(first, second)
        check_schedule(writes)
    except RecursionError:
        raise TOO_LARGE("their expressions nest too deeply") from None
    proposal = Proposal(first, second, place, storages, writes, needed, options)
    if fusion is not Policy.AUTO:
        return proposal
    return replace(proposal, benefit=_benefit(host, dependences, proposal, report.context))


def _over(storages: Sequence[Storage], group: Group, writes: Sequence[Write]) -> tuple[Write, ...]:
    """A group's writes, with slots that count through these storages."""
    slots = {storage: slot for slot, storage in enumerate(storages)}
    return renumber(writes, {old: slots[storage] for old, storage in enumerate(group.storages)})


def _benefit(
    host: HostFunction, dependences: Dependences, proposal: Proposal, context: Context
) -> policy.Benefit:
    """A library's matmul is given up only once, so its epilogue may help its prologue to pay."""
    merged = Computation(tuple(map(Buffer.of, proposal.storages)), proposal.writes)
    try:
        return policy.judge(host, merged, proposal.parts, context)
    except Refusal as refusal:
        if refusal.reason is policy.VENDOR_MATMUL and _is_small_prologue(proposal, context.gpu):
            for consumer in dependences.consumers(proposal.second):
                if (group := consumer.group) and not group.computation.dots:
                    with suppress(Refusal):
                        whole = _with_epilogue(dependences, proposal, consumer)
                        benefit = policy.judge(host, whole, (*proposal.parts, group), context)
                        return replace(benefit, why=f"with {group.label} too, {benefit.why}")
        raise


def _is_small_prologue(proposal: Proposal, gpu: Gpu) -> bool:
    """With more rows launches hardly count, and each merge must beat the library by itself."""
    first, second = (describe_bucket(part.computation, gpu) for part in proposal.parts)
    return not isinstance(first, Matmul) and isinstance(second, Matmul) and second.m <= _MOST_ROWS


def _with_epilogue(dependences: Dependences, proposal: Proposal, consumer: Node) -> Computation:
    """What a merged group would be after one more merge. It is only priced."""
    assert consumer.group
    product, group = proposal.second, consumer.group
    dependences.meeting_place(product, consumer)
    storages = list(dict.fromkeys([*proposal.storages, *group.storages]))
    dropped = {
        proposal.parts[1].storages[write.buffer]
        for write in proposal.parts[1].computation.writes
        if not dependences.is_needed(product, write, ignoring=consumer)
    }
    later = _over(storages, group, group.computation.writes)
    needed = [storages[write.buffer] not in dropped for write in proposal.writes]
    writes = merge(proposal.writes, later, (*needed, *[True] * len(later)))
    check_schedule(writes)
    return Computation(tuple(map(Buffer.of, storages)), writes)


def make(host: HostFunction, dependences: Dependences, proposal: Proposal, report: Report) -> Node:
    first, second, place = proposal.first, proposal.second, proposal.place
    _keep_pins(host, dependences, first, second, place, proposal.needed)
    group = _replace(proposal.parts, proposal.storages, proposal.writes, proposal.options, place.op)
    why = f": {proposal.benefit.why}" if proposal.benefit else ""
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

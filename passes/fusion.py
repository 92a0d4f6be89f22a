"""What the fusion passes share: finding pairs of groups, and merging those that may be merged."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from opt_fuse.dialects_ext.bindings import erase, ir
from opt_fuse.dialects_ext.builder import attribute, defining_op, get_attribute
from opt_fuse.dialects_ext.host import HostFunction, Storage
from opt_fuse.passes import policy
from opt_fuse.passes.analysis import bounds, expr
from opt_fuse.passes.analysis.dependences import Dependences, Step, meet
from opt_fuse.passes.analysis.expr import Expr, Load, Param, Write
from opt_fuse.passes.analysis.group import Buffer, Computation, Group, renumber
from opt_fuse.passes.analysis.merging import TOO_LARGE, merge
from opt_fuse.passes.analysis.overlap import byte_range
from opt_fuse.passes.analysis.schedule import schedule
from opt_fuse.passes.framework import HostPass, Policy, target_name
from opt_fuse.passes.group_builder import create_group
from opt_fuse.passes.remarks import Refusal, Report
from opt_fuse.targets.gpus import gpu_named


@dataclass(frozen=True)
class FusionPass(HostPass):
    """Merges pairs of groups until none is left. A subclass says which pairs are its own."""

    fusion: Policy = Policy.AUTO

    def partners(self, step: Step, dependences: Dependences) -> Iterable[Step]:
        """The earlier steps that a group might merge with."""
        return dependences.producers(step)

    def takes(self, first: Group, second: Group) -> bool:
        raise NotImplementedError

    def takes_result(self, writes: Sequence[Write], first: Group, second: Group) -> bool:
        """Whether a merge still belongs to this pass, now that its result is known."""
        return True

    def run(self, host: HostFunction, report: Report) -> None:
        if self.fusion is not Policy.NEVER:
            self.fuse(host, Dependences(host), report)

    def fuse(self, host: HostFunction, dependences: Dependences, report: Report) -> None:
        refused: dict[tuple[Step, Step], Refusal] = {}
        pending, merged_any = dependences.steps[::-1], False
        while pending:
            second = pending.pop()
            partners = (
                self.partners(second, dependences) if second.group and second in dependences else ()
            )
            for first in partners:
                try:
                    if merged := self._try(host, dependences, first, second, report):
                        pending.append(merged)
                        merged_any = True
                        break
                except Refusal as refusal:
                    refused[first, second] = refusal
            if (
                not pending and merged_any
            ):  # A merge may have removed what stood between two others.
                pending, merged_any = dependences.steps[::-1], False
        for (first, second), reason in refused.items():
            if first in dependences and second in dependences:
                report.missed(second.op, reason, f"{first.label} and {second.label} stay apart")

    def _try(
        self,
        host: HostFunction,
        dependences: Dependences,
        first: Step,
        second: Step,
        report: Report,
    ) -> Step | None:
        if not (first.group and second.group and self.takes(first.group, second.group)):
            return None
        parts = first.group, second.group
        storages = list(dict.fromkeys(parts[0].storages + parts[1].storages))
        needed = tuple(
            dependences.is_needed(step, write, ignoring=second)
            for step, part in zip((first, second), parts, strict=True)
            for write in part.computation.writes
        )
        early, late = (_known_fills(host, dependences, s, storages) for s in (first, second))
        try:
            writes = merge(early, late, needed)
            if not writes or not self.takes_result(writes, *parts):
                return None
            place = dependences.meeting_place(first, second)
            schedule(writes)
        except RecursionError:
            raise TOO_LARGE("their expressions nest too deeply") from None
        why = ""
        if self.fusion is Policy.AUTO:
            merged = Computation(tuple(map(Buffer.of, storages)), writes)
            why = ": " + policy.judge(merged, parts, gpu_named(target_name(host.op)))
        group = _replace(parts, storages, writes, place.op)
        report.passed(group.op, "fused", f"{first.label} and {second.label} are one kernel{why}")
        for step in (first, second):
            dependences.remove(step)
            erase(step.op)
        dependences.add(step := Step.of_group(group, place.position))
        return step


def _known_fills(
    host: HostFunction, dependences: Dependences, step: Step, storages: Sequence[Storage]
) -> tuple[Write, ...]:
    """A group's writes over the merged slots, with loads of freshly filled memory as numbers.

    An atomic adds to a buffer of zeros. Once merged it need not read them, and cannot race on them.
    """
    group = step.group
    assert group is not None

    def rule(node: Expr) -> Expr:
        if not isinstance(node, Load):
            return node
        storage, read = (
            group.storages[node.buffer],
            byte_range(node.offset, node.format, node.guards),
        )
        writers = (
            s for s in dependences.before(step, storage) if meet(s.writes, {storage: [read]})
        )
        if (last := next(writers, None)) is None or last.op.name != "fuse.fill":
            return node
        view, number = host.view(last.op.operands[0]), get_attribute(last.op, "value")
        assert view is not None
        is_zero = repr(number) in ("0", "0.0")
        covered = view.is_dense and view.offset <= read.start and read.stop <= view.end
        return (
            expr.const(0, node.format, Param)
            if is_zero and covered and view.format.name != "f8E8M0FNU"
            else node
        )

    writes = [replace(w, value=expr.rewrite(w.value, rule)) for w in group.computation.writes]
    return renumber(writes, dict(enumerate(map(storages.index, group.storages))))


def _replace(
    parts: Sequence[Group],
    storages: Sequence[Storage],
    writes: Sequence[Write],
    place: ir.Operation,
) -> Group:
    """Build the merged group before `place`, at the line of its dot if it has one."""
    names = list(dict.fromkeys(name for part in parts for name in part.names))
    located = max(reversed(parts), key=lambda part: bool(part.computation.dots))
    with ir.InsertionPoint(place), located.op.location:
        group = create_group(storages, writes, names)
    if inherited := bounds.union(part.inherited_bound for part in parts):
        group.op.attributes[bounds.ATTRIBUTE] = attribute(bounds.to_attribute({0: inherited}))
    for storage in group.storages:
        allocation = defining_op(storage.root)
        if (
            allocation is not None
            and place != parts[-1].op
            and not allocation.is_before_in_block(group.op)
        ):
            allocation.move_before(group.op)
    return group

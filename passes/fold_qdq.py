"""The `fold-qdq` pass."""

from __future__ import annotations

from dataclasses import dataclass, replace

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.bindings import erase, ir
from opt_fuse.dialects_ext.expr import Dot, Expr, Load, Write
from opt_fuse.dialects_ext.expr.group import Group, renumber
from opt_fuse.dialects_ext.expr.group_builder import create_group
from opt_fuse.dialects_ext.host import HostFunction, Storage
from opt_fuse.dialects_ext.launch_options import common_options
from opt_fuse.dialects_ext.numerics import bounds
from opt_fuse.passes.analysis.dependences import HAZARD, Dependences, Step, meet
from opt_fuse.passes.analysis.low_precision_dot import Folded, fold, is_foldable_kind
from opt_fuse.passes.analysis.overlap import byte_range
from opt_fuse.passes.emit_kernels import drop_unused
from opt_fuse.passes.framework import HostPass
from opt_fuse.passes.fusion.merging import forward
from opt_fuse.passes.planning.schedule import schedule
from opt_fuse.passes.remarks import Refusal, Report


@dataclass(frozen=True)
class FoldQdq(HostPass):
    """Turn a dot of dequantized operands into a dot of their codes that is scaled afterwards.

    This changes rounding, so the default pipeline leaves it out. It works on groups: run it after
    `raise-kernels` or `import-stablehlo`. The codes are int8, narrower integers or fp8. Scales,
    zero points and offsets may be per tensor, per row, per channel or per group.
    """

    name = "fold-qdq"

    def run(self, host: HostFunction, report: Report) -> None:
        dependences = Dependences(host)
        if host.launches and not any(step.group for step in dependences.steps):
            report.note(host.op, "no-groups", "nothing is folded: run raise-kernels first")
        replaced: set[str] = set()
        producers: set[Step] = set()
        for step in dependences.steps:
            if step.group is not None:
                producers |= _fold_group(host, dependences, step, replaced, report)
        for step in reversed(dependences.steps):
            group = step.group
            if group is None or step not in producers:
                continue
            if not any(dependences.is_needed(step, w, step) for w in group.computation.writes):
                replaced.update(group.names)
                dependences.remove(step)
                erase(step.op)
        # A kernel that a group may still go back to must stay.
        kept = {
            name
            for s in dependences.steps
            if s.group and s.group.has_origin
            for name in s.group.names
        }
        if replaced:
            drop_unused(host, replaced - kept)


def _fold_group(
    host: HostFunction, dependences: Dependences, step: Step, replaced: set[str], report: Report
) -> set[Step]:
    """Fold each dot of a group that allows it, and return the producers that those bypass."""
    group, gpu = step.group, report.context.gpu
    assert group is not None
    operands = _Operands(dependences, step, group)
    folds: dict[Expr, Folded] = {}
    for dot in filter(is_foldable_kind, group.computation.dots):
        try:
            folds[dot] = fold(operands.inlined(dot), gpu)
        except Refusal as refusal:
            report.missed(step.op, refusal, f"a dot of {group.label} is not folded")
    if not folds:
        return set()

    def folded(write: Write) -> Write:
        value = expr.rewrite(write.value, lambda n: folds[n].value if n in folds else n)
        return replace(write, value=value)

    writes = tuple(map(folded, group.computation.writes))
    try:
        schedule(writes)
    except Refusal as refusal:
        report.missed(step.op, refusal, f"the dots of {group.label} are not folded")
        return set()
    bound = bounds.union(each.bound for each in folds.values()) | group.inherited_bound
    record = {bounds.ATTRIBUTE: bounds.to_attribute({0: bound})}
    with ir.InsertionPoint(step.op), step.op.location:
        new = create_group(operands.storages, writes, group.names, None, group.options, **record)
    for each in folds.values():
        report.passed(new.op, "folded", f"{group.label} {each.summary}; this changes rounding")
    replaced.update(group.names)
    dependences.remove(step)
    erase(step.op)
    dependences.add(Step.of_group(new, step.position))
    return operands.producers


class _Operands:
    """Looks through memory, to the groups that dequantized the operands of a group's dots."""

    def __init__(self, dependences: Dependences, step: Step, group: Group) -> None:
        self._dependences, self._step, self._group = dependences, step, group
        self.storages: list[Storage] = list(group.storages)
        self.producers: set[Step] = set()
        self._done: dict[tuple[Expr, Dot, Step], Expr] = {}

    def inlined(self, dot: Dot) -> Dot:
        """The dot with each wide float that it loads replaced by what was stored there."""
        lhs, rhs = (self._inlined(side, dot, self._step) for side in dot.children)
        return replace(dot, lhs=lhs, rhs=rhs)

    def _inlined(self, value: Expr, dot: Dot, reader: Step) -> Expr:
        if (key := (value, dot, reader)) not in self._done:
            self._done[key] = self._look_through(*key)
        return self._done[key]

    def _look_through(self, value: Expr, dot: Dot, reader: Step) -> Expr:
        # Scales stay loads, and so does whatever the codes were made from.
        if not value.format.is_float or value.format.bits == 8 or value.grains.get(dot.axis) != 1:
            return value
        if not isinstance(value, Load):
            return expr.rebuild(
                value, [self._inlined(part, dot, reader) for part in value.children]
            )
        storage = self.storages[value.buffer]
        read = {storage: [byte_range(value.offset, value.format, value.guards)]}
        earlier = self._dependences.before(reader, storage)
        producer = next((step for step in earlier if meet(step.writes, read)), None)
        if producer is None or producer.group is None or producer.group.computation.dots:
            return value
        self._check_inputs_survive(producer)
        common_options(producer.group.options, self._group.options)
        self.producers.add(producer)
        own = producer.group.storages
        self.storages += [each for each in own if each not in self.storages]
        slots = dict(enumerate(map(self.storages.index, own)))
        stored = forward(value, renumber(producer.group.computation.writes, slots))
        return value if stored is value else self._inlined(stored, dot, producer)

    def _check_inputs_survive(self, producer: Step) -> None:
        for storage in producer.reads:
            for step in (producer, *self._dependences.after(producer, storage)):
                if step.position < self._step.position and meet(step.writes, producer.reads):
                    raise HAZARD(f"{step.label} overwrites an input of {producer.label}", step.op)

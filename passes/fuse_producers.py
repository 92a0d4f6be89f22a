from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from opt_fuse.dialects_ext.host import HostFunction, Storage
from opt_fuse.passes.analysis import expr
from opt_fuse.passes.analysis.dependences import Dependences, Step
from opt_fuse.passes.analysis.expr import Load
from opt_fuse.passes.analysis.group import Group
from opt_fuse.passes.fusion import FusionPass
from opt_fuse.passes.remarks import Reason, Report

OP_BETWEEN = Reason(
    "op-between",
    "The first kernel's result reaches the second through a torch or XLA op, which is not raised.",
    "Do that op inside one of the two kernels, or in a Triton kernel of its own",
)


@dataclass(frozen=True)
class FuseProducers(FusionPass):
    """Merge chains of maps and reductions, such as a norm or an activation and then a quantizer.

    It also joins dots that share their left operand, such as gate and up, and takes any pair that
    only became mergeable through the other passes.
    """

    name = "fuse-producers"

    def partners(self, step: Step, dependences: Dependences) -> Iterable[Step]:
        return [*dependences.producers(step), *_sibling_dots(step, dependences)]

    def takes(self, first: Group, second: Group) -> bool:
        return True

    def fuse(self, host: HostFunction, dependences: Dependences, report: Report) -> None:
        super().fuse(host, dependences, report)
        for second in (step for step in dependences.steps if step.group):
            for between in dependences.producers(second):
                sources = [step for step in dependences.producers(between) if step.group]
                if sources and between.op.name in ("fuse.torch", "fuse.xla"):
                    refusal = OP_BETWEEN(f"{between.label} stands between them", between.op)
                    action = f"{sources[0].label} and {second.label} stay apart"
                    report.missed(second.op, refusal, action)


def _left_operands(step: Step) -> dict[Storage, None]:
    if (group := step.group) is None:
        return {}
    left = expr.nodes(dot.lhs for dot in group.computation.dots)
    return {group.storages[node.buffer]: None for node in left if isinstance(node, Load)}


def _sibling_dots(step: Step, dependences: Dependences) -> Iterator[Step]:
    """The nearest earlier dot that reads each buffer of this one's left operand."""
    for storage in _left_operands(step):
        for earlier in dependences.before(step, storage):
            if storage in earlier.writes:
                break
            if storage in _left_operands(earlier):
                yield earlier
                break

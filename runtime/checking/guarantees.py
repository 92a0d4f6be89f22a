"""What the numerics contract promises of each output of a program."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.builder import get_attribute
from opt_fuse.dialects_ext.host import HostFunction, Storage
from opt_fuse.dialects_ext.numerics import bounds
from opt_fuse.dialects_ext.numerics.bounds import Bound, Limits
from opt_fuse.dialects_ext.numerics.formats import Format
from opt_fuse.dialects_ext.stablehlo import is_stablehlo
from opt_fuse.passes.analysis.propagation import bounds_written
from opt_fuse.runtime.host_plan import HostPlan, LaunchStep, Step

Kind = Literal["result", "argument", "buffer"]


@dataclass(frozen=True)
class Guarantee:
    """What the contract promises of one output. The default promises the same bits."""

    kind: Kind = "result"
    """An `argument` is one that the program writes in place, and a `buffer` lies between stages."""
    position: int = 0
    """Among the host function's results, its arguments, or its allocations."""
    tolerance: float = 0.0
    """The distance allowed, relative to the largest magnitude in the element's row."""
    reasons: tuple[str, ...] = ()
    packed: bool = False
    """The elements hold several codes each, so only the number that differ is checked."""
    limits: Limits | None = None
    """On the output as a whole. If there are none, the tolerance stands for each of them."""

    @staticmethod
    def of(bound: Bound, stored: Format, kind: Kind = "result", position: int = 0) -> Guarantee:
        if not bound:
            return Guarantee(kind, position)
        reasons = tuple(str(cause) for cause in sorted(bound.causes))
        packed = bound.packed and stored.bits == 8
        return Guarantee(
            kind, position, bound.tolerance(stored), reasons, packed, bound.limits(stored)
        )

    @property
    def exact(self) -> bool:
        return not self.reasons

    @property
    def name(self) -> str:
        return f"{self.kind} {self.position}"

    def __str__(self) -> str:
        if self.exact:
            return f"{self.name} is exact"
        return (
            f"{self.name} is bounded (one step, or {self.tolerance:.2g} of its row's largest "
            f"value): it depends on {'; and on '.join(self.reasons)}"
        )


def guarantees(module: ir.Module) -> tuple[Guarantee, ...]:
    """One guarantee for each result, in order, then one for each argument written in place.

    They compare the module with the program that it was optimized from.
    """
    host = HostFunction.find(module)
    if host is None:
        return ()
    if is_stablehlo(module):
        return tuple(Guarantee("result", position) for position in range(len(host.results)))
    memory = MemoryBounds(HostPlan(host))
    for step in memory.plan.steps:
        memory.step(step)
    return memory.of_outputs()


class MemoryBounds:
    """The bound of every storage that a host function has written so far."""

    def __init__(self, plan: HostPlan) -> None:
        self.plan = plan
        self.written: dict[Storage, Bound] = {}

    def step(self, step: Step) -> None:
        """Account for the next step."""
        views, written = step.views, self.written
        read = {i: written.get(views[i].storage, Bound()) for i in step.reads}
        with self.plan.module.context:
            if isinstance(step, LaunchStep):
                passed = bounds_written(step.kernel, read, math.prod(step.grid))
            else:
                inputs = bounds.union(read.values())
                passed = {i: _through_unknown(inputs, views[i].format) for i in step.writes}
            own = bounds.from_attribute(get_attribute(step.op, bounds.ATTRIBUTE, []))
        for i in step.writes:
            before = written.get(views[i].storage, Bound())
            written[views[i].storage] = before | passed.get(i, Bound()) | own.get(i, Bound())

    def of_outputs(self) -> tuple[Guarantee, ...]:
        found = [
            Guarantee.of(self.written.get(view.storage, Bound()), view.format, "result", position)
            for position, view in enumerate(self.plan.results)
        ]
        for position, view in enumerate(self.plan.parameters.views):
            if (bound := self.written.get(view.storage)) is not None:
                found.append(Guarantee.of(bound, view.format, "argument", position))
        return tuple(found)


def _through_unknown(bound: Bound, format_: Format) -> Bound:
    bound = bound.through("unknown", format_)
    return bound if format_.is_float else bound.through("round", format_)

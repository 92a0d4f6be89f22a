"""The counters at which the programs of a split K meet, and what zeroes them.

They are a buffer of the call, so nothing is shared between calls, streams or replays of a graph.
An earlier emitted launch zeroes them as it ends. Where there is none, a fill does.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from opt_fuse.dialects_ext.bindings import ir, ops_in
from opt_fuse.dialects_ext.builder import get_attribute
from opt_fuse.dialects_ext.expr.group import Buffer, Group
from opt_fuse.dialects_ext.group_ops import GroupOp
from opt_fuse.dialects_ext.host import HostFunction, Launch, bytes_spanned
from opt_fuse.dialects_ext.host_ops import create_alloc, create_fill
from opt_fuse.dialects_ext.numerics.formats import I32
from opt_fuse.targets.cost.problems import Matmul, Problem

COUNTERS = 512
"""How many a launch zeroes: more than any GPU has cores, and so than the model splits tiles.

With one number, a kernel that zeroes them has one binary, whatever follows it."""

COUNTS = "fuse.counts"
"""On a launch that splits K and adds the parts: the position of its counters."""
CLEARS = "fuse.clears"
"""On a launch that zeroes a later one's counters: their position."""


@dataclass(frozen=True)
class Counters:
    """The buffers of counters that a launch is given."""

    own: ir.Value | None = None
    """For it to count in, if it splits K and they are enough."""
    cleared: ir.Value | None = None

    @staticmethod
    def of(launch: Launch) -> Counters:
        positions = (get_attribute(launch.op, name) for name in (COUNTS, CLEARS))
        return Counters(*(None if n is None else launch.operands[n] for n in positions))

    def operands(
        self, scratch: Sequence[Buffer], first: int
    ) -> tuple[list[ir.Value], dict[str, int]]:
        """A kernel's scratch buffers, from position `first` on, and attributes to name them."""
        operands, attributes = [], {}
        if len(scratch) > 1:
            parts, counters = scratch[:2]
            own = self.own if self.own and bytes_spanned(self.own.type) >= counters.bytes else None
            operands += [_allocate(parts), own or _allocate(counters)]
            attributes[COUNTS] = first + 1
        if self.cleared:
            attributes[CLEARS] = first + len(operands)
            operands.append(self.cleared)
        return operands, attributes


NO_COUNTERS = Counters()


def create_counters() -> ir.Value:
    return create_alloc(ir.MemRefType.get([COUNTERS], I32.type))


def _allocate(buffer: Buffer) -> ir.Value:
    return create_alloc(
        ir.MemRefType.get([buffer.bytes // buffer.format.bytes], buffer.format.type)
    )


def zero_counters(host: HostFunction) -> None:
    """Fill each launch's counters, unless an earlier step zeroes them.

    A launch that did may since have been merged, from a plan that says nothing of them.
    """
    for launch in host.launches:
        if (counters := Counters.of(launch).own) is None:
            continue
        users = (use.owner.operation for use in counters.uses)
        if not any(user.is_before_in_block(launch.op) for user in users):
            with ir.InsertionPoint(launch.op), launch.op.location:
                create_fill(counters, 0)


def may_be_cleared(groups: Sequence[Group]) -> bool:
    """Whether a kernel made of these groups would follow one that is emitted, or cheaply can be."""
    own = [group.op for group in groups]
    for view in own[-1].block.operations:
        if (op := view.operation) == own[-1]:
            break
        if op.name == "fuse.group" and op not in own and not GroupOp(op).operator:
            names = {inner.name for inner in ops_in(op.regions[0].blocks[0])}
            if "origin" not in op.attributes or "fuse.dot" not in names:
                return True
    return False


def with_counters(problem: Problem, are_zeroed: bool) -> Problem:
    return replace(problem, zeroed_counters=are_zeroed) if isinstance(problem, Matmul) else problem

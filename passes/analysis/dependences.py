"""The dependence graph of a host function: which of its ops must stay in their order."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from operator import attrgetter

from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.builder import get_attribute
from opt_fuse.dialects_ext.effects import effects_of
from opt_fuse.dialects_ext.expr import Write
from opt_fuse.dialects_ext.expr.group import Group
from opt_fuse.dialects_ext.host import HostFunction, Launch, Storage, kernels_of
from opt_fuse.passes.analysis.overlap import byte_range, covers, ranges_meet
from opt_fuse.passes.remarks import Reason

HAZARD = Reason(
    "hazard",
    "A step between the two kernels needs what the first writes or changes what it reads, and "
    "also must come before the second.",
    "Move that step before the first kernel or after the second, or give it a buffer of its own",
)

ORDERED_STEP = Reason(
    "ordered-step",
    "Between the two kernels is a collective, or an operator that may have effects which its "
    "schema does not show. Nothing moves across one.",
    "Call it before the first kernel or after the second",
)

Accesses = Mapping[Storage, list[range]]
"""For each storage, ranges of bytes that hold all that is touched."""

_position = attrgetter("position")


@dataclass(eq=False)
class Node:
    """A group, a launch, a torch op or the return."""

    op: ir.Operation
    position: int
    group: Group | None = None
    reads: dict[Storage, list[range]] = field(default_factory=dict)
    writes: dict[Storage, list[range]] = field(default_factory=dict)

    @staticmethod
    def of_group(group: Group, position: int) -> Node:
        node = Node(group.op, position, group)
        for load in group.computation.loads:
            touched = byte_range(load.offset, load.format, load.guards)
            node.reads.setdefault(group.storages[load.buffer], []).append(touched)
        for write in group.computation.writes:
            touched = byte_range(write.reach, write.value.format)
            node.writes.setdefault(group.storages[write.buffer], []).append(touched)
        return node

    @property
    def storages(self) -> list[Storage]:
        return list({**self.reads, **self.writes})

    @property
    def label(self) -> str:
        if self.group is not None:
            return self.group.label
        if self.op.name == "fuse.launch":
            return f"@{Launch(self.op).kernel_name}"
        return f"'{get_attribute(self.op, 'op', self.op.name)}'"


def meet(first: Accesses, second: Accesses) -> bool:
    if len(first) > len(second):
        first, second = second, first
    return any(
        ranges_meet(one, other)
        for storage, ranges in first.items()
        for other in second.get(storage, ())
        for one in ranges
    )


class Dependences:
    """A host function's nodes, indexed by storage so that a long one is no slower to query."""

    def __init__(self, host: HostFunction) -> None:
        self._touching: dict[Storage, list[Node]] = defaultdict(list)
        self._nodes: dict[int, Node] = {}
        self._ordered: list[Node] = []
        kernels = kernels_of(host.module)
        # An ordered step may reach the caller's memory, and what an earlier one was given.
        exposed = {view.storage: None for view in map(host.view, host.arguments) if view}
        for position, op in enumerate(host.ops):
            if op.name == "fuse.group":
                self.add(Node.of_group(Group.read(host, op), position))
            elif "ordered" in op.attributes:
                exposed |= {view.storage: None for view in map(host.view, op.operands) if view}
                touched = {storage: [range(storage.bytes)] for storage in exposed}
                self._ordered.append(Node(op, position, None, touched, touched))
                self.add(self._ordered[-1])
            elif len(op.operands) and op.name != "memref.dealloc":
                self.add(_opaque_node(host, op, position, kernels))

    @property
    def nodes(self) -> list[Node]:
        return sorted(self._nodes.values(), key=_position)

    def __contains__(self, node: Node) -> bool:
        return self._nodes.get(node.position) is node

    def add(self, node: Node) -> None:
        self._nodes[node.position] = node
        for storage in node.storages:
            bisect.insort(self._touching[storage], node, key=_position)

    def remove(self, node: Node) -> None:
        del self._nodes[node.position]
        for storage in node.storages:
            self._touching[storage].remove(node)

    def before(self, node: Node, storage: Storage) -> Iterator[Node]:
        """The earlier nodes that touch a storage, latest first."""
        touching = self._touching[storage]
        count = bisect.bisect_left(touching, node.position, key=_position)
        return (touching[n] for n in reversed(range(count)))

    def after(self, node: Node, storage: Storage) -> Iterator[Node]:
        touching = self._touching[storage]
        start = bisect.bisect_right(touching, node.position, key=_position)
        return (touching[n] for n in range(start, len(touching)))

    def last_writer(self, node: Node, storage: Storage, read: range) -> Node | None:
        """The latest node before this one that may write some of these bytes."""
        earlier = self.before(node, storage)
        return next((other for other in earlier if meet(other.writes, {storage: [read]})), None)

    def producers(self, node: Node) -> list[Node]:
        """The last node to write each range that a node reads, latest first."""
        reads = ((storage, read) for storage, ranges in node.reads.items() for read in ranges)
        found = {self.last_writer(node, *read) for read in reads}
        return sorted(filter(None, found), key=_position, reverse=True)

    def consumers(self, node: Node) -> list[Node]:
        """The nodes of which this one is a producer, earliest first."""
        later = {other for storage in node.writes for other in self.after(node, storage)}
        return sorted((other for other in later if node in self.producers(other)), key=_position)

    def leads_to(self, first: Node, second: Node) -> bool:
        """Whether a result of one node reaches a later one, perhaps through others."""
        pending, seen = [second], {second}
        while pending:
            for producer in self.producers(pending.pop()):
                if producer.position >= first.position and producer not in seen:
                    seen.add(producer)
                    pending.append(producer)
        return first in seen

    def meeting_place(self, first: Node, second: Node) -> Node:
        """The one of two nodes that the other can move to. Raises a `Refusal` if neither can."""
        following = bisect.bisect_right(self._ordered, first.position, key=_position)
        for step in self._ordered[following : following + 1]:
            if step.position < second.position:
                raise ORDERED_STEP(f"{step.label} stands between them", step.op)
        if (below := self._blocker(first, first, second)) is None:
            return second
        if self._blocker(second, first, second) is None:
            return first
        if meet(below.writes, first.reads):
            clash = "overwrites an input"
        else:
            clash = "overwrites a result" if meet(below.writes, first.writes) else "reads a result"
        raise HAZARD(f"{below.label} {clash} of {first.label} in between", below.op)

    def _blocker(self, moved: Node, first: Node, second: Node) -> Node | None:
        for storage in moved.storages:
            for node in self.after(first, storage):
                if node.position >= second.position:
                    break
                overwrites = meet(node.writes, moved.reads) or meet(node.writes, moved.writes)
                if overwrites or meet(node.reads, moved.writes):
                    return node
        return None

    def is_needed(self, node: Node, write: Write, ignoring: Node) -> bool:
        """Whether the caller, or a node other than `ignoring`, may see what a group writes."""
        assert node.group is not None
        storage = node.group.storages[write.buffer]
        written = {storage: [byte_range(write.reach, write.value.format)]}
        for later in self.after(node, storage):
            if later is ignoring:
                continue
            if meet(later.reads, written):
                return True
            if (group := later.group) is not None:
                same = (w for w in group.computation.writes if group.storages[w.buffer] == storage)
                if any(covers(other, write) for other in same):
                    return False
        return storage.is_argument


def _opaque_node(
    host: HostFunction, op: ir.Operation, position: int, kernels: Mapping[str, ir.Operation]
) -> Node:
    node, effects = Node(op, position), effects_of(op, kernels)
    # A kernel may reach the whole storage from its pointer, and the caller from a returned view.
    whole = op.name in ("fuse.launch", "func.return")
    for accesses, operands in ((node.reads, effects.reads), (node.writes, effects.writes)):
        for view in filter(None, (host.view(op.operands[n]) for n in sorted(operands))):
            touched = range(view.storage.bytes) if whole else range(view.offset, view.end)
            accesses.setdefault(view.storage, []).append(touched)
    return node

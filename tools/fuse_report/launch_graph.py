"""The steps of a host function, and the buffers that pass between them."""

from __future__ import annotations

from collections.abc import Sequence

from opt_fuse.dialects_ext.builder import get_attribute
from opt_fuse.dialects_ext.effects import Effects, effects_of
from opt_fuse.dialects_ext.host import HostFunction, Launch, Storage, View, kernels_of
from opt_fuse.tools.fuse_report.model import Edge, GraphNode


def launch_graph(host: HostFunction, rows: Sequence[int]) -> list[GraphNode]:
    """`rows` has the position of each launch's row among the kernels."""
    kernels, remaining = kernels_of(host.module), iter(rows)
    known: dict[str, Effects] = {}
    writers: dict[Storage, list[tuple[int, View]]] = {}
    steps: list[GraphNode] = []
    for op in host.ops:
        if op.name == "fuse.launch":
            name, row = Launch(op).kernel_name, next(remaining)
            effects = known[name] = known.get(name) or effects_of(op, kernels)
        else:
            name, row = get_attribute(op, "op", op.name), None
            effects = effects_of(op, kernels)
            if not effects.writes:
                continue
        read, written = (
            [view for position in sorted(each) if (view := host.view(op.operands[position]))]
            for each in (effects.reads, effects.writes)
        )
        edges = [
            Edge(step, _spell(source))
            for view in read
            for step, source in writers.get(view.storage, [])
            if source.offset < view.end and view.offset < source.end
        ]
        for view in written:
            earlier = writers.get(view.storage, [])
            kept = [(step, old) for step, old in earlier if not _covers(view, old)]
            writers[view.storage] = [*kept, (len(steps), view)]
        steps.append(GraphNode(str(name), row, list(dict.fromkeys(edges))))
    return steps


def _covers(new: View, old: View) -> bool:
    return new.offset <= old.offset and old.end <= new.end


def _spell(view: View) -> str:
    return f"{view.format.name}[{'×'.join(map(str, view.shape))}]"

"""Which ops of a host function read and write each of its storages."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.builder import get_attribute
from opt_fuse.dialects_ext.effects import effects_of
from opt_fuse.dialects_ext.expr import Const, const
from opt_fuse.dialects_ext.host import HostFunction, Storage, kernels_of
from opt_fuse.dialects_ext.numerics.formats import Format


@dataclass(frozen=True)
class Access:
    position: int
    op: ir.Operation
    reads: bool
    writes: bool


class Accesses:
    def __init__(self, host: HostFunction) -> None:
        self._host, kernels = host, kernels_of(host.module)
        self.of: dict[Storage, list[Access]] = defaultdict(list)
        """In order, with one entry for each op."""
        self.ordered: list[int] = []
        """The positions of the ops that nothing moves across."""
        self.exposed: set[Storage] = set()
        """What is returned, or given to an op that may keep it."""
        for position, op in enumerate(host.ops):
            effects, is_ordered = effects_of(op, kernels), "ordered" in op.attributes
            views = {n: host.view(op.operands[n]) for n in effects.reads | effects.writes}
            storages = {n: view.storage for n, view in views.items() if view}
            read, written = (
                {storages[n] for n in each if n in storages}
                for each in (effects.reads, effects.writes)
            )
            for storage in read | written:
                self.of[storage].append(Access(position, op, storage in read, storage in written))
            if is_ordered:
                self.ordered.append(position)
            if is_ordered or op.name in ("func.return", "memref.dealloc"):
                self.exposed |= read | written

    def is_private(self, storage: Storage) -> bool:
        """Whether only the ops that name it can see it."""
        return not storage.is_argument and storage not in self.exposed

    def sole_writer(self, storage: Storage) -> ir.Operation | None:
        writers = [access.op for access in self.of[storage] if access.writes]
        return writers[0] if len(writers) == 1 and not storage.is_argument else None

    def filled(self) -> dict[tuple[Storage, Format], Const]:
        """The buffers that only ever hold one number, read as this type."""
        found = {}
        for storage in list(self.of):
            if (op := self.sole_writer(storage)) is None or op.name != "fuse.fill":
                continue
            view = self._host.view(op.operands[0])
            is_whole = view and view.is_dense and (view.offset, view.end) == (0, storage.bytes)
            if view and is_whole and self.is_private(storage):
                found[storage, view.format] = const(
                    get_attribute(op, "value"), view.format.signless
                )
        return found

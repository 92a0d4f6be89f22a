"""Common-subexpression elimination among torch operators.

Linear layers that share an input each quantize it again. Their dots can stand side by side only
once they read one buffer.
"""

from __future__ import annotations

from collections.abc import Hashable

from opt_fuse.dialects_ext.bindings import erase, ir
from opt_fuse.dialects_ext.builder import get_attribute
from opt_fuse.dialects_ext.host import HostFunction, Storage
from opt_fuse.passes.importing.aten.buffers import Accesses
from opt_fuse.passes.importing.aten.calls import formula_of


def drop_repeats(host: HostFunction) -> int:
    """Erase each operator whose results an earlier one has given, and say how many there were."""
    accesses, count = Accesses(host), 0
    written_by: dict[ir.Operation, list[Storage]] = {}
    for storage, users in accesses.of.items():
        for access in users:
            if access.writes:
                written_by.setdefault(access.op, []).append(storage)
    filled = {storage: (format, value) for (storage, format), value in accesses.filled().items()}
    sole = {storage for storage in list(accesses.of) if accesses.sole_writer(storage) is not None}
    versions: dict[Storage, int] = {}
    known: dict[Hashable, list[Storage]] = {}
    for position, op in enumerate(host.ops):
        if "ordered" in op.attributes:
            known.clear()
        elif op.name == "fuse.torch" and formula_of(get_attribute(op, "op")):
            views = list(filter(None, map(host.view, op.operands)))
            reads, writes = get_attribute(op, "reads"), get_attribute(op, "writes")
            results = [views[n].storage for n in writes]
            if results and sole.issuperset(results) and set(reads).isdisjoint(writes):
                contents = [
                    filled.get(each) or (each, versions.get(each))
                    for each in (views[n].storage for n in reads)
                ]
                layouts = [(view.offset, view.format, view.shape, view.strides) for view in views]
                call = get_attribute(op, "op"), get_attribute(op, "call")
                key = *call, *contents, *layouts, *(each.root.type for each in results)
                earlier = known.setdefault(key, results)
                is_unseen = all(
                    accesses.is_private(each) and accesses.of[each][0].op == op for each in results
                )
                if earlier is not results and is_unseen:
                    erase(op)
                    for old, new in zip(results, earlier, strict=True):
                        old.root.replace_all_uses_with(new.root)
                    count += 1
                    continue
        versions |= dict.fromkeys(written_by.get(op, ()), position)
    return count

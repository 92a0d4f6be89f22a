"""Common-subexpression elimination among torch operators.

Linear layers that share an input each quantize it again. Their dots can stand side by side only
once they read one buffer.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from opt_fuse.dialects_ext.bindings import erase, ir
from opt_fuse.dialects_ext.builder import get_attribute
from opt_fuse.dialects_ext.host import HostFunction, Storage
from opt_fuse.passes.analysis.accesses import Accesses
from opt_fuse.passes.importing.aten.calls import formula_of


def drop_repeats(host: HostFunction) -> int:
    """Erase each operator whose results an earlier one has given, and say how many there were."""
    accesses, count = Accesses(host), 0
    # By position, since an op's hash changes with its operands.
    written_at: dict[int, list[Storage]] = defaultdict(list)
    for storage, users in accesses.of.items():
        for access in users:
            if access.writes:
                written_at[access.position].append(storage)
    made_at = {
        storage: users[0].position
        for storage, users in accesses.of.items()
        if accesses.is_private(storage) and [each for each in users if each.writes] == users[:1]
    }
    contents: dict[Storage, Hashable] = {
        storage: (format_, value) for (storage, format_), value in accesses.filled().items()
    }
    constant = set(contents)
    known: dict[Hashable, list[Storage]] = {}
    for position, op in enumerate(host.ops):
        results = written_at[position]
        if "ordered" in op.attributes:
            known.clear()
        elif _is_pure(op) and results and all(made_at.get(each) == position for each in results):
            results, key = _results_and_key(host, op, contents)
            if (earlier := known.setdefault(key, results)) is not results:
                erase(op)
                for old, new in zip(results, earlier, strict=True):
                    old.root.replace_all_uses_with(new.root)
                count += 1
                continue
        contents |= {each: (each, position) for each in results if each not in constant}
    return count


def _is_pure(op: ir.Operation) -> bool:
    if op.name != "fuse.torch" or formula_of(get_attribute(op, "op")) is None:
        return False
    return set(get_attribute(op, "reads")).isdisjoint(get_attribute(op, "writes"))


def _results_and_key(
    host: HostFunction, op: ir.Operation, contents: dict[Storage, Hashable]
) -> tuple[list[Storage], Hashable]:
    views = list(filter(None, map(host.view, op.operands)))
    results = [views[n].storage for n in get_attribute(op, "writes")]
    read = (views[n].storage for n in get_attribute(op, "reads"))
    return results, (
        *(get_attribute(op, name) for name in ("op", "call")),
        *(contents.get(storage, storage) for storage in read),
        *((view.offset, view.format, view.shape, view.strides) for view in views),
        *(storage.root.type for storage in results),
    )

"""Keeps what each emitted launch computes in its program, so that it need not be raised again.

The planner makes the same plan from that and the launch's tile. Digests tie the record to the
launch and to the kernel's code, so an edit to either is noticed.
"""

from __future__ import annotations

import base64
import hashlib
import json
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.bindings import erase, ir, ops_in
from opt_fuse.dialects_ext.builder import attribute, create, defining_op, get_attribute
from opt_fuse.dialects_ext.expr import Write
from opt_fuse.dialects_ext.expr.group import Buffer, Group, groups_of
from opt_fuse.dialects_ext.group_ops import BUFFER_USES
from opt_fuse.dialects_ext.host import PLAN, HostFunction, Launch, Storage, symbol_name
from opt_fuse.dialects_ext.refusals import Reason, Refusal
from opt_fuse.dialects_ext.text.reader import parse_module
from opt_fuse.dialects_ext.timing_ops import DEPENDENT
from opt_fuse.dialects_ext.variables import variable_of
from opt_fuse.support.caches import BoundedCache
from opt_fuse.support.errors import InvalidProgram

STALE_PLAN = Reason(
    "stale-plan",
    "An emitted kernel or its launch was changed, or its stored plan is damaged. It is raised from "
    "its code, as an author's kernel is.",
    "Make the change in the original program, and optimize that again",
)

_MOST_EXPANSION = 100
_printed_here = BoundedCache[bool](1 << 10)
"""The digests of the groups that this process printed. Any other is read as a stranger's text."""


class StoredPlans:
    """Each `fuse.plan` holds what some emitted launches compute. They name it in an attribute.

    `data` is the text of their group and of the legalize passes that ran, as compressed JSON in
    base 32. `code` is a digest of the kernel, and `sym_name` one of the group and the launch.
    With `rows = array<i64: M, T>`, the group is for T rows, and the launches compute the first M.
    """

    def __init__(self, module: ir.Module) -> None:
        self._module = module
        self._ops = {symbol_name(op): op for op in ops_in(module.body) if op.name == PLAN}

    @cached_property
    def _by_code(self) -> dict[str, list[ir.Operation]]:
        found = defaultdict(list)
        for op in self._ops.values():
            found[str(get_attribute(op, "code"))].append(op)
        return found

    def add(
        self, host: HostFunction, launch: Launch, kernel: ir.Operation, record: Sequence[str]
    ) -> None:
        """`record` is the text of the launch's group, and then that of each legalization."""
        key = _key(host, launch, record[0], None)
        launch.op.attributes[PLAN] = attribute(key)
        if key not in self._ops:
            with ir.InsertionPoint(self._module.body), ir.Location.unknown():
                self._ops[key] = create(PLAN, attributes={"sym_name": key})
            _seal(self._ops[key], _code(kernel), record)

    def read(
        self, host: HostFunction, launch: Launch, kernel: ir.Operation
    ) -> tuple[list[Storage], tuple[Write, ...], list[str]]:
        """A launch's storages, its writes to them, and its legalizations. Raises a `Refusal`."""
        key = str(get_attribute(launch.op, PLAN))
        if key not in self._ops:
            raise STALE_PLAN("its plan is missing")
        group, *legalized = _record(self._ops[key])
        if get_attribute(self._ops[key], "code") != _code(kernel):
            raise STALE_PLAN("it was changed after it was emitted")
        rows = get_attribute(self._ops[key], "rows")
        if key != _key(host, launch, group, rows):
            raise STALE_PLAN("its launch was changed after it was emitted")
        storages = [view.storage for value in launch.operands if (view := host.view(value))]
        # Parts and counters come after the group's buffers, and are no part of what it computes.
        named = launch.op.attributes
        storages = storages[
            : len(storages) - 2 * ("fuse.counts" in named) - ("fuse.clears" in named)
        ]
        writes = _writes(group, len(storages))
        return storages, writes if rows is None else _first_rows(writes, rows), legalized

    def shorten(self, host: HostFunction, launches: Sequence[Launch], rows: int, top: int) -> None:
        """Note that these launches now compute the first `rows` of the `top` in their plans."""
        for launch in launches:
            old = self._ops[get_attribute(launch.op, PLAN)]
            key = _key(host, launch, _record(old)[0], [rows, top])
            launch.op.attributes[PLAN] = attribute(key)
            if key not in self._ops:
                self._ops[key] = op = old.clone(ir.InsertionPoint(self._module.body)).operation
                op.attributes["sym_name"] = attribute(key)
                op.attributes["rows"] = ir.DenseI64ArrayAttr.get([rows, top])
        self.drop_unused(host)

    @contextmanager
    def kept_through(self, legalization: str, kernel: ir.Operation) -> Iterator[None]:
        """Round a rewrite that keeps a kernel's meaning. The plans that were valid stay so."""
        valid = self._by_code.get(_code(kernel), []) if self._ops else []
        yield
        for op in valid:
            with suppress(Refusal):
                _seal(op, _code(kernel), list(dict.fromkeys([*_record(op), legalization])))

    def drop_unused(self, host: HostFunction) -> None:
        origins = (get_attribute(op, "origin", {}) for op in host.ops if op.name == "fuse.group")
        used = {str(origin.get(PLAN)) for origin in origins}
        used |= {str(get_attribute(launch.op, PLAN)) for launch in host.launches}
        for key in self._ops.keys() - used:
            erase(self._ops.pop(key))


def group_text(group: Group) -> str:
    """A program that is one group, and takes that group's buffers."""
    roots, module = [storage.root for storage in group.storages], ir.Module.create()
    types = [root.type for root in roots]
    signature = {
        "sym_name": "main",
        "function_type": ir.TypeAttr.get(ir.FunctionType.get(types, [])),
    }
    effects = {name: group.op.attributes[name] for name in ("reads", "writes")}
    with ir.InsertionPoint(module.body):
        block = create("func.func", (), (), signature, 1).regions[0].blocks.append(*types)
    with ir.InsertionPoint(block):
        bare = create("fuse.group", list(block.arguments), (), {"names": ["plan"], **effects}, 1)
        copy = group.op.clone().operation
        create("func.return")
    copy.regions[0].blocks[0].append_to(bare.regions[0])
    erase(copy)
    for op in ops_in(bare.regions[0].blocks[0]):
        if op.name in BUFFER_USES:
            op.operands[0] = block.arguments[roots.index(op.operands[0])]
    text = str(module.operation.get_asm(use_local_scope=True))
    _printed_here.put(_digest(text), True)
    return text


@lru_cache(maxsize=1 << 10)
def _writes(text: str, buffers: int) -> tuple[Write, ...]:
    try:
        module = parse_module(text, trusted=bool(_printed_here.get(_digest(text))))
        with module.context, ir.Location.unknown():
            host = HostFunction.find(module)
            groups = groups_of(host) if host else []
    except InvalidProgram as error:
        raise STALE_PLAN(f"its plan is damaged: {error.message}") from None
    if [len(group.storages) for group in groups] != [buffers]:
        raise STALE_PLAN("its plan is not one group over its buffers")
    return groups[0].computation.writes


def _first_rows(writes: Sequence[Write], rows: object) -> tuple[Write, ...]:
    match rows:
        case [int(part), int(whole)] if 1 < part < whole and all(
            write.axes and write.leading_axis.size % whole == 0 for write in writes
        ):
            return tuple(expr.first_part(write, part, whole) for write in writes)
    raise STALE_PLAN("its plan has no such rows")


def _key(host: HostFunction, launch: Launch, group: str, rows: object) -> str:
    """A digest of a group, and of all that makes a launch compute it but the kernel's code."""
    storages: dict[Storage, int] = {}
    operands: list[object] = []
    # The last operand of a dependent launch only says whether the next may start early.
    for value in launch.operands[: -1 if launch.options.get(DEPENDENT) else None]:
        if view := host.view(value):
            buffer, slot = Buffer.of(view.storage), storages.setdefault(view.storage, len(storages))
            operands.append([slot, view.offset, buffer.format.name, buffer.bytes, buffer.alignment])
        elif (number := variable_of(value)) is not None:
            operands.append(f"variable {number}")
        elif scalar := defining_op(value):
            operands.append(str(scalar.attributes["value"]))
    facts: list[object] = [group, launch.kernel_name, launch.grid, operands, launch.options]
    facts += [] if rows is None else [rows]
    return "P" + _digest(json.dumps(facts, sort_keys=True, default=str))


def _code(kernel: ir.Operation) -> str:
    return _digest(kernel.get_asm(use_local_scope=True))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32].upper()


def _seal(op: ir.Operation, code: str, record: Sequence[str]) -> None:
    """Base 32 has no small letters, so a search for an op or a type never finds one in a plan."""
    data = base64.b32encode(zlib.compress(json.dumps(record).encode())).decode()
    op.attributes["code"], op.attributes["data"] = attribute(code), attribute(data)


def _record(op: ir.Operation) -> list[str]:
    data, stream = get_attribute(op, "data"), zlib.decompressobj()
    with suppress(ValueError, RecursionError, zlib.error):
        record = json.loads(stream.decompress(base64.b32decode(data), _MOST_EXPANSION * len(data)))
        if stream.eof and isinstance(record, list) and set(map(type, record)) == {str}:
            return record
    raise STALE_PLAN("its plan is damaged")

"""Loads of memory that was just filled with zeros."""

from __future__ import annotations

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.builder import get_attribute
from opt_fuse.dialects_ext.expr import Expr, Load, Param, Write
from opt_fuse.dialects_ext.host import HostFunction
from opt_fuse.passes.analysis.dependences import Dependences, Node
from opt_fuse.passes.analysis.overlap import byte_range


def with_known_zeros(host: HostFunction, dependences: Dependences, node: Node) -> list[Write]:
    """A group's writes, with each load of zeroed memory replaced by the number.

    Atomics start from a buffer of zeros. A merged kernel that does not read it cannot race on it.
    """
    group = node.group
    assert group is not None

    def rule(value: Expr) -> Expr:
        if not isinstance(value, Load):
            return value
        read = byte_range(value.offset, value.format, value.guards)
        last = dependences.last_writer(node, group.storages[value.buffer], read)
        if last is None or last.op.name != "fuse.fill":
            return value
        view, number = host.view(last.op.operands[0]), get_attribute(last.op, "value")
        assert view is not None
        covered = view.is_dense and view.offset <= read.start and read.stop <= view.end
        is_zero = number == 0 and expr.const(number, view.format).bits == 0
        return Param(value.format, 0) if covered and is_zero else value

    writes = group.computation.writes
    if all(rule(load) is load for load in group.computation.loads):
        return list(writes)
    return expr.rewrite_writes(writes, rule)

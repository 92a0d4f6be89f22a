"""Integers of a host function that a later call may replace, such as a seed or a position.

Each is an `arith.constant` with `fuse.variable = N`. A program is right for any value of it, unless
the host function lists N in `fuse.pinned`. One that also has `fuse.varies` is never pinned.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from opt_fuse.dialects_ext.bindings import ir, ops_in
from opt_fuse.dialects_ext.builder import create, defining_op, get_attribute
from opt_fuse.dialects_ext.host import HostFunction
from opt_fuse.support.errors import InvalidProgram

VARIABLE = "fuse.variable"
VARIES = "fuse.varies"
PINNED = "fuse.pinned"
TENTATIVE = "fuse.tentative"
"""On a pinned constant: only its launch's own group relies on the value, so far."""


def variable_of(value: ir.Value) -> int | None:
    """The number of the variable that a launch operand is, if it is one."""
    op = defining_op(value)
    if op is None or VARIABLE not in op.attributes:
        return None
    return int(op.attributes[VARIABLE].value)


def varies(value: ir.Value) -> bool:
    """Whether a variable is known to change from call to call."""
    op = defining_op(value)
    return op is not None and VARIES in op.attributes


def pinned(host: HostFunction) -> frozenset[int]:
    """The variables whose values some pass relied on."""
    return frozenset(get_attribute(host.op, PINNED, []))


def pin(host: HostFunction, values: Iterable[ir.Value]) -> None:
    """Pin the variables that a launch was raised with as constants, until it is put back."""
    for value in values:
        number = variable_of(value)
        assert number is not None
        if number in pinned(host):
            for op in _constants(host.block, number):
                keep_pinned([op.result])
        else:
            _set_pinned(host.op, pinned(host) | {number})
            if len({use.owner.operation for use in value.uses}) == 1:
                value.owner.attributes[TENTATIVE] = ir.UnitAttr.get()


def keep_pinned(operands: Iterable[ir.Value]) -> None:
    """Note that something other than their own group relies on these operands' values."""
    for op in tentative(operands):
        del op.attributes[TENTATIVE]


def release(operands: Iterable[ir.Value]) -> None:
    """Unpin what only a group relied on, now that its author's launch is back."""
    for op in tentative(operands):
        del op.attributes[TENTATIVE]
        host = op.parent.operation
        _set_pinned(host, set(get_attribute(host, PINNED, [])) - {variable_of(op.result)})


def tentative(operands: Iterable[ir.Value]) -> list[ir.Operation]:
    """The constants among these operands that `release` would unpin."""
    ops = map(defining_op, dict.fromkeys(operands))
    return [op for op in ops if op is not None and TENTATIVE in op.attributes]


def copy_of_variable(number: int) -> ir.Value:
    """A variable's constant again, at the insertion point in its host function."""
    for op in _constants(ir.InsertionPoint.current.block, number):
        attributes = {name: op.attributes[name] for name in op.attributes if name != TENTATIVE}
        return create(op.name, [], [op.result.type], attributes).result
    raise InvalidProgram(f"a group uses variable {number}, and no constant has that '{VARIABLE}'")


def _constants(block: ir.Block, number: int) -> list[ir.Operation]:
    constants = (op for op in ops_in(block) if op.name == "arith.constant")
    return [op for op in constants if variable_of(op.result) == number]


def _set_pinned(host: ir.Operation, numbers: Collection[int]) -> None:
    if numbers:
        host.attributes[PINNED] = ir.DenseI32ArrayAttr.get(sorted(numbers))
    elif PINNED in host.attributes:
        del host.attributes[PINNED]

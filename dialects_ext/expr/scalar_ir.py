"""Constants and scalar ops, between IR and expressions."""

from __future__ import annotations

from collections.abc import Sequence

from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.builder import build, create
from opt_fuse.dialects_ext.expr import Const, Op, Variable
from opt_fuse.dialects_ext.expr.attributes import Attributes
from opt_fuse.dialects_ext.expr.tables import Array
from opt_fuse.dialects_ext.numerics import scalar_ops
from opt_fuse.dialects_ext.numerics.f16_overflow import SATURATES
from opt_fuse.dialects_ext.variables import copy_of_variable

# Dropping these only takes freedom away from the back end.
_PERMISSIONS = {"fastmath", "overflowFlags", "isExact", "nonNeg"}


def attributes_of(op: ir.Operation) -> Attributes:
    """The attributes that decide what a scalar op computes."""
    names = {name for name in op.attributes if "." not in name or name == SATURATES} - _PERMISSIONS
    return Attributes.of(op.name, {name: op.attributes[name] for name in names})


def const_attribute(node: Const) -> ir.Attribute:
    if node.format.bits == 1:
        return ir.BoolAttr.get(bool(node.bits))
    return ir.Attribute.parse(f"{node.bits:#x} : {node.format.name}")


def launch_operand(node: Const | Variable) -> ir.Value:
    """A scalar in a host function, for a launch to pass."""
    if isinstance(node, Variable):
        return copy_of_variable(node.number)
    return build("arith.constant", [], node.format.type, value=const_attribute(node))


def evaluate_op(node: Op, operands: Sequence[Array]) -> Array:
    formats = [operand.format for operand in node.operands]
    return scalar_ops.evaluate(node.name, node.attributes.typed, operands, formats, node.format)


def build_op(node: Op, operands: Sequence[ir.Value], result: ir.Type) -> ir.Value:
    return create(node.name, operands, [result], node.attributes.typed).result

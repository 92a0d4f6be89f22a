"""Follows a value through the ops that only move or copy its lanes."""

from __future__ import annotations

from opt_fuse.dialects_ext.attributes import rounds_to_nearest_even
from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.builder import constant_value, defining_op, get_attributes
from opt_fuse.dialects_ext.numerics.formats import BF16, F32, FORMATS, format_of
from opt_fuse.dialects_ext.traits import traits_of


def has_plain_types(op: ir.Operation) -> bool:
    """Whether an op works on scalars or static tensors, in formats that the table has."""
    types = [value.type for value in (*op.operands, *op.results)]
    return all(str(type_.element_type if _is_tile(type_) else type_) in FORMATS for type_ in types)


def _is_tile(type_: ir.Type) -> bool:
    return isinstance(type_, ir.RankedTensorType) and type_.rank > 0 and type_.has_static_shape


def origin(value: ir.Value) -> tuple[ir.Value, list[ir.Operation]]:
    """The value that was moved and widened into this one, and the moves, first to last."""
    moves: list[ir.Operation] = []
    while (op := defining_op(value)) is not None and (traits_of(op).rearranges or extends(op)):
        if traits_of(op).rearranges:
            moves.insert(0, op)
        value = op.operands[0]
    return value, moves


def extends(op: ir.Operation) -> bool:
    """Whether an op widens a float of at least 16 bits."""
    is_extension = op.name == "arith.extf" and has_plain_types(op)
    return is_extension and format_of(op.operands[0].type).bits >= 16


def uniform_number(value: ir.Value) -> int | float | None:
    """The constant that every lane holds, if there is one."""
    return constant_value(origin(value)[0])


def users(value: ir.Value) -> list[ir.Operation]:
    return list(dict.fromkeys(use.owner.operation for use in value.uses))


def consumers(value: ir.Value) -> list[ir.Operation]:
    """The ops that use a value's lanes, wherever those were moved first."""
    return [
        op
        for user in users(value)
        for op in (consumers(user.result) if traits_of(user).rearranges else [user])
    ]


def rounds_to_bf16(op: ir.Operation) -> bool:
    """Whether an op rounds f32 to the nearest bf16."""
    if op.name not in ("arith.truncf", "tt.fp_to_fp") or not has_plain_types(op):
        return False
    nearest = rounds_to_nearest_even(get_attributes(op))
    return nearest and (format_of(op.operands[0].type), format_of(op.result.type)) == (F32, BF16)

"""Gives packed inline assembly whole packs, where a tile holds fewer lanes than one."""

from __future__ import annotations

import math

from opt_fuse.dialects_ext.bindings import erase, ir, walk
from opt_fuse.dialects_ext.builder import build, create, get_attribute, shaped
from opt_fuse.dialects_ext.numerics.formats import element_type, shape_of


def fill_packs(kernel: ir.Operation) -> None:
    """Repeat the lanes, and keep one copy of the result. Raising proved them independent."""
    for op in [op for op in walk(kernel) if op.name == "tt.elementwise_inline_asm"]:
        shape, pack = list(shape_of(op.results[0].type)), get_attribute(op, "packed_element")
        if math.prod(shape) >= pack:
            continue
        doublings = (pack // math.prod(shape)).bit_length() - 1
        attributes = {name: op.attributes[name] for name in op.attributes}
        element = element_type(op.result.type)
        with ir.InsertionPoint(op):
            operands = [_doubled(operand, doublings) for operand in op.operands]
            wide = shaped(shape_of(operands[0].type), element)
            result = create(op.name, operands, [wide], attributes).result
            for _ in range(doublings):
                half = shaped(shape_of(result.type)[:-1], element)
                result = create("tt.split", [result], [half, half]).results[0]
            op.result.replace_all_uses_with(
                result if shape else build("tt.unsplat", [result], element)
            )
        erase(op)


def _doubled(value: ir.Value, times: int) -> ir.Value:
    element = element_type(value.type)
    if not shape_of(value.type):
        value = build("tt.splat", [value], shaped([1], element))
    for _ in range(times):
        value = build("tt.join", [value, value], shaped([*shape_of(value.type), 2], element))
    return value

"""Torch's type promotion and its casts."""

from __future__ import annotations

import functools

from opt_fuse.dialects_ext.eager import Eager
from opt_fuse.dialects_ext.expr import op
from opt_fuse.passes.analysis.boundaries import stored
from opt_fuse.passes.importing.aten.values import (
    BOOL,
    FLOAT64,
    INT64,
    Operand,
    Value,
    apply,
    mapped,
    number,
)
from opt_fuse.passes.importing.common.elements import (
    ELEMENTS,
    FLOAT32,
    INT32,
    Element,
    NotImported,
)
from opt_fuse.passes.importing.common.primitives import Convert

_ARITHMETIC = {
    ELEMENTS[name] for name in ("i1", "ui8", "i8", "i16", "i32", "i64", "bf16", "f16", "f32", "f64")
}
"""Torch only moves and casts the other types."""
_E4M3, _LARGEST_E4M3 = ELEMENTS["f8E4M3FN"], 448


def common_type(eager: Eager, *operands: Operand) -> Element:
    """Tensors with axes decide it, unless one with none, or then a number, is of a higher kind."""
    ranks: tuple[list[Element], ...] = [], [], []
    for operand in operands:
        if isinstance(operand, Value):
            if operand.element not in _ARITHMETIC:
                raise NotImported(f"it computes with {operand.element.host.torch_name}")
            ranks[0 if operand.shape else 1].append(operand.element)
        elif isinstance(operand, bool | int):
            ranks[2].append(BOOL if isinstance(operand, bool) else INT64)
        elif isinstance(operand, float):
            ranks[2].append(ELEMENTS[eager.default_type])
        else:
            raise NotImported(f"it is given {operand!r} for a number")
    return max((functools.reduce(_promoted, rank) for rank in ranks if rank), key=_kind)


def float_type(eager: Eager, *operands: Operand) -> Element:
    """The common type of an operator whose result is a float."""
    common = common_type(eager, *operands)
    return common if common.is_float else ELEMENTS[eager.default_type]


def opmath(element: Element) -> Element:
    """The type in which a kernel computes."""
    return FLOAT32 if element.is_float and element.bits < 32 else element


def _kind(element: Element) -> int:
    return 2 if element.is_float else int(element != BOOL)


def _promoted(first: Element, second: Element) -> Element:
    if _kind(first) != _kind(second):
        return max(first, second, key=_kind)
    if first.holds(second) or second.holds(first):
        return first if first.holds(second) else second
    return FLOAT32 if first.is_float else ELEMENTS["i16"]


def cast(eager: Eager, value: Operand, result: Element) -> Value:
    if not isinstance(value, Value):
        return number(value, result)
    source = value.element
    if source == result:
        return value
    if source.is_float and not result.is_float and result != BOOL:
        return _truncated(_converted(value, opmath(source)), result)
    if result.is_float and result.bits < 32 and not result.holds(source):
        # Torch's narrow floats are made from an f32 only, so this may round twice.
        wide = _converted(value, FLOAT32)
        value = Value(wide.tensor, stored(wide.expression))
        if result == _E4M3 and eager.saturates_fp8:
            value = mapped("clamp", -_LARGEST_E4M3, value, _LARGEST_E4M3)
    if result == FLOAT64 and source.is_float:
        value = _converted(value, FLOAT32)
    return _converted(value, result)


def widened(eager: Eager, value: Operand, element: Element) -> Value:
    """An operand as a kernel for this type sees it: rounded to the type, then in its opmath."""
    return cast(eager, cast(eager, value, element), opmath(element))


def _converted(value: Value, result: Element) -> Value:
    return apply(Convert(), [value], result, value.shape)


def _truncated(value: Value, result: Element) -> Value:
    """C's conversion: toward zero into a register, of which a narrow type keeps the low bits."""
    if not result.signed and result.bits > 8:
        raise NotImported(f"it converts a float to {result.host.torch_name}")
    wide = INT64 if result.bits == 64 else INT32
    whole = op("arith.fptosi", [value.expression], wide.format)
    return _converted(Value.of(whole, wide, value.shape), result)

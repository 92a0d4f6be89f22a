"""Elementwise ops as scalar expressions. Each rounds once, to its declared type."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opt_fuse.dialects_ext.expr import Const, Expr, const, op, select
from opt_fuse.dialects_ext.expr.combiners import fold_constants
from opt_fuse.dialects_ext.numerics.formats import F32, F64
from opt_fuse.dialects_ext.numerics.library_calls import call_attributes
from opt_fuse.passes.importing.common.elements import (
    FLOAT32,
    Element,
    NotImported,
    arith,
    compare,
    convert,
    wrap,
)
from opt_fuse.passes.importing.common.graph import Primitive, Tensor

# For floats, signed integers, unsigned integers and booleans. None means that there is no such op.
_BINARY = {
    "add": ("addf", "addi", "addi", "ori"),
    "sub": ("subf", "subi", "subi", None),
    "mul": ("mulf", "muli", "muli", "andi"),
    "max": ("maximumf", "maxsi", "maxui", "ori"),
    "min": ("minimumf", "minsi", "minui", "andi"),
    "and": (None, "andi", "andi", "andi"),
    "or": (None, "ori", "ori", "ori"),
    "xor": (None, "xori", "xori", "xori"),
}

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")

# These call libdevice: Triton's own `exp` and `rsqrt` are coarser.
_SAME_NAME = """
    acos acosh asin asinh atan atan2 atanh cbrt cos cosh erf erfc exp exp2 expm1 log log1p log2
    pow round rsqrt sin sinh tan tanh
"""
_LIBRARY = {name: name for name in _SAME_NAME.split()} | {"rem": "fmod"}


def binary_name(name: str | None, element: Element) -> str | None:
    """The `arith` op for an op of two operands, if one op is all that it takes."""
    column = 0 if element.is_float else 1 if element.signed else 2 if element.bits > 1 else 3
    return _BINARY[name][column] if name in _BINARY else None


@dataclass(frozen=True)
class Map(Primitive):
    """An elementwise op, on operands of one element type. Each is a scalar or has its shape."""

    name: str
    """`select`, `clamp` (low, value, high), `square`, `fma`, or one in the tables of this file."""

    def expression(self, tensor: Tensor, values: Sequence[Expr]) -> Expr:
        value = _typed(self.name, tensor.operands[-1].element, tensor.element, values)
        return folded(value, values)


def folded(value: Expr, operands: Sequence[Expr]) -> Expr:
    return fold_constants(value) if all(isinstance(part, Const) for part in operands) else value


def _typed(name: str, element: Element, result: Element, operands: Sequence[Expr]) -> Expr:
    if name == "select":
        return select(*operands)
    if name == "fma" and element.format in (F32, F64):
        return op("math.fma", operands)
    if element.is_fp8 or (element.is_float and element.bits < 32 and name in _IN_F32):
        # f32 has over twice their precision, so its own rounding changes no correct result.
        wide = [convert(operand, element, FLOAT32) for operand in operands]
        value = _apply(name, FLOAT32, wide)
        return convert(value, FLOAT32, result) if result.is_float else value
    return wrap(_apply(name, element, operands), result)


def _apply(name: str, element: Element, operands: Sequence[Expr]) -> Expr:
    def binary(name: str, first: Expr, second: Expr) -> Expr:
        if spelled := binary_name(name, element):
            return arith(spelled, first, second)
        raise NotImported(f"it has no counterpart for {element.host}")

    if name in COMPARISONS:
        return _compare(name, element, *operands)
    if name == "clamp":
        low, value, high = operands
        return binary("min", binary("max", value, low), high)
    if name == "square":
        return binary("mul", operands[0], operands[0])
    if element.is_float and name in _LIBRARY:
        return _library(_LIBRARY[name], *operands)
    if element.is_float and name in _FLOAT:
        return _FLOAT[name](*operands)
    if not element.is_float and name in _INTEGER:
        return _INTEGER[name](element, *operands)
    if name not in _BINARY:
        raise NotImported("it has no counterpart")
    return binary(name, *operands)


def _compare(direction: str, element: Element, first: Expr, second: Expr) -> Expr:
    if element.is_float:
        prefix = "u" if direction == "ne" else "o"
    else:
        prefix = "" if direction in ("eq", "ne") else "s" if element.signed else "u"
    return compare(prefix + direction, first, second)


def _library(stem: str, *operands: Expr) -> Expr:
    symbol = f"__nv_{stem}" + ("f" if operands[0].format is F32 else "")
    return op("tt.extern_elementwise", operands, None, call_attributes(symbol))


def _divide(first: Expr, second: Expr) -> Expr:
    if first.format is F32:  # NVIDIA only approximates `arith.divf` in f32.
        return op("tt.precise_divf", [first, second])
    if first.format.name == "f16":
        wide = [op("arith.extf", [operand], F32) for operand in (first, second)]
        return op("arith.truncf", [_divide(*wide)], first.format)
    return arith("divf", first, second)


def _step_past(name: str, wrong_side: str, step: int) -> Callable[[Expr], Expr]:
    def rounded(value: Expr) -> Expr:
        # NVIDIA flushes a subnormal operand to zero, which is on the wrong side of half of them.
        whole = op(name, [value])
        return select(compare(wrong_side, whole, value), arith("addf", whole, step), whole)

    return rounded


def _float_sign(value: Expr) -> Expr:
    one, minus_one = const(1, value.format), const(-1, value.format)
    return select(compare("ogt", value, 0), one, select(compare("olt", value, 0), minus_one, value))


def _sigmoid(value: Expr) -> Expr:
    decay = _library("exp", arith("mulf", value, -1))
    return _divide(const(1, value.format), arith("addf", decay, 1))


_FLOAT: dict[str, Callable[..., Expr]] = {
    "abs": lambda value: op("math.absf", [value]),
    "ceil": _step_past("math.ceil", "olt", 1),
    "div": _divide,
    "floor": _step_past("math.floor", "ogt", -1),
    "is_finite": lambda value: compare("olt", op("math.absf", [value]), float("inf")),
    "sigmoid": _sigmoid,
    # Triton lowers no `arith.negf`, and `0 - x` would give +0 for +0.
    "neg": lambda value: arith("mulf", value, -1),
    "roundeven": lambda value: op("math.roundeven", [value]),
    "sign": _float_sign,
    "sqrt": lambda value: op("math.sqrt" if value.format is F64 else "tt.precise_sqrt", [value]),
}
_IN_F32 = {*_LIBRARY, "ceil", "floor", "sigmoid", "sqrt"}


def _integer_division(stem: str) -> Callable[[Element, Expr, Expr], Expr]:
    def divided(element: Element, first: Expr, second: Expr) -> Expr:
        """Toward zero. `x / 0` is -1, `x % 0` is `x`, and the least over -1 is itself."""
        by_zero = undefined = compare("eq", second, 0)
        if element.signed:
            least = compare("eq", first, element.limits[0])
            undefined = arith("ori", by_zero, arith("andi", least, compare("eq", second, -1)))
        name = stem + ("si" if element.signed else "ui")
        if isinstance(second, Const) and second.number not in (0, -1):
            return arith(name, first, second)
        value = arith(name, first, select(undefined, const(1, first.format), second))
        return select(by_zero, const(-1, first.format) if stem == "div" else first, value)

    return divided


def _shift(name: str) -> Callable[[Element, Expr, Expr], Expr]:
    def shifted(element: Element, value: Expr, amount: Expr) -> Expr:
        """A shift by the width or more leaves only zeros, or only the sign."""
        value = wrap(value, Element(element.host, element.bits, signed=name == "shrsi"))
        if isinstance(amount, Const) and amount.bits < element.bits:
            return arith(name, value, amount)
        result = arith(name, value, arith("minui", amount, element.bits - 1))
        inside = compare("ult", amount, element.bits)
        return result if name == "shrsi" else select(inside, result, const(0, value.format))

    return shifted


_INTEGER: dict[str, Callable[..., Expr]] = {
    "abs": lambda _, value: op("math.absi", [value]),
    "div": _integer_division("div"),
    "neg": lambda _, value: arith("subi", const(0, value.format), value),
    "not": lambda _, value: arith("xori", value, -1),
    "rem": _integer_division("rem"),
    "shl": _shift("shli"),
    "ashr": _shift("shrsi"),
    "lshr": _shift("shrui"),
    "sign": lambda _, value: arith("minsi", arith("maxsi", value, -1), 1),
}

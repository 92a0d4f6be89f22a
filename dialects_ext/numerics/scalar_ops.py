"""The one table of scalar ops: what each computes, where it is undefined, and what it costs.

Results are IEEE's where hardware approximates. A float becomes an integer by saturating, with
NaN giving 0. Operands are arrays of dtype `Format.numpy`, and broadcast against each other.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opt_fuse.dialects_ext.attributes import (
    ArithRounding,
    FloatPredicate,
    IntPredicate,
    PropagateNan,
    TritonRounding,
)
from opt_fuse.dialects_ext.numerics import elementary
from opt_fuse.dialects_ext.numerics.conversions import (
    Array,
    Rounding,
    as_f64,
    float_to_integer,
    integer_to_float,
    round_float,
    signed,
    unsigned,
    widen,
    wrap,
)
from opt_fuse.dialects_ext.numerics.formats import I1, Format
from opt_fuse.dialects_ext.numerics.library_calls import (
    Function,
    function_name,
    is_fence,
    library_function,
)
from opt_fuse.support.errors import OptFuseError

Attributes = Mapping[str, Any]
Binder = Callable[[Attributes, Format], Function]
"""From an op's attributes and result format to the function that it computes."""

STORED = "fuse.stored"
"""An identity inside a `fuse.map`, where one kernel stored a value and the next loaded it."""
CHECKED = "fuse.checked"
"""An identity inside a `fuse.map`, of an index that must be in `[low, high)` or stop the kernel."""


class UnknownOperation(OptFuseError):
    """An op, a library function or an instruction whose meaning opt-fuse does not know."""


@dataclass(frozen=True)
class ScalarOp:
    bind: Binder
    cost: int = 1
    """Roughly how many GPU instructions it takes for one 32-bit element."""
    undefined: Callable[[Array, Array], Array] | None = None
    """Given both operands, the lanes whose result is poison."""


def _float(function: Function, cost: int = 1) -> ScalarOp:
    """f32 has over twice the digits of any narrower format, so rounding twice does no harm."""
    return ScalarOp(lambda _, to: lambda *xs: round_float(function(*map(widen, xs)), to), cost)


def _real(function: Function, cost: int) -> ScalarOp:
    return ScalarOp(lambda _, to: lambda *xs: round_float(function(*map(as_f64, xs)), to), cost)


def _integer(
    function: Function,
    read: Function = signed,
    cost: int = 1,
    undefined: Callable[[Array, Array], Array] | None = None,
) -> ScalarOp:
    return ScalarOp(lambda _, to: lambda *xs: wrap(function(*map(read, xs)), to), cost, undefined)


def _plain(function: Function) -> ScalarOp:
    return ScalarOp(lambda _, __: function)


def _division(function: Function, read: Function) -> ScalarOp:
    return _integer(function, read, 20, lambda _, divisor: divisor == 0)


def _shift(function: Function, read: Function) -> ScalarOp:
    return _integer(function, read, 1, lambda x, count: unsigned(count) >= 8 * x.dtype.itemsize)


def _divide_towards_zero(dividend: Array, divisor: Array) -> Array:
    quotient: Array = (dividend - np.fmod(dividend, divisor)) // divisor
    return quotient


def _divide_up(dividend: Array, divisor: Array) -> Array:
    quotient: Array = dividend // divisor + (dividend % divisor != 0)
    return quotient


def _compare_integers(attributes: Attributes, _: Format) -> Function:
    predicate = IntPredicate(attributes["predicate"])
    compare = getattr(operator, predicate.relation)
    read = unsigned if predicate.is_unsigned else signed
    return lambda left, right: compare(read(left), read(right))


_ORDERED: list[tuple[FloatPredicate, FloatPredicate, Function]] = [
    # A predicate that is false for NaN, its negation, and what the first computes.
    (FloatPredicate.FALSE, FloatPredicate.TRUE, lambda x, y: (x < y) & False),
    (FloatPredicate.OEQ, FloatPredicate.UNE, np.equal),
    (FloatPredicate.OGT, FloatPredicate.ULE, np.greater),
    (FloatPredicate.OGE, FloatPredicate.ULT, np.greater_equal),
    (FloatPredicate.OLT, FloatPredicate.UGE, np.less),
    (FloatPredicate.OLE, FloatPredicate.UGT, np.less_equal),
    (FloatPredicate.ONE, FloatPredicate.UEQ, lambda x, y: (x < y) | (x > y)),
    (FloatPredicate.ORD, FloatPredicate.UNO, lambda x, y: (x == x) & (y == y)),
]


def _compare_floats(attributes: Attributes, _: Format) -> Function:
    predicate = FloatPredicate(attributes["predicate"])
    ordered, _negation, compare = next(row for row in _ORDERED if predicate in row)
    if predicate is ordered:
        return lambda left, right: compare(widen(left), widen(right))
    return lambda left, right: ~compare(widen(left), widen(right))


def _clamp(attributes: Attributes, to: Format) -> Function:
    keeps_nan = attributes.get("propagateNan", PropagateNan.NONE) != PropagateNan.NONE
    larger, smaller = (np.maximum, np.minimum) if keeps_nan else (np.fmax, np.fmin)
    return lambda x, low, high: round_float(
        smaller(larger(_quiet(widen(x)), widen(low)), widen(high)), to
    )


def _quiet(values: Array) -> Array:
    """C's `fmax` gives NaN for a signalling NaN, where a GPU gives the other operand."""
    quieted: Array = values * 1
    return quieted


def _convert_float(attributes: Attributes, to: Format) -> Function:
    """Triton's own conversion, which saturates in 8 bits as the hardware's does."""
    towards_zero = attributes.get("rounding") == TritonRounding.TOWARDS_ZERO
    return lambda x: round_float(x, to, "rz" if towards_zero else "rn", saturate=to.bits == 8)


_DIRECTIONS: dict[ArithRounding, Rounding] = {
    ArithRounding.NEAREST_EVEN: "rn",
    ArithRounding.DOWN: "rd",
    ArithRounding.UP: "ru",
    ArithRounding.TOWARDS_ZERO: "rz",
}


def _truncate_float(attributes: Attributes, to: Format) -> Function:
    if direction := _DIRECTIONS.get(attributes.get("roundingmode", ArithRounding.NEAREST_EVEN)):
        return lambda x: round_float(x, to, direction)
    raise UnknownOperation("'arith.truncf' with ties away from zero is not supported")


def _library_call(attributes: Attributes, to: Format) -> Function:
    if function := library_function(attributes["symbol"], to):
        return function
    raise UnknownOperation(f"the library function '{attributes['symbol']}' is not known")


_BITCAST = ScalarOp(lambda _, to: lambda x: x.view(to.numpy), cost=0)
_SPECIAL_FUNCTION_COST = {"exp": 3, "exp2": 2, "sqrt": 2, "rsqrt": 2, "log2": 10}
_LIBRARY_COST = 20
_MATH_FUNCTIONS = (
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "atan2", "asinh"),
    *("acosh", "atanh", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc"),
    *("sqrt", "rsqrt", "cbrt"),
)

SCALAR_OPS: dict[str, ScalarOp] = {
    "arith.addi": _integer(np.add),
    "arith.subi": _integer(np.subtract),
    "arith.muli": _integer(np.multiply),
    "arith.divsi": _division(_divide_towards_zero, signed),
    "arith.divui": _division(np.floor_divide, unsigned),
    "arith.floordivsi": _division(np.floor_divide, signed),
    "arith.ceildivsi": _division(_divide_up, signed),
    "arith.ceildivui": _division(_divide_up, unsigned),
    "arith.remsi": _division(np.fmod, signed),
    "arith.remui": _division(np.fmod, unsigned),
    "arith.shli": _shift(np.left_shift, unsigned),
    "arith.shrsi": _shift(np.right_shift, signed),
    "arith.shrui": _shift(np.right_shift, unsigned),
    "arith.andi": _plain(np.bitwise_and),
    "arith.ori": _plain(np.bitwise_or),
    "arith.xori": _plain(np.bitwise_xor),
    "arith.maxsi": _integer(np.maximum),
    "arith.minsi": _integer(np.minimum),
    "arith.maxui": _integer(np.maximum, unsigned),
    "arith.minui": _integer(np.minimum, unsigned),
    "math.absi": _integer(np.abs),
    "math.ctlz": _integer(elementary.leading_zeros),
    "math.cttz": _integer(elementary.trailing_zeros, cost=2),
    "math.ctpop": _integer(elementary.count_ones),
    "tt.mulhiui": _integer(elementary.multiply_high, unsigned),
    "arith.cmpi": ScalarOp(_compare_integers),
    "arith.cmpf": ScalarOp(_compare_floats),
    "arith.select": _plain(np.where),
    "arith.addf": _float(np.add),
    "arith.subf": _float(np.subtract),
    "arith.mulf": _float(np.multiply),
    "arith.divf": _float(np.divide, 5),
    "tt.precise_divf": _float(np.divide, 10),
    "tt.precise_sqrt": _float(np.sqrt, 10),
    "arith.remf": _float(np.fmod, 30),
    "arith.negf": _float(np.negative),
    "arith.maximumf": _float(np.maximum),
    "arith.minimumf": _float(np.minimum),
    "arith.maxnumf": _float(lambda x, y: np.fmax(_quiet(x), _quiet(y))),
    "arith.minnumf": _float(lambda x, y: np.fmin(_quiet(x), _quiet(y))),
    "tt.clampf": ScalarOp(_clamp, 2),
    "math.absf": _float(np.abs),
    "math.copysign": _float(np.copysign),
    "math.floor": _float(np.floor),
    "math.ceil": _float(np.ceil),
    "math.trunc": _float(np.trunc),
    "math.round": _float(elementary.round_half_away, 3),
    "math.roundeven": _float(np.rint),
    "math.fma": ScalarOp(lambda _, to: lambda x, y, z: elementary.fused_multiply_add(x, y, z, to)),
    "math.powf": _real(np.power, 40),
    **{
        f"math.{name}": _real(
            elementary.REAL_FUNCTIONS[name], _SPECIAL_FUNCTION_COST.get(name, _LIBRARY_COST)
        )
        for name in _MATH_FUNCTIONS
    },
    "math.isnan": _plain(lambda x: np.isnan(widen(x))),
    "math.isinf": _plain(lambda x: np.isinf(widen(x))),
    "math.isfinite": _plain(lambda x: np.isfinite(widen(x))),
    "arith.extsi": _integer(np.asarray),
    "arith.extui": _integer(np.asarray, unsigned),
    "arith.trunci": _integer(np.asarray),
    "arith.extf": ScalarOp(_truncate_float),
    "arith.truncf": ScalarOp(_truncate_float),
    "tt.fp_to_fp": ScalarOp(_convert_float),
    "arith.sitofp": ScalarOp(lambda _, to: lambda x: integer_to_float(signed(x), to)),
    "arith.uitofp": ScalarOp(lambda _, to: lambda x: integer_to_float(unsigned(x), to)),
    "arith.fptosi": ScalarOp(lambda _, to: lambda x: float_to_integer(x, to)),
    "arith.fptoui": ScalarOp(lambda _, to: lambda x: float_to_integer(x, to, is_signed=False)),
    "arith.bitcast": _BITCAST,
    "tt.bitcast": _BITCAST,
    STORED: _BITCAST,
    CHECKED: ScalarOp(lambda _, to: lambda index, low, high: index, 3),
    "tt.extern_elementwise": ScalarOp(_library_call, _LIBRARY_COST),
}
_ONE_INSTRUCTION_CALLS = ("rint", "nearbyint", "floor", "ceil", "trunc", "fabs", "fma", "isnan")


def is_scalar_op(name: str) -> bool:
    """Whether an op of this name computes each lane from the same lane of its operands."""
    return name in SCALAR_OPS


def bind(name: str, attributes: Attributes, result_format: Format) -> Function:
    """The function that an op computes. Call it with NumPy's warnings off."""
    if name not in SCALAR_OPS:
        raise UnknownOperation(f"'{name}' is not a scalar op")
    return SCALAR_OPS[name].bind(attributes, result_format.signless)


def evaluate(
    name: str,
    attributes: Attributes,
    operands: Sequence[Array],
    operand_formats: Sequence[Format],
    result_format: Format,
) -> Array:
    """One op on arrays or numbers. Lanes where it is undefined hold an arbitrary value."""
    with np.errstate(all="ignore"):
        arrays = [
            np.asarray(operand).astype(format_.signless.numpy, copy=False)
            for operand, format_ in zip(operands, operand_formats, strict=True)
        ]
        # With an axis, NumPy keeps arrays instead of decaying to its scalars.
        result = bind(name, attributes, result_format)(*map(np.atleast_1d, arrays))
    result = result.astype(result_format.numpy, copy=False)
    return result if any(array.ndim for array in arrays) else result.reshape(())


def cost(name: str, attributes: Attributes | None = None, result_format: Format = I1) -> int:
    """Roughly how many GPU instructions an op takes for one element."""
    symbol = (attributes or {}).get("symbol", "")
    if is_fence(symbol):
        return 0
    count = 1 if function_name(symbol) in _ONE_INSTRUCTION_CALLS else SCALAR_OPS[name].cost
    return count * 2 if result_format.bits == 64 else count

"""Elementwise operators that IEEE arithmetic defines, and so are mostly exact."""

from __future__ import annotations

import functools
import math

import ml_dtypes
import numpy as np

from opt_fuse.dialects_ext.expr import Const
from opt_fuse.passes.importing.aten.promotion import opmath
from opt_fuse.passes.importing.aten.table import Call, imports
from opt_fuse.passes.importing.aten.values import (
    BOOL,
    Number,
    Operand,
    Value,
    inexact,
    mapped,
    number,
    where,
)
from opt_fuse.passes.importing.common.elements import Element, NotImported
from opt_fuse.passes.importing.common.maps import COMPARISONS

_BOTH = "Tensor Scalar Tensor_out Scalar_out"


def _is_scalar(call: Call, operand: Operand) -> bool:
    """Whether `mul` and `div` take a second operand as it is, without rounding it to their type.

    A CPU kernel does so with any tensor of one element.
    """
    if not isinstance(operand, Value):
        return True
    return not call.eager.on_gpu and operand.tensor.size == 1


def _in_opmath(call: Call, name: str, common: Element, *operands: Value) -> Value:
    """One op on operands that are each in the common type or its opmath."""
    narrow = [_narrowed(operand, common) for operand in operands]
    if all(operand.element == common for operand in narrow):
        return mapped(name, *narrow)  # f32 has over twice the digits, so this rounds alike.
    wide = [call.cast(operand, opmath(common)) for operand in operands]
    return call.cast(mapped(name, *wide), common)


def _narrowed(value: Value, element: Element) -> Value:
    """A constant in a narrower float, if that holds it."""
    known = value.expression
    if value.shape or not isinstance(known, Const) or not element.is_float:
        return value
    with np.errstate(all="ignore"):
        fits = float(known.array.astype(element.format.numpy)) == known.number
    return number(known.number, element) if fits else value


def _sum(call: Call, name: str, first: Operand, second: Operand, alpha: Number) -> Value:
    common = call.common_type(first, second)
    left, right = (
        call.cast(each, opmath(common) if call.eager.on_gpu and _is_scalar(call, each) else common)
        for each in (first, second)
    )
    if alpha == 1:
        return _in_opmath(call, name, common, left, right)
    if not common.is_float:
        return mapped(name, left, right * alpha)
    if not call.eager.on_gpu and common.bits < 32:
        raise NotImported("a CPU rounds its product with alpha for some elements only")
    # Each device fuses the multiply where its compiler chose to.
    wide = opmath(common)
    factor = number(alpha if name == "add" else -alpha, wide)
    total = mapped("fma", call.cast(right, wide), factor, call.cast(left, wide))
    return call.cast(inexact(total), common)


@imports("add", "Tensor Scalar out")
def _add(call: Call, self: Operand, other: Operand, alpha: Number = 1) -> Value:
    return _sum(call, "add", self, other, alpha)


@imports("sub", "Tensor Scalar out")
def _sub(call: Call, self: Operand, other: Operand, alpha: Number = 1) -> Value:
    return _sum(call, "sub", self, other, alpha)


@imports("rsub", "Tensor Scalar")
def _rsub(call: Call, self: Operand, other: Operand, alpha: Number = 1) -> Value:
    return _sum(call, "sub", other, self, alpha)


def _scaling(call: Call, name: str, common: Element, first: Operand, second: Operand) -> Value:
    commutes = call.eager.on_gpu and name == "mul"
    left = call.cast(first, opmath(common) if commutes and _is_scalar(call, first) else common)
    is_unrounded = _is_scalar(call, second) and not (
        isinstance(second, Value) and second.element == common
    )
    right = call.cast(second, opmath(common) if is_unrounded else common)
    return _in_opmath(call, name, common, left, right)


@imports("mul", "Tensor Scalar out")
def _mul(call: Call, self: Operand, other: Operand) -> Value:
    return _scaling(call, "mul", call.common_type(self, other), self, other)


@imports("div", "Tensor Scalar out Tensor_mode Scalar_mode out_mode")
def _div(call: Call, self: Operand, other: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode is not None:
        return _divide_integers(call, self, other, "div", floors=rounding_mode == "floor")
    common = call.float_type(self, other)
    if isinstance(other, Value) or not call.eager.on_gpu:
        return _scaling(call, "div", common, self, other)
    # A GPU multiplies by the reciprocal. Releases differ in whether they take that in f64.
    wide = opmath(common)
    with np.errstate(all="ignore"):
        inverse = wide.format.numpy.type(1 / np.float64(other))
        is_settled = inverse == 1 / wide.format.numpy.type(other) or math.isnan(other)
    if is_settled:
        return _in_opmath(
            call, "mul", common, call.cast(self, common), number(float(inverse), wide)
        )
    return call.cast(inexact(call.widened(self, common) * float(inverse)), common)


def _divide_integers(call: Call, first: Operand, second: Operand, name: str, floors: bool) -> Value:
    dividend, divisor = call.promoted(first, second)
    if dividend.element.is_float or dividend.element == BOOL:
        raise NotImported("it rounds a quotient of floats")
    if isinstance(second, Value) or second <= 0:
        raise NotImported("its divisor is not a positive number, and a CPU raises an error on zero")
    result = mapped(name, dividend, divisor)
    if not floors or not dividend.element.signed:
        return result
    corrected = result - 1 if name == "div" else result + divisor
    return where(mapped("rem", dividend, divisor) < 0, corrected, result)


for _name, _overloads, _op, _floors in (
    ("floor_divide", "default Scalar Tensor out", "div", True),
    ("remainder", _BOTH, "rem", True),
    ("fmod", _BOTH, "rem", False),
):
    imports(_name, _overloads)(functools.partial(_divide_integers, name=_op, floors=_floors))


def _promoting(name: str, call: Call, self: Operand, other: Operand) -> Value:
    return mapped(name, *call.promoted(self, other))


def _logical(name: str, call: Call, self: Value, other: Value) -> Value:
    return mapped(name, *(call.cast(each, BOOL) for each in call.promoted(self, other)))


def _shift(name: str, call: Call, self: Operand, other: Operand) -> Value:
    value, amount = call.promoted(self, other)
    if value.element == BOOL:
        raise NotImported("it shifts booleans")
    return mapped("lshr" if name == "ashr" and not value.element.signed else name, value, amount)


for _name in COMPARISONS:
    imports(_name, _BOTH)(functools.partial(_promoting, _name))
for _name in ("max", "min"):
    imports(f"{_name}imum")(functools.partial(_promoting, _name))
for _name in ("and", "or", "xor"):
    imports(f"bitwise_{_name}", _BOTH)(functools.partial(_promoting, _name))
    imports(f"logical_{_name}")(functools.partial(_logical, _name))
for _name, _short, _op in (("left", "lshift", "shl"), ("right", "rshift", "ashr")):
    _formula = functools.partial(_shift, _op)
    imports(f"bitwise_{_name}_shift", "Tensor Tensor_Scalar Tensor_out")(_formula)
    imports(f"__{_short}__", "Tensor Scalar")(_formula)


@imports("logical_not")
def _logical_not(call: Call, self: Value) -> Value:
    return mapped("not", call.cast(call.computable(self), BOOL))


@imports("bitwise_not")
def _bitwise_not(call: Call, self: Value) -> Value:
    return mapped("not", call.computable(self))


@imports("neg")
def _neg(call: Call, self: Value) -> Value:
    return -_numeric(call, self)


@imports("abs")
def _abs(call: Call, self: Value) -> Value:
    return mapped("abs", self) if _numeric(call, self).element.signed else self


@imports("sign")
@imports("sgn")
def _sign(call: Call, self: Value) -> Value:
    """NaN gives 0."""
    element = _numeric(call, self).element
    return call.cast(self > 0, element) - call.cast(self < 0, element)


def _numeric(call: Call, value: Value) -> Value:
    if call.common_type(value) == BOOL:
        raise NotImported("it is given booleans")
    return value


def _to_whole(name: str, call: Call, self: Value) -> Value:
    if not _numeric(call, self).element.is_float:
        return self
    if name == "trunc":
        return where(self < 0, mapped("ceil", self), mapped("floor", self))
    return mapped(name, self)


for _name in ("floor", "ceil", "trunc", "round"):
    imports(_name)(functools.partial(_to_whole, "roundeven" if _name == "round" else _name))


@imports("reciprocal")
def reciprocal(call: Call, self: Value) -> Value:
    return 1 / call.cast(self, call.float_type(self))


@imports("clamp", "default out Tensor Tensor_out")
def _clamp(
    call: Call, self: Value, min: Operand | None = None, max: Operand | None = None
) -> Value:
    """NaN in any of the three gives NaN."""
    limits = {name: limit for name, limit in (("max", min), ("min", max)) if limit is not None}
    value, *promoted = call.promoted(self, *limits.values())
    for name, limit in zip(limits, promoted, strict=True):
        value = mapped(name, value, limit)
    return value


@imports("clamp_min", "default out Tensor Tensor_out")
def _clamp_min(call: Call, self: Value, min: Operand) -> Value:
    return _clamp(call, self, min=min)


@imports("clamp_max", "default out Tensor Tensor_out")
def _clamp_max(call: Call, self: Value, max: Operand) -> Value:
    return _clamp(call, self, max=max)


@imports("relu")
def _relu(call: Call, self: Value) -> Value:
    return mapped("max", _numeric(call, self), 0)


@imports("hardtanh")
def _hardtanh(call: Call, self: Value, min_val: Number = -1, max_val: Number = 1) -> Value:
    return mapped("clamp", min_val, _numeric(call, self), max_val)


@imports("leaky_relu")
def _leaky_relu(call: Call, self: Value, negative_slope: Number = 0.01) -> Value:
    value = call.widened(self, call.float_type(self))
    return call.cast(where(value > 0, value, value * negative_slope), self.element)


@imports("where", "self self_out")
def _where(call: Call, condition: Value, self: Value, other: Value) -> Value:
    return where(call.cast(condition, BOOL), *call.promoted(self, other))


@imports("masked_fill", "Scalar Tensor")
def _masked_fill(call: Call, self: Value, mask: Value, value: Operand) -> Value:
    if isinstance(value, Value) and value.element != self.element:
        raise NotImported("torch raises an error if its value overflows")
    return where(call.cast(mask, BOOL), value, call.computable(self))


@imports("nan_to_num")
def _nan_to_num(
    call: Call,
    self: Value,
    nan: Number | None = None,
    posinf: Number | None = None,
    neginf: Number | None = None,
) -> Value:
    if not call.common_type(self).is_float:
        return self
    largest = float(ml_dtypes.finfo(self.element.format.numpy).max)
    result = where(mapped("eq", self, math.inf), largest if posinf is None else posinf, self)
    result = where(mapped("eq", self, -math.inf), -largest if neginf is None else neginf, result)
    return where(mapped("ne", self, self), nan or 0, result)


@imports("isnan", "default")
def _isnan(call: Call, self: Value) -> Value:
    return mapped("ne", *call.promoted(self, self))


@imports("isinf", "default")
def _isinf(call: Call, self: Value) -> Value:
    return mapped("eq", mapped("abs", call.cast(self, call.float_type(self))), math.inf)


def _add_product(
    name: str, call: Call, self: Value, tensor1: Value, tensor2: Value, value: Number = 1
) -> Value:
    common = call.common_type(self, tensor1, tensor2)
    if not common.is_float:
        raise NotImported("it is given integers")
    start, first, second = (call.widened(each, common) for each in (self, tensor1, tensor2))
    return call.cast(inexact(start + mapped(name, first, second) * value), common)


imports("addcmul")(functools.partial(_add_product, "mul"))
imports("addcdiv")(functools.partial(_add_product, "div"))

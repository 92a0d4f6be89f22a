"""Elementwise operators that call a math library. No two libraries round them alike."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from opt_fuse.passes.importing.aten.arithmetic import reciprocal
from opt_fuse.passes.importing.aten.table import Call, imports
from opt_fuse.passes.importing.aten.values import (
    BOOL,
    Number,
    Operand,
    Value,
    broadcast,
    inexact,
    mapped,
    number,
    where,
)
from opt_fuse.passes.importing.common.elements import FLOAT32, NotImported

_LEAST_NORMAL, _SCALE_BITS = 2.0**-126, 24


def _function(name: str) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Import a formula that is computed in opmath, and rounded once."""

    def enter(formula: Callable[..., Value]) -> Callable[..., Value]:
        def rounded(call: Call, self: Value, *args: object, **kwargs: object) -> Value:
            common = call.float_type(self)
            return call.cast(inexact(formula(call.widened(self, common), *args, **kwargs)), common)

        imports(name)(rounded)
        return formula

    return enter


# Triton's libdevice takes a subnormal f32 for zero and gives none, where torch's keeps them.


def _of_normal(name: str, value: Value, undo: Callable[[Value], Value]) -> Value:
    """A function that is infinite at zero."""
    if value.element != FLOAT32:
        return mapped(name, value)
    is_small = value < _LEAST_NORMAL
    result = mapped(name, where(is_small, value * 2.0**_SCALE_BITS, value))
    return where(is_small, undo(result), result)


def _through_zero(name: str, value: Value, slope: float = 1) -> Value:
    """A function that is a straight line near zero."""
    if value.element != FLOAT32:
        return mapped(name, value)
    line = value if slope == 1 else value * slope
    return where(mapped("abs", value) < _LEAST_NORMAL, line, mapped(name, value))


for _name in ("acos", "acosh", "cos", "sigmoid"):
    _function(_name)(functools.partial(mapped, _name))
for _name in ("asin", "asinh", "atan", "atanh", "expm1", "log1p", "sin", "tan", "tanh"):
    _function(_name)(functools.partial(_through_zero, _name))


@_function("exp")
def exp(value: Value) -> Value:
    if value.element != FLOAT32:
        return mapped("exp", value)
    is_small = value < -87
    result = mapped("exp", where(is_small, value * 0.5, value))
    return where(is_small, result * result, result)


@_function("exp2")
def _exp2(value: Value) -> Value:
    """Whole exponents give powers of two exactly, as the scales of the MX formats need."""
    if value.element != FLOAT32:
        return mapped("exp2", value)
    is_small = value < -126
    result = mapped("exp2", where(is_small, value + _SCALE_BITS, value))
    return where(is_small, result * 2.0**-_SCALE_BITS, result)


@_function("rsqrt")
def rsqrt(value: Value) -> Value:
    return _of_normal("rsqrt", value, lambda result: result * 2.0 ** (_SCALE_BITS // 2))


@_function("log")
def _log(value: Value) -> Value:
    return _of_normal("log", value, lambda result: result - _SCALE_BITS * math.log(2))


@_function("log2")
def _log2(value: Value) -> Value:
    return _of_normal("log2", value, lambda result: result - _SCALE_BITS)


@imports("erf")
def _erf(call: Call, self: Value) -> Value:
    common = call.float_type(self)
    if not call.eager.on_gpu and common.bits < 32:
        raise NotImported("the CPU's own kernel for 16 bits is too coarse near zero")
    result = _through_zero("erf", call.widened(self, common), 2 / math.sqrt(math.pi))
    return call.cast(inexact(result), common)


@_function("elu")
def _elu(value: Value, alpha: Number = 1, scale: Number = 1, input_scale: Number = 1) -> Value:
    below = _through_zero("expm1", value * input_scale) * (alpha * scale)
    return where(value > 0, value * scale, below)


@_function("silu")
def _silu(value: Value) -> Value:
    return value / (mapped("exp", -value) + 1)


@_function("gelu")
def _gelu(value: Value, approximate: str = "none") -> Value:
    if approximate == "none":
        return value * 0.5 * (mapped("erf", value * math.sqrt(0.5)) + 1)
    if approximate != "tanh":
        raise NotImported(f"its approximation is {approximate!r}")
    inner = (value + value * value * value * 0.044715) * math.sqrt(2 / math.pi)
    return value * 0.5 * (mapped("tanh", inner) + 1)


@_function("softplus")
def _softplus(value: Value, beta: Number = 1, threshold: Number = 20) -> Value:
    scaled = value * beta
    return where(scaled > threshold, value, _through_zero("log1p", exp(scaled)) / beta)


@_function("mish")
def _mish(value: Value) -> Value:
    return value * _through_zero("tanh", _through_zero("log1p", exp(value)))


@_function("hardsigmoid")
def _hardsigmoid(value: Value) -> Value:
    return mapped("clamp", 0, value + 3, 6) / 6


@_function("hardswish")
def _hardswish(value: Value) -> Value:
    return value * mapped("clamp", 0, value + 3, 6) / 6


@imports("sqrt")
def _sqrt(call: Call, self: Value) -> Value:
    """A GPU's is correctly rounded. A CPU's comes from a vector library."""
    common = call.float_type(self)
    root = mapped("sqrt", call.widened(self, common))
    return call.cast(root if call.eager.on_gpu else inexact(root), common)


@imports("pow", "Tensor_Scalar Tensor_Scalar_out")
def _pow(call: Call, self: Value, exponent: Number) -> Value:
    common = call.common_type(self, exponent)
    base = call.cast(self, common)
    if common == BOOL or isinstance(exponent, Value):
        raise NotImported("it is a power of booleans, or by a tensor")
    if exponent in (0, 1):
        return base if exponent else broadcast(number(1, common), base.shape)
    if not common.is_float:
        if exponent not in (2, 3):
            raise NotImported("it is a high power of integers")
        return base * base if exponent == 2 else base * base * base
    # A CPU has no special exponents for f16, and its `pow` differs from them at -0 and -inf.
    if call.eager.on_gpu or common.host.name != "f16":
        if exponent in (2, 3, -2):
            square = base * base
            return square if exponent == 2 else square * base if exponent == 3 else 1 / square
        if exponent == -1:
            return reciprocal(call, base)
        if exponent == 0.5:
            return _sqrt(call, base)
        if exponent == -0.5:
            return call.cast(inexact(rsqrt(call.widened(base, common))), common)
    return _power(call, base, exponent)


@imports("pow", "Tensor_Tensor Tensor_Tensor_out")
def _power(call: Call, self: Operand, exponent: Operand) -> Value:
    if not (common := call.common_type(self, exponent)).is_float:
        raise NotImported("it is a power of integers")
    if common.host.name in ("bf16", "f32"):
        raise NotImported("Triton's `pow` would give zero for a subnormal power")
    power = mapped("pow", call.widened(self, common), call.widened(exponent, common))
    return call.cast(inexact(power), common)


@imports("pow", "Scalar Scalar_out")
def _power_of_number(call: Call, self: Number, exponent: Value) -> Value:
    return _power(call, self, exponent)

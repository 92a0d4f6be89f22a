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


for _name in (
    *("acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "erf", "erfc", "exp"),
    *("expm1", "log1p", "sigmoid", "sin", "sinh", "tan", "tanh"),
):
    _function(_name)(functools.partial(mapped, _name))


def _of_normal(name: str, value: Value, undo: Callable[[Value], Value]) -> Value:
    """Triton's libdevice takes a subnormal f32 for zero, where this function is infinite."""
    if value.element != FLOAT32:
        return mapped(name, value)
    is_small = value < _LEAST_NORMAL
    result = mapped(name, where(is_small, value * 2.0**_SCALE_BITS, value))
    return where(is_small, undo(result), result)


@_function("rsqrt")
def rsqrt(value: Value) -> Value:
    return _of_normal("rsqrt", value, lambda result: result * 2.0 ** (_SCALE_BITS // 2))


@_function("log")
def _log(value: Value) -> Value:
    return _of_normal("log", value, lambda result: result - _SCALE_BITS * math.log(2))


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
    return where(scaled > threshold, value, mapped("log1p", mapped("exp", scaled)) / beta)


@_function("mish")
def _mish(value: Value) -> Value:
    return value * mapped("tanh", mapped("log1p", mapped("exp", value)))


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
def _power(call: Call, self: Value, exponent: Operand) -> Value:
    if not (common := call.common_type(self, exponent)).is_float:
        raise NotImported("it is a power of integers")
    power = mapped("pow", call.widened(self, common), call.widened(exponent, common))
    return call.cast(inexact(power), common)

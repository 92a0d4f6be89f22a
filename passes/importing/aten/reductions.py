"""Reductions, and the norms and softmaxes that are built on them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from opt_fuse.dialects_ext.expr.combiners import identity
from opt_fuse.passes.importing.aten.functions import exp, rsqrt
from opt_fuse.passes.importing.aten.table import Call, imports
from opt_fuse.passes.importing.aten.values import (
    BOOL,
    Number,
    Value,
    apply,
    axis_of,
    inexact,
    mapped,
    reshaped,
    where,
)
from opt_fuse.passes.importing.common.elements import INT32, Element, NotImported
from opt_fuse.passes.importing.common.maps import binary_name
from opt_fuse.passes.importing.common.primitives import Reduce, Splat

Dims = int | Sequence[int] | None


def _axes(value: Value, dim: Dims) -> tuple[int, ...]:
    """None and an empty list both stand for every axis."""
    dims = [dim] if isinstance(dim, int) else dim or range(len(value.shape))
    return tuple(sorted({axis_of(each, value) for each in dims})) if value.shape else ()


def _count(value: Value, dim: Dims) -> int:
    return math.prod(value.shape[axis] for axis in _axes(value, dim))


def reduced(name: str, value: Value, dim: Dims, keepdim: bool = True) -> Value:
    axes, element = _axes(value, dim), value.element
    start = identity(f"arith.{binary_name(name, element)}", element.format)
    shape = [size for axis, size in enumerate(value.shape) if axis not in axes]
    operands = [value, apply(Splat(start), [], element, ())]
    result = apply(Reduce(name, axes), operands, element, shape)
    kept = [1 if axis in axes else size for axis, size in enumerate(value.shape)]
    return reshaped(result, kept) if keepdim else result


def _average(value: Value, dim: Dims, keepdim: bool = True) -> Value:
    return reduced("add", value, dim, keepdim) / _count(value, dim)


def _float(call: Call, value: Value, element: Element | None = None) -> Value:
    """An operand in the type that its sums are kept in."""
    call.common_type(value)
    if not (element := element or value.element).is_float:
        raise NotImported("it is given integers")
    return call.widened(value, element)


# An operator's `dtype` is that of the tensor that it writes, to which it first casts its operand.


@imports("sum", "default dim_IntList IntList_out")
def _sum(
    call: Call, self: Value, dim: Dims = None, keepdim: bool = False, dtype: str | None = None
) -> Value:
    if call.element.is_float:
        return reduced("add", _float(call, self, call.element), dim, keepdim)
    terms = call.cast(call.computable(self), call.element)
    if terms.element != BOOL and terms.element.bits < 32:
        terms = call.cast(terms, INT32)
    return reduced("add", terms, dim, keepdim)


@imports("mean", "default dim out dtype_out")
def _mean(
    call: Call, self: Value, dim: Dims = None, keepdim: bool = False, dtype: str | None = None
) -> Value:
    if call.element.bits < 32 and call.element != self.element:
        raise NotImported("devices differ in whether it first rounds its terms")
    return _average(_float(call, self, call.element), dim, keepdim)


def _extreme(name: str, call: Call, self: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return reduced(name, call.computable(self), dim, keepdim)


def _extreme_and_place(
    name: str, call: Call, self: Value, dim: int, keepdim: bool = False
) -> tuple[Value, None]:
    return _extreme(name, call, self, dim, keepdim), None


def _truth(name: str, call: Call, self: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    truths = call.cast(call.computable(self), BOOL)
    return truths if dim == [] else reduced(name, truths, dim, keepdim)


for _name in ("max", "min"):
    imports(f"a{_name}")(functools.partial(_extreme, _name))
    imports(_name, "default unary_out")(functools.partial(_extreme, _name))
    imports(_name, "dim")(functools.partial(_extreme_and_place, _name))
for _name, _op in (("any", "or"), ("all", "and")):
    imports(_name, "default dim dims out all_out dims_out")(functools.partial(_truth, _op))


@imports("aminmax", "default")
def _aminmax(call: Call, self: Value, dim: Dims = None, keepdim: bool = False) -> list[Value]:
    return [_extreme(name, call, self, dim, keepdim) for name in ("min", "max")]


def _variance(value: Value, dim: Dims, correction: Number | None, keepdim: bool) -> Value:
    deviation = value - _average(value, dim)
    freedom = max(_count(value, dim) - (1 if correction is None else correction), 0)
    return inexact(reduced("add", deviation * deviation, dim, keepdim) / freedom)


@imports("var", "correction correction_out")
def _var(
    call: Call,
    self: Value,
    dim: Dims = None,
    correction: Number | None = None,
    keepdim: bool = False,
) -> Value:
    return _variance(_float(call, self), dim, correction, keepdim)


@imports("std", "correction correction_out")
def _std(
    call: Call,
    self: Value,
    dim: Dims = None,
    correction: Number | None = None,
    keepdim: bool = False,
) -> Value:
    return mapped("sqrt", _variance(_float(call, self), dim, correction, keepdim))


@imports("linalg_vector_norm", "default")
def _vector_norm(
    call: Call,
    self: Value,
    ord: Number = 2,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: str | None = None,
) -> Value:
    value = _float(call, self, call.element)
    if ord == 2 and _count(value, dim) > 1:
        return mapped("sqrt", reduced("add", value * value, dim, keepdim))
    if ord not in (1, math.inf):
        raise NotImported(f"its order is {ord}, or it has one term")
    return reduced("add" if ord == 1 else "max", mapped("abs", value), dim, keepdim)


def _shifted(call: Call, value: Value, dim: int) -> tuple[Value, Value]:
    """The operand of a softmax less its maximum, and the sum of that one's exponentials."""
    wide = _float(call, value)
    shifted = wide - reduced("max", wide, dim)
    return shifted, reduced("add", mapped("exp", shifted), dim)


@imports("_softmax")
def _softmax(call: Call, self: Value, dim: int, half_to_float: bool) -> Value:
    shifted, total = _shifted(call, self, dim)
    return inexact(exp(shifted) / total)


@imports("_log_softmax")
def _log_softmax(call: Call, self: Value, dim: int, half_to_float: bool) -> Value:
    if not call.eager.on_gpu and self.element.bits < 32:
        raise NotImported("the CPU's own kernel rounds its sum to 16 bits")
    shifted, total = _shifted(call, self, dim)
    return inexact(shifted - mapped("log", total))


@imports("_safe_softmax", "default")
def _safe_softmax(call: Call, self: Value, dim: int, dtype: str | None = None) -> Value:
    """A row that is all masked gives zeros."""
    value = call.cast(self, call.element)
    is_masked = mapped("eq", reduced("max", _float(call, value), dim), -math.inf)
    return where(is_masked, 0, _softmax(call, value, dim, False))


@imports("native_layer_norm", "default")
def _layer_norm(
    call: Call,
    input: Value,
    normalized_shape: Sequence[int],
    weight: Value | None,
    bias: Value | None,
    eps: float,
) -> list[Value]:
    value, dims = _float(call, input), range(-len(normalized_shape), 0)
    mean, scale = _average(value, dims), rsqrt(_variance(value, dims, 0, True) + eps)
    result = (value - mean) * scale
    if weight is not None:
        result = result * call.cast(weight, value.element)
    if bias is not None:
        result = result + call.cast(bias, value.element)
    # A CPU gives the other two in 16 bits, which is not the type that torch declares for them.
    return [result, mean, scale] if call.eager.on_gpu or input.element.bits > 16 else [result]


@imports("_fused_rms_norm", "default")
def _rms_norm(
    call: Call,
    input: Value,
    normalized_shape: Sequence[int],
    weight: Value | None,
    eps: float | None,
) -> list[Value]:
    value, dims = _float(call, input), range(-len(normalized_shape), 0)
    eps = float(np.finfo(value.element.format.numpy).eps) if eps is None else eps
    scale = inexact(rsqrt(_average(value * value, dims) + eps))
    result = value * scale
    return [result if weight is None else result * call.cast(weight, value.element), scale]

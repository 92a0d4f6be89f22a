"""Matrix products."""

from __future__ import annotations

from opt_fuse.passes.importing.aten.reductions import reduced
from opt_fuse.passes.importing.aten.table import Call, imports
from opt_fuse.passes.importing.aten.values import Number, Value, apply, inexact, reshaped
from opt_fuse.passes.importing.common.elements import (
    ELEMENTS,
    FLOAT32,
    INT32,
    Element,
    NotImported,
)
from opt_fuse.passes.importing.common.primitives import Dot

_INT8 = ELEMENTS["i8"]
LONGEST_INT8_SUM = 2**16
"""No sum of so many products of bytes overflows, where libraries saturate or wrap."""


def _product(left: Value, right: Value, element: Element, tf32: bool = False) -> Value:
    rank = len(left.shape)
    batch = tuple(range(rank - 2))
    if rank < 2 or left.shape[:-2] + left.shape[-1:] != right.shape[:-1]:
        raise NotImported("its operands are not matrices that can be multiplied")
    dot = Dot(((rank - 1,), (rank - 2,)), (batch, batch), tf32)
    product = apply(dot, [left, right], element, (*left.shape[:-1], right.shape[-1]))
    # One term is no sum, which would have made it bounded.
    return inexact(product) if element.is_float and left.shape[-1] == 1 else product


@imports("mm", "default out dtype")
@imports("bmm", "default out dtype")
def _mm(call: Call, self: Value, mat2: Value, out_dtype: str | None = None) -> Value:
    element = call.common_type(self, mat2)
    if not element.is_float or self.element != mat2.element:
        raise NotImported("its operands are not floats of one type")
    if element.host.name in call.eager.coarse_products:
        raise NotImported(f"a setting of torch's lowers the precision of {element.host} products")
    return _product(self, mat2, FLOAT32, call.eager.tf32)


@imports("mv")
def _mv(call: Call, self: Value, vec: Value) -> Value:
    return reshaped(_mm(call, self, reshaped(vec, (*vec.shape, 1))), self.shape[:-1])


@imports("addmm")
@imports("baddbmm")
def _addmm(
    call: Call, self: Value, mat1: Value, mat2: Value, beta: Number = 1, alpha: Number = 1
) -> Value:
    product = _mm(call, mat1, mat2)
    product = product if alpha == 1 else product * alpha
    if alpha == 0:
        raise NotImported("libraries differ in whether a product times 0 passes NaN on")
    if beta == 0:  # Then not even a NaN is taken from it.
        return product
    start = call.cast(self, FLOAT32)
    return product + (start if beta == 1 else start * beta)


@imports("_int_mm")
def _int_mm(call: Call, self: Value, mat2: Value) -> Value:
    if self.shape[-1] > LONGEST_INT8_SUM:
        raise NotImported("its sum could overflow an int32")
    if self.element != ELEMENTS["ui8"]:
        return _product(self, mat2, INT32)
    # A CPU also takes unsigned bytes, and a matrix instruction does not: u = (u - 128) + 128.
    totals = reduced("add", call.cast(mat2, INT32), 0)
    return _product(call.cast(self - 128, _INT8), mat2, INT32) + totals * 128


@imports("_scaled_mm")
def _scaled_mm(
    call: Call,
    self: Value,
    mat2: Value,
    scale_a: Value,
    scale_b: Value,
    bias: Value | None = None,
    scale_result: Value | None = None,
    out_dtype: str | None = None,
    use_fast_accum: bool = False,
) -> Value:
    """With a scale for each tensor, or for each row and column."""
    is_wider = call.element.is_float and not call.element.is_fp8
    if not (self.element.is_fp8 and mat2.element.is_fp8 and is_wider):
        raise NotImported("it does not take fp8 to a wider float")
    if scale_result is not None:
        raise NotImported("it scales its result")
    result = _product(self, mat2, FLOAT32)
    rows, columns = result.shape
    for scale, shape in ((scale_b, (1, columns)), (scale_a, (rows, 1))):
        if scale.element != FLOAT32 or (scale.tensor.size > 1 and scale.shape != shape):
            raise NotImported("its scales are for blocks")
        result = result * (scale if scale.tensor.size > 1 else reshaped(scale, ()))
    return result if bias is None else result + call.cast(bias, FLOAT32)

"""StableHLO's ops as expressions for one element, over the axes that `axes_of` names."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.attributes import IMPRECISE_TERMS, PRECISION, Precision
from opt_fuse.dialects_ext.bindings import ir, ops_in, stablehlo
from opt_fuse.dialects_ext.expr import Const, Expr, Op, const, select, within
from opt_fuse.dialects_ext.expr.combiners import COMBINERS, combine
from opt_fuse.dialects_ext.expr.index import ZERO, Axis, Index, join_digits, split_digits
from opt_fuse.dialects_ext.numerics.formats import BF16, F32, F64, I1, I8, I32
from opt_fuse.passes.importing.stablehlo.elements import (
    ELEMENTS,
    F32_INTEGERS,
    FLOAT32,
    INT32,
    NOT_IMPORTED,
    Element,
    arith,
    compare,
    convert,
    nibble,
    wrap,
)
from opt_fuse.passes.importing.stablehlo.graph import Tensor
from opt_fuse.passes.importing.stablehlo.maps import binary_name, map_expression

_FP8_TERMS = 128
"""Hopper adds fp8 products in about 14 bits. After this many, the sum moves to an f32."""
_MOST_PARTS = 8
_LONGEST_EXACT_INT8_SUM = 2**17 - 1


def axes_of(shape: Sequence[int]) -> list[Axis]:
    return [Axis(f"i{n}", size) for n, size in enumerate(shape)]


def position_in(shape: Sequence[int]) -> list[Index]:
    return [axis.index for axis in axes_of(shape)]


def at(value: Expr, shape: Sequence[int], position: Sequence[Index]) -> Expr:
    """The element at `position` of a tensor of this shape."""
    return expr.substitute(value, dict(zip(axes_of(shape), position, strict=True)))


def is_odd(index: Index) -> Expr:
    parity = index % 2
    if parity.value is not None:
        return const(parity.value, I1)
    return compare("ne", expr.iota(parity, I32), 0)


def expression(tensor: Tensor, operands: Sequence[Expr]) -> Expr:
    """The value of a tensor, given those of its operands, or a refusal."""
    if tensor.name in INDEX_OPS:
        return INDEX_OPS[tensor.name](tensor, *operands)
    if tensor.name in REDUCTIONS:
        return REDUCTIONS[tensor.name](tensor, *operands)
    if tensor.name == "bitcast_convert" and tensor.shape != tensor.operands[0].shape:
        return _split_bytes(tensor, *operands)
    if tensor.name == "convert" and tensor.element.format is BF16 and _is_small(*tensor.operands):
        return expr.op("arith.sitofp", operands, BF16)
    return map_expression(tensor, operands)


def _is_small(tensor: Tensor) -> bool:
    """Whether this is a sum that f32 holds exactly, such as that of one group of int8 products."""
    if tensor.name != "dot_general" or tensor.element != INT32:
        return False
    lhs = tensor.operands[0]
    numbers = stablehlo.DotDimensionNumbers(tensor.attribute("dot_dimension_numbers"))
    length = math.prod(lhs.shape[axis] for axis in numbers.lhs_contracting_dimensions)
    return all(map(_holds_bytes, tensor.operands)) and length * 128 * 128 <= F32_INTEGERS


def _holds_bytes(tensor: Tensor) -> bool:
    source = tensor.operands[0] if tensor.name == "convert" else tensor
    return source.is_storable and ELEMENTS["i8"].holds(source.element)


def _constant(tensor: Tensor) -> Expr:
    literal, element = tensor.attribute("value"), tensor.element
    if not isinstance(literal, ir.DenseElementsAttr) or not literal.is_splat:
        raise NOT_IMPORTED("its elements differ")
    number = literal.get_splat_value().value
    if element.is_nibble:
        low = element.limits[0]
        number = (number - low) % 16 + low
    return const(number, element.format)


def _iota(tensor: Tensor) -> Expr:
    index = position_in(tensor.shape)[tensor.attribute("iota_dimension")]
    return convert(expr.iota(index, I32), INT32, tensor.element)


def _broadcast(tensor: Tensor, value: Expr) -> Expr:
    shape, position = tensor.operands[0].shape, position_in(tensor.shape)
    sources = zip(tensor.attribute("broadcast_dimensions"), shape, strict=True)
    return at(value, shape, [position[axis] if size > 1 else ZERO for axis, size in sources])


def _reshape(tensor: Tensor, value: Expr) -> Expr:
    shape = tensor.operands[0].shape
    return at(
        value, shape, split_digits(join_digits(position_in(tensor.shape), tensor.shape), shape)
    )


def _transpose(tensor: Tensor, value: Expr) -> Expr:
    moved = dict(zip(tensor.attribute("permutation"), position_in(tensor.shape), strict=True))
    return at(value, tensor.operands[0].shape, [moved[axis] for axis in sorted(moved)])


def _slice(tensor: Tensor, value: Expr) -> Expr:
    starts, strides = tensor.attribute("start_indices"), tensor.attribute("strides")
    steps = zip(position_in(tensor.shape), strides, starts, strict=True)
    return at(value, tensor.operands[0].shape, [i * stride + start for i, stride, start in steps])


def _reverse(tensor: Tensor, value: Expr) -> Expr:
    position = position_in(tensor.shape)
    for axis in tensor.attribute("dimensions"):
        position[axis] = tensor.shape[axis] - 1 - position[axis]
    return at(value, tensor.shape, position)


def _concatenate(tensor: Tensor, *values: Expr) -> Expr:
    if len(values) > _MOST_PARTS:
        raise NOT_IMPORTED(f"each element would choose among {len(values)} parts")
    axis, position = tensor.attribute("dimension"), position_in(tensor.shape)
    along, start, result = position[axis], 0, values[0]
    for part, value in zip(tensor.operands, values, strict=True):
        position[axis] = along - start
        moved = at(value, part.shape, position)
        result = select(within([along - start]), moved, result) if start else moved
        start += part.shape[axis]
    return result


def _pad(tensor: Tensor, value: Expr, padding: Expr) -> Expr:
    if any(tensor.attribute("interior_padding")):
        raise NOT_IMPORTED("it pads between elements")
    shape, lows = tensor.operands[0].shape, tensor.attribute("edge_padding_low")
    position = [index - low for index, low in zip(position_in(tensor.shape), lows, strict=True)]
    inside = position + [size - 1 - index for index, size in zip(position, shape, strict=True)]
    return select(within(inside), at(value, shape, position), padding)


def _split_bytes(tensor: Tensor, value: Expr) -> Expr:
    if not tensor.element.is_nibble or tensor.operands[0].element.format is not I8:
        raise NOT_IMPORTED("it changes the width of an element")
    return nibble(value, is_odd(position_in(tensor.shape)[-1]), tensor.element)


def _merged_axis(shape: Sequence[int], axes: Sequence[int]) -> tuple[Axis, list[Index]]:
    """One axis that runs over several, and the position that it gives each of them."""
    sizes = [shape[axis] for axis in axes]
    merged = Axis("k", math.prod(sizes))
    return merged, split_digits(merged.index, sizes)


def _reduce(tensor: Tensor, value: Expr, initial: Expr) -> Expr:
    assert tensor.node is not None
    element, source = tensor.element, tensor.operands[0]
    block = tensor.node.op.regions[0].blocks[0]
    first, *rest = ops_in(block)
    combiner = f"arith.{binary_name(first.name.removeprefix('stablehlo.'), element)}"
    if (
        combiner not in COMBINERS
        or source.element != element
        or set(first.operands) != set(block.arguments)
        or [list(op.operands) for op in rest] != [list(first.results)]
    ):
        raise NOT_IMPORTED("it is not a sum, a maximum, a minimum or a bitwise reduction")
    reduced = sorted(tensor.attribute("dimensions"))
    axis, digits = _merged_axis(source.shape, reduced)
    position = position_in(tensor.shape)
    for dimension, digit in zip(reduced, digits, strict=True):
        position.insert(dimension, digit)
    # StableHLO leaves the order of a sum open, and XLA too adds narrow floats in f32.
    narrow = element.is_fp8 or (combiner == "arith.addf" and element.bits < 32)
    wide = FLOAT32 if narrow else element
    if isinstance(initial, Const):
        initial = const(initial.number, wide.format)
    else:
        initial = convert(initial, element, wide)
    body = convert(at(value, source.shape, position), element, wide)
    total = combine(combiner, initial, expr.reduce(combiner, body, axis))
    return wrap(convert(total, wide, element), element)


def _dot(tensor: Tensor, *values: Expr) -> Expr:
    if tensor.attribute("algorithm") is not None:
        raise NOT_IMPORTED("it names an algorithm")
    numbers = stablehlo.DotDimensionNumbers(tensor.attribute("dot_dimension_numbers"))
    batches = numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions
    contracted = numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions
    axis, digits = _merged_axis(tensor.operands[0].shape, contracted[0])
    position = position_in(tensor.shape)
    free = iter(position[len(batches[0]) :])
    sides = []
    for operand, value, batch, inner in zip(
        tensor.operands, values, batches, contracted, strict=True
    ):
        fixed = dict(zip(batch, position, strict=False)) | dict(zip(inner, digits, strict=True))
        own = [fixed[n] if n in fixed else next(free) for n in range(len(operand.shape))]
        sides.append(at(value, operand.shape, own))

    result, elements = tensor.element, [operand.element for operand in tensor.operands]
    attributes: dict[str, int] = {PRECISION: Precision.IEEE}
    if not any(element.is_float for element in elements):
        # A sum in i32 wraps as a narrower one does, but not as a wider one.
        if axis.size > _LONGEST_EXACT_INT8_SUM and (result.is_float or result.bits > 32):
            raise NOT_IMPORTED("its sum could overflow an i32")
        wide = INT32
        sides = [_as_int8(side, element) for side, element in zip(sides, elements, strict=True)]
    else:
        if F64 in (elements[0].format, elements[1].format, result.format):
            raise NOT_IMPORTED("it is in f64")
        wide = FLOAT32
        sides = _as_one_float(sides, elements)
        if sides[0].format.bits == 8:
            attributes[IMPRECISE_TERMS] = _FP8_TERMS
        if sides[0].format is F32 and str(tensor.attribute("precision_config")).count("HIGH>") == 2:
            attributes[PRECISION] = Precision.TF32
    lhs, rhs = sides
    if axis.size > 1:
        return convert(expr.dot(lhs, rhs, axis, wide.format, attributes), wide, result)
    lhs, rhs = (convert(side, Element(side.format, side.format.bits, True), wide) for side in sides)
    return convert(arith("mulf" if wide.is_float else "muli", lhs, rhs), wide, result)


def _as_int8(value: Expr, element: Element) -> Expr:
    """JAX widens the operands of a mixed dot to i32, for which there is no matrix instruction."""
    if value.format is I8 and (element.signed or element.is_nibble):
        return value
    if isinstance(value, Op) and value.name == "arith.extsi" and element.signed:
        return _as_int8(value.operands[0], element)
    if isinstance(value, Const) and element.signed and -128 <= value.number < 128:
        return const(value.number, I8)
    raise NOT_IMPORTED("its operands are integers that do not fit in int8")


def _as_one_float(sides: Sequence[Expr], elements: Sequence[Element]) -> list[Expr]:
    if not all(element.is_fp8 for element in elements) and elements[0] != elements[1]:
        common = next((a for a, b in (elements, elements[::-1]) if a.holds(b)), FLOAT32)
        sides = [convert(side, own, common) for side, own in zip(sides, elements, strict=True)]
    # Products of 16-bit floats are exact in f32, so widening them first only makes the dot slower.
    sources = [s.operands[0] for s in sides if isinstance(s, Op) and s.name == "arith.extf"]
    return sources if len(sources) == 2 and sources[0].format is sources[1].format else list(sides)


INDEX_OPS: dict[str, Callable[..., Expr]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "constant": _constant,
    "iota": _iota,
    "pad": _pad,
    "reshape": _reshape,
    "reverse": _reverse,
    "slice": _slice,
    "transpose": _transpose,
}
"""The ops that compute nothing from an element, so that each group repeats those that it needs."""

REDUCTIONS: dict[str, Callable[..., Expr]] = {"dot_general": _dot, "reduce": _reduce}

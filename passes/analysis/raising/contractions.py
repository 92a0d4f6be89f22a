"""Rules for the ops that combine lanes: `tt.reduce`, `tt.dot` and `tt.dot_scaled`."""

from __future__ import annotations

from opt_fuse.dialects_ext.bindings import ir, ops_in
from opt_fuse.dialects_ext.builder import constant_value, defining_op, get_attribute
from opt_fuse.dialects_ext.formats import BF16, F16, F32, FORMATS, I8, I16, I32, format_of, shape_of
from opt_fuse.passes.analysis import expr
from opt_fuse.passes.analysis.combiners import COMBINERS, combine, is_identity, selecting_combiner
from opt_fuse.passes.analysis.expr import Expr, Load, Op, const, op
from opt_fuse.passes.analysis.index import Index
from opt_fuse.passes.analysis.raising.reasons import DATA_DEPENDENT, SCAN, UNSUPPORTED_OP
from opt_fuse.passes.analysis.raising.site import Lanes
from opt_fuse.passes.analysis.raising.walk import Query, Rule, Walker, is_elementwise
from opt_fuse.passes.analysis.scalar_ir import IMPRECISE_TERMS, attributes_of


def _require_data(query: Query) -> None:
    if query.as_index:
        raise DATA_DEPENDENT("an address or a mask depends on a reduction")


def _reduce(walker: Walker, reduce: ir.Operation, query: Query) -> Expr:
    _require_data(query)
    number, block = query.value.result_number, reduce.regions[0].blocks[0]
    if (combiner := _combiner(block, number)) is None:
        raise SCAN("a reduction combines by more than one sum, maximum or minimum")
    source, along = reduce.operands[number], get_attribute(reduce, "axis")
    axis = walker.new_axis(shape_of(source.type)[along])
    lanes = (*query.lanes[:along], axis.index, *query.lanes[along:])
    return expr.reduce(combiner, walker.data(source, lanes, query.site), axis)


def _combiner(block: ir.Block, number: int) -> str | None:
    """The one op by which the body of a `tt.reduce` computes a result, if there is one."""
    values: dict[ir.Value, Expr] = {
        value: Load(format_of(value.type), -1, Index.of(value.arg_number))
        for value in block.arguments
    }

    def read(value: ir.Value) -> Expr:
        if value not in values:
            source, format = defining_op(value), format_of(value.type)
            if (literal := constant_value(value)) is not None:
                values[value] = const(literal, format)
            elif source is not None and source.block == block and is_elementwise(source):
                values[value] = op(
                    source.name, list(map(read, source.operands)), format, attributes_of(source)
                )
            else:
                raise SCAN("a reduction's combiner uses more than its two arguments")
        return values[value]

    total, term = (values[block.arguments[n]] for n in (number, number + len(block.arguments) // 2))
    step = read(ops_in(block)[-1].operands[number])
    if isinstance(step, Op) and step.name in COMBINERS and set(step.operands) == {total, term}:
        return step.name
    return selecting_combiner(step, total, term)


def _dot(walker: Walker, dot: ir.Operation, query: Query) -> Expr:
    _require_data(query)
    (*batch, row, column), site = query.lanes, query.site
    axis = walker.new_axis(shape_of(dot.operands[0].type)[-1])
    lhs = walker.data(dot.operands[0], (*batch, row, axis.index), site)
    rhs = walker.data(dot.operands[1], (*batch, axis.index, column), site)
    start, attributes = walker.data(dot.operands[2], query.lanes, site), dict(attributes_of(dot))
    combiner = "arith.addf" if start.format.is_float else "arith.addi"
    if is_identity(combiner, start) and get_attribute(dot, IMPRECISE_TERMS, 0) > axis.size:
        # The author adds each block's product in full precision. A longer dot must do so too.
        attributes[IMPRECISE_TERMS] = f"{axis.size} : i32"
    product = expr.dot(lhs, rhs, axis, start.format, tuple(attributes.items()))
    return combine(combiner, start, product)


_SCALED_ELEMENTS = {0: "f8E4M3FN", 1: "f8E5M2", 4: "e2m1", 5: "bf16", 6: "f16"}
"""Triton's `ScaleDotElemType`, without the 6-bit kinds."""


def _dot_scaled(walker: Walker, dot: ir.Operation, query: Query) -> Expr:
    """As Triton does where the hardware has no MX instruction: scale in 16 bits, then multiply."""
    _require_data(query)
    (*batch, row, column), site = query.lanes, query.site
    operands, given = list(dot.operands), list(dot.attributes["operandSegmentSizes"])
    scales = [operands[3] if given[3] else None, operands[-1] if given[4] else None]
    kinds = [_SCALED_ELEMENTS.get(get_attribute(dot, f"{side}_elem_type")) for side in "ab"]
    along_k = [get_attribute(dot, f"{side}_k_pack", True) for side in ("lhs", "rhs")]
    if None in kinds:
        raise UNSUPPORTED_OP("it holds a 'tt.dot_scaled' of 6-bit elements")
    common = F16 if "f16" in kinds else BF16
    depth = shape_of(operands[0].type)[-1] * (2 if kinds[0] == "e2m1" and along_k[0] else 1)
    axis = walker.new_axis(depth)

    def side(number: int, outer: Index) -> Expr:
        def element(outer: Index, k: Index) -> Expr:
            lanes: Lanes = (*batch, k, outer) if number else (*batch, outer, k)
            return walker.data(operands[number], lanes, site)

        k, kind, scale = axis.index, kinds[number], scales[number]
        if kind != "e2m1":
            value = _as_float(element(outer, k), str(kind))
        elif along_k[number]:
            value = _e2m1(element(outer, k // 2), k % 2)
        else:
            value = _e2m1(element(outer // 2, k), outer % 2)
        if scale is not None:
            group = depth // shape_of(scale.type)[-1]
            factor = _scale(walker.data(scale, (*batch, outer, k // group), site))
            value = op("arith.mulf", [value, factor])
        return op("arith.truncf", [value], common)

    product = expr.dot(side(0, row), side(1, column), axis, format_of(query.value.type))
    return combine("arith.addf", walker.data(operands[2], query.lanes, site), product)


def _as_float(value: Expr, kind: str) -> Expr:
    format = FORMATS[kind]
    if value.format is not format:
        value = op("tt.bitcast", [value], format)
    return op("tt.fp_to_fp" if format.bits == 8 else "arith.extf", [value], F32)


def _bits(name: str, value: Expr, number: int) -> Expr:
    return op(name, [value, const(number, value.format)])


def _e2m1(byte: Expr, half: Index) -> Expr:
    """Its exponent and fraction bits, put at the foot of an f16's, give the value times 2^-14."""
    code = op("arith.shrui", [op("arith.extui", [byte], I16), expr.iota(half * 4, I16)])
    size = _bits("arith.shli", _bits("arith.andi", code, 7), 9)
    sign = _bits("arith.shli", _bits("arith.andi", code, 8), 12)
    small = op("arith.extf", [op("tt.bitcast", [op("arith.ori", [size, sign])], F16)], F32)
    return op("arith.mulf", [small, const(1 << 14, F32)])


def _scale(scale: Expr) -> Expr:
    """An E8M0 byte is an f32's exponent, except that 255 is NaN and 0 is 2^-127."""
    if scale.format is not I8:
        return _as_float(scale, scale.format.name)
    exponent = op("arith.extui", [scale], I32)
    top = _bits("arith.shrui", _bits("arith.addi", exponent, 1), 8)
    bits = op("arith.ori", [_bits("arith.shli", exponent, 23), _bits("arith.shli", top, 22)])
    return op("tt.bitcast", [_bits("arith.maxui", bits, 1 << 22)], F32)


RULES: dict[str, Rule] = {"tt.reduce": _reduce, "tt.dot": _dot, "tt.dot_scaled": _dot_scaled}

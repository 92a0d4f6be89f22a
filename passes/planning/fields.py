"""Makes a float of a word's field by putting its bits into a mantissa, with no conversion.

A conversion from an integer issues at an eighth of the rate of a mask on NVIDIA, and on AMD it
reaches f16 only by way of f32.
"""

from __future__ import annotations

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.expr import Const, Expr, Op
from opt_fuse.dialects_ext.numerics.formats import BF16, F16, F32, I16, I32

_BITS = {F16: I16, F32: I32}
_WIDEST_FIELD = 8
"""Each of these formats holds every such field exactly."""


def without_conversion(node: Expr) -> Expr:
    """The same bits for `float(word >> shift & mask)`. Any other node is returned as it is."""
    if not isinstance(node, Op) or node.name not in ("arith.sitofp", "arith.uitofp"):
        return node
    if node.format not in (F16, BF16, F32) or (field := _field(node.operands[0])) is None:
        return node
    word, shift, width = field
    format = F16 if node.format is F16 else F32
    bits, mantissa = _BITS[format], format.mantissa_bits or 0
    # Fields that lie in the same byte, or for f32 the same half, share one shift.
    place = shift % (bits.bits // 2)
    place = place if place + width <= mantissa else 0
    if bits is I16:
        half, shift = divmod(shift, I16.bits)
        if shift + width > I16.bits:
            return node
        word = expr.op("arith.trunci", [_shifted(word, half * I16.bits)], I16)
    word = _shifted(word, shift - place)
    masked = expr.op("arith.andi", [word, expr.const((1 << width) - 1 << place, bits)])
    magic = expr.const(2 ** (mantissa - place), format)
    biased = expr.op("arith.ori", [masked, expr.const(magic.bits, bits)])
    value = expr.op("arith.subf", [expr.op("tt.bitcast", [biased], format), magic])
    return value if format is node.format else expr.op("arith.truncf", [value], node.format)


def _shifted(word: Expr, count: int) -> Expr:
    return expr.op("arith.shrui", [word, expr.const(count, word.format)]) if count else word


def _field(node: Expr) -> tuple[Expr, int, int] | None:
    """A word, and the position and the width of the bits that a value takes from it."""
    match node:
        case Op(name="arith.andi", operands=(Op() as moved, Const() as mask)) if node.format is I32:
            width = mask.bits.bit_length()
        case _:
            return None
    if moved.name not in ("arith.shrsi", "arith.shrui") or mask.bits != (1 << width) - 1:
        return None
    word, shift = moved.operands
    if not isinstance(shift, Const) or not 0 < width <= min(_WIDEST_FIELD, I32.bits - shift.bits):
        return None
    return word, shift.bits, width

"""A matmul in f32 of two int8 tensors that were cast for it, as a matmul of the bytes.

That is what callers of `_int_mm` fall back to for 16 rows or fewer, which a GPU refuses.
"""

from __future__ import annotations

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.attributes import PRECISION, Precision
from opt_fuse.dialects_ext.expr import Dot, Expr, Op
from opt_fuse.dialects_ext.numerics.formats import F32, I8, I32
from opt_fuse.dialects_ext.numerics.scalar_ops import STORED
from opt_fuse.passes.importing.aten.products import LONGEST_INT8_SUM
from opt_fuse.passes.importing.common.elements import F32_INTEGERS


def is_cast_byte(node: Expr) -> bool:
    return isinstance(node, Op) and (node.name, node.operands[0].format, node.format) == (
        "arith.sitofp",
        I8,
        F32,
    )


def in_integers(node: Expr) -> Expr:
    """The sum in f32 is the same unless a part of it passes 2^24. tf32 holds every byte."""
    if not isinstance(node, Dot) or not all(map(is_cast_byte, node.children)):
        return node
    if node.axis.size > LONGEST_INT8_SUM:
        return node
    lhs, rhs = (side.children[0] for side in node.children)
    total = expr.dot(lhs, rhs, node.axis, I32, {PRECISION: Precision.IEEE})
    result = expr.op("arith.sitofp", [total], F32)
    is_exact = node.axis.size * 128 * 128 <= F32_INTEGERS
    return result if is_exact else expr.op(STORED, [result], contract=True)

"""Keeps Triton's compiler from changing the bits of ops that meet only in an emitted kernel."""

from __future__ import annotations

from collections.abc import Sequence

from opt_fuse.dialects_ext.formats import I1
from opt_fuse.passes.analysis import expr
from opt_fuse.passes.analysis.expr import Const, Expr, Op

_DIVISIONS = {
    f"arith.{kind}"
    for kind in ("divsi", "divui", "remsi", "remui", "floordivsi", "ceildivsi", "ceildivui")
}
_EQUAL = (("predicate", "0 : i64"),)


def shielded_operands(node: Op) -> Sequence[Expr]:
    """An op's operands, in a form that leaves the back end no such freedom."""
    *others, last = node.operands
    if node.name == "arith.truncf" and _is_from_integer(last):
        # MLIR would round the integer once where the kernels round it twice. LLVM drops this add.
        return [expr.op("arith.addf", [last, expr.const(0, last.format)])]
    if node.name in _DIVISIONS and not (isinstance(last, Const) and last.bits):
        # Branches are selects here, so this runs even where its author tested for zero. LLVM
        # takes a division as proof that its divisor is not zero, and would drop that test.
        zero, one = (expr.const(number, last.format) for number in (0, 1))
        return [*others, expr.select(expr.op("arith.cmpi", [last, zero], I1, _EQUAL), one, last)]
    return node.operands


def _is_from_integer(value: Expr) -> bool:
    if isinstance(value, Op) and value.name == "arith.extf":
        return _is_from_integer(value.operands[0])
    return isinstance(value, Op) and value.name in ("arith.sitofp", "arith.uitofp")

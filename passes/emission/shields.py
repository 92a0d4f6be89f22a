"""Keeps Triton's compiler from changing the bits of ops that meet only in an emitted kernel."""

from __future__ import annotations

from collections.abc import Sequence

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.attributes import IntPredicate
from opt_fuse.dialects_ext.expr import Const, Expr, Op, Param
from opt_fuse.dialects_ext.numerics.formats import FORMATS, I1
from opt_fuse.dialects_ext.numerics.library_calls import call_attributes, fence_symbol
from opt_fuse.dialects_ext.numerics.scalar_ops import STORED
from opt_fuse.passes.analysis.boundaries import may_round_once
from opt_fuse.passes.analysis.folding import approximated, may_fold_away

_DIVISIONS = {
    f"arith.{kind}"
    for kind in ("divsi", "divui", "remsi", "remui", "floordivsi", "ceildivsi", "ceildivui")
}
_EQUAL = {"predicate": IntPredicate.EQ}


def shielded_operands(node: Op) -> Sequence[Expr]:
    """An op's operands, in a form that leaves the back end no such freedom."""
    *others, last = node.operands
    if node.name == STORED or may_round_once(node):
        return [_fenced(last)]
    if node.name in _DIVISIONS and not (isinstance(last, Const) and last.bits):
        # Branches are selects here, so this runs even where its author tested for zero. LLVM
        # takes a division as proof that its divisor is not zero, and would drop that test.
        zero, one = (expr.const(number, last.format) for number in (0, 1))
        return [*others, expr.select(expr.op("arith.cmpi", [last, zero], I1, _EQUAL), one, last)]
    folding = set(filter(may_fold_away, approximated(node.name, node.symbol, node.operands)))
    return [_hidden(operand) if operand in folding else operand for operand in node.operands]


def _hidden(value: Expr) -> Expr:
    """The same value, mixed with a zero that is passed at run time. `ptxas` sees no fence."""
    whole = FORMATS[f"i{value.format.bits}"]
    bits = expr.op("tt.bitcast", [value], whole)
    return expr.op("tt.bitcast", [expr.op("arith.xori", [bits, Param(whole, 0)])], value.format)


def _fenced(value: Expr) -> Expr:
    """The same value. To MLIR and Triton the fence is an unknown call, and
    LLVM combines no arithmetic across it."""
    symbol = fence_symbol("cuda", value.format)  # Building it picks the vendor's own.
    return expr.op("tt.extern_elementwise", [value], attributes=call_attributes(symbol))

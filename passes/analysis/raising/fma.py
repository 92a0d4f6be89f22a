"""Where a kernel that may contract a multiply and an add leaves its bits to the back end."""

from __future__ import annotations

from collections.abc import Sequence

from opt_fuse.dialects_ext.elementary import REAL_FUNCTIONS
from opt_fuse.dialects_ext.library_calls import function_name
from opt_fuse.passes.analysis.expr import Expr, Op

_WITHOUT_POLYNOMIAL = ("math.exp", "math.exp2", "math.sqrt", "math.rsqrt", "sqrt", "rsqrt")
"""Functions that are one instruction, or a multiply and one."""


def may_contract(name: str, symbol: str | None, operands: Sequence[Expr]) -> bool:
    """`symbol` is the function of a library call, whose own multiplies and adds contract too."""
    function = function_name(symbol) if symbol else name
    # AMD's `round` subtracts the whole part from its argument.
    subtracts = function == "round" and not str(symbol).startswith("__nv_")
    if name in ("arith.addf", "arith.subf") or subtracts:
        return any(map(_is_product, operands))
    is_real = function.removeprefix("math.") in REAL_FUNCTIONS or function == "math.powf"
    return is_real and function not in _WITHOUT_POLYNOMIAL


def _is_product(value: Expr) -> bool:
    """Whether a back end could contract this into an add. It sees through casts and selects."""
    if not isinstance(value, Op):
        return False
    if value.name in ("arith.extf", "arith.truncf", "arith.negf", "arith.select"):
        return any(map(_is_product, value.operands))
    return value.name in ("arith.mulf", "arith.divf")

"""Where a kernel that may contract a multiply and an add leaves its bits to the back end."""

from __future__ import annotations

import re
from collections.abc import Sequence

from opt_fuse.dialects_ext.expr import Expr, Op
from opt_fuse.dialects_ext.numerics.elementary import REAL_FUNCTIONS
from opt_fuse.dialects_ext.numerics.formats import F64
from opt_fuse.dialects_ext.numerics.library_calls import function_name, is_fence
from opt_fuse.passes.analysis.boundaries import sources

_NOTHING_TO_CONTRACT = (
    *("floor", "ceil", "trunc", "rint", "nearbyint", "llrint", "fabs", "copysign", "fmod", "fma"),
    *("isnan", "isinf", "isfinite", "finite", "signbit", "nextafter", "ldexp", "scalbn", "logb"),
    *("ilogb", "fmax", "fmin", "saturate", "sqrt", "rsqrt", "fdivide"),
)
_STATES_ITS_ROUNDING = re.compile(r"\w+_(r[nzud]|as_\w+)")


def may_contract(
    name: str, symbol: str | None, operands: Sequence[Expr], on_amd: bool = False
) -> bool:
    """`symbol` is the function of a library call, whose own multiplies and adds contract too."""
    function = function_name(symbol) if symbol else name.removeprefix("math.")
    on_amd = on_amd or str(symbol).startswith(("__ocml_", "__triton_hip_"))
    if function in ("round", "llround"):  # AMD's subtracts the whole part from its argument.
        return on_amd and any(map(_is_product, operands))
    if function in ("arith.addf", "arith.subf", "fdim"):
        return any(map(_is_product, operands))
    if function in _NOTHING_TO_CONTRACT or not any(each.format.is_float for each in operands):
        return False
    if symbol:
        if function == "powi" and not on_amd:  # It only multiplies.
            return False
        return not (is_fence(symbol) or _STATES_ITS_ROUNDING.fullmatch(function))
    if function in ("exp", "exp2") and operands[0].format is not F64:
        # One instruction. AMD adds to the scaled argument of `exp`, to reach subnormal results.
        return on_amd and function == "exp"
    return function in REAL_FUNCTIONS or function == "powf"


def _is_product(value: Expr) -> bool:
    """Whether a back end could contract this into an add. It sees through casts and selects."""
    for node in sources(value):
        if not isinstance(node, Op):
            continue
        if node.name in ("arith.truncf", "arith.select") and any(map(_is_product, node.operands)):
            return True
        function = function_name(node.symbol)
        if node.name in ("arith.mulf", "arith.divf") or function in ("fdivide", "powi", "pown"):
            return True
    return False

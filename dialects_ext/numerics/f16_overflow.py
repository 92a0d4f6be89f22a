"""What an f16 result that overflows becomes on AMD, where that depends on the whole kernel.

Triton sets `MODE.FP16_OVFL` in each kernel that converts to fp8, so that the conversion saturates.
Every f16 result of that kernel then saturates at 65504 too, instead of overflowing to infinity.
An op that moved to another kernel says in `fuse.saturates` which of the two it did before.
"""

from __future__ import annotations

from collections.abc import Sequence

from opt_fuse.dialects_ext.bindings import ir, walk
from opt_fuse.dialects_ext.numerics.formats import F16, Format, format_of

SATURATES = "fuse.saturates"

LARGEST = 65504.0
OVERFLOWS_FROM = 65520.0
"""The least magnitude that rounds to infinity."""

_STAYS_IN_RANGE = (
    *("arith.select", "arith.negf", "arith.max", "arith.min", "arith.remf", "arith.bitcast"),
    *("math.absf", "math.copysign", "math.floor", "math.ceil", "math.trunc", "math.round"),
)
_CONVERSIONS = ("arith.extf", "arith.truncf", "arith.sitofp", "arith.uitofp", "tt.fp_to_fp")


def converts_to_fp8(kernel: ir.Operation) -> bool:
    return any(
        op.name == "tt.fp_to_fp" and format_of(op.result.type).bits == 8 for op in walk(kernel)
    )


def may_overflow(name: str, operands: Sequence[Format], result: Format) -> bool:
    """Whether a scalar op can give an f16 that is too large from finite operands."""
    if result is not F16 or not operands:
        return False
    if name in _CONVERSIONS:
        return operands[0].bits > 8
    if name.startswith(_STAYS_IN_RANGE):
        return False
    return name.startswith(("arith.", "math.")) or name == "tt.precise_divf"

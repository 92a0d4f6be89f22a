"""The attributes of a kernel's ops as typed values. `builder` reads them from IR and writes them.

Each enum has the numbers by which Triton or MLIR stores it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from opt_fuse.dialects_ext.numerics.formats import ALL_FORMATS, Format
from opt_fuse.support.errors import InvalidProgram

PRECISION = "inputPrecision"
IMPRECISE_TERMS = "maxNumImpreciseAcc"
"""On a dot: how many fp8 products may be added in reduced precision."""
OVERFLOWING_TERMS = "fuse.overflowing_terms"
"""On a raised integer dot whose accumulator might overflow: how many terms reach it."""

Precision = IntEnum("Precision", "TF32 TF32X3 IEEE BF16X3 BF16X6", start=0)
FloatPredicate = IntEnum(
    "FloatPredicate", "FALSE OEQ OGT OGE OLT OLE ONE ORD UEQ UGT UGE ULT ULE UNE UNO TRUE", start=0
)
TritonRounding = IntEnum("TritonRounding", "TOWARDS_ZERO NEAREST_EVEN", start=0)
ArithRounding = IntEnum("ArithRounding", "NEAREST_EVEN DOWN UP TOWARDS_ZERO NEAREST_AWAY", start=0)
PropagateNan = IntEnum("PropagateNan", {"NONE": 0, "ALL": 0xFFFF})
Padding = IntEnum("Padding", "ZERO NAN")
MemoryOrder = IntEnum("MemoryOrder", "RELAXED ACQUIRE RELEASE ACQUIRE_RELEASE")
MemoryScope = IntEnum("MemoryScope", "GPU CTA SYSTEM")
CacheModifier = IntEnum("CacheModifier", "NONE CA CG WB CS WT CV")
DescriptorReduction = IntEnum("DescriptorReduction", "ADD MIN MAX INC DEC AND OR XOR")


class IntPredicate(IntEnum):
    EQ, NE, SLT, SLE, SGT, SGE, ULT, ULE, UGT, UGE = range(10)

    @property
    def relation(self) -> str:
        """One of eq, ne, lt, le, gt and ge."""
        return self.name[-2:].lower()

    @property
    def is_unsigned(self) -> bool:
        return self.name.startswith("U")


class AtomicKind(IntEnum):
    ANDI, ORI, XORI, ADDI, ADDF, MAXSI, MINSI, MAXUI, MINUI, EXCHANGE = range(1, 11)

    @property
    def combiner(self) -> str | None:
        """The scalar op that makes the new element from the old one and the operand."""
        return None if self is AtomicKind.EXCHANGE else f"arith.{self.name.lower()}"


class ScaledElement(IntEnum):
    """The elements of an operand of `tt.dot_scaled`. Each member has the name of its format."""

    f8E4M3FN, f8E5M2, f6E2M3FN, f6E3M2FN, f4E2M1FN, bf16, f16 = range(7)

    @property
    def format(self) -> Format:
        return ALL_FORMATS[self.name]


_ENUMS: dict[tuple[str, str], type[IntEnum]] = {
    ("arith.cmpi", "predicate"): IntPredicate,
    ("arith.cmpf", "predicate"): FloatPredicate,
    ("arith.truncf", "roundingmode"): ArithRounding,
    ("tt.fp_to_fp", "rounding"): TritonRounding,
    ("tt.clampf", "propagateNan"): PropagateNan,
    ("tt.dot", PRECISION): Precision,
    ("tt.dot_scaled", "a_elem_type"): ScaledElement,
    ("tt.dot_scaled", "b_elem_type"): ScaledElement,
    ("fuse.scaled", "kind"): ScaledElement,
    ("tt.atomic_rmw", "atomic_rmw_op"): AtomicKind,
    ("tt.atomic_rmw", "sem"): MemoryOrder,
    ("tt.atomic_cas", "sem"): MemoryOrder,
    ("tt.descriptor_reduce", "kind"): DescriptorReduction,
    ("tt.make_tensor_descriptor", "padding"): Padding,
}


class Int64(int):
    """A number that is stored as an i64."""


@dataclass(frozen=True)
class Verbatim:
    """An attribute of a kind that nothing here looks into, as MLIR spells it."""

    text: str


def rounds_to_nearest_even(attributes: Mapping[str, Any]) -> bool:
    """Whether an op with these attributes does. One that names no rounding does."""
    return (
        attributes.get("rounding", TritonRounding.NEAREST_EVEN) is TritonRounding.NEAREST_EVEN
        and attributes.get("roundingmode", ArithRounding.NEAREST_EVEN) is ArithRounding.NEAREST_EVEN
    )


def typed(op_name: str, name: str, value: Any) -> Any:
    """An attribute's value as a member of its enum, if it has one."""
    if (enum := _ENUMS.get((op_name, name))) is None:
        return value
    try:
        return enum(value)
    except ValueError:
        raise InvalidProgram(f"'{op_name}' has an unknown {name}: {value}") from None

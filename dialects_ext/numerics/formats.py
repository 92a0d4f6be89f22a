"""Number formats: one row for each element type."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from opt_fuse.dialects_ext.bindings import ir, tt
from opt_fuse.support.errors import InvalidProgram


@dataclass(frozen=True, eq=False)
class Format:
    """An element type. There is one instance of each, so compare with `is` or `==`."""

    name: str
    """As MLIR spells it."""
    torch_name: str
    bits: int
    numpy: np.dtype[Any]
    mantissa_bits: int | None = None
    """Stored fraction bits of a float, and None for an integer."""

    @property
    def is_float(self) -> bool:
        return self.mantissa_bits is not None

    @property
    def bytes(self) -> int:
        """The size of one element in memory."""
        return max(1, self.bits // 8)

    @property
    def signless(self) -> Format:
        """The type that a kernel sees: only the host's memrefs tell unsigned from signed."""
        return FORMATS[self.name.removeprefix("u")]

    @property
    def type(self) -> ir.Type:
        """The MLIR type, in the current context."""
        return ir.Type.parse(self.name)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return format_named, (self.name,)


FORMATS: dict[str, Format] = {
    name: Format(name, torch_name, bits, np.dtype(numpy), mantissa_bits)
    for name, torch_name, bits, numpy, mantissa_bits in [
        ("i1", "bool", 1, np.bool_, None),
        ("i8", "int8", 8, np.int8, None),
        ("i16", "int16", 16, np.int16, None),
        ("i32", "int32", 32, np.int32, None),
        ("i64", "int64", 64, np.int64, None),
        ("ui8", "uint8", 8, np.uint8, None),
        ("ui16", "uint16", 16, np.uint16, None),
        ("ui32", "uint32", 32, np.uint32, None),
        ("ui64", "uint64", 64, np.uint64, None),
        ("f8E4M3FN", "float8_e4m3fn", 8, ml_dtypes.float8_e4m3fn, 3),
        ("f8E4M3FNUZ", "float8_e4m3fnuz", 8, ml_dtypes.float8_e4m3fnuz, 3),
        ("f8E5M2", "float8_e5m2", 8, ml_dtypes.float8_e5m2, 2),
        ("f8E5M2FNUZ", "float8_e5m2fnuz", 8, ml_dtypes.float8_e5m2fnuz, 2),
        ("f8E8M0FNU", "float8_e8m0fnu", 8, ml_dtypes.float8_e8m0fnu, 0),
        ("bf16", "bfloat16", 16, ml_dtypes.bfloat16, 7),
        ("f16", "float16", 16, np.float16, 10),
        ("f32", "float32", 32, np.float32, 23),
        ("f64", "float64", 64, np.float64, 52),
    ]
}
_BY_ANY_NAME = FORMATS | {row.torch_name: row for row in FORMATS.values()}

I1, I8, I16, I32, I64, BF16, F16, F32, F64 = (
    FORMATS[name] for name in ("i1", "i8", "i16", "i32", "i64", "bf16", "f16", "f32", "f64")
)


def format_named(name: str) -> Format:
    """A format by its MLIR or torch name."""
    if row := _BY_ANY_NAME.get(name.removeprefix("torch.")):
        return row
    known = ", ".join(row.torch_name for row in FORMATS.values())
    raise InvalidProgram(f"unsupported element type '{name}'; the types are {known}")


def element_type(type_: ir.Type) -> ir.Type:
    """The element of a tensor or memref type, or a scalar type itself."""
    return type_.element_type if isinstance(type_, ir.ShapedType) else type_


def shape_of(type_: ir.Type) -> tuple[int, ...]:
    """The shape of a tensor or memref type, and () for a scalar."""
    return tuple(type_.shape) if isinstance(type_, ir.ShapedType) else ()


def is_pointer(type_: ir.Type) -> bool:
    """Whether this is a Triton pointer or a tensor of them."""
    return isinstance(element_type(type_), tt.PointerType)


def is_address(type_: ir.Type) -> bool:
    """Whether a kernel reaches memory through this: pointers, or a tensor descriptor."""
    return is_pointer(type_) or "tensordesc" in str(type_)


def format_of(type_: ir.Type) -> Format:
    """The format of a scalar, of a tensor's or memref's elements, or of what pointers point at."""
    element = element_type(type_)
    if isinstance(element, tt.PointerType):
        element = element.pointee_type
    return format_named(str(element))

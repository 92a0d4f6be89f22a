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
    """As torch, NumPy and JAX spell it."""
    bits: int
    numpy: np.dtype[Any]
    mantissa_bits: int | None = None
    """Stored fraction bits of a float, and None for an integer."""
    triton_name: str | None = None
    """As Triton's signatures spell it, if they can."""

    @property
    def is_float(self) -> bool:
        return self.mantissa_bits is not None

    @property
    def is_signed(self) -> bool:
        return self.bits > 1 and not self.name.startswith("u") and self is not E2M1_PAIR

    @property
    def is_packed(self) -> bool:
        """Whether elements share a byte in memory. An i1 has one to itself."""
        return 1 < self.bits < 8

    @property
    def is_numpy_builtin(self) -> bool:
        """The bindings give a dense literal as an array only in these formats."""
        return self.numpy.isbuiltin == 1

    @property
    def bytes(self) -> int:
        """The size of one element in memory."""
        if self.is_packed:
            raise InvalidProgram(f"an element of '{self}' is not a whole number of bytes")
        return max(1, self.bits // 8)

    @property
    def signless(self) -> Format:
        """The type that a kernel sees: only the host's memrefs tell unsigned from signed."""
        return I8 if self is E2M1_PAIR else ALL_FORMATS[self.name.removeprefix("u")]

    @property
    def type(self) -> ir.Type:
        """The MLIR type, in the current context."""
        return ir.Type.parse(self.name)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return format_named, (self.name, self.is_packed)


def _numpy(name: str) -> np.dtype[Any]:
    return np.dtype("uint8" if name.endswith("_x2") else getattr(ml_dtypes, name, name))


ALL_FORMATS: dict[str, Format] = {
    name: Format(name, dtype, bits, _numpy(dtype), mantissa, triton)
    for name, dtype, triton, bits, mantissa in [
        ("i1", "bool", "i1", 1, None),
        ("i4", "int4", None, 4, None),
        ("i8", "int8", "i8", 8, None),
        ("i16", "int16", "i16", 16, None),
        ("i32", "int32", "i32", 32, None),
        ("i64", "int64", "i64", 64, None),
        ("ui4", "uint4", None, 4, None),
        ("ui8", "uint8", "u8", 8, None),
        ("ui16", "uint16", "u16", 16, None),
        ("ui32", "uint32", "u32", 32, None),
        ("ui64", "uint64", "u64", 64, None),
        ("vector<2xf4E2M1FN>", "float4_e2m1fn_x2", None, 8, None),
        ("f4E2M1FN", "float4_e2m1fn", None, 4, 1),
        ("f6E2M3FN", "float6_e2m3fn", None, 6, 3),
        ("f6E3M2FN", "float6_e3m2fn", None, 6, 2),
        ("f8E4M3FN", "float8_e4m3fn", "fp8e4nv", 8, 3),
        ("f8E4M3FNUZ", "float8_e4m3fnuz", "fp8e4b8", 8, 3),
        ("f8E5M2", "float8_e5m2", "fp8e5", 8, 2),
        ("f8E5M2FNUZ", "float8_e5m2fnuz", "fp8e5b16", 8, 2),
        ("f8E8M0FNU", "float8_e8m0fnu", None, 8, 0),
        ("bf16", "bfloat16", "bf16", 16, 7),
        ("f16", "float16", "fp16", 16, 10),
        ("f32", "float32", "fp32", 32, 23),
        ("f64", "float64", "fp64", 64, 52),
    ]
}
FORMATS = {name: row for name, row in ALL_FORMATS.items() if not row.is_packed}
"""The formats that a memref, a kernel's value or an expression may have."""
_BY_ANY_NAME = ALL_FORMATS | {row.torch_name: row for row in ALL_FORMATS.values()}

I1, I8, I16, I32, I64, BF16, F16, F32, F64 = (
    FORMATS[name] for name in ("i1", "i8", "i16", "i32", "i64", "bf16", "f16", "f32", "f64")
)
E2M1, E8M0 = ALL_FORMATS["f4E2M1FN"], FORMATS["f8E8M0FNU"]
E2M1_PAIR = FORMATS["vector<2xf4E2M1FN>"]
"""Only the host has it. To a kernel and to NumPy it is a byte."""
NIBBLES = {name: ALL_FORMATS[name] for name in ("i4", "ui4", "f4E2M1FN")}
"""The packed formats that a JAX array or a StableHLO tensor may have."""


def format_named(name: str, packed: bool = False) -> Format:
    """A format by its MLIR or torch name. A packed one is refused unless it is asked for."""
    if (row := _BY_ANY_NAME.get(name.removeprefix("torch."))) and (packed or not row.is_packed):
        return row
    known = ", ".join(row.torch_name for row in FORMATS.values())
    raise InvalidProgram(f"unsupported element type '{name}'; the types are {known}")


def element_type(type_: ir.Type) -> ir.Type:
    """The element of a tensor or memref type, or a scalar type itself."""
    is_whole = isinstance(type_, ir.ShapedType) and not isinstance(type_, ir.VectorType)
    return type_.element_type if is_whole else type_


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

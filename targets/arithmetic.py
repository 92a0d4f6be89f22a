"""How each architecture divides, rounds and converts, and the inline assembly that does it best."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from opt_fuse.dialects_ext.numerics.formats import F32, I8, Format
from opt_fuse.dialects_ext.text.shim import triton_version
from opt_fuse.targets.gpus import Gpu


@dataclass(frozen=True)
class Assembly:
    """The attributes of a `tt.elementwise_inline_asm` with one operand."""

    text: str
    constraints: str
    result: Format
    lanes: int = 1


WIDEN_BF16 = Assembly(
    "{ .reg .b32 pair; mov.b32 pair, $2; shl.b32 $0, pair, 16; and.b32 $1, pair, 0xffff0000; }",
    "=r,=r,r",
    F32,
    lanes=2,
)
"""Left alone, the compiler first moves each half to a register of its own."""


ROUND_TO_BF16 = Assembly("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,f", F32)
"""The first source goes to the upper half, where a bf16 reads as the same number in f32."""


def _round_to_bytes(type_: str) -> Assembly:
    """Each `cvt.pack` shifts its last source up by two bytes, and puts its second one lowest."""
    whole = " ".join(f"cvt.rni.s32.f32 n{lane}, ${lane + 1};" for lane in range(4))
    pack = f"cvt.pack.sat.{type_}.s32.b32"
    body = f"{whole} {pack} upper, n3, n2, 0; {pack} $0, n1, n0, upper;"
    return Assembly(f"{{ .reg .s32 n0, n1, n2, n3; .reg .b32 upper; {body} }}", "=r,f,f,f,f", I8, 4)


ROUND_TO_BYTES = {(-128, 127): _round_to_bytes("s8"), (0, 255): _round_to_bytes("u8")}
"""Round to even and saturate, with NaN giving 0, by the range that they saturate to."""

MASKED_HALVES = {
    "asm_string": "{ .reg .b32 pair; lop3.b32 pair, $2, $3, $4, 0x6a; mov.b32 {$0, $1}, pair; }",
    "constraints": "=h,=h,r,r,r",
    "packed_element": 1,
    "pure": True,
}
"""The halves of `a & b ^ c`, lowest first. Left alone, the compiler masks each half by itself."""


@dataclass(frozen=True)
class Arithmetic:
    divide_ulps: int
    """The documented error of an f32 `arith.divf`, in units in the last place."""
    rint: Mapping[int, str]
    """The library function that rounds to even, by the bits of its operand."""
    multiplies_bf16_pairs: bool = False
    converts_to_bf16: bool = True
    """Whether there is an instruction for it. Without one, the back end also tests for NaN."""
    widen_bf16: Assembly | None = None
    round_to_bf16: Assembly | None = None
    round_to_bytes: Mapping[tuple[int, int], Assembly] = field(default_factory=dict)
    masks_halves: bool = False
    """Whether `MASKED_HALVES` runs there."""

    def without_assembly(self) -> Arithmetic:
        return replace(self, widen_bf16=None, round_to_bf16=None, round_to_bytes={})


_NVIDIA = Arithmetic(
    divide_ulps=2,
    rint={32: "__nv_rintf", 64: "__nv_rint"},
    multiplies_bf16_pairs=True,
    widen_bf16=WIDEN_BF16,
    round_to_bf16=ROUND_TO_BF16,
    round_to_bytes=ROUND_TO_BYTES,
    masks_halves=True,
)
_AMD = Arithmetic(
    divide_ulps=0, rint={32: "__ocml_rint_f32", 64: "__ocml_rint_f64"}, converts_to_bf16=False
)
_ROWS = {"cuda": _NVIDIA, "hip": _AMD, "gfx950": replace(_AMD, converts_to_bf16=True)}


def arithmetic_of(gpu: Gpu) -> Arithmetic:
    return _ROWS.get(gpu.arch.name) or _ROWS[gpu.arch.backend]


@dataclass(frozen=True)
class Deviations:
    """Where the code that Triton compiles does not round once, saturate or wrap as its op says."""

    bf16_by_f32: bool = False
    """An integer becomes a bf16 by way of f32, which rounds twice."""
    fp8_by_truncated_f16: bool = False
    """An f32 becomes an fp8 by way of an f16 that is rounded towards zero, before Triton 3.9."""
    ptx_nan: bool = False
    """NaN becomes an integer as PTX's `cvt` has it."""
    f16_overflow_mode: bool = False
    """Every f16 result saturates in a kernel that converts to fp8."""
    saturates_int8_dots: bool = False
    wrapping_dot_rows: int = 0
    """An int8 dot with a multiple of this many rows gets another instruction, which wraps."""
    scales_in_16_bits: bool = False
    """A scaled dot with no instruction rounds each scaled element to 16 bits."""
    scales_narrow_elements: bool = False
    """There is such an instruction, for operands of 8 bits or fewer."""


_PTX = Deviations(ptx_nan=True, saturates_int8_dots=True)
_DEVIATIONS = {
    "cuda": _PTX,
    **dict.fromkeys(("sm_80", "sm_86", "sm_87"), replace(_PTX, bf16_by_f32=True)),
    "sm_89": replace(_PTX, bf16_by_f32=True, fp8_by_truncated_f16=True),
    "sm_90": replace(_PTX, wrapping_dot_rows=64),
    "hip": Deviations(bf16_by_f32=True, f16_overflow_mode=True),
}


def deviations_of(gpu: Gpu) -> Deviations:
    row = _DEVIATIONS.get(gpu.arch.name) or _DEVIATIONS[gpu.arch.backend]
    if triton_version() >= (3, 9):
        row = replace(row, fp8_by_truncated_f16=False)
    return replace(row, scales_in_16_bits=True, scales_narrow_elements=gpu.arch.microscaling)

"""Translates the parts of a kernel that belong to one GPU into another's, or refuses them."""

from __future__ import annotations

import re

from opt_fuse.dialects_ext.attributes import IMPRECISE_TERMS, PRECISION, Precision
from opt_fuse.dialects_ext.bindings import erase, ir, source_line, walk
from opt_fuse.dialects_ext.builder import (
    arith,
    attribute,
    build,
    constant,
    constant_value,
    create,
    get_attribute,
    shaped,
)
from opt_fuse.dialects_ext.numerics.formats import I1, I16, I32, format_of, shape_of
from opt_fuse.dialects_ext.numerics.library_calls import (
    BYTE_DOTS,
    call_attributes,
    fence_symbol,
    is_fence,
)
from opt_fuse.dialects_ext.text.shim import BARRIER
from opt_fuse.dialects_ext.timing_ops import RELEASES, timing_of
from opt_fuse.support.errors import OptFuseError
from opt_fuse.targets.arithmetic import MASKED_HALVES, arithmetic_of
from opt_fuse.targets.f16_overflow import settle_f16_overflow
from opt_fuse.targets.gpus import Gpu


class UnsupportedOnTarget(OptFuseError):
    """A kernel uses something that the target does not have."""


_SAME_NAME = """
    acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh cospi erf erfc erfcinv erfcx
    erfinv exp exp10 exp2 expm1 fabs fdim floor fma fmod hypot ilogb j0 j1 ldexp lgamma log log10
    log1p log2 logb nearbyint nextafter pow rcbrt remainder rint round rsqrt scalbn sin sinh sinpi
    sqrt tan tanh tgamma trunc y0 y1
"""
_STEMS = {stem: stem for stem in _SAME_NAME.split()} | {
    "cyl_bessel_i0": "i0",
    "cyl_bessel_i1": "i1",
    "normcdf": "ncdf",
    "normcdfinv": "ncdfinv",
}
_FUNCTIONS: list[dict[str, str]] = [
    {"cuda": libdevice, "hip": ocml}
    for libdevice, ocml in [
        *((f"__nv_{nv}f", f"__ocml_{amd}_f32") for nv, amd in _STEMS.items()),
        *((f"__nv_{nv}", f"__ocml_{amd}_f64") for nv, amd in _STEMS.items()),
        *((f"__nv_{stem}f", f"__ocml_{stem}_f32") for stem in ("isnan", "isinf", "signbit")),
        *((f"__nv_{stem}d", f"__ocml_{stem}_f64") for stem in ("isnan", "isinf", "signbit")),
        ("__nv_finitef", "__ocml_isfinite_f32"),
        ("__nv_isfinited", "__ocml_isfinite_f64"),
        ("__nv_powif", "__ocml_pown_f32"),
        ("__nv_powi", "__ocml_pown_f64"),
        ("__nv_fast_expf", "__triton_hip_fast_expf"),
        ("__nv_fast_fdividef", "__triton_hip_fast_fdividef"),
        ("__nv_fast_logf", "__ocml_native_log_f32"),
        ("__nv_fast_log2f", "__ocml_native_log2_f32"),
        ("__nv_fast_log10f", "__ocml_native_log10_f32"),
        ("__nv_fast_sinf", "__ocml_native_sin_f32"),
        ("__nv_fast_cosf", "__ocml_native_cos_f32"),
        ("__nv_llrintf", "__triton_hip_llrint"),
        ("__nv_llrint", "__triton_hip_llrint"),
        ("__nv_abs", "__triton_hip_iabs"),
        ("__nv_llabs", "__triton_hip_iabs"),
    ]
]
_BY_SYMBOL = {symbol: row for row in _FUNCTIONS for symbol in row.values()}
_OVERLOADED = {
    "__triton_hip_rint": ("__nv_rintf", "__nv_rint"),
    "__triton_hip_llrint": ("__nv_llrintf", "__nv_llrint"),
    "__triton_hip_fabs": ("__nv_fabsf", "__nv_fabs"),
    "__triton_hip_iabs": ("__nv_abs", "__nv_llabs"),
    "__triton_hip_fast_tanhf": ("__nv_tanhf", "__nv_tanh"),
}
"""AMD's functions that take either width, with libdevice's for 32 and for 64 bits."""
_PREFIXES = {"cuda": ("__nv_",), "hip": ("__ocml_", "__ockl_", "__triton_hip_")}
_WAIT_FOR_STORES = {
    "asm_string": "s_waitcnt vmcnt(0)",
    "constraints": "=v",
    "pure": False,
    "packed_element": 1,
}
_ASSEMBLY = {
    "cuda": re.compile(r"\b[a-z][a-z0-9]*(\.[\w:]+)+\s[^;]*;"),
    "hip": re.compile(r"\b(v|s|ds|buffer|global)_[a-z0-9_]+\b(?![.,;:])"),
}


def retarget(kernel: ir.Operation, gpu: Gpu) -> None:
    """Change a kernel in place so that it compiles for `gpu`, or raise `UnsupportedOnTarget`."""
    if not gpu.arch.buffer_loads and "arg_attrs" in kernel.attributes:
        kernel.attributes["arg_attrs"] = attribute(
            [
                {entry.name: entry.attr for entry in entries if entry.name != "tt.pointer_range"}
                for entries in kernel.attributes["arg_attrs"]
            ]
        )
    settle_f16_overflow(kernel, gpu)
    _settle_releases(kernel, gpu)
    if not arithmetic_of(gpu).masks_halves:
        spell_out_halves(kernel)
    for op in [op for op in walk(kernel) if timing_of(op) and not _has_timing(op, gpu)]:
        erase(op)  # It changes no value there, since each launch starts after the last has ended.
    for op in [op for op in walk(kernel) if op.name == "tt.extern_elementwise"]:
        _retarget_byte_dot(op, gpu)
    for op in walk(kernel):
        if op.name == "tt.extern_elementwise":
            op.attributes["symbol"] = attribute(_library_function(op, gpu))
        elif op.name == "tt.elementwise_inline_asm":
            _check_assembly(op, gpu)
        elif op.name == "tt.fp_to_fp":
            _check_fp8(op, gpu)
        elif op.name == "tt.dot":
            _check_fp8(op, gpu)
            _retarget_dot(op, gpu)


def spell_out_halves(kernel: ir.Operation) -> None:
    """Replace each `MASKED_HALVES` by ordinary ops."""
    for op in [op for op in walk(kernel) if op.name == "tt.elementwise_inline_asm"]:
        if any(get_attribute(op, name) != value for name, value in MASKED_HALVES.items()):
            continue
        if [format_of(value.type) for value in (*op.operands, *op.results)] != [I32] * 3 + [
            I16
        ] * 2:
            continue
        word, mask, flips = op.operands
        with ir.InsertionPoint(op), op.location:
            pair = arith("xori", arith("andi", word, mask), flips)
            for result, half in zip(op.results, (pair, arith("shrui", pair, 16)), strict=True):
                result.replace_all_uses_with(build("arith.trunci", [half], result.type))
        erase(op)


def _settle_releases(kernel: ir.Operation, gpu: Gpu) -> None:
    """On CDNA a barrier does not wait for a wave's stores, and a release waits only for its own."""
    barrier = None
    for op in list(walk(kernel)):
        barrier = op if op.name == BARRIER else barrier
        if RELEASES in op.attributes:
            del op.attributes[RELEASES]
            if barrier and gpu.arch.backend == "hip" and gpu.arch.warp_size == 64:
                with ir.InsertionPoint(barrier), barrier.location:
                    create("tt.elementwise_inline_asm", [], [I32.type], _WAIT_FOR_STORES)


def _has_timing(op: ir.Operation, gpu: Gpu) -> bool:
    is_plain_prefetch = "prefetch.global" in get_attribute(op, "asm_string")
    return gpu.arch.dependent_launch or (is_plain_prefetch and gpu.arch.backend == "cuda")


def _unsupported(what: str, op: ir.Operation, gpu: Gpu) -> UnsupportedOnTarget:
    message = f"{gpu.name} ({gpu.arch.name}) has no {what}; capture the program for this target"
    return UnsupportedOnTarget(message, source_line(op.location))


def _library_function(op: ir.Operation, gpu: Gpu) -> str:
    symbol: str = get_attribute(op, "symbol")
    backend = gpu.arch.backend
    if is_fence(symbol):
        return fence_symbol(backend, format_of(op.result.type))
    # Triton 3.6 has no __triton_hip_rint, so that one becomes OCML's even on its own vendor.
    if symbol.startswith(_PREFIXES[backend]) and symbol != "__triton_hip_rint":
        return symbol
    if symbol in _OVERLOADED:
        symbol = _OVERLOADED[symbol][format_of(op.operands[0].type).bits == 64]
    if symbol in _BY_SYMBOL:
        return _BY_SYMBOL[symbol][backend]
    if any(symbol.startswith(prefixes) for prefixes in _PREFIXES.values()):
        raise _unsupported(f"equivalent of {symbol}", op, gpu)
    return symbol


def _retarget_byte_dot(op: ir.Operation, gpu: Gpu) -> None:
    symbol, own = get_attribute(op, "symbol"), BYTE_DOTS[gpu.arch.backend]
    if symbol == own or symbol not in BYTE_DOTS.values():
        return
    operands, saturates = list(op.operands)[:3], list(op.operands)[3:]
    if any(constant_value(each) != 0 for each in saturates):
        raise _unsupported(f"equivalent of {symbol} that saturates", op, gpu)
    with ir.InsertionPoint(op), op.location:
        if not saturates:
            operands.append(constant(0, shaped(shape_of(op.result.type), I1.type)))
        again = create(op.name, operands, [op.result.type], call_attributes(own))
    op.result.replace_all_uses_with(again.result)
    erase(op)


def _check_assembly(op: ir.Operation, gpu: Gpu) -> None:
    text = get_attribute(op, "asm_string")
    dialects = {backend for backend, pattern in _ASSEMBLY.items() if pattern.search(text)}
    if dialects and gpu.arch.backend not in dialects:
        raise _unsupported("way to run another vendor's inline assembly", op, gpu)


def _check_fp8(op: ir.Operation, gpu: Gpu) -> None:
    """AMD's back end converts every fp8 type in software if it must, and NVIDIA's only e5m2."""
    if gpu.arch.backend == "hip":
        return
    for value in (*op.operands, *op.results):
        name = format_of(value.type).torch_name
        if name.startswith("float8") and name not in ("float8_e5m2", *gpu.arch.fp8_formats):
            raise _unsupported(name, op, gpu)


def _retarget_dot(op: ir.Operation, gpu: Gpu) -> None:
    if not gpu.arch.imprecise_fp8_terms and get_attribute(op, IMPRECISE_TERMS):
        op.attributes[IMPRECISE_TERMS] = attribute(0)
    available = {Precision.TF32: gpu.arch.tf32, Precision.TF32X3: gpu.arch.tf32x3}
    if not available.get(get_attribute(op, PRECISION), True):
        op.attributes[PRECISION] = attribute(Precision.IEEE)

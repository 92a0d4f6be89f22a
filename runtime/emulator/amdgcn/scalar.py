"""The scalar unit's arithmetic."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from opt_fuse.runtime.emulator import bits
from opt_fuse.runtime.emulator.amdgcn.formats import U64, Format, signature
from opt_fuse.runtime.emulator.amdgcn.instruction import Decoder, Instruction
from opt_fuse.runtime.emulator.amdgcn.waves import EXEC, SCC, Action, Waves
from opt_fuse.runtime.emulator.floats import Array

Condition = Literal["kept", "nonzero", "given"]
"""What becomes of SCC. If it is "given", the function returns it after any result."""

DECODERS: dict[str, Decoder] = {}


@dataclass(frozen=True)
class _Operation:
    results: tuple[Format, ...]
    sources: tuple[Format, ...]
    function: Callable[..., Any]
    condition: Condition
    reads_condition: bool = False
    """SCC follows the sources."""
    reads_result: bool = False
    """The destination is the first source too."""

    def decode(self, instruction: Instruction) -> Action:
        skipped = len(self.results) - self.reads_result
        instruction.expect(skipped + len(self.sources))
        readers = [
            (instruction.source(position, format), format)
            for position, format in enumerate(self.sources, skipped)
        ]
        results = [(instruction.sgpr(0, each.registers), each) for each in self.results]

        def run(waves: Waves) -> None:
            sources = [format.of(read(waves)) for read, format in readers]
            if self.reads_condition:
                sources.append(waves.read(SCC))
            value = condition = self.function(*sources)
            for register, format in results:
                if self.condition == "given":
                    value, condition = value
                value = value.astype(format.dtype, copy=False)
                if self.condition == "nonzero":
                    condition = value != 0
                waves.write_bits(register, value)
            if self.condition != "kept":
                waves.write(SCC, condition.astype(np.uint32))

        return run


def _define(
    name: str, types: str, function: Callable[..., Any], scc: Condition = "kept", **reads: Any
) -> None:
    results, sources = signature(types)
    DECODERS[f"s_{name}"] = _Operation(results, sources, function, scc, **reads).decode


def _overflowing(function: bits.Function) -> Callable[..., tuple[Array, Array]]:
    def compute(a: Array, b: Array) -> tuple[Array, Array]:
        exact = function(bits.wide(a), b)
        return exact, exact != exact.astype(np.int32)

    return compute


def _choosing(first_wins: bits.Function) -> Callable[..., Any]:
    return lambda a, b: (np.where(first_wins(a, b), a, b), first_wins(a, b))


def _shift_and_add(count: int, a: Array, b: Array) -> tuple[Array, Array]:
    return bits.add_with_carry(bits.wide(a) << count, b)


def _field(values: Array, place: Array) -> Array:
    return bits.field(values, place, place >> 16 & 0x7F)


def _bit(like: Array, index: Array) -> Array:
    return bits.shift_left(np.ones((1, 1), like.dtype), index)


def _move_if(old: Array, new: Array, condition: Array) -> Array:
    return np.where(condition, new, old)


def _define_arithmetic() -> None:
    words, signed = "u32 = u32 u32", "i32 = i32 i32"
    _define("add_u32", words, bits.add_with_carry, "given")
    _define("sub_u32", words, bits.subtract_with_borrow, "given")
    _define("addc_u32", words, bits.add_with_carry, "given", reads_condition=True)
    _define("subb_u32", words, bits.subtract_with_borrow, "given", reads_condition=True)
    _define("add_i32", signed, _overflowing(operator.add), "given")
    _define("sub_i32", signed, _overflowing(operator.sub), "given")
    _define("mul_i32", signed, operator.mul)
    _define("abs_i32", "i32 = i32", abs, "nonzero")
    _define("absdiff_i32", signed, lambda a, b: abs(a - b), "nonzero")
    for count in (1, 2, 3, 4):
        _define(f"lshl{count}_add_u32", words, functools.partial(_shift_and_add, count), "given")
    for name, types in (("u32", words), ("i32", signed)):
        _define(f"min_{name}", types, _choosing(operator.lt), "given")
        _define(f"max_{name}", types, _choosing(operator.ge), "given")
        _define(f"mul_hi_{name}", types, bits.multiply_high)
    for name in ("i8", "i16"):
        _define(f"sext_i32_{name}", f"i32 = {name}", operator.pos)
    _define("pack_ll_b32_b16", words, lambda a, b: a & 0xFFFF | b << 16)
    _define("pack_lh_b32_b16", words, lambda a, b: a & 0xFFFF | b & 0xFFFF0000)
    _define("pack_hh_b32_b16", words, lambda a, b: a >> 16 | b & 0xFFFF0000)

    # These have a constant of 16 bits.
    _define("movk_i32", "i32 = i16", operator.pos)
    _define("mulk_i32", "i32 = i32 i16", operator.mul, reads_result=True)
    _define("addk_i32", "i32 = i32 i16", _overflowing(operator.add), "given", reads_result=True)
    _define("cmovk_i32", "i32 = i32 i16", _move_if, reads_condition=True, reads_result=True)

    for name, compare in {**bits.ORDERS, "lg": operator.ne}.items():
        for sign in "iu":
            _define(f"cmp_{name}_{sign}32", f"= {sign}32 {sign}32", compare, "given")
            _define(f"cmpk_{name}_{sign}32", f"= {sign}32 {sign}16", compare, "given")
        if name in ("eq", "lg"):
            _define(f"cmp_{name}_u64", "= u64 u64", compare, "given")


def _define_bitwise(width: int) -> None:
    b, u, i = f"b{width}", f"u{width}", f"i{width}"
    unary, binary, shift, count = f"{u} = {u}", f"{u} = {u} {u}", f"{u} = {u} u32", f"i32 = {u}"
    for name, function in bits.LOGIC.items():
        _define(f"{name}_{b}", binary, function, "nonzero")
    _define(f"mov_{b}", unary, lambda a: a)
    _define(f"cmov_{b}", binary, _move_if, reads_condition=True, reads_result=True)
    _define(f"cselect_{b}", binary, lambda a, b, scc: np.where(scc, a, b), reads_condition=True)
    _define(f"not_{b}", unary, operator.invert, "nonzero")
    _define(f"brev_{b}", unary, bits.reverse)
    _define(f"lshl_{b}", shift, bits.shift_left, "nonzero")
    _define(f"lshr_{b}", shift, bits.shift_right, "nonzero")
    _define(f"ashr_{i}", f"{i} = {i} u32", bits.shift_right, "nonzero")
    _define(f"bfe_{u}", shift, _field, "nonzero")
    _define(f"bfe_{i}", f"{i} = {i} u32", _field, "nonzero")
    _define(f"bfm_{b}", f"{u} = u32 u32", lambda a, b: bits.field_mask(a, b, f"u{width // 8}"))
    _define(f"bcnt0_i32_{b}", count, lambda a: np.bitwise_count(~a), "nonzero")
    _define(f"bcnt1_i32_{b}", count, np.bitwise_count, "nonzero")
    _define(f"ff0_i32_{b}", count, lambda a: bits.trailing_zeros(~a))
    _define(f"ff1_i32_{b}", count, bits.trailing_zeros)
    _define(f"flbit_i32_{b}", count, bits.leading_zeros)
    _define("flbit_i32" + "_i64" * (width == 64), f"i32 = {i}", bits.leading_signs)
    _define(f"bitset0_{b}", shift, lambda a, b: a & ~_bit(a, b), reads_result=True)
    _define(f"bitset1_{b}", shift, lambda a, b: a | _bit(a, b), reads_result=True)
    _define(f"bitcmp0_{b}", f"= {u} u32", lambda a, b: a & _bit(a, b) == 0, "given")
    _define(f"bitcmp1_{b}", f"= {u} u32", lambda a, b: a & _bit(a, b) != 0, "given")


def _change_exec(function: bits.Function, saves_old: bool, instruction: Instruction) -> Action:
    instruction.expect(2)
    result, source = instruction.sgpr(0, 2), instruction.source(1, U64)

    def run(waves: Waves) -> None:
        old = waves.read_pair(EXEC)
        new = function(source(waves), old)
        waves.write_bits(result, old if saves_old else new)
        waves.write_bits(EXEC, new)
        waves.write(SCC, (new != 0).astype(np.uint32))

    return run


def _define_exec_changes() -> None:
    negated_first = {"andn1": lambda a, b: ~a & b, "orn1": lambda a, b: ~a | b}
    for name, function in {**bits.LOGIC, **negated_first}.items():
        DECODERS[f"s_{name}_saveexec_b64"] = functools.partial(_change_exec, function, True)
        if name.startswith("andn"):
            DECODERS[f"s_{name}_wrexec_b64"] = functools.partial(_change_exec, function, False)


_define_arithmetic()
_define_bitwise(32)
_define_bitwise(64)
_define_exec_changes()

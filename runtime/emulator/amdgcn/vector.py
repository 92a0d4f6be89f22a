"""Decodes the vector unit's instructions: where sources come from, and where results go."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from functools import partial

import numpy as np

from opt_fuse.runtime.emulator.amdgcn import float_ops, integer_ops
from opt_fuse.runtime.emulator.amdgcn.formats import FORMATS, MASK, U32, U64, Format
from opt_fuse.runtime.emulator.amdgcn.instruction import Decoder, Instruction, Operand, Reader
from opt_fuse.runtime.emulator.amdgcn.lanes import Dpp
from opt_fuse.runtime.emulator.amdgcn.operation import Operation
from opt_fuse.runtime.emulator.amdgcn.waves import EXEC, Action, Waves
from opt_fuse.runtime.emulator.errors import UnknownInstruction
from opt_fuse.runtime.emulator.floats import Array

OPERATIONS = {**integer_ops.OPERATIONS, **float_ops.OPERATIONS}


@dataclass(frozen=True)
class _Part:
    """Some of the bits of a register."""

    offset: int = 0
    width: int = 32

    def extract(self, words: Array, extends_sign: bool) -> Array:
        if self.width == 32:
            return words
        raised = words << 32 - self.width - self.offset
        return U32.of((raised.view(np.int32) if extends_sign else raised) >> 32 - self.width)

    def insert(self, values: Array, others: Array | None, extends_sign: bool = False) -> Array:
        placed = _Part(0, self.width).extract(U32.of(values), extends_sign) << self.offset
        if others is None:
            return placed
        merged: Array = placed | others & (0xFFFFFFFF ^ (1 << self.width) - 1 << self.offset)
        return merged


_WHOLE = _Part()
_HALVES = _Part(0, 16), _Part(16, 16)
_SDWA_PARTS = {
    "DWORD": _WHOLE,
    **{f"WORD_{index}": half for index, half in enumerate(_HALVES)},
    **{f"BYTE_{index}": _Part(8 * index, 8) for index in range(4)},
}
_PACKED = (
    *("add_f16", "mul_f16", "fma_f16", "min_f16", "max_f16", "add_f32", "mul_f32", "fma_f32"),
    *("mul_lo_u16", "lshlrev_b16", "lshrrev_b16", "ashrrev_i16"),
    *(f"{name}_{sign}16" for name in ("add", "sub", "mad", "min", "max") for sign in "ui"),
)


@dataclass(frozen=True)
class _Source:
    read: Reader
    operand: Operand
    format: Format
    part: _Part = _WHOLE

    def __post_init__(self) -> None:
        if (self.operand.negates or self.operand.is_absolute) and not self.format.has_sign_bit:
            raise UnknownInstruction(
                f"neg or abs of the integer {self.operand.text} is not emulated"
            )

    def modify(self, bits: Array) -> Array:
        bits = self.part.extract(bits, self.operand.extends_sign)
        sign = 1 << self.format.bits - 1
        if self.operand.is_absolute:
            bits = bits & sign - 1
        return bits ^ sign if self.operand.negates else bits

    def __call__(self, waves: Waves) -> Array:
        return self.modify(self.read(waves))


def _sdwa_part(instruction: Instruction, name: str) -> _Part:
    text = instruction.modifiers.pop(name, "DWORD")
    if text not in _SDWA_PARTS:
        raise UnknownInstruction(f"the modifier {name}:{text} is not emulated")
    return _SDWA_PARTS[text]


def _source_operands(operation: Operation, instruction: Instruction) -> list[Operand]:
    implied = {"written": [], "result": instruction.operands[:1], "vcc": ["vcc"]}
    extra = implied[operation.last_source]
    instruction.expect(len(operation.results) + len(operation.sources) - len(extra))
    return [Operand.parse(text) for text in instruction.operands[len(operation.results) :] + extra]


def _clamps(operation: Operation, instruction: Instruction) -> bool:
    can_clamp = operation.saturates or operation.results[0].kind is not None
    return can_clamp and instruction.flag("clamp")


def _decode(operation: Operation, instruction: Instruction, writes_exec: bool = False) -> Action:
    operands, result = _source_operands(operation, instruction), operation.results[0]
    registers = [
        instruction.register(position, format.registers, format is not MASK)
        for position, format in enumerate(operation.results)
    ]
    clamps = _clamps(operation, instruction)
    factor = instruction.number("mul", 1) / instruction.number("div", 1) if result.kind else 1
    dpp = Dpp.take(instruction) if MASK not in operation.results[:1] else None

    formats = (*operation.sources, result)
    is_high = instruction.numbers("op_sel", len(formats))
    if any(high and format.bits != 16 for high, format in zip(is_high, formats, strict=False)):
        raise UnknownInstruction("op_sel of an operand that does not have 16 bits is not emulated")
    sources = []
    for index, (operand, format) in enumerate(zip(operands, operation.sources, strict=True)):
        part = _HALVES[1] if is_high[index] else _sdwa_part(instruction, f"src{index}_sel")
        sources.append(_Source(instruction.reader(operand, format), operand, format, part))

    unused = instruction.modifiers.pop("dst_unused", "UNUSED_PRESERVE")
    if unused not in ("UNUSED_PAD", "UNUSED_SEXT", "UNUSED_PRESERVE"):
        raise UnknownInstruction(f"the modifier dst_unused:{unused} is not emulated")
    part = _sdwa_part(instruction, "dst_sel")
    if result.bits == 16 and operation.keeps_half:
        part = _HALVES[is_high[len(operands)]]
    elif is_high[len(operands)]:
        raise UnknownInstruction(f"op_sel of the result of {instruction.opcode} is not emulated")

    def run(waves: Waves) -> None:
        bits, lanes = [source.read(waves) for source in sources], None
        if dpp:
            bits[0], lanes = dpp.move(waves, bits[0])
        bits = [source.modify(each) for source, each in zip(sources, bits, strict=True)]
        value, *masks = operation.compute(waves.mode, bits, clamps, factor)
        if result is MASK:
            waves.write_mask(registers[0], value)
            if writes_exec:
                waves.write_mask(EXEC, value)
            return
        if part is not _WHOLE:
            others = waves.read(registers[0]) if unused == "UNUSED_PRESERVE" else None
            value = part.insert(value, others, unused == "UNUSED_SEXT")
        waves.write_bits(registers[0], value, lanes)
        for mask in masks:
            waves.write_mask(registers[1], mask if lanes is None else mask & lanes)

    return run


def _half_of(instruction: Instruction, operand: Operand, format: Format, is_high: int) -> _Source:
    """One of the two values of a packed source."""
    if format.bits == 16:
        return _Source(instruction.reader(operand, format), operand, format, _HALVES[is_high])
    if found := operand.registers:
        instruction.reader(operand, U64)  # For its check of the size.
        register = found[0] + is_high
        return _Source(lambda waves: waves.read(register), operand, format)
    if is_high and operand.text != "0":
        raise UnknownInstruction(f"the high half of the constant {operand.text} is not emulated")
    return _Source(instruction.reader(operand, format), operand, format)


def _decode_packed(operation: Operation, instruction: Instruction) -> Action:
    operands, format = _source_operands(operation, instruction), operation.results[0]
    result, count = instruction.vgpr(0, format.bits // 16), len(operands)
    if any(each != Operand(each.text) for each in operands):
        raise UnknownInstruction("a packed operand takes no modifier but neg_lo and neg_hi")
    clamps = _clamps(operation, instruction)
    halves = []
    for selector, default, negation in (("op_sel", 0, "neg_lo"), ("op_sel_hi", 1, "neg_hi")):
        is_high = instruction.numbers(selector, count, default)
        negates = instruction.numbers(negation, count)
        signed = [Operand(each.text, bool(negates[at])) for at, each in enumerate(operands)]
        halves.append(
            [_half_of(instruction, signed[at], format, is_high[at]) for at in range(count)]
        )

    def run(waves: Waves) -> None:
        low, high = (
            operation.compute(waves.mode, [source(waves) for source in half], clamps)[0]
            for half in halves
        )
        if format.bits == 16:
            waves.write(result, U32.of(high) << 16 | low)
        else:
            waves.write(result, low)
            waves.write(result + 1, high)

    return run


def _decode_packed_move(instruction: Instruction) -> Action:
    instruction.expect(3)
    result, is_high = instruction.vgpr(0, 2), instruction.numbers("op_sel", 2)
    instruction.numbers("op_sel_hi", 2)  # It has no effect here.
    sources = [
        _half_of(instruction, Operand(text), U32, high)
        for text, high in zip(instruction.operands[1:], is_high, strict=False)
    ]

    def run(waves: Waves) -> None:
        for register, value in enumerate([source(waves) for source in sources], result):
            waves.write(register, value)

    return run


def _decode_mixed(part: _Part, instruction: Instruction) -> Action:
    """A fused multiply-add in f32, each of whose sources is an f32 or either f16 of its register.

    For a result in half a register it rounds again, as the manual has it and LLVM assumes.
    """
    instruction.expect(4)
    register, clamps = instruction.vgpr(0), instruction.flag("clamp")
    is_half, is_high = instruction.numbers("op_sel_hi", 3), instruction.numbers("op_sel", 3)
    sources = []
    for text, half, high in zip(instruction.operands[1:], is_half, is_high, strict=False):
        operand, format = Operand.parse(text), FORMATS["f16" if half else "f32"]
        read = instruction.reader(operand, format)
        sources.append(_Source(read, operand, format, _HALVES[high] if half else _WHOLE))
    formats = tuple(source.format for source in sources)
    operation = dataclasses.replace(OPERATIONS["v_fma_f32"], sources=formats)

    def run(waves: Waves) -> None:
        [value] = operation.compute(waves.mode, [source(waves) for source in sources], clamps)
        if part is not _WHOLE:
            [value] = OPERATIONS["v_cvt_f16_f32"].compute(waves.mode, [value])
            value = part.insert(value, waves.read(register))
        waves.write(register, value)

    return run


DECODERS: dict[str, Decoder] = {
    **{name: partial(_decode, operation) for name, operation in OPERATIONS.items()},
    **{
        name.replace("v_cmp_", "v_cmpx_"): partial(_decode, operation, writes_exec=True)
        for name, operation in OPERATIONS.items()
        if name.startswith("v_cmp_")
    },
    **{f"v_pk_{name}": partial(_decode_packed, OPERATIONS[f"v_{name}"]) for name in _PACKED},
    "v_pk_fmac_f16": partial(
        _decode_packed, dataclasses.replace(OPERATIONS["v_fma_f16"], last_source="result")
    ),
    "v_pk_mov_b32": _decode_packed_move,
    "v_fma_mix_f32": partial(_decode_mixed, _WHOLE),
    "v_fma_mixlo_f16": partial(_decode_mixed, _HALVES[0]),
    "v_fma_mixhi_f16": partial(_decode_mixed, _HALVES[1]),
}

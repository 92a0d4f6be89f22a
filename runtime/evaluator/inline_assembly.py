"""Runs `tt.elementwise_inline_asm` one instruction at a time, and rejects any it does not know."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from opt_fuse.dialects_ext.numerics.conversions import Array, unsigned
from opt_fuse.dialects_ext.numerics.formats import Format
from opt_fuse.dialects_ext.timing_ops import timing_of
from opt_fuse.runtime.evaluator.batch import Batch
from opt_fuse.runtime.evaluator.code import Handler, Instruction, handles
from opt_fuse.runtime.evaluator.errors import Unsupported
from opt_fuse.runtime.evaluator.ptx import Semantics, semantics_of
from opt_fuse.runtime.evaluator.values import Value, broadcast_together, either_poison

_OPERAND = re.compile(r"\{[^}]*\}|[^,\s]+")
_WITHOUT_EFFECT = (".reg", "griddepcontrol.", "membar.", "fence.")
"""Declarations, and orderings that running one instruction at a time already gives."""
Registers = dict[str, Array]


@dataclass(frozen=True)
class _Statement:
    text: str
    semantics: Semantics
    destination: str
    sources: list[str]
    width: int
    """Of the last type in the opcode, which a vector operand divides among its parts."""

    def run(self, registers: Registers) -> None:
        try:
            bits = self.semantics(*[self._read(source, registers) for source in self.sources])
        except (TypeError, ValueError):
            raise Unsupported(f"the evaluator cannot run '{self.text}'") from None
        if not self.destination.startswith("{"):
            registers[self.destination] = bits
            return
        parts = _OPERAND.findall(self.destination[1:-1])
        size = self.width // len(parts)
        registers.update({name: bits >> (size * i) & (2**size - 1) for i, name in enumerate(parts)})

    def _read(self, operand: str, registers: Registers) -> Array:
        if operand in registers:
            return registers[operand]
        if operand.startswith("{"):
            parts = [self._read(part, registers) for part in _OPERAND.findall(operand[1:-1])]
            size = self.width // len(parts)
            return np.asarray(sum((x & (2**size - 1)) << (size * i) for i, x in enumerate(parts)))
        if re.fullmatch(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}", operand):
            return np.array([int(operand[2:], 16)], np.uint64)
        if re.fullmatch(r"-?\d+\.\d*([eE][-+]?\d+)?", operand):
            return unsigned(np.array([float(operand)], f"f{self.width // 8}")).astype(np.uint64)
        return np.array([int(operand.rstrip("U"), 0) % 2**64], np.uint64)


def _parse(text: str) -> list[_Statement]:
    statements = []
    for line in re.sub(r"//.*|/\*(?s:.*?)\*/", "", text).split(";"):
        line = " ".join(line.lstrip("{} \t\n").split())
        if not line or line.startswith(_WITHOUT_EFFECT):
            continue
        opcode, _, rest = line.partition(" ")
        semantics, operands = semantics_of(opcode), _OPERAND.findall(rest)
        if semantics is None or not operands:
            raise Unsupported(f"the evaluator does not know the instruction '{line}'")
        width = re.search(r"\d*$", opcode.removesuffix("x2"))
        bits = int(width[0]) if width and width[0] else 1
        statements.append(_Statement(line, semantics, operands[0], operands[1:], bits))
    return statements


def _lanes_per_register(format_: Format, lanes: int) -> int:
    """Triton packs lanes narrower than 32 bits, with the first lane lowest."""
    return min(max(4 // format_.bytes, 1), lanes)


def _to_registers(packs: Array, format_: Format) -> list[Array]:
    lanes = packs.shape[-1]
    size = _lanes_per_register(format_, lanes) * format_.bytes
    words = np.ascontiguousarray(packs).view(f"u{size}")
    return [words[..., i].astype(np.uint64) for i in range(words.shape[-1])]


def _from_registers(words: Sequence[Array], format_: Format, lanes: int) -> Array:
    size = _lanes_per_register(format_, lanes) * format_.bytes
    return np.stack([word.astype(f"u{size}") for word in words], -1).view(format_.numpy)


@handles("tt.elementwise_inline_asm")
def _inline_assembly(inst: Instruction) -> Handler:
    if timing_of(inst.op):
        return lambda batch, *values: [Value.of(0, type_.held.numpy) for type_ in inst.result_types]
    statements, lanes = _parse(inst.attributes["asm_string"]), inst.attributes["packed_element"]
    formats = [type_.held for type_ in inst.result_types]
    counts = [lanes // _lanes_per_register(format_, lanes) for format_ in formats]
    constraints = [each.strip() for each in inst.attributes["constraints"].split(",")]

    def run(batch: Batch, *values: Value) -> list[Value]:
        operands = broadcast_together(values or [Value.of(0, np.int8)], inst.type.shape)
        shape, size = operands[0].data.shape, operands[0].data[0].size
        registers: Registers = {}
        position = sum(counts)
        for operand, type_ in zip(operands, inst.operand_types, strict=False):
            # Triton fills up a pack that is short, as that of a scalar is.
            flat = unsigned(operand.data).reshape(shape[0], -1)
            packs = np.pad(flat, [(0, 0), (0, -size % lanes)]).reshape(shape[0], -1, lanes)
            for word in _to_registers(packs, type_.held):
                tied = constraints[position] if position < len(constraints) else ""
                registers[f"${tied if tied.isdigit() else position}"] = word
                registers[f"${position}"] = word
                position += 1
        for statement in statements:
            statement.run(registers)
        # Which lanes share a pack is up to the compiler, so each can depend only on itself.
        poison = either_poison([operand.poison for operand in operands], shape)
        names = [f"${i}" for i in range(sum(counts))]
        if not all(name in registers for name in names):
            what = "an output that its inline assembly never writes"
            poison = batch.launch.poison(np.ones(shape, np.bool_), inst, what)
        words = shape[0], -(-size // lanes)
        outputs = (np.broadcast_to(registers.get(name, 0), words) for name in names)
        results = [
            _from_registers(list(islice(outputs, count)), format_, lanes).reshape(shape[0], -1)
            for format_, count in zip(formats, counts, strict=True)
        ]
        return [
            Value(data[:, :size].reshape(shape), operands[0].sharing, poison) for data in results
        ]

    return run

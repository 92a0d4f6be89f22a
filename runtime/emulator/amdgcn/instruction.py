"""One line of code, taken apart into its opcode, operands and modifiers."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from opt_fuse.runtime.emulator.amdgcn.formats import FORMATS, MASK, Format
from opt_fuse.runtime.emulator.amdgcn.listing import Listing, code_address
from opt_fuse.runtime.emulator.amdgcn.waves import A0, EXEC, M0, SCC, V0, VCC, Action, Waves
from opt_fuse.runtime.emulator.errors import UnknownInstruction
from opt_fuse.runtime.emulator.floats import Array, encode

Reader = Callable[[Waves], Array]

_TOKEN = re.compile(r'(,?)\s*((?:[^\s,(\["]|\([^)]*\)|\[[^\]]*\]|"[^"]*")+)')
_REGISTER = re.compile(r"([sva])(?:(\d+)|\[(\d+)(?::(\d+))?\])")
_FILES = {"s": (0, 102), "v": (V0, 256), "a": (A0, 256)}
_NAMED_REGISTERS = {
    "vcc": (VCC, 2),
    "vcc_lo": (VCC, 1),
    "vcc_hi": (VCC + 1, 1),
    "exec": (EXEC, 2),
    "exec_lo": (EXEC, 1),
    "exec_hi": (EXEC + 1, 1),
    "m0": (M0, 1),
    "scc": (SCC, 1),
    "src_scc": (SCC, 1),
}
_INTEGER = re.compile(r"-?(0x[0-9a-fA-F]+|0|[1-9]\d*)")
_FLOAT = re.compile(r"-?\d+\.\d+")
_RELOCATION = re.compile(r"(.+)@rel32@(lo|hi)([+-]\d+)?")
_DISTANCE = re.compile(r"\((\S+)-(\S+)\)(&4294967295|>>32)")


@dataclass(frozen=True)
class Operand:
    text: str
    """Without its modifiers."""
    negates: bool = False
    is_absolute: bool = False
    extends_sign: bool = False

    @staticmethod
    def parse(text: str) -> Operand:
        found = re.fullmatch(r"(-(?!\d)|neg\()?(\||abs\()?(sext\()?(.+?)\)?\|?\)?", text)
        if not found or not any(found.groups()[:3]):
            return Operand(text)
        return Operand(found[4], *map(bool, found.groups()[:3]))

    @property
    def registers(self) -> tuple[int, int] | None:
        """The first and how many, if it names any."""
        if not (found := _REGISTER.fullmatch(self.text)):
            return _NAMED_REGISTERS.get(self.text)
        base, size = _FILES[found[1]]
        first = int(found[2] or found[3])
        last = int(found[4] or first)
        return (base + first, last - first + 1) if first <= last < size else None


class Instruction:
    """A decoder takes the modifiers that it honours. Any that is left over is an error."""

    def __init__(self, listing: Listing, index: int) -> None:
        self.listing = listing
        self.index = index
        opcode, *tokens = _TOKEN.findall(listing.lines[index].text)
        self.opcode: str = re.sub(r"_(e32|e64|sdwa|dpp)$", "", opcode[1])
        self.words: list[str] = [token for _, token in tokens]
        count = sum(bool(comma) for comma, _ in tokens) + 1
        self.operands = self.words[:count]
        self.modifiers = dict(word.partition(":")[::2] for word in self.words[count:])

    def expect(self, count: int) -> None:
        if len(self.operands) != count:
            raise UnknownInstruction(f"{self.opcode} takes {count} operands")

    def flag(self, name: str) -> bool:
        return self.modifiers.pop(name, None) is not None

    def number(self, name: str, default: int = 0) -> int:
        return integer(self.modifiers.pop(name, str(default)))

    def numbers(self, name: str, count: int, default: int = 0) -> list[int]:
        """A modifier such as `op_sel:[0,1]`, padded to this length."""
        text = self.modifiers.pop(name, "[]")
        given = [integer(each.strip()) for each in text[1:-1].split(",") if each]
        if len(given) > count:
            raise UnknownInstruction(f"the modifier {name}:{text} has more than {count} entries")
        return given + [default] * (count - len(given))

    def sgpr(self, position: int, count: int = 1) -> int:
        return self.register(position, count, is_vector=False)

    def vgpr(self, position: int, count: int = 1) -> int:
        return self.register(position, count, is_vector=True)

    def register(self, position: int, count: int, is_vector: bool) -> int:
        """The first register of an operand that must name `count` vector or scalar ones."""
        text = self.operands[position]
        found = Operand(text).registers
        if not found or found[1] != count or (found[0] >= V0) != is_vector:
            file = "vector" if is_vector else "scalar"
            raise UnknownInstruction(f"the operand {text} is not {count} {file} registers")
        return found[0]

    def source(self, position: int, format: Format) -> Reader:
        """Reads the bits of an operand that has no modifier."""
        return self.reader(Operand(self.operands[position]), format)

    def reader(self, operand: Operand, format: Format) -> Reader:
        """Reads uint32, uint64 or a mask, and leaves the operand's modifiers to the caller."""
        if not (found := operand.registers):
            value = self._constant(operand.text, format) % (1 << 32 * format.registers)
            bits: Array = np.full((1, 1), value, f"u{4 * format.registers}")
            if format is MASK:
                bits = np.unpackbits(bits.view(np.uint8), axis=1, bitorder="little").view(bool)
            return lambda waves: bits
        first, count = found
        if count != format.registers or (format is MASK and first >= V0):
            raise UnknownInstruction(f"the operand {operand.text} does not have {format.bits} bits")
        read = Waves.read_mask if format is MASK else (Waves.read, Waves.read_pair)[count - 1]
        return lambda waves: read(waves, first)

    def _constant(self, text: str, format: Format) -> int:
        if _FLOAT.fullmatch(text):
            kind = format.kind or FORMATS[f"f{32 * format.registers}"].kind
            assert kind
            return int(encode(np.array([float(text)]), kind)[0])
        if found := _RELOCATION.fullmatch(text):
            # The distance is from the literal, which is the instruction's second word.
            target = self.listing.address(found[1]) + int(found[3] or 0)
            return target - (code_address(self.index) + 4) >> (32 if found[2] == "hi" else 0)
        if found := _DISTANCE.fullmatch(text):
            distance = self.listing.address(found[1]) - self.listing.address(found[2])
            return distance >> (32 if found[3] == ">>32" else 0)
        value = integer(text)
        is_high_half = format is FORMATS["f64"] and text.startswith("0x") and value < 1 << 32
        return value << 32 if is_high_half else value


Decoder = Callable[[Instruction], Action]


def integer(text: str) -> int:
    if not _INTEGER.fullmatch(text):
        raise UnknownInstruction(f"the operand {text} is not emulated")
    return int(text, 0)

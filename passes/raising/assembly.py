"""Proves that inline assembly is one function of each lane, so that it may run on other lanes.

Every instruction must be one that reads only its operands. Assembly that takes a pack of lanes is
also run on symbols, bit by bit: each lane's result must come from that lane alone, in the same way.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from opt_fuse.passes.remarks import Reason, Refusal

OPAQUE_ASSEMBLY = Reason(
    "opaque-assembly",
    "Inline assembly holds an instruction that is not known to read only its operands, or the "
    "lanes of a pack may depend on one another or on their place in it.",
    "Use `pack=1` and plain arithmetic, or move the assembly to a kernel of its own",
)

_LOCAL_PTX = re.compile(
    r"(mov|cvt|add|sub|mul|mad|fma|div|rem|abs|neg|min|max|rcp|sqrt|rsqrt|sin|cos|lg2|ex2|tanh"
    r"|copysign|testp|and|or|xor|not|cnot|lop3|shl|shr|shf|prmt|bfe|bfi|bfind|brev|clz|popc|bmsk"
    r"|szext|sad|mul24|mad24|dp2a|dp4a|set|setp|selp|slct)(\.\w+)+"
)
_LOCAL_AMDGCN = re.compile(
    r"v_(pk_)?(mov|cvt|add|sub|mul|mad|fma|min|max|med3|rcp|sqrt|rsq|exp|log|sin|cos|rndne|floor"
    r"|ceil|trunc|ldexp|and|or|xor|not|lshl|lshlrev|lshrrev|ashrrev|bfe|bfi|perm)_\w+"
)
_CROSS_LANE_AMDGCN = re.compile(r"dpp|quad_perm|row_|wave_|\b(vcc|exec|m0|[sva]\[?\d)")
"""Modifiers that read another thread, and registers that are no operand."""
_OPERAND = re.compile(r"\{[^}]*\}|[^,\s]+")
_HALF_BITS = {"f16": 16, "bf16": 16, "s16": 16, "u16": 16, "e2m1": 4} | dict.fromkeys(
    ("e4m3", "e5m2", "e2m3", "e3m2", "ue8m0"), 8
)
"""The size of each half of the types that end in `x2`."""
_TRUTH_TABLES = {"and": 0b1000, "or": 0b1110, "xor": 0b0110, "not": 0b01}
_WIDEST = 64


@dataclass(frozen=True)
class _Bit:
    formula: int
    """Equal for bits that are the same function of their lanes' inputs."""
    lanes: frozenset[int] = frozenset()


_Bits = list[_Bit]
_CONSTANTS = _Bit(0), _Bit(1)


@lru_cache(maxsize=1 << 8)
def why_not_lanewise(
    text: str, constraints: str, pack: int, operand_bits: tuple[int, ...], result_bits: int
) -> str | None:
    """What stands in the way of the proof, or None if it holds."""
    try:
        statements, declared = _parse(text)
        if pack > 1:
            if len(set(declared)) < len(declared):
                raise OPAQUE_ASSEMBLY("its assembly gives two registers one name")
            machine = _Machine(pack)
            machine.give(constraints, operand_bits, result_bits)
            for opcode, operands in statements:
                machine.run(opcode, operands)
            machine.check(result_bits)
    except Refusal as refusal:
        return refusal.detail
    return None


def _parse(text: str) -> tuple[list[tuple[str, list[str]]], list[str]]:
    """Each instruction's opcode and operands, and the names of the registers declared."""
    statements, declared = [], list[str]()
    text = re.sub(r"//.*|/\*(?s:.*?)\*/", "", text)
    for line in re.split(r";|\n(?=\s*[a-z]+_\w+)(?<!,\n)", text):
        line = " ".join(line.lstrip("{} \t\n").split())
        guard = re.match(r"(@!?\w+ )?", line)
        assert guard is not None
        opcode, _, rest = line[guard.end() :].partition(" ")
        if opcode.startswith(".reg"):
            declared += re.findall(r"(?<![.\w<])[A-Za-z_]\w*", rest)
        elif _is_local(opcode, line):
            statements.append((guard[0] + opcode, _OPERAND.findall(rest)))
        elif line:
            raise OPAQUE_ASSEMBLY(f"'{line[:60]}' may read more than its operands")
    return statements, declared


def _is_local(opcode: str, line: str) -> bool:
    if "%" in line:  # Such as %tid or %clock.
        return False
    if _LOCAL_AMDGCN.fullmatch(opcode):
        return not _CROSS_LANE_AMDGCN.search(line)
    return bool(_LOCAL_PTX.fullmatch(opcode))


class _Machine:
    """Runs PTX on one pack. Triton puts lanes of under 32 bits together, the first one lowest."""

    def __init__(self, pack: int) -> None:
        self._pack = pack
        self._registers: dict[str, _Bits] = {}
        self._formulas: dict[Hashable, int] = {0: 0, 1: 1}

    def give(self, constraints: str, operand_bits: Sequence[int], result_bits: int) -> None:
        if min(*operand_bits, result_bits) < 8:
            raise OPAQUE_ASSEMBLY("it packs booleans")
        names = [part.strip() for part in constraints.split(",")]
        position = len(self._lanes_by_register(result_bits))
        for number, bits in enumerate(operand_bits):
            for lanes in self._lanes_by_register(bits):
                word = [
                    _Bit(self._formula("input", number, place), frozenset([lane]))
                    for lane in lanes
                    for place in range(bits)
                ]
                # A tied input has only its output's name here, since a write changes both.
                tied = position < len(names) and names[position].isdigit()
                self._registers[f"${names[position] if tied else position}"] = word
                position += 1

    def check(self, result_bits: int) -> None:
        formulas = set()
        for position, lanes in enumerate(self._lanes_by_register(result_bits)):
            word = self._read(f"${position}", len(lanes) * result_bits)
            for lane, bits in zip(lanes, _pieces(word, result_bits), strict=True):
                if not all(bit.lanes <= {lane} for bit in bits):
                    raise OPAQUE_ASSEMBLY("its assembly may mix the lanes of a pack")
                formulas.add(tuple(bit.formula for bit in bits))
        if len(formulas) > 1:
            raise OPAQUE_ASSEMBLY("its assembly may treat the lanes of a pack differently")

    def run(self, opcode: str, operands: Sequence[str]) -> None:
        if not _LOCAL_PTX.fullmatch(opcode) or len(operands) < 2:
            raise OPAQUE_ASSEMBLY(f"a pack of lanes cannot be followed through '{opcode}'")
        destination, *sources = operands
        bits = self._result(opcode, sources)
        names = _OPERAND.findall(destination.strip("{}"))
        if len(names) > 1 and not opcode.startswith("mov."):
            raise OPAQUE_ASSEMBLY(f"a pack of lanes cannot be followed through '{opcode}'")
        self._registers.update(zip(names, _pieces(bits, len(bits) // len(names)), strict=False))

    def _result(self, opcode: str, sources: Sequence[str]) -> _Bits:
        name, *modifiers = opcode.split(".")
        plain = re.fullmatch(r"\w+\.[bsuf](16|32|64)", opcode)
        width, last = int(plain[1]) if plain else 0, _integer(sources[-1])
        halves = [_HALF_BITS.get(part[:-2], 0) for part in modifiers if part.endswith("x2")]
        if plain and name == "mov":
            return self._read(sources[0], width)
        if plain and name in _TRUTH_TABLES:
            return self._bitwise(_TRUTH_TABLES[name], sources, width)
        if plain and name == "lop3" and last is not None:
            return self._bitwise(last, sources[:-1], width)
        if plain and name in ("shl", "shr") and last is not None and 0 <= last < width:
            bits = self._read(sources[0], width)
            if name == "shl":
                return ([_CONSTANTS[0]] * last + bits)[:width]
            return bits[last:] + [bits[-1] if modifiers[0][0] == "s" else _CONSTANTS[0]] * last
        if plain and name == "prmt" and last is not None:
            eight = _pieces([bit for each in sources[:2] for bit in self._read(each, 32)], 8)
            picks = [last >> shift & 15 for shift in range(0, 16, 4)]
            return [bit for n in picks for bit in (eight[n] if n < 8 else eight[n - 8][-1:] * 8)]
        if packs := re.fullmatch(r"cvt\.pack\.sat\.[su](\d+)\.s32(\.b32)?", opcode):
            rest = self._read(sources[-1], 32) if packs[2] else []
            return (self._pair(opcode, sources[:2], int(packs[1])) + rest)[:32]
        if name == "cvt" and len(halves) == 1 and all(halves) and modifiers[-1] == "f32":
            return self._pair(opcode, sources, halves[0])
        if halves and all(halves) and modifiers[-1].endswith("x2") and name not in ("set", "setp"):
            words = [_pieces(self._read(each, 2 * halves[-1]), halves[-1]) for each in sources]
            sides = zip(*words, strict=True)
            return [bit for side in sides for bit in self._function(opcode, side, halves[0])]
        return self._function(opcode, [self._read(each) for each in sources], _WIDEST)

    def _pair(self, opcode: str, sources: Sequence[str], size: int) -> _Bits:
        """Two numbers, converted apart and packed with the first on top."""
        if len(sources) != 2:
            raise OPAQUE_ASSEMBLY(f"a pack of lanes cannot be followed through '{opcode}'")
        converted = [self._function(opcode, [self._read(each, 32)], size) for each in sources]
        return converted[1] + converted[0]

    def _function(self, opcode: str, operands: Sequence[_Bits], size: int) -> _Bits:
        """Bits that each depend on all those of the operands."""
        lanes = frozenset[int]().union(*(bit.lanes for bits in operands for bit in bits))
        whole = self._formula(opcode, *(tuple(bit.formula for bit in bits) for bits in operands))
        return [_Bit(self._formula(whole, place), lanes) for place in range(size)]

    def _bitwise(self, table: int, sources: Sequence[str], width: int) -> _Bits:
        """`table` has one bit for each row of the operands, the first of which counts most."""
        result = []
        for column in zip(*(self._read(each, width) for each in sources), strict=True):
            options = [[bit.formula] if bit in _CONSTANTS else [0, 1] for bit in column]
            rows = (int("".join(map(str, row)), 2) for row in itertools.product(*options))
            outcomes = tuple(table >> row & 1 for row in rows)
            unknown = [bit for bit in column if bit not in _CONSTANTS]
            if len(set(outcomes)) == 1:
                result.append(_CONSTANTS[outcomes[0]])
            elif outcomes == (0, 1):
                result += unknown
            else:
                result += self._function(str(outcomes), [unknown], 1)
        return result

    def _read(self, operand: str, width: int | None = None) -> _Bits:
        """The low bits of an operand, or all that it has."""
        if operand.startswith("{"):
            parts = _OPERAND.findall(operand[1:-1])
            size = width and width // len(parts)
            return [bit for part in parts for bit in self._read(part, size)]
        if (number := _integer(operand)) is not None:
            return [_CONSTANTS[number >> place & 1] for place in range(width or _WIDEST)]
        if re.fullmatch(r"-?\d+\.\d*([eE][-+]?\d+)?", operand):
            return self._function(operand, [], width or _WIDEST)
        bits = self._registers.get(operand, [])
        if len(bits) < (width or 1):
            raise OPAQUE_ASSEMBLY(f"its assembly reads bits of '{operand}' that it has not set")
        return bits[:width]

    def _formula(self, *parts: Hashable) -> int:
        return self._formulas.setdefault(parts, len(self._formulas))

    def _lanes_by_register(self, bits: int) -> list[range]:
        count = min(max(32 // bits, 1), self._pack)
        return [range(first, first + count) for first in range(0, self._pack, count)]


def _pieces(bits: _Bits, size: int) -> list[_Bits]:
    return [bits[start : start + size] for start in range(0, len(bits), size)]


def _integer(operand: str) -> int | None:
    """The bits of a literal. One with a leading zero is octal, and is not followed."""
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}", operand):
        return int(operand[2:], 16)
    literal = re.fullmatch(r"(-?(0[xX][0-9a-fA-F]+|0[bB][01]+|[1-9]\d*|0))U?", operand)
    return int(literal[1], 0) if literal else None

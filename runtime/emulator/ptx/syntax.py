"""Reads PTX text into one flat list of instructions, with scopes resolved and calls inlined."""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from opt_fuse.runtime.emulator.errors import UnknownInstruction
from opt_fuse.runtime.emulator.floats import Array
from opt_fuse.runtime.emulator.memory import allocate
from opt_fuse.support.errors import SourceLine

_TYPE = re.compile(r"pred|[bsu]\d+(x2)?|(b?f16|e4m3|e5m2)(x2)?|t?f32|f64")
_FUNCTION = re.compile(r"\.(entry|func)\s*(?:\(([^)]*)\)\s*)?([\w$]+)\s*\(([^)]*)\)[^{;]*\{")
_VARIABLE = re.compile(
    r"\.(?:\w+\s+(?:\d+\s+)?\.)*?[bsuf](\d+)\s[^,]*?([\w$]+)\s*(?:\[(\d*)\])?\s*$"
)
_TABLE = re.compile(r"\.global\s+\.align \d+ \.[bu](\d+) ([\w$]+)(?:\[(\d+)\])?(?: = \{?([^};]*))?")
_STATEMENT = re.compile(r"\s*(?:([{}])|([\w$]+)\s*:(?!:)|\.loc\s+(\d+) (\d+) (\d+).*|([^;]*);)")
_INSTRUCTION = re.compile(r"(?:@\s*(!?\s*[\w%$]+)\s+)?([\w.:]+)\s*(.*)")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|(?=\S)(?:\([^)]*\)|[^,])+")
_NAME = r"[A-Za-z_$%][\w$]*"


@dataclass(frozen=True)
class FloatLiteral:
    code: int
    bits: int


@dataclass(frozen=True)
class Negated:
    predicate: str


@dataclass(frozen=True)
class Address:
    base: Operand
    offset: int = 0
    coordinates: tuple[Operand, ...] = ()
    """Of a box in the tensor that `base` describes."""


Operand = str | int | FloatLiteral | Negated | Address | tuple["Operand", ...]
"""A string names a register. A tuple is a vector, or two results joined by a bar."""


@dataclass(eq=False)
class Instruction:
    text: str
    where: SourceLine | None
    opcode: str
    operands: tuple[Operand, ...] = ()
    """Those of a branch are the positions that it may go to."""
    guard: Operand | None = None

    @functools.cached_property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    @functools.cached_property
    def types(self) -> tuple[str, ...]:
        return tuple(part for part in self.opcode.split(".") if _TYPE.fullmatch(part))

    @functools.cached_property
    def modifiers(self) -> frozenset[str]:
        return frozenset(self.opcode.split(".")[1:]) - set(self.types)

    @functools.cached_property
    def registers(self) -> frozenset[str]:
        return frozenset(registers_in(self.operands))


def parts_of(operand: Operand) -> tuple[Operand, ...]:
    return operand if isinstance(operand, tuple) else (operand,)


def registers_in(operand: Operand) -> Iterator[str]:
    if isinstance(operand, str):
        yield operand
    elif isinstance(operand, Address):
        yield from registers_in((operand.base, *operand.coordinates))
    elif isinstance(operand, tuple):
        for part in operand:
            yield from registers_in(part)


@functools.cache
def bits_of(type_: str) -> int:
    if type_.endswith("x2"):
        return 2 * bits_of(type_[:-2])
    return {"pred": 1, "e4m3": 8, "e5m2": 8}.get(type_) or int(type_.lstrip("bfstu"))


@dataclass(eq=False)
class _Scope:
    outer: _Scope | None
    number: int
    names: dict[str, Operand] = field(default_factory=dict)
    families: dict[str, int] = field(default_factory=dict)
    """The width of the registers that one declaration, such as `%r<9>`, makes."""


class Code:
    """The one kernel of a PTX module."""

    def __init__(self, text: str) -> None:
        self._files = dict(re.findall(r'^\s*\.file\s+(\d+) "([^"\n]*)"', text, re.MULTILINE))
        text = re.sub(r"//.*|/\*(?s:.*?)\*/", "", text.partition("\t.section")[0])
        self._text = text
        self._functions = {found[3]: found for found in _FUNCTION.finditer(text)}
        entries = [found for found in self._functions.values() if found[1] == "entry"]
        if len(entries) != 1 or not re.search(r"\.target\s+\w", text):
            raise UnknownInstruction("this text is not a PTX module with one kernel")
        self.name = entries[0][3]
        self.instructions: list[Instruction] = []
        self.widths: dict[str, int] = {}
        """The bits of each register."""
        self.local_bytes = 0
        """Each thread's stack, which also holds the parameters of calls."""
        self.tables: list[Array] = []
        self.parameters = _parameters(entries[0][4])
        self._scopes = 0
        self._unresolved: list[tuple[Instruction, _Scope, str | None, str]] = []
        self._module = self._scope(None)
        self._declare_module()
        self._read_function(entries[0], {name: name for name in self.parameters}, ())
        last_line = self.instructions[-1].where if self.instructions else None
        self.instructions.append(Instruction("ret", last_line, "exit"))
        for instruction, scope, guard, rest in self._unresolved:
            instruction.guard = self._operand(guard, scope) if guard else None
            instruction.operands = tuple(self._operand(x, scope) for x in _OPERAND.findall(rest))
        self._unresolved.clear()

    @functools.cached_property
    def constants(self) -> frozenset[str]:
        """The registers that only ever hold one literal."""
        writers: dict[str, list[Instruction]] = {}
        for instruction in self.instructions:
            for register in registers_in(instruction.operands[:1]):
                writers.setdefault(register, []).append(instruction)
        found: set[str] = set()
        for register, (first, *others) in writers.items():
            sources = set(registers_in(first.operands[1:]))
            if not others and first.name in ("mov", "cvt") and sources <= found:
                found.add(register)
        return frozenset(found)

    def _scope(self, outer: _Scope | None) -> _Scope:
        self._scopes += 1
        return _Scope(outer, self._scopes)

    def _declare_module(self) -> None:
        for name in re.findall(r"\.extern \.shared .* (\w+)\[\]", self._text):
            self._module.names[name] = 0
        for bits, name, count, values in _TABLE.findall(self._text):
            table = allocate(int(count or 1) * int(bits) // 8, 0)
            numbers = [int(each) % (1 << int(bits)) for each in values.split(",") if each]
            table.view(f"u{int(bits) // 8}")[: len(numbers)] = np.array(numbers, np.uint64)
            self.tables.append(table)
            self._module.names[name] = table.ctypes.data

    def _read_function(
        self, header: re.Match[str], parameters: dict[str, Operand], callers: tuple[str, ...]
    ) -> None:
        top = scope = self._scope(self._module)
        top.names |= parameters
        position, where, label = header.end(), None, ""
        while scope is not self._module:
            found = _STATEMENT.match(self._text, position)
            if found is None:
                raise UnknownInstruction(f"the PTX of {header[3]} does not end")
            position = found.end()
            brace, new_label, file, line, column, statement = found.groups()
            if brace:
                scope = self._scope(scope) if brace == "{" else scope.outer or scope
            elif new_label:
                label = new_label
                scope.names[label] = len(self.instructions)
            elif file:
                where = SourceLine(self._files.get(file, ""), int(line), int(column))
            elif statement.startswith(".branchtargets"):
                scope.names[label] = tuple(re.findall(r"[\w$]+", statement)[1:])
            elif statement.startswith("."):
                self._declare(" ".join(statement.split()), scope)
            elif statement:
                self._read_instruction(statement, where, scope, (*callers, header[3]))
        top.names["ret"] = len(self.instructions)

    def _declare(self, statement: str, scope: _Scope) -> None:
        declared = re.match(r"\.reg ?\.(\w+) (.*)", statement)
        if declared and _TYPE.fullmatch(declared[1]) and bits_of(declared[1]) <= 64:
            for name in declared[2].replace(" ", "").split(","):
                if "<" in name:
                    scope.families[name.partition("<")[0]] = bits_of(declared[1])
                else:
                    register = scope.names[name] = f"{name}@{scope.number}"
                    self.widths[register] = bits_of(declared[1])
        elif statement.startswith((".local", ".param")):
            name, size = _name_and_size(statement)
            scope.names[name] = self.local_bytes
            self.local_bytes += -(-size // 16) * 16
        elif not statement.startswith(".pragma"):
            raise UnknownInstruction(f"the directive '{statement}' is not emulated")

    def _read_instruction(
        self, statement: str, where: SourceLine | None, scope: _Scope, callers: tuple[str, ...]
    ) -> None:
        text = " ".join(statement.split())
        parsed = _INSTRUCTION.fullmatch(text)
        guard, opcode, rest = parsed.groups() if parsed else (None, text, "")
        if opcode in ("call", "call.uni") and guard is None:
            (callee,) = (each for each in _OPERAND.findall(rest) if each[0] != "(")
            if (header := self._functions.get(callee.strip())) and header[3] not in callers:
                formal = _parameters(f"{header[2] or ''},{header[4]}")  # Results come first.
                actual = re.findall(r"[\w$]+", "".join(re.findall(r"\([^)]*\)", rest)))
                bound = {a: self._operand(b, scope) for a, b in zip(formal, actual, strict=True)}
                self._read_function(header, bound, callers)
                return
            opcode, rest = "trap" if callee.strip() == "__assertfail" else opcode, ""
        elif opcode in ("ret", "ret.uni"):
            opcode, rest = "bra", "ret"
        self.instructions.append(instruction := Instruction(text, where, opcode))
        self._unresolved.append((instruction, scope, guard, rest))

    def _operand(self, text: str, scope: _Scope) -> Operand:
        text = text.strip()
        if text[0] == "{":
            return tuple(self._operand(part, scope) for part in text[1:-1].split(","))
        if text[0] == "[":
            place, _, coordinates = text[1:-1].partition(",")
            base, _, rest = place.partition("+")
            box = self._operand(coordinates, scope) if coordinates else ()
            if not isinstance(offset := _literal(rest.replace(" ", "") or "0"), int):
                return Address(place)
            return Address(self._operand(base, scope), offset, parts_of(box))
        if re.fullmatch(rf"{_NAME} ?\| ?{_NAME}", text):
            return tuple(self._operand(part, scope) for part in text.split("|"))
        if text[0] == "!":
            return Negated(str(self._operand(text[1:], scope)))
        return _literal(text) if text[0] in "-.0123456789" else self._look_up(text, scope)

    def _look_up(self, name: str, inner: _Scope) -> Operand:
        """What a name stands for. One that is not declared stays, and may be a special register."""
        scope: _Scope | None = inner
        while scope is not None:
            if (found := scope.names.get(name)) is not None:
                if isinstance(found, tuple):
                    return tuple(self._look_up(str(label), inner) for label in found)
                return found
            if bits := scope.families.get(name.rstrip("0123456789")):
                register = scope.names[name] = f"{name}@{scope.number}"
                self.widths[register] = bits
                return register
            scope = scope.outer
        return name


def _parameters(text: str) -> dict[str, int]:
    """The bytes of each parameter in a list of declarations."""
    return dict(_name_and_size(each.strip()) for each in text.split(",") if each.strip())


def _name_and_size(declaration: str) -> tuple[str, int]:
    found = _VARIABLE.match(declaration)
    if found is None:
        raise UnknownInstruction(f"the declaration '{declaration}' is not emulated")
    return found[2], int(found[1]) // 8 * int(found[3] or 1)


def _literal(text: str) -> Operand:
    """A number. Other text is returned as it is, and refused only if its instruction runs."""
    if re.fullmatch(r"0[fF][\da-fA-F]{8}|0[dD][\da-fA-F]{16}", text):
        return FloatLiteral(int(text[2:], 16), 4 * len(text[2:]))
    if re.fullmatch(r"-?0[0-7]+U?", text):
        return int(text.rstrip("U"), 8)
    if re.fullmatch(r"-?(0[xX][\da-fA-F]+|0[bB][01]+|0|[1-9]\d*)U?", text):
        return int(text.rstrip("U"), 0)
    if re.fullmatch(r"-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text):
        return FloatLiteral(int.from_bytes(struct.pack("<d", float(text)), "little"), 64)
    return text

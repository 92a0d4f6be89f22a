"""Reads assembly text into lines of code, symbols, constant data and the kernel's description."""

from __future__ import annotations

import codecs
import posixpath
import re
from dataclasses import dataclass

import numpy as np

from opt_fuse.runtime.emulator.errors import EmulationError, UnknownInstruction
from opt_fuse.runtime.emulator.memory import allocate
from opt_fuse.support.errors import SourceLine

CODE_ADDRESS = 1 << 56
"""The address that the code is given. No buffer of this process can lie there."""
INSTRUCTION_BYTES = 8
"""Taken for every instruction: only relocations depend on a size, and theirs have 8 bytes."""

_DATA_BYTES = {".byte": 1, ".short": 2, ".long": 4, ".quad": 8}
_LABEL = re.compile(r'("[^"]+"|[\w.$]+):\s*')
_UNCOMMENTED = re.compile(r'(?:[^;"]|"(?:[^"\\]|\\.)*")*')


@dataclass(frozen=True)
class Line:
    text: str
    where: SourceLine | None


@dataclass(frozen=True)
class Argument:
    offset: int
    size: int
    kind: str

    @property
    def is_hidden(self) -> bool:
        return self.kind.startswith("hidden_")


class Listing:
    def __init__(self, assembly: str) -> None:
        target = re.search(r'\.amdgcn_target\s+"[^"]*?(gfx\w+)', assembly)
        if not target or target[1] != "gfx942":
            named = target[1] if target else "an unnamed GPU"
            raise UnknownInstruction(f"AMDGCN for {named} is not emulated, only for gfx942")
        self.lines: list[Line] = []
        self.labels: dict[str, int] = {}
        """The index of the line that follows each label in the code."""
        self._directives: dict[str, str] = {}
        self._objects: dict[str, int] = {}
        self._data = bytearray()
        self._files: dict[str, str] = {}
        self._where: SourceLine | None = None
        self._section = ".text"

        code, _, self._metadata = assembly.partition(".amdgpu_metadata")
        for line in code.splitlines():
            self._read_line(line.strip())
        self.constants = allocate(len(self._data))
        self.constants[:] = np.frombuffer(self._data, np.uint8)
        self.name = self._directives.get("kernel", "").strip('"')
        if self.name not in self.labels:
            raise EmulationError("the assembly has no kernel")
        self.arguments = [
            Argument(int(offset), int(size), kind)
            for offset, size, kind in re.findall(
                r"\.offset:\s*(\d+)\s+\.size:\s*(\d+)\s+\.value_kind:\s*(\w+)", self._metadata
            )
        ]

    def directive(self, name: str, default: int = 0) -> int:
        """The value of `.amdhsa_<name>`, a field of the kernel's descriptor."""
        text = self._directives.get(name, str(int(default)))
        if text.isdigit():
            return int(text)
        raise UnknownInstruction(f"the directive '.amdhsa_{name} {text}' is not emulated")

    def metadata(self, name: str) -> int:
        found = re.search(rf"\.{name}:\s*(\d+)", self._metadata)
        return int(found[1]) if found else 0

    def address(self, symbol: str) -> int:
        symbol = symbol.strip('"')
        if symbol in self.labels:
            return code_address(self.labels[symbol])
        if symbol in self._objects:
            return int(self.constants.ctypes.data) + self._objects[symbol]
        raise UnknownInstruction(f"the symbol {symbol} is not defined")

    def _read_line(self, line: str) -> None:
        is_code = self._section.startswith(".text")
        if not (is_code or self._section.startswith(".rodata") or line.startswith((".se", ".te"))):
            return
        if ";" in line and (kept := _UNCOMMENTED.match(line)):
            line = kept[0].rstrip()
        if label := _LABEL.match(line):
            symbols = self.labels if is_code else self._objects
            symbols[label[1].strip('"')] = len(self.lines if is_code else self._data)
            line = line[label.end() :]
        if line.startswith("."):
            name, *rest = line.split(None, 1)
            self._read_directive(name, "".join(rest))
        elif line and is_code:
            self.lines.append(Line(line, self._where))

    def _read_directive(self, name: str, rest: str) -> None:
        if name == ".loc":
            file, line, column = rest.split()[:3]
            if int(line):
                self._where = SourceLine(self._files.get(file, ""), int(line), int(column))
        elif name == ".file":
            self._files[rest.split()[0]] = posixpath.join("", *re.findall(r'"([^"]*)"', rest))
        elif name in (".text", ".section"):
            self._section = rest or name
        elif name.startswith(".amdhsa_"):
            self._directives[name.removeprefix(".amdhsa_")] = rest
        elif self._section.startswith(".rodata"):
            self._data += self._constant(name, rest)
        elif name in _DATA_BYTES:
            self.lines.append(Line(f"{name} {rest}", self._where))  # An instruction, as its bits.

    def _constant(self, name: str, rest: str) -> bytes:
        if size := _DATA_BYTES.get(name):
            if not re.fullmatch(r"-?\d\w*", rest):
                raise UnknownInstruction(f"the constant '{name} {rest}' is not emulated")
            return (int(rest, 0) % (1 << 8 * size)).to_bytes(size, "little")
        if name in (".ascii", ".asciz"):
            text = codecs.decode(rest[1:-1], "unicode_escape")
            return text.encode("latin-1") + bytes(name == ".asciz")
        if name == ".zero":
            count, _, fill = rest.partition(",")
            return bytes([int(fill or 0)]) * int(count)
        if name == ".p2align":
            return bytes(-len(self._data) % (1 << int(rest.split(",")[0])))
        return b""


def code_address(index: int) -> int:
    return CODE_ADDRESS + INSTRUCTION_BYTES * index

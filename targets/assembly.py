"""Reads compiled kernels: their SASS or AMDGCN instructions, loops, registers and spills."""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_SASS_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?\w+\s+)?([A-Z][\w.]*)\s*([^;]*);")
_AMDGCN_LINE = re.compile(r"^(?:(\.L\w+):|\t([a-z]\w+)[ \t]*([^;\n]*))", re.MULTILINE)
_MATRIX = re.compile(r"[HIQD]G?MMA|UTC\w*MMA|v_mfma|v_wmma|v_smfmac")
_GLOBAL_LOAD = re.compile(r"LDG\b|LDGSTS|UTMALDG|(global|buffer|flat)_load")
_WIDE = re.compile(r"\.128|UTMALDG|dwordx4|b128")


@dataclass(frozen=True)
class Instruction:
    opcode: str
    """With its modifiers, as in `LDG.E.128`."""
    operands: str

    @property
    def is_matrix(self) -> bool:
        return bool(_MATRIX.match(self.opcode))

    @property
    def is_global_load(self) -> bool:
        return bool(_GLOBAL_LOAD.match(self.opcode))

    @property
    def is_wide_load(self) -> bool:
        """Whether it reads at least 128 bits of global memory for each thread."""
        return self.is_global_load and bool(_WIDE.search(self.opcode))


@dataclass(frozen=True)
class Listing:
    """A kernel's instructions in order, without the padding after its end."""

    instructions: tuple[Instruction, ...]
    loops: tuple[range, ...]
    """The positions that each loop spans, by its start. Spinning on a barrier is no loop."""

    def body(self, loop: range) -> tuple[Instruction, ...]:
        return self.instructions[loop.start : loop.stop]

    @property
    def matrix_loops(self) -> list[range]:
        return [loop for loop in self.loops if any(item.is_matrix for item in self.body(loop))]

    def executed(
        self, trips: Sequence[int], counts: Callable[[Instruction], bool] = lambda _: True
    ) -> int:
        """How many instructions a warp runs, given each loop's trips, if no branch skips any."""
        weights = [1] * len(self.instructions)
        for loop, count in zip(self.loops, trips, strict=True):
            for position in loop:
                weights[position] *= count
        pairs = zip(self.instructions, weights, strict=True)
        return sum(weight for instruction, weight in pairs if counts(instruction))


def listing(asm: Mapping[str, Any]) -> Listing:
    """The instructions of a compiled kernel, from Triton's `asm`."""
    if "amdgcn" in asm:
        return parse_amdgcn(asm["amdgcn"])
    return parse_sass(_cuobjdump(asm["cubin"], "-sass"))


def parse_sass(text: str) -> Listing:
    rows = _SASS_LINE.findall(text)
    # Past the last exit lie a branch to itself, padding, and rarely taken slow paths.
    while rows and rows[-1][2] != "EXIT":
        rows.pop()
    labels = {f"0x{int(row[0], 16):x}": position for position, row in enumerate(rows)}
    instructions = tuple(Instruction(opcode, operands.strip()) for _, _, opcode, operands in rows)
    return Listing(instructions, tuple(_loops(instructions, labels, "BRA")))


def parse_amdgcn(text: str) -> Listing:
    instructions: list[Instruction] = []
    labels: dict[str, int] = {}
    for label, opcode, operands in _AMDGCN_LINE.findall(text.partition(".Lfunc_end")[0]):
        if label:
            labels[label] = len(instructions)
        else:
            instructions.append(Instruction(opcode, operands.strip()))
    return Listing(
        tuple(instructions), tuple(_loops(instructions, labels, ("s_cbranch", "s_branch")))
    )


def _loops(
    instructions: Sequence[Instruction], labels: Mapping[str, int], branch: str | tuple[str, ...]
) -> Iterator[range]:
    ends: dict[int, int] = {}
    for position, instruction in enumerate(instructions):
        if instruction.opcode.startswith(branch):
            start = labels.get(instruction.operands.rpartition(" ")[2], position)
            spins = position - start < 4 and instructions[start].opcode.startswith("SYNCS")
            if start < position and not spins:
                ends[start] = position + 1
    return (range(start, ends[start]) for start in sorted(ends))


def registers_and_spills(asm: Mapping[str, Any]) -> tuple[int, int]:
    """A thread's registers, and its bytes of stack, less the arrays that its code declares."""
    if "amdgcn" in asm:
        text, keys = asm["amdgcn"], (r"\.vgpr_count:", r"\.private_segment_fixed_size:")
    else:
        text, keys = _cuobjdump(asm["cubin"], "--dump-resource-usage"), ("REG:", "STACK:")
    registers, stack = (max(map(int, re.findall(rf"{key}\s*(\d+)", text))) for key in keys)
    # libdevice's `sin` has one, for arguments that it seldom sees.
    declared = sum(map(int, re.findall(r"__local_depot\d+\[(\d+)\]", asm.get("ptx", ""))))
    return registers, max(0, stack - (declared + 7) // 8 * 8)


def _cuobjdump(cubin: bytes, option: str) -> str:
    from opt_fuse.targets.triton_internals import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

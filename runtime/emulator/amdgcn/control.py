"""Branches, calls, barriers, waits and the MODE register."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable

import numpy as np

from opt_fuse.runtime.emulator.amdgcn.formats import U32, Mode
from opt_fuse.runtime.emulator.amdgcn.instruction import Decoder, Instruction, integer
from opt_fuse.runtime.emulator.amdgcn.listing import CODE_ADDRESS, INSTRUCTION_BYTES, code_address
from opt_fuse.runtime.emulator.amdgcn.waves import EXEC, SCC, VCC, Action, Waves
from opt_fuse.runtime.emulator.errors import StrayAccess, Trap, UnknownInstruction
from opt_fuse.runtime.emulator.floats import Array

_CONDITIONS: dict[str, Callable[[Waves], Array]] = {
    "s_branch": lambda waves: waves.active,
    "s_cbranch_scc0": lambda waves: waves.read(SCC) == 0,
    "s_cbranch_scc1": lambda waves: waves.read(SCC) != 0,
    "s_cbranch_vccz": lambda waves: waves.read_pair(VCC) == 0,
    "s_cbranch_vccnz": lambda waves: waves.read_pair(VCC) != 0,
    "s_cbranch_execz": lambda waves: waves.read_pair(EXEC) == 0,
    "s_cbranch_execnz": lambda waves: waves.read_pair(EXEC) != 0,
}
_NO_EFFECT = ("s_nop", "v_nop", "s_setprio", "s_sleep", "s_wakeup", "s_icache_inv", "s_dcache_inv")


def _branch(instruction: Instruction) -> Action:
    instruction.expect(1)
    label, is_taken = instruction.operands[0], _CONDITIONS[instruction.opcode]
    if (target := instruction.listing.labels.get(label)) is None:
        raise UnknownInstruction(f"the label {label} is not defined")
    return lambda waves: np.where(is_taken(waves)[:, 0], target, instruction.index + 1)


def _use_pc(saves: bool, jumps: bool, instruction: Instruction) -> Action:
    instruction.expect(saves + jumps)
    saved, source = instruction.sgpr(0, 2), instruction.sgpr(-1, 2)
    following = np.full((1, 1), code_address(instruction.index + 1), np.uint64)

    def run(waves: Waves) -> Array | None:
        targets = None
        if jumps:
            offsets = waves.read_pair(source)[:, 0].astype(np.int64) - CODE_ADDRESS
            targets, rest = np.divmod(offsets, INSTRUCTION_BYTES)
            is_code = (rest == 0) & (targets >= 0) & (targets < len(instruction.listing.lines))
            if (~is_code & waves.active[:, 0]).any():
                raise StrayAccess("it jumps to an address that holds no instruction")
        if saves:
            waves.write_bits(saved, following)
        return targets

    return run


def _end(instruction: Instruction) -> Action:
    def run(waves: Waves) -> int:
        waves.has_ended |= waves.active[:, 0]
        return instruction.index

    return run


def _barrier(instruction: Instruction) -> Action:
    def run(waves: Waves) -> int:
        waves.at_barrier |= waves.active[:, 0]
        return instruction.index + 1

    return run


def _trap(waves: Waves) -> None:
    raise Trap("the kernel stopped itself")


def _wait(instruction: Instruction) -> Action:
    instruction.modifiers.clear()
    counts: dict[str, int] = {}
    for word in instruction.words:
        if found := re.fullmatch(r"(vmcnt|lgkmcnt|expcnt)\((\d+)\)", word):
            counts[found[1]] = int(found[2])
        elif word != "&":
            packed = integer(word)
            counts = {"vmcnt": packed & 15 | packed >> 10 & 48, "lgkmcnt": packed >> 8 & 15}

    def run(waves: Waves) -> None:
        for counter, left in counts.items():
            waves.counters.wait(counter, left, waves.active)

    return run


def _mode_field(text: str) -> tuple[int, int]:
    """The offset and the mask of the bits that `hwreg(...)` names."""
    found = re.fullmatch(r"hwreg\((?:HW_REG_MODE|1)(?:,\s*(\d+),\s*(\d+))?\)", text)
    if not found:
        raise UnknownInstruction(f"the register {text} is not emulated")
    offset = int(found[1] or 0)
    return offset, (1 << int(found[2] or 32)) - 1 << offset


def _set_mode(instruction: Instruction) -> Action:
    instruction.expect(2)
    (offset, mask), source = _mode_field(instruction.operands[0]), instruction.source(1, U32)

    def run(waves: Waves) -> int:
        changed = waves.modes & ~mask | source(waves)[:, 0].astype(np.int64) << offset & mask
        waves.modes = np.where(waves.active[:, 0], changed, waves.modes)
        if unknown := int(np.bitwise_or.reduce(waves.modes)) & ~Mode.KNOWN_BITS:
            raise UnknownInstruction(f"the bits {unknown:#x} of MODE are not emulated")
        return instruction.index + 1

    return run


def _get_mode(instruction: Instruction) -> Action:
    instruction.expect(2)
    (offset, mask), result = _mode_field(instruction.operands[1]), instruction.sgpr(0)
    return lambda waves: waves.write(result, U32.of((waves.modes[:, None] & mask) >> offset))


DECODERS: dict[str, Decoder] = {
    **dict.fromkeys(_CONDITIONS, _branch),
    **dict.fromkeys(_NO_EFFECT, lambda instruction: lambda waves: None),
    "s_getpc_b64": functools.partial(_use_pc, True, False),
    "s_setpc_b64": functools.partial(_use_pc, False, True),
    "s_swappc_b64": functools.partial(_use_pc, True, True),
    "s_endpgm": _end,
    "s_barrier": _barrier,
    "s_trap": lambda instruction: _trap,
    "s_waitcnt": _wait,
    "s_setreg_b32": _set_mode,
    "s_setreg_imm32_b32": _set_mode,
    "s_getreg_b32": _get_mode,
}

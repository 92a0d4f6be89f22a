"""Instructions and modifiers that move values between the lanes of a wave."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from opt_fuse.runtime.emulator.amdgcn.formats import U32
from opt_fuse.runtime.emulator.amdgcn.instruction import Decoder, Instruction, integer
from opt_fuse.runtime.emulator.amdgcn.waves import LANE_IDS, LANES, Action, Waves
from opt_fuse.runtime.emulator.errors import UnknownInstruction
from opt_fuse.runtime.emulator.floats import Array

_ROW, _PLACE = LANE_IDS & ~15, LANE_IDS & 15
_NONE = -1

_DPP_SOURCES: dict[str, Callable[[int], Array]] = {
    "row_shl": lambda count: np.where(_PLACE + count < 16, LANE_IDS + count, _NONE),
    "row_shr": lambda count: np.where(count <= _PLACE, LANE_IDS - count, _NONE),
    "row_ror": lambda count: _ROW + (_PLACE - count) % 16,
    "wave_shl": lambda _: np.where(LANE_IDS < 63, LANE_IDS + 1, _NONE),
    "wave_shr": lambda _: LANE_IDS - 1,
    "wave_rol": lambda _: (LANE_IDS + 1) % LANES,
    "wave_ror": lambda _: (LANE_IDS - 1) % LANES,
    "row_mirror": lambda _: LANE_IDS ^ 15,
    "row_half_mirror": lambda _: LANE_IDS ^ 7,
    "row_bcast": lambda last: np.where(last < LANE_IDS, (LANE_IDS & ~last) - 1, LANE_IDS),
    "row_newbcast": lambda place: _ROW + place,
}


def _within_quads(picks: list[int]) -> Array:
    sources: Array = (LANE_IDS & ~3) + np.tile(picks, LANES // 4)
    return sources


@dataclass(frozen=True, eq=False)
class Dpp:
    """Data-parallel primitives: an instruction takes its first source from another lane."""

    sources: Array
    is_written: Array
    reads_zero: bool
    """What a lane does whose source is missing or disabled. Otherwise it is not written."""

    @staticmethod
    def take(instruction: Instruction) -> Dpp | None:
        if "quad_perm" in instruction.modifiers:
            sources = _within_quads(instruction.numbers("quad_perm", 4))
        elif name := next((each for each in instruction.modifiers if each in _DPP_SOURCES), None):
            sources = _DPP_SOURCES[name](integer(instruction.modifiers.pop(name) or "0"))
        else:
            return None
        rows, banks = instruction.number("row_mask", 15), instruction.number("bank_mask", 15)
        is_written = (rows >> LANE_IDS // 16) & (banks >> _PLACE // 4) & 1 == 1
        # For the sake of old code, the assembler sets the bit for `bound_ctrl:0` too.
        return Dpp(sources, is_written, instruction.flag("bound_ctrl"))

    def move(self, waves: Waves, values: Array) -> tuple[Array, Array]:
        """Each lane's source, and the lanes that are written."""
        is_valid = waves.lanes.take(self.sources, axis=1) & (self.sources != _NONE)
        moved = np.broadcast_to(values, waves.shape).take(self.sources, axis=1) * is_valid
        return moved, waves.lanes & self.is_written & (is_valid | self.reads_zero)


def _pick(waves: Waves, values: Array, lanes: Array) -> Array:
    return np.take_along_axis(np.broadcast_to(values, waves.shape), lanes % LANES, axis=1)


def _read_lane(instruction: Instruction) -> Action:
    instruction.expect(3)
    result, source = instruction.sgpr(0), instruction.source(1, U32)
    lane = instruction.source(2, U32)
    return lambda waves: waves.write(result, _pick(waves, source(waves), lane(waves)))


def _read_first_lane(instruction: Instruction) -> Action:
    instruction.expect(2)
    result, source = instruction.sgpr(0), instruction.source(1, U32)

    def run(waves: Waves) -> None:
        waves.write(result, _pick(waves, source(waves), waves.lanes.argmax(axis=1)[:, None]))

    return run


def _write_lane(instruction: Instruction) -> Action:
    instruction.expect(3)
    result, source = instruction.vgpr(0), instruction.source(1, U32)
    lane = instruction.source(2, U32)

    def run(waves: Waves) -> None:
        waves.write(result, source(waves), waves.active & (lane(waves) % LANES == LANE_IDS))

    return run


def _swap(instruction: Instruction) -> Action:
    instruction.expect(2)
    registers = [instruction.vgpr(position) for position in (0, 1)]

    def run(waves: Waves) -> None:
        for register, value in zip(registers[::-1], list(map(waves.read, registers)), strict=True):
            waves.write(register, value)

    return run


def _permute(pulls: bool, instruction: Instruction) -> Action:
    instruction.expect(3)
    result, offset = instruction.vgpr(0), instruction.number("offset")
    address, source = instruction.source(1, U32), instruction.source(2, U32)

    def run(waves: Waves) -> None:
        others, lanes = (address(waves) + offset) // 4 % LANES, waves.lanes
        if pulls:
            moved = _pick(waves, source(waves) * lanes, others)
        else:
            moved = np.zeros(waves.shape, np.uint32)
            places = waves.gather(waves.numbers * LANES + others, lanes)
            moved.put(places, waves.gather(source(waves), lanes))  # The last lane wins.
        waves.deliver("lds", result, [moved])

    return run


def _swizzle_sources(text: str) -> Array:
    if not (found := re.fullmatch(r"swizzle\((\w+),(.*)\)", text)):
        code = integer(text)
        if code < 0x8000:
            return (LANE_IDS & (32 | code & 31) | code >> 5 & 31) ^ code >> 10
        if code < 0x8100:
            return _within_quads([code >> shift & 3 for shift in (0, 2, 4, 6)])
    elif found[1] == "BITMASK_PERM":
        sources = LANE_IDS & 32
        for bit, rule in enumerate(reversed(found[2].strip('" '))):
            choices = {"0": LANE_IDS * 0, "1": LANE_IDS | -1, "p": LANE_IDS, "i": ~LANE_IDS}
            sources = sources | choices[rule] & 1 << bit
        return sources
    else:
        numbers = [integer(each.strip()) for each in found[2].split(",")]
        patterns: dict[str, Callable[[], Array]] = {
            "QUAD_PERM": lambda: _within_quads(numbers),
            "SWAP": lambda: LANE_IDS ^ numbers[0],
            "REVERSE": lambda: LANE_IDS ^ numbers[0] - 1,
            "BROADCAST": lambda: LANE_IDS & -numbers[0] | numbers[1],
        }
        if found[1] in patterns:
            return patterns[found[1]]()
    raise UnknownInstruction(f"the pattern {text} is not emulated")


def _swizzle(instruction: Instruction) -> Action:
    instruction.expect(2)
    result, source = instruction.vgpr(0), instruction.source(1, U32)
    sources = _swizzle_sources(instruction.modifiers.pop("offset", "0"))
    return lambda waves: waves.deliver("lds", result, [(source(waves) * waves.lanes)[:, sources]])


DECODERS: dict[str, Decoder] = {
    "v_readlane_b32": _read_lane,
    "v_readfirstlane_b32": _read_first_lane,
    "v_writelane_b32": _write_lane,
    "v_swap_b32": _swap,
    "ds_bpermute_b32": functools.partial(_permute, True),
    "ds_permute_b32": functools.partial(_permute, False),
    "ds_swizzle_b32": _swizzle,
}

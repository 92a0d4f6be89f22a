"""Instructions that move data between the lanes of a warp."""

from __future__ import annotations

import numpy as np

from opt_fuse.runtime.emulator.bits import BINARY
from opt_fuse.runtime.emulator.floats import Array
from opt_fuse.runtime.emulator.memory import JUNK
from opt_fuse.runtime.emulator.ptx.syntax import Instruction, Operand, parts_of
from opt_fuse.runtime.emulator.ptx.table import instruction
from opt_fuse.runtime.emulator.ptx.threads import WARP, Threads

_LANES = np.arange(WARP, dtype=np.uint32)


def _by_warp(threads: Threads, value: Array) -> Array:
    """Programs × warps × lanes."""
    return np.broadcast_to(value, (len(value), threads.shape[1])).reshape(len(value), -1, WARP)


def _flat(value: Array) -> Array:
    return value.reshape(len(value), -1)


def _ballot(threads: Threads, chosen: Array) -> Array:
    """For each thread, a bit for each active lane of its warp that is chosen."""
    chosen = chosen if threads.mask is None else chosen & threads.mask
    bits = (_by_warp(threads, chosen) << _LANES).sum(axis=2, dtype=np.uint32)
    return np.repeat(bits, WARP, axis=1)


def _members(threads: Threads, operand: Operand) -> Array:
    return _ballot(threads, threads.bits(1, 1)) & threads.bits(operand, 32)


@instruction("shfl.sync", "b32", "up down bfly idx", together=WARP)
def _shuffle(threads: Threads, op: Instruction) -> None:
    results, source, distance, limits, members = op.operands
    lane = threads.integers("%laneid", "s32")
    b, c = threads.integers(distance, "s32") & 31, threads.integers(limits, "s32")
    segment = c >> 8 & 31
    edge = lane & segment | c & 31 & ~segment
    (mode,) = op.modifiers - {"sync"}
    wanted = {
        "up": lane - b,
        "down": lane + b,
        "bfly": lane ^ b,
        "idx": lane & segment | b & ~segment,
    }
    is_valid = wanted[mode] >= edge if mode == "up" else wanted[mode] <= edge
    origin = np.where(is_valid, wanted[mode], lane)
    value = _by_warp(threads, threads.bits(source, 32))
    moved = _flat(np.take_along_axis(value, _by_warp(threads, origin), axis=2))
    takes_part = _members(threads, members) >> origin & 1
    if not takes_part.all():
        moved = np.where(takes_part, moved, JUNK * 0x01010101)
    for result, each in zip(parts_of(results), (moved, is_valid), strict=False):
        threads.put(result, each)


@instruction("vote.sync", "pred|b32", "all any uni ballot", together=WARP)
def _vote(threads: Threads, op: Instruction) -> None:
    members = _members(threads, op.operands[2])
    votes = _ballot(threads, threads.bits(op.operands[1], 1)) & members
    (mode,) = op.modifiers - {"sync"}
    outcomes = {"ballot": votes, "all": votes == members, "any": votes != 0}
    threads.put(op.operands[0], outcomes.get(mode, (votes == members) | (votes == 0)))


@instruction("redux.sync", "[bsu]32", "add min max and or xor", together=WARP)
def _reduce(threads: Threads, op: Instruction) -> None:
    (name,) = op.modifiers - {"sync"}
    values = _by_warp(threads, threads.integers(op.operands[1], op.types[0]))
    members = _by_warp(threads, _members(threads, op.operands[2]))
    total = values
    for lane in range(WARP):
        joins = (members >> lane & 1 == 1) & (lane != _LANES)
        total = np.where(joins, BINARY[name](total, values[:, :, lane, None]), total)
    threads.put(op.operands[0], _flat(total))


@instruction("elect.sync", together=WARP)
def _elect(threads: Threads, op: Instruction) -> None:
    members = _members(threads, op.operands[1])
    first = np.bitwise_count((members & -members) - 1)
    lane, is_elected = parts_of(op.operands[0])
    threads.put(lane, first)
    threads.put(is_elected, first == threads.bits("%laneid", 32))


@instruction("activemask", "b32")
def _active_mask(threads: Threads, op: Instruction) -> None:
    threads.put(op.operands[0], _members(threads, -1))


@instruction("bar.warp.sync", together=WARP)
def _synchronize(threads: Threads, op: Instruction) -> None:
    """The scheduler has gathered the warp, and its lanes see each other's accesses anyway."""

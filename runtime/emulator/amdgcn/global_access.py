"""Loads, stores and atomic operations on global memory, and on each lane's scratch memory."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from opt_fuse.runtime.emulator.amdgcn import transfers
from opt_fuse.runtime.emulator.amdgcn.formats import U32, U64
from opt_fuse.runtime.emulator.amdgcn.instruction import Decoder, Instruction, Reader
from opt_fuse.runtime.emulator.amdgcn.transfers import Atomic, Width
from opt_fuse.runtime.emulator.amdgcn.waves import LANE_IDS, LANES, Action, Waves
from opt_fuse.runtime.emulator.errors import StrayAccess, StrayLoad, Trap, UnknownInstruction
from opt_fuse.runtime.emulator.floats import Array

HOST_CALL_ADDRESS = 1 << 57
"""What a kernel gets for the buffer through which it prints. Using it stops the kernel."""

_WORDS = {"dword": Width(4), **{f"dwordx{count}": Width(4 * count) for count in (2, 3, 4)}}
_LOADS = {
    **_WORDS,
    **{
        f"{sign}byte{suffix}": Width(1, sign == "s", half)
        for sign in "us"
        for suffix, half in (("", None), ("_d16", 0), ("_d16_hi", 1))
    },
    **{"ushort": Width(2), "sshort": Width(2, True)},
    **{"short_d16": Width(2, half=0), "short_d16_hi": Width(2, half=1)},
}
_STORES = {
    **_WORDS,
    **{"byte": Width(1), "byte_d16_hi": Width(1, half=1)},
    **{"short": Width(2), "short_d16_hi": Width(2, half=1)},
}
_ATOMICS = {
    **transfers.FLOAT_ATOMICS,
    **transfers.integer_atomics(4),
    **{f"{name}_x2": atomic for name, atomic in transfers.integer_atomics(8).items()},
}

_Locator = Callable[[Waves], tuple[Array, Array | None]]
"""Gives each lane's address, and for a buffer how many bytes from there on are in range."""


def _optional(instruction: Instruction, position: int) -> Reader:
    if instruction.operands[position] == "off":
        return lambda waves: np.zeros((1, 1), np.uint32)
    return instruction.source(position, U32)


def _buffer_locator(instruction: Instruction) -> _Locator:
    if instruction.flag("offen") == (instruction.operands[1] == "off"):
        raise UnknownInstruction("only offen is emulated for the vector operand of a buffer")
    vector, constant = _optional(instruction, 1), instruction.number("offset")
    descriptor, scalar = instruction.sgpr(2, 4), instruction.source(3, U32)

    def locate(waves: Waves) -> tuple[Array, Array]:
        words = [waves.read(descriptor + index) for index in range(4)]
        if ((words[1] >> 31 | words[3] >> 23 & 1) * waves.active).any():
            raise UnknownInstruction("a buffer that is swizzled or indexed by lane is not emulated")
        base = waves.read_pair(descriptor).view(np.int64) & (1 << 48) - 1
        offsets = (vector(waves) + constant).astype(np.int64) + scalar(waves)
        return base + offsets, words[2] - offsets

    return locate


def _locator(instruction: Instruction, position: int) -> _Locator:
    """`position` is that of the vector address. A scalar one is the last operand."""
    space = instruction.opcode.partition("_")[0]
    if space == "buffer":
        return _buffer_locator(instruction)
    offset = instruction.number("offset")
    if space == "scratch":
        parts = [_optional(instruction, position), _optional(instruction, -1)]
        return lambda waves: ((parts[0](waves) + parts[1](waves)).view(np.int32) + offset, None)
    if space == "flat" or instruction.operands[-1] == "off":
        address = instruction.source(position, U64)
        return lambda waves: (address(waves).view(np.int64) + offset, None)
    base, vector = instruction.source(-1, U64), instruction.source(position, U32)
    return lambda waves: (base(waves).view(np.int64) + offset + vector(waves), None)


def _expect(instruction: Instruction, values: int) -> bool:
    """Check the number of operands and take the cache flags. True if it bypasses a cache."""
    addresses = {"buffer": 3, "flat": 1}.get(instruction.opcode.partition("_")[0], 2)
    instruction.expect(values + addresses)
    instruction.flag("nt")
    return instruction.flag("sc0") | instruction.flag("sc1")


def _pieces(waves: Waves, locate: _Locator, size: int) -> list[tuple[Array, Array, slice]]:
    """The addresses and lanes of each part of an access. Range is checked word by word."""
    addresses, room = locate(waves)
    if room is None:
        return [(waves.gather(addresses, waves.lanes), waves.lanes, slice(0, size))]
    length = 4 if ((room > 0) & (room <= size - 4)).any() else size
    pieces = []
    for start in range(0, size, length):
        lanes = waves.lanes & (room > start)
        pieces.append((waves.gather(addresses + start, lanes), lanes, slice(start, start + length)))
    return pieces


def _private_bytes(waves: Waves, offsets: Array, size: int) -> tuple[Array, Array]:
    """An index into the scratch memory of the lanes that execute."""
    available = waves.private.shape[1]
    if len(stray := offsets[(offsets < 0) | (offsets > available - size)]):
        raise StrayAccess(f"{size} bytes at {stray[0]} lie outside the {available} of scratch")
    threads = waves.gather(waves.numbers * LANES + LANE_IDS, waves.lanes)
    return threads[:, None], offsets[:, None] + np.arange(size)


def _stop_host_calls(addresses: Array) -> None:
    if len(addresses) and 0 <= addresses[0] - HOST_CALL_ADDRESS < 4096:
        raise Trap("the kernel prints, as tl.device_print and a failing tl.device_assert do")


def _load(width: Width, instruction: Instruction) -> Action:
    polls, is_private = _expect(instruction, 1), instruction.opcode.startswith("scratch")
    result, locate = instruction.vgpr(0, width.registers), _locator(instruction, 1)

    def run(waves: Waves) -> None:
        parts = []
        for addresses, lanes, part in _pieces(waves, locate, width.size):
            size = part.stop - part.start
            if is_private:
                rows = waves.private[_private_bytes(waves, addresses, size)]
            else:
                _stop_host_calls(addresses)
                rows = waves.memory.load(addresses, size, alignment=1)
            if polls:
                waves.memory.note_poll(addresses)
            parts.append(waves.scatter(rows, lanes))
        width.deliver(waves, "vector", result, np.concatenate(parts, axis=2))
        waves.has_polled |= polls

    return run


def _store(width: Width, instruction: Instruction) -> Action:
    _expect(instruction, 1)
    is_private = instruction.opcode.startswith("scratch")
    position = 0 if instruction.opcode.startswith("buffer") else 1
    source, locate = instruction.vgpr(position, width.registers), _locator(instruction, 0)

    def run(waves: Waves) -> None:
        data = width.stored(waves, source)
        for addresses, lanes, part in _pieces(waves, locate, width.size):
            rows = waves.gather(data[..., part], lanes)
            if is_private:
                waves.private[_private_bytes(waves, addresses, width.size)] = rows
            elif len(rows):
                waves.memory.store(addresses, rows, alignment=1)
        waves.counters.issue("vector", waves.active)

    return run


def _atomic(atomic: Atomic, instruction: Instruction) -> Action:
    returns, is_buffer = instruction.flag("sc0"), instruction.opcode.startswith("buffer")
    _expect(instruction, 1 + (returns and not is_buffer))
    width, operands = Width(atomic.size), Width(atomic.size * atomic.operands)
    source = result = instruction.vgpr(0 if is_buffer else returns + 1, operands.registers)
    if returns and not is_buffer:
        result = instruction.vgpr(0, width.registers)
    locate = _locator(instruction, returns)

    def run(waves: Waves) -> None:
        addresses, room = locate(waves)
        lanes = waves.lanes if room is None else waves.lanes & (room > width.size - 4)
        data = waves.gather(operands.stored(waves, source), lanes)
        chosen = waves.gather(addresses, lanes)
        old = waves.memory.update(chosen, width.size, lambda old, at: atomic.combine(old, data[at]))
        if returns:
            width.deliver(waves, "vector", result, waves.scatter(old, lanes))
            waves.has_polled = True
        else:
            waves.counters.issue("vector", waves.active)

    return run


def _cache_control(instruction: Instruction) -> Action:
    if not set(instruction.words) <= {"sc0", "sc1"}:
        raise UnknownInstruction(f"the modifiers {' '.join(instruction.words)} are not emulated")
    instruction.modifiers.clear()
    return lambda waves: waves.counters.issue("vector", waves.active)


def _load_scalars(count: int, instruction: Instruction) -> Action:
    instruction.expect(3)
    result, polls = instruction.sgpr(0, count), instruction.flag("glc")
    base, offset = instruction.source(1, U64), instruction.source(2, U32)
    constant = instruction.number("offset")
    offset_type = np.uint32 if instruction.operands[2][0].isalpha() else np.int32

    def run(waves: Waves) -> None:
        addresses = base(waves).view(np.int64) + offset(waves).view(offset_type) + constant
        chosen = np.broadcast_to(addresses, waves.active.shape)[waves.active]
        _stop_host_calls(chosen)
        if polls:
            waves.memory.note_poll(chosen)
        words = np.zeros((count, waves.count, 1), np.uint32)
        words[:, waves.active] = _load_widened(waves, chosen, 4 * count).view(np.uint32).T
        waves.deliver("scalar", result, list(words))
        waves.has_polled |= polls

    return run


def _load_widened(waves: Waves, addresses: Array, size: int) -> Array:
    """LLVM widens a scalar load up to its alignment, so only its first byte must be in a buffer."""
    memory = waves.memory
    try:
        return memory.load(addresses, size, alignment=4)
    except StrayLoad:
        if (addresses % min(size, 16)).any():
            raise
    memory.load(addresses, 1)
    memory.stray_loads = True
    data = memory.load(addresses, size, alignment=4)
    memory.stray_loads = False
    return data


def _decoders() -> dict[str, Decoder]:
    decoders: dict[str, Decoder] = {"buffer_wbl2": _cache_control, "buffer_inv": _cache_control}
    for space in ("buffer", "global", "flat", "scratch"):
        decoders |= {f"{space}_load_{name}": partial(_load, it) for name, it in _LOADS.items()}
        decoders |= {f"{space}_store_{name}": partial(_store, it) for name, it in _STORES.items()}
    for space in ("buffer", "global", "flat"):
        decoders |= {
            f"{space}_atomic_{name}": partial(_atomic, it) for name, it in _ATOMICS.items()
        }
    decoders["s_load_dword"] = partial(_load_scalars, 1)
    for count in (2, 4, 8, 16):
        decoders[f"s_load_dwordx{count}"] = partial(_load_scalars, count)
    return decoders


DECODERS = _decoders()

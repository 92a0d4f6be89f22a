"""Instructions on the local data share, which is a program's shared memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from opt_fuse.runtime.emulator.amdgcn import transfers
from opt_fuse.runtime.emulator.amdgcn.instruction import Decoder, Instruction
from opt_fuse.runtime.emulator.amdgcn.transfers import Atomic, Width
from opt_fuse.runtime.emulator.amdgcn.waves import Action, Waves
from opt_fuse.runtime.emulator.floats import F32
from opt_fuse.runtime.emulator.shared import Access

_WORDS = {f"b{32 * count}": Width(4 * count) for count in (1, 2, 3, 4)}
_READS = _WORDS | {
    f"{sign}{8 * size}{suffix}": Width(size, sign == "i", half)
    for sign in "ui"
    for size in (1, 2)
    for suffix, half in (("", None), ("_d16", 0), ("_d16_hi", 1))
    if half is None or (sign, size) != ("i", 2)
}
_WRITES = _WORDS | {
    f"b{8 * size}{suffix}": Width(size, half=half)
    for size in (1, 2)
    for suffix, half in (("", None), ("_d16_hi", 1))
}
_ATOMIC_NAMES = {
    **{f"{name}_u": name for name in ("add", "sub", "inc", "dec")},
    **{f"{name}_b": name for name in ("and", "or", "xor")},
    **{"min_i": "smin", "max_i": "smax", "min_u": "umin", "max_u": "umax"},
    **{"wrxchg_b": "swap", "cmpst_b": "cmpswap"},
}


def _locate(waves: Waves, register: int, offset: int, size: int, is_atomic: bool = False) -> Access:
    """Only an atomic access must be aligned. Any other is split into cells that are."""
    lanes = waves.lanes
    addresses = waves.gather(waves.read(register) + offset, lanes).astype(np.int64)
    owners = waves.gather(waves.numbers, lanes)
    width = size if is_atomic else math.gcd(16, size, int(np.bitwise_or.reduce(addresses)))
    if width < size:
        addresses = (addresses[:, None] + np.arange(0, size, width)).ravel()
        owners = owners.repeat(size // width)
    return waves.shared.locate(owners, addresses, width)


def _offsets(instruction: Instruction, stride: int | None) -> Sequence[int]:
    """With a stride, the instruction has two addresses."""
    if stride is None:
        return [instruction.number("offset")]
    return [instruction.number(name) * stride for name in ("offset0", "offset1")]


def _read(width: Width, stride: int | None, instruction: Instruction) -> Action:
    instruction.expect(2)
    offsets = _offsets(instruction, stride)
    whole = width if stride is None else Width(2 * width.size)
    result, address = instruction.vgpr(0, whole.registers), instruction.vgpr(1)

    def run(waves: Waves) -> None:
        accesses = (_locate(waves, address, offset, width.size) for offset in offsets)
        rows = np.hstack([waves.shared.read(each).reshape(-1, width.size) for each in accesses])
        whole.deliver(waves, "lds", result, waves.scatter(rows, waves.lanes))

    return run


def _write(width: Width, stride: int | None, instruction: Instruction) -> Action:
    offsets = _offsets(instruction, stride)
    instruction.expect(1 + len(offsets))
    address = instruction.vgpr(0)
    sources: dict[int, int] = {}
    for position, offset in enumerate(offsets, 1):  # Equal offsets store only the first data.
        sources.setdefault(offset, instruction.vgpr(position, width.registers))

    def run(waves: Waves) -> None:
        for offset, source in sources.items():
            access = _locate(waves, address, offset, width.size)
            rows = waves.gather(width.stored(waves, source), waves.lanes)
            waves.shared.write(access, rows.reshape(-1, access.width))
        waves.counters.issue("lds", waves.active)

    return run


def _atomic(atomic: Atomic, returns: bool, instruction: Instruction) -> Action:
    instruction.expect(returns + 1 + atomic.operands)
    width, offset = Width(atomic.size), instruction.number("offset")
    result = instruction.vgpr(0, width.registers) if returns else None
    address = instruction.vgpr(returns)
    # Read from the end: a compare-and-swap has its operands in the opposite order to `Atomic`'s.
    sources = [instruction.vgpr(-1 - at, width.registers) for at in range(atomic.operands)]

    def run(waves: Waves) -> None:
        access = _locate(waves, address, offset, width.size, is_atomic=True)
        data = np.hstack([waves.gather(width.stored(waves, at), waves.lanes) for at in sources])
        old = waves.shared.update(access, lambda before, at: atomic.combine(before, data[at]))
        if result is None:
            waves.counters.issue("lds", waves.active)
        else:
            width.deliver(waves, "lds", result, waves.scatter(old, waves.lanes))

    return run


def _decoders() -> dict[str, Decoder]:
    decoders: dict[str, Decoder] = {}
    for verb, decode, widths in (("read", _read, _READS), ("write", _write, _WRITES)):
        for name, width in widths.items():
            decoders[f"ds_{verb}_{name}"] = partial(decode, width, None)
        for name in ("b32", "b64"):
            width = widths[name]
            decoders[f"ds_{verb}2_{name}"] = partial(decode, width, width.size)
            decoders[f"ds_{verb}2st64_{name}"] = partial(decode, width, 64 * width.size)
    atomics = {
        **transfers.FLOAT_ATOMICS,
        "min_f32": transfers.float_atomic(np.fmin, F32),
        "max_f32": transfers.float_atomic(np.fmax, F32),
        **{
            f"{name}{8 * size}": transfers.integer_atomics(size)[global_name]
            for name, global_name in _ATOMIC_NAMES.items()
            for size in (4, 8)
        },
    }
    for name, atomic in atomics.items():
        verb, _, type_name = name.rpartition("_")
        if verb != "wrxchg":
            decoders[f"ds_{name}"] = partial(_atomic, atomic, False)
        decoders[f"ds_{verb}_rtn_{type_name}"] = partial(_atomic, atomic, True)
    return decoders


DECODERS = _decoders()

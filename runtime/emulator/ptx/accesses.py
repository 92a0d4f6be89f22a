"""Loads, stores and atomics, in each state space."""

from __future__ import annotations

import numpy as np

from opt_fuse.runtime.emulator import floats
from opt_fuse.runtime.emulator.bits import ATOMICS, UNSIGNED
from opt_fuse.runtime.emulator.errors import MisalignedAccess, StrayAccess, UnknownInstruction
from opt_fuse.runtime.emulator.floats import Array
from opt_fuse.runtime.emulator.ptx.reals import extreme
from opt_fuse.runtime.emulator.ptx.syntax import Address, Instruction, Operand, bits_of, parts_of
from opt_fuse.runtime.emulator.ptx.table import instruction
from opt_fuse.runtime.emulator.ptx.threads import FLOAT_TYPES, Threads, dtype_of

_WINDOWS = {"global": 0, "param": 0, "shared": 1 << 60, "local": 2 << 60}
"""Where each state space lies among generic addresses. The parameters' buffer adds its own."""
_DATA = r"[bsu](8|16|32|64)|f32|f64"
_ORDERED = "volatile relaxed acquire release acq_rel"
_ANY_ACCESS = (
    f"global shared(::cta)? local param(::func|::entry)? v[248] weak {_ORDERED} cta cluster gpu sys"
    " nc ca cg cs cv lu wb wt L[12]::.*"
)
ATOMIC_OPERATIONS = "add min max and or xor inc dec exch cas"


@instruction("cvta", "u32|u64", "to global shared(::cta)? local param")
def _convert_address(threads: Threads, op: Instruction) -> None:
    (space,) = op.modifiers - {"to"}
    window = _WINDOWS[space.removesuffix("::cta")] + _start_of(threads, space)
    address = threads.bits(op.operands[1], 64)
    threads.put(op.operands[0], address - window if "to" in op.modifiers else address + window)


def _start_of(threads: Threads, space: str) -> int:
    """A parameter's address is an offset, which fits the 32 bits that Triton 3.9 keeps of it."""
    return int(threads.parameters.ctypes.data) if space == "param" else 0


def _space(threads: Threads, op: Instruction, place: Operand) -> str:
    named = {each.partition("::")[0] for each in op.modifiers} & _WINDOWS.keys()
    if named == {"param"}:  # A call's parameters lie on the stack, and the kernel's in a buffer.
        return "local" if isinstance(place, Address) and isinstance(place.base, int) else "param"
    if named:
        return named.pop()
    windows = np.unique(threads.gather(threads.address(place), threads.active()) >> 60 << 60)
    spaces = {{_WINDOWS[x]: x for x in ("shared", "local")}.get(each, "global") for each in windows}
    if len(spaces) > 1:
        raise UnknownInstruction("a generic access to several state spaces is not emulated")
    return spaces.pop()


def _on_stack(threads: Threads, place: Operand, width: int) -> tuple[Array, Array]:
    active = threads.active()
    offsets = threads.gather(threads.address(place, 32), active)
    if offsets.max() + width > threads.local.shape[1]:
        raise StrayAccess(f"{width} bytes at {offsets.max()} lie outside the thread's stack")
    if (offsets % width).any():
        raise MisalignedAccess(f"a local address is not a multiple of {width}")
    return active[:, None], offsets[:, None] + np.arange(width)


def check_grid_dependency(threads: Threads, addresses: Array, width: int) -> None:
    """A dependent launch may start while the launch before it still writes."""
    if earlier := threads.batch.launch.unfinished:
        early = ~threads.has_waited_for_grid & (True if threads.mask is None else threads.mask)
        earlier.check(np.broadcast_to(addresses, threads.shape)[early], width)


@instruction("ld ldu", _DATA, _ANY_ACCESS)
def _load(threads: Threads, op: Instruction) -> None:
    results, place, element = parts_of(op.operands[0]), op.operands[1], dtype_of(op.types[0])
    width, space = len(results) * element.itemsize, _space(threads, op, place)
    if not op.modifiers.isdisjoint(_ORDERED.split()):
        threads.has_polled = True
        threads.memory.note_poll(threads.gather(threads.address(place), threads.active()))
    if space in ("shared", "local"):
        active = threads.active()
        if space == "shared":
            data = threads.shared.read(threads.in_shared(place, active, width))
        else:
            data = threads.local[_on_stack(threads, place, width)]
        threads.put_table(results, data.view(element), active)
        return
    # Programs that load the same addresses share one row of the result.
    addresses, mask = threads.address(place) + _start_of(threads, space), threads.mask
    if space != "param":
        check_grid_dependency(threads, addresses, width)
    if mask is None:
        data = threads.memory.load(addresses.ravel(), width).reshape(*addresses.shape, width)
    else:
        addresses, mask = np.broadcast_arrays(addresses, mask)
        data = np.zeros((*addresses.shape, width), np.uint8)
        data[mask] = threads.memory.load(addresses[mask], width)
    for result, value in zip(results, np.moveaxis(data.view(element), 2, 0), strict=True):
        threads.put(result, np.ascontiguousarray(value))


@instruction("st", _DATA, _ANY_ACCESS)
def _store(threads: Threads, op: Instruction) -> None:
    place, active = op.operands[0], threads.active()
    data = threads.table(parts_of(op.operands[1]), bits_of(op.types[0]), active).view(np.uint8)
    width, space = data.shape[1], _space(threads, op, place)
    if space == "shared":
        threads.shared.write(threads.in_shared(place, active, width), data)
    elif space == "local":
        threads.local[_on_stack(threads, place, width)] = data
    else:
        check_grid_dependency(threads, addresses := threads.address(place), width)
        threads.memory.store(threads.gather(addresses, active), data)


def combine(operation: str, type_: str, old: Array, given: Array, flushes: bool = False) -> Array:
    """What an atomic operation leaves. The arrays are bytes, with a row for each access."""
    if operation == "exch":
        return given
    a, b = old.view(dtype_of(type_)), given.view(dtype_of(type_))
    if kind := FLOAT_TYPES.get(type_.removesuffix("x2")):
        x, y = floats.decode(a, kind), floats.decode(b, kind)
        if operation != "add":
            total = extreme(operation, x, y)
        elif flushes:
            total = floats.flush(floats.flush(x, kind) + floats.flush(y, kind), kind)
        else:
            total = x + y
        return floats.encode(total, kind).view(np.uint8)
    return ATOMICS[operation](a, b).view(np.uint8)


@instruction("atom red", rf"{_DATA}|b?f16(x2)?", f"{_ANY_ACCESS} {ATOMIC_OPERATIONS} noftz")
def _atomic(threads: Threads, op: Instruction) -> None:
    (operation,) = op.modifiers & set(ATOMIC_OPERATIONS.split())
    place, *sources = op.operands[1:] if op.name == "atom" else op.operands
    type_, active, space = op.types[0], threads.active(), _space(threads, op, place)
    given = [
        threads.table(parts_of(source), bits_of(type_), active).view(np.uint8)
        for source in sources[: 2 if operation == "cas" else 1]
    ]
    width = given[0].shape[1]

    def update(old: Array, lanes: Array) -> Array:
        if operation == "cas":
            return np.where((old == given[0][lanes]).all(axis=1)[:, None], given[1][lanes], old)
        return combine(operation, type_, old, given[0][lanes], space == "global" and type_ == "f32")

    if space == "global":
        check_grid_dependency(threads, addresses := threads.address(place), width)
        old = threads.memory.update(threads.gather(addresses, active), width, update)
    else:
        old = threads.shared.update(threads.in_shared(place, active, width), update)
    threads.has_polled = True
    if op.name == "atom":
        threads.put_table(parts_of(op.operands[0]), old.view(UNSIGNED[bits_of(type_)]), active)


@instruction("griddepcontrol.wait")
def _wait_for_grid(threads: Threads, op: Instruction) -> None:
    threads.has_waited_for_grid |= True if threads.mask is None else threads.mask


@instruction("prefetch", modifiers="global param const tensormap L1 L2(::.*)?")
def _prefetch(threads: Threads, op: Instruction) -> None:
    """It may come before the wait, since L2 is never stale. Only its address is checked."""
    if {"global", "L2"} <= op.modifiers:
        addresses = threads.gather(threads.address(op.operands[0]), threads.active())
        threads.memory.prefetch(addresses)


@instruction("createpolicy", "b64", "fractional L2::.*")
def _create_policy(threads: Threads, op: Instruction) -> None:
    threads.put(op.operands[0], threads.bits(0, 64))


@instruction("fence membar", modifiers=r"sc gl cta cluster gpu sys acquire release acq_rel")
@instruction(
    "fence.proxy", modifiers=r"async global shared::\w+ tensormap::generic acquire release gpu"
)
@instruction("fence.mbarrier_init", modifiers="release cluster")
@instruction("cp.async.bulk.prefetch", modifiers="L2(::.*)? global tensor [1-5]d tile")
@instruction("griddepcontrol.launch_dependents")
@instruction("setmaxnreg", "u32", "inc dec sync aligned")
@instruction("nanosleep", "u32")
def _no_effect(threads: Threads, op: Instruction) -> None:
    """These change timing, caches or the order in which stores are seen. None is modelled."""

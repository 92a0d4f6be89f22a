"""Asynchronous copies, and the `mbarrier` objects that count their bytes.

A copy moves its data when it is issued. Shared memory refuses to let it be used until the wait.
"""

from __future__ import annotations

import numpy as np

from opt_fuse.runtime.emulator.errors import EmulationError
from opt_fuse.runtime.emulator.floats import Array
from opt_fuse.runtime.emulator.memory import JUNK
from opt_fuse.runtime.emulator.ptx.accesses import (
    ATOMIC_OPERATIONS,
    check_grid_dependency,
    combine,
)
from opt_fuse.runtime.emulator.ptx.conversions import round_to_tf32
from opt_fuse.runtime.emulator.ptx.syntax import Address, Instruction, Operand
from opt_fuse.runtime.emulator.ptx.table import instruction
from opt_fuse.runtime.emulator.ptx.tensor_maps import LAYOUT, Box
from opt_fuse.runtime.emulator.ptx.threads import WARP, Threads
from opt_fuse.runtime.emulator.shared import Access

_SHARED = "shared(::cta|::cluster)?"
_SCOPES = "release acquire relaxed cta cluster gpu sys"
_TENSOR = f"[1-5]d tile global {_SHARED} L2::cache_hint"


@instruction("cp.async", modifiers=f"ca cg global {_SHARED} L2::.*")
def _copy(threads: Threads, op: Instruction) -> None:
    """It reads as many bytes as its optional operand says, and fills the rest with zeros."""
    operands = op.operands[: -1 if "L2::cache_hint" in op.modifiers else None]
    active, width = threads.active(), threads.uniform(operands[2])
    if threads.code.widths.get(str(operands[-1])) == 1:
        counts = ~threads.bits(operands[-1], 1) * width
    else:
        counts = threads.bits(operands[-1], 32)
    sources = threads.address(operands[1])
    check_grid_dependency(threads, np.where(counts, sources, 0), width)
    sources, counts = threads.gather(sources, active), threads.gather(counts, active)
    if counts.max() > width:
        raise EmulationError(f"it reads {counts.max()} bytes into {width}")
    data = np.zeros((len(active), width), np.uint8)
    for count in np.flatnonzero(np.bincount(counts)[1:]) + 1:
        chosen = counts == count
        data[chosen, :count] = threads.memory.load(sources[chosen], int(count), alignment=width)
    access = threads.in_shared(operands[0], active, width)
    threads.shared.start_write(access, data)
    threads.copies.add(access, active, writes=True)


@instruction("cp.async.commit_group cp.async.wait_group cp.async.wait_all")
@instruction("cp.async.bulk.commit_group cp.async.bulk.wait_group", modifiers="read")
def _commit_or_wait(threads: Threads, op: Instruction) -> None:
    groups = threads.bulk_copies if "bulk" in op.modifiers else threads.copies
    active = threads.active()
    if "wait_group" not in op.modifiers:
        groups.committed[active] += 1
    if "commit_group" not in op.modifiers:
        groups.wait(active, threads.uniform(op.operands[0]) if op.operands else 0, threads.shared)


def _boxes(threads: Threads, tensor: Operand, shared: Operand) -> list[tuple[int, Box, Access]]:
    """The tile that each active thread copies, and its cells in shared memory."""
    active = threads.active()
    maps = threads.memory.load(threads.gather(threads.address(tensor), active), 128, alignment=64)
    assert isinstance(tensor, Address)
    corners = threads.table(tensor.coordinates, 32, active).view(np.int32).tolist()
    offsets = threads.gather(threads.address(shared, 32), active).tolist()
    found = []
    for thread, box in zip(active.tolist(), map(Box, maps, corners, offsets), strict=True):
        earlier = threads.batch.launch.unfinished
        if earlier and not threads.has_waited_for_grid.flat[thread]:
            earlier.check(box.addresses, box.size)
        warps = np.full(len(box.shared_offsets), thread // WARP)
        found.append((thread, box, threads.shared.locate(warps, box.shared_offsets, 16)))
    return found


@instruction("cp.async.bulk.tensor", modifiers=f"{_TENSOR} mbarrier::complete_tx::bytes bulk_group")
@instruction("cp.reduce.async.bulk.tensor", modifiers=f"{_TENSOR} bulk_group {ATOMIC_OPERATIONS}")
def _copy_tile(threads: Threads, op: Instruction) -> None:
    if "bulk_group" in op.modifiers:
        for thread, box, access in _boxes(threads, op.operands[0], op.operands[1]):
            threads.bulk_copies.add(access, np.full(len(access), thread), writes=False)
            data = threads.shared.start_read(access).reshape(-1, box.size)[box.inside]
            _store_tile(threads, op, box, data)
        return
    barriers = threads.in_shared(op.operands[2], threads.active(), 8).cells.tolist()
    boxes = _boxes(threads, op.operands[1], op.operands[0])
    for (_, box, access), barrier in zip(boxes, barriers, strict=True):
        data = np.full(8 * len(access), box.fill, np.uint16).view(np.uint8).reshape(-1, box.size)
        data[box.inside] = threads.memory.load(box.addresses, box.size)
        if box.type_ == "tf32":
            data = round_to_tf32(data.view(np.uint32)).view(np.uint8)
        threads.shared.start_write(access, data.reshape(-1, 16))
        threads.barriers.complete(barrier, access)


def _store_tile(threads: Threads, op: Instruction, box: Box, data: Array) -> None:
    if "reduce" in op.modifiers:
        (operation,) = op.modifiers & set(ATOMIC_OPERATIONS.split())
        type_ = box.type_.replace("tf32", "f32")
        threads.memory.update(
            box.addresses, box.size, lambda old, lanes: combine(operation, type_, old, data[lanes])
        )
    else:
        threads.memory.store(box.addresses, data)


@instruction(
    "tensormap.replace", r"b1024\.b(32|64)", f"tile shared::cta {' '.join(LAYOUT.names or ())}"
)
def _replace_field(threads: Threads, op: Instruction) -> None:
    (name,), active = op.modifiers & set(LAYOUT.names or ()), threads.active()
    access = threads.in_shared(op.operands[0], active, 128)
    data = threads.shared.read(access)
    field = data.view(LAYOUT)[name][:, 0]
    if len(op.operands) == 3:
        field = field[:, threads.uniform(op.operands[1])]
    field[...] = threads.gather(threads.bits(op.operands[-1], int(op.types[1][1:])), active)
    threads.shared.write(access, data)


@instruction(
    "tensormap.cp_fenceproxy",
    modifiers=f"global shared::cta tensormap::generic sync aligned {_SCOPES}",
    together=WARP,
)
def _publish(threads: Threads, op: Instruction) -> None:
    leaders = threads.active()[::WARP]
    data = threads.shared.read(threads.in_shared(op.operands[1], leaders, 128))
    check_grid_dependency(threads, threads.address(op.operands[0]), 128)
    addresses = threads.gather(threads.address(op.operands[0]), leaders)
    threads.memory.store(addresses, data, alignment=64)


def _uses(threads: Threads, place: Operand, number: Operand) -> Array:
    """For each active thread: its barrier's cell, its warp, and a number."""
    active = threads.active()
    access = threads.in_shared(place, active, 8)
    threads.shared.check_read(access)
    numbers = threads.gather(threads.bits(number, 32), active)
    return np.stack([access.cells, access.warps, numbers], axis=1)


@instruction("mbarrier.init mbarrier.inval mbarrier.expect_tx", "b64", f"{_SHARED} {_SCOPES}")
def _prepare_barrier(threads: Threads, op: Instruction) -> None:
    if "init" in op.modifiers:  # It is a store, which other warps must see before they use it.
        access = threads.in_shared(op.operands[0], threads.active(), 8)
        threads.shared.write(access, np.full((len(access), 8), 0xFF ^ JUNK, np.uint8))
    for cell, _, count in _uses(threads, op.operands[0], (*op.operands, 0)[1]).tolist():
        if "init" in op.modifiers:
            threads.barriers.initialize(cell, count)
        elif "inval" in op.modifiers:
            threads.barriers.invalidate(cell)
        else:
            threads.barriers.expect(cell, count)


@instruction("mbarrier.arrive", "b64", f"expect_tx {_SHARED} {_SCOPES}")
def _arrive(threads: Threads, op: Instruction) -> None:
    phases, expects = [], "expect_tx" in op.modifiers
    for cell, warp, number in _uses(threads, op.operands[1], (*op.operands, 1)[2]).tolist():
        if expects:
            threads.barriers.expect(cell, number)
        phases.append([threads.barriers.arrive(cell, warp, 1 if expects else number)])
    threads.put_table(op.operands[:1], np.array(phases), threads.active())


@instruction("mbarrier.try_wait mbarrier.test_wait", "b64", f"parity {_SHARED} {_SCOPES}")
def _test_barrier(threads: Threads, op: Instruction) -> None:
    """An arrival's token is the number of its phase, so its last bit serves as a parity."""
    uses = _uses(threads, op.operands[1], op.operands[2])
    is_new = np.append(True, (uses[1:] != uses[:-1]).any(axis=1))  # Lanes mostly ask alike.
    ended = [
        threads.barriers.has_ended(cell, n % 2, warp) for cell, warp, n in uses[is_new].tolist()
    ]
    threads.has_polled |= not all(ended)
    threads.put_table(op.operands[:1], np.array(ended)[is_new.cumsum() - 1, None], threads.active())

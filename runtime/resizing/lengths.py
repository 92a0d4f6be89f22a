"""Cuts the emitted launches of an optimized program short, by the length that they are passed."""

from __future__ import annotations

from dataclasses import astuple

from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.builder import get_attribute
from opt_fuse.dialects_ext.expr.group import Buffer, Computation
from opt_fuse.dialects_ext.expr.index import Axis
from opt_fuse.dialects_ext.host import HostFunction, Launch, Storage, kernels_of, layout_of
from opt_fuse.dialects_ext.stored_plans import StoredPlans
from opt_fuse.passes.analysis.rows import by_rows
from opt_fuse.passes.emit_kernels import emission_plan
from opt_fuse.passes.planning.plan import KernelPlan
from opt_fuse.passes.planning.schedule import Store, schedule
from opt_fuse.passes.planning.sections import Section, sections
from opt_fuse.passes.raising.every_size import SIZE_BY_SIZE, Formula
from opt_fuse.runtime.resizing.family import Family
from opt_fuse.runtime.resizing.outline import STEP, Layout
from opt_fuse.runtime.resizing.rewriting import set_integer, set_layout, with_rows
from opt_fuse.targets.gpus import Gpu
from opt_fuse.targets.tiles import Tile

_GROWS = "fuse.grows"
"""On an allocation of partial sums that holds the batch. On an emitted launch that does, it has
the position of the length among the operands, and the `Formula` of the grid."""


def mark_lengths(host: HostFunction, family: Family, gpu: Gpu) -> None:
    """Raises a `Refusal` unless each emitted launch, cut short, computes just the first rows."""
    rows, plans, kernels = family.sizes[-1], StoredPlans(host.module), kernels_of(host.module)
    names = {value: f"a{number}" for number, value in enumerate(host.arguments)}
    allocations = (op for op in host.ops if op.name == "memref.alloc" and STEP in op.attributes)
    names |= {op.result: get_attribute(op, STEP) for op in allocations}
    pitches: dict[Storage, int] = {}
    for launch in (each for each in host.launches if STEP not in each.op.attributes):
        storages, writes, _ = plans.read(host, launch, kernels[launch.kernel_name])
        pitches |= {each: family.pitch(names[each.root]) for each in storages if each.root in names}
        grows = any(map(pitches.get, storages))
        for storage in (each for each in storages if each not in pitches):
            pitches[storage] = storage.bytes // rows if grows else 0
            if grows:
                _mark_allocation(storage, rows)
        if grows:
            computation = Computation(tuple(map(Buffer.of, storages)), writes)
            tile = Tile.from_dict(get_attribute(launch.op, "fuse.tile"))
            by_slot = {slot: pitches[each] for slot, each in enumerate(storages) if pitches[each]}
            if not all(by_rows(write, rows, by_slot) for write in writes):
                raise SIZE_BY_SIZE(f"@{launch.kernel_name} does not keep to its rows", launch.op)
            _mark_launch(host, launch, emission_plan(computation, tile, gpu), rows)


def _mark_allocation(storage: Storage, rows: int) -> None:
    with_rows(Layout(*layout_of(storage.root.type)), rows, 1)  # It refuses what cannot be cut.
    storage.root.owner.attributes[_GROWS] = ir.UnitAttr.get()


def _mark_launch(host: HostFunction, launch: Launch, plan: KernelPlan, rows: int) -> None:
    batch, position = plan.batch, sum(1 for value in launch.operands if host.view(value))
    refusal = SIZE_BY_SIZE(f"the length passed to @{launch.kernel_name} is not its rows", launch.op)
    if batch is None or batch.length % rows:
        raise refusal
    per_row, lanes = batch.length // rows, plan.grid[batch.axis].lanes
    is_cut_by_rows = all(
        _is_cut_by_rows(section, writes, rows, batch.length, lanes)
        for section, writes in zip(plan.sections, sections(plan.computation.writes), strict=True)
    )
    grid = Formula(0, plan.programs(lanes), per_row, lanes)
    if plan.persistent:  # Its programs find their tiles from the length, and may find none.
        grid = Formula(plan.persistent, 0, per_row)
    given = launch.grid, host.scalar(launch.operands[position])
    if not is_cut_by_rows or given != ((grid.at(rows), 1, 1), batch.length):
        raise refusal
    launch.op.attributes[_GROWS] = ir.DenseI64ArrayAttr.get([position, *astuple(grid)])


def _is_cut_by_rows(plan: KernelPlan, writes: Section, rows: int, length: int, lanes: int) -> bool:
    """Whether a section's batch axis has this length and these lanes, and runs through its rows."""
    if (batch := plan.batch) is None or batch.column_major:
        return False
    per_row, axis, stores = length // rows, Axis(batch.axis.name, length), schedule(writes).stores
    return (
        (batch.length, plan.grid[batch.axis].lanes) == (length, lanes)
        and per_row % batch.unit == 0
        and per_row % batch.alignment == 0
        and all(store.write.axes and _leading_axis(store) == axis for store in stores)
        and all(axis not in c.grains or c.has_data for store in stores for c in store.conditions)
    )


def _leading_axis(store: Store) -> Axis:
    return store.write.axes[0] if store.original.scatter else store.write.leading_axis


def _end_with_storage(host: HostFunction, value: ir.Value) -> None:
    """An emitted launch is given a storage, or the rest of one."""
    if (view := host.view(value)) and view.offset:
        size = view.format.bytes
        count = (view.storage.bytes - view.offset) // size
        set_layout(value, Layout((count,), (1,), view.offset // size))


def cut_short(host: HostFunction, rows: int, top: int) -> None:
    """Give what `mark_lengths` marked so many rows, and take the marks off."""
    plans, shortened = StoredPlans(host.module), []
    for op in (op for op in host.ops if _GROWS in op.attributes):
        if op.name == "memref.alloc":
            set_layout(op.result, with_rows(Layout(*layout_of(op.result.type)), top, rows))
        else:
            position, *terms = op.attributes[_GROWS]
            grid = Formula(*terms)
            op.attributes["grid"] = ir.DenseI32ArrayAttr.get([grid.at(rows), 1, 1])
            set_integer(op, position, grid.per_row * rows)
            for value in op.operands:
                _end_with_storage(host, value)
            shortened.append(Launch(op))
        del op.attributes[_GROWS]
    if rows < top:
        plans.shorten(host, shortened, rows, top)

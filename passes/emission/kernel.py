"""Builds one Triton kernel from its plan: its signature, its grid and its stores."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.builder import arith, attribute, build, constant, create
from opt_fuse.dialects_ext.expr import Const, Expr, Param, Variable
from opt_fuse.dialects_ext.expr.group import Buffer
from opt_fuse.dialects_ext.expr.index import Axis, Index, ceil_div
from opt_fuse.dialects_ext.expr.ranges import Conditions, undecided
from opt_fuse.dialects_ext.host import ALIGNMENT
from opt_fuse.dialects_ext.numerics.formats import F32, I32, I64, format_named
from opt_fuse.dialects_ext.text.shim import BARRIER
from opt_fuse.passes.emission.descriptors import descriptor_store
from opt_fuse.passes.emission.indices import IndexEmitter, pointer_type
from opt_fuse.passes.emission.packs import fill_packs
from opt_fuse.passes.emission.parts import PartsEmitter, clear_counters, scratch_buffers
from opt_fuse.passes.emission.scopes import Dimensions, Scopes, spread, union
from opt_fuse.passes.emission.shuffles import ShuffleEmitter
from opt_fuse.passes.emission.start import order_launch, request_weights
from opt_fuse.passes.emission.tile_loop import each_tile
from opt_fuse.passes.planning.plan import KernelPlan
from opt_fuse.passes.planning.schedule import MAX_CHAIN, Store

_RECURSION_LOCK = threading.RLock()

_ReadyStore = tuple[str, list[ir.Value]]
"""The op that does a store, and its operands."""


@dataclass(frozen=True)
class EmittedKernel:
    op: ir.Operation
    programs: int
    scalars: tuple[Const | Variable, ...]
    """The arguments after the buffers. The first is the length of the batch axis, if any."""
    scratch: tuple[Buffer, ...]
    """The buffers after the computation's own: see `scratch_buffers`."""
    is_dependent: bool
    """If so, one more i32 comes last: whether the next launch may start early."""


def emit_kernel(name: str, plan: KernelPlan, clears: bool = False) -> EmittedKernel:
    """Build a `tt.func` at the current insertion point. A failure leaves nothing there.

    One that `clears` also zeroes the counters of a later launch.
    """
    op = create("tt.func", attributes={"sym_name": name, "sym_visibility": "public"}, regions=1)
    try:
        with _room_to_recurse():
            kernel = _KernelEmitter(op, plan, clears).emit()
        fill_packs(op)
        op.verify()
    except Exception:
        op.erase()
        raise
    return kernel


@contextmanager
def _room_to_recurse() -> Iterator[None]:
    """Each op of a chain takes about ten frames, so the longest passes Python's default limit."""
    with _RECURSION_LOCK:
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(limit + 16 * MAX_CHAIN)
        try:
            yield
        finally:
            sys.setrecursionlimit(limit)


class _KernelEmitter:
    def __init__(self, op: ir.Operation, plan: KernelPlan, clears: bool) -> None:
        self._op, self._plan, self._clears = op, plan, clears
        self._scratch = scratch_buffers(plan, clears)
        buffers, gpu = (*plan.computation.buffers, *self._scratch), plan.gpu
        types = [pointer_type(buffer.format) for buffer in buffers]
        self._body = self._op.regions[0].blocks.append(*types)
        self._hints: list[dict[str, int]] = [
            ({"tt.divisibility": ALIGNMENT} if buffer.alignment >= ALIGNMENT else {})
            | ({"tt.pointer_range": 32} if gpu.arch.buffer_loads and buffer.bytes < 1 << 31 else {})
            for buffer in buffers
        ]
        self._scalars: list[Const | Variable] = []
        self._end: Index | None = None
        """The length of the batch axis, if a tile may reach beyond it."""
        self._scopes = Scopes(self._body)
        self._indices = IndexEmitter(self._scopes, list(self._body.arguments))
        self._values = ShuffleEmitter(plan, self._scopes, self._indices, self._parameter)
        emitters = self._scopes, self._indices, self._values
        self._parts = PartsEmitter(plan, *emitters) if plan.parts > 1 else None

    def emit(self) -> EmittedKernel:
        schedule = self._plan.schedule
        with self._scopes.at(self._scopes.root):
            with ExitStack() as blocks:
                mapping, tiles = self._assign_programs(blocks)
                stores = [self._in_program(store, mapping, tiles) for store in schedule.stores]
                if not self._parts:
                    values = [store.write.value for store in stores]
                    request_weights(self._plan, values, self._scopes, self._indices)
                blocks.enter_context(self._whole_sums(stores, mapping))
                self._values.expect(store.write.value for store in stores)
                outside = self._computed([store for store in stores if not store.loops])
                for loops in self._plan.nests:
                    self._emit_nest([store for store in stores if store.loops == loops])
                self._store(outside, ())
            if self._clears:
                clear_counters(self._body.arguments[-1 - len(self._scalars)])
            create("tt.return")
        if is_dependent := self._plan.start.is_dependent:
            self._hints.append({})
            is_followed = self._body.add_argument(I32.type, ir.Location.unknown())
            order_launch(self._body, self._plan, is_followed)
        signature = ir.FunctionType.get([value.type for value in self._body.arguments], [])
        self._op.attributes["function_type"] = ir.TypeAttr.get(signature)
        self._op.attributes["arg_attrs"] = attribute(self._hints)
        return EmittedKernel(
            self._op, self._plan.programs(), tuple(self._scalars), self._scratch, is_dependent
        )

    def _whole_sums(
        self, stores: Sequence[Store], mapping: Mapping[Axis, Index]
    ) -> AbstractContextManager[None]:
        """Where several programs share a tile, only the last to finish its part goes on."""
        if not self._parts:
            return nullcontext()
        ends = {axis: Index.of(axis.size) for axis in mapping}
        if batch := self._plan.batch:
            del ends[batch.axis]
            ends |= {batch.axis: self._end} if self._end else {}
        inside = undecided(end - 1 - mapping[axis] for axis, end in ends.items()) or ()
        return self._parts.in_last_program([store.write.value for store in stores], inside)

    def _argument(self, scalar: Const | Variable, **hints: int) -> ir.Value:
        self._scalars.append(scalar)
        self._hints.append({f"tt.{name}": value for name, value in hints.items()})
        return self._body.add_argument(scalar.format.type, ir.Location.unknown())

    def _parameter(self, node: Param | Variable) -> ir.Value:
        """Triton's launcher passes only some types, so the others go as their bits."""
        if isinstance(node, Variable) or node.format in (F32, I32, I64):
            return self._argument(node)
        value = self._argument(Const(I64 if node.format.bits > 32 else I32, node.bits))
        if node.format.bits < 32:
            value = build("arith.trunci", [value], format_named(f"i{node.format.bits}").type)
        return build("tt.bitcast", [value], node.format.type) if node.format.is_float else value

    def _assign_programs(self, blocks: ExitStack) -> tuple[dict[Axis, Index], dict[Axis, Axis]]:
        """Each grid axis as `tile * lanes + lane`, and the variable for its tile.

        A persistent program's loop over its tiles stays open in `blocks`.
        """
        grid, batch = self._plan.grid, self._plan.batch
        tiles = {a: self._scopes.new_scalar(ceil_div(a.size, grid[a].lanes)) for a in grid}
        mapping = {}
        for number, (axis, block) in enumerate(grid.items()):
            # The batch's tile variable stays even if there is one tile, as it does for more.
            tile = Index({tiles[axis]: 1}) if batch and axis == batch.axis else tiles[axis].index
            mapping[axis] = tile * block.lanes + self._plan.lane(block, number).index
        counts = {axis: Index.of(tile.size) for axis, tile in tiles.items()}
        if batch:
            hints = {"divisibility": batch.alignment} if batch.alignment > 1 else {}
            given = self._argument(expr.const(batch.length, I32), **hints)
            length = self._indices.add_length(batch, given, mapping[batch.axis])
            lanes = grid[batch.axis].lanes
            counts[batch.axis] = (length + (lanes - 1)) // lanes
            self._end = length if batch.unit % lanes else None
        program = build("tt.get_program_id", [], I32.type, axis=0) if grid or self._parts else None
        program = self._parts.tile_of(program) if self._parts else program
        if self._plan.persistent:
            emitters = self._plan, self._scopes, self._indices
            program = blocks.enter_context(each_tile(program, counts.values(), *emitters))
        numbers = self._tile_numbers(program, list(counts.values())) if grid else []
        for variable, value in zip(tiles.values(), numbers, strict=True):
            self._scopes.scalars[variable] = (value, self._scopes.root)
        return mapping, tiles

    def _tile_numbers(self, position: ir.Value, counts: Sequence[Index]) -> list[ir.Value]:
        """Take apart a tile's position among all tiles."""

        def built(count: Index) -> ir.Value:
            return self._indices.index(count, I32).value

        rest, numbers = position, []
        if order := self._plan.order:
            *counts, rows, last = counts
            columns = last.value
            assert columns, "the batch axis is never a product's columns"
            within = arith("remsi", rest, built(rows * columns)) if counts else rest
            numbers = list(order.place(self._plan.tile, within, built(rows), columns))
            rest = arith("divsi", rest, built(rows * columns)) if counts else rest
        for count in reversed(counts[1:]):
            numbers.insert(0, arith("remsi", rest, built(count)))
            rest = arith("divsi", rest, built(count))
        return [rest, *numbers] if counts else numbers

    def _in_program(
        self, store: Store, mapping: Mapping[Axis, Index], tiles: Mapping[Axis, Axis]
    ) -> Store:
        first_only = [-tiles[axis].index for axis in tiles if axis not in store.write.axes]
        store = replace(store, conditions=(*store.conditions, *first_only))
        if (batch := self._plan.batch) and batch.axis in store.write.axes:
            store = _up_to(store, batch.axis, mapping[batch.axis], self._end)
            mapping = {axis: index for axis, index in mapping.items() if axis != batch.axis}
        return _substituted(store, mapping)

    def _emit_nest(self, stores: Sequence[Store]) -> None:
        axes, scope, mapping = stores[0].loops, self._scopes.root, {}
        blocks, lanes = self._plan.nests[axes], list[Axis]()
        for axis in reversed(axes):
            lanes.insert(0, self._plan.free_lane(blocks[axis], lanes))
        shared = [c for c in stores[0].conditions if c.grains.keys() <= self._scopes.scalars.keys()]
        shared = [c for c in shared if all(c in store.conditions for store in stores)]
        with ExitStack() as nest:
            for axis, lane in zip(axes, lanes, strict=True):
                counter = self._scopes.new_scalar(ceil_div(axis.size, lane.size))
                mapping[axis] = counter.index * lane.size + lane.index
                if counter.size > 1:
                    trips = self._trips(counter.size, undecided(shared) or ())
                    scope = nest.enter_context(self._scopes.loop(scope, counter, (), trips)).scope
            placed = [_substituted(store, mapping) for store in stores]
            self._values.expect(store.write.value for store in placed)
            self._store(self._computed(placed), axes)

    def _trips(self, count: int, conditions: Conditions) -> ir.Value | None:
        """A program that stores nothing skips the loop."""
        if not conditions:
            return None
        options = [constant(number, I32.type) for number in (count, 0)]
        return build("arith.select", [self._indices.mask(conditions).value, *options], I32.type)

    def _computed(self, stores: Sequence[Store]) -> list[_ReadyStore]:
        operands = []
        for store in stores:
            write, value = store.write, store.write.value
            held = self._scopes.dimensions_of(value.grains)
            if (conditions := undecided(store.conditions)) is None:
                continue
            if described := self._through_descriptor(store, conditions, held):
                operands.append(("tt.descriptor_store", described))
                continue
            pointer = self._indices.pointer(write.buffer, value.format, write.offset, held)
            dimensions = union(held, pointer.dimensions)
            given = [spread(pointer, dimensions), self._values.value(value, dimensions)]
            if conditions:
                given.append(spread(self._indices.mask(conditions), dimensions))
            operands.append(("tt.store", given))
        return operands

    def _through_descriptor(
        self, store: Store, conditions: Conditions, held: Dimensions
    ) -> list[ir.Value] | None:
        """The copy engine writes when it likes, so it gets nothing that the kernel also reads."""
        plan, write = self._plan, store.write
        if not plan.stores.through_descriptors or store.loops or plan.schedule.overwritten:
            return None
        value = self._values.value(write.value, held)
        return descriptor_store(write, conditions, value, plan, self._scopes, self._indices)

    def _store(self, operands: Sequence[_ReadyStore], loops: tuple[Axis, ...]) -> None:
        if self._plan.schedule.overwrites(loops):
            # Another warp of this program may not have read these elements yet.
            create(BARRIER)
        for name, values in operands:
            create(name, values)


def _up_to(store: Store, axis: Axis, position: Index, end: Index | None) -> Store:
    """A store with an axis at a position. From `end` on, nothing is loaded or stored."""

    def change(index: Index) -> Index:
        return index.substitute({axis: position})

    def guards(grain: int) -> Conditions:
        return ((end - 1) // grain - position // grain,) if end else ()

    def rule(node: Expr) -> Expr:
        if node.children or axis not in node.grains:
            return node
        return expr.map_indices(node, change, guards(node.grains[axis]))

    write = store.write
    write = replace(write, offset=change(write.offset), value=expr.rewrite(write.value, rule))
    return replace(store, write=write, conditions=(*map(change, store.conditions), *guards(1)))


def _substituted(store: Store, mapping: Mapping[Axis, Index]) -> Store:
    write = store.write
    own = {axis: mapping[axis] for axis in write.axes if axis in mapping}
    conditions = [condition.substitute(own) for condition in store.conditions]
    conditions += [axis.size - 1 - position for axis, position in own.items()]
    write = replace(
        write, offset=write.offset.substitute(own), value=expr.substitute(write.value, own)
    )
    return replace(store, write=write, conditions=tuple(conditions))

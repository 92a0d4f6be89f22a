"""Builds one section of a kernel: which tile a program has, and that tile's stores."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.attributes import AtomicKind, MemoryOrder, MemoryScope
from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.builder import arith, build, constant, create
from opt_fuse.dialects_ext.expr import Expr, Param, Scatter, Variable
from opt_fuse.dialects_ext.expr.index import Axis, Index, ceil_div
from opt_fuse.dialects_ext.expr.loaded import moved
from opt_fuse.dialects_ext.expr.ranges import Conditions, undecided
from opt_fuse.dialects_ext.numerics.formats import I32
from opt_fuse.dialects_ext.text.shim import BARRIER
from opt_fuse.dialects_ext.traits import MAY_COLLIDE
from opt_fuse.passes.emission.descriptors import descriptor_store
from opt_fuse.passes.emission.indices import IndexEmitter
from opt_fuse.passes.emission.parts import PartsEmitter
from opt_fuse.passes.emission.scopes import Dimensions, Scopes, spread, union
from opt_fuse.passes.emission.shuffles import ShuffleEmitter
from opt_fuse.passes.emission.start import request_weights
from opt_fuse.passes.emission.tile_loop import each_tile
from opt_fuse.passes.planning.plan import KernelPlan
from opt_fuse.passes.planning.schedule import Store
from opt_fuse.passes.planning.skipping import needed_if, stores_if

_ATOMICS = {kind.combiner: kind for kind in AtomicKind}
_ReadyStore = tuple[str | Scatter, list[ir.Value]]
"""The op that does a store, or its scatter, and its operands."""


class SectionEmitter:
    """Builds into a block, once."""

    def __init__(
        self,
        kernel: KernelPlan,
        plan: KernelPlan,
        block: ir.Block,
        pointers: Sequence[ir.Value],
        parameter: Callable[[Param | Variable], ir.Value],
        length: ir.Value | None,
        first_turn: ir.Value | None = None,
    ) -> None:
        """`length` is that of the batch axis. `first_turn` counts earlier sections' programs."""
        self._plan, self._length, self._first_turn = plan, length, first_turn
        self._end: Index | None = None
        """The length of the batch axis, if a tile may reach beyond it."""
        self._scopes = Scopes(block)
        self._indices = IndexEmitter(self._scopes, pointers)
        self._values = ShuffleEmitter(plan, self._scopes, self._indices, parameter)
        emitters = self._scopes, self._indices, self._values
        self._parts = PartsEmitter(kernel, *emitters) if plan.parts > 1 else None

    def emit(self, prefetches: bool = True, computes: bool = True) -> None:
        with self._scopes.at(self._scopes.root), ExitStack() as blocks:
            mapping, tiles = self._assign_programs(blocks)
            stores = [self._in_program(each, mapping, tiles) for each in self._plan.schedule.stores]
            values = [store.write.value for store in stores]
            if masks := stores_if(stores, self._scopes.scalars):
                is_live = self._values.tensor(expr.all_of(masks)).value
                blocks.enter_context(self._scopes.only_if(is_live))
            self._values.needed_if = needed_if(stores, self._scopes.scalars)
            if prefetches and self._plan.schedule.dots:
                own = self._parts.own_parts(values) if self._parts else values
                request_weights(self._plan, own, self._scopes, self._indices)
            if not computes:
                return
            blocks.enter_context(self._whole_sums(stores, mapping))
            self._values.expect(values)
            outside = self._computed([store for store in stores if not store.loops])
            for loops in self._plan.nests:
                self._emit_nest([store for store in stores if store.loops == loops])
            self._store(outside, ())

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
            length = self._indices.add_length(batch, self._length, mapping[batch.axis])
            lanes = grid[batch.axis].lanes
            counts[batch.axis] = (length + (lanes - 1)) // lanes
            self._end = length if batch.unit % lanes else None
        program = build("tt.get_program_id", [], I32.type, axis=0) if grid or self._parts else None
        program = self._parts.tile_of(program) if self._parts else program
        if program is not None and self._first_turn is not None:
            program = self._in_section(program)
        if self._plan.persistent:
            emitters = self._plan, self._scopes, self._indices
            program = blocks.enter_context(each_tile(program, counts.values(), *emitters))
        numbers = self._tile_numbers(program, list(counts.values())) if grid else []
        for variable, value in zip(tiles.values(), numbers, strict=True):
            self._scopes.scalars[variable] = (value, self._scopes.root)
        return mapping, tiles

    def _in_section(self, program: ir.Value) -> ir.Value:
        """The position of a program's first tile among those of this section."""
        if not self._plan.persistent:
            first = self._first_turn
            first = arith("divsi", first, self._plan.parts) if self._parts else first
            # It is never negative, but AMD's back end uses buffer loads only where it sees that.
            return arith("maxsi", arith("subi", program, first), 0)
        # The program after the one that took the last tile of the section before goes first.
        count = build("tt.get_num_programs", [], I32.type, axis=0)
        ahead = arith("subi", count, arith("remui", self._first_turn, count))
        return arith("remui", arith("addi", program, ahead), count)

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
        operands: list[_ReadyStore] = []
        for store in stores:
            write, value = store.write, store.write.value
            held = self._scopes.dimensions_of(value.grains)
            if (conditions := undecided(store.conditions)) is None:
                continue
            if described := self._through_descriptor(store, conditions, held):
                operands.append(("tt.descriptor_store", described))
                continue
            pointer = self._indices.pointer(write.buffer, value.format, write.offset, held)
            dimensions, scatter = union(held, pointer.dimensions), store.original.scatter
            if scatter and conditions:  # Its axes need not all show in its value or its offset.
                dimensions = union(dimensions, self._indices.mask(conditions).dimensions)
            given = [spread(pointer, dimensions), self._values.value(value, dimensions)]
            if conditions:
                given.append(spread(self._indices.mask(conditions), dimensions))
            operands.append((scatter or "tt.store", given))
        return operands

    def _through_descriptor(
        self, store: Store, conditions: Conditions, held: Dimensions
    ) -> list[ir.Value] | None:
        """The copy engine writes when it likes, so it gets nothing that the kernel also reads."""
        plan, write = self._plan, store.write
        if not plan.stores.through_descriptors or store.loops or plan.schedule.overwritten:
            return None
        if store.original.scatter:
            return None
        value = self._values.value(write.value, held)
        return descriptor_store(write, conditions, value, plan, self._scopes, self._indices)

    def _store(self, operands: Sequence[_ReadyStore], loops: tuple[Axis, ...]) -> None:
        if self._plan.schedule.overwrites(loops):
            # Another warp of this program may not have read these elements yet.
            create(BARRIER)
        for how, values in operands:
            if isinstance(how, str):
                create(how, values)
            elif how.combiner:
                kind, type_ = _ATOMICS[how.combiner], values[1].type
                order = {"sem": MemoryOrder.RELAXED, "scope": MemoryScope.GPU}
                build("tt.atomic_rmw", values, type_, atomic_rmw_op=kind, **order)
            else:
                create("tt.store", values, (), {MAY_COLLIDE: ir.UnitAttr.get()})


def _up_to(store: Store, axis: Axis, position: Index, end: Index | None) -> Store:
    """A store with an axis at a position. From `end` on, nothing is loaded or stored."""

    def change(index: Index) -> Index:
        return moved(index, axis, position, lambda data: expr.rewrite(data, rule))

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

"""Raises one launch: finds its stores, places them, and walks back from each."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.attributes import DescriptorReduction
from opt_fuse.dialects_ext.bindings import ir, ops_in, source_line, walk
from opt_fuse.dialects_ext.builder import get_attribute
from opt_fuse.dialects_ext.expr import Const, Expr, Load, Param, Variable, Write
from opt_fuse.dialects_ext.expr.combiners import identity
from opt_fuse.dialects_ext.expr.group import Buffer
from opt_fuse.dialects_ext.expr.index import Atom, Axis, Index, first_choice
from opt_fuse.dialects_ext.expr.loaded import Loaded
from opt_fuse.dialects_ext.expr.ranges import Conditions, lies_in, undecided
from opt_fuse.dialects_ext.expr.tables import ANALYSIS_LIMIT, fits_int64, has_table, tidy
from opt_fuse.dialects_ext.numerics.formats import I1, format_of, shape_of
from opt_fuse.dialects_ext.traits import Effect, traits_of
from opt_fuse.passes.analysis.normal_form import normalize
from opt_fuse.passes.analysis.overlap import as_load, locate, may_overlap
from opt_fuse.passes.analysis.shuffles import LONGEST_WINDOW, as_shuffle, shortest_window
from opt_fuse.passes.raising import branches, contractions, integers, loops
from opt_fuse.passes.raising.addresses import require_loaded
from opt_fuse.passes.raising.memory import Descriptor, Memory, Store, base_address
from opt_fuse.passes.raising.placement import Placer
from opt_fuse.passes.raising.reasons import (
    CARRIED_IN_MEMORY,
    DATA_DEPENDENT,
    IRREGULAR_ACCESS,
    OUT_OF_BOUNDS,
    RACE,
    UNSUPPORTED_OP,
)
from opt_fuse.passes.raising.reductions import simplify_reductions
from opt_fuse.passes.raising.scatters import Scattered, combined, numbering
from opt_fuse.passes.raising.scope import Found, Frame, Scope
from opt_fuse.passes.raising.sizes import Size
from opt_fuse.passes.raising.trips import Loop
from opt_fuse.passes.raising.walk import Query, Walker, picks
from opt_fuse.passes.remarks import Refusal


@dataclass(frozen=True)
class Address:
    """A pointer argument: a slot, and bytes from the start of its storage."""

    buffer: int
    offset: int


@dataclass(frozen=True)
class HostDescriptor:
    address: Address
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    pads_with_nan: bool


@dataclass(frozen=True)
class LaunchShape:
    """All that raising needs to know of a launch beside its kernel. Equal launches share one."""

    grid: tuple[Index | int, ...]
    buffers: tuple[Buffer, ...]
    arguments: tuple[Address | HostDescriptor | Param | Variable | Index, ...]
    may_contract: bool
    has_mx: bool = False
    """Whether the GPU has an instruction for `tt.dot_scaled`."""
    size: Size | None = None
    """An unknown batch size, which the grid and the arguments that are indices depend on."""
    constants: tuple[tuple[int, Const], ...] = ()
    """The buffers that hold one integer which the program fills in, by slot."""


_Branches = tuple[tuple[ir.Block, int, list[Expr]], ...]
"""The blocks round an op that data decides to run: each with its depth of loops, and that data."""

_FEWEST_STAGES = 3
_FLOAT_EXTREMES = ({"arith.maxsi", "arith.minui"}, {"arith.minsi", "arith.maxui"})
"""Triton's atomic maximum and minimum of floats are two integer atomics, one for each sign."""


def raise_launch(kernel: ir.Operation, shape: LaunchShape) -> tuple[Write, ...]:
    """What a launch writes, in terms of memory as it was before. Raises a `Refusal`."""
    try:
        return _as_butterfly(kernel, shape) or Raiser(kernel, shape).writes()
    except RecursionError:
        raise ANALYSIS_LIMIT("its expressions nest too deeply", kernel) from None


def _as_butterfly(kernel: ir.Operation, shape: LaunchShape) -> tuple[Write, ...] | None:
    """The writes with shuffles, if the kernel mixes its lanes in too many stages to spell out."""
    stages = list(filter(picks, walk(kernel)))
    if len(stages) < _FEWEST_STAGES and all(op.parent == kernel for op in stages):
        return None
    writes = None
    with suppress(Refusal):
        found = Raiser(kernel, shape, LONGEST_WINDOW).writes()
        values = [write.value for write in found]
        if expr.nesting(values, as_shuffle) >= _FEWEST_STAGES:
            writes = found
            # Try the shortest window too, so that an emitted tile may be smaller than the author's.
            writes = Raiser(kernel, shape, shortest_window(values)).writes()
    return writes


class Raiser:
    def __init__(self, kernel: ir.Operation, shape: LaunchShape, window: int = 0) -> None:
        self._kernel, self._buffers, self._size = kernel, shape.buffers, shape.size
        arguments: dict[ir.Value, Found] = {}
        self._variables: dict[ir.Value, Variable] = {}
        descriptors, body = {}, kernel.regions[0].blocks[0]
        for value, given in zip(body.arguments, shape.arguments, strict=True):
            if isinstance(given, HostDescriptor):
                sizes = tuple(map(Index.of, given.shape))
                address = self._address(given.address)
                descriptors[value] = Descriptor(address, sizes, given.strides, given.pads_with_nan)
            elif isinstance(given, Address):
                arguments[value] = self._address(given)
            elif isinstance(given, Index):
                arguments[value] = given
            elif isinstance(given, Variable):
                self._variables[value] = given
            else:
                is_data = given.format.is_float or given.format is I1
                arguments[value] = given if is_data else Index.of(int(given.number))
        order = {op: position for position, op in enumerate(walk(kernel))}
        self._memory = Memory(shape.buffers, descriptors, order, dict(shape.constants))
        rules = branches.RULES | contractions.rules(shape.has_mx) | loops.RULES | self._memory.rules
        if self._variables:
            rules |= {"tt.func.argument": self._argument, "tt.load": self._load}
        self._walker = Walker(arguments, shape.grid, shape.may_contract, rules, window)
        counts = list(map(Index.of, shape.grid))
        self._program = tuple(self._walker.new_axis(count.bounds[1]) for count in counts)
        pairs = zip(counts, self._program, strict=True)
        self._launched = tuple(count - 1 - axis.index for count, axis in pairs if count.terms)
        self._redundant: list[tuple[Store, Write]] = []
        """The stores that only repeat an earlier one. Later stores must still come after them."""

    def _address(self, address: Address) -> Index:
        return base_address(address.buffer, self._buffers[address.buffer]) + address.offset

    def _argument(self, walker: Walker, op: ir.Operation, query: Query) -> Found:
        if query.value not in self._variables:
            return branches.RULES["tt.func.argument"](walker, op, query)
        if query.as_index:
            raise DATA_DEPENDENT("an address, a loop bound or a mask depends on a variable")
        return self._variables[query.value]

    def _load(self, walker: Walker, op: ir.Operation, query: Query) -> Found:
        """Under a mask that is data, an emitted kernel would read all that its author's skips."""
        if len(op.operands) > 1:
            mask = walker.data(op.operands[1], query.lanes, query.scope)
            if any(isinstance(node, Variable) for node in expr.nodes([mask])):
                raise DATA_DEPENDENT("the mask of a load depends on a variable")
        return self._memory.rules["tt.load"](walker, op, query)

    def writes(self) -> tuple[Write, ...]:
        if any(axis.size == 0 for axis in self._program):
            return ()
        scope = Scope(tuple(axis.index for axis in self._program))
        stores = list(self._stores(self._kernel, scope, (), self._launched, ()))
        self._memory.stores = [store for store in stores if not store.is_scatter]
        # The loads that were answered so far did not see these stores, so drop those answers.
        self._walker.forget()
        done: list[tuple[Store, Write]] = []
        scatters = []
        for store in stores:
            try:
                if store.is_scatter:
                    scatters.append(self._scattered(store))
                else:
                    done = self._add(done, store)
            except Refusal as refusal:
                refusal.where = refusal.where or source_line(store.op.location)
                raise
        done += combined(scatters, [write for _, write in done]) if scatters else []
        return tuple(self._checked(store, normalize(write)) for store, write in done)

    def _stores(
        self,
        holder: ir.Operation,
        scope: Scope,
        counters: tuple[Axis, ...],
        live: Conditions,
        around: _Branches,
    ) -> Iterator[Store]:
        """Every store inside an op, in program order."""
        for block in (block for region in holder.regions for block in region.blocks):
            effects = [op for op in ops_in(block) if _has_effect(op)]
            if not effects:
                continue
            reached, data = _separated(branches.reached(self._walker, block, scope), effects[0])
            if (here := undecided(live + reached)) is None:
                continue
            inner = (*around, (block, len(scope.frames), data)) if data else around
            for op in effects:
                if op.name == "scf.if":
                    yield from self._stores(op, scope, counters, here, inner)
                elif traits_of(op).is_loop and not _tests_with_effect(op):
                    loop = Loop(self._walker, op, scope)
                    if loop.most_trips:
                        counter = self._walker.new_axis(loop.most_trips)
                        inside = scope.enter(Frame(op, counter.index))
                        runs = (*here, loop.runs(counter.index))
                        yield from self._stores(op, inside, (*counters, counter), runs, inner)
                elif _is_store(op):
                    yield from self._place(op, scope, counters, here, inner)
                else:
                    raise UNSUPPORTED_OP(f"it holds '{op.name}'", op)

    def _place(
        self,
        op: ir.Operation,
        scope: Scope,
        counters: tuple[Axis, ...],
        live: Conditions,
        around: _Branches,
    ) -> list[Store]:
        format = format_of(op.operands[1].type)
        lanes = tuple(map(self._walker.new_axis, shape_of(op.operands[1].type)))
        position = tuple(lane.index for lane in lanes)
        address, mask = self._memory.access(self._walker, op, format, position, scope)
        # An atomic at a known place applies its identity where data masks it.
        is_total = op.name == "tt.atomic_rmw" and not address.has_data
        conditions, data = (integers.implied(mask)[0], []) if is_total else _separated(mask, op)
        data += [] if is_total else [each for *_, masks in around for each in masks]
        is_scatter = address.has_data or bool(data)
        nest = tuple(zip((frame.op for frame in scope.frames), counters, strict=True))
        placer, scalars = Placer(self._walker.new_axis, self._size), self._program + counters
        blocks, stores = tuple((block, depth) for block, depth, _ in around), []
        try:
            for target in self._memory.targets(op, format, address):
                offset, own = target.offset, live + conditions + target.conditions
                offset = numbering(offset, data, scalars + lanes) if is_scatter else offset
                stores += [
                    Store(op, target.buffer, format, box, self._program, nest, lanes, blocks)
                    for box in placer.place(offset, own, scalars, lanes)
                ]
        except Refusal as refusal:
            refusal.where = source_line(op.location)
            raise
        return [replace(store, is_scatter=is_scatter) for store in stores]

    def _scattered(self, store: Store) -> Scattered:
        walker, (lanes, scope) = self._walker, store.at({})
        address, mask = self._memory.access(walker, store.op, store.format, lanes, scope)
        target, *others = self._memory.targets(store.op, store.format, address)
        if others or (store.op.name != "tt.atomic_rmw" and store.is_atomic):
            raise DATA_DEPENDENT("it scatters to a choice of buffers, or adds through a descriptor")
        value = walker.data(store.op.operands[1], lanes, scope)
        combiner = _atomic_combiner(store) if store.is_atomic else ""
        for axis in store.placement.repeats if combiner else ():
            value = expr.reduce(combiner, value, axis)
        parts = [_settled(each, scope) for each in (value, mask, store.reached(walker, scope))]
        offset = target.offset.map_atoms(partial(_settled_atom, scope=scope))
        stored: list[Expr | Index] = [*parts, offset]
        for part in stored:
            if any(axis in part.grains for axis in store.placement.repeats):
                raise self._repeated(store, part)
        if first_choice([offset]) is not None:
            raise IRREGULAR_ACCESS("a scatter's offset is clamped or chosen")
        return Scattered.of(store, self._buffers[store.buffer], offset, parts, combiner)

    def _add(self, done: list[tuple[Store, Write]], store: Store) -> list[tuple[Store, Write]]:
        """The writes so far, followed by one more store."""
        box = store.placement
        lanes, scope = store.at({})
        value = self._walker.data(store.op.operands[1], lanes, scope)
        if store.is_atomic:
            combiner = _atomic_combiner(store)
            mask = self._memory.access(self._walker, store.op, store.format, lanes, scope)[1]
            mask = expr.all_of([store.reached(self._walker, scope), mask])
            value = expr.select(mask, value, identity(combiner, store.format))
            for axis in box.repeats:
                value = expr.reduce(combiner, value, axis)
        value = _settled(value, scope)
        if any(axis in value.grains for axis in box.repeats):
            raise self._repeated(store, value)
        write = Write(store.buffer, box.axes, box.offset, value)
        before: Expr = as_load(write)
        kept = []
        for earlier, written in done:
            if written.buffer != write.buffer or not may_overlap(written, as_load(write)):
                kept.append((earlier, written))
                continue
            same_type = earlier.format is store.format
            inside = same_type and locate(written.axes, written.offset, write.offset, ())
            covered = same_type and locate(write.axes, write.offset, written.offset, ())
            previous = None
            if inside and not inside.conditions:
                previous = expr.substitute(written.value, inside.position)
            if previous is value and not (earlier.is_atomic or store.is_atomic):
                self._redundant.append((store, write))
                return done
            if not covered or covered.conditions or (store.is_atomic and previous is None):
                raise RACE("two stores write some of the same elements")
            if earlier.is_atomic and store.is_atomic:
                kinds = {_atomic_combiner(earlier), combiner}
                if len(kinds) > 1 and kinds not in _FLOAT_EXTREMES:
                    raise RACE("atomics of two kinds, whose order matters, meet at one element")
            else:
                self._require_order(earlier, written, store, write)
            before = previous or before
        for earlier, written in self._redundant:
            if written.buffer == write.buffer and may_overlap(written, as_load(write)):
                self._require_order(earlier, written, store, write)
        if store.is_atomic:
            # An atomic float add may flush subnormals, so it is never exact.
            total = expr.op(combiner, [before, value], contract=combiner == "arith.addf")
            write = replace(write, value=total)
        return [*kept, (store, write)]

    def _repeated(self, store: Store, value: Expr | Index) -> Refusal:
        """Why a store may not give one element several values."""
        machine = store.placement.machine
        counting = {axis for _, counter in store.loops for axis in machine[counter].grains}
        if counting.issuperset(axis for axis in store.placement.repeats if axis in value.grains):
            return CARRIED_IN_MEMORY("iterations store different values to one element")
        return RACE("lanes or programs may store different values to one element")

    def _require_order(self, earlier: Store, written: Write, later: Store, write: Write) -> None:
        """Prove that each element of one store is stored before the other store reaches it."""
        covered = locate(write.axes, write.offset, written.offset, ())
        if covered is None or covered.conditions or earlier.format is not later.format:
            raise RACE("two stores write some of the same elements")
        scope = later.any_writer(covered.position, "later")
        if not self._memory.comes_first(earlier, {}, later.op, scope, ()):
            raise CARRIED_IN_MEMORY("a store is overwritten in a later iteration")

    def _checked(self, store: Store, write: Write) -> Write:
        if write.scatter:  # Its mask may be all that keeps a load from running.
            write = replace(write, value=expr.rewrite(write.value, self._kept_inside))
        for node in [*[as_load(write)] * (not write.scatter), *expr.nodes([write.value])]:
            if any(map(has_table, node.indices)) or any(a.size >= 1 << 48 for a in node.grains):
                raise IRREGULAR_ACCESS("an offset or a mask follows no formula", store.op)
            if not fits_int64(node.indices):
                raise ANALYSIS_LIMIT("its index arithmetic needs more than 62 bits", store.op)
            if isinstance(node, Load):
                count = self._buffers[node.buffer].bytes // node.format.bytes
                if not lies_in(node.offset, 0, count - 1, node.guards):
                    buffer = f"its buffer of {count:,} elements"
                    raise OUT_OF_BOUNDS(f"an access behind this store may leave {buffer}", store.op)
        return write

    def _kept_inside(self, node: Expr) -> Expr:
        if not isinstance(node, Load):
            return node
        guards = self._memory.inside(node.buffer, node.format, node.offset, node.guards)
        return expr.load(node.format, node.buffer, node.offset, guards)


def _separated(mask: Expr, op: ir.Operation) -> tuple[Conditions, list[Expr]]:
    try:
        conditions, data = integers.separated(mask)
        for each in data:
            require_loaded(each, "whether an element is stored")
    except Refusal as refusal:
        refusal.where = source_line(op.location)
        raise
    return conditions, data


def _settled(value: Expr, scope: Scope) -> Expr:
    if scope.facts:
        value = expr.rewrite(value, partial(integers.assuming, facts=scope.facts))
    return simplify_reductions(expr.rewrite(value, _without_choices))


def _settled_atom(atom: Atom, scope: Scope) -> Index:
    if isinstance(atom, Loaded):
        atom = type(atom)(_settled(atom.value, scope), atom.bounds)
    return Index({atom: 1})


def _without_choices(leaf: Expr) -> Expr:
    """Turn a clamped or selected index into a select of values, each with an index of its own."""
    leaf = expr.map_indices(leaf, tidy)
    if (fork := first_choice(leaf.indices)) is None:
        return leaf
    sides = (
        expr.map_indices(leaf, partial(Index.settle, condition=fork, holds=holds), (guard,))
        for holds, guard in ((True, fork), (False, -1 - fork))
    )
    return expr.select(expr.within([fork]), *map(_without_choices, sides))


def _is_store(op: ir.Operation) -> bool:
    """Whether an op writes in a way that can be placed: under a mask, or to a whole block."""
    traits = traits_of(op)
    return traits.effect in (Effect.WRITE, Effect.ATOMIC) and bool(traits.mask or traits.starts)


def _has_effect(op: ir.Operation) -> bool:
    if op.name == "tt.call":
        return _has_effect(branches.callee_of(op))
    if traits_of(op).effect not in (Effect.NONE, Effect.READ, Effect.TIMING):
        return True
    blocks = (block for region in op.regions for block in region.blocks)
    return any(_has_effect(inner) for block in blocks for inner in ops_in(block))


def _tests_with_effect(loop: ir.Operation) -> bool:
    """A `while` runs its test once more than its body."""
    return loop.name == "scf.while" and any(map(_has_effect, ops_in(loop.regions[0].blocks[0])))


def _atomic_combiner(store: Store) -> str:
    if store.op.name == "tt.atomic_rmw":
        if combiner := get_attribute(store.op, "atomic_rmw_op").combiner:
            return str(combiner)
    elif get_attribute(store.op, "kind") is DescriptorReduction.ADD:
        return "arith.addf" if store.format.is_float else "arith.addi"
    raise UNSUPPORTED_OP("it holds an atomic that is no sum, maximum or minimum")

"""How one kernel does all the writes of a group: which axes go to programs, and which to loops."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.expr import Dot, Expr, Gather, Load, Reduce, Reduction, Write
from opt_fuse.dialects_ext.expr.index import Axis, Index, ceil_div
from opt_fuse.dialects_ext.expr.loaded import data_in
from opt_fuse.dialects_ext.expr.ranges import Conditions, decide
from opt_fuse.dialects_ext.expr.scaled import SCALED, scaled_sides
from opt_fuse.dialects_ext.refusals import cached_with_refusals
from opt_fuse.passes.analysis.normal_form import normalize, reindex, split_axis
from opt_fuse.passes.analysis.overlap import locate, may_overlap
from opt_fuse.passes.analysis.shuffles import is_true_reduction, shuffles_in
from opt_fuse.passes.planning.gathers import placed, positions_in, without_gathers
from opt_fuse.passes.remarks import Reason

IN_PLACE = Reason(
    "in-place",
    "The merged kernel would overwrite memory that another of its programs still has to read.",
    "Write that result to a buffer of its own",
)
CUT_SCALE_GROUPS = Reason(
    "cut-scale-groups",
    "A `tt.dot_scaled` would get codes in other groups than those that share a scale.",
    "Give each `tl.dot_scaled` whole groups, in the order of K",
)
SHUFFLED_DOT = Reason(
    "shuffled-dot",
    "A butterfly, such as a Hadamard rotation, reads the result of a dot. It needs whole runs of "
    "lanes, and the dot's tiles need not hold them.",
    "Nothing: the butterfly merges with what follows it",
)
COSTLY_INDEX = Reason(
    "costly-index",
    "The index of a gather or a scatter would come from a dot or a long reduction in its own "
    "kernel, which each tile would repeat.",
    "Nothing: the index is best stored once",
)

MAX_NODES = 600
MAX_CHAIN = 120
MAX_NESTING = 6
MAX_INDEX_TERMS = 64

TOO_LARGE = Reason(
    "too-large",
    f"The kernel would hold over {MAX_NODES} ops, a chain of over {MAX_CHAIN}, "
    f"reductions over {MAX_NESTING} deep, or an index of over {MAX_INDEX_TERMS} terms.",
    "Nothing: so large a kernel would spill registers",
)

_SHORTEST_SIDE = 16

_CHEAP_REDUCTION = 1024
"""The most terms of a reduction that each program may repeat, rather than lose parallelism."""


@dataclass(frozen=True)
class Store:
    """A write, over axes that it shares with the others of its kernel."""

    write: Write
    conditions: Conditions
    """A scatter's mask, and what cuts a shared axis short where the write's own is shorter."""
    original: Write
    loops: tuple[Axis, ...] = ()
    """The axes that each program steps through, outermost first."""


@dataclass(frozen=True)
class Schedule:
    grid: tuple[Axis, ...]
    """The axes that are tiled over programs. A store that lacks one is done by its first tile."""
    stores: tuple[Store, ...]
    overwritten: frozenset[Store] = frozenset()
    """The stores to memory that the kernel also reads."""

    @cached_property
    def nodes(self) -> list[Expr]:
        return list(expr.nodes(store.write.value for store in self.stores))

    @cached_property
    def dots(self) -> list[Dot]:
        return [node for node in self.nodes if isinstance(node, Dot)]

    def overwrites(self, loops: tuple[Axis, ...]) -> bool:
        """Whether the stores in these loops overwrite memory that the kernel reads."""
        return any(store.loops == loops for store in self.overwritten)


def sides_of(dot: Dot) -> tuple[Axis | None, Axis | None]:
    """A dot's M and N, among the axes of each operand alone. An axis of size 1 has vanished.

    Of several, it is the one with the shortest stride that fills a tile, or else the longest.
    """

    def own(side: Expr, other: Expr) -> Axis | None:
        axes = [axis for axis in dot.grains if axis in side.grains and axis not in other.grains]
        if len(axes) < 2:
            return next(iter(axes), None)
        offsets = [node.offset for node in expr.nodes([side]) if isinstance(node, Load)]

        def merit(axis: Axis) -> tuple[bool, int, int, Axis]:
            stride = max((abs(offset.terms.get(axis, 0)) for offset in offsets), default=0)
            # Along an axis that picks another matrix, such as an expert's, no tile is contiguous.
            is_routed = any(axis in each.grains for each in data_in(offsets))
            return not is_routed, min(axis.size, _SHORTEST_SIDE), -stride, axis

        return max(axes, key=merit)

    return own(dot.lhs, dot.rhs), own(dot.rhs, dot.lhs)


def largest_dot(plan: Schedule) -> Dot:
    """The dot with the most products."""

    def products(dot: Dot) -> int:
        return dot.axis.size * math.prod(ceil_div(a.size, g) for a, g in dot.grains.items())

    return max(plan.dots, key=products)


def dots_in(roots: Iterable[Expr]) -> list[Dot]:
    return [node for node in expr.nodes(r for r in roots if r.height) if isinstance(node, Dot)]


def reductions_of_dots(roots: Iterable[Expr]) -> list[Reduce]:
    """The reductions along a dot's rows or columns, as opposed to those over its scale groups."""
    return [
        node
        for node in expr.nodes(roots)
        if isinstance(node, Reduce)
        and any((node.axis in d.lhs.grains) != (node.axis in d.rhs.grains) for d in dots_in([node]))
    ]


def check_size(writes: Sequence[Write]) -> None:
    values = [write.value for write in writes]
    if (count := sum(1 for _ in expr.nodes(values))) > MAX_NODES:
        raise TOO_LARGE(f"one kernel would hold {count} ops")
    if (chain := expr.depth(values)) > MAX_CHAIN:
        raise TOO_LARGE(f"one kernel would hold a chain of {chain} ops")
    if expr.nesting(values, is_true_reduction) > MAX_NESTING:
        raise TOO_LARGE(f"one kernel would nest over {MAX_NESTING} reductions")


def check_indices(merged: Sequence[Write], parts: Sequence[Write]) -> None:
    """Each merge may double an index's length, as in a chain of transposes that do not cancel."""

    def longest(writes: Sequence[Write]) -> int:
        nodes = expr.nodes(write.value for write in writes if not write.value.is_affine)
        return max((index.length for node in nodes for index in node.indices), default=0)

    if (length := longest(merged)) > MAX_INDEX_TERMS and length > longest(parts):
        raise TOO_LARGE(f"one kernel would hold an index of {length} terms")


@cached_with_refusals
def schedule(writes: tuple[Write, ...]) -> Schedule:
    """Raises a `Refusal` if no order of the loads and stores is safe."""
    if dots_in(each.source for each in shuffles_in(write.value for write in writes)):
        raise SHUFFLED_DOT("a butterfly would mix the lanes of a dot's result")
    if any(write.value.gathers for write in writes):
        _check_gathers(writes)
    stores = [
        Store(replace(write, value=without_gathers(write.value)), (), write)
        for write in map(normalize, writes)
    ]
    stores.sort(key=lambda store: _importance(store.write), reverse=True)
    if not dots_in([stores[0].write.value]):
        stores = _reshape_alike(stores)
        stores = _split_ragged_groups(stores, outermost_reductions([stores[0].write.value]))
        stores = _reshape_alike(stores)
    elif over_dots := reductions_of_dots([stores[0].write.value]):
        stores = _reshape_alike(_split_ragged_groups(stores, over_dots))
    main = stores[0].write
    stores = [stores[0], *(_share_axes(store, main) for store in stores[1:])]
    grid = _grid(main, [store.write.value for store in stores])
    stores = [replace(s, loops=tuple(a for a in s.write.axes if a not in grid)) for s in stores]
    stores = list(map(_placed, stores))
    plan = Schedule(grid, tuple(stores), _overwritten(grid, stores))
    _check_scaled(plan)
    return plan


def _check_scaled(plan: Schedule) -> None:
    for node in plan.nodes:
        is_scaled = any(isinstance(it, expr.Op) and it.name == SCALED for it in node.children)
        if is_scaled and not (isinstance(node, Dot) and scaled_sides(node)):
            raise CUT_SCALE_GROUPS("a scaled dot would not take its groups whole")


def _placed(store: Store) -> Store:
    write, conditions = placed(store.write)
    return replace(store, write=write, conditions=(*store.conditions, *conditions))


def _check_gathers(writes: Sequence[Write]) -> None:
    """A plan sees neither what a position is made of, nor which program reaches an element."""
    nodes = list(expr.nodes(write.value for write in writes))
    positions = positions_in(nodes)
    if dots_in(positions) or any(
        terms_of(each) > _CHEAP_REDUCTION for each in outermost_reductions(positions)
    ):
        raise COSTLY_INDEX("an index would come from a dot or a long reduction")
    for dot in dots_in(without_gathers(write.value) for write in writes):
        sweeps = (it for it in outermost_reductions(dot.children) if it.grains.get(dot.axis) == 1)
        if any(terms_of(each) > _CHEAP_REDUCTION for each in sweeps):
            raise COSTLY_INDEX("by its index, each element of an operand would repeat a reduction")
    routed = set(expr.nodes([*positions, *(node for node in nodes if isinstance(node, Gather))]))
    for write, load in itertools.product(writes, (n for n in nodes if isinstance(n, Load))):
        is_routed = load.buffer == write.buffer and (write.scatter or load in routed)
        if is_routed and may_overlap(write, load):
            raise IN_PLACE("by an index that is data, it may overwrite what it reads")


def _size(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def _importance(write: Write) -> tuple[bool, int, int]:
    return bool(dots_in([write.value])), _size(write.axes), write.value.height


def _prefixes(write: Write) -> list[int]:
    return list(itertools.accumulate((axis.size for axis in write.axes), operator.mul))


def _reduces_runs(write: Write, total: int) -> bool:
    """Whether each element of a write reduces one contiguous run of `total` elements in all."""
    return any(
        isinstance(node, Load) and node.offset.terms.get(reduction.axis) == 1
        for reduction in outermost_reductions([write.value])
        if _size(write.axes) * reduction.axis.size == total
        for node in expr.nodes(reduction.children)
    )


def _reshape_alike(stores: Sequence[Store]) -> list[Store]:
    """Split the axes of each store where the largest ones are split, or reduced."""
    total, is_map = _size(stores[0].write.axes), not stores[0].write.value.height
    models = [
        store.write
        for store in stores
        if _size(store.write.axes) == total or (is_map and _reduces_runs(store.write, total))
    ]
    cuts = sorted({cut for write in models for cut in _prefixes(write)})

    def refine(store: Store) -> Store:
        write = store.write
        for cut in cuts if not store.conditions else ():
            for axis, end in zip(write.axes, _prefixes(write), strict=True):
                start = end // axis.size
                if start < cut < end and cut % start == 0 and end % cut == 0:
                    write = split_axis(write, axis, end // cut)
        return replace(store, write=write)

    main = refine(stores[0])
    return [main, *(s if _is_transposed(s.write, main.write) else refine(s) for s in stores[1:])]


def _is_transposed(write: Write, main: Write) -> bool:
    """Whether a write has the first axes of another in another order, as column-major scales do."""
    own, first = ([axis.size for axis in each.axes[: len(write.axes)]] for each in (write, main))
    return own != first and sorted(own) == sorted(first)


def _split_ragged_groups(stores: Sequence[Store], reductions: Sequence[Reduction]) -> list[Store]:
    """Where the last group of a reduction is short, pad the axis so that groups are an axis."""
    main = stores[0].write
    grained = [
        (g, axis) for r in reductions for axis, g in r.grains.items() if g > 1 and axis in main.axes
    ]
    if not grained:
        return list(stores)
    group, ragged = min(grained)
    place = main.axes.index(ragged)

    def split(store: Store) -> Store:
        axes = store.write.axes
        if place >= len(axes) or axes[place].size != ragged.size:
            return store
        name = axes[place].name
        outer, inner = Axis(f"{name}.0", ceil_div(ragged.size, group)), Axis(f"{name}.1", group)
        position = outer.index * group + inner.index
        split_axes = (*axes[:place], outer, inner, *axes[place + 1 :])
        write = reindex(store.write, split_axes, {axes[place]: position})
        return Store(write, (ragged.size - 1 - position,), store.original)

    return list(map(split, stores))


def _share_axes(store: Store, main: Write) -> Store:
    """Rename a store's axes to the main store's, in the way that shares the most work."""
    write, stretch = store.write, bool(dots_in([main.value]))
    sizes = {axis.size for axis in main.axes}
    if write.axes == main.axes and len(sizes) == len(main.axes) and not stretch:
        return store  # No other naming shares more.
    known = set(expr.nodes([main.value]))

    def choices(place: int, axis: Axis) -> list[Axis]:
        fitting = [a for a in main.axes if a.size == axis.size or (stretch and a.size > axis.size)]
        return [*fitting, Axis(f"loop{place}", axis.size)]

    def renamed(axes: tuple[Axis, ...]) -> Store:
        pairs = list(zip(write.axes, axes, strict=True))
        mapping = {old: new.index for old, new in pairs}
        conditions = [condition.substitute(mapping) for condition in store.conditions]
        conditions += [old.size - 1 - new.index for old, new in pairs if new.size > old.size]
        return Store(reindex(write, axes, mapping), tuple(conditions), store.original)

    def merit(option: Store) -> tuple[int, int, int]:
        shared = len(known.intersection(expr.nodes([option.write.value])))
        return shared, len(set(option.write.axes) & set(main.axes)), -len(option.conditions)

    options = itertools.product(*(choices(*entry) for entry in enumerate(write.axes)))
    distinct = (axes for axes in options if len(set(axes)) == len(axes))
    return max(map(renamed, itertools.islice(distinct, 64)), key=merit)


def outermost_reductions(roots: Iterable[Expr]) -> list[Reduction]:
    found, pending = dict[Expr, None](), list(roots)
    while pending:
        node = pending.pop()
        if node.height and node not in found:
            found[node] = None
            pending += () if is_true_reduction(node) else node.children
    return [node for node in found if isinstance(node, Reduction) and is_true_reduction(node)]


def terms_of(node: Reduction) -> int:
    """How many terms a reduction has, with those of the reductions that each of them needs."""
    inner = (each for each in outermost_reductions(node.children) if node.axis in each.grains)
    shares = (terms_of(each) * ceil_div(node.axis.size, each.grains[node.axis]) for each in inner)
    return max(node.axis.size, sum(shares))


def _grid(main: Write, values: Sequence[Expr]) -> tuple[Axis, ...]:
    """The main store's axes, but for those along which programs would repeat a long reduction."""
    if dots_in(values):
        costly: Sequence[Reduction] = reductions_of_dots(values)
    else:
        outermost = outermost_reductions(values)
        # Beside a reduction for each element, as in a GEMV, one that is no longer may be repeated.
        everywhere = (n for n in outermost if all(n.grains.get(axis) == 1 for axis in main.axes))
        longest = max(map(terms_of, everywhere), default=0)
        costly = [
            node
            for node in outermost
            if terms_of(node) > longest
            if node.axis.size > _CHEAP_REDUCTION
            or node.height > 1
            or node.axis.size * 8 > _size(a for a in main.axes if a not in node.grains)
        ]
    return tuple(axis for axis in main.axes if all(axis in node.grains for node in costly))


def _loads_in_context(root: Expr) -> Iterator[tuple[Load, frozenset[Axis]]]:
    """Each load, with the axes along which it is done again."""
    seen, pending = set(), [(root, frozenset[Axis]())]
    while pending:
        entry = node, around = pending.pop()
        if entry not in seen:
            seen.add(entry)
            if isinstance(node, Load):
                yield node, around.union(node.grains)
            if isinstance(node, Reduction):
                nested = not root.grains.keys() >= node.grains.keys()
                around = frozenset(node.grains) | (around if nested else frozenset())
            pending += [(child, around) for child in node.children]


def _overwritten(grid: tuple[Axis, ...], stores: Sequence[Store]) -> frozenset[Store]:
    """Check that whatever is overwritten is first read, and by the program that overwrites it.

    A kernel computes all the values of a loop nest before it stores any. Nests that overwrite
    come last, and the stores outside any loop after them.
    """
    written = {store.write.buffer for store in stores}
    nodes = expr.nodes(store.write.value for store in stores)
    if not any(isinstance(node, Load) and node.buffer in written for node in nodes):
        return frozenset()
    conflicts = [
        (writer, reader, load, context)
        for reader in stores
        for load, context in _loads_in_context(reader.write.value)
        for writer in stores
        if writer.write.buffer == load.buffer and may_overlap(writer.original, load)
    ]
    overwritten = frozenset(writer for writer, *_ in conflicts)
    late = {store.loops for store in overwritten} - {()}
    for writer, reader, load, context in conflicts:
        if reader.loops == writer.loops:
            depth = max((n + 1 for n, a in enumerate(writer.loops) if a in context), default=0)
        elif writer.loops and reader.loops in late:
            raise IN_PLACE("two of its loops would each overwrite memory that it reads")
        else:
            depth = 0
        if not _owns(writer, (*grid, *writer.loops[:depth]), load):
            raise IN_PLACE("it would overwrite elements that other programs read")
    return overwritten


def _owns(store: Store, fixed: Sequence[Axis], load: Load) -> bool:
    """Whether a load touches only elements that the store writes at the same values of `fixed`."""
    write = store.write
    if not set(fixed) <= set(write.axes) or write.value.format.bytes != load.format.bytes:
        return False
    own = Index({axis: write.offset.terms[axis] for axis in fixed})
    others = [axis for axis in write.axes if axis not in fixed]
    found = locate(others, write.offset - own, load.offset - own, load.guards)
    if found is None or found.conditions:
        return False
    return all(decide(c.substitute(found.position), load.guards) for c in store.conditions)

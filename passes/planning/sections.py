"""Divides a kernel into sections: writes that share no work, each done by programs of their own."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.expr import Dot, Load, Reduce, Write
from opt_fuse.dialects_ext.expr.group import Computation
from opt_fuse.passes.analysis.normal_form import normalize
from opt_fuse.passes.analysis.overlap import may_overlap
from opt_fuse.passes.planning.gathers import without_gathers
from opt_fuse.passes.planning.schedule import dots_in, schedule
from opt_fuse.passes.remarks import Reason

Section = tuple[Write, ...]

EQUAL_ATOMICS = Reason(
    "equal-atomics",
    "A kernel would hold one atomic scatter twice, and a plan holds equal stores once.",
    "Add twice the value, once",
)


def sections_of(computation: Computation) -> list[Computation]:
    """Those with more dots come first, and then the larger. Each has all the buffers."""
    if len(found := sections(computation.writes)) == 1:
        return [computation]
    return [Computation(computation.buffers, writes) for writes in found]


def check_schedule(writes: tuple[Write, ...]) -> None:
    """Raises a `Refusal` if no order of the loads and stores is safe."""
    for section in sections(writes):
        schedule(section)


@lru_cache(maxsize=1 << 10)
def sections(writes: tuple[Write, ...]) -> tuple[Section, ...]:
    """Writes of one shape stay together, since one loop then loads what they share once."""
    if len(writes) < 2:
        return (writes,)
    added = [write for write in writes if write.scatter and write.scatter.combiner]
    if len(set(added)) < len(added):
        raise EQUAL_ATOMICS("it adds the same values to the same elements twice")
    products = {write: dots_in([normalize(write).value]) for write in writes}
    found = _by_products(products) if any(products.values()) else _by_inputs(writes)
    return (writes,) if len(found) == 1 or _race(found) else tuple(found)


def _by_products(products: Mapping[Write, Sequence[Dot]]) -> list[Section]:
    """Products of different shapes get a section each, and the first takes the other writes.

    But what is only copied next to a product, as in a concatenation, has programs of its own.
    """
    with_dots = [write for write, dots in products.items() if dots]
    written, read = {w.buffer for w in with_dots}, _buffers(with_dots)
    copies = [
        write
        for write in products
        if write.buffer in written and not write.value.height
        if (own := _buffers([write])) and own.isdisjoint(read)
    ]
    found = _connected({write: set(map(identity_of, products[write])) for write in with_dots})
    shapes = {
        each: sorted({identity_of(d): _shape(d) for w in each for d in products[w]}.values())
        for each in found
    }
    if all(shape == shapes[found[0]] for shape in shapes.values()):
        found = [tuple(write for write in products if write not in copies)]
    else:
        found.sort(key=lambda each: (-len(shapes[each]), -sum(map(math.prod, shapes[each]))))
        found[0] += tuple(w for w, dots in products.items() if not dots and w not in copies)
    return [*found, *((write,) for write in copies)]


def _by_inputs(writes: Section) -> list[Section]:
    """With no dot, writes belong together if they share a large input, or one that is reduced."""
    uses = {write: _main_loads(write) for write in writes}
    found = _connected({write: used for write, used in uses.items() if used})
    sizes = {each: max(math.prod(axis.size for axis in w.axes) for w in each) for each in found}
    if len(set(sizes.values())) < 2:
        return [writes]
    found.sort(key=lambda each: -sizes[each])
    found[0] += tuple(write for write in writes if not uses[write])
    return found


def _main_loads(write: Write) -> set[Hashable]:
    nodes = list(expr.nodes([without_gathers(write.value)]))
    sizes = {load: math.prod(axis.size for axis in load.grains) for load in _loads(nodes)}
    large = [load for load, size in sizes.items() if size == max(sizes.values())]
    reduced = _loads([node for node in nodes if isinstance(node, Reduce)])
    return {_start(load) for load in (*large, *reduced)}


def _start(load: Load) -> tuple[int, int]:
    return load.buffer, load.offset.bounds[0]


def _buffers(writes: Sequence[Write]) -> set[int]:
    return {load.buffer for load in _loads([write.value for write in writes])}


def identity_of(dot: Dot) -> Hashable:
    """What two dots share if they are one product, whatever their axes are called."""
    return tuple(frozenset(map(_start, _loads([side]))) for side in dot.children)


def _shape(dot: Dot) -> list[int]:
    return [dot.axis.size, *sorted(axis.size for axis in dot.grains)]


def _loads(roots: Sequence[expr.Expr]) -> list[Load]:
    return [node for node in expr.nodes(roots) if isinstance(node, Load)]


def _connected(uses: dict[Write, set[Hashable]]) -> list[Section]:
    """The writes in sets that use nothing in common, all in their given order."""
    found: list[tuple[set[Write], set[Hashable]]] = []
    for write, used in uses.items():
        members = {write}
        for other in [each for each in found if not used.isdisjoint(each[1])]:
            found.remove(other)
            members, used = members | other[0], used | other[1]
        found.append((members, used))
    return [tuple(write for write in uses if write in members) for members, _ in found]


def _race(found: Sequence[Section]) -> bool:
    """Whether one section may read what another writes. Their programs run in any order."""
    loads = {each: _loads([write.value for write in each]) for each in found}
    return any(
        write.buffer == load.buffer and may_overlap(write, load)
        for writer, reader in itertools.permutations(found, 2)
        for write in writer
        for load in loads[reader]
    )

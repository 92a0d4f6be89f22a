"""Finds a product of a vector and a matrix that its author wrote as sums, with no dot.

Its loop takes *steps* along K. A step is one position of the outermost sum, with all of any short
sums inside it, and with all the fields of a word of packed weights.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.expr import Expr, Load, Op, Order, Reduce, Reduction
from opt_fuse.dialects_ext.expr.index import Axis
from opt_fuse.dialects_ext.numerics.formats import F32, F64
from opt_fuse.passes.analysis.shuffles import shuffles_in
from opt_fuse.passes.planning.fields import without_conversion
from opt_fuse.passes.planning.schedule import Schedule, Store, outermost_reductions, terms_of
from opt_fuse.targets.cost.search_space import covering
from opt_fuse.targets.cost.vector_product import prologue_lanes
from opt_fuse.targets.gpus import Gpu
from opt_fuse.targets.tiles import Tile

_SHORTEST_SIDE = 256
_MOST_ROWS = 4
"""Each row has programs of its own. More rows do better to share a tile of the matrix."""
_LONGEST_STEP = 256
_MOST_FIELDS = 32


@dataclass(frozen=True)
class VectorProduct:
    schedule: Schedule
    """With the fields of each word written out, so that no tensor repeats a word for them."""
    sums: tuple[Reduce, ...]
    step_terms: int
    """How many positions of K a step takes, to the next power of two."""

    @property
    def columns(self) -> Axis:
        return self.schedule.grid[-1]

    @cached_property
    def in_loop(self) -> list[Expr]:
        """What each step computes. The rest of a sum's terms comes before its loop."""
        found: dict[Expr, None] = {}

        def visit(node: Expr, bound: frozenset[Axis]) -> None:
            if node not in found and not bound.isdisjoint(node.grains):
                found[node] = None
                for child in node.children:
                    visit(child, bound | {node.axis} if isinstance(node, Reduce) else bound)

        for total in self.sums:
            visit(total.body, frozenset([total.axis]))
        return list(found)

    def lanes(self, node: Reduction, tile: Tile, gpu: Gpu) -> int:
        """Of a reduction's loop. A placed node has other axes, but the same length and height."""

        def is_among(nodes: Iterable[Expr]) -> bool:
            reductions = (each for each in nodes if isinstance(each, Reduce))
            return any((r.axis.size, r.height) == (node.axis.size, node.height) for r in reductions)

        whole = covering(node.axis.size)
        if is_among(self.sums):
            return min(whole, max(1, tile.block_k // self.step_terms))
        if is_among(self.in_loop):
            return whole
        return min(whole, int(prologue_lanes(tile.num_warps, gpu)))


@lru_cache(maxsize=1 << 10)
def as_vector_product(schedule: Schedule) -> VectorProduct | None:
    values = [store.write.value for store in schedule.stores]
    if schedule.dots or not schedule.grid or schedule.stores[0].loops or shuffles_in(values):
        return None
    columns = schedule.grid[-1]
    written = _products(values, columns)
    rows = math.prod(axis.size for axis in schedule.grid[:-1])
    is_large = columns.size >= _SHORTEST_SIDE and rows <= _MOST_ROWS
    if not (written and is_large) or any(map(expr.is_ordered, schedule.nodes)):
        return None
    unrolled = expr.rewrite_all(values, lambda node: _by_words(node, columns))
    stores = {
        store: _with_value(store, value)
        for store, value in zip(schedule.stores, unrolled, strict=True)
    }
    overwritten = frozenset(stores[store] for store in schedule.overwritten)
    sums = [node for node in outermost_reductions(unrolled) if columns in node.grains]
    if len(sums) != len(written) or len({node.axis.size for node in sums}) > 1:
        return None
    step_terms = covering(max(map(_length, written)) // sums[0].axis.size)
    product = VectorProduct(
        Schedule(schedule.grid, tuple(stores.values()), overwritten),
        tuple(node for node in sums if isinstance(node, Reduce)),
        step_terms,
    )
    inner = (node for node in product.in_loop if isinstance(node, Reduce))
    return product if max([step_terms, *map(terms_of, inner)]) <= _LONGEST_STEP else None


def weights_of(nodes: Iterable[Expr], columns: Axis) -> list[Load]:
    return [node for node in nodes if isinstance(node, Load) and node.grains.get(columns) == 1]


def _with_value(store: Store, value: Expr) -> Store:
    return replace(store, write=replace(store.write, value=value))


def _products(values: Sequence[Expr], columns: Axis) -> list[Reduce]:
    """The long sums that read both what each column has to itself, and what all of them share."""

    def is_product(node: Reduce) -> bool:
        loads = (n for n in expr.nodes([node]) if isinstance(n, Load) and node.axis in n.grains)
        has_both = {columns in load.grains for load in loads} == {False, True}
        is_sum = node.combiner in ("arith.addf", "arith.addi") and node.grains.get(columns) == 1
        return is_sum and has_both and _length(node) >= _SHORTEST_SIDE

    outermost = outermost_reductions(values)
    return [node for node in outermost if isinstance(node, Reduce) and is_product(node)]


def _length(total: Reduce) -> int:
    """How many positions of K a sum takes. Short sums inside it lie side by side."""
    shared = total.grains.keys()
    inner = (n for n in outermost_reductions([total.body]) if n.grains.keys() > shared)
    return total.axis.size * max(1, sum(node.axis.size for node in inner))


def _by_words(node: Expr, columns: Axis) -> Expr:
    """An innermost sum over packed weights, as a sum over their words."""
    if not isinstance(node, Reduce) or node.combiner not in ("arith.addf", "arith.addi"):
        return node
    inside = list(expr.nodes([node.body]))
    weights = [load for load in weights_of(inside, columns) if not load.format.is_float]
    if not weights or any(isinstance(n, Reduce) and columns in n.grains for n in inside):
        return node
    size = node.axis.size
    fields = min(load.grains.get(node.axis, size) for load in weights_of(inside, columns))
    if node.order is not Order.ANY or not 1 < fields <= _MOST_FIELDS or size % fields:
        return node
    word = Axis("word", size // fields)
    total, *others = (
        expr.substitute(node.body, {node.axis: word.index * fields + field})
        for field in range(fields)
    )
    for term in others:
        is_product = isinstance(term, Op) and term.name == "arith.mulf"
        if is_product and node.format in (F32, F64):
            total = expr.op("math.fma", [*term.children, total])
        else:
            total = expr.op(node.combiner, [total, term])
    return expr.reduce(node.combiner, expr.rewrite(total, without_conversion), word)

"""Describes a group to the cost model: its sizes, its traffic, and where its arithmetic falls."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.expr import Expr, Load, Op, Reduce, Reduction
from opt_fuse.dialects_ext.expr.group import Buffer, Computation
from opt_fuse.dialects_ext.expr.index import ceil_div
from opt_fuse.passes.analysis.boundaries import is_boundary
from opt_fuse.passes.analysis.shuffles import as_shuffle
from opt_fuse.passes.planning.buckets import bucketed
from opt_fuse.passes.planning.counting import (
    bytes_moved,
    computed_values,
    instructions_of,
    loads_of,
    size_of,
    stores_of,
    values_of,
)
from opt_fuse.passes.planning.dot_work import DotWork
from opt_fuse.passes.planning.schedule import (
    Schedule,
    schedule,
)
from opt_fuse.passes.planning.sections import sections_of
from opt_fuse.passes.planning.vector_product import VectorProduct, as_vector_product, weights_of
from opt_fuse.targets.cost.constants import constants_for
from opt_fuse.targets.cost.problems import (
    Matmul,
    Problem,
    Rowwise,
    Steps,
)
from opt_fuse.targets.cost.sections import as_one
from opt_fuse.targets.gpus import Gpu
from opt_fuse.targets.store import Key

_MASKING = ("arith.select", "arith.andi")
"""These come and go with whether a tile divides M, so they say nothing of which problem it is."""


@lru_cache(maxsize=1 << 10)
def describe(computation: Computation, gpu: Gpu) -> Problem:
    """Raises a `Refusal` if the computation has no safe schedule."""
    return as_one([_problem(schedule(s.writes), s, gpu) for s in sections_of(computation)])


@lru_cache(maxsize=1 << 10)
def describe_bucket(computation: Computation, gpu: Gpu) -> Problem:
    """The problem at the top of its bucket, which is what each choice is made for."""
    found = sections_of(computation)
    return as_one([_problem(bucketed(s).schedule, top_of_bucket(s), gpu) for s in found])


@lru_cache(maxsize=1 << 10)
def top_of_bucket(computation: Computation) -> Computation:
    tops = list(map(bucketed, sections_of(computation)))
    sizes = zip(*(top.buffers for top in tops), strict=True)
    return Computation(
        tuple(max(each, key=lambda buffer: buffer.bytes) for each in sizes),
        tuple(store.write for top in tops for store in top.schedule.stores),
    )


def _problem(plan: Schedule, computation: Computation, gpu: Gpu) -> Problem:
    if plan.dots:
        return DotWork(plan, computation.buffers, constants_for(gpu).prologue_scale).problem()
    problem = _rowwise(plan, computation)
    if product := as_vector_product(plan):
        return replace(problem, steps=_steps(product, computation.buffers))
    return problem


def tuning_key(computation: Computation, gpu: Gpu) -> Key:
    """Groups that differ only in their M, within a bucket, share a key.

    Users' stores are found by it, so it must stay the same from release to release.
    """
    problem = describe(computation, gpu)
    sizes: tuple[object, ...]
    if isinstance(problem, Matmul):
        layouts = [(side.along_k, side.vector_bytes) for side in (problem.lhs, problem.rhs)]
        n, batch = problem.tiled_n, problem.batch * ceil_div(problem.n, problem.tiled_n)
        rows, sizes = problem.m, (n, problem.k, batch, problem.k_group, layouts)
    elif problem.rows == 1 and problem.depth == 1:
        rows, sizes = problem.columns, ()
    else:
        rows, sizes = problem.rows, (problem.columns, problem.depth)
    kinds = Counter(
        (type(node).__name__, getattr(node, "name", ""), node.format.name)
        for node in computation.nodes
        if isinstance(node, Load | Reduction)
        or (isinstance(node, Op) and node.name not in _MASKING and not is_boundary(node))
    )
    outputs = [write.value.format.name for write in computation.writes]
    outputs += sorted(n.order.value for n in computation.nodes if expr.is_ordered(n))
    text = repr((sizes, sorted(kinds.items()), outputs))
    return Key.of(hashlib.sha256(text.encode()).hexdigest()[:20], rows)


def _steps(product: VectorProduct, buffers: Sequence[Buffer]) -> Steps:
    columns, count = product.columns, product.sums[0].axis.size
    rows = size_of(product.schedule.grid[:-1])
    own = [node for node in product.in_loop if columns in node.grains]
    shared = [node for node in product.in_loop if columns not in node.grains]
    weights = loads_of(weights_of(own, columns), buffers)
    main = max(weights, key=lambda access: access.bytes)
    elsewhere = set(product.schedule.nodes).difference(product.in_loop, product.sums)
    sweeps = [node for node in elsewhere if isinstance(node, Reduce)]
    swept = set(expr.nodes(sweeps)) - set(product.in_loop)

    def for_each_step(loads: Iterable[Expr]) -> float:
        """The bytes for one row and one column."""
        return (
            sum(
                load.format.bytes
                * values_of(load)
                / size_of(load.grains.keys() & {*product.schedule.grid})
                for load in loads
                if isinstance(load, Load)
            )
            / count
        )

    return Steps(
        count,
        product.step_terms,
        len(product.sums),
        weight_bytes=for_each_step(weights_of(own, columns)),
        element_bytes=main.format.bytes,
        along_k=not main.is_contiguous_along(columns),
        instructions=instructions_of([*own, *product.sums], computed_values)
        / (rows * columns.size * count),
        shared_instructions=instructions_of(shared, computed_values) / (rows * count),
        shared_bytes=for_each_step(shared),
        sweeps=len({(node.height, node.axis.size) for node in sweeps}),
        sweep_instructions=instructions_of(swept) / rows,
    )


def _rowwise(plan: Schedule, computation: Computation) -> Rowwise:
    grid, loops = list(plan.grid), plan.stores[0].loops
    last = grid.pop() if grid and not loops else None
    reductions = [n for n in plan.nodes if isinstance(n, Reduction) and not as_shuffle(n)]
    depth = max(
        [size_of(store.loops) for store in plan.stores] + [node.axis.size for node in reductions]
    )
    in_columns = any(last in node.grains for node in reductions)
    rows, columns = size_of(grid), size_of([last])

    def is_in_loop(node: Expr) -> bool:
        beyond_grid = isinstance(node, Reduction) or not node.grains.keys() <= set(plan.grid)
        return beyond_grid and depth > 1

    accesses = loads_of(plan.nodes, computation.buffers) + stores_of(plan, computation.buffers)
    largest = max(access.elements for access in accesses)
    large = [access for access in accesses if 4 * access.elements > largest]
    along = [0, 0, 0]
    for access in large:
        axes = [axis for axis in access.offset.grains if access.is_contiguous_along(axis)]
        if not (axes or last):  # Such as the even elements of pairs that are packed.
            axes = sorted(access.offset.grains, key=lambda a: abs(access.offset.terms.get(a, 0)))
        axis = axes[0] if axes and (depth > 1 or axes[0] in grid) else last
        along[0 if axis in grid else 1 if axis == last else 2] += access.bytes
    share = bytes_moved(computation) / sum(along)
    visited = rows * (columns if in_columns else 1) * depth
    sweeps = len({(node.height, node.axis.size) for node in reductions})
    in_loops = list(filter(is_in_loop, plan.nodes))
    own = [node for node in in_loops if not in_columns or last in node.grains]
    shared = [node for node in in_loops if in_columns and last not in node.grains]
    return Rowwise(
        rows,
        columns,
        depth,
        (along[0] * share, along[1] * share, along[2] * share),
        element_bytes=min(access.format.bytes for access in large),
        instructions=instructions_of(n for n in plan.nodes if not is_in_loop(n)) / (rows * columns),
        depth_instructions=instructions_of(own, computed_values) / visited,
        shared_instructions=instructions_of(shared, computed_values) / (rows * depth),
        sweeps=sweeps + len({store.loops for store in plan.stores if store.loops}),
        depth_in_columns=in_columns,
        inputs=max(
            1, len({load.buffer for load in computation.loads if 4 * values_of(load) > largest})
        ),
    )

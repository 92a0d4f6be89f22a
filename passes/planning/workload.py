"""Describes a group to the cost model: its sizes, its traffic, and where its arithmetic falls."""

from __future__ import annotations

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.attributes import IMPRECISE_TERMS
from opt_fuse.dialects_ext.expr import Dot, Expr, Load, Op, Reduce, Reduction
from opt_fuse.dialects_ext.expr.group import Buffer, Computation
from opt_fuse.dialects_ext.expr.index import Axis, Index, ceil_div
from opt_fuse.dialects_ext.expr.loaded import Loaded, all_nodes
from opt_fuse.dialects_ext.expr.scaled import SCALED, Scaled, scaled_sides
from opt_fuse.dialects_ext.numerics import scalar_ops
from opt_fuse.dialects_ext.numerics.formats import F32, I32, Format
from opt_fuse.passes.analysis.boundaries import is_boundary
from opt_fuse.passes.analysis.packed import packed_in
from opt_fuse.passes.analysis.shuffles import as_shuffle
from opt_fuse.passes.planning.buckets import bucketed
from opt_fuse.passes.planning.gathers import REPEATED, without_gathers
from opt_fuse.passes.planning.schedule import (
    Schedule,
    dots_in,
    largest_dot,
    reductions_of_dots,
    schedule,
    sides_of,
)
from opt_fuse.passes.planning.sections import sections_of
from opt_fuse.passes.planning.skipping import stores_if
from opt_fuse.passes.planning.vector_product import VectorProduct, as_vector_product, weights_of
from opt_fuse.targets.cost.constants import constants_for
from opt_fuse.targets.cost.problems import (
    VECTOR_BYTES,
    WIDENING_INSTRUCTIONS,
    Matmul,
    Operand,
    Problem,
    Rowwise,
    Steps,
    dot_kind,
)
from opt_fuse.targets.cost.search_space import covering
from opt_fuse.targets.cost.sections import as_one
from opt_fuse.targets.gpus import Gpu
from opt_fuse.targets.store import Key

_FIXED_DEPTH_BYTES = 128
_SHORTEST_RUN = 16
_ASSEMBLY_INSTRUCTIONS = 3
_SHUFFLE_INSTRUCTIONS = 4
"""For each lane, as counted in the PTX of a 128-point butterfly."""
_MASKING = ("arith.select", "arith.andi")
"""These come and go with whether a tile divides M, so they say nothing of which problem it is."""


@dataclass(frozen=True)
class Access:
    """A load or a store."""

    elements: int
    format: Format
    offset: Index
    alignment: int

    @property
    def bytes(self) -> int:
        return self.elements * self.format.bytes

    def is_contiguous_along(self, axis: Axis | None) -> bool:
        return any(step == 1 and axis in atom.grains for atom, step in self.offset.terms.items())

    @property
    def vector_bytes(self) -> int:
        """The widest load that is always aligned. With gaps, that is one element."""
        steps = list(self.offset.terms.values())
        if 1 not in steps:
            return self.format.bytes
        others = (step * self.format.bytes for step in (*steps, self.offset.constant) if step != 1)
        return max(self.format.bytes, math.gcd(VECTOR_BYTES, self.alignment, *others))


def _size(axes: Iterable[Axis | None]) -> int:
    return math.prod(axis.size for axis in axes if axis)


def _values(node: Expr) -> int:
    """How many distinct values a node takes."""
    return math.prod(ceil_div(axis.size, grain) for axis, grain in node.grains.items())


def _computed(node: Expr) -> int:
    """How many values of a node a loop computes. Lanes share one only in runs of a power of two,
    so the sum over a group of 100 is done again for every 4 elements."""
    return math.prod(ceil_div(axis.size, grain & -grain) for axis, grain in node.grains.items())


def instructions_of(nodes: Iterable[Expr], values: Callable[[Expr], int] = _values) -> int:
    """By the table of scalar ops, for every value of these nodes."""
    total, nodes = 0, list(nodes)
    masking = {node.children[0] for node in nodes if as_shuffle(node)}
    for node in nodes:
        if node in masking:
            continue
        if as_shuffle(node):
            total += _SHUFFLE_INSTRUCTIONS * values(node)
        elif isinstance(node, Op) and scalar_ops.is_scalar_op(node.name):
            total += scalar_ops.cost(node.name, node.attributes.typed, node.format) * values(node)
        elif isinstance(node, Op) and node.name != SCALED:
            total += _ASSEMBLY_INSTRUCTIONS * values(node)
        elif isinstance(node, Reduce):
            total += values(node) * node.axis.size
    return total


def _loads(nodes: Iterable[Expr], buffers: Sequence[Buffer]) -> list[Access]:
    return [
        Access(_values(node), node.format, node.offset, buffers[node.buffer].alignment)
        for node in nodes
        if isinstance(node, Load)
    ]


def _stores(plan: Schedule, buffers: Sequence[Buffer]) -> list[Access]:
    writes = (store.write for store in plan.stores)
    return [
        Access(_size(write.axes), write.value.format, write.offset, buffers[write.buffer].alignment)
        for write in writes
    ]


def bytes_moved(computation: Computation) -> int:
    """The least traffic: what it writes, and what it reads of each buffer, counted once."""
    read: dict[int, int] = defaultdict(int)
    for load in all_nodes(without_gathers(write.value) for write in computation.writes):
        if isinstance(load, Load):
            read[load.buffer] += _values(load) * load.format.bytes
    written = sum(
        min(_size(write.axes) * write.value.format.bytes, computation.buffers[write.buffer].bytes)
        for write in computation.writes
    )
    return written + sum(min(size, computation.buffers[slot].bytes) for slot, size in read.items())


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
        return _DotWork(plan, computation.buffers, constants_for(gpu).prologue_scale).problem()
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


def fixed_depth(dot: Dot) -> int:
    """The K tile of a dot with a fixed order, and 0 for any other."""
    longest = _FIXED_DEPTH_BYTES // dot.lhs.format.bytes
    return min(covering(dot.axis.size), longest) if expr.is_ordered(dot) else 0


def sums_over_k(values: Sequence[Expr]) -> list[Reduction]:
    """The outermost sum round each dot: the dot itself, or the sum over its scale groups."""
    along_products = reductions_of_dots(values)
    holding = [
        node
        for node in expr.nodes(values)
        if isinstance(node, Reduction) and node not in along_products and dots_in([node])
    ]
    inner = set(expr.nodes(child for node in holding for child in node.children))
    return [node for node in holding if node not in inner]


class _DotWork:
    """Sorts the nodes of a kernel by the loop that computes them."""

    def __init__(self, plan: Schedule, buffers: Sequence[Buffer], scale: float) -> None:
        self.plan, self.buffers, self.scale = plan, buffers, scale
        self.dot = largest_dot(plan)
        self.m, self.n = sides_of(self.dot)
        self.sums = sums_over_k([store.write.value for store in plan.stores])
        # Bound axes share names, so a sum round another dot says nothing of this one.
        around = (s for s in self.sums if isinstance(s, Reduce) and self.dot in dots_in([s]))
        self.groups = {node.axis for node in around if node.axis in self.dot.grains}
        self.k = self.dot.axis.size * _size(self.groups)
        self.nodes: dict[str, list[Expr]] = defaultdict(list)
        self.reduced_groups: list[int] = []
        pending: list[tuple[Expr, str]] = [(store.write.value, "epilogue") for store in plan.stores]
        pending += [(node, "group") for node in self.sums]
        pending += [
            (side, name) for dot in plan.dots for side, name in ((dot.rhs, "rhs"), (dot.lhs, "lhs"))
        ]
        seen: set[Expr] = set()
        while pending:
            node, place = pending.pop()
            if node not in seen:
                seen.add(node)
                place = self._place(node, place)
                self.nodes[place].append(node)
                pending += (
                    [] if isinstance(node, Dot) else [(each, place) for each in node.children]
                )

    def _place(self, node: Expr, place: str) -> str:
        if not isinstance(node, Reduce) or place.endswith("sweep") or dots_in([node]):
            return place
        if place in ("epilogue", "group"):
            place = "rhs" if self.n in node.grains and self.m not in node.grains else "lhs"
        if node.grains.keys().isdisjoint({self.dot.axis, *self.groups}):
            return f"{place} sweep"
        self.reduced_groups.append(node.axis.size)
        return place

    def problem(self) -> Matmul:
        dot, m, n = self.dot, _size([self.m]), _size([self.n])
        # Along an axis of the grid that a product does not have, each program computes it again.
        batch = _size({*dot.grains, *self.plan.grid} - self.groups) // (m * n)
        outputs = batch * m * n
        whole_rows = reductions_of_dots(store.write.value for store in self.plan.stores)
        column_sweeps = len({node.height for node in whole_rows}) + 1 if whole_rows else 0
        matrices = [each for each in self.plan.dots if len(each.grains) == len(dot.grains)]
        # The dots of different sweeps are the same product again, at another time.
        at_once = max(1, len(matrices) // max(column_sweeps, 1))
        epilogue = _loads(self.nodes["epilogue"], self.buffers) + _stores(self.plan, self.buffers)
        scaling = instructions_of(self.nodes["group"]) / (outputs * _size(self.groups))
        lhs, rhs = self._operand("lhs", dot.lhs, self.m), self._operand("rhs", dot.rhs, self.n)
        kind = "tf32" if dot.is_tf32 else dot_kind(dot.lhs.format.torch_name)
        if scaled := scaled_sides(dot):
            kind = f"float{max(side.bits for side in scaled)}"
        terms = dict(dot.attributes.typed).get(IMPRECISE_TERMS) or 1
        is_fp8 = kind == "float8" and not scaled
        adds = not any(map(expr.is_ordered, [*self.sums, *self.plan.dots])) and all(
            node.combiner in ("arith.addf", "arith.addi")
            for node in self.sums
            if isinstance(node, Reduce)
        )
        # A second launch would not know which parts a scatter's mask had left out.
        adds &= not any(store.original.scatter for store in self.plan.stores)
        # A sum of one column is round its dot too, but does not run along K.
        steps = _size(self.groups) if self.groups else dot.axis.size
        # A write that was cut within each head has an axis of heads, which all share one input.
        runs = _size(dot.grains.keys() - dot.lhs.grains.keys() - self.groups) // n
        runs = runs if at_once > 1 and n >= _SHORTEST_RUN and not whole_rows else 1
        experts, reduced = _choices(self.nodes["rhs"]), max(self.reduced_groups, default=0)
        return Matmul(
            m,
            n * runs,
            self.k,
            lhs,
            rhs,
            kind,
            batch=self._live_blocks(batch // runs, m, experts),
            experts=experts,
            n_run=n if runs > 1 else 0,
            dots=at_once,
            k_group=dot.axis.size if self.groups else 0 if scaled else reduced,
            scaled_group=scaled[0].group if scaled else 0,
            group_instructions=scaling if self.groups else 0,
            epilogue_instructions=instructions_of(self.nodes["epilogue"]) / outputs,
            output_bytes=sum(access.bytes for access in epilogue) / outputs,
            column_sweeps=column_sweeps,
            splittable=adds and not whole_rows and {it.axis.size for it in self.sums} == {steps},
            fixed_depth=max(map(fixed_depth, self.plan.dots)),
            any_schedule=True,
            exact_products=all(map(_is_plain_sum, self.plan.dots)),
            is_precise_fp8=is_fp8 and dot.attributes.typed.get(IMPRECISE_TERMS, 0) < 32,
            promoted_after=terms if is_fp8 and terms < dot.axis.size else 0,
            has_one_loop=len(self.plan.dots) == 1
            and not (lhs.sweeps or rhs.sweeps or self.plan.overwritten)
            and not any(store.loops for store in self.plan.stores),
            stores_fit_descriptors=not self.plan.overwritten
            and _stores(self.plan, self.buffers)[0].vector_bytes == VECTOR_BYTES,
            scales_each_column=any(
                isinstance(node, Load) and self.n and node.grains.get(self.n) == 1
                for node in self.nodes["group"]
            ),
        )

    def _live_blocks(self, blocks: int, m: int, experts: int) -> int:
        """A block that is not skipped stores a row, and each expert has one that is not full."""
        first = self.plan.stores[0]
        scatter = first.original.scatter
        by_block = [axis for axis in self.plan.grid if axis not in (self.m, self.n)]
        if not (scatter and scatter.stride and experts and stores_if(self.plan.stores, by_block)):
            return blocks
        rows = scatter.rows
        return blocks if scatter.combiner else min(blocks, rows, rows // m + experts + 1)

    def _operand(self, place: str, side: Expr, axis: Axis | None) -> Operand:
        nodes, grains = self.nodes[place], side.grains
        rows = [it.operands[0] for it in nodes if isinstance(it, Op) and it.name == REPEATED]
        if is_one_row := bool(axis and rows and all(axis not in row.grains for row in rows)):
            nodes, grains = [node for node in nodes if axis not in node.grains], rows[0].grains
        elements = _size({*grains, self.dot.axis, *self.groups})
        found = [node for node in nodes if isinstance(node, Load)]
        if self.reduced_groups:  # A group's reduction and the dot read one tile, loaded once.
            found = list({(load.buffer, _values(load)): load for load in found}.values())
        loads = _loads(found, self.buffers)
        swept = self.nodes[f"{place} sweep"]
        loops = {(node.height, node.axis.size) for node in swept if isinstance(node, Reduce)}
        operand = Operand(
            bits=max(8 * sum(access.bytes for access in loads) / elements, 1),
            instructions=self.scale * instructions_of(nodes) / elements,
            reduces_groups=any(isinstance(node, Reduce) for node in nodes),
            is_one_row=is_one_row,
            sweeps=sum(size for _, size in loops) / self.k,
            sweep_instructions=self.scale * instructions_of(swept) / elements,
        )
        if not loads:
            return operand
        scaled = scaled_sides(self.dot) or ()
        own = Scaled.of(side, self.dot.axis)
        if operand.bits < max((each.bits for each in scaled), default=side.format.bits) and not (
            own and all(each.bits <= 8 for each in scaled)
        ):
            operand = replace(
                operand, instructions=max(operand.instructions, WIDENING_INSTRUCTIONS)
            )
        if not own and (packed := packed_in(side, self.dot.axis, tuple(self.buffers))):
            unpacking = instructions_of(expr.nodes(each.node for each in packed))
            after = max(0, instructions_of(self.nodes[place]) - unpacking) / elements
            operand = replace(operand, after_unpacking=self.scale * after)
        main = max(loads, key=lambda access: access.bytes)
        along_k = main.is_contiguous_along(self.dot.axis) or not main.is_contiguous_along(axis)
        operand = replace(operand, is_strided=main.offset.is_affine and not own)
        return replace(operand, along_k=along_k, vector_bytes=main.vector_bytes)


def _is_plain_sum(dot: Dot) -> bool:
    return dot.format in (F32, I32) and not dot.is_tf32 and not scaled_sides(dot)


def _choices(nodes: Iterable[Expr]) -> int:
    """How many matrices data may pick the largest load from, or 0 if it has no say."""
    loads = [node for node in nodes if isinstance(node, Load)]
    terms = max(loads, key=_values).offset.terms if loads else {}
    return next((atom.bounds[1] + 1 for atom in terms if isinstance(atom, Loaded)), 0)


def _steps(product: VectorProduct, buffers: Sequence[Buffer]) -> Steps:
    columns, count = product.columns, product.sums[0].axis.size
    rows = _size(product.schedule.grid[:-1])
    own = [node for node in product.in_loop if columns in node.grains]
    shared = [node for node in product.in_loop if columns not in node.grains]
    weights = _loads(weights_of(own, columns), buffers)
    main = max(weights, key=lambda access: access.bytes)
    elsewhere = set(product.schedule.nodes).difference(product.in_loop, product.sums)
    sweeps = [node for node in elsewhere if isinstance(node, Reduce)]
    swept = set(expr.nodes(sweeps)) - set(product.in_loop)

    def for_each_step(loads: Iterable[Expr]) -> float:
        """The bytes for one row and one column."""
        return (
            sum(
                load.format.bytes
                * _values(load)
                / _size(load.grains.keys() & {*product.schedule.grid})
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
        instructions=instructions_of([*own, *product.sums], _computed)
        / (rows * columns.size * count),
        shared_instructions=instructions_of(shared, _computed) / (rows * count),
        shared_bytes=for_each_step(shared),
        sweeps=len({(node.height, node.axis.size) for node in sweeps}),
        sweep_instructions=instructions_of(swept) / rows,
    )


def _rowwise(plan: Schedule, computation: Computation) -> Rowwise:
    grid, loops = list(plan.grid), plan.stores[0].loops
    last = grid.pop() if grid and not loops else None
    reductions = [n for n in plan.nodes if isinstance(n, Reduction) and not as_shuffle(n)]
    depth = max(
        [_size(store.loops) for store in plan.stores] + [node.axis.size for node in reductions]
    )
    in_columns = any(last in node.grains for node in reductions)
    rows, columns = _size(grid), _size([last])

    def is_in_loop(node: Expr) -> bool:
        beyond_grid = isinstance(node, Reduction) or not node.grains.keys() <= set(plan.grid)
        return beyond_grid and depth > 1

    accesses = _loads(plan.nodes, computation.buffers) + _stores(plan, computation.buffers)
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
        depth_instructions=instructions_of(own, _computed) / visited,
        shared_instructions=instructions_of(shared, _computed) / (rows * depth),
        sweeps=sweeps + len({store.loops for store in plan.stores if store.loops}),
        depth_in_columns=in_columns,
        inputs=max(
            1, len({load.buffer for load in computation.loads if 4 * _values(load) > largest})
        ),
    )

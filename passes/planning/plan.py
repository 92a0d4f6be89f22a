"""A kernel's plan: all that is decided between a computation with a tile, and its code."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from opt_fuse.dialects_ext.expr import Dot, Expr, Order, Reduction
from opt_fuse.dialects_ext.expr.group import Computation
from opt_fuse.dialects_ext.expr.index import Axis, ceil_div
from opt_fuse.dialects_ext.expr.scaled import scaled_sides
from opt_fuse.passes.analysis.packed import Packed, packed_in
from opt_fuse.passes.planning.buckets import Batch, bucketed
from opt_fuse.passes.planning.dot_work import fixed_depth
from opt_fuse.passes.planning.lone_row import has_scale_groups, with_row_axis
from opt_fuse.passes.planning.schedule import Schedule, dots_in, sides_of
from opt_fuse.passes.planning.sections import sections_of
from opt_fuse.passes.planning.vector_product import VectorProduct, as_vector_product
from opt_fuse.passes.planning.workload import describe, describe_bucket
from opt_fuse.targets.cost.footprint import is_grouped, lone_sweep_lanes
from opt_fuse.targets.cost.model import Estimate
from opt_fuse.targets.cost.movement import may_flatten
from opt_fuse.targets.cost.problems import Matmul, Problem, Rowwise
from opt_fuse.targets.cost.ranking import predict
from opt_fuse.targets.cost.search_space import MAX_BLOCK, SCALED_DEPTH, covering
from opt_fuse.targets.cost.sections import tile_beside
from opt_fuse.targets.gpus import Gpu
from opt_fuse.targets.strategies import (
    Dots,
    Loads,
    PartialSums,
    Programs,
    Role,
    Stores,
    TileOrder,
    Trips,
    Unpacking,
    chosen,
)
from opt_fuse.targets.strategies.launches import Launches, Start
from opt_fuse.targets.strategies.products import DotsAsWritten
from opt_fuse.targets.tiles import Tile, Tiles

_SLOWEST_FIRST = (Role.DEPTH, Role.ROW, Role.COLUMN)


@dataclass(frozen=True)
class Block:
    """How many positions of an axis a program holds at once."""

    lanes: int
    role: Role


class Lane(Axis):
    """The position within a block. Tensors and indices sort axes by name, so that holds `place`."""

    def __init__(self, block: Block, place: int, number: int) -> None:
        super().__init__(f"l{place}{number:02}", block.lanes)
        self.role = block.role


@dataclass(frozen=True)
class KernelPlan:
    """The plan of a kernel's first section. Most kernels have no other."""

    computation: Computation
    """Of the whole kernel."""
    tile: Tile
    """Of this section."""
    gpu: Gpu
    schedule: Schedule
    """The stores, over shared axes, at the top of their bucket."""
    batch: Batch | None
    """The axis of the grid that ends at a run-time length."""
    grid: Mapping[Axis, Block]
    """The axes that are tiled over programs. Programs count through them, the last fastest."""
    order: TileOrder | None
    """Another order for the last two of those, which are a product's rows and columns."""
    persistent: int
    """How many programs loop over the tiles, or 0 if each tile has a program of its own."""
    nests: Mapping[tuple[Axis, ...], Mapping[Axis, Block]]
    """The loops round stores, in the order in which they run."""
    dots: Dots
    vector_product: VectorProduct | None
    """The loop of a GEMV that is written as sums, with no dot."""
    unpacking: Unpacking
    groups_per_trip: int
    loads: Loads
    stores: Stores
    sums: PartialSums
    specializes_warps: bool
    """Whether the warps divide the work of a dot's loop."""
    stages: int
    """Of the loop of a plain reduction. Triton pipelines only a dot's loop unasked."""
    others: tuple[KernelPlan, ...] = ()
    """The further sections. Their tiles are numbered on from this one's."""
    share: float = 1
    """Of the tiles of the kernel's products, how many are this section's."""

    @property
    def sections(self) -> tuple[KernelPlan, ...]:
        return self, *self.others

    @cached_property
    def estimate(self) -> Estimate:
        """The cost model's price. It ranks many tiles at once by the same formulas."""
        return predict(describe(self.computation, self.gpu), Tiles.of([self.tile]), self.gpu)

    @property
    def parts(self) -> int:
        """How many programs of this launch share a tile, each with a part of K."""
        return self.tile.split_k if self.sums.in_last_program else 1

    @property
    def most_tiles(self) -> int:
        """How many tiles the kernel has at the top of the bucket, of those with as many parts."""
        alike = (section for section in self.sections if section.parts == self.parts)
        return sum(s.own_tiles(s.batch.axis.size if s.batch else None) for s in alike)

    def own_tiles(self, length: int | None = None) -> int:
        """How many tiles this section has, or would have if its batch axis had another length."""
        sizes = {axis: axis.size for axis in self.grid}
        if self.batch:
            sizes[self.batch.axis] = length or self.batch.length
        return math.prod(ceil_div(sizes[axis], block.lanes) for axis, block in self.grid.items())

    @property
    def flattens(self) -> bool:
        """Whether a persistent program's pipeline runs on from each tile into its next."""
        problem = describe(self.computation, self.gpu)
        loops = self.persistent > 0 and bool(self.schedule.dots)
        return loops and isinstance(problem, Matmul) and may_flatten(problem, self.gpu)

    def programs(self, length: int | None = None) -> int:
        """How many programs a launch has, or would have if its batch axis had another length."""
        return self.persistent or sum(s.parts * s.own_tiles(length) for s in self.sections)

    @property
    def operands(self) -> tuple[Role, Role]:
        return self.dots.operands

    @property
    def operand_run(self) -> int:
        """How many neighbours along K a thread holds of an operand that it unpacks.

        `wgmma` takes two. For the older instruction, Triton gives an unpacked operand four.
        """
        rows = self.side(self.operands[0]).lanes
        return 2 if is_grouped(rows, self.tile.num_warps, self.gpu) else 4

    @property
    def group_loop(self) -> dict[str, int]:
        """The attributes of the loop over scale groups.

        Told its stages, Triton also loads ahead the scales, which reach no dot.
        """
        if self.groups_per_trip == 1:
            return {}
        return {
            "tt.loop_unroll_factor": self.groups_per_trip,
            "tt.num_stages": self.tile.num_stages,
        }

    def packed_in(self, dot: Dot) -> list[Packed]:
        """The parts of a dot's operands that are unpacked from words."""
        sides = dot.children if self.unpacking.from_words and not scaled_sides(dot) else ()
        return [p for side in sides for p in packed_in(side, dot.axis, self.computation.buffers)]

    @cached_property
    def start(self) -> Start:
        """Whether the launch is dependent, and which weights it requests first."""
        problem = describe_bucket(self.computation, self.gpu)
        return chosen(Launches, self.tile, self.gpu).start(problem, self.tile, self.gpu)

    def side(self, role: Role) -> Block:
        """The block of a dot's rows, or of its columns."""
        return _of_role(role, self.tile, 1)

    def block_of(self, node: Reduction, lanes_around: int) -> Block:
        """The block of a reduction's loop, where a program computes so many results at once."""
        tile = self.tile
        lanes = min(covering(node.axis.size), tile.block_k)
        if isinstance(node, Dot):
            return Block(max(fixed_depth(node) or lanes, _min_depth(node)), Role.DEPTH)
        if node.order is Order.IN_TURN:
            return Block(1, Role.DEPTH)
        if self.vector_product:
            return Block(self.vector_product.lanes(node, tile, self.gpu), Role.DEPTH)
        sides = tile.block_m, tile.block_n
        most = (max(sides) if self.schedule.dots else math.prod(sides)) * tile.block_k
        lanes = max(1, min(lanes, most // lanes_around))
        if self.schedule.dots and self.dots.on_matrix_units and lanes_around == 1:
            lanes = min(covering(node.axis.size), int(lone_sweep_lanes(tile, self.gpu)))
        return _of_role(_role_in(node.axis, node.children, _free_side), tile, lanes)

    def lane(self, block: Block, number: int) -> Lane:
        """Tensors hold their lanes in the order that `tt.dot` takes, so none needs a transpose."""
        left, right = self.operands
        return Lane(block, (left, Role.DEPTH, right).index(block.role), number)

    def free_lane(self, block: Block, taken: Iterable[Axis]) -> Lane:
        """Loops pick the same lane where they can, so that they share loads and offsets."""
        used = set(taken)
        return next(lane for n in range(99, 49, -1) if (lane := self.lane(block, n)) not in used)


@lru_cache(maxsize=1 << 10)
def plan_kernel(computation: Computation, tile: Tile, gpu: Gpu) -> KernelPlan:
    """Raises a `Refusal` if the computation has no safe schedule.

    With a dot, `block_m` and `block_n` are its rows and columns, and every other loop shares
    `block_k`. Without one, a store's loops, or a reduction, have `block_k` lanes. The grid has
    `block_n` on its last axis if no store loops, and `block_m` on the others together.
    """
    found = sections_of(computation)
    tiles = _tiles_of(found, describe_bucket(computation, gpu), tile, gpu) if found[1:] else [tile]
    plans = [_plan_section(computation, *each, gpu) for each in zip(found, tiles, strict=True)]
    count = sum(plan.most_tiles for plan in plans)
    of_dots = sum(plan.most_tiles for plan in plans if plan.schedule.dots) or count
    may_persist = all(plan.grid for plan in plans) and tile.split_k == 1
    per_core = chosen(Programs, tile, gpu).per_core(tile) if may_persist else 0
    first, *others = (
        replace(plan, persistent=min(count, per_core * gpu.cores), share=plan.most_tiles / of_dots)
        for plan in plans
    )
    return replace(first, others=tuple(others))


def _tiles_of(sections: Sequence[Computation], whole: Problem, tile: Tile, gpu: Gpu) -> list[Tile]:
    """A section with half the dots has twice the columns, so that all programs take as long."""
    tiles: list[Tile] = []
    for own in (describe_bucket(section, gpu) for section in sections):
        if isinstance(own, Matmul) and isinstance(whole, Matmul):
            wider = tile.block_n * (covering(whole.dots // own.dots + 1) // 2)
            widest = min(covering(own.tiled_n), MAX_BLOCK)
            tiles.append(replace(tile, block_n=max(tile.block_n, min(wider, widest))))
        elif isinstance(own, Rowwise) and tiles:
            tiles.append(tile_beside(own, tile.num_warps, isinstance(whole, Matmul), gpu))
        else:
            tiles.append(tile)
    return tiles


def _plan_section(
    computation: Computation, section: Computation, tile: Tile, gpu: Gpu
) -> KernelPlan:
    top = bucketed(section)
    dots, unpacking = chosen(Dots, tile, gpu), chosen(Unpacking, tile, gpu)
    groups = chosen(Trips, tile, gpu).groups(tile)
    is_for_few_rows = dots.operands[0] is Role.COLUMN or unpacking.from_words or groups > 1
    pads = dots.on_matrix_units and (is_for_few_rows or has_scale_groups(top.schedule))
    shared = with_row_axis(top.schedule) if pads else top.schedule
    product = as_vector_product(shared)
    shared = product.schedule if product else shared
    values = [store.write.value for store in shared.stores]

    def block(axis: Axis, otherwise: int) -> Block:
        return _of_role(_role_in(axis, values, _longest_side), tile, otherwise)

    def nest(axes: Sequence[Axis]) -> dict[Axis, Block]:
        blocks = _share(axes, tile.block_k, Role.DEPTH)
        return {axis: block(axis, blocks[axis].lanes) for axis in axes}

    blocks = {a: block(a, 1) for a in shared.grid} if shared.dots else _rowwise_grid(shared, tile)
    axes = sorted(shared.grid, key=lambda axis: _SLOWEST_FIRST.index(blocks[axis].role))
    order = chosen(TileOrder, tile, gpu)
    is_product = [blocks[axis].role for axis in axes[-2:]] == [Role.ROW, Role.COLUMN]
    is_reordered = is_product and axes[-1].size > tile.block_n and not order.is_row_major(tile)
    nests = [store.loops for store in shared.stores if store.loops]
    nests.sort(key=shared.overwrites)
    return KernelPlan(
        computation,
        tile,
        gpu,
        shared,
        top.batch,
        grid={axis: blocks[axis] for axis in axes},
        order=order if is_reordered else None,
        persistent=0,
        nests={loops: nest(loops) for loops in nests},
        dots=dots if shared.dots else DotsAsWritten(),
        vector_product=product,
        unpacking=unpacking,
        groups_per_trip=groups,
        loads=chosen(Loads, tile, gpu),
        stores=chosen(Stores, tile, gpu),
        sums=chosen(PartialSums, tile, gpu),
        specializes_warps=tile.warp_specialize and gpu.arch.descriptors,
        stages=tile.num_stages if gpu.arch.async_copy else 1,
    )


def _rowwise_grid(shared: Schedule, tile: Tile) -> dict[Axis, Block]:
    leading, last = list(shared.grid), {}
    if leading and not shared.stores[0].loops:
        last = _share([leading.pop()], tile.block_n, Role.ROW)
    return last | _share(leading, tile.block_m, Role.ROW)


def _longest_side(axis: Axis, dot: Dot) -> Role | None:
    row, column = sides_of(dot)
    return Role.ROW if axis == row else Role.COLUMN if axis == column else None


def _free_side(axis: Axis, dot: Dot) -> Role | None:
    """The role of an axis in a dot some of whose other axes already have lanes."""
    in_lhs, in_rhs = (axis in side.grains for side in dot.children)
    role = None if in_lhs and in_rhs else Role.ROW if in_lhs else Role.COLUMN
    return None if any(isinstance(a, Lane) and a.role is role for a in dot.grains) else role


def _role_in(
    axis: Axis, roots: Iterable[Expr], role_of: Callable[[Axis, Dot], Role | None]
) -> Role | None:
    """ROW or COLUMN if an axis is that to every dot that uses it, and DEPTH if none does."""
    roles = set()
    for dot in dots_in(roots):
        if axis in dot.grains:
            roles.add(role_of(axis, dot))
    return Role.DEPTH if not roles else roles.pop() if len(roles) == 1 else None


def _of_role(role: Role | None, tile: Tile, otherwise: int) -> Block:
    match role:
        case Role.ROW:
            return Block(tile.block_m, role)
        case Role.COLUMN:
            return Block(tile.block_n, role)
    return Block(1 if role is None else otherwise, Role.DEPTH)


def _min_depth(dot: Dot) -> int:
    """The shortest K that Triton has a matrix instruction for."""
    if sides := scaled_sides(dot):
        return max(SCALED_DEPTH, sides[0].group)
    return 32 if min(dot.lhs.format.bits, dot.rhs.format.bits) <= 8 else 16


def _share(axes: Sequence[Axis], lanes: int, role: Role) -> dict[Axis, Block]:
    """Give the lanes to the last axis, and those that it cannot use to the ones before."""
    blocks: dict[Axis, Block] = {}
    for axis in reversed(axes):
        left = lanes // math.prod(block.lanes for block in blocks.values())
        blocks[axis] = Block(min(covering(axis.size), left), role)
    return blocks

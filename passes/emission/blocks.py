"""How many lanes of each axis a program holds at once, given a tile."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from opt_fuse.dialects_ext.expr import Dot, Expr, Reduction
from opt_fuse.dialects_ext.expr.index import Axis
from opt_fuse.passes.planning.schedule import Schedule, dots_in, sides_of
from opt_fuse.targets.tiles import Tile


class Role(StrEnum):
    """What an axis is to a dot. Dimensions sort by this, so operands need no transpose."""

    ROW = "a"
    DEPTH = "k"
    COLUMN = "n"


@dataclass(frozen=True)
class Block:
    lanes: int
    role: Role


class Lane(Axis):
    """The position within a block."""

    def __init__(self, block: Block, number: int) -> None:
        super().__init__(f"{block.role}{number:02}", block.lanes)
        self.role = block.role

    @staticmethod
    def free(block: Block, taken: Iterable[Axis]) -> Lane:
        """Loops pick the same lane where they can, so that they share loads and offsets."""
        used = set(taken)
        return next(lane for n in range(99, 49, -1) if (lane := Lane(block, n)) not in used)


def power_of_two_above(number: int) -> int:
    return 1 << (number - 1).bit_length()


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


class Blocks:
    """The blocks of one kernel.

    With a dot, `block_m` and `block_n` are its rows and columns, and every other loop shares
    `block_k`. Without one, a store's loops, or a reduction, have `block_k` lanes. The grid has
    `block_n` on its last axis if no store loops, and `block_m` on the others together.
    """

    def __init__(self, schedule: Schedule, tile: Tile) -> None:
        self.tile, self._has_dot = tile, bool(schedule.dots)
        self._values = [store.write.value for store in schedule.stores]
        self.grid: dict[Axis, Block] = {}
        if self._has_dot:
            self.grid = {axis: self._of_store(axis, 1) for axis in schedule.grid}
            self._most = max(tile.block_m, tile.block_n) * tile.block_k
            return
        leading = list(schedule.grid)
        if leading and not schedule.stores[0].loops:
            self.grid = _share([leading.pop()], tile.block_n, Role.ROW)
        self.grid |= _share(leading, tile.block_m, Role.ROW)
        self._most = tile.block_m * tile.block_n * tile.block_k

    def _of_store(self, axis: Axis, otherwise: int) -> Block:
        return self._of_role(_role_in(axis, self._values, _longest_side), otherwise)

    def _of_role(self, role: Role | None, otherwise: int) -> Block:
        match role:
            case Role.ROW:
                return Block(self.tile.block_m, role)
            case Role.COLUMN:
                return Block(self.tile.block_n, role)
        return Block(1 if role is None else otherwise, Role.DEPTH)

    def of_loops(self, axes: Sequence[Axis]) -> dict[Axis, Block]:
        blocks = _share(axes, self.tile.block_k, Role.DEPTH)
        return {axis: self._of_store(axis, blocks[axis].lanes) for axis in axes}

    def of_reduction(self, node: Reduction, lanes_around: int) -> Block:
        """`lanes_around` is how many results a program computes at once."""
        lanes = min(power_of_two_above(node.axis.size), self.tile.block_k)
        if isinstance(node, Dot):
            return Block(max(lanes, min_depth(node)), Role.DEPTH)
        lanes = max(1, min(lanes, self._most // lanes_around))
        return self._of_role(_role_in(node.axis, node.children, _free_side), lanes)


def min_depth(dot: Dot) -> int:
    """The shortest K that Triton has a matrix instruction for."""
    return 32 if min(dot.lhs.format.bits, dot.rhs.format.bits) <= 8 else 16


def _share(axes: Sequence[Axis], lanes: int, role: Role) -> dict[Axis, Block]:
    """Give the lanes to the last axis, and those that it cannot use to the ones before."""
    blocks: dict[Axis, Block] = {}
    for axis in reversed(axes):
        left = lanes // math.prod(block.lanes for block in blocks.values())
        blocks[axis] = Block(min(power_of_two_above(axis.size), left), role)
    return blocks

"""How programs share out the tiles of a product: one each, or in a loop."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from opt_fuse.targets.cost.footprint import footprint
from opt_fuse.targets.cost.problems import Matmul
from opt_fuse.targets.gpus import Gpu
from opt_fuse.targets.strategies import Knob, Programs
from opt_fuse.targets.tiles import Array, Tile, Tiles

_MOST_PER_CORE = 8
_FEWEST_ROWS = 257
"""Fewer fit one tile. Such a product is short, and scratch memory costs its launch host time."""


class ProgramPerTile(Programs):
    def per_core(self, tile: Tile | Tiles) -> Array:
        return 0


class PersistentPrograms(Programs):
    """A few programs on each core loop over the tiles.

    Each makes its descriptors once, and loads for its next tile while it stores the last. The model
    is offered only those with descriptors: with pointers, the loop needs twice the registers.
    """

    persistent = Knob(0, range(_MOST_PER_CORE + 1))

    def is_chosen(self, tile: Tile | Tiles) -> Array:
        return tile.persistent > 0

    def per_core(self, tile: Tile | Tiles) -> Array:
        return tile.persistent

    def misfit(self, tile: Tile, problem: Matmul, gpu: Gpu) -> str | None:
        if tile.warp_specialize:
            return "persistent programs do not specialize their warps"
        return None

    def widen(self, space: Tiles, problem: Matmul, gpu: Gpu) -> Tiles:
        if not _suits(problem, gpu):
            return space
        wanted = footprint(problem, space, gpu).grouped & (space.split_k == 1)
        wanted &= (space.num_stages > 2) & (space.block_k <= 256)
        space = space.also(wanted, descriptor_loads=1, persistent=_MOST_PER_CORE)
        if problem.stores_fit_descriptors:
            space = space.also(space.persistent > 0, descriptor_stores=1)
        held = np.minimum(space.persistent, footprint(problem, space, gpu).resident)
        return Tiles(**vars(space) | {"persistent": held})

    def variations(self, tile: Tile, problem: Matmul, gpu: Gpu) -> Iterator[Tile]:
        if tile.persistent:
            plain = tile.with_knobs(persistent=0, descriptor_loads=0, descriptor_stores=0)
            yield plain
            yield plain.with_knobs(descriptor_loads=1)
            yield tile.with_knobs(descriptor_stores=not tile.descriptor_stores)
        elif _suits(problem, gpu) and tile.split_k == 1 and tile.block_k <= 256:
            yield tile.with_knobs(persistent=1, descriptor_loads=1, warp_specialize=0)


def _suits(problem: Matmul, gpu: Gpu) -> bool:
    """Whether both operands go from memory to the matrix units as they are, in one loop."""
    is_direct = all(
        side.fits_descriptor
        and not (side.instructions or side.sweeps)
        and (side.along_k or problem.dot_bits == 16)
        for side in (problem.lhs, problem.rhs)
    )
    is_large = problem.any_schedule and problem.m >= _FEWEST_ROWS
    return gpu.arch.descriptors and is_direct and is_large and not problem.column_sweeps

"""What descriptors and persistent programs change about how a tile's data moves.

No such kernel is among the timings that the model is fitted to. So each figure here is either
counted in code that Triton 3.7 compiled for sm_90 and sm_100, or marked as assumed.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from opt_fuse.targets.cost.problems import Matmul, Operand
from opt_fuse.targets.gpus import Gpu
from opt_fuse.targets.strategies import Loads, Programs, Stores, priced
from opt_fuse.targets.tiles import Array, Tiles

LOADS_PER_COPY = 1.5
"""Counted: a copy and its barrier take each thread the instructions of so many vector loads."""
FLATTENING_INSTRUCTIONS = 16
"""Counted: for each thread and trip, to tell where one tile ends and the next begins."""
COPIED_STORE_SHARE = 0.5
"""Counted: what is left of the instructions that store a tile, when a descriptor does it."""
COPIED_LOAD_SHARE = 0.94
"""Assumed: what is left of an operand's clocks in L2, when it comes as one box
and not as a request from each thread. Triton's persistent fp8 tutorial gains 6% from descriptors
(triton-lang/triton, pull request 6463)."""
DESCRIPTOR_CLOCKS = 600
"""Assumed: to write a descriptor to global memory and fence it, as two round trips to L2."""
_REORDERED_ELEMENTS = 128 * 128
"""Counted: a store through pointers changes the layout of at most so many elements at a time."""
_BARRIER_BYTES = 1024
"""Counted: at most, for barriers and for the layout of an epilogue's scales."""


def may_flatten(problem: Matmul, gpu: Gpu) -> bool:
    """Whether a persistent program's pipeline can run on from each tile into its next.

    With two dots, Triton would reset their sums in a way that makes every `wgmma` wait. From tensor
    memory a thread reads a whole row, and would spill the pointers to its columns' scales.
    """
    spills = problem.scales_each_column and gpu.arch.accumulator_columns > 0
    return problem.has_one_loop and not spills


@dataclass(frozen=True)
class Movement:
    copies_loads: Array = False
    """Whether the copy engine loads the operands that a descriptor can describe."""
    copies_stores: Array = False
    per_core: Array = 0
    """How many persistent programs a core gets, or 0 if each tile has its own."""
    flattened: Array = False
    """Whether one pipeline runs through all the tiles of a program."""

    @staticmethod
    def of(problem: Matmul, tiles: Tiles, gpu: Gpu) -> Movement:
        (loads,) = priced(Loads, tiles, gpu, lambda way: [way.through_descriptors])
        (stores,) = priced(Stores, tiles, gpu, lambda way: [way.through_descriptors])
        (per_core,) = priced(Programs, tiles, gpu, lambda way: [way.per_core(tiles)])
        stores = stores & problem.stores_fit_descriptors
        return Movement(loads, stores, per_core, (per_core > 0) & may_flatten(problem, gpu))

    def copies(self, operand: Operand) -> Array:
        return self.copies_loads & operand.fits_descriptor

    def descriptors(self, problem: Matmul) -> Array:
        """How many each program makes. Several dots are taken to share their left operand."""
        loads = self.copies(problem.lhs) * 1 + self.copies(problem.rhs) * problem.dots
        return loads + self.copies_stores

    def bytes_beside_pipeline(self, problem: Matmul, tiles: Tiles) -> Array:
        """The epilogue's shared memory, where it is in use while loads are in flight."""
        outputs, size = tiles.block_m * tiles.block_n, np.maximum(np.floor(problem.output_bytes), 2)
        reordered = np.minimum(outputs, _REORDERED_ELEMENTS) * np.minimum(size, 4)
        held = np.where(self.copies_stores, outputs * size, self.flattened * reordered)
        return held + (held > 0) * _BARRIER_BYTES

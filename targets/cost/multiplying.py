"""What the schedules for few rows change about a trip of the K loop, for many tiles at once."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from opt_fuse.targets.cost.problems import Matmul, Operand
from opt_fuse.targets.gpus import Gpu
from opt_fuse.targets.strategies import Dots, Role, Trips, Unpacking, priced
from opt_fuse.targets.tiles import Array, Tiles


@dataclass(frozen=True)
class Multiplying:
    swapped: Array = False
    """Whether the columns of the product are the rows of the matrix instruction."""
    on_matrix_units: Array = True
    from_words: Array = False
    groups: Array = 1
    """How many K tiles a trip takes."""

    @staticmethod
    def of(tiles: Tiles, gpu: Gpu) -> Multiplying:
        swapped, on_matrix_units = priced(
            Dots, tiles, gpu, lambda way: [way.operands[0] is Role.COLUMN, way.on_matrix_units]
        )
        (from_words,) = priced(Unpacking, tiles, gpu, lambda way: [way.from_words])
        (groups,) = priced(Trips, tiles, gpu, lambda way: [way.groups(tiles)])
        return Multiplying(swapped, on_matrix_units, from_words, groups)

    @property
    def is_plain(self) -> Array:
        return np.logical_not(self.swapped | self.from_words | (self.groups > 1))

    def pads(self, problem: Matmul) -> Array:
        """Whether a lone row is loaded as a whole tile, whose other rows are masked."""
        return np.logical_not(self.is_plain) | (
            problem.group_instructions + problem.scaled_group > 0
        )

    def turned(self, first: Array, second: Array) -> tuple[Array, Array]:
        """From rows and columns to the instruction's left and right, and back."""
        if not np.any(self.swapped):
            return first, second
        return np.where(self.swapped, second, first), np.where(self.swapped, first, second)

    def unpacks(self, operand: Operand) -> Array:
        return self.from_words & (operand.after_unpacking is not None)

"""A schedule that is added from outside: one class, in one file."""

import numpy as np

from opt_fuse.dialects_ext.builder import arith
from opt_fuse.targets.strategies import Knob, TileOrder


class ColumnMajor(TileOrder):
    """Programs go down each column of tiles."""

    column_major = Knob(False)

    def is_chosen(self, tile):
        return tile.column_major

    def widen(self, space, problem, gpu):
        return space.also(space.block_m < problem.m, column_major=True)

    def together(self, tiles, rows, columns, running):
        return np.minimum(rows, running), np.clip(running / rows, 1, columns)

    def place(self, tile, program, rows, columns):
        return arith("remsi", program, rows), arith("divsi", program, rows)

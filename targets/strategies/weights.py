"""The ways to go through quantized weights: their packing, and their groups of scales."""

from __future__ import annotations

from opt_fuse.targets.strategies import Knob, Trips, Unpacking
from opt_fuse.targets.tiles import Array, Tile, Tiles


class UnpackingAsWritten(Unpacking):
    """The author's own shifts, masks and conversions, for each element."""


class WordLoads(Unpacking):
    """32 bits at a time, unpacked in the registers of the thread that multiplies them."""

    word_loads = Knob(False)
    from_words = True

    def is_chosen(self, tile: Tile | Tiles) -> Array:
        return tile.word_loads


class OneGroup(Trips):
    pass


class SeveralGroups(Trips):
    """The loads of several groups are in flight together, and share a trip's barriers."""

    groups_per_trip = Knob(1, (1, 2, 4, 8))

    def is_chosen(self, tile: Tile | Tiles) -> Array:
        return tile.groups_per_trip > 1

    def groups(self, tile: Tile | Tiles) -> Array:
        return tile.groups_per_trip

"""The ways to go through quantized weights: their packing, and their groups of scales."""

from __future__ import annotations

from opt_fuse.targets.cost.footprint import is_grouped
from opt_fuse.targets.cost.model import DRAM_LATENCY_MICROSECONDS
from opt_fuse.targets.cost.problems import Matmul
from opt_fuse.targets.gpus import Gpu
from opt_fuse.targets.strategies import Knob, Trips, Unpacking
from opt_fuse.targets.tiles import Array, Tile, Tiles

_FEWEST_TRIPS = 4


class UnpackingAsWritten(Unpacking):
    """The author's own shifts, masks and conversions, for each element."""


class WordLoads(Unpacking):
    """32 bits at a time, unpacked in the registers of the thread that multiplies them."""

    word_loads = Knob(False)
    from_words = True

    def is_chosen(self, tile: Tile | Tiles) -> Array:
        return tile.word_loads

    def misfit(self, tile: Tile, problem: Matmul, gpu: Gpu) -> str | None:
        if problem.rhs.after_unpacking is not None and _is_too_short(tile, gpu):
            return "with swapped operands, words need a block_k of at least 64"
        return None

    def widen(self, space: Tiles, problem: Matmul, gpu: Gpu) -> Tiles:
        # An 8-bit dot's operand has another layout, and would go through shared memory.
        if problem.rhs.after_unpacking is None or problem.dot_bits != 16:
            return space
        # As the right operand of `wgmma`, what is unpacked would go back to shared memory.
        is_restaged = is_grouped(space.block_m, space.num_warps, gpu) & (space.swap_operands == 0)
        wanted = ~(is_restaged | _is_too_short(space, gpu)) & (space.block_m >= 16)
        return space.also(wanted, word_loads=1)


def _is_too_short(tile: Tile | Tiles, gpu: Gpu) -> Array:
    """On sm_100, Triton finds no layout in shared memory for so short a K in the words' order."""
    return (tile.swap_operands != 0) & (tile.block_k < 64) & (gpu.arch.accumulator_columns > 0)


class OneGroup(Trips):
    pass


class SeveralGroups(Trips):
    """The loads of several groups are in flight together, and share a trip's barriers."""

    groups_per_trip = Knob(1, (1, 2, 4, 8))

    def is_chosen(self, tile: Tile | Tiles) -> Array:
        return tile.groups_per_trip > 1

    def groups(self, tile: Tile | Tiles) -> Array:
        return tile.groups_per_trip

    def widen(self, space: Tiles, problem: Matmul, gpu: Gpu) -> Tiles:
        if not (problem.has_few_rows and problem.group_instructions):
            return space
        # A shorter loop mostly fills and drains. Only small weights need one, to be in flight.
        in_flight = gpu.terabytes_per_second * 1e6 * DRAM_LATENCY_MICROSECONDS
        fewest = min(_FEWEST_TRIPS, problem.bytes / in_flight / 2)
        for count in SeveralGroups.groups_per_trip.valid[1:]:
            trips = problem.k / problem.k_group / space.split_k / count
            wanted = (space.groups_per_trip == 1) & (space.block_k >= problem.k_group)
            wanted &= (trips % 1 == 0) & (trips >= fewest) & (space.num_stages <= trips + 1)
            space = space.also(wanted & (count * space.block_k <= 512), groups_per_trip=count)
        return space

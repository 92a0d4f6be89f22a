"""How a launch starts: behind the one before it or beside it, and with which weights requested.

The model prices none of this, so it changes no choice of a tile or of a merge.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from opt_fuse.targets.cost.problems import FEW_ROWS, Matmul, Problem
from opt_fuse.targets.gpus import Gpu
from opt_fuse.targets.strategies import Knob, Role, Strategy
from opt_fuse.targets.tiles import Array, Tile, Tiles


@dataclass(frozen=True)
class Start:
    is_dependent: bool = False
    """Whether programs may start while the launch before them runs, and so must wait for it."""
    triggers_late: bool = False
    """Whether the next launch may start only after this one's loops, rather than at its wait."""
    weights: Role | None = None
    """The side of a product whose first bytes are prefetched, if any."""
    core_bytes: int = 0
    """How many of those bytes, for each core."""


class Launches(Strategy):
    """What a kernel does before its first load."""

    def start(self, problem: Problem, tile: Tile, gpu: Gpu) -> Start:
        raise NotImplementedError


class DependentLaunch(Launches):
    dependent_launch = Knob(1, (0, 1))
    prefetch_kb = Knob(30, range(129))

    def runs_on(self, gpu: Gpu) -> bool:
        return gpu.arch.dependent_launch

    def variations(self, tile: Tile, problem: Matmul, gpu: Gpu) -> Iterator[Tile]:
        if problem.any_schedule:
            yield as_plain(tile)

    def start(self, problem: Problem, tile: Tile, gpu: Gpu) -> Start:
        if tile.warp_specialize:
            return Start()  # Triton deals the ops out to warps, and the loading ones may not wait.
        if not isinstance(problem, Matmul):
            return Start(is_dependent=True)
        weights = _weights(problem, tile)
        # What the next launch prefetches must still be in L2 when this one ends.
        size = problem.batch * problem.k * _bits(problem)[weights or Role.COLUMN] / 8
        is_long = weights is None or size > gpu.l2_mib * 2**20 / 2
        return Start(True, is_long, weights if tile.prefetch_kb else None, tile.prefetch_kb << 10)


class PlainLaunch(Launches):
    """With nothing to wait for, a prefetch gains only where a prologue sweeps over K."""

    def is_chosen(self, tile: Tile | Tiles) -> Array:
        return tile.dependent_launch == 0

    def start(self, problem: Problem, tile: Tile, gpu: Gpu) -> Start:
        if not (isinstance(problem, Matmul) and tile.prefetch_kb and gpu.arch.backend == "cuda"):
            return Start()
        has_prologue = problem.lhs.sweeps or problem.rhs.sweeps
        weights = _weights(problem, tile) if has_prologue else None
        return Start(weights=weights, core_bytes=tile.prefetch_kb << 10)


def as_plain(tile: Tile) -> Tile:
    """The tile with a plain launch and no prefetch, and so with no inline assembly for them."""
    return Tile.from_dict(tile.as_dict() | {"dependent_launch": 0, "prefetch_kb": 0})


def starting_like(tile: Tile, other: Tile) -> Tile:
    knobs = {name: getattr(other, name) for name in ("dependent_launch", "prefetch_kb")}
    return Tile.from_dict(tile.as_dict() | knobs)


def _bits(problem: Matmul) -> dict[Role, float]:
    """What each side holds for one position of K."""
    return {Role.COLUMN: problem.n * problem.rhs.bits, Role.ROW: problem.m * problem.lhs.bits}


def _weights(problem: Matmul, tile: Tile) -> Role | None:
    """The side that a product waits for, if it waits for memory. Authors put it on either side.

    Rows go by the tile, so that one binary serves every batch size that has that tile.
    """
    if problem.n <= FEW_ROWS and problem.m > 4 * FEW_ROWS:
        return Role.ROW
    return Role.COLUMN if tile.block_m <= FEW_ROWS else None

"""Strategies: the ways to make each decision of a kernel's plan, and how to price and emit them.

There is a base class here for each decision. A strategy is a subclass of one, and is known as soon
as it is defined: in a module of this package, in a plugin, or anywhere else.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from opt_fuse.support.discovery import import_modules_of, subclasses

if TYPE_CHECKING:
    from opt_fuse.dialects_ext.bindings import ir
    from opt_fuse.dialects_ext.expr import Load
    from opt_fuse.targets.cost.constants import Constants
    from opt_fuse.targets.cost.problems import Matmul
    from opt_fuse.targets.gpus import Gpu
    from opt_fuse.targets.tiles import Array, Tile, Tiles


@dataclass(frozen=True)
class Knob:
    """One setting of a tile. A strategy declares its own as class attributes."""

    default: Any
    valid: Sequence[int] = (False, True)


class Strategy:
    def is_chosen(self, tile: Tile | Tiles) -> Array:
        """Whether a tile's knobs ask for this. Where none is chosen, the default decides."""
        return False

    def runs_on(self, gpu: Gpu) -> bool:
        return True

    def misfit(self, tile: Tile, problem: Matmul, gpu: Gpu) -> str | None:
        """Why a tile that chooses this cannot be emitted for a problem, if it cannot."""
        return None

    def widen(self, space: Tiles, problem: Matmul, gpu: Gpu) -> Tiles:
        """The search space, with the tiles that use this and that the model should price."""
        return space

    def variations(self, tile: Tile, problem: Matmul, gpu: Gpu) -> Iterable[Tile]:
        """Tiles like a good one whose effect the model cannot predict. The tuner times them."""
        return ()


class TileOrder(Strategy):
    """Which program computes which tile of a product."""

    def together(
        self, tiles: Tiles, rows: Array, columns: Array, running: Array
    ) -> Sequence[Array]:
        """How many of the rows and of the columns of tiles `running` programs in a row cover."""
        raise NotImplementedError

    def place(
        self, tile: Tile, program: ir.Value, rows: ir.Value, columns: int
    ) -> Sequence[ir.Value]:
        """Build the row and the column of a program's tile."""
        raise NotImplementedError

    def is_row_major(self, tile: Tile) -> bool:
        """Whether programs just count through the tiles, so that `place` is not needed."""
        return False


class Programs(Strategy):
    """How programs share out the tiles of a product."""

    def per_core(self, tile: Tile | Tiles) -> Array:
        """How many programs each core gets, to loop over the tiles. With 0, each tile gets one."""
        raise NotImplementedError


Shape = TypeVar("Shape", contravariant=True)


class Loader(Protocol[Shape]):
    """The loads that the emitter can build."""

    def through_pointers(self, node: Load, shape: Shape, /) -> ir.Value: ...

    def through_descriptor(self, node: Load, shape: Shape, /) -> ir.Value | None: ...


class Loads(Strategy):
    """How operands get from memory to a program."""

    through_descriptors = False

    def load(self, loader: Loader[Shape], node: Load, shape: Shape) -> ir.Value:
        raise NotImplementedError


class Stores(Strategy):
    """How the tiles of a product get from a program to memory."""

    through_descriptors = False


class Role(Enum):
    """What an axis is to a dot."""

    ROW = "row"
    DEPTH = "depth"
    COLUMN = "column"


class Dots(Strategy):
    """How a dot is lowered."""

    operands: tuple[Role, Role]
    """The side of the product that is `tt.dot`'s left operand, and the one that is its right."""
    on_matrix_units = True
    imprecise_terms = 1 << 30
    """The most fp8 products that it adds in reduced precision, where the author allows as many."""


class Unpacking(Strategy):
    """How an operand of small integers, packed side by side, is taken apart."""

    from_words = False


class Trips(Strategy):
    """How many scale groups one trip of the K loop takes."""

    def groups(self, tile: Tile | Tiles) -> Array:
        return 1


class PartialSums(Strategy):
    """How the parts of a sum over K meet."""

    in_second_launch = False
    in_last_program = False

    def overhead(self, problem: Matmul, tiles: Tiles, gpu: Gpu, fit: Constants) -> Sequence[Array]:
        """The bytes that it moves, and the microseconds that it adds."""
        raise NotImplementedError


Decision = TypeVar("Decision", bound=Strategy)


def strategies(gpu: Gpu | None = None) -> tuple[Strategy, ...]:
    """One of each strategy, or of each that runs on a GPU. The defaults come first."""
    import_modules_of(__name__)
    known = _instances(frozenset(subclasses(Strategy)))
    return tuple(each for each in known if gpu is None or each.runs_on(gpu))


@functools.lru_cache(maxsize=1)
def _instances(classes: frozenset[type[Strategy]]) -> tuple[Strategy, ...]:
    def precedence(cls: type[Strategy]) -> tuple[bool, bool, str, str]:
        is_added = not cls.__module__.startswith(__name__)
        return is_added, cls.is_chosen is not Strategy.is_chosen, cls.__name__, cls.__module__

    return tuple(cls() for cls in sorted(classes, key=precedence) if Strategy not in cls.__bases__)


def chosen(decision: type[Decision], tile: Tile, gpu: Gpu) -> Decision:
    """The strategy that makes a decision for a tile: the last that is chosen."""
    default, *others = _making(decision, gpu)
    return next((each for each in reversed(others) if each.is_chosen(tile)), default)


def priced(
    decision: type[Decision], tiles: Tiles, gpu: Gpu, price: Callable[[Decision], Sequence[Array]]
) -> Sequence[Array]:
    """For each of many tiles, what `price` says of the strategy that is `chosen` for it."""
    default, *others = _making(decision, gpu)
    figures = price(default)
    for each in others:
        if np.any(mask := each.is_chosen(tiles)):
            figures = [np.where(mask, *pair) for pair in zip(price(each), figures, strict=True)]
    return figures


def _making(decision: type[Decision], gpu: Gpu) -> list[Decision]:
    return [each for each in strategies(gpu) if isinstance(each, decision)]

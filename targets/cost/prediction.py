"""A predicted time with the part of it that is in doubt, and whether a predicted gain is real."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import astuple, dataclass

from opt_fuse.targets.cost.constants import Constants, constants_for, fitted
from opt_fuse.targets.cost.model import dram_microseconds
from opt_fuse.targets.cost.problems import Matmul, Problem
from opt_fuse.targets.cost.trips import matrix_teraops
from opt_fuse.targets.gpus import Gpu

_FARTHEST = 100
"""So many times the least, the model only extrapolates, and its figure means nothing."""


@dataclass(frozen=True)
class Prediction:
    """Microseconds for one kernel, or for several in a row."""

    microseconds: float = 0
    least: float = 0
    """Launches, and the roofline of the work. That holds whatever the loops are like."""
    risk: float = 0
    """For a product of few rows, how much longer it takes at worst. See `Constants.at_worst`."""

    @property
    def hedged(self) -> float:
        """What decisions go by."""
        return self.microseconds + self.risk / 2

    @property
    def excess(self) -> float:
        """What depends on the loops, and so on the model being right about them."""
        return max(0, self.hedged - self.least)

    @staticmethod
    def total(parts: Iterable[Prediction]) -> Prediction:
        return Prediction(*map(sum, zip(*map(astuple, parts), strict=True)))

    def __str__(self) -> str:
        if self.microseconds > _FARTHEST * self.least:
            return f"over {_FARTHEST * self.least:.0f} us"
        return f"{self.microseconds:.1f} us"


def roofline_microseconds(problem: Problem, moved: float, gpu: Gpu, fit: Constants) -> float:
    """What DRAM needs for the bytes moved, or the matrix units for the dots, if that is more."""
    memory: float = dram_microseconds(moved, gpu, fit)
    if not isinstance(problem, Matmul):
        return memory
    return max(memory, problem.operations / matrix_teraops(problem, gpu) / 1e6)


@dataclass(frozen=True)
class Gain:
    """The microseconds that one new kernel is predicted to save, and by how much that may err."""

    microseconds: float
    error: float

    @staticmethod
    def of(new: Prediction, authors: Prediction, emitted: Prediction, gpu: Gpu) -> Gain:
        """`new` takes the place of some authors' kernels, and of some that would be emitted.

        Saved launches and traffic are certain, and only the excess is in doubt: all of an author's
        loop's, and of an emitted loop's what the new kernel changes, since the rest is on both
        sides. Where nothing certain is saved, both whole times are, and they err independently.
        Times that are hedged allow for that already, and the larger excess is in doubt.
        """
        before = Prediction.total([authors, emitted])
        in_doubt = max(authors.excess, abs(new.excess - emitted.excess))
        if before.risk and before.least - new.least < constants_for(gpu).launch_microseconds / 2:
            in_doubt = max(before.excess, new.excess)
        elif new.least >= before.least:
            in_doubt = math.hypot(before.microseconds, new.microseconds)
        error = fitted()[gpu.arch.family]["error"] * in_doubt
        plain = before.microseconds - new.microseconds
        return Gain(before.hedged - new.hedged if plain > 0 else plain, error)

    @property
    def is_clear(self) -> bool:
        return self.microseconds > self.error

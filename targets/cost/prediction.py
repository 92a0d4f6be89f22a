"""A predicted time with the part of it that is in doubt, and whether a predicted gain is real."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from opt_fuse.targets.cost.constants import Constants, fitted
from opt_fuse.targets.cost.model import dram_microseconds, matrix_teraops
from opt_fuse.targets.cost.problems import Matmul, Problem
from opt_fuse.targets.gpus import Gpu

_FARTHEST = 100
"""So many times the least, the model only extrapolates, and its figure means nothing."""


@dataclass(frozen=True)
class Prediction:
    """Microseconds for one kernel, or for several in a row."""

    microseconds: float = 0
    least: float = 0
    """Launches, and the roofline of the work. That holds whatever the loops are like."""

    @property
    def excess(self) -> float:
        """What depends on the loops, and so on the model being right about them."""
        return max(0, self.microseconds - self.least)

    @staticmethod
    def total(parts: Iterable[Prediction]) -> Prediction:
        parts = list(parts)
        return Prediction(sum(p.microseconds for p in parts), sum(p.least for p in parts))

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
        """
        before = Prediction.total([authors, emitted])
        in_doubt = max(authors.excess, abs(new.excess - emitted.excess))
        if new.least >= before.least:
            in_doubt = math.hypot(before.microseconds, new.microseconds)
        error = fitted()[gpu.arch.family]["error"] * in_doubt
        return Gain(before.microseconds - new.microseconds, error)

    @property
    def is_clear(self) -> bool:
        return self.microseconds > self.error

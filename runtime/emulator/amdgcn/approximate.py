"""The functions whose results the manual only bounds."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from opt_fuse.runtime.emulator import floats
from opt_fuse.runtime.emulator.amdgcn.formats import Mode
from opt_fuse.runtime.emulator.floats import F32, F64, Array, FloatType

_F64_ERROR = 1 << 29
"""In units of the last place. The narrower types are within 1, which is assumed for sin and cos."""


def _sine(turns: Array) -> Array:
    """Exact at every quarter of a turn."""
    rest = turns - np.rint(turns)
    rest = np.where(abs(rest) > 0.25, np.copysign(0.5, rest) - rest, rest)
    return np.where(turns == 0, turns, np.sin(2 * np.pi * rest))


FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "rcp": np.reciprocal,
    "rsq": lambda x: 1 / np.sqrt(x),
    "sqrt": np.sqrt,
    "exp": lambda x: np.exp2(np.where(np.isinf(x), x, np.clip(x, -1000, 1000))),
    "log": np.log2,
    "sin": _sine,
    "cos": lambda turns: _sine(0.25 - abs(turns - np.rint(turns))),
}


def estimate(name: str, kind: FloatType, mode: Mode, numbers: Array) -> Array:
    """The nearest result, or the farthest on one side that the manual's bound allows.

    In f16 and f32, a result that needs no rounding stays, as in all the manual's examples.
    """
    exact = FUNCTIONS[name](numbers)
    nearest = floats.rounded(exact, kind)
    if not mode.approximation:
        return np.where(np.isinf(nearest), exact, nearest)
    if kind is F64:
        moved = floats.nudge(exact, kind, mode.approximation * _F64_ERROR)
    else:
        size = floats.rounded(abs(exact), kind, "up" if mode.approximation > 0 else "down")
        moved = np.where(np.isinf(size) | np.isinf(nearest), exact, np.copysign(size, exact))
    if name == "rcp" and kind in (F32, F64):
        # The manual promises that Newton's method then rounds correctly. For a significand of all
        # ones, that holds only if it starts from the nearest.
        all_ones = abs(np.frexp(numbers)[0]) == 1 - 2.0 ** -(kind.fraction_bits + 1)
        moved = np.where(all_ones, nearest, moved)
    return moved


@functools.cache
def _two_over_pi() -> int:
    """Its first 1201 bits after the point, by Machin's formula."""
    one = 1 << 1300

    def arctangent(inverse: int) -> int:
        return sum((-1) ** k * (one // inverse ** (2 * k + 1) // (2 * k + 1)) for k in range(300))

    return (2 * one << 1201) // (16 * arctangent(5) - 4 * arctangent(239))


def segment_of_two_over_pi(numbers: Array, segments: Array) -> Array:
    """53 of its bits, from those that matter when it multiplies each number to reduce an angle."""
    exponents = numbers.view(np.int64) >> 52 & 0x7FF
    starts = (segments & 31) * 53 + np.maximum(exponents - 1077, 0)
    distinct, which = np.unique(starts, return_inverse=True)
    windows = [_two_over_pi() << start >> 1201 - 53 & (1 << 53) - 1 for start in distinct.tolist()]
    window = np.array(windows, np.int64)[which].reshape(starts.shape)
    powers = 128 * (exponents >= 1968) - 53 - starts
    dropped = np.clip(-1074 - powers, 0, 63)  # A subnormal result is truncated.
    result: Array = np.ldexp(window >> dropped << dropped, powers)
    return result

"""How far a value may move under the numerics contract, and how that grows along its uses.

A launch records the bounds that it introduces in its `fuse.bounds` attribute: a list with one
dictionary for each cause and each operand written.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from opt_fuse.dialects_ext.numerics.formats import BF16, F32, FORMATS, I8, Format, format_named
from opt_fuse.support.errors import InvalidProgram

ATTRIBUTE = "fuse.bounds"

_LARGEST_TOLERANCE = 0.25
"""Past this the worst case says nothing, and a check that accepts anything is no check."""

_CANCELLATION = 1024
"""Spare f32 roundoffs, for outputs that are smaller than the terms of a short sum."""

_CAUSES = {
    "sum": "a sum of {length} terms in {format}, whose order may change",
    "contraction": "a multiply or divide in {format} that its kernel was free to fuse with an add",
    "fp8-dot": "an fp8 dot of {length} terms, whose accumulation depends on the tile",
    "tf32-dot": "a tf32 dot of {length} terms, whose accumulation depends on the tile",
    "conversion": "an integer that its kernel was free to round to {format} in one step or in two",
    "unrolling": "a division in {format} whose divisor is a constant if its loop is unrolled",
    "saturation": "an integer dot of {length} terms, which keeps its bits unless it overflows: "
    "then one tile may saturate and another wrap, and no bound holds",
    "library": "a torch operator in {format}, such as exp, whose own kernel may round otherwise",
    "rewrite": "a rewrite, made on request, that drops roundings to {format}",
}

_ROUNDS_TO_INTEGER = ("round", "rint", "nearbyint", "floor", "ceil", "fptosi", "fptoui")
_KEEPS_A_STEP = (
    *("arith.select", "arith.neg", "arith.max", "arith.min", "arith.ext", "arith.trunc"),
    *("arith.addi", "arith.subi", "arith.and", "arith.or", "arith.xor", "arith.cmp"),
    *("arith.sitofp", "arith.uitofp", "math.abs", "tt.clampf", "tt.fp_to_fp"),
)
"""Prefixes of the ops after which a value that was one step off is still one step off."""


@dataclass(frozen=True, order=True)
class Cause:
    """One place where the contract lets bits change."""

    kind: str
    length: int
    format_name: str

    @property
    def error(self) -> float:
        """How far two legal evaluations may differ, relative to the largest partial sum."""
        roundoff = step_of(format_named(self.format_name)) / 2
        error = 2 * self.length * roundoff + _CANCELLATION * min(roundoff, step_of(F32) / 2)
        if self.kind == "fp8-dot":  # Hopper truncates to 13 fraction bits, once in 32 terms.
            error += 2 * (self.length / 32 + 8) * 2.0**-13
        if self.kind == "tf32-dot":  # One tile may cut both operands to 10 bits, and another not.
            error += 2 * 2.0**-10
        return error

    @property
    def drift(self) -> float:
        """How far they may differ on average, relative to the mean magnitude of the results.

        Roundings seldom all fall one way. Equal terms come closest, at a quarter of the worst case.
        """
        if self.kind == "rewrite":
            return self.error / 2
        if self.kind == "tf32-dot":  # Truncation shrinks every term.
            return self.error
        roundoff = step_of(format_named(self.format_name)) / 2
        by_chance = 4 * math.sqrt(self.length) * roundoff + _CANCELLATION * step_of(F32) / 2
        return min(self.error, max(self.error / 4, by_chance))

    def __str__(self) -> str:
        return _CAUSES[self.kind].format(length=self.length, format=self.format_name)


@dataclass(frozen=True)
class Limits:
    """What the elements of an output may do together, relative to their mean magnitude."""

    bias: float
    """The mean of the differences, taken as they are or away from zero."""
    error: float
    """The mean size of the differences."""
    row_error: float
    """The same in one of a few rows, where a value that the whole row shares crossed a rounding."""


@dataclass(frozen=True)
class Bound:
    """What is known of a value's distance from the original's. Without causes it is exact."""

    causes: frozenset[Cause] = frozenset()
    rounded: Format | None = None
    """The coarsest format that the value was rounded to since its last arithmetic."""
    carried: Format | None = None
    """The coarsest rounding that later arithmetic consumed."""
    packed: bool = False
    """Codes were shifted, so that one step is no longer a difference of one."""

    def __bool__(self) -> bool:
        return bool(self.causes)

    def __or__(self, other: Bound) -> Bound:
        return Bound(
            self.causes | other.causes,
            _coarsest(self.rounded, other.rounded),
            _coarsest(self.carried, other.carried),
            self.packed or other.packed,
        )

    @staticmethod
    def of(kind: str, length: int, format_: Format) -> Bound:
        return Bound(frozenset({Cause(kind, length, format_.name)}), rounded=format_)

    def through(self, op_name: str, result: Format) -> Bound:
        """The bound after a scalar op, a sum or a dot. A library call goes by its symbol."""
        if not self:
            return self
        if any(word in op_name for word in _ROUNDS_TO_INTEGER):
            return replace(self, rounded=_coarsest(self.rounded, I8))
        # However a byte was made of a float, by bit tricks or in assembly, it holds a code.
        grid = result if result.is_float or result is I8 else None
        if op_name.startswith(_KEEPS_A_STEP):
            return replace(self, rounded=_coarsest(self.rounded, grid))
        packed = not result.is_float and (self.packed or op_name in ("arith.shli", "arith.muli"))
        return Bound(self.causes, grid, _coarsest(self.carried, self.rounded), packed)

    def tolerance(self, stored: Format) -> float:
        """The distance allowed in an output of this format, relative to its largest element."""
        carried = self._carried_into(stored)
        if stored.signless is I8 and carried and step_of(carried) < step_of(I8):
            carried = None  # The one step that any output may move covers the finer rounding.
        error = sum(cause.error for cause in sorted(self.causes))
        return min(error + (2 * step_of(carried) if carried else 0.0), _LARGEST_TOLERANCE)

    def limits(self, stored: Format) -> Limits:
        """The limits on an output of this format as a whole."""
        drift = sum(cause.drift for cause in sorted(self.causes))
        carried = self._carried_into(stored)
        step = step_of(carried) if carried else 0.0
        # A share drift / step of the values cross a rounding, and a sum adds those in quadrature.
        error = drift + 2 * math.sqrt(drift * step)
        # A row's scale or norm that crosses one moves the whole row. Those have 16 bits or more.
        shift = 1.25 * min(step, step_of(BF16))
        row_error = 2 * (error + shift) + 1.5 * math.sqrt(shift * step)
        return Limits(math.hypot(drift, shift), error, row_error)

    def _carried_into(self, stored: Format) -> Format | None:
        """The coarsest rounding whose steps show in an output as more than its own."""
        if self.rounded and stored.is_float and step_of(self.rounded) > step_of(stored):
            return _coarsest(self.carried, self.rounded)
        return self.carried


def step_of(format_: Format) -> float:
    """The widest gap between neighbours, relative to the largest value of a tensor.

    Integer codes seldom fill their range, so they count as if they filled half of it.
    """
    return 2.0 ** -(format_.bits - 2 if format_.mantissa_bits is None else format_.mantissa_bits)


def _coarsest(first: Format | None, second: Format | None) -> Format | None:
    if first is None or second is None:
        return first or second
    return max(first, second, key=lambda format_: (step_of(format_), format_.name))


def union(bounds: Iterable[Bound]) -> Bound:
    result = Bound()
    for bound in bounds:
        result |= bound
    return result


def to_attribute(bounds: Mapping[int, Bound]) -> list[dict[str, Any]]:
    """The value of `fuse.bounds`, given the bound of each operand written. Empty if all exact."""
    return [
        {"operand": operand, "cause": cause.kind, "length": cause.length, "type": cause.format_name}
        | ({"rounded": bound.rounded.name} if bound.rounded else {})
        | ({"carried": bound.carried.name} if bound.carried else {})
        | ({"packed": True} if bound.packed else {})
        for operand, bound in sorted(bounds.items())
        for cause in sorted(bound.causes)
    ]


def from_attribute(entries: Iterable[Mapping[str, Any]]) -> dict[int, Bound]:
    """The inverse of `to_attribute`."""
    bounds: dict[int, Bound] = {}
    try:
        for entry in entries:
            if entry["cause"] not in _CAUSES:
                raise KeyError(entry["cause"])
            rounded, carried = (
                FORMATS[entry[key]] if key in entry else None for key in ("rounded", "carried")
            )
            cause = Cause(entry["cause"], int(entry["length"]), FORMATS[entry["type"]].name)
            bound = Bound(frozenset({cause}), rounded, carried, bool(entry.get("packed")))
            bounds[entry["operand"]] = bounds.get(entry["operand"], Bound()) | bound
    except (KeyError, TypeError, ValueError) as error:
        raise InvalidProgram(f"'{ATTRIBUTE}' has a missing or unknown field: {error}") from error
    return bounds

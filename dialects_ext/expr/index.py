"""Index arithmetic: exact integers that are functions of named axes.

An `Index` is a constant plus a sum of small terms, so the product of the axes is never built.
Division and remainder round down, and simplify with the range of each axis.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

Grains = Mapping["Axis", int]
"""The axes that a value depends on. With grain g, it depends only on `axis // g`."""


def merge_grains(parts: Iterable[Grains]) -> dict[Axis, int]:
    merged: dict[Axis, int] = {}
    for part in parts:
        for axis, grain in part.items():
            merged[axis] = math.gcd(merged.get(axis, 0), grain)
    return merged


class _Spelled:
    """Equal, hashed and ordered by its spelling, which makes every order deterministic."""

    text: str

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self.text == other.text

    def __lt__(self, other: _Spelled) -> bool:
        return self.text < other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return self.text


class Atom(_Spelled):
    """A term of an index, without its coefficient."""

    bounds: tuple[int, int]
    grains: Grains
    operands: tuple[Index, ...] = ()
    is_data = False
    """Whether only a running kernel knows it."""
    height = 0
    """How deep reductions nest in it, if it is data."""

    @property
    def reach(self) -> int:
        return max((operand.reach for operand in self.operands), default=0)

    def rebuilt(self, *operands: Index) -> Index:
        """The same function of other operands, simplified."""
        return Index({self: 1})

    def substitute(self, mapping: Mapping[Axis, Index]) -> Index:
        if mapping.keys().isdisjoint(self.grains):
            return Index({self: 1})
        return self.rebuilt(*(operand.substitute(mapping) for operand in self.operands))

    def evaluate(self, point: Mapping[Axis, Any]) -> Any:
        raise NotImplementedError


class Axis(Atom):
    """A variable that runs from 0 to `size - 1`."""

    def __init__(self, name: str, size: int) -> None:
        self.name, self.size = name, size
        self.text = f"{name}:{size}"
        self.bounds = (0, size - 1)
        self.grains = {self: 1}

    @property
    def index(self) -> Index:
        """This axis as an index. An axis of size 1 vanishes."""
        return Index({self: 1}) if self.size > 1 else ZERO

    def substitute(self, mapping: Mapping[Axis, Index]) -> Index:
        return mapping.get(self) or Index({self: 1})

    def evaluate(self, point: Mapping[Axis, Any]) -> Any:
        return point[self]


class Quotient(Atom):
    def __init__(self, inner: Index, divisor: int) -> None:
        self.inner, self.divisor, self.operands = inner, divisor, (inner,)
        self.text = f"({inner} // {divisor})"
        self.bounds = (inner.bounds[0] // divisor, inner.bounds[1] // divisor)
        self.grains = {inner.atom: divisor} if isinstance(inner.atom, Axis) else inner.grains

    @property
    def reach(self) -> int:
        return _reach_of_division(self.inner, self.divisor)

    def rebuilt(self, *operands: Index) -> Index:
        return operands[0] // self.divisor

    def evaluate(self, point: Mapping[Axis, Any]) -> Any:
        return self.inner.evaluate(point) // self.divisor


class Remainder(Atom):
    def __init__(self, inner: Index, modulus: int) -> None:
        self.inner, self.modulus, self.operands = inner, modulus, (inner,)
        self.text = f"({inner} % {modulus})"
        self.bounds = (0, modulus - 1)
        self.grains = inner.grains

    @property
    def reach(self) -> int:
        return _reach_of_division(self.inner, self.modulus)

    def rebuilt(self, *operands: Index) -> Index:
        return operands[0] % self.modulus

    def evaluate(self, point: Mapping[Axis, Any]) -> Any:
        return self.inner.evaluate(point) % self.modulus


def _reach_of_division(inner: Index, divisor: int) -> int:
    """A kernel lifts a negative dividend by a multiple of the divisor, and divides unsigned."""
    return max(inner.reach, divisor) if inner.bounds[0] >= 0 else 2 * inner.reach + divisor


class Choice(Atom):
    """One index where a condition is at least 0, else another. Only the raiser holds these."""

    def __init__(self, condition: Index, chosen: Index, otherwise: Index) -> None:
        self.condition, self.operands = condition, (condition, chosen, otherwise)
        self.text = f"({chosen} if {condition} else {otherwise})"
        lows, highs = zip(chosen.bounds, otherwise.bounds, strict=True)
        self.bounds = (min(lows), max(highs))
        self.grains = merge_grains(operand.grains for operand in self.operands)

    def rebuilt(self, *operands: Index) -> Index:
        return choice(*operands)

    def evaluate(self, point: Mapping[Axis, Any]) -> Any:
        condition, chosen, otherwise = (operand.evaluate(point) for operand in self.operands)
        return np.where(condition >= 0, chosen, otherwise)


class Table(Atom):
    """Numbers that follow no formula, such as a swizzle. Only the raiser holds these."""

    def __init__(self, positions: tuple[Index, ...], values: np.ndarray[Any, Any]) -> None:
        self.operands, self.values = positions, values
        digest = hashlib.blake2b(values.tobytes(), digest_size=16).hexdigest()
        self.text = f"table{values.shape}{digest}{list(positions)}"
        self.bounds = (int(values.min()), int(values.max()))
        self.grains = merge_grains(position.grains for position in positions)

    def rebuilt(self, *operands: Index) -> Index:
        table = Table(operands, self.values)
        return Index({table: 1}) if table.grains else Index.of(int(table.evaluate({})))

    def evaluate(self, point: Mapping[Axis, Any]) -> Any:
        sized = zip(self.operands, self.values.shape, strict=True)
        return self.values[tuple(np.clip(p.evaluate(point), 0, size - 1) for p, size in sized)]


class Index(_Spelled):
    """`constant + Σ coefficient · atom`."""

    def __init__(self, terms: Mapping[Atom, int], constant: int = 0) -> None:
        self.terms = {atom: terms[atom] for atom in sorted(terms) if terms[atom]}
        self.constant = constant
        parts = [f"{c}*{atom}" if c != 1 else atom.text for atom, c in self.terms.items()]
        parts += [str(constant)] if constant or not parts else []
        self.text = f"({' + '.join(parts)})" if len(parts) > 1 else parts[0]

    @staticmethod
    def of(value: Index | int) -> Index:
        return value if isinstance(value, Index) else Index({}, int(value))

    @staticmethod
    def sum(parts: Iterable[tuple[Index, int]], constant: int = 0) -> Index:
        """`constant + Σ weight · index`."""
        terms: dict[Atom, int] = {}
        for index, weight in parts:
            constant += weight * index.constant
            for atom, coefficient in index.terms.items():
                terms[atom] = terms.get(atom, 0) + weight * coefficient
        return _rejoin(Index(terms, constant))

    @property
    def value(self) -> int | None:
        """The constant, if that is all there is."""
        return None if self.terms else self.constant

    @property
    def atom(self) -> Atom | None:
        """The one atom, if that is all there is."""
        if self.constant == 0 and list(self.terms.values()) == [1]:
            return next(iter(self.terms))
        return None

    @property
    def is_affine(self) -> bool:
        return all(isinstance(atom, Axis) for atom in self.terms)

    @cached_property
    def has_data(self) -> bool:
        return any(atom.is_data for atom in self.atoms())

    @property
    def height(self) -> int:
        return max(atom.height for atom in self.atoms()) if self.has_data else 0

    @cached_property
    def grains(self) -> Grains:
        return merge_grains(atom.grains for atom in self.terms)

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """Limits that hold, but that are not reached where terms share an axis."""
        low = high = self.constant
        for atom, coefficient in self.terms.items():
            ends = coefficient * atom.bounds[0], coefficient * atom.bounds[1]
            low, high = low + min(ends), high + max(ends)
        return low, high

    @cached_property
    def reach(self) -> int:
        """A limit on the size of every number met in computing this index."""
        sizes = (abs(c) * max(*map(abs, atom.bounds), 1) for atom, c in self.terms.items())
        return max([abs(self.constant) + sum(sizes), *(atom.reach for atom in self.terms)])

    @cached_property
    def length(self) -> int:
        """How many atoms it takes to spell this index, nested ones included."""
        return sum(1 + sum(operand.length for operand in atom.operands) for atom in self.terms)

    def wrapped(self, bits: int) -> Index:
        """An index that is equal modulo 2^bits, with the smallest coefficients."""
        half = 1 << bits - 1
        if self.reach < half:
            return self
        terms = {atom: (c + half) % (2 * half) - half for atom, c in self.terms.items()}
        return Index(terms, (self.constant + half) % (2 * half) - half)

    def atoms(self) -> Iterator[Atom]:
        """Every atom, nested ones included, innermost first."""
        for atom in self.terms:
            for operand in atom.operands:
                yield from operand.atoms()
            yield atom

    def substitute(self, mapping: Mapping[Axis, Index]) -> Index:
        if mapping.keys().isdisjoint(self.grains):
            return self
        return self.map_atoms(lambda atom: atom.substitute(mapping))

    def map_atoms(self, change: Callable[[Atom], Index]) -> Index:
        return Index.sum(((change(atom), c) for atom, c in self.terms.items()), self.constant)

    def settle(self, condition: Index, holds: bool) -> Index:
        """This index where a condition is known to hold, or to fail."""

        def change(atom: Atom) -> Index:
            if isinstance(atom, Choice) and atom.condition == condition:
                return atom.operands[1 if holds else 2].settle(condition, holds)
            return atom.rebuilt(*(operand.settle(condition, holds) for operand in atom.operands))

        return self.map_atoms(change)

    def evaluate(self, point: Mapping[Axis, Any]) -> Any:
        """The value where each axis is the given integer or array."""
        return sum((c * atom.evaluate(point) for atom, c in self.terms.items()), self.constant)

    def split(self, divisor: int) -> tuple[Index, Index]:
        """`(whole, rest)` with `self == divisor * whole + rest`, taken term by term."""
        whole = {a: c // divisor for a, c in self.terms.items() if c % divisor == 0}
        rest = {a: c for a, c in self.terms.items() if c % divisor}
        return Index(whole, self.constant // divisor), Index(rest, self.constant % divisor)

    def factor(self, multiple: int = 0) -> tuple[int, Index, Index] | None:
        """`(g, high, low)` with `self == g * high + low` and `0 <= low < g`, for the largest g.

        With a `multiple`, g divides it.
        """
        candidates, running = set(), multiple
        for coefficient in sorted(map(abs, self.terms.values()), reverse=True):
            running = math.gcd(running, coefficient)
            candidates |= {running, math.gcd(multiple, coefficient)}
        for factor in sorted(candidates - {1}, reverse=True):
            high, low = self.split(factor)
            carry = low.bounds[0] // factor
            if carry == low.bounds[1] // factor:
                return factor, high + carry, low - carry * factor
        return None

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.constant + other) if other else self
        return Index.sum([(self, 1), (other, 1)])

    __radd__ = __add__

    def __mul__(self, weight: int) -> Index:
        return Index({a: c * weight for a, c in self.terms.items()}, self.constant * weight)

    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index | int) -> Index:
        return self + -other

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __floordiv__(self, divisor: int) -> Index:
        return self if divisor == 1 else _quotient(self, divisor)

    def __mod__(self, modulus: int) -> Index:
        return ZERO if modulus == 1 else _remainder(self, modulus)


ZERO = Index({})


@lru_cache(maxsize=1 << 14)
def _quotient(index: Index, divisor: int) -> Index:
    whole, rest = index.split(divisor)
    low, high = rest.bounds
    if low // divisor == high // divisor:
        return whole + low // divisor
    if factored := rest.factor(divisor):
        return whole + factored[1] // (divisor // factored[0])
    only = Index(rest.terms).atom
    if isinstance(only, Quotient):
        return whole + (only.inner + only.divisor * rest.constant) // (only.divisor * divisor)
    if isinstance(only, Remainder) and only.modulus % divisor == 0 and not rest.constant:
        return whole + only.inner // divisor % (only.modulus // divisor)
    return whole + Index({Quotient(rest, divisor): 1})


@lru_cache(maxsize=1 << 14)
def _remainder(index: Index, modulus: int) -> Index:
    rest = index.split(modulus)[1]
    low, high = rest.bounds
    if low // modulus == high // modulus:
        return rest - low // modulus * modulus
    if factored := rest.factor(modulus):
        factor, upper, lower = factored
        return upper % (modulus // factor) * factor + lower
    if isinstance(rest.atom, Remainder) and rest.atom.modulus % modulus == 0:
        return rest.atom.inner % modulus
    return Index({Remainder(rest, modulus): 1})


def _rejoin(index: Index) -> Index:
    """Put digits back together: `x % m + m * (x // m)` is `x`, also under a further `%`."""
    if len(index.terms) < 2:
        return index
    for digit, weight in index.terms.items():
        if not isinstance(digit, Remainder):
            continue
        above, step = digit.inner // digit.modulus, weight * digit.modulus
        alone = Index({digit: 1})
        if all(index.terms.get(atom) == step * c for atom, c in above.terms.items()):
            return Index.sum([(index, 1), (alone, -weight), (digit.inner, weight), (above, -step)])
        for upper, upper_weight in index.terms.items():
            if (
                isinstance(upper, Remainder)
                and upper_weight == step
                and all(upper.inner.terms.get(atom) == c for atom, c in above.terms.items())
            ):
                whole = digit.inner + (upper.inner - above) * digit.modulus
                joined = whole % (digit.modulus * upper.modulus)
                parts = [(index, 1), (alone, -weight), (Index({upper: 1}), -step), (joined, weight)]
                if len(joined.terms) == 1:
                    return Index.sum(parts)
    return index


def choice(condition: Index, chosen: Index, otherwise: Index) -> Index:
    if condition.bounds[0] >= 0 or chosen == otherwise:
        return chosen
    if condition.bounds[1] < 0:
        return otherwise
    shared = Index({a: c for a, c in chosen.terms.items() if otherwise.terms.get(a) == c})
    return shared + Index({Choice(condition, chosen - shared, otherwise - shared): 1})


def first_choice(indices: Iterable[Index]) -> Index | None:
    """The condition of an innermost `Choice`."""
    atoms = (atom for index in indices for atom in index.atoms())
    return next((atom.condition for atom in atoms if isinstance(atom, Choice)), None)


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def join_digits(digits: Iterable[Index], sizes: Iterable[int]) -> Index:
    """The row-major position of `digits` in a box."""
    position = ZERO
    for digit, size in zip(digits, sizes, strict=True):
        position = position * size + digit
    return position


def split_digits(position: Index, sizes: Iterable[int]) -> list[Index]:
    """The inverse of `join_digits`. The first digit takes whatever is beyond the box."""
    digits = []
    sizes = list(sizes)
    for size in reversed(sizes[1:]):
        digits.append(position % size)
        position = position // size
    return [position, *reversed(digits)] if sizes else []

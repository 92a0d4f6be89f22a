"""The index algebra against brute force: each random formula is also computed by NumPy alone."""

import random

import numpy as np
import pytest

from opt_fuse.dialects_ext.bindings import new_context
from opt_fuse.dialects_ext.expr import ranges
from opt_fuse.dialects_ext.expr.affine import apply_affine_map, to_affine_map
from opt_fuse.dialects_ext.expr.index import Axis, Index, choice, join_digits, split_digits
from opt_fuse.dialects_ext.expr.tables import from_values, has_table, tidy
from opt_fuse.passes.analysis.overlap import locate

SIZES = (2, 3, 4, 6, 8, 12, 16)
SEEDS = range(8)


class Space:
    def __init__(self, rng):
        self.rng = rng
        self.axes = [Axis(name, rng.choice(SIZES)) for name in "xyz"]
        self.points = dict(zip(self.axes, np.indices([a.size for a in self.axes]), strict=True))
        self.zeros = np.zeros([axis.size for axis in self.axes], np.int64)

    def values(self, index):
        return index.evaluate(self.points) + self.zeros

    def formula(self, depth=4, choices=True):
        """An index, and the array that it should equal."""
        rng = self.rng
        if depth == 0:
            axis = rng.choice(self.axes)
            return axis.index, self.points[axis]
        (index, array), number = self.formula(depth - 1, choices), rng.choice(SIZES)
        kind = rng.choice(
            ["add", "add", "scale", "shift", "//", "%", "digits", "max"][: 7 + choices]
        )
        if kind in ("add", "max"):
            other, others = self.formula(rng.randrange(depth), choices)
            if kind == "max":
                return choice(index - other, index, other), np.maximum(array, others)
            return index * number + other, array * number + others
        if kind == "digits":
            upper = rng.choice(SIZES)
            digits = index % number + index // number % upper * number
            return digits, array % number + array // number % upper * number
        if kind == "scale":
            return index * -number, array * -number
        if kind == "shift":
            return index - number, array - number
        return (
            (index // number, array // number) if kind == "//" else (index % number, array % number)
        )


def spaces(seed, count=60):
    rng = random.Random(seed)
    return (Space(rng) for _ in range(count))


@pytest.mark.parametrize("seed", SEEDS)
def test_simplifying_keeps_every_value_and_the_bounds_hold(seed):
    for space in spaces(seed):
        index, expected = space.formula()
        assert np.array_equal(space.values(index), expected), index
        assert np.array_equal(space.values(tidy(index)), expected), index
        assert index.bounds[0] <= expected.min() and expected.max() <= index.bounds[1], index
        for along, axis in enumerate(space.axes):
            grain = index.grains.get(axis, axis.size)
            coarse = np.arange(axis.size) // grain * grain
            assert np.array_equal(expected.take(coarse, along), expected), index


@pytest.mark.parametrize("seed", SEEDS)
def test_substitution_is_composition(seed):
    for space in spaces(seed):
        (index, array), (inner, inner_array) = space.formula(), space.formula(3)
        x, y, z = space.axes
        composed = index.substitute({x: inner % x.size})
        expected = array[inner_array % x.size, space.points[y], space.points[z]]
        assert np.array_equal(space.values(composed), expected), (index, inner)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("numerically", [True, False])
def test_the_extent_under_facts(seed, numerically, monkeypatch):
    if not numerically:
        monkeypatch.setattr(ranges, "FEW_POINTS", 0)
    ranges.extent.cache_clear()
    for space in spaces(seed):
        (index, array), (other, others) = space.formula(3), space.formula(2)
        limit = int(np.median(others))
        index, live = index + other, (array + others)[others <= limit]
        low, high = ranges.extent(index, (limit - other,))
        assert low <= live.min() and live.max() <= high, (index, other)
        assert not numerically or (low, high) == (live.min(), live.max()), (index, other)
    ranges.extent.cache_clear()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_shortened_conjunction_holds_at_the_same_points(seed):
    for space in spaces(seed):
        conditions, expected = [], space.zeros == 0
        for index, array in (space.formula(2) for _ in range(3)):
            cut = space.rng.randint(int(array.min()) - 1, int(array.max()) + 1)
            conditions.append(index - cut)
            expected &= array >= cut
        left = ranges.undecided(conditions)
        holds = [space.values(c) >= 0 for c in left] if left is not None else [space.zeros == 1]
        assert np.array_equal(np.all([space.zeros == 0, *holds], axis=0), expected), conditions


@pytest.mark.parametrize("seed", SEEDS)
def test_locating_an_access_in_a_strided_write(seed):
    for space in spaces(seed):
        rng, (offset, offsets) = space.rng, space.formula(3, choices=False)
        row, column, step = Axis("row", rng.choice(SIZES)), Axis("column", 4), rng.choice((1, 2))
        stride, start = 4 * step + rng.choice((0, 3)), rng.randrange(5)
        written = row.index * stride + column.index * step + start
        elements = np.add.outer(np.arange(row.size) * stride, np.arange(4) * step) + start
        expected = np.isin(offsets, elements)
        if (found := locate([row, column], written, offset, ())) is None:
            assert not expected.any()
            continue
        inside = np.all([space.zeros == 0, *(space.values(c) >= 0 for c in found.conditions)], 0)
        assert np.array_equal(inside, expected)
        rows, columns = (space.values(found.position[axis])[inside] for axis in (row, column))
        assert np.array_equal(elements[rows, columns], offsets[inside])


@pytest.mark.parametrize("seed", SEEDS)
def test_an_affine_map_holds_an_index(seed):
    with new_context():
        for space in spaces(seed, 20):
            index, expected = space.formula(choices=False)
            position = [axis.index for axis in space.axes]
            (back,) = apply_affine_map(to_affine_map([index], space.axes), position)
            assert np.array_equal(space.values(back), expected), index


def test_a_flat_index_comes_apart_and_together_without_evaluating_it():
    row, column = Axis("row", 1 << 20), Axis("column", 11008)
    flat = row.index * 11008 + column.index
    assert split_digits(flat, [1 << 20, 11008]) == [row.index, column.index]
    programs = (1 << 20) * 11008 // 1024
    assert join_digits(split_digits(flat, [programs, 1024]), [programs, 1024]) == flat


def test_numbers_get_a_formula_only_where_they_follow_one():
    axis = Axis("t", 20)
    steps = np.arange(20)
    assert from_values((steps + 3) // 8 * 5, [axis.index]) == (axis.index + 3) // 8 * 5
    squares = from_values(steps**2, [axis.index])
    assert has_table(squares)
    assert squares.substitute({axis: Index.of(7)}).value == 49

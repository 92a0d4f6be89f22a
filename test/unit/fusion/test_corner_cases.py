"""Carried values, atomics and back-end folds that ordinary chains never reach."""

import re

import pytest
import torch
import triton
import triton.language as tl

import opt_fuse
from differential import refusals
from user_kernels.oracles import assert_equal, codes, fused, normal

ROWS, WIDTH = 4, 64


@triton.jit
def _copy(X, Y, count):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(Y + i, tl.load(X + i, i < count), i < count)


def copy(x, dtype=None):
    y = torch.empty(x.shape, dtype=dtype or x.dtype)
    _copy[(triton.cdiv(x.numel(), 64),)](x, y, x.numel())
    return y


def by_rows(kernel, x, *scalars, width=None, launches=1):
    """The optimized form of a copy and then `kernel(input, output, *scalars)` on each row."""

    def chain(x):
        y = torch.zeros(len(x), width or x.shape[1], dtype=x.dtype)
        kernel[(len(x),)](copy(x), y, *scalars)
        return y

    return fused(chain, x, launches=launches)


def integers():
    return codes(ROWS, WIDTH, dtype=torch.int32)


@triton.jit
def _adds_if_asked(X, Y, trips, mode):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    total = tl.load(X + i)
    for _ in range(trips):
        if mode > 3:
            total += tl.load(X + i)
    tl.store(Y + i, total)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_a_carried_value_that_no_trip_changes(dtype):
    x = integers().to(dtype)
    assert_equal(by_rows(_adds_if_asked, x, 3, 0).run(x), x)


@triton.jit
def _keeps_low_bits(X, Y, trips):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    value = tl.load(X + i)
    for _ in range(trips):
        value &= 15
    tl.store(Y + i, value)


def test_a_carried_integer_is_not_a_mask():
    x = integers()
    assert_equal(by_rows(_keeps_low_bits, x, 3).run(x), x & 15)


@triton.jit
def _differences(X, Y, width):
    i = tl.program_id(0) * width + tl.arange(0, 16)
    previous = tl.zeros([16], tl.int32)
    for start in range(0, width, 16):
        current = tl.load(X + start + i)
        tl.store(Y + start + i, current - previous)
        previous = current


def test_the_first_trip_has_no_trip_before_it():
    x = integers()
    expected = x - torch.nn.functional.pad(x, (16, 0))[:, :WIDTH]
    assert_equal(by_rows(_differences, x, WIDTH).run(x), expected)


@triton.jit
def _last_before_diagonal(X, Y):
    row, last = tl.program_id(0), -1
    for column in range(row):
        if column < row:
            last = tl.load(X + row * 64 + column)
    tl.store(Y + row, last)


def test_the_last_of_a_number_of_trips_that_differs_between_programs():
    x = integers()
    result = by_rows(_last_before_diagonal, x, width=1).run(x)
    assert result.flatten().tolist() == [-1, *x.diagonal(-1).tolist()]


@triton.jit
def _adds_and_raises(X, Y, trips):
    row = tl.program_id(0)
    for column in range(trips):
        value = tl.load(X + row * 64 + column)
        tl.atomic_add(Y + row, value)
        tl.atomic_max(Y + row, value)


def test_atomics_of_two_kinds_keep_their_order():
    program = by_rows(_adds_and_raises, integers(), 8, width=1, launches=2)
    assert "atomics of two kinds" in str(refusals(program)[0])


def test_an_integer_that_two_kernels_round_is_rounded_twice_in_the_binary():
    x = torch.full((64,), 16_842_753, dtype=torch.int32)
    program = fused(lambda x: copy(copy(x, torch.float32), torch.bfloat16), x)
    assert program.run(x).tolist() == [16_777_216] * 64
    conversions = re.findall(r"sitofp .* to (\w+)", program.compile()[0].asm["llir"])
    assert set(conversions) == {"float"}


@triton.jit
def _divides_unless_zero(X, Y):
    divisor, result = tl.load(X + tl.program_id(0)), 77
    if divisor != 0:
        result = 1000 // divisor
    tl.store(Y + tl.program_id(0), result)


def test_a_test_for_a_zero_divisor_reaches_the_binary():
    x = torch.tensor([[3], [0], [-7], [1]], dtype=torch.int32)
    program = by_rows(_divides_unless_zero, x)
    assert program.run(x).flatten().tolist() == [333, 77, -142, 1000]
    assert re.search(r"select i1 .*i32 77\b", program.compile()[0].asm["llir"])


@triton.jit
def _squares(X, Y):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(Y + i, tl.load(X + i) * tl.load(X + i))


@triton.jit
def _total(X, Y, count):
    total = tl.zeros([1024], tl.float32)
    for start in range(0, count, 1024):
        total += tl.load(X + start + tl.arange(0, 1024))
    tl.store(Y, tl.sum(total))


def test_a_stored_product_does_not_contract_into_the_next_kernels_sum():
    def chain(x):
        squares, y = torch.empty_like(x), torch.empty(1)
        _squares[(len(x) // 1024,)](x, squares)
        _total[(1,)](squares, y, len(x))
        return y

    text = str(fused(chain, normal(1 << 17, dtype=torch.float32)))
    assert "scf.for" in text
    assert "math.fma" not in text


@triton.jit
def _rounds_at_random(X, Y, seed):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(Y + i, tl.floor(tl.load(X + i) + tl.rand(seed, i)))


def test_stochastic_rounding_keeps_its_random_numbers():
    x = torch.full((ROWS, WIDTH), 0.5)
    assert set(by_rows(_rounds_at_random, x, 5).run(x).flatten().tolist()) == {0, 1}


@triton.jit
def _reflects(X, Y):
    start, i = tl.program_id(0) * 64, tl.arange(0, 64)
    tl.store(Y + start + i, tl.load(X + start + tl.abs(i - 9)))


def test_reflected_padding():
    x = integers()
    assert_equal(by_rows(_reflects, x).run(x), x[:, (torch.arange(WIDTH) - 9).abs()])


@triton.jit
def _sorts(X, Y):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(Y + i, tl.sort(tl.load(X + i)))


@pytest.mark.slow
def test_a_sort_is_refused_before_it_is_spelled_out():
    program = by_rows(_sorts, integers(), launches=2)
    assert "analysis-limit" in str(refusals(program)[0])


@triton.jit
def _transposes(X, Y, side):
    row, column = tl.program_id(0) % side, tl.program_id(0) // side
    tl.store(Y + row * side + column, tl.load(X + column * side + row))


def test_a_grid_too_long_to_tabulate_is_taken_apart():
    def chain(x):
        y = torch.empty_like(x)
        _transposes[(x.numel(),)](x, y, len(x))
        return copy(y)

    program = opt_fuse.capture(chain, torch.empty(4096, 4096, dtype=torch.int8), target="h100")
    assert program.optimize("always").launch_count == 1

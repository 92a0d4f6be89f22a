"""Kinds of kernel that the grammar fuzzer found faults with, each against its right value."""

import pytest
import torch
import triton
import triton.language as tl

import opt_fuse


@triton.jit
def _walk_with_while(X, Y, count, WRITES: tl.constexpr):
    total, trips = 0.0, 0
    while trips < count:
        total = total * 2 + tl.load(X)
        X += 1
        trips += 1
    tl.store(Y, total)
    if WRITES:
        tl.store(X, total)


@pytest.mark.parametrize("writes", [False, True])
def test_a_pointer_that_a_while_loop_carries_is_written_only_by_a_store(writes):
    def program(x):
        y = torch.empty(1)
        _walk_with_while[(1,)](x, y, 3, writes)
        return y

    x = torch.tensor([1.0, 2.0, 3.0, 4.0])
    optimized = opt_fuse.capture(program, x).optimize("always")
    assert [each.kind for each in optimized.guarantees] == ["result"] + ["argument"] * writes
    assert optimized.run(x).item() == 11
    assert x.tolist() == [1, 2, 3, 11 if writes else 4]

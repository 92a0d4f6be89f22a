"""Launches that read one input and do not feed each other, and chains that are very long."""

import torch
import triton
import triton.language as tl

import opt_fuse
from opt_fuse.passes.fusion import proposals
from user_kernels import oracles
from user_kernels.oracles import assert_equal, assert_exact, fused


@triton.jit
def _peak(X, P, count):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.atomic_max(P, tl.max(tl.abs(tl.load(X + i, i < count, other=0.0).to(tl.float32))))


@triton.jit
def _scaled(X, Y, scale, count):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    x = tl.load(X + i, i < count).to(tl.float32)
    tl.store(Y + i, tl.clamp(x * scale, -448.0, 448.0), i < count)


def scaled(x, scale, dtype=torch.float32):
    y = torch.empty_like(x, dtype=dtype)
    _scaled[(triton.cdiv(x.numel(), 1024),)](x, y, scale, x.numel())
    return y


def delayed_scaling(x):
    codes, peak = scaled(x, 64.0, torch.float8_e4m3fn), x.new_zeros(1, dtype=torch.float32)
    _peak[(triton.cdiv(x.numel(), 1024),)](x, peak, x.numel())
    return codes, peak


def test_a_global_maximum_merges_with_the_quantizer_beside_it():
    x = oracles.normal(9, 300)
    expected = (
        (x.float() * 64).clamp(-448, 448).to(torch.float8_e4m3fn),
        x.abs().max().float()[None],
    )
    assert_exact(fused(delayed_scaling, x), [x], expected)


def test_a_maximum_that_stays_beside_its_quantizer_gets_a_remark():
    x = torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")
    program = opt_fuse.capture(delayed_scaling, x, target="h100").optimize()
    assert program.launch_count == 2
    assert [r.name for r in program.remarks if r.kind == "missed"] == ["not-profitable"]


@triton.jit
def _row_peaks(X, P):
    row = tl.program_id(0)
    tl.store(P + row, tl.max(tl.abs(tl.load(X + row * 2048 + tl.arange(0, 2048)))))


def test_partial_maxima_merge_with_a_flat_quantizer_and_keep_their_programs():
    def chain(x):
        peaks = x.new_empty(len(x))
        _row_peaks[(len(x),)](x, peaks)
        return scaled(x, 2.0), peaks

    x = oracles.normal(6, 2048, dtype=torch.float32)
    assert_exact(fused(chain, x), [x], (2 * x, x.abs().amax(1)))
    large = opt_fuse.capture(chain, torch.empty(8192, 2048, device="meta"), target="h100")
    (launch,) = large.optimize().host.launches
    assert launch.grid[0] >= 1024


def test_readers_of_an_input_that_changes_between_them_see_each_its_own_value():
    def chain(x):
        first = scaled(x, 2.0)
        x.add_(1)
        return first, scaled(x, 3.0)

    x = oracles.codes(100, low=-9, high=9).float()
    assert_equal(fused(chain, x, launches=1).run(x.clone()), (2 * x, 3 * (x + 1)))


@triton.jit
def _transpose(X, Y):
    i = tl.arange(0, 64)
    tl.store(Y + i, tl.load(X + i % 10 * 6 + i // 10, i < 60) + 1, i < 60)


def test_transposes_that_do_not_cancel_merge_until_their_index_is_too_long():
    def chain(x):
        for _ in range(24):
            x, source = torch.empty_like(x), x
            _transpose[(1,)](source, x)
        return x

    x = expected = torch.arange(60.0)
    for _ in range(24):
        expected = expected.view(10, 6).t().flatten() + 1
    program = fused(chain, x, launches=(2, 6))
    assert_equal(program.run(x), expected)
    assert {r.name for r in program.remarks if r.kind == "missed"} == {"too-large"}


def test_a_chain_that_returns_every_result_merges_by_doubling(monkeypatch):
    length = 64

    def chain(x):
        results = [x]
        for _ in range(length):
            results.append(torch.empty_like(x))
            _increment[(1,)](results[-2], results[-1])
        return results[1:]

    sizes, merge = [], proposals.merge
    monkeypatch.setattr(
        proposals, "merge", lambda *args: sizes.append(len(args[2])) or merge(*args)
    )
    x = torch.zeros(16, dtype=torch.int32)
    assert_equal(fused(chain, x).run(x), [x + n + 1 for n in range(length)])
    assert sum(sizes) < 8 * length  # One launch at a time would walk 2,079 results.


@triton.jit
def _increment(X, Y):
    tl.store(Y + tl.arange(0, 16), tl.load(X + tl.arange(0, 16)) + 1)

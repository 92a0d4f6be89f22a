"""Less common ways to write a kernel, each beside a plain one, against torch."""

import pytest
import torch
import triton
import triton.language as tl

import opt_fuse
from opt_fuse.kernels import w8a8
from opt_fuse.passes.pipeline import default_pipeline, run_pipeline
from opt_fuse.passes.select_tiles import SelectTiles
from user_kernels import matmuls, oracles, quantizers
from user_kernels.oracles import assert_equal, fused


@triton.jit
def _double(X, Y, count):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(Y + i, tl.load(X + i, i < count) * 2, i < count)


def double(x):
    y = torch.empty_like(x)
    _double[(triton.cdiv(x.numel(), 64),)](x, y, x.numel())
    return y


def between_doubles(kernel, grid, shape, *scalars, launches=1, **options):
    """Launch `kernel(input, output, *scalars)` with a producer before it and a consumer after."""

    def chain(x):
        y = torch.empty(shape)
        kernel[grid](double(x), y, *scalars, **options)
        return double(y)

    return lambda x: fused(chain, x, launches=launches).run(x) / 2


def integers(*shape):
    return torch.randint(-50, 50, shape, generator=torch.Generator().manual_seed(0)).float()


@triton.jit
def _while_sum(X, Y, K):
    row, k, total = tl.program_id(0), 0, tl.zeros([16], tl.float32)
    pointers = X + row * K + tl.arange(0, 16)
    while k < K:
        total += tl.load(pointers, k + tl.arange(0, 16) < K, other=0.0)
        pointers += 16
        k += 16
    tl.store(Y + row, tl.sum(total))


@triton.jit
def _while_grid_stride(X, Y, count):
    left = count - tl.program_id(0) * 8
    while left > 0:
        i = count - left + tl.arange(0, 8)
        tl.store(Y + i, -tl.load(X + i, i < count), i < count)
        left -= 8 * tl.num_programs(0)


def test_counted_while_loops():
    x = integers(5, 300)
    assert_equal(between_doubles(_while_sum, (5,), (5,), 300)(x), 2 * x.sum(1))
    assert_equal(between_doubles(_while_grid_stride, (7,), (5, 300), 1500)(x), -2 * x)


@triton.jit
def _larger(a, b):
    return tl.where((a > b) | (a != a), a, b)


@triton.jit
def _max_by_select(X, Y, K, KEEP_NAN: tl.constexpr):
    row, best = tl.program_id(0), tl.full([8], -1000.0, tl.float32)
    for start in range(0, K, 8):
        k = start + tl.arange(0, 8)
        x = tl.load(X + row * K + k, k < K, other=-1000.0)
        best = _larger(best, x) if KEEP_NAN else tl.where(x > best, x, best)
    tl.store(Y + row, tl.reduce(best, 0, _larger))


@pytest.mark.parametrize("keep_nan", [True, False])
def test_a_maximum_written_as_a_select_keeps_its_nan_rule(keep_nan):
    x = integers(4, 203)
    x[1, 77] = float("nan")
    expected = 2 * (x if keep_nan else x.nan_to_num(-500)).amax(1)
    assert_equal(between_doubles(_max_by_select, (4,), (4,), 203, keep_nan)(x), expected)


@triton.jit
def _stencil(X, Y, K):
    row, k = tl.program_id(0), tl.arange(0, 64)
    left = tl.load(X + row * K + tl.maximum(k - 1, 0), k < K)
    right = tl.load(X + row * K + k + 1, k + 1 < K, other=7.0)
    tl.store(Y + row * K + k, left - right, k < K)


def test_neighbours_with_a_clamped_edge_and_a_padded_one():
    x = integers(3, 50)
    left, right = (
        torch.cat([x[:, :1], x[:, :-1]], 1),
        torch.cat([x[:, 1:], torch.full((3, 1), 3.5)], 1),
    )
    assert_equal(between_doubles(_stencil, (3,), (3, 50), 50)(x), 2 * (left - right))


@triton.jit
def _padded(X, Y, M, K):
    m, k = tl.program_id(0) * 4 + tl.arange(0, 4)[:, None], tl.arange(0, 32)[None, :]
    tl.store(Y + m * 32 + k, tl.load(X + m * K + k, (m < M) & (k < K), other=1.0))


def test_an_output_that_is_padded_beyond_its_input():
    x, expected = integers(6, 20), torch.ones(8, 32)
    expected[:6, :20] = 2 * x
    assert_equal(between_doubles(_padded, (2,), (8, 32), 6, 20)(x), expected)


@triton.jit
def _blocked(X, Y, K):
    m, k = tl.arange(0, 64)[:, None], tl.program_id(0) * 4 + tl.arange(0, 4)[None, :]
    place = k // 4 * 256 + m % 16 * 16 + m // 16 * 4 + k % 4
    tl.store(Y + place, tl.load(X + m * K + k))


def test_a_blocked_layout_of_scales():
    x = integers(64, 12)
    expected = 2 * x.view(4, 16, 3, 4).permute(2, 1, 0, 3).flatten()
    assert_equal(between_doubles(_blocked, (3,), (768,), 12)(x), expected)


@triton.jit
def _rotate_pairs(X, Y, K):
    row, pair = tl.program_id(0), tl.arange(0, 32)
    even = tl.load(X + row * K + 2 * pair, 2 * pair < K)
    odd = tl.load(X + row * K + 2 * pair + 1, 2 * pair < K)
    tl.store(Y + row * K + 2 * pair, -odd, 2 * pair < K)
    tl.store(Y + row * K + 2 * pair + 1, even, 2 * pair < K)


def test_two_stores_that_interleave():
    x = integers(3, 40)
    expected = 2 * torch.stack([-x[:, 1::2], x[:, ::2]], 2).flatten(1)
    assert_equal(between_doubles(_rotate_pairs, (3,), (3, 40), 40)(x), expected)


@triton.jit
def _chunks(X, Y, count):
    for chunk in tl.static_range(4):
        i = tl.program_id(0) * 64 + chunk * 16 + tl.arange(0, 16)
        tl.store(Y + i, tl.load(X + i, i < count) + 1, i < count)


def test_unrolled_chunks_with_a_ragged_end():
    x = integers(217)
    assert_equal(between_doubles(_chunks, (4,), (217,), 217)(x), 2 * x + 1)


@triton.jit
def _reload(X, Y, K):
    row, total = tl.program_id(0), 0.0
    for start in range(0, K, 16):
        k = start + tl.arange(0, 16)
        x = tl.load(X + row * K + k, k < K, other=0.0)
        tl.store(Y + row * K + k, x + 1, k < K)
        total = tl.maximum(total, tl.max(x))
    tl.debug_barrier()
    for start in range(0, K, 16):
        k = start + tl.arange(0, 16)
        tl.store(Y + row * K + k, tl.load(Y + row * K + k, k < K) - total, k < K)


def test_a_kernel_that_reloads_and_overwrites_its_own_output():
    x = integers(3, 70)
    assert_equal(between_doubles(_reload, (3,), (3, 70), 70)(x), 2 * x + 1 - 2 * x.amax(1, True))


@triton.jit
def _prefetched(X, Y, K):
    row, k, total = tl.program_id(0), tl.arange(0, 8), tl.zeros([8], tl.float32)
    ahead = tl.load(X + row * K + k, k < K, other=0.0)
    for start in range(8, K + 8, 8):
        total += ahead
        ahead = tl.load(X + row * K + start + k, start + k < K, other=0.0)
    tl.store(Y + row, tl.sum(total))


def test_a_load_carried_to_the_next_iteration():
    x = integers(3, 203)
    assert_equal(between_doubles(_prefetched, (3,), (3,), 203)(x), 2 * x.sum(1))


@triton.jit
def _causal(X, Y, K):
    row, total = tl.program_id(0), tl.zeros([4], tl.float32)
    for start in range(0, row + 1, 4):
        k = start + tl.arange(0, 4)
        total += tl.load(X + row * K + k, k <= row, other=0.0)
    tl.store(Y + row, tl.sum(total))


def test_trip_counts_that_differ_between_programs():
    x = integers(21, 21)
    assert_equal(between_doubles(_causal, (21,), (21,), 21)(x), 2 * x.tril().sum(1))


@triton.jit
def _halves(X, Y, count):
    i = tl.program_id(1) * 16 + tl.arange(0, 16)
    source = tl.where(tl.program_id(0) == 0, X, X + count)
    if tl.program_id(0) == 1:
        tl.store(Y + i, tl.load(source + i, i < count), i < count)
    else:
        tl.store(Y + count + i, -tl.load(source + i, i < count), i < count)


def test_programs_that_take_different_branches():
    x = integers(2, 37)
    assert_equal(between_doubles(_halves, (2, 3), (2, 37), 37)(x), 2 * torch.stack([x[1], -x[0]]))


@triton.jit
def _sign_of(x):
    if x > 0:
        return 1.0
    if x < 0:
        return -1.0
    return 0.0


@triton.jit
def _calls(X, Y, K):
    for k in range(K):
        tl.store(Y + tl.program_id(0) * K + k, _sign_of(tl.load(X + tl.program_id(0) * K + k)))


def test_a_helper_that_returns_early_inside_a_loop():
    x = integers(4, 30)
    assert_equal(between_doubles(_calls, (4,), (4, 30), 30)(x), x.sign())


@triton.jit
def _group_by_float(X, Y, GROUP: tl.constexpr):
    i = tl.arange(0, 64)
    tl.store(Y + i, tl.load(X + (i / GROUP).to(tl.int32)))


def test_an_index_by_way_of_floats_is_raised_only_where_every_gpu_agrees_on_it():
    x = integers(16)
    assert_equal(between_doubles(_group_by_float, (1,), (64,), 4)(x), 2 * x.repeat_interleave(4))
    approximate = between_doubles(_group_by_float, (1,), (64,), 7, launches=3)
    assert_equal(approximate(x), 2 * x.repeat_interleave(7)[:64])


@triton.jit
def _fill(Y, count):
    i = tl.arange(0, 64)
    tl.store(Y + i, tl.full([64], 3.0, tl.float32), i < count)


@triton.jit
def _divide(X, D, Y, count, scalar):
    i = tl.arange(0, 64)
    x = tl.load(X + i, i < count)
    tl.store(Y + i, x / tl.load(D + i, i < count) / scalar / count, i < count)


def test_divisors_that_were_not_literals_stay_run_time_values():
    """A GPU divides by a literal with another instruction, which rounds differently."""

    def chain(x):
        divisors, y = torch.empty_like(x), torch.empty_like(x)
        _fill[(1,)](divisors, 50)
        _divide[(1,)](x, divisors, y, 50, 7.0)
        return y

    (kernel,) = fused(chain, integers(50)).compile()
    divisions = [line for line in kernel.asm["ptx"].splitlines() if "div.full" in line]
    assert len(divisions) >= 3
    assert not [line for line in divisions if ", 0f" in line]
    assert kernel.asm["ptx"].count("ld.param.b32") + kernel.asm["ptx"].count("ld.param.f32") >= 3


def test_one_binary_serves_every_m_with_the_same_tile():
    def kernel_for(rows):
        x = torch.empty(rows, 512, dtype=torch.bfloat16)
        w, w_scale = torch.empty(256, 512, dtype=torch.int8), torch.empty(256)
        program = opt_fuse.capture(w8a8.linear, x, w, w_scale)
        tile = SelectTiles(tile="16x32x64:num_warps=4:num_stages=2")
        steps = [tile if s.name == tile.name else s for s in default_pipeline("always")]
        run_pipeline(program.module, steps)
        return str(program).partition("func.func")[0]

    assert len({kernel_for(rows) for rows in (2, 9, 13, 16, 1000, 1024)}) == 1


@triton.jit
def _function(X, Y, KIND: tl.constexpr):
    x = tl.load(X + tl.arange(0, 64))
    for _ in tl.static_range(50 if KIND == "long" else 1):
        x = tl.erf(x) if KIND == "erf" else tl.exp(-tl.abs(x))
    tl.store(Y + tl.arange(0, 64), x)


@pytest.mark.parametrize(
    ("kind", "contracts", "exact"),
    [("erf", True, False), ("erf", False, True), ("exp", True, True)],
)
def test_a_library_function_is_exact_only_if_its_kernel_could_not_contract(kind, contracts, exact):
    def chain(x):
        y = torch.empty_like(x)
        _function[(1,)](double(x), y, kind, enable_fp_fusion=contracts)
        return y

    (guarantee,) = fused(chain, integers(64) / 64).guarantees
    assert guarantee.exact == exact


def test_a_chain_of_ops_that_is_too_long_stays_apart():
    x = integers(64) / 64
    expected = 2 * x
    for _ in range(50):
        expected = torch.exp(-expected.abs())
    torch.testing.assert_close(
        between_doubles(_function, (1,), (64,), "long", launches=3)(x), expected
    )


@triton.jit
def _either(A, B, C, P, Q, count):
    which, i = tl.program_id(0), tl.arange(0, 64)
    source = tl.where(which == 0, A, tl.where(which == 1, B, C))
    if which == 2:  # noqa: SIM108
        destination = Q
    else:
        destination = P + which * count
    tl.store(destination + i, tl.load(source + i, i < count) + which, i < count)


def test_programs_that_choose_their_buffers():
    def chain(a, b, c):
        p, q = torch.empty(2, 50), torch.empty(50)
        _either[(3,)](double(a), b, double(c), p, q, 50)
        return double(p), q

    a, b, c = (row.clone() for row in integers(3, 50))
    p, q = fused(chain, a, b, c).run(a, b, c)
    assert_equal((p, q), (2 * torch.stack([2 * a, b + 1]), 2 * c + 2))


@pytest.mark.parametrize("columns", [128, 100])
def test_a_dot_keeps_whole_tiles_when_its_result_is_quantized_in_groups(columns):
    """With 100 columns the groups run on from one row into the next."""

    def chain(a, b):
        return quantizers.groups(matmuls.plain(a, b), 32)

    a, b = oracles.codes(64, 96).half(), oracles.codes(columns, 96).half().t()
    program = fused(chain, a, b, launches=1 if columns == 128 else 2)
    if columns == 128:
        assert program.host.launches[0].grid[0] <= (64 // 16) * (128 // 16)
    else:
        assert "tangled-dot" in [remark.name for remark in program.remarks]

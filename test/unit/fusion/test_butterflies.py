"""Hadamard rotations, written in several ways, merged with what comes before and after them."""

import pytest
import torch
import triton
import triton.language as tl

import opt_fuse
from opt_fuse.passes.raise_kernels import LaunchRaiser
from user_kernels import matmuls, oracles, quantizers
from user_kernels.oracles import assert_equal, assert_exact, codes, fused


@triton.jit
def _same_stage(x, ROWS: tl.constexpr, SIZE: tl.constexpr):
    even, odd = tl.split(tl.reshape(x, (ROWS, SIZE // 2, 2)))
    return tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (ROWS, SIZE))


@triton.jit
def _stage_at(x, HALF: tl.constexpr, ROWS: tl.constexpr, SIZE: tl.constexpr):
    pairs = tl.permute(tl.reshape(x, (ROWS * SIZE // HALF // 2, 2, HALF)), (0, 2, 1))
    low, high = tl.split(pairs)
    return tl.reshape(tl.permute(tl.join(low + high, low - high), (0, 2, 1)), (ROWS, SIZE))


@triton.jit
def _hadamard(X, Y, count, FORM: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr):
    SIZE: tl.constexpr = 1 << STAGES
    lane = tl.broadcast_to(tl.arange(0, SIZE)[None, :], (ROWS, SIZE))
    i = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None] * SIZE + lane
    x = tl.load(X + i, i < count).to(tl.float32)
    if FORM == "loop":
        for _ in range(STAGES):
            x = _same_stage(x, ROWS, SIZE)
    else:
        for stage in tl.static_range(STAGES):
            if FORM == "same":
                x = _same_stage(x, ROWS, SIZE)
            elif FORM == "strided":
                x = _stage_at(x, 1 << stage, ROWS, SIZE)
            elif FORM == "sum":
                pairs = tl.reshape(x, (ROWS * SIZE >> stage + 1, 2, 1 << stage))
                total, is_low = tl.sum(pairs, 1, keep_dims=True), tl.arange(0, 2)[:, None] == 0
                x = tl.reshape(tl.where(is_low, total, total - pairs - pairs), (ROWS, SIZE))
            else:
                other = tl.gather(x, lane ^ (1 << stage), 1)
                x = tl.where(lane & (1 << stage) == 0, x + other, other - x)
    tl.store(Y + i, x.to(Y.dtype.element_ty), i < count)


def hadamard(x, form="same", rows=1, stages=7, out=None):
    y = torch.empty_like(x) if out is None else out
    _hadamard[(triton.cdiv(x.numel(), rows << stages),)](x, y, x.numel(), form, rows, stages)
    return y


def rotated(x, stages=7):
    """Small integers, whose sums are exact in any order."""
    signs = torch.ones(1, 1)
    for _ in range(stages):
        signs = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), signs)
    return (x.float().view(-1, 1 << stages) @ signs).view(x.shape).to(x.dtype)


def small(*shape):
    return codes(*shape, low=-3, high=3).bfloat16()


@pytest.mark.parametrize(
    ("form", "rows", "stages", "shape"),
    [
        ("same", 1, 7, (4, 128)),
        ("same", 4, 7, (5, 384)),
        ("strided", 2, 8, (3, 256)),
        ("gather", 2, 5, (3, 96)),
        ("gather", 4, 7, (3, 256)),
        ("sum", 2, 7, (3, 256)),
        ("loop", 1, 6, (2, 128)),
    ],
)
def test_a_rotation_merges_with_its_quantizer(form, rows, stages, shape):
    def chain(x):
        return quantizers.whole_row(hadamard(x, form, rows, stages))

    x = small(*shape)
    assert_exact(fused(chain, x), [x], oracles.quantized(rotated(x, stages)))


@pytest.mark.parametrize("target", ["h100", "mi300x"])
def test_a_merged_rotation_loads_its_input_once_and_can_be_tiled_again(target):
    def chain(x):
        return quantizers.groups(hadamard(x, rows=4), 32)

    program = fused(chain, oracles.normal(6, 512), target=target)
    assert str(program).count("tt.load") <= 2
    assert str(program).count("tt.gather") <= 4  # Only the last stage may straddle tiles.
    assert LaunchRaiser(program.host)(program.host.launches[0])[1]  # As in a file of format 1.
    assert program.compile()


def test_two_rotations_in_place_undo_each_other():
    def chain(x):
        return hadamard(hadamard(x, stages=4, out=x), stages=4, out=x)

    x = small(3, 64)
    assert_equal(fused(chain, x, launches=(1, 2)).run(x.clone()), 16 * x)


def test_a_rotation_joins_the_dot_after_it_but_not_the_one_before():
    a, b = small(20, 64).half(), small(64, 64).half().t()
    after = fused(lambda a, b: matmuls.plain(hadamard(a, stages=5), b), a, b)
    assert_equal(after.run(a, b).float(), rotated(a, 5).float() @ b.float())
    before = fused(lambda a, b: hadamard(matmuls.plain(a, b), stages=5), a, b, launches=2)
    assert "shuffled-dot" in [remark.name for remark in before.remarks]


@pytest.mark.parametrize(("rows", "launches"), [(4, 1), (16384, 2)])
def test_auto_merges_a_rotation_where_a_launch_costs_more_than_its_shuffles(rows, launches):
    def chain(x):
        return quantizers.groups(hadamard(x, rows=4), 128)

    x = torch.empty(rows, 4096, dtype=torch.bfloat16, device="meta")
    program = opt_fuse.capture(chain, x, target="h100").optimize()
    assert program.launch_count == launches
    assert ("not-profitable" in [remark.name for remark in program.remarks]) == (launches == 2)

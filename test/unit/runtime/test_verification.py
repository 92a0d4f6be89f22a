"""The check with both programs at hand: stages, outputs that the contract leaves open, and data."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import opt_fuse
from opt_fuse.runtime.arguments import to_numpy
from opt_fuse.runtime.checking.seeded import kinds_of_values, seeded_arrays
from opt_fuse.runtime.checking.stages import StagedRun, Timeline
from opt_fuse.runtime.checking.torch_data import with_random_floats
from opt_fuse.runtime.checking.variants import with_other_conversions, with_other_roundings
from opt_fuse.runtime.checking.verification import Reference, on_executor, outputs_of
from user_kernels import maps, matmuls, quantizers
from user_kernels.oracles import codes, normal

EVALUATE = on_executor("evaluator")


@triton.jit
def _centre(X, Y, K: tl.constexpr):
    row, total = tl.program_id(0) * K + tl.arange(0, 32), tl.zeros([32], tl.float32)
    for k in range(0, K, 32):
        total += tl.load(X + row + k)
    for k in range(0, K, 32):
        tl.store(Y + row + k, tl.load(X + row + k) - tl.sum(total, 0) / K)


@triton.jit
def _total(X, Y, K: tl.constexpr, SIGN: tl.constexpr):
    k = tl.arange(0, 1024)
    total = tl.sum(tl.load(X + tl.program_id(0) * K + k, k < K, 0.0), 0)
    tl.store(Y + tl.program_id(0), total > 0 if SIGN else total)


def sum_of_centred(x, dtype=torch.float32):
    y, total = torch.empty_like(x), x.new_empty(len(x), dtype=dtype)
    _centre[(len(x),)](x, y, x.shape[1])
    _total[(len(x),)](y, total, x.shape[1], dtype is torch.bool)
    return total


def both(function, *arguments):
    original = opt_fuse.capture(function, *arguments, target="h100")
    return original, original.optimize("always")


def spoiling(victim, spoil):
    def execute(program, inputs):
        results = EVALUATE(program, inputs)
        return [spoil(results[0]), *results[1:]] if program is victim else results

    return execute


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool])
def test_rows_that_cancel_pass_in_any_order(dtype):
    x = normal(40, 960, dtype=torch.float32)
    original, fused = both(lambda x: sum_of_centred(x, dtype), x)
    backwards = x.numpy()[:, ::-1]
    centred = backwards - backwards.mean(1, keepdims=True)
    total = np.cumsum(centred, 1, dtype=np.float32)[:, -1]
    other = torch.from_numpy(total > 0 if dtype is torch.bool else total)
    reference = Reference(original, spoiling(fused, lambda _: other), [x])
    assert fused.mismatches(reference.outputs, {("result", 0): other.numpy()})
    assert not reference.mismatches(fused)


def test_a_lost_term_shows_also_where_rows_cancel():
    x = normal(40, 960, dtype=torch.float32)
    original, fused = both(sum_of_centred, x)
    assert not Reference(original, EVALUATE, [x]).mismatches(fused)
    (found,) = Reference(original, spoiling(fused, lambda y: y - x[:, -1]), [x]).mismatches(fused)
    assert found.count == 40


@triton.jit
def _convert(X, Q):
    i = tl.arange(0, 64)
    tl.store(Q + i, tl.load(X + i).to(tl.int8))


def converted(x):
    q = torch.empty_like(x, dtype=torch.int8)
    _convert[(1,)](maps.add(x, x), q)
    return q


@pytest.mark.parametrize(
    ("value", "is_defined"), [(np.nan, 0), (np.inf, 0), (64, 0), (-64.5, 0), (63.9, 1), (-64.4, 1)]
)
def test_only_an_unspecified_conversion_may_differ(value, is_defined):
    x = normal(1, 64, dtype=torch.float32)
    x[0, 5] = value
    original, fused = both(converted, x)
    execute = spoiling(fused, lambda q: q.index_fill(1, torch.tensor(5), 9))
    assert len(Reference(original, execute, [x]).mismatches(fused)) == is_defined


def layers(x, gain, w, w_scale):
    for _ in range(3):
        q, scale = quantizers.whole_row(maps.rms_norm(x, gain)[0])
        x = maps.dequantize(matmuls.plain(q, w), scale, w_scale)
    return x


@pytest.fixture(scope="module")
def deep():
    inputs = [normal(32, 64), normal(64), codes(64, 64).t(), normal(64, dtype=torch.float32) / 64]
    return (*both(layers, *inputs), inputs)


def in_first_stage(fused, spoil):
    """Spoils what the first launch of `fused` hands on, whether it runs whole or in stages."""
    first = fused.host.launches[0]

    def execute(program, inputs):
        if program is fused:
            run = StagedRun(Timeline(fused), execute, inputs)
            run.run_through(0)
            return run.finish()
        results = EVALUATE(program, inputs)
        if len(inputs) == 4 and [each.kernel_name for each in program.host.launches] == [
            first.kernel_name
        ]:
            spoil(results[0])
        return results

    return execute


def test_stages_give_what_the_whole_gives(deep):
    original, fused, inputs = deep
    for program in (original, fused):
        run = StagedRun(Timeline(program), EVALUATE, inputs)
        for step in range(len(run.timeline.steps)):
            (result,) = run.run_through(step)
        assert torch.equal(result, program.run(*inputs))


def test_a_legal_difference_may_grow_through_later_stages(deep):
    original, fused, inputs = deep

    def one_step(y):
        y.view(torch.int16)[torch.arange(32), y.abs().argmax(1)] += 1

    execute = in_first_stage(fused, one_step)
    reference = Reference(original, execute, inputs)
    assert fused.launch_count == 3
    assert fused.mismatches(reference.outputs, outputs_of(fused, execute, inputs))
    assert not reference.mismatches(fused)


def test_right_stages_do_not_clear_a_wrong_whole(deep):
    original, fused, inputs = deep
    (found,) = Reference(original, spoiling(fused, lambda y: y * 1.02), inputs).mismatches(fused)
    assert found.guarantee.kind == "result"


def test_a_wrong_stage_is_found_though_the_next_norm_hides_it(deep):
    original, fused, inputs = deep
    reference = Reference(original, in_first_stage(fused, lambda y: y.mul_(1.125)), inputs)
    (found,) = reference.mismatches(fused, every_stage=True)
    assert found.guarantee.kind == "buffer"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float8_e4m3fn])
def test_variants_stay_close_and_compile(dtype, request):
    def linear(x, gain, w):
        y = maps.rms_norm(x, gain)[0]
        return quantizers.whole_row(y)[0], matmuls.plain(y.to(dtype), w)

    inputs = normal(4, 64, dtype=torch.float32), normal(64), normal(64, 32).to(dtype)
    original = opt_fuse.capture(linear, *inputs, target="h100")
    noisy = with_other_roundings(original, seed=0, sign=1)
    expected, actual = original.run(*inputs)[1], noisy.run(*inputs)[1]
    assert 0 < (expected - actual).abs().max() < expected.abs().max() / 200
    if request.config.getoption("--slow"):
        assert noisy.compile() and with_other_conversions(original, 85).compile()


@pytest.mark.parametrize("on_device", [False, True])
def test_seeded_data_has_edges_but_leaves_most_rows_to_tell(deep, on_device):
    original, _, inputs = deep
    parameters = original.parameters

    def drawn(values):
        if on_device:
            return [to_numpy(each) for each in with_random_floats(parameters, inputs, values)]
        return seeded_arrays(parameters, values=values)

    _, ties, specials = kinds_of_values(parameters, indices=False)
    assert specials not in kinds_of_values(parameters, indices=True)
    x = drawn(ties)[0].astype(np.float32)
    assert (~x.any(1)).sum() == 1 and 0.05 < (x == 0).mean() < 0.25
    assert np.array_equal((x * x).cumsum(1)[:, -1], (x.astype(float) ** 2).sum(1))
    peaks = np.abs(x).max(1, keepdims=True)
    assert (np.abs(x * 127) % peaks.clip(1) == peaks / 2).mean() > 0.1
    x, gain, *_ = (each.astype(np.float32) for each in drawn(specials))
    assert [test(x).sum() for test in (np.isnan, np.isposinf, np.isneginf)] == [1, 1, 1]
    assert np.isfinite(x).all(1).sum() == 29 and np.isfinite(gain).all()

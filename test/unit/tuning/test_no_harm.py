"""`auto` prices the kernels that would really run, and replaces them only for a clear gain."""

import re

import pytest
import torch
import triton
import triton.language as tl

import opt_fuse
import stock_kernels
from layer_kernels import LLAMA, capture_matmul, capture_w8a8, matmul, meta
from opt_fuse import Tile
from opt_fuse.passes.pipeline import default_pipeline, run_pipeline
from opt_fuse.passes.planning.launch_cost import launch_costs
from opt_fuse.targets.cost.constants import constants_for, fitted
from opt_fuse.targets.cost.prediction import Gain, Prediction
from opt_fuse.targets.gpus import GPUS
from opt_fuse.targets.store import Verdict

H100 = GPUS["h100"]
ERROR = fitted()[H100.arch.family]["error"]
NOTHING = Prediction()


@triton.jit
def triple(x, y):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(y + at, tl.load(x + at) * 3)


def tripled(x):
    y = torch.empty_like(x)
    triple[(x.numel() // 1024,)](x, y)
    return y


def remarks_named(program, name):
    return [remark.message for remark in program.remarks if remark.name == name]


def kernel_names(program):
    return [launch.kernel_name for launch in program.host.launches]


def figure(message, label):
    return float(re.search(rf"([0-9.]+) us {label}", message)[1])


def test_a_saved_launch_is_certain_however_long_the_kernel_streams():
    assert Gain.of(Prediction(1005, 1002), Prediction(1007, 1004), NOTHING, H100).is_clear


def test_a_saved_launch_does_not_pay_for_exchanging_a_slow_loop():
    gain = Gain.of(Prediction(50, 12), Prediction(52, 14), NOTHING, H100)
    assert (gain.microseconds, gain.error) == (2, pytest.approx(38 * ERROR))
    assert not gain.is_clear


def test_the_error_of_an_emitted_loop_cancels():
    assert Gain.of(Prediction(50, 12), Prediction(2.5, 2), Prediction(49.5, 12), H100).is_clear


@pytest.mark.parametrize(("share", "is_clear"), [(1.1, False), (1.5, True)])
def test_a_faster_loop_alone_must_beat_the_error_in_both_whole_times(share, is_clear):
    new = Prediction(100 * (1 - share * ERROR), 70)
    assert Gain.of(new, Prediction(100, 70), NOTHING, H100).is_clear == is_clear


@pytest.mark.parametrize("target", ["h100", "mi300x"])
@pytest.mark.parametrize(("n", "k"), LLAMA)
def test_decoding_w8a8_is_one_launch_at_every_size(target, n, k):
    assert capture_w8a8(1, n, k, target).optimize().launch_count == 1


def tripled_product(tile, k):
    def chain(a, b):
        return tripled(matmul(a, b, tile=tile, options=tile.compile_options(H100)))

    operands = meta(2048, k, name="float16"), meta(2048, k, name="float16")
    return opt_fuse.capture(chain, *operands, target="h100")


@pytest.mark.parametrize(
    ("tile", "is_kept"), [(Tile(128, 128, 64, 4, 4), True), (Tile(16, 16, 16, 4, 1), False)]
)
def test_apart_is_the_time_of_what_would_run(tile, is_kept):
    program = tripled_product(tile, 2048)
    (merge,) = remarks_named(program.optimize(), "fused")
    lone = capture_matmul(2048, 2048, 2048, "float16", "float16", "h100", tile).optimize()
    (choice,) = remarks_named(lone, "kept" if is_kept else "tile")
    assert figure(choice, "as written") > figure(choice, "emitted") + 1
    product = figure(choice, "as written" if is_kept else "emitted")
    multiply = launch_costs(program.module, H100)[1].seconds * 1e6
    assert figure(merge, "apart") == pytest.approx(product + multiply, abs=0.15)


def test_a_gain_within_the_error_leaves_the_authors_kernels():
    best = opt_fuse.rank_tiles(2048, 2048, 32768, "float16", "float16")[0]
    program = tripled_product(best, 32768).optimize()
    assert kernel_names(program) == ["matmul_kernel", "triple"]
    (message,) = remarks_named(program, "not-profitable")
    error = float(re.search(r"may err by ([0-9.]+) us", message)[1])
    assert 0 < figure(message, "apart") - figure(message, "merged") < error


def tripled_stock_product(style, target="h100"):
    def chain(a, b):
        return tripled(stock_kernels.matmul(a, b.T, style))

    operands = meta(4096, 1024, name="float16"), meta(4096, 1024, name="float16")
    return opt_fuse.capture(chain, *operands, target=target)


@pytest.mark.parametrize(
    ("style", "features"),
    [
        ("host descriptors", "tensor descriptors"),
        ("device descriptors", "tensor descriptors"),
        ("specialized warps", "tensor descriptors and warp specialization"),
    ],
)
def test_descriptors_and_specialized_warps_are_not_stripped(style, features):
    program = tripled_stock_product(style)
    optimized = program.optimize()
    assert kernel_names(optimized) == kernel_names(program)
    (message,) = remarks_named(optimized, "unpriced-schedule")
    assert message.endswith(f"would lose its {features}")
    assert "as written" not in remarks_named(optimized, "kept")[0]


def test_both_remedies_merge_a_matmul_with_descriptors():
    program = tripled_stock_product("specialized warps")
    assert program.optimize("always").launch_count == 1
    run_pipeline(program.module, default_pipeline(), verdicts=lambda key: Verdict(True))
    assert program.launch_count == 1


@pytest.mark.parametrize(
    ("style", "target"), [("pointers", "h100"), ("device descriptors", "a100")]
)
def test_a_matmul_that_compiles_to_pointers_merges(style, target):
    assert tripled_stock_product(style, target).optimize().launch_count == 1


@triton.jit
def adding_parts(a, b, c, K: tl.constexpr):
    rows, k = tl.arange(0, 16), tl.program_id(0) * 64 + tl.arange(0, 64)
    left, right = tl.load(a + rows[:, None] * K + k), tl.load(b + rows * K + k[:, None])
    tl.atomic_add(c + rows[:, None] * 16 + rows, tl.dot(left, right))


def test_an_authors_split_of_k_costs_one_launch():
    def product(a, b):
        c = a.new_zeros(16, 16, dtype=torch.float32)
        adding_parts[(8,)](a, b, c, 512)
        return c

    operands = meta(16, 512, name="float16"), meta(16, 512, name="float16")
    program = opt_fuse.capture(product, *operands, target="h100")
    (cost,) = launch_costs(program.module, H100)
    assert cost.tile.split_k == 8
    assert cost.seconds * 1e6 < 2 * constants_for(H100).launch_microseconds
    (message,) = remarks_named(program.optimize(), "kept")
    assert figure(message, "as written") == pytest.approx(cost.seconds * 1e6, abs=0.06)


@triton.jit
def nibbles_on_the_left(x, words, out, N: tl.constexpr, K: tl.constexpr):
    m, n = tl.arange(0, 16), tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]
    total = tl.zeros((64, 16), tl.float32)
    for start in range(0, K, 512):
        word = tl.load(words + n * (K // 8) + start // 8 + tl.arange(0, 64))
        fields = (word[:, :, None] >> tl.arange(0, 8) * 4 & 15 | 0x6400).to(tl.int16)
        weights = tl.reshape(fields.to(tl.float16, bitcast=True) - 1032, (64, 512))
        rows = tl.load(x + m * K + start + tl.arange(0, 512)[:, None], m < 8, 0)
        total = tl.dot(weights.to(tl.float16), rows, total)
    tl.store(out + m * N + n, total, m < 8)


@pytest.mark.parametrize("target", ["h100", "mi300x"])
def test_an_authors_own_unpacking_of_weights_on_the_left_is_kept(target):
    def product(x, words):
        out = x.new_empty(8, 14336)
        nibbles_on_the_left[(224,)](x, words, out, 14336, 4096, num_stages=4)
        return out

    operands = meta(8, 4096, name="float16"), meta(14336, 512, name="int32")
    program = opt_fuse.capture(product, *operands, target=target).optimize()
    assert remarks_named(program, "kept")
    assert "fuse.tile" not in str(program)

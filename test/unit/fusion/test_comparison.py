"""The one comparison accepts every legal reordering tried here, and rejects real faults."""

import ml_dtypes
import numpy as np
import pytest
import torch

import opt_fuse
from opt_fuse.dialects_ext.numerics.bounds import Bound, from_attribute, to_attribute
from opt_fuse.dialects_ext.numerics.formats import BF16, F32, I8, format_named
from opt_fuse.runtime.checking.compare import Guarantee, compare
from user_kernels import maps, matmuls, quantizers
from user_kernels.oracles import codes, layer, normal

bfloat16, e4m3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


def promise(bound, stored):
    return Guarantee.of(bound, stored)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16, e4m3, np.float64])
def test_exact_means_every_bit_but_for_nans_and_the_sign_of_zero(dtype):
    expected = np.array([[1.5, 0.0], [np.nan, 3.0]], dtype)
    assert compare(expected, np.array([[1.5, -0.0], [-np.nan, 3.0]], dtype)) is None
    actual = expected.copy()
    actual.view(f"u{actual.itemsize}")[1, 1] += 1
    mismatch = compare(expected, actual)
    assert (mismatch.count, mismatch.index) == (1, (1, 1))
    assert "1 of 4 elements differ; at [1, 1] expected 3.0" in str(mismatch)


def test_integers_scalars_shapes_and_types():
    assert compare(np.array([2**62]), np.array([2**62 + 1]))
    assert compare(np.float32(1), np.float32(2)).index == ()
    assert compare(np.zeros((0, 3)), np.zeros((0, 3))) is None
    assert "expected float64[2, 3], got float64[3, 2]" in str(
        compare(np.zeros((2, 3)), np.zeros((3, 2)))
    )
    assert compare(np.zeros(2, np.int8), np.zeros(2, np.uint8))


@pytest.mark.parametrize(
    ("expected", "actual"),
    [(1, np.nan), (np.nan, 1), (np.inf, 1), (np.inf, -np.inf), (np.inf, np.nan)],
)
def test_no_bound_excuses_a_nan_or_an_infinity(expected, actual):
    pair = (np.array([value, 1e30], np.float32) for value in (expected, actual))
    assert compare(*pair, Guarantee(tolerance=0.25, reasons=("a sum",)))


def test_codes_may_move_by_one_step_and_no_more():
    bound = Bound.of("sum", 4096, F32).through("arith.truncf", BF16).through("arith.divf", F32)
    guarantee = promise(bound.through("arith.fptosi", I8), I8)
    expected = np.array([127, -127, 0, 5], np.int8)
    assert compare(expected, expected - np.int8(1), guarantee) is None
    assert compare(expected, expected - np.array([0, 0, 0, 2], np.int8), guarantee)
    assert compare(expected, np.array([-128, -127, 0, 5], np.int8), guarantee)


def in_order(terms, tile):
    """An f32 sum over the last axis, one tile after another."""
    tiles = terms.reshape(*terms.shape[:-1], -1, tile).sum(-1, dtype=np.float32)
    return np.cumsum(tiles, -1, dtype=np.float32)[..., -1]


@pytest.mark.parametrize("k", [16, 256, 16384])
@pytest.mark.parametrize("data", ["normal", "positive", "constant", "outliers"])
@pytest.mark.parametrize("stored", [F32, BF16], ids=str)
def test_any_order_of_a_sum_is_within_its_bound(stored, data, k):
    terms = np.random.default_rng(k).standard_normal((2, 40, k), np.float32)
    terms = {
        "normal": terms,
        "positive": np.abs(terms),
        "constant": np.full_like(terms, 0.1),
        "outliers": terms**7,
    }[data] * np.array([1e-3, 1e3], np.float32)[:, None, None]
    guarantee = promise(Bound.of("sum", k, F32).through("arith.truncf", stored), stored)
    expected = in_order(terms, 1).astype(stored.numpy)
    for other in (in_order(terms[..., ::-1], 1), in_order(terms, 16), in_order(np.sort(terms), 16)):
        assert compare(expected, other.astype(stored.numpy), guarantee) is None


@pytest.mark.parametrize("fault", ["last term", "f16 accumulator", "small row", "scale"])
def test_faults_in_a_long_sum_are_caught(fault):
    terms = np.random.default_rng(0).standard_normal((2, 64, 4096), np.float32)
    terms[0] *= 1e-4
    expected = in_order(terms, 64)
    actual = {
        "last term": lambda: expected - terms[..., -1],
        "f16 accumulator": lambda: np.cumsum(terms, -1, np.float16)[..., -1].astype(np.float32),
        "small row": lambda: expected * np.array([[0], [1]], np.float32),
        "scale": lambda: expected * np.float32(127 / 127.5),
    }[fault]()
    assert compare(expected, actual, promise(Bound.of("sum", 4096, F32), F32))


def test_packed_codes_are_counted():
    expected = np.arange(64, dtype=np.uint8)
    guarantee = Guarantee(reasons=("a sum",), packed=True)
    assert compare(expected, expected + np.uint8(16) * (expected < 3), guarantee) is None
    assert compare(expected, expected + np.uint8(16) * (expected < 30), guarantee)


def test_the_attribute_keeps_a_bound_and_rejects_nonsense():
    bound = (Bound.of("sum", 9, BF16) | Bound.of("fp8-dot", 128, F32)).through("arith.mulf", F32)
    assert from_attribute(to_attribute({2: bound, 3: Bound()})) == {2: bound}
    with pytest.raises(opt_fuse.InvalidProgram, match=r"fuse\.bounds.*guess"):
        from_attribute([{"operand": 0, "cause": "guess"}])


def guarantees_of(function, *arguments):
    program = opt_fuse.capture(function, *arguments, target="h100")
    assert all(guarantee.exact for guarantee in program.guarantees)
    return opt_fuse.parse(str(program.optimize("always"))).guarantees


def test_a_bound_follows_its_value_through_torch_and_unraised_kernels():
    def block(x, gain, order, w, w_scale, out):
        normed = maps.rms_norm(maps.add(x, x), gain)[0]
        q, scale = quantizers.whole_row(maps.gather_rows(normed, order).flip(0))
        maps.dequantize(matmuls.plain(q, w), scale, w_scale, out=out)
        return normed, maps.gather_rows(x, order), q

    x, *weights = layer(4, 40, 96)
    normed, gathered, q, out = guarantees_of(
        block, x, normal(96), torch.arange(4), *weights, normal(4, 40)
    )
    assert str(gathered) == "result 1 is exact"
    assert (out.kind, out.position) == ("argument", 5)
    assert normed.reasons == q.reasons == out.reasons
    assert "a sum of 96 terms in f32" in str(out)
    assert q.tolerance * 127 < 2
    assert normed.tolerance < out.tolerance < 0.04


@pytest.mark.parametrize(
    ("dtype", "reason"),
    [
        (torch.int8, "is exact"),
        (torch.float16, "a sum of 96 terms in f32"),
        (torch.float32, "a tf32 dot of 96 terms"),
        (torch.float8_e4m3fn, "an fp8 dot of 96 terms"),
    ],
)
def test_each_kind_of_dot_gives_its_reason(dtype, reason):
    def linear(a, b, row_scale, column_scale):
        return maps.dequantize(matmuls.plain(a, b), row_scale, column_scale)

    operands = codes(4, 96).to(dtype), codes(40, 96).to(dtype).t()
    (guarantee,) = guarantees_of(linear, *operands, torch.ones(4), torch.ones(40))
    assert reason in str(guarantee)


def test_only_a_multiply_and_add_within_one_kernel_may_contract():
    x = normal(4, 40, dtype=torch.float32)
    (apart,) = guarantees_of(lambda x: maps.add(maps.multiply(x, x), x), x)
    (together,) = guarantees_of(lambda x: maps.multiply_add(maps.add(x, x), x), x)
    assert apart.exact
    assert "free to fuse with an add" in str(together)


def of_a_sum(stored, *roundings):
    bound = Bound.of("sum", 4096, F32)
    for format_ in roundings:
        bound = bound.through("arith.truncf", format_).through("tt.dot", F32)
    return Guarantee.of(bound.through("arith.truncf", stored), stored)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def test_true_is_no_neighbour_of_false():
    expected = noise(64) > 0
    actual = expected ^ (np.arange(64) == 7)
    assert compare(expected, actual, of_a_sum(format_named("bool"))).index == (7,)


@pytest.mark.parametrize("mask", [-np.inf, -1e9, -1e4, np.finfo(np.float32).min])
@pytest.mark.parametrize("added", [False, True])
@pytest.mark.parametrize("length", [8, 64])
def test_a_masked_value_sets_no_scale(length, added, mask):
    hidden = ~np.tri(length, dtype=bool)

    def masked(scores):
        return np.where(hidden, scores * added + np.float32(mask), scores)

    scores, guarantee = noise(length, length), of_a_sum(F32)
    assert compare(masked(scores), masked(scores + 1e-5 * scores[::-1]), guarantee) is None
    wrong = masked(scores)
    wrong[2, 1] += 0.05
    assert compare(masked(scores), wrong, guarantee).index == (2, 1)
    assert compare(masked(scores), np.where(hidden, 0, scores), guarantee)


def test_few_codes_may_move_though_each_moves_by_one_step():
    expected, guarantee = np.rint(noise(8, 512) * 30).astype(np.int8), of_a_sum(I8)
    either_way = np.sign(noise(8, 512, seed=1)).astype(np.int8)
    assert compare(expected, expected + either_way * (expected == 40), guarantee) is None
    assert "at most" in str(compare(expected, expected + either_way, guarantee))


@pytest.mark.parametrize("rows", [1, 200])
@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda y: y * 1.02, "too large"),
        (lambda y: y - 0.02, "too low"),
        (lambda y: y + 0.15 * np.sign(noise(*y.shape, seed=1)), "on average"),
        (lambda y: y * (np.abs(y) > 0.12), "fell to nearly nothing"),
    ],
)
def test_errors_that_each_element_may_have_but_not_all(spoil, words, rows):
    expected, guarantee = noise(rows, 512), of_a_sum(F32, format_named("f8E4M3FN"))
    assert guarantee.tolerance == 0.25
    assert words in str(compare(expected, spoil(expected), guarantee))


def test_one_noisy_row_among_many_is_named():
    expected, guarantee = noise(3000, 512), of_a_sum(F32, format_named("f8E4M3FN"))
    actual = expected.copy()
    actual[2500] += 0.15 * np.sign(noise(512, seed=1))
    mismatch = compare(expected, actual, guarantee)
    assert (mismatch.count, mismatch.index) == (512, (2500, 0))

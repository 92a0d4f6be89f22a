"""Each imported op against eager JAX, or against NumPy where XLA's CPU backend takes liberties."""

import re

import jax
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from jax import numpy as jnp

import opt_fuse.jax
from qwix_functions import assert_close, assert_same_bits, normal

BF16 = np.arange(1 << 16, dtype=np.uint16).view(ml_dtypes.bfloat16)
FP8 = [jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float8_e4m3fnuz, jnp.float8_e5m2fnuz]
INTEGERS = [jnp.int4, jnp.uint4, jnp.int8, jnp.uint8, jnp.int16, jnp.int32, jnp.uint32]


_programs = []


@pytest.fixture(autouse=True)
def compile_what_was_imported(request):
    """With --slow, Triton must also take each kernel for both vendors."""
    _programs.clear()
    yield
    for function, arguments, targets in _programs if request.config.getoption("--slow") else ():
        for target in targets:
            assert opt_fuse.jax.fuse(function, target, "always").program(*arguments).compile()


def imported(function, *arguments, targets=("h100", "mi300x")):
    """The result, with nothing left to XLA."""
    _programs.append((function, arguments, targets))
    fused = opt_fuse.jax.fuse(function, targets[0], "always")
    assert "fuse.xla" not in str(fused.program(*arguments))
    return fused(*arguments)


def as_eager(function, *arguments):
    arguments = jax.tree.map(jnp.asarray, arguments)
    assert_same_bits(imported(function, *arguments), function(*arguments))


def floats_near_every_limit(dtype):
    with np.errstate(all="ignore"):
        values = BF16.astype(dtype)
        if dtype == np.float32:
            values = np.concatenate([values, *(np.nextafter(values, dtype(n)) for n in (-1e38, 0))])
    return values


@pytest.mark.parametrize("source", [ml_dtypes.bfloat16, np.float16, np.float32])
def test_floats_saturate_to_integers_and_nan_gives_zero(source):
    x = floats_near_every_limit(source)
    as_eager(lambda x: [x.astype(dtype) for dtype in INTEGERS], x)
    as_eager(lambda x: [jnp.round(x).astype(dtype) for dtype in (jnp.int4, jnp.int8)], x)


@pytest.mark.parametrize("source", [ml_dtypes.bfloat16, np.float32])
def test_fp8_overflows_as_in_jax(source):
    x = floats_near_every_limit(source)
    with np.errstate(all="ignore"):
        expected = [x.astype(np.float32).astype(dtype) for dtype in FP8]
    actual = imported(lambda x: [x.astype(dtype) for dtype in FP8], x, targets=["mi300x"])
    assert_same_bits(actual, expected)


def test_every_small_code_converts():
    codes = np.arange(256, dtype=np.uint8)
    arrays = [codes.view(FP8[0]), codes.view(FP8[1]), codes, codes.view(np.int8), codes > 99]
    arrays += [codes[:33].astype(jnp.int4), codes.astype(jnp.uint4)]
    for result in (jnp.bfloat16, jnp.int32, jnp.int4, jnp.bool_):
        as_eager(lambda *xs, result=result: [x.astype(result) for x in xs], *arrays)


def test_an_integer_rounds_to_bf16_once_even_by_way_of_f32():
    """XLA's CPU backend gives 16,777,216 for the first. Most GPUs also convert through f32."""
    ties = np.array([odd << shift for odd in (257, 259) for shift in range(12, 23)])
    near = [sign * (ties + step) for sign in (1, -1) for step in (-1, 0, 1)]
    x = np.append(16_842_753, near).astype(np.int32)
    exponents = np.frexp(x)[1] - 8
    expected = np.ldexp(np.rint(np.ldexp(x, -exponents)), exponents).astype(jnp.bfloat16)
    assert expected[0] == 16_908_288
    assert_same_bits(imported(lambda x: x.astype(jnp.bfloat16), x), expected)

    text = str(opt_fuse.jax.fuse(lambda x: x.astype(jnp.bfloat16)).program(x))
    convert = r"(%\w+) = arith.sitofp (%\w+) : (tensor<(\d+)xi32>) to (tensor<\d+xbf16>)"
    in_two_steps = r"%wide = arith.sitofp \2 : \3 to tensor<\4xf32>\n"
    in_two_steps += r"\1 = arith.truncf %wide : tensor<\4xf32> to \5"
    text, count = re.subn(convert, in_two_steps, text)
    assert count == 1
    assert_same_bits(opt_fuse.parse(text).run(x), expected)


def test_each_op_keeps_its_rounding():
    x = jnp.array([256], jnp.bfloat16)
    assert imported(lambda x: (x + 1) - 256, x) == 0


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
def test_exact_float_ops_match_numpy_down_to_subnormals(dtype):
    def ops(module, x, y):
        exact = [x + y, x - y, x * y, x / y, x / dtype(82), -x, abs(x), module.sqrt(x)]
        exact += [module.maximum(x, y), module.minimum(x, y), module.floor(x), module.ceil(x)]
        return [*exact, module.sign(x), module.isfinite(x), x < y, x >= y, x == y, x != y]

    with np.errstate(all="ignore"):
        x = BF16.astype(dtype) if dtype == np.float32 else BF16.view(dtype)
        y = np.random.default_rng(0).permutation(x)
        expected = ops(np, x, y)
    assert_same_bits(imported(lambda x, y: ops(jnp, x, y), x, y), expected)


@pytest.mark.parametrize(
    "dtype",
    [
        jnp.int4,
        jnp.uint8,
        *(pytest.param(t, marks=pytest.mark.slow) for t in (jnp.uint4, jnp.int8, jnp.int32)),
    ],
)
def test_integer_ops_at_their_edges(dtype):
    limits = jnp.iinfo(dtype)
    edges = np.array([limits.min, limits.max, -1, 0, 1, 3, 4, 7, 8, 31, 32]).astype(dtype)
    binary = [lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min, lax.lt, lax.ge]
    binary += [lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic, lax.bitwise_xor]
    as_eager(
        lambda x, y: [*(op(x, y) for op in binary), lax.neg(x), lax.sign(x), ~x],
        *np.meshgrid(edges, edges),
    )


def test_index_changes():
    def changes(x, packed):
        rotated = jnp.concatenate([-x[..., 5:], x[..., :5]], -1)
        padded = jnp.pad(x, ((1, 0), (0, 0), (2, 1)), constant_values=7)
        counted = x.transpose(2, 0, 1).reshape(5, 24)[::2, ::-1] + jnp.arange(24, dtype=x.dtype)
        return rotated, padded, counted, lax.bitcast_convert_type(packed, jnp.int4).astype(jnp.int8)

    as_eager(changes, normal(3, 4, 10), np.arange(0, 255, 5, dtype=np.uint8))


@pytest.mark.parametrize("count", [7, 301], ids=["printed as numbers", "printed as bytes"])
def test_constants_in_a_file_need_no_xla(count):
    numbers = np.resize([-8, 7, 0, 1.5, -3, 0.25], count)
    dtypes = [jnp.bfloat16, FP8[0], np.float16, np.int8, jnp.int4, np.bool_]
    constants = [numbers.astype(dtype) for dtype in dtypes]
    constants[0][2], constants[1][2] = -np.inf, np.nan
    x = np.ones(count, np.float32)
    function = jax.jit(lambda x: [x * jnp.asarray(each).astype(x.dtype) for each in constants])
    program = opt_fuse.parse(function.lower(x).as_text()).optimize()
    assert "fuse.xla" not in str(program) and str(program).count("fuse.data") == len(dtypes)
    assert_same_bits(list(program.run(x)), [each.astype(np.float32) for each in constants])


def test_an_unrolled_loop_is_cut_into_kernels_that_can_be_emitted():
    def unrolled(x):
        for _ in range(30):
            x = (x * 3).astype(jnp.int8).astype(FP8[0]).astype(x.dtype) * 0.25 + 1
        return x

    fused, x = opt_fuse.jax.fuse(unrolled, fusion="never"), normal(8)
    assert 1 < fused.program(x).launch_count < 15
    assert_same_bits(fused(x), unrolled(x))


def test_reductions_over_any_axes():
    def reductions(x, n):
        return x.max((0, 2)), x.min(), n.sum(1), n.max(0), (n > 90).any(-1), (n > -90).all((0, 1))

    x = normal(3, 5, 37).at[1, 2, 3].set(jnp.nan)
    as_eager(reductions, x, (normal(3, 5, 37) * 50).astype(jnp.int8))


def test_a_long_reduction_is_spread_over_many_programs():
    def totals(x):
        return x.sum(1, dtype=jnp.int32)

    x = np.random.default_rng(0).integers(-128, 128, (2, 2**17 + 5), np.int8)
    fused = opt_fuse.jax.fuse(totals, fusion="never")
    first, _ = fused.program(x).host.launches
    assert first.grid[0] > 2
    assert_same_bits(fused(x), x.sum(1, dtype=np.int32))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bmk,bkn->bmn", [(3, 5, 40), (3, 40, 7)]),
        ("bshd,hde->bse", [(2, 5, 3, 16), (3, 16, 9)]),
        ("km,nk->nm", [(33, 6), (10, 33)]),
        ("k,k->", [(70,), (70,)]),
        ("mk,kn->mn", [(4, 1), (1, 6)]),
    ],
)
def test_integer_dots_of_any_layout(equation, shapes):
    a, b = ((normal(*shape, seed=n) * 50).astype(jnp.int8) for n, shape in enumerate(shapes))
    as_eager(lambda a, b: jnp.einsum(equation, a, b, preferred_element_type=jnp.int32), a, b)


def test_activations_and_norms():
    nn = jax.nn

    def layers(x):
        rms = x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)
        smooth = [nn.gelu(x), nn.gelu(x, False), nn.silu(x), nn.softplus(x), nn.elu(x), nn.glu(x)]
        return [*smooth, nn.relu(x), jnp.tanh(x), nn.softmax(x), nn.standardize(x), rms]

    x = normal(5, 96) * 3
    for actual, expected in zip(imported(layers, x), layers(x), strict=True):
        assert_close(actual, expected)


def test_products_of_different_widths_are_one_launch():
    def projections(x, *weights):
        q, k, v = (jnp.dot(x * 2, w, preferred_element_type=jnp.int32) for w in weights)
        low, high = jnp.split(q.reshape(len(x), -1, 32), 2, -1)
        return jnp.concatenate([low - high, low + high], -1), k + 1, v

    random = np.random.default_rng(0)
    shapes = (3, 64), (64, 96), (64, 32), (64, 40)
    arguments = [jnp.asarray(random.integers(-9, 9, shape), jnp.int8) for shape in shapes]
    fused = opt_fuse.jax.fuse(projections, fusion="always")
    assert fused.program(*arguments).launch_count == 1
    for got, wanted in zip(fused(*arguments), projections(*arguments), strict=True):
        np.testing.assert_array_equal(got, wanted)

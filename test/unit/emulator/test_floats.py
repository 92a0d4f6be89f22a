"""The emulators' floating point, against rational arithmetic and `ml_dtypes`' tables of values."""

import bisect
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from opt_fuse.runtime.emulator import floats

SMALL = {
    floats.F16: np.float16,
    floats.BF16: ml_dtypes.bfloat16,
    floats.E4M3: ml_dtypes.float8_e4m3fn,
    floats.E5M2: ml_dtypes.float8_e5m2,
    floats.E4M3_FNUZ: ml_dtypes.float8_e4m3fnuz,
    floats.E5M2_FNUZ: ml_dtypes.float8_e5m2fnuz,
}
ROUNDINGS = ["nearest", "zero", "down", "up"]
small_types = pytest.mark.parametrize(
    ("kind", "dtype"), SMALL.items(), ids=lambda x: getattr(x, "__name__", "")
)


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


def choose(exact, below, above, below_is_even, rounding):
    """Which of its two neighbours an exact number rounds to."""
    if rounding == "nearest":
        lean = 2 * exact - Fraction(below) - Fraction(above)
        return below if lean < 0 or (lean == 0 and below_is_even) else above
    goes_down = rounding == "down" or (rounding == "zero" and exact > 0)
    return below if goes_down or exact == below else above


def round_wide(exact, dtype, rounding):
    below = dtype(float(exact))
    while Fraction(float(below)) > exact:
        below = np.nextafter(below, dtype(-np.inf))
    above, is_even = np.nextafter(below, dtype(np.inf)), below.view(f"u{below.itemsize}") % 2 == 0
    return choose(exact, float(below), float(above), is_even, rounding)


@small_types
def test_every_code_decodes_and_encodes(kind, dtype):
    codes = np.arange(1 << kind.bits, dtype=kind.storage)
    numbers = floats.decode(codes, kind)
    np.testing.assert_array_equal(numbers, codes.view(dtype).astype(np.float64))
    np.testing.assert_array_equal(
        floats.encode(numbers, kind), np.where(np.isnan(numbers), kind.nan, codes)
    )


@small_types
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_ties_and_their_neighbours_round_once(kind, dtype, rounding):
    sizes = np.arange(kind.largest + 1, dtype=kind.storage).view(dtype).astype(np.float64)
    ladder = [*-sizes[:0:-1], *sizes]
    ties = ((sizes[:-1] + sizes[1:]) / 2)[:: 1 + len(sizes) // 150]
    numbers = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    numbers = np.concatenate([numbers, -numbers])
    for number, got in zip(numbers, floats.rounded(numbers, kind, rounding), strict=True):
        step = bisect.bisect(ladder, number) - 1
        is_even = (step - kind.largest) % 2 == 0
        assert got == choose(Fraction(number), *ladder[step : step + 2], is_even, rounding)


def test_overflow_follows_the_rounding_and_the_type():
    large = np.array([1e6, -1e6, np.inf])

    def converted(kind, *how):
        return floats.decode(floats.encode(large, kind, *how), kind).tolist()

    assert converted(floats.F16) == [np.inf, -np.inf, np.inf]
    assert converted(floats.F16, "zero") == [65504, -65504, np.inf]
    assert converted(floats.F16, "up") == [np.inf, -65504, np.inf]
    assert converted(floats.E4M3, "nearest", True) == [448, -448, 448]
    assert all(map(math.isnan, converted(floats.E4M3) + converted(floats.E4M3_FNUZ)))


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize(("kind", "dtype"), [(floats.F32, np.float32), (floats.F64, np.float64)])
def test_arithmetic_rounds_once(kind, dtype, rounding):
    generator, info = np.random.default_rng(0), np.finfo(dtype)
    # Few bits make ties, far exponents make sticky bits, and tiny factors make subnormals.
    digits = generator.integers(
        1, 2 ** generator.choice([3, info.nmant // 2 + 1, info.nmant], (3, 600))
    )
    exponents = generator.choice(
        [0, -1, -info.nmant, -2 * info.nmant, info.minexp // 2 - 9], (3, 600)
    )
    a, b, c = np.ldexp(np.frexp(digits)[0], exponents) * generator.choice([-1, 1], (3, 600))
    c[::3] = -(a * b).astype(dtype)[::3]
    for got, exact in [
        (floats.fma(a, b, c, kind, rounding), lambda x, y, z: x * y + z),
        (floats.add(a, c, kind, rounding), lambda x, y, z: x + z),
        (floats.multiply(a, b, kind, rounding), lambda x, y, z: x * y),
        (floats.divide(a, b, kind, rounding), lambda x, y, z: x / y),
    ]:
        lanes = zip(a, b, c, strict=True)
        expected = [round_wide(exact(*map(Fraction, lane)), dtype, rounding) for lane in lanes]
        assert floats.rounded(got, kind, rounding).tolist() == expected


def test_an_f64_fma_of_special_numbers():
    a, b, c, expected = np.array(
        [
            (1e300, 1e300, -np.inf, -np.inf),
            (1e308, 2, -1e308, 1e308),
            (np.inf, 0, 1, np.nan),
            (0, -1, -0.0, -0.0),
            (0, 1, 7, 7),
            (-1e-200, 1e-200, 0, -0.0),
        ]
    ).T
    got = floats.fma(a, b, c, floats.F64)
    assert floats.encode(got, floats.F64).tolist() == floats.encode(expected, floats.F64).tolist()


def test_wide_integers_convert_with_one_rounding():
    integers = np.array([2**62 + 2**38 + 1, -(2**62) - 2**38 - 1, 0])
    got = floats.rounded(floats.from_integer(integers, floats.F32), floats.F32)
    assert got.tolist() == [2**62 + 2**39, -(2**62) - 2**39, 0]
    whole = np.array([2.0**63, -(2.0**64), np.nan, 2.0**63 - 1024])
    assert floats.to_integer(whole, np.dtype("i8")).tolist() == [
        2**63 - 1,
        -(2**63),
        0,
        2**63 - 1024,
    ]

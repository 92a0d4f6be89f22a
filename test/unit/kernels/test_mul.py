import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opt_fuse
from library_references import assert_same, examples, random_tensor, tensors
from opt_fuse import kernels

DTYPES = [
    *(torch.bfloat16, torch.float16, torch.float32, torch.float64),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
]
NUMBERS = st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats() | st.floats(-9, 9)


@st.composite
def operands(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 5, 16, 17]), max_size=4))

    def operand():
        own = [draw(st.sampled_from([size, size, 1])) for size in shape]
        return draw(tensors(own[draw(st.sampled_from([0, 0, 0, 1, 4])) :], DTYPES))

    return operand(), operand()


@examples(50)
@given(operands())
def test_two_tensors_multiply_as_in_torch(pair):
    assert_same(kernels.mul(*pair), torch.mul(*pair))


@examples(25)
@given(tensors([3, 50], DTYPES), NUMBERS, st.booleans())
def test_a_number_on_either_side_multiplies_as_in_torch(tensor, number, on_left):
    pair = (number, tensor) if on_left else (tensor, number)
    assert_same(kernels.mul(*pair), torch.mul(*pair))


def test_a_scalar_keeps_or_loses_its_digits_as_in_torch():
    x, scalar = random_tensor([3000], torch.bfloat16), torch.tensor(1.1)
    assert not torch.equal(torch.mul(x, scalar), torch.mul(scalar, x))
    for pair in ((x, 1.1), (1.1, x), (x, scalar), (scalar, x), (x, torch.tensor([257]))):
        assert_same(kernels.mul(*pair), torch.mul(*pair))


@pytest.mark.parametrize(
    "pair",
    [
        (2, 3.5),
        (True, False),
        (torch.ones(0, 3), torch.ones(3, dtype=torch.float64)),
        (torch.ones(4, 0, 2), 2),
        (torch.tensor([math.inf, math.nan, -0.0, 1e-40]), torch.tensor([0.0, 1.0, 5.0, 0.5])),
        (torch.tensor([40000, 3], dtype=torch.uint16), torch.tensor([2, 5], dtype=torch.uint16)),
        (torch.tensor([[1 + 2j], [3 - 1j]]).conj(), torch.tensor([2 + 1j, -4j, 0.5])),
        (torch.tensor([1, 2, 3]), 2 - 1j),
        (torch.ones(3, requires_grad=True), 2),
    ],
)
def test_odd_operands(pair):
    assert_same(kernels.mul(*pair), torch.mul(*pair))


@pytest.mark.parametrize("columns", [3, 600, 2500])
def test_each_width_of_broadcast_spans_several_tiles(columns):
    matrix = random_tensor([9000 // columns + 8, columns], torch.float16)
    for vector in (matrix[0], matrix[:, :1]):
        assert_same(kernels.mul(matrix, vector), matrix * vector)


def test_axes_collapse_to_the_simplest_path():
    image = random_tensor([2, 8, 4, 6], torch.float32).to(memory_format=torch.channels_last)
    with opt_fuse.evaluate_launches() as evaluation:
        products = [kernels.mul(image, other) for other in (image, 2.0, image[0, :, :1, :1])]
    assert evaluation.launches == ["mul_contiguous", "mul_scalar", "mul_strided"]
    assert all(product.stride() == image.stride() for product in products)
    per_channel = opt_fuse.capture(kernels.mul, image, torch.ones(8, 1, 1))
    assert "arith.remsi" not in str(per_channel), "two axes need no division"


@pytest.mark.parametrize("middle", [64, 63])
def test_tiles_within_one_axis_and_across_several(middle):
    a, b = (
        random_tensor([3, middle, 2, 256], torch.int32)[:, :, 0],
        torch.arange(768).view(3, 1, -1),
    )
    assert_same(kernels.mul(a, b), a * b)


@pytest.mark.parametrize(
    ("pair", "error", "message"),
    [
        ((torch.ones(2, 3), torch.ones(4)), ValueError, r"\(2, 3\) and \(4,\) do not broadcast"),
        ((torch.ones(2), "3"), TypeError, "b must be a tensor or a number, not str"),
        ((torch.ones(2), torch.ones(2, device="meta")), ValueError, "a is on cpu and b is on meta"),
        ((torch.ones(2).to_sparse(), 2), TypeError, "a must be a plain tensor"),
        ((torch.ones(2).to(torch.float8_e5m2), 2), TypeError, "not float8_e5m2"),
        ((torch.ones(2), 2**64), ValueError, "does not fit in 64 bits"),
        ((torch.ones(2, dtype=torch.uint32), torch.ones(2).int()), TypeError, "no common type"),
    ],
)
def test_bad_operands_are_named(pair, error, message):
    with pytest.raises(error, match=message):
        kernels.mul(*pair)

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import library_references as reference
import opt_fuse
from library_references import FLOATS, assert_rounds, assert_same, examples, random_tensor, tensors
from opt_fuse import kernels

E4M3 = st.sampled_from([torch.float8_e4m3fn, torch.float8_e4m3fnuz])
FP8 = E4M3 | st.sampled_from([torch.float8_e5m2, torch.float8_e5m2fnuz])
ROWS = st.sampled_from([1, 2, 17, 130, 300])
COLUMNS = st.sampled_from([1, 34, 128, 203, 384])


@st.composite
def matrices(draw, rows=ROWS, columns=COLUMNS, dtypes=FLOATS):
    return draw(tensors([draw(rows), draw(columns)], dtypes))


@examples(8)
@given(matrices(), FP8)
@example(random_tensor([2, 9000], torch.bfloat16), torch.float8_e4m3fn)
@example(torch.tensor([[0.0, 0.0], [1e-40, 0.0], [3e38, -1.0]]), torch.float8_e4m3fnuz)
def test_rowwise_fp8_has_torchs_bits(x, dtype):
    codes, scales = kernels.quantize_fp8_rowwise(x, dtype)
    expected_codes, expected_scales = reference.quantize_fp8(x, 1, x.shape[1], dtype)
    assert_same(codes, expected_codes)
    assert_same(scales, expected_scales[:, 0])
    assert codes.float().isfinite().all()


@examples(10)
@given(matrices(), st.sampled_from([1, 128]), FP8)
def test_blockwise_fp8_has_torchs_bits(x, block_rows, dtype):
    actual = kernels.quantize_fp8_blockwise(x, block_rows, dtype)
    for pair in zip(actual, reference.quantize_fp8(x, block_rows, 128, dtype), strict=True):
        assert_same(*pair)


@examples(6)
@given(matrices(columns=st.sampled_from([256, 768])), st.sampled_from([32, 64, 128, 256]))
@example(torch.tensor([[7, 2.5, -2.5, 1.75, -7, 0.5, 1.5, 0.0] * 4]), 32)
def test_int4_has_torchs_bits(weight, group):
    actual = kernels.quantize_int4(weight, group)
    for pair in zip(actual, reference.quantize_int4(weight, group), strict=True):
        assert_same(*pair)


@examples(12)
@given(st.data(), ROWS, ROWS, COLUMNS, FP8, st.booleans(), st.sampled_from(FLOATS))
def test_fp8_matmuls_are_within_the_error_of_an_f32_sum(data, m, n, k, dtype, blocks, out_dtype):
    operands, values = [], []
    for rows, block in ((m, (1, 128)), (n, (128, 128))):
        codes = data.draw(tensors([rows, k], [dtype]))
        block = block if blocks else (1, k)
        scales = data.draw(tensors([-(-rows // block[0]), -(-k // block[1])], [torch.float32]))
        operands += [codes, scales if blocks else scales[:, 0]]
        values.append(codes.double() * reference.spread(scales, codes.shape, *block))
    exact, slack = reference.matmul(*values)
    out_dtype = out_dtype if exact.abs().max() < 6e4 else torch.float32
    matmul = kernels.matmul_fp8_blockwise if blocks else kernels.matmul_fp8_rowwise
    assert_rounds(matmul(*operands, out_dtype), exact, slack)


@examples(6)
@given(st.data(), ROWS, ROWS, st.sampled_from([32, 64, 128, 256]), st.integers(1, 3))
def test_int4_matmul_is_within_the_error_of_an_f32_sum(data, m, n, group, groups):
    x = data.draw(tensors([m, group * groups], FLOATS[:2]))
    packed = data.draw(tensors([n, group * groups // 2], [torch.uint8]))
    scales = data.draw(tensors([n, groups], FLOATS)) / 64
    weight = reference.dequantize_int4(packed, scales)
    assert_rounds(kernels.matmul_int4(x, packed, scales), *reference.matmul(x, weight))


@examples(8)
@given(st.data(), matrices(columns=COLUMNS | st.just(8200), rows=st.integers(1, 20)))
def test_rms_norm(data, x):
    weight, eps = data.draw(tensors(x.shape[1:], FLOATS)), data.draw(st.sampled_from([1e-6, 4]))
    exact = reference.rms_norm(x, weight, eps)
    assert_rounds(kernels.rms_norm(x, weight, eps), exact, exact.abs() * 2**-19)


@examples(8)
@given(st.data(), matrices(columns=COLUMNS | st.just(2100)))
def test_silu_mul(data, gate):
    up = data.draw(tensors(gate.shape, [gate.dtype]))
    exact = reference.silu_mul(gate, up)
    assert_rounds(kernels.silu_mul(gate, up), exact, exact.abs() * 2**-21)


def test_silu_mul_of_large_gates_is_finite():
    gate = torch.tensor([-200.0, 200.0])
    assert kernels.silu_mul(gate, torch.ones(2)).tolist() == [0.0, 200.0]


@pytest.mark.parametrize(
    ("leading", "n", "k"),
    [((2, 3), 5, 128), ((), 5, 128), ((0,), 5, 128), ((3,), 0, 128), ((3,), 5, 0)],
)
def test_leading_axes_and_empty_tensors(leading, n, k):
    x, weight = torch.ones(*leading, k).bfloat16(), torch.full((n, k), 7.0)
    rows, blocks = kernels.quantize_fp8_rowwise, kernels.quantize_fp8_blockwise
    for product in (
        kernels.matmul_fp8_rowwise(*rows(x), *rows(weight)),
        kernels.matmul_fp8_blockwise(*blocks(x), *blocks(weight, 128)),
        kernels.matmul_int4(x, *kernels.quantize_int4(weight)),
    ):
        assert_same(product, x @ weight.bfloat16().T)
    assert_same(kernels.rms_norm(x, torch.ones(k)), x)
    assert_same(kernels.silu_mul(x * 32, x), x * 32)


@pytest.mark.parametrize(
    ("target", "kind"), [("h100", "f8E4M3FN"), ("mi300x", "f8E4M3FNUZ"), ("mi350x", "f8E4M3FN")]
)
def test_the_target_chooses_the_kind_of_fp8(target, kind):
    program = opt_fuse.capture(kernels.quantize_fp8_rowwise, torch.ones(2, 8), target=target)
    assert f"memref<2x8x{kind}>" in str(program)


def test_the_wrong_kind_of_fp8_is_refused_rather_than_emulated():
    x = torch.ones(2, 8)
    operands = kernels.quantize_fp8_rowwise(x, torch.float8_e4m3fn) * 2
    with pytest.raises(TypeError, match="mi300x has float8_e4m3fnuz .* cannot use float8_e4m3fn"):
        opt_fuse.capture(kernels.matmul_fp8_rowwise, *operands, target="mi300x")
    with pytest.raises(ValueError, match="a100 has no fp8"):
        opt_fuse.capture(kernels.quantize_fp8_rowwise, x, target="a100")


X = torch.ones(4, 128, dtype=torch.bfloat16)
CODES, SCALES, PACKED = X.to(torch.float8_e4m3fn), torch.ones(4), X[:, :64].to(torch.uint8)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        ("quantize_fp8_rowwise", (X.int(),), "x must be bfloat16, float16 or float32, not int32"),
        ("quantize_fp8_rowwise", (X[0, 0],), "x must be at least 1-dimensional"),
        ("quantize_fp8_rowwise", (X, torch.int8), "dtype must be float8_e4m3fn, .* not int8"),
        ("quantize_fp8_blockwise", (X, 64), "block_rows must be one of 1, 128, not 64"),
        ("quantize_fp8_blockwise", (X[None], 128), "x must be 2-dimensional"),
        ("quantize_int4", (X[:, :100],), "100 columns, which is no multiple of 128"),
        ("matmul_fp8_rowwise", (CODES, SCALES, CODES.T, SCALES), "weight must be N × 128"),
        (
            "matmul_fp8_rowwise",
            (CODES, SCALES[:3], CODES, SCALES),
            r"x_scales must have shape \(4,",
        ),
        ("matmul_fp8_rowwise", (CODES, SCALES, X, SCALES), "weight must be float8_e4m3fn, not"),
        ("matmul_fp8_rowwise", (CODES, SCALES, CODES, SCALES.to("meta")), "on one device"),
        ("matmul_fp8_blockwise", (CODES, SCALES[:, None]) * 2, r"must have shape \(1, 1\)"),
        ("matmul_int4", (X, PACKED[:, :32], SCALES[:, None]), "128 columns, but packed holds 64"),
        ("matmul_int4", (X, PACKED, torch.ones(4, 3)), r"scales must have shape \(4, 128 /"),
        ("rms_norm", (X, SCALES), r"weight must have shape \(128,\), not \(4,\)"),
        ("rms_norm", (X, X[0], -1.0), "eps must be a finite number"),
        ("silu_mul", (X, X.half()), "up must be bfloat16, not float16"),
        ("silu_mul", (X, None), "up must be a tensor, not NoneType"),
    ],
)
def test_bad_arguments_are_named(function, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(kernels, function)(*arguments)

"""What the library's kernels must compute, in plain torch, and tensors to try them on."""

import math
import os

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

FLOATS = [torch.bfloat16, torch.float16, torch.float32]


def examples(count):
    """Settings for a property. OPT_FUSE_EXAMPLES=20 tries 20 times as many, and fresh ones."""
    factor = int(os.environ.get("OPT_FUSE_EXAMPLES", 1))
    return settings(
        max_examples=count * factor,
        derandomize=factor == 1,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


def random_tensor(shape, dtype, seed=0):
    generator = torch.Generator().manual_seed(seed)
    if dtype == torch.bool:
        return torch.randint(2, shape, generator=generator).bool()
    if dtype.is_complex:
        return torch.randn(shape, generator=generator, dtype=dtype)
    if dtype.is_floating_point:
        return (torch.randn(shape, generator=generator, dtype=torch.float64) * 7).to(dtype)
    return torch.randint(-(2**40), 2**40, shape, generator=generator).to(dtype)


@st.composite
def tensors(draw, shape, dtypes, expand=True):
    """A tensor that may be permuted, stepped, offset or expanded."""
    dtype, seed = draw(st.sampled_from(dtypes)), draw(st.integers(0, 99))
    if draw(st.booleans()):
        return random_tensor(shape, dtype, seed)
    strides, size = [0] * len(shape), 1
    for axis in draw(st.permutations(range(len(shape)))):
        step = draw(st.sampled_from([1, 1, 1, 2] + [0] * expand))
        strides[axis] = size * step
        size *= max(shape[axis] * step + draw(st.sampled_from([0, 0, 3])), 1)
    offset = draw(st.sampled_from([0, 1, 16]))
    return random_tensor([offset + size], dtype, seed).as_strided(shape, strides, offset)


def assert_same(actual, expected):
    """The same type, shape and values, with NaN equal to NaN."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.is_floating_point():
        torch.testing.assert_close(
            actual.double(), expected.double(), rtol=0, atol=0, equal_nan=True
        )
    else:
        assert torch.equal(actual, expected)


def assert_rounds(actual, exact, slack):
    """`actual` is `exact` rounded to its type, after an error of at most `slack`."""
    info = torch.finfo(actual.dtype)
    assert actual.shape == exact.shape
    allowed = slack + info.eps * (exact.abs() + slack + info.tiny)
    assert ((actual.double() - exact).abs() <= allowed).all()


def _block_amax(x, rows, columns):
    """For a matrix: the largest magnitude of each block."""
    down, across = math.ceil(x.shape[0] / rows), math.ceil(x.shape[1] / columns)
    padded = x.new_zeros(down * rows, across * columns, dtype=torch.float32)
    padded[: x.shape[0], : x.shape[1]] = x.abs()
    return padded.view(down, rows, across, columns).amax((1, 3)).clamp(min=2.0**-100)


def spread(blocks, shape, rows, columns):
    each = blocks.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    return each[: shape[0], : shape[1]]


def _quantize(x, rows, columns, largest):
    amax = _block_amax(x, rows, columns)
    largest = torch.full_like(amax, largest)  # With a number, torch would take a reciprocal.
    return x.float() * spread(largest / amax, x.shape, rows, columns), amax / largest


def quantize_fp8(x, rows, columns, dtype):
    values, scales = _quantize(x, rows, columns, torch.finfo(dtype).max)
    return values.to(dtype), scales


def quantize_int4(weight, group):
    values, scales = _quantize(weight, 1, group, 7.0)
    codes = (values.round() + 8).to(torch.uint8)
    return codes[:, 0::2] + 16 * codes[:, 1::2], scales


def dequantize_int4(packed, scales):
    codes = torch.stack([packed % 16, packed // 16], -1).flatten(1).float() - 8
    group = codes.shape[1] // max(scales.shape[1], 1)
    return codes * scales.repeat_interleave(group, 1)


def matmul(x, weight, unit=2.0**-24):
    """The exact product, and the most by which a sum with this unit roundoff can miss it."""
    x, weight = x.double(), weight.double()
    return x @ weight.T, (x.shape[-1] + 3) * unit * (x.abs() @ weight.abs().T)


def rms_norm(x, weight, eps):
    x = x.double()
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight.double()


def silu_mul(gate, up):
    return torch.nn.functional.silu(gate.double()) * up.double()


def combine_inputs(indices, lengths, weights):
    filled = [
        weight if weight.numel() else torch.ones(len(index), device=index.device)
        for index, weight in zip(indices, weights, strict=True)
    ]
    weighted = any(weight.numel() for weight in weights)
    return (
        torch.cat([index.to(torch.int32) for index in indices]),
        torch.cat([length.to(torch.int32) for length in lengths]),
        torch.cat(filled) if weighted else filled[0][:0],
    )


def coalesce_batches(sources, outputs, old, new):
    rows = [source[old.long()] for source in sources]
    for output, moved in zip(outputs, rows, strict=True):
        output[new.long()] = moved

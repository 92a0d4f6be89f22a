"""What the kernels compute, in plain torch, and the check of a fused program against it."""

import torch

import opt_fuse
from differential import copies, mismatches, outputs


def normal(*shape, dtype=torch.bfloat16, seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator).to(dtype)


def codes(*shape, low=-128, high=127, dtype=torch.int8):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(low, high + 1, shape, generator=generator).to(dtype)


def layer(m, n, k):
    """Activations, K by N weights with unit stride along K, and the weights' scales."""
    return normal(m, k), codes(n, k).t(), normal(n, dtype=torch.float32).abs() / 64


def quantized(x):
    scale = x.float().abs().amax(-1).clamp(min=1e-6) / torch.tensor(127.0)
    return torch.round(x.float() / scale[..., None]).to(torch.int8), scale


def product(a, b):
    return (a.long() @ b.long()).int()


def scaled(accumulator, row_scale, column_scale):
    return (accumulator.float() * row_scale[..., None] * column_scale).bfloat16()


def linear(x, w, w_scale):
    q, scale = quantized(x)
    return scaled(product(q, w), scale, w_scale)


def fused(function, *arguments, launches=1, target="h100"):
    """Optimize under `always`, and check the count, and all memory against the original's.

    `launches` is a number, or the least and the most that are right.
    """
    original = opt_fuse.capture(function, *arguments, target=target)
    optimized = original.optimize("always")
    expected, actual = outputs(original.run, arguments), outputs(optimized.run, arguments)
    assert not [str(found) for found in mismatches(expected, actual, optimized.guarantees)]
    least, most = launches if isinstance(launches, tuple) else (launches, launches)
    assert least <= optimized.launch_count <= most, "\n".join(map(str, optimized.remarks))
    return optimized


def assert_exact(program, arguments, expected):
    assert all(guarantee.exact for guarantee in program.guarantees)
    assert_equal(program.run(*copies(arguments)), expected)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)

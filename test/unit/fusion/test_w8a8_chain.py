"""The library's three-launch w8a8 layer becomes one launch with the same bits."""

import pytest
import torch

import opt_fuse
from opt_fuse.kernels import w8a8
from user_kernels.oracles import assert_equal, assert_exact, codes, fused, normal, product

SHAPES = [(1, 256, 512), (16, 256, 512), (128, 256, 512), (37, 101, 203)]


def oracle(x, w, w_scale):
    scale = (x.float().abs().amax(1, keepdim=True) / torch.tensor(127.0)).to(x.dtype)
    q = torch.round(x / scale).clamp(-127, 127)
    return (product(q, w.t()).float() * scale.float() * w_scale.float()).to(x.dtype)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(("dtype", "target"), [(torch.bfloat16, "h100"), (torch.float16, "mi300x")])
def test_three_launches_become_one(dtype, target, shape):
    m, n, k = shape
    arguments = normal(m, k, dtype=dtype), codes(n, k), (normal(n).abs() / 64).to(dtype)
    original = opt_fuse.capture(w8a8.linear, *arguments, target=target)
    assert original.launch_count == 3
    expected = oracle(*arguments)
    assert_equal(original.run(*arguments), expected)

    optimized = fused(w8a8.linear, *arguments, target=target)
    assert_exact(optimized, arguments, expected)
    if m in (1, 37):
        from_text = opt_fuse.parse(str(opt_fuse.parse(str(original)).optimize("always")))
        assert from_text.launch_count == 1
        assert_exact(from_text, arguments, expected)

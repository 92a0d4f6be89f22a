"""What a recording must take from eager torch: the strides of results, and autocast's casts."""

import functools

import pytest
import torch
import torch.nn.functional as F

import opt_fuse
from opt_fuse.runtime.torch.backend import backend

WAYS = {
    "decorator": opt_fuse.fuse,
    "pure": functools.partial(opt_fuse.fuse, pure=True),
    "backend": functools.partial(torch.compile, backend=backend),
}


@pytest.fixture(autouse=True)
def inference():
    torch.compiler.reset()
    backend.reset()
    with torch.no_grad():
        yield


def convolved(x, w):
    y = F.conv2d(x * 2 + 1, w)
    return y.contiguous().relu_() + y, y.relu().permute(0, 2, 3, 1).view(-1, 4) * 2


def resized(x, w):
    return (torch.add(x, x, out=x.new_empty(0)).contiguous().mul_(2),)


@pytest.mark.parametrize(
    ("way", "function"),
    [
        *((way, convolved) for way in WAYS),
        ("pure", resized),
        ("pure", lambda x, w: (x.flip(1) + 1, F.pad(x, (1, 1, 1, 1), "reflect") * 2)),
    ],
)
def test_results_have_eagers_strides(way, function):
    x = torch.randn(2, 4, 6, 6).to(memory_format=torch.channels_last)
    fused, w = WAYS[way](function), torch.randn(4, 4, 3, 3)
    for _ in range(2):
        for actual, expected in zip(fused(x, w), function(x, w), strict=True):
            assert torch.equal(actual, expected) and actual.stride() == expected.stride()


def through(layer, x):
    return layer(x * 2).relu() * 2


@pytest.mark.filterwarnings("error::opt_fuse.FallbackWarning")
@pytest.mark.parametrize("way", WAYS)
def test_under_autocast_each_layer_has_its_own_weights(way):
    layers, x = [torch.nn.Linear(16, 16) for _ in range(2)], torch.randn(4, 16)
    fused = WAYS[way](through)
    with torch.autocast("cpu"):
        for layer in layers * 2:
            expected = through(layer, x)
            torch.testing.assert_close(fused(layer, x), expected, rtol=0.02, atol=0.02)


def test_a_capture_leaves_no_empty_cast_with_autocast():
    layer, x = torch.nn.Linear(16, 16), torch.randn(4, 16)
    with torch.autocast("cpu"):
        expected = through(layer, x)
    with torch.autocast("cpu"):
        opt_fuse.capture(functools.partial(through, layer), x)
        assert torch.equal(through(layer, x), expected)

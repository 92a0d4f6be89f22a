"""A function that Inductor compiled, called inside ours."""

import warnings

import pytest
import torch
import torch.nn.functional as F

import opt_fuse
from inductor_on_cpu import triton_from_inductor
from launch_kernels import integers, scale
from opt_fuse.support.timeline import recording

X, Y = integers(40), integers(40, seed=1)


@pytest.fixture(autouse=True)
def inductor():
    torch.compiler.reset()
    with triton_from_inductor(), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore", opt_fuse.HostTimeWarning)
        yield


def launches(function, *args):
    with recording() as spans:
        result = function(*args)
    return result, sum(span.category == "launch" for span in spans)


def test_its_kernel_merges_with_the_launches_on_both_sides():
    callee = torch.compile(lambda x, y: x.relu() + y[8:9])

    def function(x, y):
        return scale(callee(scale(x), y), 3)

    for pure in (False, True):
        fused = opt_fuse.fuse(function, fusion="always", strict=True, pure=pure)
        for x, y in [(X, Y), (X, Y), (Y, X), (X + 1, Y - 1)]:
            result, count = launches(fused, x, y)
            assert torch.equal(result, ((x * 2).relu() + y[8]) * 3)
        assert count == 1
    program = opt_fuse.capture(function, X, Y)
    assert (program.launch_count, program.operator_count) == (3, 0)
    assert "triton_poi_fused" in str(program)


def rms_norm_and_quantize(x, w):
    x = F.rms_norm(x, [x.shape[-1]], w[0], 1e-6)
    step = x.abs().amax(-1, keepdim=True).float() / 127
    return (x / step).round().clamp(-127, 127).to(torch.int8), step


def rotate(x, w):
    return x * w[0] + torch.cat([-x[:, 48:], x[:, :48]], -1) * w[1]


CALLEES = {
    "quantize": rms_norm_and_quantize,
    "rotary": rotate,
    "gate": lambda x, w: F.silu(x[:, :48]) * x[:, 48:],
    "gelu-after-matmul": lambda x, w: F.gelu(x @ w, approximate="tanh").t() + 1,
    "layer-norm": lambda x, w: F.layer_norm(x, [96], w[0], w[1]),
    "softmax": lambda x, w: (x * w[2]).softmax(-1),
    "in-place": lambda x, w: x.mul_(w[3]).sum(-1),
}


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CALLEES)
def test_its_kernels_raise_and_keep_their_values(name, dynamic):
    callee = torch.compile(CALLEES[name], dynamic=dynamic)
    torch.manual_seed(0)
    x, w = torch.randn(5, 96).bfloat16(), torch.randn(96, 96).bfloat16()

    def function(x, w):
        return callee(x + 1, w)

    expected = function(x, w)
    original = opt_fuse.capture(function, x, w)
    fused = original.optimize("always")
    refused = [
        str(it) for it in fused.remarks if it.kind == "missed" and "raise-kernels" in str(it)
    ]
    assert "@triton_" in str(original) and not refused
    assert (
        fused.launch_count + fused.operator_count < original.launch_count + original.operator_count
    )
    torch.testing.assert_close(original.run(x, w), expected, rtol=0, atol=0)
    torch.testing.assert_close(fused.run(x, w), expected)


def with_a_break(x):
    return x * max(x.tolist())


@pytest.mark.slow
@pytest.mark.parametrize(
    "callee",
    [
        with_a_break,
        torch.compiler.disable(with_a_break),
        lambda x: x + (torch.rand(len(x)) > 2),
        lambda x: x + torch.from_numpy(x.numpy().cumsum()).int(),
    ],
    ids=["break", "disabled", "random", "numpy"],
)
def test_what_is_not_one_graph_of_kernels_sees_its_arguments_filled(callee):
    compiled = torch.compile(callee)
    fused = opt_fuse.fuse(lambda x: scale(compiled(scale(scale(x)))), fusion="always", strict=True)
    for x in (X, Y, X, Y, X[:30], Y[:20]):
        assert torch.equal(fused(x), callee(x * 4) * 2)


@pytest.mark.slow
def test_a_compiled_module_with_hooks_and_gradients():
    module, seen = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU()), []
    compiled = torch.compile(module)
    fused = opt_fuse.fuse(lambda x: compiled(x * 2 + 1), fusion="always")
    for mode in (torch.no_grad, torch.enable_grad):
        for x in torch.randn(3, 4, 8):
            with mode():
                result = fused(x)
                assert result.requires_grad == (mode is torch.enable_grad)
                torch.testing.assert_close(result, module(x * 2 + 1))
    compiled.register_forward_pre_hook(lambda _, args: seen.append(args[0].tolist()))
    with pytest.warns(opt_fuse.FallbackWarning, match="tolist"):
        for x in torch.randn(2, 4, 8):
            opt_fuse.fuse(fused.__wrapped__, fusion="always")(x)
            assert seen[-1] == (x * 2 + 1).tolist()

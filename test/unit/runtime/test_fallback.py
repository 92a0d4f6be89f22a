"""What cannot be replayed runs as it was written: once a call, with one warning."""

import warnings

import pytest
import torch

import opt_fuse
from launch_kernels import chain, integers, scale, scale_kernel, subtract
from opt_fuse import CaptureError, FallbackWarning, Program


def call_repeatedly(function, inputs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [function(*each) for each in inputs]
    assert [each.category for each in caught] == [FallbackWarning]
    assert caught[0].filename == __file__
    return results, str(caught[0].message)


CASES = {
    "item": (lambda x: scale(x, scale(x).max().item()), lambda x: x * x.max() * 2),
    "condition": (
        lambda x: scale(x, 2 if scale(x)[0] > 0 else 3),
        lambda x: x * (3 - (x[0] > 0) * 1),
    ),
    "tolist": (lambda x: scale(x, scale(x + 1).tolist()[1]), lambda x: x * (x[1] + 1) * 2),
    "not known without": (lambda x: scale(x[scale(x) > 0]), lambda x: x[x > 0] * 2),
    "data_ptr": (lambda x: scale(x, len([x.data_ptr(), 0])), lambda x: x * 2),
    "launched no Triton kernel": (lambda x: x[1:], lambda x: x[1:]),
}


@pytest.mark.parametrize("reason", CASES)
def test_it_runs_the_original_and_says_why(reason):
    function, oracle = CASES[reason]
    inputs = [(integers(8, seed=seed),) for seed in range(5)]
    results, message = call_repeatedly(opt_fuse.fuse(function), inputs)
    assert reason in message
    for result, (x,) in zip(results, inputs, strict=True):
        assert torch.equal(result, oracle(x))
    with pytest.raises(CaptureError, match=reason):
        opt_fuse.fuse(function, strict=True)(*inputs[0])


def test_effects_before_the_obstacle_happen_once():
    calls = []

    def function(x):
        calls.append(1)
        scale(x, out=x).add_(1)
        return x.sum().item()

    x = torch.zeros(8, dtype=torch.int32)
    results, _ = call_repeatedly(opt_fuse.fuse(function), [(x,)] * 3)
    assert results == [8, 24, 56] and len(calls) == 3


def test_an_obstacle_that_goes_away_stops_costing():
    cache = {}

    def function(x):
        if not cache:
            cache["factor"] = x.numel() + (x * 0).sum().item()
        return chain(x, x, cache["factor"])

    fused, x = opt_fuse.fuse(function), integers(8)
    results, _ = call_repeatedly(fused, [(x,)] * 4)
    assert all(torch.equal(each, x * 7) for each in results)
    assert fused.cache_info().fallbacks == 0


def test_gradients_flow_and_no_grad_still_fuses():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: scale(x))
        backward = staticmethod(lambda ctx, gradient: gradient * 2)

    weight = torch.ones(8, requires_grad=True)
    function = opt_fuse.fuse(lambda x: Double.apply(Double.apply(x * weight)))
    x = integers(8).float()
    results, message = call_repeatedly(function, [(x,)] * 2)
    sum(results).sum().backward()
    assert torch.equal(weight.grad, x * 8) and "needs gradients" in message
    with torch.no_grad():
        assert torch.equal(function(x), x * 4)
    assert function.cache_info() == (2, 2, 1)


def test_a_failure_inside_the_compiler(monkeypatch):
    def fail(*args, **kwargs):
        raise KeyError("a fault in a pass")

    monkeypatch.setattr(Program, "optimize", fail)
    x, y = integers(11), integers(11, seed=1)
    results, message = call_repeatedly(opt_fuse.fuse(chain), [(x, y)] * 2)
    assert all(torch.equal(each, x * 2 - y) for each in results) and "a fault in a pass" in message
    with pytest.raises(KeyError):
        opt_fuse.fuse(chain, strict=True)(x, y)


def test_a_fused_program_that_fails_when_it_runs(monkeypatch):
    def misplace(program, **options):
        return opt_fuse.parse(str(program).replace("constant 2 : i32", "constant 31 : i32"))

    monkeypatch.setattr(Program, "optimize", misplace)
    x, y = integers(2), integers(2, seed=1)
    results, _ = call_repeatedly(opt_fuse.fuse(chain), [(x, y)] * 2)
    assert all(torch.equal(each, x * 2 - y) for each in results)


def test_the_functions_own_errors_are_its_own():
    @opt_fuse.fuse
    def function(x, fail):
        scale(x, out=x)
        if fail:
            raise IndexError("mine")
        scale_kernel[(1,)](x, x, 2, 8, 1, BLOCK=33)

    x = integers(8)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(IndexError, match="mine"):
            function(x, True)
        with pytest.raises(Exception, match="power of 2"):
            function(x, False)
    assert torch.equal(x, integers(8) * 4)


def test_the_environment_variable_turns_it_off(monkeypatch):
    function, x = opt_fuse.fuse(lambda x: subtract(scale(x), x)), integers(8)
    monkeypatch.setenv("OPT_FUSE_DISABLE", "1")
    assert torch.equal(function(x), x) and function.cache_info().traces == 0
    monkeypatch.setenv("OPT_FUSE_DISABLE", "0")
    assert torch.equal(function(x), x) and function.cache_info().traces == 1

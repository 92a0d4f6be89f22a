"""`opt_fuse.describe_op`."""

import functools
import itertools

import numpy as np
import pytest
import torch

import opt_fuse
from launch_kernels import integers, scale, subtract
from opt_fuse.runtime.torch.backend import backend
from opt_fuse.support.timeline import recording

X, Y = integers(40), integers(40, seed=1)
_library = torch.library.Library("described", "FRAGMENT")
_numbers = itertools.count()


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    backend.reset()


def native(schema, kernel, fake=lambda x, *rest: torch.empty_like(x), key="CPU"):
    """An operator that cannot be looked into, as one in C++, and a list of its calls."""
    name, calls = f"op{next(_numbers)}", []

    def counted(*args):
        calls.append(1)
        return kernel(*args)

    _library.define(name + schema)
    _library.impl(name, counted, key)
    torch.library.register_fake(f"described::{name}", fake, lib=_library)
    return getattr(torch.ops.described, name), calls


def times():
    return native("(Tensor x, int n) -> Tensor", lambda x, n: torch.from_numpy(x.numpy() * n))


def launches(function, *args):
    with recording() as spans:
        result = function(*args)
    return result, sum(span.category == "launch" for span in spans)


def decorated(function, **options):
    return opt_fuse.fuse(function, fusion="always", **options)


def compiled(function, **options):
    return torch.compile(function, backend=backend, options={"fusion": "always"} | options)


@pytest.mark.parametrize("way", [decorated, compiled])
@pytest.mark.parametrize("description", [scale, torch.mul], ids=["triton", "torch"])
def test_a_described_operator_merges_and_is_called_only_for_the_check(way, description):
    operator, calls = times()
    opt_fuse.describe_op(operator, description)
    function = way(lambda x, y: subtract(operator(scale(x), 3), y), strict=True)
    assert torch.equal(function(X, Y), X * 6 - Y) and calls
    calls.clear()
    result, count = launches(function, Y, X)
    assert torch.equal(result, Y * 6 - X) and count == 1 and not calls


def test_an_operator_that_writes_its_arguments():
    def quantize(codes, scales, x):
        top = np.abs(x.numpy()).max(-1, keepdims=True) + np.float32(1)
        scales.numpy()[:], codes.numpy()[:] = top, np.rint(x.numpy() / top * np.float32(127))

    def description(codes, scales, x):
        scales.copy_(x.abs().amax(-1, keepdim=True) + 1)
        codes.copy_((x / scales * 127).round())

    schema = "(Tensor(a!) codes, Tensor(b!) scales, Tensor x) -> ()"
    operator, _ = native(schema, quantize, lambda *args: None)

    def function(x):
        codes, scales = torch.empty_like(x, dtype=torch.int8), x.new_empty(len(x), 1)
        operator(codes, scales, x.relu())
        return codes, scales

    opt_fuse.describe_op(operator, description)
    x = torch.randn(4, 64)
    program = opt_fuse.capture(function, x).optimize()
    assert (program.launch_count, program.operator_count) == (1, 0)
    assert all(map(torch.equal, program.run(x), function(x)))


@pytest.mark.parametrize(
    ("description", "message"),
    [
        (lambda x, n: x + n, "differs from the operator on its arguments"),
        (lambda x, n: x.abs() * n, "differs from the operator on random values"),
        (lambda x, n: x.mul_(n).clone(), "differs from the operator on its arguments, in argument"),
        (lambda x, n: (x * n).double(), "expected float32"),
        (lambda x, n: (x * n, x + 1), "returns other tensors"),
        (lambda x, n: x * n * x[0].item(), "fails with CaptureError"),
        (lambda x: x, "fails with TypeError"),
    ],
)
def test_a_wrong_description_is_named_and_not_used(description, message):
    operator, _ = times()
    opt_fuse.describe_op(operator, description)
    function, x = decorated(lambda x: scale(operator(scale(x), 3))), torch.ones(40)
    with pytest.warns(opt_fuse.FallbackWarning, match=f"{operator}.*{message}") as caught:
        assert all(torch.equal(function(x * sign), x * sign * 12) for sign in (1, -1, 1))
    assert [each.category for each in caught].count(opt_fuse.FallbackWarning) == 1


def called(operator, *arguments):
    return operator(*arguments)


def rejected(schema, kernel, description, function, *arguments, fake=None):
    operator, _ = native(schema, kernel, *filter(None, [fake]))
    opt_fuse.describe_op(operator, description)
    with pytest.raises(opt_fuse.CaptureError) as caught:
        opt_fuse.capture(functools.partial(function, operator), *arguments)
    return str(caught.value)


def test_one_tensor_given_twice_does_not_vouch_for_two():
    schema, twice = "(Tensor x, Tensor y) -> Tensor", lambda op, x, y: op(x, x) + op(x, y)
    assert "differs" in rejected(schema, torch.sub, lambda x, y: y - x, twice, X, Y)


def test_strides_numbers_and_like_formulas_are_told_apart():
    one, x = "(Tensor x) -> Tensor", torch.randn(4, 64)
    dense = lambda x: (x * 2).contiguous()  # noqa: E731
    assert "strides" in rejected(one, dense, lambda x: x * 2, lambda op, x: op(x.t()), x)
    quick = lambda x: x * torch.sigmoid(1.702 * x)  # noqa: E731
    gelu = torch.nn.functional.gelu
    assert "more than rounding" in rejected(one, gelu, quick, called, x.bfloat16())
    pairs = [lambda x, n=n: (x * 2, n) for n in (3, 4)]
    message = rejected("(Tensor x) -> (Tensor, int)", *pairs, called, x, fake=pairs[0])
    assert "the numbers [4]" in message


def test_a_description_is_given_the_defaults():
    schema = "(Tensor x, int n=2, *, bool negates=False) -> Tensor"
    real, calls = native(schema, lambda x, n=2: x * n)
    opt_fuse.describe_op(real, lambda x, n, *, negates: x * (-n if negates else n))
    assert torch.equal(opt_fuse.capture(lambda x: real(x + 1), X).run(X), (X + 1) * 2) and calls


@pytest.mark.parametrize("way", [decorated, functools.partial(decorated, pure=True), compiled])
def test_warm_functions_follow_a_new_description(way):
    real, calls = native("(Tensor x) -> Tensor", lambda x: x.clamp(max=1e9) * 2)
    function, x = way(lambda x: real(x + 1) + 1), X.float() * 1e12
    for description, clamps in [
        (None, True),
        (lambda x: x * 2, False),  # No trial is large enough to find it wrong.
        (lambda x: x.clamp(max=1e9) * 2, True),
    ]:
        if description:
            opt_fuse.describe_op(real, description)
        for _ in range(2):
            function(X.float())
        calls.clear()
        assert (function(x).max() < 3e9) == clamps and bool(calls) == (description is None)


def test_a_description_is_checked_for_each_number_and_in_a_capture():
    operator, _ = times()
    opt_fuse.describe_op(operator, lambda x, n: x * 3)
    assert torch.equal(opt_fuse.capture(lambda x: operator(x, 3), X).run(X), X * 3)
    with pytest.raises(opt_fuse.CaptureError, match="differs from the operator"):
        opt_fuse.capture(lambda x: operator(x, 4), X)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_description_that_cannot_be_checked_says_so(device):
    operator, _ = native("(Tensor x, int n) -> Tensor", torch.mul, key="XPU")
    opt_fuse.describe_op(operator, torch.mul)
    with pytest.warns(UserWarning, match=f"unchecked, since the operator does not run on {device}"):
        program = opt_fuse.capture(lambda x: operator(x, 3), X.to(device))
    assert "described." not in str(program)


def test_an_operator_with_one_implementation_for_every_device_is_looked_into():
    _library.define("everywhere(Tensor x) -> Tensor")
    _library.impl("everywhere", scale, "CompositeExplicitAutograd")
    program = opt_fuse.capture(lambda x: scale(torch.ops.described.everywhere(x)), X)
    assert program.launch_count == 2 and torch.equal(program.run(X), X * 4)


def test_a_description_may_call_the_operator_itself():
    operator, _ = times()
    opt_fuse.describe_op(operator, lambda x, n: scale(x, n) if n == 2 else operator(x, n))
    function = decorated(lambda x: scale(operator(operator(x, 5), 2)))
    assert all(torch.equal(function(x), x * 20) for x in (X, Y, X))


def test_without_a_description_the_remarks_name_the_operator_and_the_remedy():
    operator, _ = times()

    def function(x):
        return scale(operator(scale(x), 3))

    remarks = map(str, opt_fuse.capture(function, X).optimize().remarks)
    for texts in (remarks, opt_fuse.explain(function, X).left_to_torch):
        assert any(f"torch.ops.{operator}" in each and "describe_op" in each for each in texts)


@pytest.mark.parametrize(
    ("operator", "function", "message"),
    [
        (torch.relu, abs, "takes an operator"),
        (torch.ops.aten.add, abs, "name one of them"),
        (torch.ops.aten.relu.default, abs, "torch's own"),
        (times()[0], 3, "must be a function"),
    ],
)
def test_bad_arguments(operator, function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        opt_fuse.describe_op(operator, function)

"""`pure=True`: only the arguments are compared, and all of them are."""

import collections
import dataclasses
import fractions
import functools
import types

import numpy as np
import pytest
import torch

import opt_fuse
from launch_kernels import chain, integers, scale, subtract

fuse = functools.partial(opt_fuse.fuse, fusion="always", strict=True, pure=True)
pytestmark = pytest.mark.filterwarnings("ignore::opt_fuse.HostTimeWarning")
X, Y = integers(8), integers(8, seed=1)


class Table(dict):
    def __init__(self, value):
        self.value = value


@dataclasses.dataclass(slots=True)
class Slotted:
    value: int


def tagged(value):
    tensor = torch.zeros(1)
    tensor.value = value
    return tensor


def module(value):
    made = torch.nn.Linear(1, 1).requires_grad_(False)
    made.value = value
    return made


ARGUMENTS = {
    "number": (int, int),
    "text": (str, int),
    "list": (lambda n: [0, [n]], lambda given: given[1][0]),
    "set": (lambda n: {n}, max),
    "UserDict": (lambda n: collections.UserDict(key=n), lambda given: given["key"]),
    "Fraction": (fractions.Fraction, int),
    "dict with attributes": (Table, lambda given: given.value),
    "slots": (Slotted, lambda given: given.value),
    "namespace": (lambda n: types.SimpleNamespace(value=n), lambda given: given.value),
    "tensor with attributes": (tagged, lambda given: given.value),
    "module": (module, lambda given: given.value),
    "method": (lambda n: Slotted(n).__repr__, lambda given: int(given()[-2])),
    "function": (lambda n: lambda: n, lambda given: given()),
    "array": (lambda n: np.array([n]), lambda given: int(given[0])),
    "deque": (lambda n: collections.deque([n]), lambda given: given[0]),
    "partial": (lambda n: functools.partial(int, n), lambda given: given()),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_another_argument_gives_its_own_result(name):
    make, read = ARGUMENTS[name]
    function = fuse(lambda x, given: scale(x, read(given)))
    for value in (2, 3, 2):
        assert torch.equal(function(X, given=make(value)), X * value)
    assert function.cache_info() == (2, 2, 0)


def test_its_python_runs_once_for_each_signature():
    calls = []

    @fuse
    def function(x, y):
        calls.append(1)
        return {"all": [chain(x, y), x, x[2:]], "count": len(x)}

    for x, y in [(X, Y), (Y, X), (X[:4], Y[:4]), (X, Y)]:
        result = function(x, y)
        first, same, view = result["all"]
        assert torch.equal(first, x * 2 - y) and same is x and result["count"] == len(x)
        assert view.data_ptr() == x[2:].data_ptr() and torch.equal(view, x[2:])
    assert len(calls) == 2


def test_aliasing_and_a_tensor_from_the_closure():
    weight = Y.clone()

    @fuse
    def function(x, out):
        return subtract(scale(x, out=out), weight)

    assert torch.equal(function(X, torch.empty_like(X)), X * 2 - Y)
    weight += 1
    assert torch.equal(function(X, torch.empty_like(X)), X * 2 - Y - 1)
    assert not function(X, weight).any()


def test_a_function_that_changes_its_argument_is_not_replayed():
    @fuse
    def function(x, state):
        state.value += 1
        return scale(x, state.value)

    for _ in range(4):
        state = Slotted(2)
        assert torch.equal(function(X, state), X * 3) and state.value == 3


def test_the_choice_of_attention_is_part_of_a_signature():
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def function(q):
        return scale(torch.nn.functional.scaled_dot_product_attention(q, q, q).reshape(-1))

    # The math back end is plain operators, whose sums would be reordered if they merged.
    fused = fuse(function, fusion="never")
    q = torch.randn(1, 1, 8, 16, generator=torch.Generator().manual_seed(0))
    for choice in (SDPBackend.FLASH_ATTENTION, SDPBackend.MATH):
        with sdpa_kernel(choice), opt_fuse.evaluate_launches():
            assert torch.equal(fused(q), function(q))
    assert fused.cache_info().traces == 2


def test_a_first_argument_that_is_also_in_the_closure():
    function = fuse(lambda x: chain(x, Y))
    assert all(torch.equal(function(x), x * 2 - Y) for x in (Y, X, Y))


def test_a_lazy_negation_is_not_taken_for_its_memory():
    function, z = fuse(lambda x: scale(x + 0), strict=False), torch.complex(X.float(), Y.float())
    assert torch.equal(function(z.imag), Y * 2.0)
    with pytest.warns(opt_fuse.FallbackWarning):
        assert torch.equal(function(z.conj().imag), Y * -2.0)

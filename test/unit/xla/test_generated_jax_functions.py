"""Generated functions of exact ops, against eager JAX. They try the importer's grouping."""

import random

import numpy as np
import pytest
from jax import lax
from jax import numpy as jnp

import opt_fuse.jax
from qwix_functions import assert_same_bits, normal


def _codes(x):
    return jnp.round(x).astype(jnp.int8)


def _dot(x, y):
    product = lax.dot_general(_codes(x), _codes(y), (([1], [1]), ([], [])), None, jnp.int32)
    return (product % 64).astype(x.dtype)


def _like(x, y):
    return jnp.resize(y, x.shape) if y.size == x.size else y.max()


# Each takes two matrices, and gives one.
STEPS = [
    lambda x, y: x + _like(x, y),
    lambda x, y: jnp.maximum(x, _like(x, y)),
    lambda x, y: jnp.where(x > _like(x, y), x * 0.75, -x),
    lambda x, _: x / (abs(x).max(1, keepdims=True) + 1) * 9,
    lambda x, _: x - x.min(0),
    lambda x, _: x.max(1)[:, None],
    lambda x, _: (x > 0).sum(0, keepdims=True).astype(x.dtype),
    lambda x, _: jnp.round(x).astype(jnp.int4).astype(x.dtype),
    lambda x, _: x.astype(jnp.float32).T.astype(x.dtype),
    lambda x, _: x.reshape(x.shape[::-1]),
    lambda x, _: x[::-1, x.shape[1] // 3 :],
    lambda x, _: jnp.concatenate([x, x * 2], 1)[:, ::2],
    lambda x, _: jnp.repeat(x, 2, 0)[:9],
    lambda x, _: jnp.sort(x),
    lambda x, y: _dot(x, y if y.shape[1] == x.shape[1] else x + 1),
]


def generated(seed):
    def function(*arguments):
        choose, values = random.Random(seed), list(arguments)
        for _ in range(choose.randint(3, 12)):
            values.append(choose.choice(STEPS)(choose.choice(values[-3:]), choose.choice(values)))
        dtype = choose.choice([jnp.int4, jnp.bool_, np.float32])
        return values[-1], choose.choice(values), choose.choice(values).astype(dtype)

    return function


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 60))]
)
def test_every_policy_gives_eager_s_bits(seed):
    function, arguments = generated(seed), (normal(6, 10) * 4, normal(6, 10, seed=1) * 4)
    expected = function(*arguments)
    for fusion in ("never", "always"):
        assert_same_bits(opt_fuse.jax.fuse(function, fusion=fusion)(*arguments), expected)

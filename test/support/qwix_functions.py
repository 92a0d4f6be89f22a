"""Real Qwix functions, each with seeded arguments, for the tests and the benchmark."""

import jax
import numpy as np
import qwix
from jax import numpy as jnp

GROUP = 128


def quantize_groups(x):
    return qwix.quantize(x, jnp.int8, channelwise_axes=[0, 1], tiled_axes={2: GROUP})


def _layer(qtype, **how):
    def layer(x, w):
        return qwix.dot(qwix.quantize(x, qtype, channelwise_axes=[0], **how) if qtype else x, w)

    return layer


# The function, the type of its weights, and how they are quantized.
LAYERS = {
    "w8a8": (_layer(jnp.int8), jnp.int8, {}),
    "w4a8": (_layer(jnp.int8), jnp.int4, {}),
    "w4a16": (_layer(None), jnp.int4, {}),
    "minmax": (_layer(jnp.int8, calibration_method="minmax"), jnp.int8, {}),
    "fp8": (_layer(jnp.float8_e4m3fn), jnp.float8_e4m3fn, {}),
    "groups": (_layer(jnp.int8, tiled_axes={1: GROUP}), jnp.int8, {"tiled_axes": {0: GROUP}}),
}
EXACT = ("w8a8", "w4a8", "minmax")


def normal(*shape, seed=0, dtype=jnp.bfloat16):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape).astype(dtype))


def activations(*shape, seed=0):
    """Rows of many magnitudes. Where there are several, the last is all zero."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(shape) * np.exp(rng.uniform(-3, 3, (*shape[:-1], 1)))
    if shape[-2] > 1:
        x[..., -1, :] = 0
    return jnp.asarray(x.astype(jnp.bfloat16))


def _quantize_weights(name, w):
    _, qtype, how = LAYERS[name]
    return qwix.quantize(w, qtype, channelwise_axes=[1], **how)


def layer_case(name, m, k, n):
    weights = jax.jit(lambda w: _quantize_weights(name, w))(normal(k, n, seed=1))
    return LAYERS[name][0], (activations(m, k), weights)


def abstract_layer_case(name, m, k, n):
    x, w = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((m, k), (k, n)))
    return LAYERS[name][0], (x, jax.eval_shape(lambda w: _quantize_weights(name, w), w))


def assert_same_bits(actual, expected):
    """For any two pytrees. As in the numerics contract, NaNs are alike, and so are zeros."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        with np.errstate(invalid="ignore"):  # Signalling NaNs.
            np.testing.assert_array_equal(
                *(np.asarray(a).astype(np.float64) for a in (got, wanted))
            )


def assert_close(actual, expected, steps=2):
    """Within a few bf16 steps of each row's largest value, as sums in another order are."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    got, wanted = (np.asarray(array).astype(np.float64) for array in (actual, expected))
    limit = steps * 2.0**-8 * np.abs(wanted).max(axis=-1, keepdims=True)
    assert (np.abs(got - wanted) <= limit).all(), np.abs(got - wanted).max()

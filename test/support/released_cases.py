"""What the files in test/released compute, and how a release's interface is written down."""

import enum
import inspect

import ml_dtypes
import numpy as np

M, N, K = 3, 32, 256


def layer_inputs():
    """Activations, int8 weights and their scales. No generator, whose stream might change."""
    x = (np.arange(M * K).reshape(M, K) * 37 % 101 - 50) * np.array([[0.013], [1], [77]])
    w = np.arange(N * K).reshape(N, K) * 53 % 255 - 127
    return x.astype(ml_dtypes.bfloat16), w.astype(np.int8), np.arange(1, N + 1, dtype="f4") / 512


def jax_layer(x, w, w_scale):
    from jax import numpy as jnp

    codes = jnp.clip(jnp.round(x), -127, 127).astype(jnp.int8)
    return jnp.dot(codes, w.T, preferred_element_type=jnp.int32).astype(jnp.float32) * w_scale


def parameters_of(value):
    """The names of a callable's parameters, with `=` after those that may be left out, or `-`."""
    if isinstance(value, enum.EnumType):  # Its signature is Python's, and changes with Python.
        return ["-"]
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return ["-"]
    starred = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    return [
        each.name + "=" * (each.default is not each.empty)
        for each in parameters
        if not each.name.startswith("_") and each.kind not in starred
    ]


def interface_of(module, name):
    """A line for a name, and one for each member that it has if it is a class of ours."""
    value = getattr(module, name)
    yield " ".join([name, *parameters_of(value)])
    if inspect.isclass(value) and value.__module__.startswith("opt_fuse"):
        for member in (each for each in vars(value) if not each.startswith("_")):
            yield " ".join([f"{name}.{member}", *parameters_of(getattr(value, member))])

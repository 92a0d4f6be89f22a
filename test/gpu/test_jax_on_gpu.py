"""XLA launches fused kernels on a real GPU. Eager JAX on the CPU is the oracle.

A rehearsal builds the handler too, but XLA's CPU backend then runs the kernels on the evaluator.
"""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the GPU.
jax = pytest.importorskip("jax")
jnp = jax.numpy


@pytest.fixture(scope="module")
def fuse(tmp_path_factory):
    if jax.default_backend() != "gpu" and not os.environ.get("OPT_FUSE_REHEARSE"):
        pytest.skip("JAX has no GPU: there is none, or its plugin is not installed")
    import opt_fuse.jax
    import xla_gpu
    from opt_fuse.runtime.jax.registration import LIBRARY_VARIABLE, library_path, open_library

    with pytest.MonkeyPatch.context() as patch:
        if not library_path().is_file():
            if not shutil.which("cmake"):
                pytest.skip("building the XLA handler needs CMake")
            # Another compiler's warnings are no reason to lose these tests.
            built = xla_gpu.build_handler(tmp_path_factory.mktemp("handler"), "-Wno-error")
            patch.setenv(LIBRARY_VARIABLE, str(built))
        open_library(library_path())
        yield lambda function: opt_fuse.jax.fuse(function, fusion="always")


def layer(x, codes, scales):
    """What Qwix computes for w8a8 and w4a8, for a machine that does not have it."""
    scale = jnp.abs(x).max(1, keepdims=True) / 127.5
    quantized = jnp.round(x / jnp.where(scale < 1e-19, 1, scale)).astype(jnp.int8)
    product = jax.lax.dot(quantized, codes, preferred_element_type=jnp.int32)
    return product.astype(x.dtype) * scale * scales


def arguments(m, k, n, dtype=jnp.int8):
    random, limits = np.random.default_rng(0), jnp.iinfo(dtype)
    x = random.standard_normal((m, k)).astype(jnp.bfloat16)
    codes = random.integers(limits.min, limits.max + 1, (k, n)).astype(dtype)
    return x, codes, random.uniform(0.5, 1, (1, n)).astype(jnp.bfloat16)


def on_the_cpu(function, *arrays):
    cpu = jax.devices("cpu")[0]
    with jax.default_device(cpu):
        return function(*jax.device_put(arrays, cpu))


def assert_equal(actual, expected):
    for pair in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(*(np.asarray(each).astype(np.float64) for each in pair))


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.int4])
@pytest.mark.parametrize("shape", [(1, 1024, 512), (37, 203, 101), (256, 512, 512)])
def test_a_layer_has_the_cpu_s_bits(fuse, shape, dtype):
    arrays = arguments(*shape, dtype)
    assert_equal(fuse(layer)(*arrays), on_the_cpu(layer, *arrays))


@pytest.mark.filterwarnings("error::UserWarning")
def test_every_bf16_converts_as_on_the_cpu(fuse):
    def convert(x):
        codes = [jnp.round(x).astype(dtype) for dtype in (jnp.int4, jnp.int8, jnp.int32)]
        return [*codes, x.astype(jnp.uint8), x.astype(jnp.float8_e4m3fn), x.astype(jnp.float8_e5m2)]

    x = np.arange(1 << 16, dtype=np.uint16).view(jnp.bfloat16)
    assert_equal(fuse(convert)(x), on_the_cpu(convert, x))


def test_replays_of_a_command_buffer_from_several_threads(fuse):
    x, *weights = arguments(4, 256, 256)
    fused = fuse(layer)
    options = {
        "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL",
        "xla_gpu_graph_min_graph_size": 1,
    }
    twice = jax.jit(lambda x, *w: fused(fused(x, *w), *w), compiler_options=options)
    inputs = [np.roll(x, shift, 1) for shift in range(8)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda x: twice(x, *weights), inputs))
    for given, result in zip(inputs, results, strict=True):
        assert_equal(result, on_the_cpu(lambda x, *w: layer(layer(x, *w), *w), given, *weights))


def test_columns_over_every_gpu(fuse):
    mesh, columns = jax.sharding.Mesh(np.array(jax.devices()), ["model"]), jax.P(None, "model")
    arrays = arguments(8, 256, 64 * mesh.size)
    specs = {"in_specs": (jax.P(), columns, columns), "out_specs": columns}
    spread = jax.jit(jax.shard_map(fuse(layer), mesh=mesh, **specs))
    assert_equal(spread(*arrays), on_the_cpu(layer, *arrays))


@pytest.mark.parametrize("name", ["w8a8", "w4a8", "w4a16", "minmax", "fp8", "groups"])
def test_real_qwix_layers(fuse, name):
    pytest.importorskip("qwix")
    import qwix_functions

    function, arrays = qwix_functions.layer_case(name, 37, 384, 101)
    check = assert_equal if name in qwix_functions.EXACT else qwix_functions.assert_close
    check(fuse(function)(*arrays), on_the_cpu(function, *arrays))

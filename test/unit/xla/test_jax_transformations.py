"""A fused function under JAX's transformations, and beside the parts that XLA keeps."""

import inspect
import subprocess
import sys

import jax
import numpy as np
import pytest
import qwix
from jax import lax
from jax import numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import opt_fuse
import opt_fuse.jax
from qwix_functions import activations, assert_close, assert_same_bits, layer_case, normal

LAYER, (X, W) = layer_case("w8a8", 8, 64, 64)


def always(function):
    return opt_fuse.jax.fuse(function, fusion="always")


FUSED = always(LAYER)


def launches(function, *arguments):
    text = jax.jit(function).lower(*arguments).as_text()
    assert "stablehlo.dot_general" not in text
    return text.count("custom_call @opt_fuse_evaluate")


def test_jit_and_eager_calls_run_the_kernel():
    expected = LAYER(X, W)
    assert launches(FUSED, X, W) == 1
    assert_same_bits(jax.jit(FUSED)(X, W), expected)
    with jax.disable_jit():
        assert_same_bits(FUSED(X, W), expected)


def test_keywords_static_leaves_and_closures():
    @opt_fuse.jax.fuse(fusion="always")
    def layer(inputs, *, activation, gain):
        return {"y": getattr(jax.nn, activation)(LAYER(inputs["x"], W)) * gain, "x": inputs["x"]}

    result = layer({"x": X}, activation="relu", gain=0.5)
    assert_same_bits(result, {"y": jax.nn.relu(LAYER(X, W)) * 0.5, "x": X})


def test_a_batch_is_still_one_launch():
    xs = activations(3, 8, 64)
    batched = jax.vmap(FUSED, in_axes=(1, None))
    assert launches(batched, xs, W) == 1
    assert_same_bits(batched(xs, W), jnp.stack([LAYER(xs[:, n], W) for n in range(8)]))


def stacked_weights():
    return qwix.quantize(normal(3, 64, 64), jnp.int8, channelwise_axes=[0, 2])


def test_a_batch_of_weights():
    weights = stacked_weights()
    batched = jax.vmap(FUSED, in_axes=(None, 0))
    assert launches(batched, X, weights) == 1
    assert_same_bits(batched(X, weights), jnp.stack([LAYER(X, weights[n]) for n in range(3)]))


def test_scan_inside_and_outside():
    def stack(layer):
        return lambda x, weights: lax.scan(lambda x, w: (layer(x, w), None), x, weights)[0]

    weights, expected = stacked_weights(), X
    for n in range(3):
        expected = LAYER(expected, weights[n])
    for function in (stack(FUSED), always(stack(LAYER))):
        assert launches(function, X, weights) == 1
        assert_same_bits(function(X, weights), expected)


def test_the_gradient_is_the_original_s():
    @jax.custom_vjp
    def straight_through(x):
        return jnp.round(x * 4) / 4

    straight_through.defvjp(lambda x: (straight_through(x), None), lambda _, g: (g,))

    def layer(x, w, codes):
        return jnp.tanh(straight_through(x) @ w) * codes, codes + 1

    def loss(function):
        return lambda x, w: (function(x, w, jnp.int32(2))[0] ** 2).sum()

    x, w = normal(8, 32, dtype=np.float32), normal(32, 16, dtype=np.float32) / 8
    for actual, expected in zip(
        jax.grad(loss(always(layer)), (0, 1))(x, w),
        jax.grad(loss(layer), (0, 1))(x, w),
        strict=True,
    ):
        assert np.abs(expected).min() > 0
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)


def test_a_linear_function_transposes():
    x = normal(4, 8, dtype=np.float32)
    (result,) = jax.linear_transpose(always(lambda x: (x * 3).sum(0)), x)(x[0])
    assert_same_bits(result, jnp.stack(4 * [x[0] * 3]))


def test_export_round_trips_for_all_three_platforms():
    function = jax.jit(lambda x: FUSED(x, W))
    exported = jax.export.export(function, platforms=["cpu", "cuda", "rocm"])(X)
    loaded = jax.export.deserialize(exported.serialize())
    for text in ('target = "sm_90"', 'target = "gfx942"', "opt_fuse_evaluate"):
        assert text in loaded.mlir_module()
    assert_same_bits(loaded.call(X), LAYER(X, W))


def test_symbolic_shapes_stay_with_xla():
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 64"), jnp.float32)
    exported = jax.export.export(jax.jit(always(lambda x: abs(x).max(1))))(spec)
    x = X.astype(jnp.float32)
    assert_same_bits(exported.call(x), abs(x).max(1))


def sharded(function, x_spec, w_spec, out_spec):
    mesh = Mesh(np.array(jax.devices()), ["model"])
    assert mesh.size == 8
    return jax.shard_map(function, mesh=mesh, in_specs=(x_spec, w_spec), out_specs=out_spec)


def test_a_column_parallel_layer():
    columns = P(None, "model")
    for layer in (
        sharded(FUSED, P(), columns, columns),
        always(sharded(LAYER, P(), columns, columns)),
    ):
        assert launches(layer, X, W) == 1
        assert_same_bits(jax.jit(layer)(X, W), LAYER(X, W))


def test_a_row_parallel_layer():
    def summed(layer):
        return lambda x, w: lax.psum(layer(x, w).astype(jnp.float32), "model").astype(x.dtype)

    x = activations(8, 512)
    w = qwix.quantize(normal(512, 64), jnp.int8, channelwise_axes=[1], tiled_axes={0: 64})
    parts = [
        LAYER(
            x[:, n * 64 : n * 64 + 64],
            qwix.QArray(w.qvalue[n * 64 : n * 64 + 64], w.scale[n, None]),
        )
        for n in range(8)
    ]
    expected = sum(part.astype(jnp.float32) for part in parts).astype(x.dtype)
    for function in (summed(FUSED), always(summed(LAYER))):
        layer = sharded(function, P(None, "model"), P("model"), P())
        assert launches(layer, x, w) == 1
        assert_close(jax.jit(layer)(x, w), expected, steps=1)


def test_under_a_mesh_with_explicit_axes():
    with jax.set_mesh(jax.make_mesh((8,), ("data",))):
        x = jax.device_put(X, P("data"))
        by_rows = jax.shard_map(always(lambda x: x.max(1)), out_specs=P("data"))
        assert launches(by_rows, x) == 1
        assert_same_bits(by_rows(x), np.asarray(X).max(1))
        with pytest.warns(opt_fuse.jax.FusionWarning, match="shard_map"):
            assert_same_bits(always(lambda x: x.max(1))(x), np.asarray(X).max(1))
        assert launches(always(lambda x: x.max(1)), jax.device_put(X, P())) == 1


def test_what_cannot_be_imported_stays_with_xla_and_says_where():
    def model(x, w, rows, key):
        hidden = LAYER(x[rows], w)
        ordered, line = jnp.sort(hidden), inspect.currentframe().f_lineno
        lines.append(line)
        return LAYER(ordered, w), jax.random.bits(key, (4,)), jax.random.fold_in(key, 1)

    lines, arguments = [], (X, W, jnp.array([3, -1, 0, 3]), jax.random.key(0))
    fused = opt_fuse.jax.fuse(model)
    actual, expected = fused(*arguments), model(*arguments)
    assert_same_bits(actual[:2], expected[:2])
    assert actual[2] == expected[2]
    (remark,) = (each for each in fused.program(*arguments).remarks if "'sort'" in each.message)
    assert (remark.name, remark.where.file, remark.where.line) == (
        "stays-with-xla",
        __file__,
        lines[0],
    )
    assert launches(fused, *arguments) == fused.program(*arguments).launch_count == 2


def test_effects_happen_once_and_in_order():
    seen = []

    def noisy(x):
        for name, value in (("before", x), ("after", x.max(1))):
            jax.debug.callback(
                lambda v, name=name: seen.append((name, v.shape)), value, ordered=True
            )
        return x + 1

    assert_same_bits(always(noisy)(X), X + 1)
    jax.effects_barrier()
    assert seen == [("before", (8, 64)), ("after", (8,))]


def test_an_op_that_the_importer_refuses_runs_from_its_text():
    def wide(a, b):
        return abs(a) @ b + 1

    a, b = np.arange(-6, 6, dtype=np.int32).reshape(3, 4) * 999, np.ones((4, 2), np.int32)
    fused = always(wide)
    program = opt_fuse.parse(str(fused.program(a, b)))
    assert "do not fit in int8" in str(fused.program(a, b).remarks[0])
    for result in (fused(a, b), opt_fuse.jax.call(program)(a, b), program.run(a, b)):
        np.testing.assert_array_equal(result, wide(a, b))


def test_bad_options_fail_at_once():
    with pytest.raises(ValueError, match="fusion must be one of"):
        opt_fuse.jax.fuse(LAYER, fusion="sometimes")
    with pytest.raises(ValueError, match="unknown target"):
        opt_fuse.jax.fuse(LAYER, target="tpu")


def test_importing_us_before_jax_leaves_its_sharding_dialect_whole():
    code = "import opt_fuse.dialects_ext.bindings; from jaxlib.mlir.dialects.sdy import MeshAttr"
    subprocess.run([sys.executable, "-c", f"{code}, TensorShardingPerValueAttr"], check=True)

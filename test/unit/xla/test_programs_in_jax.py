"""`opt_fuse.jax.call`, and whole functions launched by XLA through the real handler."""

import contextlib
import math
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from jax import numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import large_layers
import opt_fuse
import opt_fuse.jax
from dependent_kernels import shift
from opt_fuse.runtime.emulation import Stream, assembly_of
from opt_fuse.runtime.emulator import read_kernel
from opt_fuse.runtime.host_evaluator import bytes_at
from qwix_functions import activations, assert_same_bits, layer_case, quantize_groups

TARGETS = {"cuda": "h100", "rocm": "mi300x"}
X = np.arange(24, dtype=np.float32).reshape(4, 6)


@triton.jit
def scale_add(x, y, count, scale, step, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    old = tl.load(y + i, i < count)
    tl.store(y + i, old + scale * tl.load(x + i * step, i < count), i < count)


@triton.jit
def copy_by_descriptor(x, y):
    source = tl.make_tensor_descriptor(x, [16, 16], [16, 1], [16, 16])
    lanes = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)
    tl.store(y + lanes + 256 * tl.program_id(0), source.load([0, 0]))


def add_into(x, y, scale=-1.5):
    scale_add[(1,)](x, y, y.numel(), scale, x.stride(-1), 32)


def views_and_a_fill(x):
    y = torch.zeros(3, 6)
    add_into(x[1], y[2])
    add_into(x[:, 3], y[0, 1:5])
    return y.t(), y[:, ::2]


def captured(function, *arrays, target="h100"):
    return opt_fuse.capture(function, *map(torch.from_numpy, arrays), target=target)


def expected_views():
    y = np.zeros((3, 6), np.float32)
    y[2], y[0, 1:5] = -1.5 * X[1], -1.5 * X[:, 3]
    return y.T, y[:, ::2]


def test_views_fills_and_partial_writes():
    assert_same_bits(opt_fuse.jax.call(captured(views_and_a_fill, X))(X), expected_views())


def test_an_argument_written_in_place_is_returned_and_not_changed():
    function, y = opt_fuse.jax.call(captured(add_into, X, X + 1)), jnp.ones((4, 6))
    assert_same_bits(function(X, y), 1 - 1.5 * X)
    assert (y == 1).all()


@pytest.mark.parametrize("given", [X.T, X[:, ::2]], ids=["transposed", "with gaps"])
def test_a_strided_argument_is_given_by_its_values(given):
    def first_column(x):
        y = torch.zeros(x.shape[0])
        add_into(x[:, 1], y)
        return y

    assert_same_bits(opt_fuse.jax.call(captured(first_column, given))(given), -1.5 * given[:, 1])


def test_torch_operators_and_closed_over_tensors():
    bias = torch.arange(6.0)

    def flipped(x):
        y = x[0].flip(0)
        add_into(bias, y)
        return y

    with pytest.warns(UserWarning, match="aten.flip.* runs in torch on the host"):
        result = opt_fuse.jax.call(captured(flipped, X))(X)
    assert_same_bits(result, X[0, ::-1] - 1.5 * bias.numpy())


def test_a_scalar_keeps_the_sign_of_zero():
    x, y = X + 1, np.full_like(X, -0.0)
    function = opt_fuse.jax.call(captured(lambda x, y: add_into(x, y, -0.0), x, y))
    assert np.signbit(function(x, y)).all()


def test_vmap_and_shard_map_over_a_program():
    function = opt_fuse.jax.call(captured(add_into, X, X + 1))
    xs = np.stack([X * n for n in range(8)])
    assert_same_bits(jax.vmap(function, in_axes=(0, None))(xs, X), X - 1.5 * xs)
    mesh = Mesh(np.array(jax.devices()), ["data"])
    spread = jax.shard_map(function, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"))
    assert_same_bits(jax.jit(spread)(xs.reshape(32, 6), X), (X - 1.5 * xs).reshape(32, 6))


def test_clear_errors():
    function = opt_fuse.jax.call(captured(add_into, X, X + 1))
    with pytest.raises(opt_fuse.ArgumentError, match=r"argument 1 is float32\[6, 4\], but"):
        function(X, X.T)
    with pytest.raises(opt_fuse.ArgumentError, match="takes 2 arrays, not 1"):
        function(X)
    with pytest.raises(opt_fuse.jax.UnsupportedInJax, match="no derivative"):
        jax.grad(lambda x: function(x, X).sum())(X)
    with pytest.raises(opt_fuse.jax.UnsupportedInJax, match="share memory"):
        opt_fuse.jax.call(captured(add_into, X[0], X[0, 3:]))


def test_a_fault_that_the_evaluator_finds_is_an_xla_error():
    def past_the_end(x, y):
        scale_add[(1,)](x, y, 32, 1.0, 1, 32)

    overrun = captured(past_the_end, X, X + 1)
    with pytest.raises(Exception, match="opt-fuse: (OutOfBounds|PoisonError)"):
        np.asarray(opt_fuse.jax.call(overrun)(X, X))


def test_every_kind_of_file_that_jax_exports(tmp_path):
    x = activations(1, 3, 256)
    function = jax.jit(lambda x: jax.tree.leaves(quantize_groups(x)))
    exported = jax.export.export(function)(x)
    files = [exported.mlir_module().encode(), exported.mlir_module_serialized, exported.serialize()]
    for contents in files:
        (tmp_path / "exported").write_bytes(contents)
        program = opt_fuse.load(tmp_path / "exported")
        assert program.optimize().launch_count == 1
    assert_same_bits(list(opt_fuse.jax.call(program)(x)), jax.tree.leaves(quantize_groups(x)))


@contextlib.contextmanager
def emulating(gpu, program):
    """Have the stand-in driver run each binary on the parameters that it is really given."""
    host, stream = program.host, Stream()
    pending = list(zip(host.launches, program.compile(), strict=True))
    scratch = []

    def run(launched, parameter):
        launch, compiled = pending.pop(0)
        assert (launched.image, launched.grid) == (compiled.kernel.kernel, launch.grid)
        assert launched.threads == launch.options["num_warps"] * compiled.gpu.arch.warp_size
        assert launched.shared_bytes == compiled.shared_bytes
        sizes = read_kernel(assembly_of(compiled.kernel)).parameter_sizes
        parameters = [parameter(n, size) for n, size in enumerate(sizes)]
        words = [int.from_bytes(each, "little") for each in parameters]
        buffers = [
            bytes_at(word - view.offset, view.storage.bytes)
            for word, value in zip(words, launch.operands, strict=False)
            if (view := host.view(value))
        ]
        scratch.append(words[-2:])
        each_program = getattr(compiled.kernel.metadata, "global_scratch_size", 0)
        buffers.append(bytes_at(words[-2], each_program * math.prod(launched.grid)))
        stream.launch(compiled.kernel, launched.grid, parameters, buffers)

    with ThreadPoolExecutor(1) as worker:
        worker.submit(print).result()  # Start it here, where subnormals are not flushed.
        gpu.kernel = lambda *arguments: worker.submit(run, *arguments).result()
        yield scratch
    assert not pending


def run_as_lowered_for(platform, function, *arguments):
    anywhere = [jax.export.DisabledSafetyCheck.platform()]
    export = jax.export.export(jax.jit(function), platforms=[platform], disabled_checks=anywhere)
    return jax.block_until_ready(export(*arguments).call(*arguments))


def test_a_qwix_layer_from_xla_to_the_driver(gpu):
    function, (x, w) = layer_case("w4a8", 5, 128, 64)
    fused = opt_fuse.jax.fuse(function, target=TARGETS[gpu.platform], fusion="always")
    with emulating(gpu, fused.program(x, w)) as scratch:
        result = run_as_lowered_for(gpu.platform, fused, x, w)
    assert_same_bits(result, function(x, w))
    assert scratch == [[0, 0]]
    assert [each.dependent for each in gpu.launches] == [gpu.platform == "cuda"]


@pytest.mark.parametrize("style", ["waits", "loads-bias-first", "triggers-first", "never-waits"])
def test_an_authors_launch_is_dependent_only_if_it_waits_first(style):
    x = np.arange(128, dtype=np.int32)
    program = captured(lambda x, bias: shift(x, bias, style), x, x.copy())
    text = jax.jit(opt_fuse.jax.call(program)).trace(x, x).lower(lowering_platforms=("cuda",))
    assert f"dependent = {style == 'waits':d}" in text.as_text()


def test_a_program_for_one_vendor_lowers_for_the_other():
    x = activations(1, 3, 1024)
    program = opt_fuse.jax.fuse(quantize_groups, target="h100").program(x)
    assert "inline_asm" in str(program)
    traced = jax.jit(opt_fuse.jax.call(program)).trace(x)
    assert 'target = "gfx942"' in traced.lower(lowering_platforms=("rocm",)).as_text()


def test_scalars_and_offsets_from_xla_to_the_driver(gpu):
    program = captured(views_and_a_fill, X, target=TARGETS[gpu.platform])
    with emulating(gpu, program):
        result = run_as_lowered_for(gpu.platform, opt_fuse.jax.call(program), X)
    assert_same_bits(result, expected_views())


@pytest.mark.parametrize("gpu", ["cuda"], indirect=True)
def test_persistent_programs_with_descriptors_from_xla_to_the_driver(gpu):
    x, w = large_layers.operands("int8", 150, 136, 256, "h100")
    tile = "64x64x128:persistent=1:descriptor_loads=1:descriptor_stores=1"
    program = large_layers.emitted(large_layers.product("int8"), (x, w), "h100", tile)
    with emulating(gpu, program) as scratch:
        result = run_as_lowered_for("cuda", opt_fuse.jax.call(program), x[0].numpy(), w[0].numpy())
    assert_same_bits(result, large_layers.oracle(x, w).numpy())
    assert scratch[0][0] != 0


@pytest.mark.parametrize("gpu", ["cuda"], indirect=True)
def test_xla_allocates_triton_s_scratch_memory(gpu):
    def thrice(x):
        y = torch.empty(3, 16, 16)
        copy_by_descriptor[(3,)](x, y)
        return y

    x = np.arange(256, dtype=np.float32).reshape(16, 16)
    program = captured(thrice, x)
    function = opt_fuse.jax.call(program)
    lowered = jax.jit(function).trace(x).lower(lowering_platforms=("cuda",)).as_text()
    assert "tensor<384xui8>" in lowered, "a 128-byte descriptor for each of three programs"
    with emulating(gpu, program) as scratch:
        assert_same_bits(run_as_lowered_for("cuda", function, x), np.stack([x] * 3))
    assert scratch[0][0] != 0 and scratch[0][1] == 0

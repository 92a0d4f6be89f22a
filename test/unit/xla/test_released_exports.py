"""Modules that JAX exported with the first release's custom calls still run."""

import ctypes
from pathlib import Path

import jax
import numpy as np

import opt_fuse.jax
from released_cases import layer_inputs

FOLDER = Path(__file__).resolve().parents[2] / "released" / "1"


def exported_for(platform):
    opt_fuse.jax.register()
    return jax.export.deserialize(bytearray((FOLDER / f"exported-{platform}.bin").read_bytes()))


def test_an_export_for_the_cpu_gives_its_values():
    x, w, w_scale = layer_inputs()
    codes = np.rint(x.astype(np.float32)).clip(-127, 127).astype(np.int32)
    exported = exported_for("cpu")
    assert exported.mlir_module().count("@opt_fuse_evaluate") == 1
    expected = (codes @ w.astype(np.int32).T).astype(np.float32) * w_scale
    np.testing.assert_array_equal(exported.call(x, w, w_scale), expected)


def test_an_export_for_a_gpu_reaches_the_driver_with_its_binary_and_buffers(gpu):
    inputs, given = layer_inputs(), []

    def kernel(launched, parameter):
        pointers = [int.from_bytes(parameter(n, 8), "little") for n in range(4)]
        given.extend(ctypes.string_at(pointer, 64) for pointer in pointers)

    gpu.kernel = kernel
    jax.block_until_ready(exported_for(gpu.platform).call(*inputs))
    (launched,) = gpu.launches
    assert launched.image.startswith(b"\x7fELF") and launched.function.encode() in launched.image
    assert {each.tobytes()[:64] for each in inputs} <= set(given)

"""What `batch_invariant=True` costs: launches and predicted times. It needs no GPU.

PYTHONPATH=test/support python benchmarks/batch_invariance.py [--target GPU]
"""

from __future__ import annotations

import argparse
import functools

import jax
import torch
from jax import numpy as jnp

import opt_fuse
import opt_fuse.jax
from opt_fuse import kernels
from opt_fuse.kernels import w8a8
from opt_fuse.passes.planning.launch_cost import launch_costs
from opt_fuse.targets.gpus import gpu_named
from qwix_functions import abstract_layer_case

N = K = 4096
SIZES = (1, 16, 256, 4096)


def meta(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def int8_layer(x: torch.Tensor) -> torch.Tensor:
    return w8a8.linear(x, meta(N, K, dtype=torch.int8), meta(N))


def normed_int8_layer(x: torch.Tensor) -> torch.Tensor:
    return int8_layer(kernels.rms_norm(x, meta(K)))


def fp8_layer(x: torch.Tensor) -> torch.Tensor:
    codes, scales = kernels.quantize_fp8_rowwise(x)
    weights = meta(N, K, dtype=codes.dtype), meta(N, dtype=torch.float32)
    return kernels.matmul_fp8_rowwise(codes, scales, *weights)


def normed_bf16_layer(x: jax.Array, w: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    normed = wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6)
    return jnp.einsum("mk,nk->mn", normed.astype(x.dtype), w)


def of_triton(function, m: int, target: str, invariant: bool) -> opt_fuse.Program:
    return opt_fuse.capture(function, meta(m, K), target=target).optimize(batch_invariant=invariant)


def of_jax(name: str | None, m: int, target: str, invariant: bool) -> opt_fuse.Program:
    plain = normed_bf16_layer, [jax.ShapeDtypeStruct((rows, K), jnp.bfloat16) for rows in (m, N)]
    function, arguments = abstract_layer_case(name, m, K, N) if name else plain
    return opt_fuse.jax.fuse(function, target, batch_invariant=invariant).program(*arguments)


CHAINS = {
    "Triton: w8a8": functools.partial(of_triton, int8_layer),
    "Triton: norm, w8a8": functools.partial(of_triton, normed_int8_layer),
    "Triton: fp8": functools.partial(of_triton, fp8_layer),
    "JAX: norm, bf16": functools.partial(of_jax, None),
    **{f"Qwix: {name}": functools.partial(of_jax, name) for name in ("w4a16", "fp8", "groups")},
}


def cost(program: opt_fuse.Program) -> str:
    fitted = program.fitted()
    with fitted.module.context:
        seconds = sum(
            each.seconds for each in launch_costs(fitted.module, gpu_named(fitted.target))
        )
    return f"{fitted.launch_count}, {seconds * 1e6:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", default="h100")
    target = parser.parse_args().target
    print(f"Launches and predicted us on {target} at N = K = {K}: default → batch-invariant\n")
    print("| chain |", " | ".join(f"M = {m}" for m in SIZES), "|")
    print("|---" * (len(SIZES) + 1) + "|")
    for name, build in CHAINS.items():
        cells = (" → ".join(cost(build(m, target, on)) for on in (False, True)) for m in SIZES)
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()

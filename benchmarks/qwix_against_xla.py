"""Kernels and temporary bytes of Qwix functions, under XLA alone and with opt-fuse.

XLA compiles both sides, so this needs its plugin: `pip install 'opt-fuse[jax-cuda]'`. With no GPU
it compiles for an H100, without autotuning. With one, it also times both. Without the plugin it
reports only opt-fuse's side. Run it with `PYTHONPATH=test/support`.
"""

from __future__ import annotations

import argparse
import glob
import importlib.util
import os
import re
import statistics
import time
from pathlib import Path
from typing import Any

if not glob.glob("/dev/nvidia[0-9]*") and not os.path.exists("/dev/kfd"):
    os.environ["JAX_PLATFORMS"] = (
        "cpu"  # The plugin refuses to load unless it is asked for nothing.
    )

import jax
from jax.experimental import topologies

import opt_fuse.jax
import qwix_functions
from opt_fuse.targets.gpus import gpu_named

WIDTH = 4096
# Instructions that only name memory. XLA launches at least one kernel for any other.
FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "while", "opt-barrier"}


def h100_description() -> str:
    """XLA's `GpuTargetConfigProto`, in text form."""
    gpu = gpu_named("h100")
    return f"""
        platform_name: "CUDA"
        dnn_version_info {{ major: 9 minor: 10 }}
        runtime_version {{ major: 12 minor: 8 }}
        device_description_str: "NVIDIA H100 80GB HBM3"
        gpu_device_info {{
          cuda_compute_capability {{ major: 9 minor: 0 }}
          core_count: {gpu.cores}
          clock_rate_ghz: {gpu.clock_ghz}
          memory_bandwidth: {int(gpu.terabytes_per_second * 1e12)}
          l2_cache_size: {int(gpu.l2_mib * 2**20)}
          device_memory_size: {80 * 10**9}
          fpus_per_core: {gpu.arch.vector_lanes}
          threads_per_warp: {gpu.arch.warp_size}
          threads_per_block_limit: 1024
          threads_per_core_limit: {gpu.arch.core_warps * gpu.arch.warp_size}
          registers_per_core_limit: {gpu.arch.core_registers}
          registers_per_block_limit: {gpu.arch.core_registers}
          shared_memory_per_block: 49152
          shared_memory_per_block_optin: {gpu.arch.shared_bytes}
          shared_memory_per_core: {gpu.arch.core_shared_bytes}
          block_dim_limit_x: 2147483647
          block_dim_limit_y: 65535
          block_dim_limit_z: 65535
        }}"""


def find_device() -> Any:
    """The GPU that is present, else a description of one to compile for, else None."""
    if jax.default_backend() == "gpu":
        return jax.devices()[0]
    try:
        described = topologies.get_topology_desc(
            "h100", "cuda", target_config=h100_description(), topology="1x1x1"
        )
    except (RuntimeError, NotImplementedError, ValueError) as error:
        print(f"XLA cannot compile for a GPU here, so its side is left out ({error})")
        return None
    # Triton brings the assembler that XLA looks for.
    triton = Path(importlib.util.find_spec("triton").origin).parent
    os.environ["PATH"] += os.pathsep + str(triton / "backends/nvidia/bin")
    opt_fuse.jax.register("cuda")
    return described.devices[0]


def compile_for(
    device: Any, function: Any, arguments: Any, donated: int | None = None, stored: bool = False
) -> Any:
    """With `stored`, the first argument is as `k_minor` leaves it."""
    place = jax.sharding.SingleDeviceSharding(device)
    specs = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=place), arguments
    )
    specs = (opt_fuse.jax.k_minor(specs[0]), *specs[1:]) if stored else specs
    options = {} if jax.default_backend() == "gpu" else {"xla_gpu_autotune_level": 0}
    return jax.jit(function, donate_argnums=donated).lower(*specs).compile(options)


def kernel_count(compiled: Any) -> int:
    """A loop's body counts once."""
    text, count = compiled.as_text(), 0
    for start in (heads := ["ENTRY "]):
        body = text.split(f"\n{start}")[1].split("\n}")[0]
        heads += [f"{name} " for name in re.findall(r" while\(.*body=(%[\w.-]+)", body)]
        opcodes = re.findall(r"^ +(?:ROOT )?\S+ = .*? ([a-z][a-z-]*)\(", body, re.MULTILINE)
        count += sum(opcode not in FREE for opcode in opcodes)
    return count


def microseconds(compiled: Any, arguments: Any, calls: int = 200) -> float:
    def batch() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = compiled(*arguments)
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / calls * 1e6

    batch()
    return statistics.median(batch() for _ in range(5))


def measure(device: Any, function: Any, arguments: Any) -> str:
    if device is None:
        if not isinstance(function, opt_fuse.jax.FusedFunction):
            return "-"
        program = function.program(*arguments)
        views = [
            program.host.view(op.result) for op in program.host.ops if op.name == "memref.alloc"
        ]
        returned = {program.host.view(result).storage for result in program.host.results}
        temporary = sum(view.storage.bytes for view in views if view.storage not in returned)
        return f"{program.launch_count}, {temporary:,}"
    compiled = compile_for(device, function, arguments)
    cell = f"{kernel_count(compiled)}, {compiled.memory_analysis().temp_size_in_bytes:,}"
    if jax.default_backend() == "gpu":
        cell += f", {microseconds(compiled, arguments):.1f} µs"
    return cell


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["quantize", *qwix_functions.LAYERS])
    parser.add_argument("--rows", type=int, nargs="+", default=[16, 4096], help="values of M")
    options = parser.parse_args()
    device, timed = find_device(), jax.default_backend() == "gpu"
    where = f"measured on {device.device_kind}" if timed else "compiled for an H100; nothing is run"
    print(f"Each cell is kernels, temporary bytes{', time' * timed}. N = K = {WIDTH}; {where}.\n")
    print("| function | M | XLA | `auto` | `always` |\n|---|---|---|---|---|")
    make = qwix_functions.layer_case if timed else qwix_functions.abstract_layer_case
    for name in options.names:
        for rows in [None] if name == "quantize" else options.rows:
            if rows is None:
                function = qwix_functions.quantize_groups
                arguments = (qwix_functions.activations(2, 256, 512),)
            else:
                function, arguments = make(name, rows, WIDTH, WIDTH)
            fused = [opt_fuse.jax.fuse(function, fusion=policy) for policy in ("auto", "always")]
            cells = [measure(device, each, arguments) for each in (function, *fused)]
            print(f"| {name} | {rows or ''} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

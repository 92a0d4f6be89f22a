"""Write the files that users store, with the opt-fuse that is installed, into a new folder.

Run it once for each release that changes a format, and never again for that folder.
"""

import contextlib
import importlib
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import torch

import opt_fuse
import opt_fuse.jax
from opt_fuse.kernels import w8a8
from released_cases import K, M, N, interface_of, jax_layer, layer_inputs

MODULES = """
    jax kernels kernels.w8a8 targets.gpus targets.tiles runtime.compare runtime.seeded runtime.trace
    dialects_ext.bindings dialects_ext.builder dialects_ext.errors dialects_ext.formats
    dialects_ext.host dialects_ext.reader dialects_ext.scalar_ops dialects_ext.timeline
    passes.framework passes.pipeline passes.registry passes.remarks passes.group_builder
    passes.analysis.expr passes.analysis.group passes.analysis.index passes.analysis.launch_cost
    tools.opt_fuse
"""
"""What the docs import, and what a plugin pass needs."""

GPUS = """version = 1

[mycard]
arch = "sm_90"
cores = 78
terabytes_per_second = 4.0
teraops = { float16 = 148, int8 = 296, float8 = 296 }
"""


def command(line):
    name, *arguments = line.split()
    program = Path(sys.executable).with_name(name)
    return subprocess.run([program, *arguments], check=True, stdout=subprocess.PIPE).stdout


def write_programs():
    shapes = ((M, K), torch.bfloat16), ((N, K), torch.int8), ((N,), torch.float32)
    tensors = [torch.empty(shape, dtype=dtype) for shape, dtype in shapes]
    program = opt_fuse.capture(w8a8.linear, *tensors, target="h100")
    Path("captured.mlir").write_text(str(program).replace(w8a8.__file__, "w8a8.py"))
    command("opt-fuse captured.mlir --raise-kernels -o raised.mlir")
    command("opt-fuse captured.mlir -o fused.mlir --remarks-output-file=remarks.json")
    command("opt-fuse captured.mlir --target=mi300x -o fused-mi300x.mlir")
    Path("report.json").write_bytes(command("fuse-report captured.mlir --json"))
    # A clock under which two launches win, where the model would choose one.
    os.environ["OPT_FUSE_TUNING_DIR"] = "tuning"
    opt_fuse.tune(program, timer=lambda each: 10 - (each.launch_count == 2), tiles=1)
    del os.environ["OPT_FUSE_TUNING_DIR"]


def write_exports():
    jax.config.update("jax_traceback_in_locations_limit", 0)
    function = jax.jit(opt_fuse.jax.fuse(jax_layer, fusion="always"))
    anywhere = [jax.export.DisabledSafetyCheck.platform()]
    for platform in ("cpu", "cuda", "rocm"):
        export = jax.export.export(function, platforms=[platform], disabled_checks=anywhere)
        Path(f"exported-{platform}.bin").write_bytes(export(*layer_inputs()).serialize())


def write_interface():
    lines = [
        f"opt_fuse {line}" for name in opt_fuse.__all__ for line in interface_of(opt_fuse, name)
    ]
    for path in MODULES.split():
        module = importlib.import_module(f"opt_fuse.{path}")
        own = re.findall(
            r"^(?:def |class )?([A-Za-z]\w*)(?:\(|:| =)", inspect.getsource(module), re.M
        )
        own = [name for name in dict.fromkeys(own) if hasattr(module, name)]
        for name in getattr(module, "__all__", own):
            lines += [f"opt_fuse.{path} {line}" for line in interface_of(module, name)]
    Path("interface.txt").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    os.makedirs(sys.argv[1])
    with contextlib.chdir(sys.argv[1]):
        write_programs()
        write_exports()
        write_interface()
        Path("gpus.toml").write_text(GPUS)

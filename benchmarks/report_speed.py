"""How long `fuse-report` takes on programs of 200 layers, with a cold Triton cache.

    python benchmarks/report_speed.py [--layers 200]

The exit status is 1 if a report takes 30 s or more.
"""

import argparse
import json
import os
import resource
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import opt_fuse
from opt_fuse.kernels import w8a8

LIMIT_SECONDS = 30
WIDTH = 4096
MLP = runpy.run_path(str(Path(__file__).resolve().parent.parent / "examples" / "quantized_mlp.py"))


def stacked(layer, layers):
    """Each layer has weights of its own."""

    def model(x, weights):
        for each in weights:
            x = layer(x, *each)
        return x

    x = torch.empty(1, WIDTH, dtype=torch.bfloat16, device="meta")
    return opt_fuse.capture(model, x, layers, target="h100")


def w8a8_weights():
    codes = torch.empty(WIDTH, WIDTH, dtype=torch.int8, device="meta")
    return codes, torch.empty(WIDTH, device="meta")


def mlp_weights():
    return MLP["mlp_arguments"]("fp8-rowwise", 1, WIDTH, 14336, "h100", "meta")[1:]


def time_report(program):
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "model.mlir")).write_text(str(program))
        page = Path(folder, "report.html")
        command = [
            sys.executable,
            "-m",
            "opt_fuse.tools.fuse_report",
            file,
            "--json",
            "--html",
            page,
        ]
        cold = os.environ | {"TRITON_CACHE_DIR": folder, "OPT_FUSE_CACHE_DIR": folder}
        start, used = time.perf_counter(), children_seconds()
        output = subprocess.run(command, env=cold, check=True, stdout=subprocess.PIPE).stdout
        wall, cpu = time.perf_counter() - start, children_seconds() - used
        return wall, cpu, json.loads(output)["targets"][0], page.stat().st_size


def children_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--layers", type=int, default=200)
    count = parser.parse_args().layers
    slowest = 0
    for name, layer, weights in (
        ("w8a8 linear", w8a8.linear, w8a8_weights),
        ("fp8 MLP", MLP["rowwise_mlp"], mlp_weights),
    ):
        wall, cpu, target, size = time_report(stacked(layer, [weights() for _ in range(count)]))
        print(
            f"{count} × {name}: {target['before']['launches']} → {target['after']['launches']} "
            f"launches, {wall:.1f} s ({cpu:.1f} s of CPU), a page of {size / 1e6:.1f} MB"
        )
        slowest = max(slowest, wall)
    return 0 if slowest < LIMIT_SECONDS else 1


if __name__ == "__main__":
    sys.exit(main())

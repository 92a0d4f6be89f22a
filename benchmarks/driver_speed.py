"""The time and memory that opt-fuse itself takes on the CPU, against its budgets.

Each figure is the best of several runs, each in a new process. Exits with 1 if a budget is missed.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

EXAMPLE = Path(__file__).resolve().parent.parent / "examples" / "w8a8_decode.mlir"
OPT_FUSE = str(Path(sys.executable).with_name("opt-fuse"))
WIDTH = 4096

# Only the call is timed, so imports and reading the file hide no growth with the program's size.
OPTIMIZE = """
import json, sys, time, tracemalloc
import opt_fuse
from opt_fuse.passes.pipeline import default_pipeline

default_pipeline()
program = opt_fuse.load(sys.argv[1])
if sys.argv[3:]:
    tracemalloc.start()
start = time.perf_counter()
optimized = program.optimize(fusion=sys.argv[2])
seconds = time.perf_counter() - start
print(json.dumps({"seconds": seconds, "heap": tracemalloc.get_traced_memory()[1]}))
"""
EVALUATE = """
import json, sys, time
import ml_dtypes, numpy as np
import opt_fuse

program = opt_fuse.load(sys.argv[1]).optimize(fusion=sys.argv[2])
random, width = np.random.default_rng(0), int(sys.argv[3])
x = random.standard_normal((16, width)).astype(ml_dtypes.bfloat16)
w = random.integers(-127, 128, (width, width), np.int8)
start = time.perf_counter()
program.run(x, w, random.random(width, np.float32))
print(json.dumps({"seconds": time.perf_counter() - start}))
"""


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int
    output: str

    def printed(self, name: str) -> float:
        return float(json.loads(self.output)[name])


def run(*command: object) -> Run:
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    start = time.perf_counter()
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, text=True, env=environment
    ) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command[0]} failed")
    return Run(time.perf_counter() - start, usage.ru_maxrss * 1024, output)


def write_programs(folder: Path) -> None:
    import torch

    import opt_fuse
    from opt_fuse.kernels import w8a8

    def stack(x: torch.Tensor, *layers: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        for weights, scales in layers:
            x = w8a8.linear(x, weights, scales)
        return x

    for rows, depth in ((WIDTH, 1), (16, 1), (1, 20), (1, 200)):
        with torch.device("meta"):
            x = torch.empty(rows, WIDTH, dtype=torch.bfloat16)
            layers = [
                (torch.empty(WIDTH, WIDTH, dtype=torch.int8), torch.empty(WIDTH))
                for _ in range(depth)
            ]
        program = opt_fuse.capture(stack, x, *layers, target="h100")
        (folder / f"{rows}x{depth}.mlir").write_text(str(program))


def measure(folder: Path, repeats: int) -> list[tuple[str, float, float | None, str]]:
    def runs(*command: object) -> list[Run]:
        return [run(*command) for _ in range(repeats)]

    def wall(*command: object) -> float:
        return min(each.seconds for each in runs(*command))

    def inner(script: str, *arguments: object) -> float:
        return min(
            each.printed("seconds") for each in runs(sys.executable, "-c", script, *arguments)
        )

    rows: list[tuple[str, float, float | None, str]] = [
        ("python, doing nothing", wall(sys.executable, "-c", "pass"), None, "s"),
        (
            "python, importing the bindings",
            wall(sys.executable, "-c", "import jaxlib.mlir.ir"),
            None,
            "s",
        ),
        ("opt-fuse --help", wall(OPT_FUSE, "--help"), 0.2, "s"),
        ("opt-fuse on the example", wall(OPT_FUSE, EXAMPLE, "--remarks=none"), 1.5, "s"),
    ]
    for fusion in ("auto", "always"):
        seconds = inner(OPTIMIZE, folder / f"{WIDTH}x1.mlir", fusion)
        rows.append((f"optimize 4096 x 4096 x 4096, {fusion}", seconds, 0.5, "s"))
    for fusion in ("never", "always"):
        found = runs(sys.executable, "-c", EVALUATE, folder / "16x1.mlir", fusion, WIDTH)
        what = f"evaluate 16 x 4096 x 4096, {fusion}"
        rows.append((what, min(each.printed("seconds") for each in found), 3, "s"))
        rows.append((f"{what}: peak memory", max(each.peak_bytes for each in found) / 1e9, 2, "GB"))

    stacks = [folder / f"1x{depth}.mlir" for depth in (20, 200)]
    commands = [
        min(runs(OPT_FUSE, path, "--remarks=none"), key=lambda each: each.seconds)
        for path in stacks
    ]
    calls = [inner(OPTIMIZE, path, "auto") for path in stacks]
    heaps = [
        run(sys.executable, "-c", OPTIMIZE, path, "auto", "heap").printed("heap") for path in stacks
    ]
    return [
        *rows,
        ("opt-fuse on 200 layers", commands[1].seconds, None, "s"),
        ("  kernels in its output", commands[1].output.count("tt.func"), 1, ""),
        ("  time, over that of 20 layers", commands[1].seconds / commands[0].seconds, 12, "x"),
        (
            "  memory, over that of 20 layers",
            commands[1].peak_bytes / commands[0].peak_bytes,
            12,
            "x",
        ),
        ("  optimize() alone: time, over 20 layers", calls[1] / calls[0], 12, "x"),
        ("  optimize() alone: heap, over 20 layers", heaps[1] / heaps[0], 12, "x"),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--write-programs", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.write_programs:
        write_programs(arguments.write_programs)
        return 0
    with tempfile.TemporaryDirectory() as folder:
        # A child's peak memory starts from its parent's, so this process never imports torch.
        run(sys.executable, __file__, "--write-programs", folder)
        rows = measure(Path(folder), arguments.repeats)
    missed = False
    for what, value, budget, unit in rows:
        over = budget is not None and value > budget
        verdict = "" if budget is None else f"{'OVER' if over else 'within'} {budget} {unit}"
        print(f"{what:48}{value:8.3g} {unit:3} {verdict}".rstrip())
        missed |= over
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())

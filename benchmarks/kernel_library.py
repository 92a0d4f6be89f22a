"""The kernel library: values, bytes, operations and compiled code, and times where there is a GPU.

    python benchmarks/kernel_library.py [--target h100 mi300x mi350x] [--rows 4096]

`mul` is set beside FlagGems' if that is installed (`pip install --no-deps flag-gems`, with PyYAML
and sqlalchemy). The exit status is 1 if a value is wrong or a kernel spills.
"""

import argparse
import functools
import importlib.util
import math
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import opt_fuse
from opt_fuse.frontends.capture import pretend_gpu
from opt_fuse.passes.planning.launch_cost import launch_costs
from opt_fuse.support.errors import OptFuseError
from opt_fuse.targets.detection import present_gpu
from opt_fuse.targets.gpus import gpu_named
from opt_fuse.tools.fuse_report.columns import scaled

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "test" / "support"))
from library_cases import cases  # noqa: E402

N = K = 4096


def check_values(target):
    """On the GPU if it is this target, and otherwise on the evaluator."""
    on_gpu = present_gpu() is gpu_named(target)
    wrong = []
    for case in cases(37, 256, 384, target, "cuda" if on_gpu else "cpu", tables=5):
        try:
            case.check(None if on_gpu else case.capture(target).run)
        except AssertionError:
            wrong.append(case.name)
    return wrong


def instructions_per_element(program, elements):
    """The instructions of every thread over the elements. A loop counts once, which `+` marks."""
    (launch,), (binary,) = program.host.launches, program.compile()
    threads = math.prod(launch.grid) * launch.options["num_warps"] * binary.gpu.arch.warp_size
    count = len(binary.listing.instructions) * threads / elements
    return f"{count:.2f}{'+' * bool(binary.listing.loops)}"


def flag_gems_mul(gpu, folder):
    """It settles on a vendor as it is imported, so each target needs a process of its own."""
    if importlib.util.find_spec("flag_gems") is None:
        return None
    vendor = {"cuda": "nvidia", "hip": "amd"}[gpu.arch.backend]
    os.environ.update(GEMS_VENDOR=vendor, FLAGGEMS_CACHE_DIR=folder)
    with pretend_gpu(gpu):
        import flag_gems
    return flag_gems.mul


def report_code(target, rows):
    gpu, wrong, spills = gpu_named(target), check_values(target), 0
    print(f"\n{target}, {rows} × {K} (× {N})")
    print(f"{'kernel':36}values     bytes  operations  registers  spills  128-bit loads")
    for case in cases(rows, N, K, target):
        program = case.capture(target)
        (binary,), (cost,) = program.compile(), launch_costs(program.module, gpu)
        loads = [each for each in binary.listing.instructions if each.is_global_load]
        wide = f"{sum(each.is_wide_load for each in loads)} of {len(loads)}"
        print(
            f"{case.name:36}{'WRONG' if case.name in wrong else 'ok':6}"
            f"{scaled(cost.bytes, 'B'):>10}{scaled(cost.operations):>12}"
            f"{binary.registers:>11}{binary.spill_bytes:>8}{wide:>15}"
        )
        spills += binary.spill_bytes
    return not wrong and not spills


def report_mul(target, rows, folder):
    peer = flag_gems_mul(gpu_named(target), folder)

    def capture_peer(case):
        return opt_fuse.capture(lambda a, b=1.1: peer(a, b), *case.arguments, target=target)

    print(f"\n{target + ', instructions for each element':44}  ours      FlagGems")
    for case, small in zip(
        cases(rows, N, K, target), cases(8, 128, 256, target, "cpu"), strict=True
    ):
        if not case.name.startswith("mul"):
            continue
        ours, theirs = instructions_per_element(case.capture(target), rows * K), "not installed"
        if peer is not None:
            theirs = instructions_per_element(capture_peer(case), rows * K)
            try:
                product = capture_peer(small).run(*small.arguments)
                torch.testing.assert_close(product, small.expected(*small.arguments))
            except (AssertionError, OptFuseError):
                theirs = "wrong values"
        print(f"{case.name:44}{ours:>6}{theirs:>14}", flush=True)


def report_times(gpu, rows):
    from triton.testing import do_bench

    # Beside torch means beside the references, which are plain torch and not its fused operators.
    print(f"\n{'measured on ' + gpu.name:36}  ours (us)  torch (us)  speed-up")
    for case in cases(rows, N, K, gpu.name, "cuda"):
        ours, theirs = (
            1e3 * do_bench(functools.partial(call, *case.arguments), return_mode="median")
            for call in (case.call, case.expected)
        )
        print(f"{case.name:36}{ours:11.1f}{theirs:12.1f}{theirs / ours:10.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--target", nargs="+", default=["h100", "mi300x", "mi350x"])
    parser.add_argument("--rows", type=int, default=4096)
    options = parser.parse_args()
    passed = [report_code(target, options.rows) for target in options.target]
    sys.stdout.flush()
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, max_tasks_per_child=1) as pool,
    ):
        for target in options.target:
            pool.submit(report_mul, target, options.rows, folder).result()
    if (gpu := present_gpu()) and gpu.arch.fp8:
        report_times(gpu, options.rows)
    else:
        print("\nNothing was timed: that needs a GPU with fp8.")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())

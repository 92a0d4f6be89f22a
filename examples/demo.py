"""Fuse the example, check its bits, and compile it for both vendors. It needs no GPU."""

import sys
from pathlib import Path

import numpy as np

import opt_fuse
from opt_fuse.passes.analysis.launch_cost import launch_costs
from opt_fuse.runtime.seeded import seeded_arrays
from opt_fuse.targets.gpus import gpu_named

EXAMPLE = Path(__file__).with_name("w8a8_decode.mlir")


def bytes_moved(program: opt_fuse.Program) -> int:
    return sum(cost.bytes for cost in launch_costs(program.module, gpu_named(program.target)))


def show(target: str) -> bool:
    """Print what fusion does for one GPU, and say whether the bits stayed the same."""
    original = opt_fuse.load(EXAMPLE)
    fused = original.optimize(target=target)
    inputs = seeded_arrays(original.parameters)
    expected, actual = (program.run(*inputs).view(np.uint16) for program in (original, fused))
    same = np.count_nonzero(expected == actual)

    print(f"\n{target:15}{'before':>12}{'after':>12}")
    print(f"  {'launches':13}{original.launch_count:12}{fused.launch_count:12}")
    print(f"  {'bytes moved':13}{bytes_moved(original):12,}{bytes_moved(fused):12,}")
    print(f"  {same} of {expected.size} outputs have the same bits, on the CPU evaluator")
    for kernel in fused.compile():
        print(
            f"  compiled {kernel.name}: {kernel.registers} registers, "
            f"{kernel.spill_bytes} bytes spilled, {kernel.shared_bytes:,} bytes of shared memory"
        )
    return bool(same == expected.size)


def main() -> int:
    print(f"{EXAMPLE.name}: quantize, int8 matmul, dequantize, with M = 1 and N = K = 4096")
    all_same = [show(target) for target in ("h100", "mi300x")]
    print("\nBytes moved count each element read or written once. Nothing here ran on a GPU.")
    return 0 if all(all_same) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Fuse the example, and run its compiled code for both vendors on emulators. It needs no GPU."""

import sys
from pathlib import Path

import numpy as np

import opt_fuse
from opt_fuse.passes.planning.launch_cost import launch_costs
from opt_fuse.runtime.checking.seeded import seeded_arrays
from opt_fuse.targets.gpus import gpu_named

EXAMPLE = Path(__file__).with_name("w8a8_decode.mlir")


def by_numpy(x: np.ndarray, w: np.ndarray, w_scale: np.ndarray) -> np.ndarray:
    """The layer, with each rounding that its kernels make."""

    def rounded(values: np.ndarray) -> np.ndarray:
        return values.astype(x.dtype).astype(np.float32)

    scale = rounded(abs(rounded(x)).max(axis=1, keepdims=True) / 127)
    codes = np.rint(rounded(rounded(x) / scale)).clip(-127, 127)
    product = codes.astype(np.int32) @ w.astype(np.int32).T
    return (product.astype(np.float32) * scale * w_scale).astype(x.dtype)


def bytes_moved(program: opt_fuse.Program) -> int:
    return sum(cost.bytes for cost in launch_costs(program.module, gpu_named(program.target)))


def show(target: str) -> bool:
    """Print what fusion does for one GPU, and say whether the bits stayed the same."""
    original = opt_fuse.load(EXAMPLE).retargeted(target)
    fused = original.optimize()
    inputs = seeded_arrays(original.parameters)
    expected = by_numpy(*inputs).view(np.uint16)
    before, after = (
        np.count_nonzero(program.run(*inputs, executor="emulator").view(np.uint16) == expected)
        for program in (original, fused)
    )
    print(f"\n{target:28}{'before':>12}{'after':>12}")
    print(f"  {'launches':26}{original.launch_count:12}{fused.launch_count:12}")
    print(f"  {'bytes moved':26}{bytes_moved(original):12,}{bytes_moved(fused):12,}")
    print(f"  {f'equal to NumPy, of {expected.size}':26}{before:12}{after:12}")
    for kernel in fused.compile():
        print(
            f"  compiled {kernel.name}: {kernel.registers} registers, "
            f"{kernel.spill_bytes} bytes spilled, {kernel.shared_bytes:,} bytes of shared memory"
        )
    return bool(before == after == expected.size)


def main() -> int:
    print(f"{EXAMPLE.name}: quantize, int8 matmul, dequantize, with M = 1 and N = K = 4096")
    all_same = [show(target) for target in ("h100", "mi300x")]
    print("\nThe compiled PTX and AMDGCN ran on emulators, not on a GPU.")
    print("Bytes moved count each element read or written once.")
    return 0 if all(all_same) else 1


if __name__ == "__main__":
    sys.exit(main())

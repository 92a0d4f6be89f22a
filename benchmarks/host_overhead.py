"""The host's time for a warm call of the w8a8 chain, with and without the decorator.

    python benchmarks/host_overhead.py

Both go through Triton's own launcher to a stand-in driver that returns at once, so this needs no
GPU and measures none. The exit status is 1 if the function costs more than `LIMITS`.
"""

from __future__ import annotations

import functools
import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import torch

import opt_fuse
from opt_fuse.kernels import w8a8

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "test" / "support"))
from stand_in import StandIn

SIZE = 4096
LIMITS = {"default": 0.35, "pure=True": 0.15}
BATCHES = (1, 16)
CALLS, ROUNDS = 2000, 15
fuse = functools.partial(opt_fuse.fuse, executor="triton", verify=False, strict=True)


class Layer(torch.nn.Module):
    def __init__(self, w: torch.Tensor, w_scale: torch.Tensor) -> None:
        super().__init__()
        self.register_buffer("w", w)
        self.register_buffer("w_scale", w_scale)

    def linear(self, x: torch.Tensor) -> torch.Tensor:
        return w8a8.linear(x, self.w, self.w_scale)

    fused = fuse(linear)
    pure = fuse(linear, pure=True)


def microseconds(*calls: Callable[[], object]) -> list[float]:
    """The best of several rounds, in which the calls take turns."""
    rounds = [
        [timeit.timeit(call, number=CALLS, timer=time.process_time) for call in calls]
        for _ in range(ROUNDS)
    ]
    return [min(times) / CALLS * 1e6 for times in zip(*rounds, strict=True)]


def forms(m: int) -> dict[str, list[Callable[[], object]]]:
    """The original call, the decorated one and the pure one."""
    x = torch.zeros(m, SIZE, dtype=torch.bfloat16)
    w, w_scale = torch.zeros(SIZE, SIZE, dtype=torch.int8), torch.ones(SIZE)
    layer = Layer(w, w_scale)
    functions = w8a8.linear, fuse(w8a8.linear), fuse(w8a8.linear, pure=True)
    return {
        "function": [functools.partial(each, x, w, w_scale) for each in functions],
        "method": [lambda: layer.linear(x), lambda: layer.fused(x), lambda: layer.pure(x)],
    }


def rows() -> list[tuple[int, str, list[Callable[[], object]]]]:
    return [(m, form, calls) for m in BATCHES for form, calls in forms(m).items()]


def main() -> int:
    print(f"| driver | M | form | launches | original µs | {' | '.join(LIMITS)} |")
    print("|---" * 7 + "|")
    is_within = True
    for name, target in (("CUDA", "h100"), ("HIP", "mi300x")):
        with StandIn(target, evaluate=False) as gpu:
            for m, form, calls in rows():
                counts = []
                for call in calls:
                    before = gpu.launch_count
                    call()
                    counts.append(gpu.launch_count - before)
                original, *fused = microseconds(*calls)
                cells = " | ".join(f"{each:.1f} µs, {each / original:.2f}" for each in fused)
                launches = f"{counts[0]} → {counts[1]}"
                print(f"| {name} | {m} | {form} | {launches} | {original:.1f} | {cells} |")
                for spent, limit in zip(fused, LIMITS.values(), strict=True):
                    is_within &= form != "function" or spent <= limit * original
    return 0 if is_within else 1


if __name__ == "__main__":
    sys.exit(main())

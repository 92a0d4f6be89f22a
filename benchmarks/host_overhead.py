"""The host's time for a warm call of the w8a8 chain, with and without the decorator.

    python benchmarks/host_overhead.py

Both go through Triton's own launcher to a stand-in driver that returns at once, so this needs no
GPU and measures none. The exit status is 1 if the fused call costs over a quarter of the original.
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
LIMIT = 0.25
CALLS, ROUNDS = 2000, 15


class Layer(torch.nn.Module):
    def __init__(self, w: torch.Tensor, w_scale: torch.Tensor) -> None:
        super().__init__()
        self.register_buffer("w", w)
        self.register_buffer("w_scale", w_scale)

    def linear(self, x: torch.Tensor) -> torch.Tensor:
        return w8a8.linear(x, self.w, self.w_scale)

    fused = opt_fuse.fuse(linear, executor="triton", verify=False, strict=True)


def microseconds(*calls: Callable[[], object]) -> list[float]:
    """The best of several rounds, in which the calls take turns."""
    rounds = [
        [timeit.timeit(call, number=CALLS, timer=time.process_time) for call in calls]
        for _ in range(ROUNDS)
    ]
    return [min(times) / CALLS * 1e6 for times in zip(*rounds, strict=True)]


def main() -> int:
    x = torch.zeros(1, SIZE, dtype=torch.bfloat16)
    w, w_scale = torch.zeros(SIZE, SIZE, dtype=torch.int8), torch.ones(SIZE)
    layer = Layer(w, w_scale)
    fused = opt_fuse.fuse(w8a8.linear, executor="triton", verify=False, strict=True)
    forms = {
        "function": [functools.partial(each, x, w, w_scale) for each in (w8a8.linear, fused)],
        "method of a module": [lambda: layer.linear(x), lambda: layer.fused(x)],
    }
    print("| driver | form | launches | original µs | fused µs | ratio |")
    print("|---" * 6 + "|")
    worst = 0.0
    for name, target in (("CUDA", "h100"), ("HIP", "mi300x")):
        with StandIn(target, evaluate=False) as gpu:
            for form, calls in forms.items():
                counts = []
                for call in calls:
                    before = gpu.launch_count
                    call()
                    counts.append(gpu.launch_count - before)
                original, warm = microseconds(*calls)
                worst = max(worst, warm / original)
                cells = f"{original:.1f} | {warm:.1f} | {warm / original:.2f}"
                print(f"| {name} | {form} | {counts[0]} → {counts[1]} | {cells} |")
    return 0 if worst <= LIMIT else 1


if __name__ == "__main__":
    sys.exit(main())

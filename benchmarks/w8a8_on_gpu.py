"""Times a w8a8 linear layer on a GPU: unfused, fused, fused by hand, and by torch.

    python benchmarks/w8a8_on_gpu.py

Each contender's values are checked before it is timed, with and without a graph, for M from 1 to
8192. It writes JSON and a plot. With no GPU it says so, and reports no times. The exit status is 1
if a contender gives wrong values.
"""

from __future__ import annotations

import argparse
import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

import opt_fuse
from opt_fuse.kernels import w8a8
from opt_fuse.runtime.devices import LaunchSite, present_site
from opt_fuse.runtime.tuning.benchmark_report import NO_GPU, Results
from opt_fuse.runtime.tuning.timing import measure

Layer = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]

TILES = [
    triton.Config({"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k}, num_warps=warps, num_stages=stages)
    for m, n, k, warps, stages in [
        (1, 32, 256, 4, 3),
        (16, 32, 256, 4, 3),
        (16, 64, 256, 4, 2),
        (64, 64, 128, 4, 3),
        (64, 128, 128, 4, 2),
        (128, 128, 128, 8, 2),
        (128, 128, 128, 8, 3),
    ]
]
TOLERANCE = 0.02
"""Of the largest value: torch divides otherwise, so some of its codes are one step away."""


def _suited(
    configs: list[triton.Config], named: dict[str, int], **_: object
) -> list[triton.Config]:
    return [each for each in configs if each.kwargs["BLOCK_M"] <= max(16, 2 * named["M"])]


@triton.autotune(TILES, ["M", "N", "K"], {"early_config_prune": _suited})
@triton.jit
def by_hand_kernel(
    x_ptr,
    x_scale_ptr,
    w_ptr,
    w_scale_ptr,
    y_ptr,
    M,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """With no `x_scale_ptr` it quantizes `x` itself. N and K are multiples of the tile."""
    tile_m, tile_n = tl.swizzle2d(
        tl.program_id(0) // (N // BLOCK_N),
        tl.program_id(0) % (N // BLOCK_N),
        tl.cdiv(M, BLOCK_M),
        N // BLOCK_N,
        8,
    )
    m = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tl.arange(0, BLOCK_K)
    x_ptrs = x_ptr + (m % M)[:, None] * K + k[None, :]
    w_ptrs = w_ptr + n[None, :] * K + k[:, None]

    if x_scale_ptr is None:
        largest = tl.zeros([BLOCK_M, BLOCK_K], tl.float32)
        for start in range(0, K, BLOCK_K):
            largest = tl.maximum(largest, tl.abs(tl.load(x_ptrs + start).to(tl.float32)))
        scale = (tl.max(largest, 1) / 127.0).to(tl.bfloat16)
        scale = tl.where(scale == 0, 1.0, scale).to(tl.bfloat16)
    else:
        scale = tl.load(x_scale_ptr + m % M)

    total = tl.zeros([BLOCK_M, BLOCK_N], tl.int32)
    for start in range(0, K, BLOCK_K):
        codes = tl.load(x_ptrs + start)
        if x_scale_ptr is None:
            rounded = libdevice.nearbyint((codes / scale[:, None]).to(tl.bfloat16).to(tl.float32))
            codes = tl.minimum(tl.maximum(rounded, -127.0), 127.0).to(tl.int8)
        total = tl.dot(codes, tl.load(w_ptrs + start), total, out_dtype=tl.int32)
    y = total.to(tl.float32) * scale.to(tl.float32)[:, None] * tl.load(w_scale_ptr + n)[None, :]
    tl.store(y_ptr + m[:, None] * N + n[None, :], y.to(tl.bfloat16), mask=m[:, None] < M)


def by_hand(x: torch.Tensor, w: torch.Tensor, w_scale: torch.Tensor, launches: int) -> torch.Tensor:
    (m, k), n = x.shape, w.shape[0]
    y = x.new_empty(m, n)
    operands = (x, None) if launches == 1 else w8a8.quantize(x)
    by_hand_kernel[lambda tile: (triton.cdiv(m, tile["BLOCK_M"]) * (n // tile["BLOCK_N"]),)](
        *operands, w, w_scale, y, m, n, k
    )
    return y


def by_torch(x: torch.Tensor, w: torch.Tensor, w_scale: torch.Tensor) -> torch.Tensor:
    scale = (x.abs().amax(1, keepdim=True).float() / 127).to(x.dtype)
    scale = torch.where(scale == 0, 1.0, scale)
    codes = (x / scale).round().clamp(-127, 127).to(torch.int8)
    if (m := x.shape[0]) <= 16:  # `_int_mm` takes no fewer than 17 rows.
        codes = torch.nn.functional.pad(codes, (0, 0, 0, 32 - m))
    return (torch._int_mm(codes, w.T)[:m].float() * scale.float() * w_scale).to(x.dtype)


def contenders() -> dict[str, tuple[Layer, bool]]:
    """Each with whether it must give the original's bits."""
    fuse = functools.partial(opt_fuse.fuse, w8a8.linear, executor="triton", strict=True)
    return {
        "original": (w8a8.linear, True),
        "fused, auto": (fuse(), True),
        "fused, always": (fuse(fusion="always"), True),
        "by hand, 1 launch": (functools.partial(by_hand, launches=1), True),
        "by hand, 2 launches": (functools.partial(by_hand, launches=2), True),
        "torch._int_mm": (by_torch, False),
        "torch.compile": (torch.compile(by_torch, fullgraph=True, dynamic=False), False),
    }


class Problem:
    """Seeded operands, and what a contender must make of them."""

    def __init__(self, device: torch.device, m: int, n: int, k: int) -> None:
        generator = torch.Generator().manual_seed(0)
        weights = torch.randn(n, k, generator=generator).to(device)
        x = torch.randn(m, k, generator=generator).to(device, torch.bfloat16)
        w, w_scale = w8a8.quantize_weights(weights)
        self.operands = x, w, w_scale
        self._unquantized = x.float() @ (w * w_scale[:, None]).T

    def is_solved_by(self, layer: Layer, is_exact: bool) -> bool:
        # The first call checks and tunes. It is what later calls run that is timed.
        results = [layer(*self.operands) for _ in range(2)]
        if is_exact and not all(torch.equal(y, w8a8.linear(*self.operands)) for y in results):
            return False
        limit = TOLERANCE * self._unquantized.abs().max()
        return all((y - self._unquantized).abs().max() <= limit for y in results)


def run(site: LaunchSite, sizes: Sequence[int], n: int, k: int, names: Sequence[str]) -> Results:
    results, layers = Results(site.gpu.name), contenders()
    for m in sizes:
        torch.compiler.reset()
        problem = Problem(site.device, m, n, k)
        for name in names:
            layer, is_exact = layers[name]
            call = functools.partial(layer, *problem.operands)
            try:
                is_right = problem.is_solved_by(layer, is_exact)
                results.add(name, m, measure(site, call) if is_right else {"note": "WRONG VALUES"})
            except Exception as error:  # One contender's failure should not lose the others' times.
                results.add(name, m, {"note": f"failed: {error}".partition("\n")[0][:200]})
    return results


def main(argv: Sequence[str] | None = None) -> int:
    names = list(contenders())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--m", type=int, nargs="+", default=[2**power for power in range(14)])
    parser.add_argument("--n", type=int, default=4096, help="a multiple of 128")
    parser.add_argument("--k", type=int, default=4096, help="a multiple of 256")
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="CONTENDER")
    parser.add_argument("--json", default="w8a8_on_gpu.json")
    parser.add_argument("--plot", default="w8a8_on_gpu.svg")
    arguments = parser.parse_args(argv)
    if arguments.n % 128 or arguments.k % 256 or min(arguments.n, arguments.k, *arguments.m) < 1:
        parser.error("sizes must be positive, N a multiple of 128, and K a multiple of 256")
    if (site := present_site()) is None:
        print(NO_GPU)
        return 0
    results = run(site, arguments.m, arguments.n, arguments.k, arguments.only)
    print(results.table())
    plot = arguments.plot if importlib.util.find_spec("matplotlib") else None
    results.save(arguments.json, plot)
    print(f"wrote {arguments.json} and {plot or 'no plot, which needs matplotlib'}")
    return int(any(row.get("note") == "WRONG VALUES" for row in results.rows))


if __name__ == "__main__":
    sys.exit(main())

"""Counts the instructions that the emitted w8a8 kernel executes, against a hand-fused one.

    python benchmarks/hand_fused.py

Both are compiled for the same target at the same tile, with N = K = 4096, and each loop counts
times its trips. The exit status is 1 if the emitted kernel executes over 1.05 times as many.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import triton
import triton.language as tl
from triton.compiler import ASTSource
from triton.language.extra import libdevice

from opt_fuse import Tile
from opt_fuse.targets import assembly
from opt_fuse.targets.gpus import Gpu, gpu_named
from w8a8_programs import capture_layer, with_tile

SIZE = 4096
LIMIT = 1.05
CASES = [
    ("h100", 16, Tile(16, 32, 256, 4, 3)),
    ("h100", 128, Tile(64, 64, 128, 4, 3)),
    ("mi300x", 16, Tile(16, 32, 256, 4, 2)),
    ("mi300x", 128, Tile(64, 64, 128, 4, 2)),
]
LEGALIZE = ("legalize-bf16-div", "legalize-round-even")


@triton.jit
def hand_fused(
    x_ptr,
    w_ptr,
    w_scale_ptr,
    y_ptr,
    SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SWEEP_STAGES: tl.constexpr,
):
    """As lean as it can be written: constant sizes, a 2-D grid, no masks and no tile order."""
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tl.arange(0, BLOCK_K)
    x_ptrs = x_ptr + m[:, None] * SIZE + k[None, :]
    w_ptrs = w_ptr + n[None, :] * SIZE + k[:, None]

    largest = tl.zeros([BLOCK_M, BLOCK_K], tl.float32)
    for start in tl.range(0, SIZE, BLOCK_K, num_stages=SWEEP_STAGES):
        largest = tl.maximum(largest, tl.abs(tl.load(x_ptrs + start).to(tl.float32)))
    scale = (tl.max(largest, 1) / 127.0).to(tl.bfloat16)
    scale = tl.where(scale == 0, 1.0, scale).to(tl.bfloat16)

    total = tl.zeros([BLOCK_M, BLOCK_N], tl.int32)
    for start in range(0, SIZE, BLOCK_K):
        quotient = (tl.load(x_ptrs + start) / scale[:, None]).to(tl.bfloat16)
        code = libdevice.nearbyint(quotient.to(tl.float32))
        code = tl.minimum(tl.maximum(code, -127.0), 127.0).to(tl.int8)
        total = tl.dot(code, tl.load(w_ptrs + start), total, out_dtype=tl.int32)
    y = total.to(tl.float32) * scale.to(tl.float32)[:, None] * tl.load(w_scale_ptr + n)[None, :]
    tl.store(y_ptr + m[:, None] * SIZE + n[None, :], y.to(tl.bfloat16))


def compile_by_hand(tile: Tile, gpu: Gpu) -> Mapping[str, Any]:
    pointers = {"x_ptr": "*bf16", "w_ptr": "*i8", "w_scale_ptr": "*fp32", "y_ptr": "*bf16"}
    constants = {
        "SIZE": SIZE,
        "BLOCK_M": tile.block_m,
        "BLOCK_N": tile.block_n,
        "BLOCK_K": tile.block_k,
        "SWEEP_STAGES": tile.num_stages if gpu.arch.async_copy else 1,
    }
    hints = [["tt.divisibility", 16], *[["tt.pointer_range", 32]] * gpu.arch.buffer_loads]
    signature = pointers | dict.fromkeys(constants, "constexpr")
    source = ASTSource(hand_fused, signature, constants, {(n,): hints for n in range(4)})
    options = tile.compile_options(gpu) | {"enable_fp_fusion": False}
    return triton.compile(source, target=gpu.triton_target(), options=options).asm


def loaded_bytes(instruction: assembly.Instruction) -> int:
    if not instruction.is_global_load:
        return 0
    return 16 if instruction.is_wide_load else 8 if re.search(r"\.64|x2", instruction.opcode) else 4


def executed(asm: Mapping[str, Any], tile: Tile, gpu: Gpu) -> tuple[int, int]:
    """The instructions that a warp executes, and those in one K tile of the dot's loop.

    Triton's IR gives each loop's trips after pipelining. The back end may then unroll a loop,
    which shows in how many K tiles its body loads.
    """
    constants = dict(re.findall(r"(%\w+) = arith.constant (\d+) : i32", asm["ttgir"]))
    bounds = re.findall(r"scf\.for \S+ = (%\w+) to (%\w+) step (%\w+)", asm["ttgir"])
    sweep_trips, dot_trips = (
        len(range(*(int(constants[name]) for name in each))) for each in bounds
    )
    listing, trips, in_dot_loop = assembly.listing(asm), [], 0
    for loop in listing.loops:
        is_dot = loop in listing.matrix_loops
        tile_bytes = (2 * tile.block_m + is_dot * tile.block_n) * tile.block_k
        loaded = sum(map(loaded_bytes, listing.body(loop))) * tile.num_warps * gpu.arch.warp_size
        unrolled, rest = divmod(loaded, tile_bytes)
        if rest or not unrolled:
            raise SystemExit(f"cannot tell the trips of a loop that loads {loaded} bytes")
        trips.append((dot_trips if is_dot else sweep_trips) // unrolled)
        in_dot_loop += is_dot * len(loop) // unrolled
    return listing.executed(trips), in_dot_loop


def main() -> int:
    print("| target | M | tile | by hand (a K tile) | emitted, not legalized | emitted |")
    print("|---" * 6 + "|")
    worst = 0.0
    for target, m, tile in CASES:
        gpu, program = gpu_named(target), capture_layer(m, SIZE, SIZE, target)
        by_hand, in_loop = executed(compile_by_hand(tile, gpu), tile, gpu)
        cells = []
        for without in (LEGALIZE, ()):
            (launch,) = with_tile(program, tile, "always", without).compile()
            count, _ = executed(launch.asm, tile, gpu)
            cells.append(f"{count} ({count / by_hand:.3f})")
            worst = max(worst, count / by_hand)
        print(f"| {target} | {m} | {tile} | {by_hand} ({in_loop}) | {' | '.join(cells)} |")
    return 0 if worst <= LIMIT else 1


if __name__ == "__main__":
    raise SystemExit(main())

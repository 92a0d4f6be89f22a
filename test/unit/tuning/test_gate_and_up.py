"""Two products of one input, in one kernel, compile to a loop as good as each has alone."""

import itertools
import re
from dataclasses import dataclass

import pytest
import torch

from large_layers import KINDS, emitted, gate_and_up, operands, oracle, product, tile_of
from opt_fuse import kernels


@dataclass
class Loop:
    """A warp's trip of the K loop."""

    opcodes: list[str]
    matrix: int
    full_waits: int
    warps_per_product: float
    loads_ahead: bool

    def count(self, pattern):
        return sum(bool(re.match(pattern, opcode)) for opcode in self.opcodes)

    def per_product(self, pattern=""):
        return self.count(pattern) * self.warps_per_product


def without_epilogue(body, start):
    """A flattened loop holds a tile's epilogue behind a branch, which a plain trip takes."""
    skipped = set()
    for at, each in enumerate(body):
        if each.opcode.startswith("BRA"):
            end = int(each.operands.rpartition(" ")[2], 16) // 16 - start
            between = body[at + 1 : end] if at < end < len(body) else ()
            if not any(other.is_matrix or other.opcode.startswith("UTMAL") for other in between):
                skipped.update(range(at + 1, at + 1 + len(between)))
    return [each for at, each in enumerate(body) if at not in skipped]


def k_loop(kind, target, m, weights):
    function = (product if weights == 1 else gate_and_up)(kind)
    program = emitted(function, operands(kind, m, 14336, 4096, target, weights, "meta"), target)
    (launch,), tile = program.compile(), tile_of(program)
    assert program.fitted() is program and (launch.spill_bytes, launch.excess) == (0, None)
    loop = min(launch.listing.matrix_loops, key=len)
    body = without_epilogue(launch.listing.body(loop), loop.start)
    return Loop(
        [each.opcode for each in body],
        sum(each.is_matrix for each in body),
        sum(each.opcode.startswith("WARPGROUP.DEP") and each.operands[-1] == "0" for each in body),
        tile.num_warps / (weights * tile.block_m * tile.block_n * tile.block_k),
        any(each.is_wide_load for each in launch.listing.instructions[: loop.start]),
    )


QUICK = [("rowwise", "h100", 256), ("blockwise", "h100", 4096)]


@pytest.mark.parametrize(
    ("kind", "target", "m"),
    [
        pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow)
        for case in itertools.product(KINDS, ("h100", "mi300x"), (256, 4096))
    ],
)
def test_the_loop_is_as_good_as_each_has_alone(kind, target, m):
    alone, merged = (k_loop(kind, target, m, weights) for weights in (1, 2))
    assert merged.loads_ahead
    assert len(merged.opcodes) / merged.matrix <= 1.1 * len(alone.opcodes) / alone.matrix
    # Alone, one `wgmma` may be twice as wide, and one barrier may serve both operands.
    assert merged.per_product() <= 1.35 * alone.per_product()
    assert merged.per_product("ds_read") <= 1.25 * alone.per_product("ds_read")
    assert merged.full_waits <= 2 * alone.full_waits and 4 * merged.full_waits <= merged.matrix
    assert merged.count("UTMALDG") in (0, 3), "the input is loaded once"


@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=() if k == "blockwise" else pytest.mark.slow) for k in KINDS]
)
def test_persistent_programs_compute_both(kind):
    x, gate, up = operands(kind, 150, 136, 384, "h100", weights=2)
    tile = "64x64x128:persistent=1:descriptor_loads=1:descriptor_stores=1"
    program = emitted(gate_and_up(kind), (x, gate, up), "h100:2", tile)
    result = program.run(*x, *gate, *up, executor="emulator")
    halves = oracle(x, gate), oracle(x, up)
    torch.testing.assert_close(result, halves if kind == "int8" else kernels.silu_mul(*halves))

"""One launch over many tensors: each program finds its segment, and takes that one's arguments.

The tensors are kernel arguments, not addresses in a table. So a launch needs no copy to the
device, can be part of a CUDA graph, and shows the fuser which memory it touches.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

VECTOR_BYTES = 16
_RUN = tl.constexpr(4)
"""How many segments' arguments a program holds at once."""


class Segment(NamedTuple):
    """The segments of one launch have as many tensors as each other, and as many numbers."""

    blocks: int
    tensors: tuple[torch.Tensor, ...]
    numbers: tuple[int, ...]


def pack_segments(segments: Sequence[Segment]) -> tuple[tuple[Any, ...], int]:
    """The argument for `find_segment`, and the number of programs to launch.

    Triton compiles anew for each pattern of ones and multiples of 16, and `do_not_specialize` has
    no effect inside a tuple. So a number n travels as 2n + 3, which is neither.
    """
    *firsts, total = accumulate((segment.blocks for segment in segments), initial=0)
    packed = tuple(
        (segment.tensors, tuple(2 * number + 3 for number in (first, *segment.numbers)))
        for first, segment in zip(firsts, segments, strict=True)
    )
    return packed, total


@triton.jit
def find_segment(segments: tl.tuple) -> tuple[tl.tensor, tl.tuple, tl.tuple]:
    """This program's block within its segment, and the segment's addresses and numbers."""
    block = 2 * tl.program_id(0).to(tl.int64) + 3
    addresses, encoded = _select(block, segments[:1])
    for first in tl.static_range(1, len(segments), _RUN):
        within = block >= segments[first][1][0]
        if first + _RUN < len(segments):
            within &= block < segments[first + _RUN][1][0]
        if within:
            # LLVM would flatten the branch, load every argument first, and run out of registers.
            tl.debug_barrier()
            addresses, encoded = _select(block, segments[first : first + _RUN])
    numbers = [(each - 3) >> 1 for each in encoded]
    return tl.program_id(0) - numbers[0].to(tl.int32), addresses, numbers[1:]


@triton.jit
def _select(block: tl.tensor, segments: tl.tuple) -> tuple[tl.tuple, tl.tuple]:
    """The last of these segments that starts at or before the block, or else the first.

    Pointers travel as integers: the AMD back end aborts on a choice between pointers unless it
    can turn all of them, or none, into buffer loads.
    """
    addresses = [each.to(tl.int64) for each in segments[0][0]]
    numbers = [each.to(tl.int64) for each in segments[0][1]]
    for later in tl.static_range(1, len(segments)):
        reached = block >= segments[later][1][0]
        addresses = _where(reached, segments[later][0], addresses)
        numbers = _where(reached, segments[later][1], numbers)
    return addresses, numbers


@triton.jit
def _where(condition: tl.tensor, these: tl.tuple, those: tl.tuple) -> tl.tuple:
    chosen: tl.tuple = ()
    for each in tl.static_range(len(these)):
        chosen += (tl.where(condition, these[each].to(tl.int64), those[each]),)
    return chosen


@triton.jit
def pointers(
    address: tl.tensor,
    start: tl.tensor,
    offsets: tl.tensor,
    element: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """ALIGNED promises that each contiguous run starts on 16 bytes."""
    result = address.to(tl.pointer_type(element)) + start + offsets
    if ALIGNED:
        result = tl.multiple_of(result, [16] * len(offsets.shape))
    return result

"""Joining the inputs of embedding tables, as FBGEMM's `tbe_input_combine_with_length` does."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from opt_fuse.kernels.checks import check_lists, check_tensor, common_device
from opt_fuse.kernels.launching import Launcher
from opt_fuse.kernels.layout import addresses_of, count_blocks
from opt_fuse.kernels.segments import VECTOR_BYTES, Segment, find_segment, pack_segments, pointers

_INTEGERS = (torch.int32, torch.int64)

# The fields of a segment's kind.
_SKIP = tl.constexpr(3)
"""How many elements come before the source's own."""
_ALIGNED = tl.constexpr(4)
_INT64 = tl.constexpr(8)
_ONES = tl.constexpr(16)
_OUTPUT_SHIFT = tl.constexpr(5)

_ONE_AS_BITS = tl.constexpr(0x3F800000)


@triton.jit
def _move(
    source: tl.tensor,
    read: tl.tensor,
    output: tl.tensor,
    write: tl.tensor,
    lane: tl.tensor,
    mask: tl.tensor,
    kind: tl.tensor,
    ALIGNED: tl.constexpr,
) -> None:
    """Weights travel as the bits of an int32."""
    if (kind & _INT64) != 0:
        wide = tl.load(pointers(source, read, lane, tl.int64, ALIGNED), mask)
        tl.store(pointers(output, write, lane, tl.int32, ALIGNED), wide.to(tl.int32), mask)
    else:
        present = mask & ((kind & _ONES) == 0)
        values = tl.load(pointers(source, read, lane, tl.int32, ALIGNED), present, _ONE_AS_BITS)
        tl.store(pointers(output, write, lane, tl.int32, ALIGNED), values, mask)


@triton.jit
def combine_tables(
    outputs: tl.tuple, segments: tl.tuple, BLOCK: tl.constexpr, PIECE: tl.constexpr
) -> None:
    """Copy one block of one table's indices, lengths or weights."""
    block, sources, numbers = find_segment(segments)
    kind, start, size = numbers
    output = outputs[0].to(tl.int64)
    for each in tl.static_range(1, len(outputs)):
        output = tl.where(kind >> _OUTPUT_SHIFT == each, outputs[each].to(tl.int64), output)
    done = block.to(tl.int64) * BLOCK
    read, write = done + (kind & _SKIP), done + start
    left = tl.minimum(size - done, BLOCK).to(tl.int32)
    if ((kind & _ALIGNED) != 0) & (left == BLOCK):
        everything = tl.full((BLOCK,), True, tl.int1)
        _move(sources[0], read, output, write, tl.arange(0, BLOCK), everything, kind, True)
    else:
        # In pieces, since each element of a thread needs an address and a mask of its own.
        for first in range(0, left, PIECE):
            lane = first + tl.arange(0, PIECE)
            _move(sources[0], read, output, write, lane, lane < left, kind, False)


def combine_inputs(
    indices: Sequence[torch.Tensor],
    lengths: Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor],
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Join the tables' tensors into int32 indices, int32 lengths and f32 weights.

    A table with empty weights gets 1.0 for each index, and the joined weights are empty if all
    are. An int64 keeps its low 32 bits.
    """
    device = _check(indices, lengths, weights)
    weighted = next((each for each in weights if each.numel()), None)
    index_sizes, length_sizes = ([len(each) for each in given] for given in (indices, lengths))
    total = sum(index_sizes)
    joined = (
        torch.empty(total, dtype=torch.int32, device=device),
        torch.empty(sum(length_sizes), dtype=torch.int32, device=device),
        torch.empty(0 if weighted is None else total, dtype=torch.float32, device=device),
    )
    if not any(each.numel() for each in joined):
        return joined

    launcher = Launcher(device)
    settings = launcher.settings("combine_inputs")
    threads = settings["num_warps"] * launcher.fact("warp_size")
    block, piece = settings["thread_elements"] * threads, settings["thread_unaligned"] * threads
    parts = [
        _segments(launcher, 0, indices, index_sizes, block),
        _segments(launcher, 1, lengths, length_sizes, block),
    ]
    if weighted is not None:
        parts.append(_segments(launcher, 2, weights, index_sizes, block, weighted))
    for first in range(0, len(indices), step := settings["tables"]):
        packed, programs = pack_segments([s for part in parts for s in part[first : first + step]])
        launcher.launch(
            combine_tables, programs, settings, joined, packed, BLOCK=block, PIECE=piece
        )
    return joined


def _check(
    indices: Sequence[torch.Tensor],
    lengths: Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor],
) -> torch.device:
    check_lists(indices=indices, lengths=lengths, weights=weights)
    tensors = {}
    for table, (index, length, weight) in enumerate(zip(indices, lengths, weights, strict=True)):
        for name, tensor in ((f"indices[{table}]", index), (f"lengths[{table}]", length)):
            check_tensor(name, tensor, _INTEGERS, ndim=1)
            tensors[name] = tensor
        check_tensor(name := f"weights[{table}]", weight)
        if weight.numel():
            check_tensor(name, weight, [torch.float32], shape=index.shape)
            tensors[name] = weight
    return common_device(tensors) if tensors else torch.get_default_device()


def _segments(
    launcher: Launcher,
    output: int,
    tensors: Sequence[torch.Tensor],
    sizes: Sequence[int],
    block: int,
    stand_in: torch.Tensor | None = None,
) -> list[Segment]:
    """With a `stand_in`, empty tensors give ones. It takes their place, but is not read."""
    segments, start = [], 0
    for tensor, size in zip(tensors, sizes, strict=True):
        ones = stand_in is not None and not tensor.numel()
        source, skip = _aligned(launcher, stand_in if ones else tensor)
        aligned = not skip and not addresses_of(source).start % VECTOR_BYTES and not start % 4
        kind = output << _OUTPUT_SHIFT.value | skip | _ALIGNED.value * aligned | _ONES.value * ones
        kind |= _INT64.value * (source.dtype == torch.int64)
        segments.append(Segment(count_blocks(size, block), (source,), (kind, start, size)))
        start += size
    return segments


def _aligned(launcher: Launcher, tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """A dense tensor that starts on 16 bytes, and how many elements come before the real ones.

    Tables are often slices of one jagged tensor. Triton would compile for each pattern of
    alignments, and so for nearly every batch. A captured program has just one pattern.
    """
    tensor = tensor.contiguous()
    skip = 0 if launcher.capturing else tensor.data_ptr() % VECTOR_BYTES // tensor.element_size()
    if not 0 < skip <= tensor.storage_offset():
        return tensor, 0
    return tensor.as_strided((skip + len(tensor),), (1,), tensor.storage_offset() - skip), skip

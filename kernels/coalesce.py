"""Moving rows of many tensors at once, as a server does when it compacts a batch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from opt_fuse.frontends.torch_internals import assert_async
from opt_fuse.kernels.checks import check_lists, check_tensor, common_device
from opt_fuse.kernels.launching import Launcher
from opt_fuse.kernels.layout import Axis, addresses_of, collapse, count_blocks, power_of_two_above
from opt_fuse.kernels.segments import VECTOR_BYTES, Segment, find_segment, pack_segments, pointers

_ROW_NUMBERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_PARAMETER_BYTES = 4000
"""What a launch may pass, on every GPU, less the arguments that are not per tensor."""


@triton.jit
def _move(
    addresses: tl.tuple,
    read: tl.tensor,
    write: tl.tensor,
    mask: tl.tensor,
    element: tl.constexpr,
    ALIGNED: tl.constexpr = False,
) -> None:
    values = tl.load(pointers(addresses[0], 0, read, element, ALIGNED), mask)
    tl.store(pointers(addresses[1], 0, write, element, ALIGNED), values, mask)


@triton.jit(do_not_specialize=["moves"])
def copy_rows(
    segments: tl.tuple, old: tl.tensor, new: tl.tensor, moves: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """A block is a piece of one long row, or several short rows of 2^shift lanes each.

    Unless every row is dense, each segment's numbers end with a size and two strides for each axis.
    """
    block, addresses, numbers = find_segment(segments)
    unit_bytes, shift, units, source_stride, output_stride = numbers[:5]
    pieces = ((units - 1) >> shift).to(tl.int32) + 1
    lane = tl.arange(0, BLOCK)
    move = block // pieces * (BLOCK >> shift) + (lane >> shift)
    unit = ((block % pieces).to(tl.int64) << shift) + (lane & ((1 << shift) - 1))
    mask = (move < moves) & (unit < units)

    read = tl.load(old + move, mask, 0).to(tl.int64) * source_stride
    write = tl.load(new + move, mask, 0).to(tl.int64) * output_stride
    if len(numbers) == 5:
        read += unit
        write += unit
    for axis in tl.static_range(5, len(numbers), 3):
        read += unit % numbers[axis] * numbers[axis + 1]
        write += unit % numbers[axis] * numbers[axis + 2]
        unit //= numbers[axis]

    if unit_bytes == 16:
        word = tl.arange(0, 4)[None, :]
        reads, writes = read[:, None] * 4 + word, write[:, None] * 4 + word
        _move(addresses, reads, writes, mask[:, None], tl.int32, True)
    elif unit_bytes == 8:
        _move(addresses, read, write, mask, tl.int64)
    elif unit_bytes == 4:
        _move(addresses, read, write, mask, tl.int32)
    elif unit_bytes == 2:
        _move(addresses, read, write, mask, tl.int16)
    else:
        _move(addresses, read, write, mask, tl.int8)


class _Copy(NamedTuple):
    """One source and its output. Sizes and strides count units."""

    source: torch.Tensor
    output: torch.Tensor
    unit_bytes: int
    row_strides: tuple[int, ...]
    axes: list[Axis]
    """Within a row, innermost first."""

    @property
    def units(self) -> int:
        return math.prod(axis.size for axis in self.axes)


def coalesce_batches(
    sources: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor],
    old: torch.Tensor,
    new: torch.Tensor,
) -> None:
    """`output[new] = source[old]` for each pair, in one launch for every 32 pairs.

    The rows are checked first, which waits for the GPU unless `old` and `new` are on the CPU.
    Every source is read as it was before the call, even if it shares memory with an output.
    """
    _check_tensors(sources, outputs, old, new)
    if not len(old) or not sources:
        return
    pairs = {f"sources[{i}]": each for i, each in enumerate(sources)}
    pairs |= {f"outputs[{i}]": each for i, each in enumerate(outputs)}
    rows = {name: each for name, each in (("old", old), ("new", new)) if each.device.type != "cpu"}
    launcher = Launcher(device := common_device(pairs | rows))
    _check_rows(launcher, sources, outputs, old, new)
    _check_apart(outputs, written := [addresses_of(output) for output in outputs])

    old, new = (_unshared(each.to(device).contiguous(), written) for each in (old, new))
    copies = [
        _plan(_unshared(source, written), output)
        for source, output in zip(sources, outputs, strict=True)
        if source.numel()
    ]
    # Each tensor passes 2 pointers and 6 numbers, and 3 more for each axis.
    rank = max((len(copy.axes) for copy in copies), default=0)
    most = launcher.settings("coalesce_batches")["tensors"]
    step = min(most, _PARAMETER_BYTES // (8 * (8 + 3 * rank)))
    for first in range(0, len(copies), step):
        _launch(launcher, copies[first : first + step], old, new)


def _check_tensors(
    sources: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor],
    old: torch.Tensor,
    new: torch.Tensor,
) -> None:
    check_lists(sources=sources, outputs=outputs)
    check_tensor("old", old, _ROW_NUMBERS, ndim=1)
    check_tensor("new", new, _ROW_NUMBERS, shape=old.shape)
    for i, (source, output) in enumerate(zip(sources, outputs, strict=True)):
        check_tensor(f"sources[{i}]", source, min_ndim=1)
        check_tensor(f"outputs[{i}]", output, [source.dtype], min_ndim=1)
        if source.shape[1:] != output.shape[1:]:
            raise ValueError(
                f"the rows of sources[{i}] have shape {tuple(source.shape[1:])}, "
                f"but those of outputs[{i}] have shape {tuple(output.shape[1:])}"
            )
        if any(each.is_conj() or each.is_neg() for each in (source, output)):
            raise ValueError(f"sources[{i}] or outputs[{i}] is a conjugated or negated view")
        if _repeats_memory(output):
            raise ValueError(f"outputs[{i}] has elements that share memory, as after expand()")


def _repeats_memory(tensor: torch.Tensor) -> bool:
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return bool(tensor.numel())
        reach += (size - 1) * stride
    return False


def _check_rows(
    launcher: Launcher,
    sources: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor],
    old: torch.Tensor,
    new: torch.Tensor,
) -> None:
    limits = []
    for name, rows, kind, tensors in (
        ("old", old, "sources", sources),
        ("new", new, "outputs", outputs),
    ):
        count, position = min((len(tensor), i) for i, tensor in enumerate(tensors))
        limits.append((name, rows.long(), count, f"{kind}[{position}] has {count} rows"))

    if launcher.capturing or old.is_meta or new.is_meta:
        # The rows are not known yet, so the checks become part of the program.
        for name, rows, count, limit in limits:
            inside = ((rows >= 0) & (rows < count)).all()
            assert_async(inside, f"{name} has a row out of range: {limit}")
        ordered = new.sort().values
        assert_async((ordered[1:] != ordered[:-1]).all(), "new has a duplicate destination")
        return

    for name, rows, count, limit in limits:
        listed = rows.tolist()
        for position, row in enumerate(listed):
            if not 0 <= row < count:
                raise ValueError(f"{name}[{position}] = {row} is out of range: {limit}")
    first_use: dict[int, int] = {}
    for position, row in enumerate(listed):  # The rows of `new`, which came last.
        if (earlier := first_use.setdefault(row, position)) != position:
            raise ValueError(
                f"duplicate destination: new[{earlier}] and new[{position}] are both {row}"
            )


def _overlap(one: range, other: range) -> bool:
    return max(one.start, other.start) < min(one.stop, other.stop)


def _check_apart(outputs: Sequence[torch.Tensor], extents: Sequence[range]) -> None:
    """Views that interleave, such as the keys and the values of one cache, are let through."""
    order = sorted((each.start, i) for i, each in enumerate(extents) if each)
    for (start, i), (next_start, j) in pairwise(order):
        dense = outputs[i].is_contiguous() and outputs[j].is_contiguous()
        if start == next_start or (dense and _overlap(extents[i], extents[j])):
            raise ValueError(f"outputs[{i}] and outputs[{j}] share memory")


def _unshared(tensor: torch.Tensor, written: Sequence[range]) -> torch.Tensor:
    """The tensor, or a copy if a launch might write it while reading it."""
    extent = addresses_of(tensor)
    return tensor.clone() if any(_overlap(extent, each) for each in written) else tensor


def _plan(source: torch.Tensor, output: torch.Tensor) -> _Copy:
    """Choose the widest unit that every address and stride allows."""
    if source.is_complex():
        source, output = torch.view_as_real(source), torch.view_as_real(output)
    size = source.element_size()
    if source.is_floating_point() and size == 1:  # Not every GPU has pointers to every fp8.
        source, output = source.view(torch.uint8), output.view(torch.uint8)
    row, *within = (
        Axis(extent, (read * size, write * size))
        for extent, read, write in zip(source.shape, source.stride(), output.stride(), strict=True)
    )
    within.sort(key=lambda axis: -axis.strides[1])
    outer = collapse(within)
    run = outer.pop().size * size if outer and outer[-1].strides == (size, size) else size
    strides = [stride for axis in (row, *outer) for stride in axis.strides]
    unit = math.gcd(
        VECTOR_BYTES, run, addresses_of(source).start, addresses_of(output).start, *strides
    )
    row, *outer = (
        Axis(axis.size, tuple(stride // unit for stride in axis.strides)) for axis in (row, *outer)
    )
    axes = collapse([*outer, Axis(run // unit, (1, 1))])[::-1]
    return _Copy(source, output, unit, row.strides, axes)


def _launch(launcher: Launcher, copies: list[_Copy], old: torch.Tensor, new: torch.Tensor) -> None:
    settings = launcher.settings("coalesce_batches")
    block = settings["thread_units"] * settings["num_warps"] * launcher.fact("warp_size")
    dense = all(axis.strides == (1, 1) for copy in copies for axis in copy.axes)
    rank = 0 if dense else max(len(copy.axes) for copy in copies)
    segments = []
    for copy in copies:
        lanes = min(power_of_two_above(copy.units), block)
        blocks = count_blocks(len(old), block // lanes) * count_blocks(copy.units, lanes)
        numbers = [copy.unit_bytes, lanes.bit_length() - 1, copy.units, *copy.row_strides]
        for axis in [*copy.axes, *[Axis(1, (0, 0))] * rank][:rank]:
            numbers += [axis.size, *axis.strides]
        segments.append(Segment(blocks, (copy.source, copy.output), tuple(numbers)))
    packed, programs = pack_segments(segments)
    launcher.launch(copy_rows, programs, settings, packed, old, new, len(old), BLOCK=block)

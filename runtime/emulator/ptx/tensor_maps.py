"""Tensor maps: the 128 bytes that tell the copy engine how a tensor lies in memory.

NVIDIA does not publish their layout, so this one is the emulator's own. The fields and their
numbers are those of `tensormap.replace`. Axes are listed innermost first.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from opt_fuse.runtime.emulator.errors import EmulationError, MisalignedAccess, UnknownInstruction
from opt_fuse.runtime.emulator.floats import Array

LAYOUT = np.dtype(
    {
        "names": [
            *("global_address", "global_stride", "global_dim", "box_dim", "element_stride"),
            *("rank", "elemtype", "interleave_layout", "swizzle_mode", "fill_mode"),
        ],
        "formats": ["i8", "4i8", "5u4", "5u4", "5u4", "u4", "u4", "u4", "u4", "u4"],
        "itemsize": 128,
    }
)
ELEMENT_TYPES = (
    *("u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f32", "f64", "bf16", "tf32", "tf32"),
)
ROUNDING_TO_TF32 = 11
_NAN = 0x7FF7
"""Repeated, these bits are a NaN of every float type."""


def encode_tensor_map(
    address: int,
    sizes: Sequence[int],
    byte_strides: Sequence[int],
    box: Sequence[int],
    element_type: int,
    swizzle: int,
    fills_with_nan: bool,
) -> bytes:
    """What `cuTensorMapEncodeTiled` is to a GPU. The innermost axis has no stride."""
    fields = np.zeros((), LAYOUT)
    fields["global_address"], fields["rank"] = address, len(sizes) - 1
    fields["global_dim"][: len(sizes)], fields["box_dim"][: len(box)] = sizes, box
    fields["global_stride"][: len(byte_strides)], fields["element_stride"] = byte_strides, 1
    fields["elemtype"], fields["swizzle_mode"] = element_type, swizzle
    fields["fill_mode"] = fills_with_nan
    return fields.tobytes()


class Box:
    """One tile of a tensor: where its elements lie in global memory, and in shared memory."""

    def __init__(self, tensor_map: Array, corner: Sequence[int], shared_offset: int) -> None:
        fields, rank = tensor_map.view(LAYOUT)[0], len(corner)
        if fields["rank"] != rank - 1 or fields["elemtype"] >= len(ELEMENT_TYPES):
            raise EmulationError(f"its operand is no tensor map of rank {rank}")
        self.type_ = ELEMENT_TYPES[fields["elemtype"]]
        self.size = size = int(self.type_.lstrip("bfstu")) // 8
        shape, swizzle = fields["box_dim"][:rank].tolist(), int(fields["swizzle_mode"])
        is_plain = (fields["element_stride"][:rank] == 1).all() and not fields["interleave_layout"]
        if not is_plain or swizzle > 3 or (swizzle and shape[0] * size != 16 << swizzle):
            raise UnknownInstruction("this tensor map's steps or swizzle are not emulated")
        base, strides = int(fields["global_address"]), [size, *fields["global_stride"].tolist()]
        for what, value, unit in (
            ("tensor's address", base, 16),
            ("box's first byte in its row", corner[0] * size, 16),
            ("length of the box's rows", shape[0] * size, 16),
            ("shared address", shared_offset, 128),
            *(("tensor's stride", stride, 16) for stride in strides[1:rank]),
        ):
            if value % unit:
                raise MisalignedAccess(f"the {what}, {value}, is not a multiple of {unit}")
        addresses, inside = np.full(1, base), np.ones(1, bool)
        for axis in range(rank):
            index = corner[axis] + np.arange(shape[axis])[:, None]
            addresses = (index * strides[axis] + addresses).ravel()
            inside = ((index >= 0) & (index < fields["global_dim"][axis]) & inside).ravel()
        self.inside = inside
        """For each element of the box, whether it is in the tensor."""
        self.addresses = addresses[inside]
        offsets = shared_offset + np.arange(0, len(inside) * size, 16)
        self.shared_offsets: Array = offsets ^ (offsets >> 7 & (1 << swizzle) - 1) << 4
        """Of each 16 bytes."""
        self.fill = _NAN if fields["fill_mode"] else 0
        """Each 16 bits of an element outside the tensor."""

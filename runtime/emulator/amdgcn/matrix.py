"""The matrix instructions, MFMA. The layouts are those of section 7.1.4 of the manual."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from opt_fuse.runtime.emulator import floats
from opt_fuse.runtime.emulator.amdgcn.float_ops import FP8_KINDS
from opt_fuse.runtime.emulator.amdgcn.formats import FORMATS, default_nan
from opt_fuse.runtime.emulator.amdgcn.instruction import Decoder, Instruction, Operand
from opt_fuse.runtime.emulator.amdgcn.waves import LANE_IDS, LANES, Action, Waves, join
from opt_fuse.runtime.emulator.errors import UnknownInstruction
from opt_fuse.runtime.emulator.floats import BF16, F16, F32, F64, Array, FloatType, Rounding

_OF_16_BITS = ("32x32x4_2b", "16x16x4_4b", "4x4x4_16b", "32x32x8", "16x16x16")
_SHAPES = {
    "f32_{}_f32": ("32x32x1_2b", "16x16x1_4b", "4x4x1_16b", "32x32x2", "16x16x4"),
    "f32_{}_f16": _OF_16_BITS,
    "f32_{}_bf16": _OF_16_BITS,
    "f32_{}_xf32": ("16x16x8", "32x32x4"),
    "i32_{}_i8": ("32x32x4_2b", "16x16x4_4b", "4x4x4_16b", "32x32x16", "16x16x32"),
    "f64_{}_f64": ("16x16x4",),
    **{f"f32_{{}}_{a}_{b}": ("16x16x32", "32x32x16") for a in FP8_KINDS for b in FP8_KINDS},
}
_OPCODE = re.compile(r"v_mfma_(\w+?)_(\d+)x\d+x(\d+)_(?:(\d+)b_)?([^_]+)_?(\w*)")
_KINDS: dict[str, FloatType] = {"f16": F16, "bf16": BF16, "f32": F32, "xf32": F32, "f64": F64}
_KINDS.update(FP8_KINDS)
_LANE_GROUP_PATTERNS = (
    *(LANE_IDS, LANE_IDS % 32, LANE_IDS % 32 + 32, (LANE_IDS + 16) % 64),
    *(LANE_IDS % 16 + first for first in (0, 16, 32, 48)),
)


@dataclass(frozen=True)
class _Shape:
    """Each of the `blocks` is a square of `size`, whose elements sum `depth` products."""

    size: int
    depth: int
    blocks: int
    run_length: int
    """How many consecutive rows of a result lie in one lane."""

    @property
    def items(self) -> int:
        """How many results each lane holds."""
        return self.blocks * self.size**2 // LANES

    def input(self, items: Array) -> Array:
        """From waves × lanes × items to waves × blocks × size × depth."""
        grouped = items.reshape(len(items), -1, self.blocks, self.size, items.shape[2])
        return grouped.transpose(0, 2, 3, 1, 4).reshape(-1, self.blocks, self.size, self.depth)

    def output(self, blocks: Array) -> Array:
        """From waves × blocks × size × size to items × waves × lanes."""
        side_by_side = -(-LANES * self.run_length // self.size**2)
        rows = LANES // side_by_side // self.size
        groups = self.size // (self.run_length * rows)
        axes = side_by_side, groups, rows, self.run_length, self.size
        split = blocks.reshape(len(blocks), -1, *axes)
        return split.transpose(1, 3, 5, 0, 2, 4, 6).reshape(self.items, -1, LANES)


def _input(
    instruction: Instruction, position: int, name: str, shape: _Shape, sources: Array
) -> Callable[[Waves], Array]:
    """Reads A or B, where each lane takes the items of the lane that `sources` names."""
    kind = _KINDS.get(name)
    count = shape.blocks * shape.size * shape.depth * (kind.bits if kind else 8) // (32 * LANES)
    first, is_moved = instruction.vgpr(position, count), (sources != LANE_IDS).any()

    def read(waves: Waves) -> Array:
        data = waves.read_bytes(first, count)
        if is_moved:
            data = data.take(sources, axis=1)
        if kind is None:  # f32 holds each sum of these products exactly.
            return shape.input(data.view(np.int8)).astype(np.float32)
        codes = shape.input(data.view(kind.storage))
        numbers = floats.decode(codes & 0xFFFFE000 if name == "xf32" else codes, kind)
        flushes = name == "f32" and waves.mode.flushes_inputs(F32)
        return floats.flush(numbers, F32) if flushes else numbers

    return read


def _accumulator(instruction: Instruction, name: str, shape: _Shape) -> Callable[[Waves], Array]:
    """Reads the bits of C, as items × waves × lanes."""
    format = FORMATS[name]
    if not Operand(instruction.operands[3]).registers:
        constant = instruction.source(3, format)
        return lambda waves: constant(waves)[None]
    count = shape.items * format.registers
    first = instruction.vgpr(3, count)

    def read(waves: Waves) -> Array:
        words = np.empty((count, *waves.shape), np.uint32)
        for index in range(count):
            words[index] = waves.read(first + index)
        return join(words[::2], words[1::2]) if format.bits == 64 else words

    return read


def _sum_once(shape: _Shape, a: Array, b: Array, total: Array, rounding: Rounding) -> Array:
    """Narrow inputs are summed before anything is rounded."""
    products = shape.output(a @ b.swapaxes(2, 3))
    return products + total if rounding == "nearest" else floats.sum_to_odd(products, total)


def _sum_in_turn(
    shape: _Shape, a: Array, b: Array, total: Array, kind: FloatType, rounding: Rounding
) -> Array:
    """Inputs as wide as the result go through a chain of fused multiply-adds."""
    for k in range(shape.depth):
        left, right = map(shape.output, np.broadcast_arrays(a[..., k, None], b[..., None, :, k]))
        total = floats.rounded(floats.fma(left, right, total, kind), kind, rounding)
    return total


def _decode(instruction: Instruction) -> Action:
    instruction.expect(4)
    found = _OPCODE.fullmatch(instruction.opcode)
    assert found
    name, size, depth, blocks, left_name, right_name = found.groups()
    format = FORMATS[name]
    shape = _Shape(int(size), int(depth), int(blocks or 1), 1 if name == "f64" else 4)
    first = instruction.vgpr(0, shape.items * format.registers)

    signs, left_lanes, right_lanes = [1, 1, 1], LANE_IDS, LANE_IDS
    if name == "f64":
        signs = [1 - 2 * negates for negates in instruction.numbers("neg", 3)]
    else:
        # Within each group of blocks, one gives its A to all.
        group, chosen = 1 << instruction.number("cbsz"), instruction.number("abid")
        pattern = instruction.number("blgp")
        if not chosen < group <= shape.blocks or pattern >= len(_LANE_GROUP_PATTERNS):
            raise UnknownInstruction("these values of cbsz, abid and blgp have no meaning")
        left_lanes = LANE_IDS + (chosen - LANE_IDS // shape.size % group) * shape.size
        right_lanes = _LANE_GROUP_PATTERNS[pattern]
    left = _input(instruction, 1, left_name, shape, left_lanes)
    right = _input(instruction, 2, right_name or left_name, shape, right_lanes)
    accumulator = _accumulator(instruction, name, shape)

    def run(waves: Waves) -> None:
        a, b, total = left(waves), right(waves), accumulator(waves)
        if kind := format.kind:
            total = floats.decode(total, kind)
            if -1 in signs:
                a, b, total = a * signs[0], b * signs[1], total * signs[2]
            truncates = waves.settings.truncate_dots and kind is F32
            rounding: Rounding = "zero" if truncates else "nearest"
            if left_name == name:
                total = _sum_in_turn(shape, a, b, total, kind, rounding)
            else:
                total = _sum_once(shape, a, b, total, rounding)
            codes = floats.encode(total, kind, rounding)
            total = np.where(np.isnan(total), default_nan(kind), codes)
        else:
            total = shape.output(a @ b.swapaxes(2, 3)).astype(np.int32).view(np.uint32) + total
        lanes = None if waves.all_lanes else waves.active  # It ignores EXEC.
        for index, item in enumerate(total):
            waves.write_bits(first + index * format.registers, item, lanes)

    return run


DECODERS: dict[str, Decoder] = {
    f"v_mfma_{types.format(shape)}": _decode
    for types, shapes in _SHAPES.items()
    for shape in shapes
}

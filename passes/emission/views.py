"""Rearranges the lanes of a tensor. Triton turns all of these into changes of layout."""

from __future__ import annotations

from collections.abc import Sequence

from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.builder import build, create, shaped
from opt_fuse.dialects_ext.numerics.formats import element_type, shape_of


def reshaped(value: ir.Value, shape: Sequence[int]) -> ir.Value:
    own = shape_of(value.type)
    if list(own) == list(shape):
        return value
    name = "tt.splat" if not own else "tt.reshape" if shape else "tt.unsplat"
    return build(name, [value], shaped(shape, element_type(value.type)))


def transposed(value: ir.Value, order: Sequence[int]) -> ir.Value:
    own = shape_of(value.type)
    shape, moving = [own[n] for n in order], [n for n in order if own[n] > 1]
    if moving == sorted(moving):
        return reshaped(value, shape)
    type_ = shaped(shape, element_type(value.type))
    return build("tt.trans", [value], type_, order=ir.DenseI32ArrayAttr.get(list(order)))


def interleaved(parts: Sequence[ir.Value], along: int) -> ir.Value:
    """One lane of each part in turn, along a dimension. Their number is a power of two."""
    shape, count = list(shape_of(parts[0].type)), len(parts)
    while len(parts) > 1:
        # Each join adds a last dimension, so the first takes the highest bit of a part's number.
        type_ = shaped([*shape_of(parts[0].type), 2], element_type(parts[0].type))
        pairs = zip(parts, parts[len(parts) // 2 :], strict=False)
        parts = [build("tt.join", pair, type_) for pair in pairs]
    places = range(len(shape_of(parts[0].type)))
    order = [*places[: along + 1], *places[len(shape) :], *places[along + 1 : len(shape)]]
    shape[along] *= count
    return reshaped(transposed(parts[0], order), shape)


def deinterleaved(value: ir.Value, along: int, count: int) -> list[ir.Value]:
    """The inverse of `interleaved`."""
    shape, bits = list(shape_of(value.type)), count.bit_length() - 1
    shape[along : along + 1] = [shape[along] // count, *[2] * bits]
    places, after = range(len(shape)), along + 1 + bits
    order = [*places[: along + 1], *places[after:], *places[along + 1 : after]]
    parts = [transposed(reshaped(value, shape), order)]
    for _ in range(bits):
        half = shaped(shape_of(parts[0].type)[:-1], element_type(value.type))
        splits = [create("tt.split", [part], [half, half]).results for part in parts]
        parts = [split[side] for side in (0, 1) for split in splits]
    return parts


def with_bits_in_order(value: ir.Value, along: int, bits: Sequence[int]) -> ir.Value:
    """Move lanes along a dimension: bit n of a lane's new number is `bits[n]` of its old one."""
    shape = list(shape_of(value.type))
    digits = [*shape[:along], *[2] * len(bits), *shape[along + 1 :]]
    order, lowest = list(range(len(digits))), along + len(bits) - 1
    order[along : lowest + 1] = [lowest - bit for bit in reversed(bits)]
    return reshaped(transposed(reshaped(value, digits), order), shape)

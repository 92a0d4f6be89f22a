"""Unpacks small integers from words in registers, and packs bytes into words."""

from __future__ import annotations

from functools import reduce

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.builder import arith, build, constant, create, shaped
from opt_fuse.dialects_ext.numerics.formats import BF16, F16, F32, I16, I32, Format, shape_of
from opt_fuse.dialects_ext.numerics.library_calls import call_attributes, fence_symbol
from opt_fuse.passes.analysis.packed import WORD_BYTES, Packed
from opt_fuse.passes.emission.views import deinterleaved, interleaved
from opt_fuse.targets.arithmetic import MASKED_HALVES, arithmetic_of
from opt_fuse.targets.gpus import Gpu

_THREADS_IN_A_ROW = 4
"""So many threads of a warp share a row of a matrix instruction's operand."""


def unpacked(packed: Packed, words: ir.Value, along: int, gpu: Gpu) -> ir.Value:
    """The value of `packed.node` at each position that some words hold."""
    format, bits = packed.node.format, packed.bits
    if packed.word.format is not I32:
        words = _as("arith.extui", words, I32)
    if unpacks_pairs(packed, gpu):
        fields = _pairs_of_fields(packed, words)
        return _without_magic(interleaved([fields[n] for n in packed.fields], along), packed)
    # One mask serves the same field of all four bytes, and a conversion can read any byte.
    flips, mask = packed.flip * 0x01010101, ((1 << bits) - 1) * 0x01010101
    planes = [
        _fenced(_xor(arith("andi", arith("shrui", words, shift), mask), flips), gpu)
        for shift in range(0, 8, bits)
    ]
    places = (divmod(field, len(planes)) for field in packed.fields)
    codes = [arith("andi", arith("shrui", planes[n], 8 * byte), 0xFF) for byte, n in places]
    return _converted(interleaved(codes, along), packed, format, gpu)


def unpacks_pairs(packed: Packed, gpu: Gpu) -> bool:
    """Whether one instruction makes floats of two fields that lie half a word apart."""
    return packed.node.format in (F16, BF16) and arithmetic_of(gpu).masks_halves


def thread_order(packed: Packed, lanes: int, run: int) -> list[int]:
    """An order of K, for `with_bits_in_order`, in which no field leaves the thread that loads it.

    A matrix instruction takes `run` neighbours from each thread of a row in turn. Those become
    fields of one word, pairs first, and each thread gets neighbouring words, for one wide load.
    """
    count, fields = lanes.bit_length() - 1, packed.fields
    in_word = list(range(len(fields).bit_length() - 1))
    in_word.sort(key=lambda bit: fields[0] ^ fields[1 << bit] != len(fields) // 2)
    threads = _THREADS_IN_A_ROW.bit_length() - 1
    own = [*in_word, *range(len(in_word), min(len(in_word) + 2, count - threads))]
    others, first = range(len(own), count), run.bit_length() - 1
    return [*own[:first], *others[:threads], *own[first:], *others[threads:]]


def packed_bytes(values: ir.Value, along: int) -> ir.Value:
    """Each four neighbours along a dimension as one word, the first lowest."""
    parts = deinterleaved(values, along, WORD_BYTES)
    placed = (arith("shli", _as("arith.extui", p, I32), 8 * n) for n, p in enumerate(parts))
    return reduce(lambda word, byte: arith("ori", word, byte), placed)


def _magic(format: Format) -> expr.Const:
    """The float whose last place is 1. A code in its lowest bits adds itself to it."""
    return expr.const(1 << (format.mantissa_bits or 0), format)


def _without_magic(halves: ir.Value, packed: Packed) -> ir.Value:
    floats = _as("tt.bitcast", halves, packed.node.format)
    bias = _magic(packed.node.format).number + packed.zero
    return arith("subf", floats, constant(bias, floats.type))


def _pairs_of_fields(packed: Packed, words: ir.Value) -> list[ir.Value]:
    """Each field of the words, from the lowest, as the bits of a float with the magic in it."""
    width, half = packed.word.format.bits, shaped(shape_of(words.type), I16.type)
    if width < I32.bits:  # A copy puts the upper fields in the upper half.
        words = arith("ori", words, arith("shli", words, 16 - width // 2))
    masks = (1 << packed.bits) - 1, _magic(packed.node.format).bits | packed.flip
    operands = [constant(mask * 0x10001, words.type) for mask in masks]
    pairs = [
        create(
            "tt.elementwise_inline_asm",
            [arith("shrui", words, shift), *operands],
            [half, half],
            MASKED_HALVES,
        ).results
        for shift in range(0, width // 2, packed.bits)
    ]
    return [pair[side] for side in (0, 1) for pair in pairs]


def _converted(codes: ir.Value, packed: Packed, format: Format, gpu: Gpu) -> ir.Value:
    if not format.is_float:
        codes = arith("subi", codes, packed.zero)
        return codes if format is I32 else _as("arith.trunci", codes, format)
    if format is F16:
        return _without_magic(
            arith("ori", _as("arith.trunci", codes, I16), _magic(F16).bits), packed
        )
    floats = _fenced(_as("arith.uitofp", codes, F32), gpu)
    floats = arith("subf", floats, constant(packed.zero, floats.type))
    if format is BF16:  # So small a number needs no rounding, which gfx942 does in software.
        upper = arith("shrui", _as("tt.bitcast", floats, I32), 16)
        return _as("tt.bitcast", _as("arith.trunci", upper, I16), BF16)
    return floats


def _xor(value: ir.Value, mask: int) -> ir.Value:
    return arith("xori", value, mask) if mask else value


def _fenced(value: ir.Value, gpu: Gpu) -> ir.Value:
    """LLVM would otherwise go back to a mask, or to an integer subtraction, for each field."""
    floats = _as("tt.bitcast", value, F32)
    attributes = call_attributes(fence_symbol(gpu.arch.backend, F32))
    fenced = create("tt.extern_elementwise", [floats], [floats.type], attributes).result
    return build("tt.bitcast", [fenced], value.type)


def _as(name: str, value: ir.Value, format: Format) -> ir.Value:
    return build(name, [value], shaped(shape_of(value.type), format.type))

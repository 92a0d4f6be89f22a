"""Which operands count as packed integers. Each must mean its field for every loaded value."""

import pytest

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.expr.group import Buffer
from opt_fuse.dialects_ext.expr.index import Axis
from opt_fuse.dialects_ext.numerics.formats import BF16, F32, I8, I32
from opt_fuse.passes.analysis.packed import packed_in

N, K = Axis("n", 4), Axis("k", 64)


def byte(pitch=32, start=0, guards=()):
    return expr.load(I8, 0, N.index * pitch + K.index // 2 + start, guards)


def op(name, value, number):
    return expr.op(f"arith.{name}", [value, expr.const(number, value.format)])


def shifted(value, shift=K.index % 2 * 4, name="shrui"):
    return expr.op(f"arith.{name}", [value, expr.iota(shift, I8)])


def floated(value, format=BF16):
    return expr.op("arith.sitofp", [value], format)


def found(node, alignment=16):
    return packed_in(node, K, (Buffer(I8, 4096, alignment),))


def test_an_offset_code_is_read_from_words():
    node = floated(op("subi", op("andi", shifted(byte()), 15), 8))
    (packed,) = found(node)
    assert (packed.node, packed.fields, packed.flip, packed.zero) == (node, tuple(range(8)), 0, 8)
    assert packed.word == expr.load(I32, 0, N.index * 8 + K.index // 8)


def test_signed_codes_with_the_high_half_first():
    (packed,) = found(floated(op("shrsi", shifted(byte(), name="shli"), 4)))
    assert (packed.fields, packed.flip, packed.zero) == ((1, 0, 3, 2, 5, 4, 7, 6), 8, 8)


@pytest.mark.parametrize(
    ("load", "alignment"),
    [
        (byte(pitch=34), 16),
        (byte(start=2), 16),
        (byte(), 2),
        (byte(guards=[29 - K.index // 2]), 16),
    ],
    ids=["pitch", "start", "buffer", "guard within a word"],
)
def test_a_word_is_never_misaligned_or_partly_masked(load, alignment):
    (packed,) = found(floated(op("andi", shifted(load), 15)), alignment)
    assert packed.word is load and packed.fields == (0, 1)


@pytest.mark.parametrize(
    "codes",
    [
        shifted(byte()),
        op("andi", shifted(byte()), 31),
        op("andi", shifted(byte()), 7),
        op("andi", shifted(byte(), K.index % 2 * 3), 15),
        op("andi", shifted(byte(), K.index % 4 * 2), 15),
        op("andi", shifted(byte(), N.index % 2 * 4), 15),
        op("andi", byte(), 15),
        op("andi", shifted(op("addi", byte(), 1)), 15),
    ],
    ids=["no mask", "wide", "narrow", "overlap", "period", "other axis", "twice", "carry"],
)
def test_anything_else_is_left_as_written(codes):
    assert found(floated(codes)) == ()


def test_arithmetic_that_is_no_whole_number_stays_outside():
    number = floated(op("andi", shifted(byte()), 15), F32)
    for outer in (op("mulf", number, 0.5), op("subf", number, 7.5), op("mulf", number, -1)):
        assert [packed.node for packed in found(outer)] == [number]

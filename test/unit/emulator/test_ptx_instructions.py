"""Single instructions, with results worked out from the PTX manual, and the open settings."""

import numpy as np
import pytest

from opt_fuse.runtime.emulator import Settings
from ptx_snippets import run

ONE, NAN = 0x3F800000, 0x7FFFFFFF
CASES = {
    "add.s16x2 %r0, 0x0001ffff, 0x00010001": 0x00020000,
    "max.s16x2 %r0, 0x8000ffff, 0x00010000": 0x00010000,
    "add.sat.s32 %r0, 0x7fffffff, 5": 0x7FFFFFFF,
    "add.cc.u32 %r1, -1, 1; addc.u32 %r0, 2, 3": 6,
    "sub.cc.u32 %r1, 0, 1; subc.u32 %r0, 5, 3": 1,
    "mad.lo.cc.u32 %r1, -1, -1, -1; madc.hi.u32 %r0, -1, -1, 0": 0xFFFFFFFF,
    "mul.hi.s64 %d0, -3, 0x4000000000000000": 2**64 - 1,
    "mul.hi.u64 %d0, -3, -5": (2**64 - 3) * (2**64 - 5) >> 64,
    "mul.wide.s16 %r0, -2, 3": 2**32 - 6,
    "div.s32 %r0, -7, 2": 2**32 - 3,
    "rem.s32 %r0, -7, 2": 2**32 - 1,
    "shr.s32 %r0, -8, 100": 2**32 - 1,
    "shl.b32 %r0, 1, 32": 0,
    "shf.l.wrap.b32 %r0, 0x80000000, 1, 33": 3,
    "shf.r.clamp.b32 %r0, 5, 9, 40": 9,
    "clz.b64 %r0, 0x1fffffffffffffff": 3,
    "bfind.s32 %r0, -1": 2**32 - 1,
    "bfind.shiftamt.u32 %r0, 16": 27,
    "brev.b32 %r0, 3": 0xC0000000,
    "bfe.s32 %r0, 0xf0, 4, 4": 2**32 - 1,
    "bfe.u32 %r0, 0xf0000000, 28, 9": 15,
    "bfe.s32 %r0, -1, 3, 0": 0,
    "bfi.b32 %r0, 0xff, 0x10000001, 4, 4": 0x100000F1,
    "bmsk.wrap.b32 %r0, 33, 2": 6,
    "bmsk.clamp.b32 %r0, 28, 40": 0xF0000000,
    "bmsk.clamp.b32 %r0, 32, 1": 0,
    "szext.clamp.s32 %r0, 0x1c, 4": 2**32 - 4,
    "szext.clamp.u32 %r0, -1, 32": 2**32 - 1,
    "szext.wrap.s32 %r0, -1, 32": 0,
    "mul24.lo.s32 %r0, 0x01ffffff, 3": 2**32 - 3,
    "mad24.hi.u32 %r0, 0x01ffffff, 0x20000, 5": 0x1FFFFFE + 5,
    "sad.s32 %r0, -3, 4, 10": 17,
    "mov.pred %p0, 2": 1,
    "add.f32 %r0, .5, .5": ONE,
    "sqrt.rz.f64 %d0, 2.0": 0x3FF6A09E667F3BCC,
    "sqrt.rp.f64 %d0, 2.0": 0x3FF6A09E667F3BCD,
    "sqrt.rp.f64 %d0, 0d0000000000000001": 0x1E60000000000000,
    "sqrt.rm.f64 %d0, 0d0000000000000002": 0x1E66A09E667F3BCC,
    "add.f64 %d0, 1.0, 0d7FF0000000000005": 0x7FF8000000000005,
    "abs.f64 %d0, 0d7FF8000000000005": 0x7FF8000000000005,
    "prmt.b32 %r0, 0x03020180, 0x07060504, 0x8751": 0xFF070501,
    "lop3.b32 %r0, 0xf0, 0xcc, 0xaa, 0x6a": 0x6A,
    "dp4a.s32.u32 %r0, 0x000002ff, 0x000003ff, 1000": 1000 - 255 + 6,
    "dp2a.hi.s32.s32 %r0, 0x0002ffff, 0x05030000, 0": 7,
    "cvt.pack.sat.s8.s32.b32 %r0, 300, -2, 0xabcd1234": 0x12347FFE,
    "cvt.pack.sat.u4.s32.b32 %r0, 16, 3, 1": 0x1F3,
    "cvt.s32.s8 %r0, 0x180": 2**32 - 128,
    "cvt.sat.u8.s32 %r0, -5": 0,
    "cvt.rni.s32.f32 %r0, 2.5": 2,
    "cvt.rzi.u32.f32 %r0, -3.0": 0,
    "cvt.rzi.s32.f32 %r0, 0f7FC00000": 0,
    "cvt.rzi.s64.f32 %d0, 0f7FC00000": 2**63,
    "cvt.rzi.s32.f64 %r0, 0d7FF8000000000000": 2**31,
    "cvt.rpi.ftz.f32.f32 %r0, 0f00000001": 0,
    "cvt.rpi.f32.f32 %r0, 0f00000001": ONE,
    "cvt.rn.bf16.s32 %h0, 0x1010001": 0x4B81,
    "cvt.rn.bf16x2.f32 %r0, 1.0, -2.0": 0x3F80C000,
    "cvt.rz.f16.f32 %h0, 1e9": 0x7BFF,
    "cvt.rn.satfinite.e4m3x2.f32 %h0, 1e9, -1.0": 0x7EB8,
    "cvt.rn.f16x2.e5m2x2 %r0, 0x7c3c": 0x7C003C00,
    "cvt.rna.tf32.f32 %r0, 0f3F801000": 0x3F802000,
    "cvt.sat.f32.f32 %r0, 0f7FC00000": 0,
    "add.rm.f32 %r0, 1.0, -1e-30": ONE - 1,
    "add.rm.f32 %r0, 1.0, -1.0": 2**31,
    "mul.ftz.f32 %r0, 0f00800000, -0.5": 2**31,
    "fma.rn.f32 %r0, 0f3F800001, 0f3F800001, 0fBF800002": 0x28800000,
    "fma.rn.bf16x2 %r0, 0x40003f80, 0x40404040, 0x3f800000": 0x40E04040,
    "div.approx.f32 %r0, 0f7F000000, 0f7F000000": 0,
    "div.full.f32 %r0, 0f7F000000, 0f7F000000": ONE,
    "min.f32 %r0, 0.0, -0.0": 2**31,
    "max.f32 %r0, 0f7FC00000, 1.0": ONE,
    "max.NaN.f32 %r0, 0f7FC00000, 1.0": NAN,
    "min.xorsign.abs.f32 %r0, -5.0, 1.0": ONE + 2**31,
    "copysign.f32 %r0, -3.0, 1.0": ONE + 2**31,
    "setp.ne.f32 %p0, 0f7FC00000, 1.0": 0,
    "setp.neu.f32 %p0, 0f7FC00000, 1.0": 1,
    "setp.lt.u32 %p1|%p0, -1, 1": 1,
    "setp.gt.bf16x2 %p1|%p0, 0x40000000, 0x3f803f80": 1,
    "setp.eq.u32 %p1, 1, 1; setp.eq.and.u32 %p0, 2, 2, !%p1": 0,
    "set.lt.f16x2.f16x2 %r0, 0x00004000, 0x3c003c00": 0x3C000000,
    "testp.subnormal.f32 %p0, 0f00000001": 1,
    "mov.b32 {%h1, %h0}, 0x12345678": 0x1234,
    "{ .reg .b32 t; mov.b32 t, 1; { .reg .b32 t; mov.b32 t, 2; } mov.b32 %r0, t; }": 1,
}


@pytest.mark.parametrize("text", CASES)
def test_an_instruction(text):
    result = next(name for name in ("%p0", "%d0", "%h0", "%r0") if name in text)
    assert set(run(f"{text};", result=result)) == {CASES[text]}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("shfl.sync.up.b32 %r0, tid, 3, 0, -1;", lambda t: t - 3 if t % 32 >= 3 else t),
        ("shfl.sync.down.b32 %r0, tid, 3, 0x181f, -1;", lambda t: t + 3 if t % 8 < 5 else t),
        ("shfl.sync.bfly.b32 %r0, tid, 5, 31, -1;", lambda t: t ^ 5),
        ("shfl.sync.idx.b32 %r0, tid, 2, 31, -1;", lambda t: t // 32 * 32 + 2),
        ("redux.sync.add.s32 %r0, tid, -1;", lambda t: 496 + t // 32 * 1024),
        (
            "setp.lt.u32 %p1, tid, 35; vote.sync.ballot.b32 %r0, %p1, -1;",
            lambda t: 7 if t > 31 else 2**32 - 1,
        ),
        ("elect.sync _|%p1, -1; selp.b32 %r0, 1, 0, %p1;", lambda t: t % 32 == 0),
        ("atom.global.add.u32 %r0, [in], 2;", lambda t: 5 + 2 * t),
        ("atom.global.cas.b32 %r0, [in], 5, tid;", lambda t: 0 if t else 5),
        (
            "mov.b32 %r0, 0; L: add.u32 %r0, %r0, 1; setp.lt.u32 %p1, %r0, tid; @%p1 bra L;",
            lambda t: max(t, 1),
        ),
    ],
)
def test_threads_together(text, expected):
    assert run(text, np.int32([5]), threads=64) == [expected(thread) for thread in range(64)]


@pytest.mark.parametrize(
    "load",
    [
        "ld.param.u64 %d1, [%r1];",
        "cvt.u64.u32 %d2, %r1; cvta.param.u64 %d2, %d2; ld.u64 %d1, [%d2];",
    ],
)
def test_the_address_of_a_parameter_fits_32_bits(load):
    assert set(run(f"mov.b32 %r1, first; {load} ld.global.b32 %r0, [%d1];", np.int32([7]))) == {7}


def under(text, **settings):
    return run(text, settings=Settings(**settings))[0]


@pytest.mark.parametrize(
    ("text", "units"),
    [
        ("div.full.f32 %r0, 1.0, 3.0;", 2),
        ("ex2.approx.ftz.f32 %r0, 0.5;", 2),
        ("rcp.approx.f32 %r0, 3.0;", 1),
        ("sqrt.approx.f32 %r0, 2.25;", 1),
        ("tanh.approx.f32 %r0, 100.0;", None),
        ("div.rn.f32 %r0, 1.0, 3.0;", 0),
        ("tanh.approx.f32 %r0, 0f00400000;", 0),
        # The error is 2**-20.5 within one turn and 2**-14.7 beyond, in units of 2**-24.
        ("sin.approx.f32 %r0, 1.0;", 10),
        ("sin.approx.f32 %r0, 7.0;", 630),
    ],
)
def test_approximate_results_move_to_each_end_of_their_error(text, units):
    low, middle, high = (under(text, approximation=end) for end in (-1, 0, 1))
    expected = (2**13, 2**12) if units is None else (units, units)
    assert (middle - low, high - middle) == pytest.approx(expected, abs=1 if "sin" in text else 0)


@pytest.mark.parametrize("end", [-1, 1])
def test_an_approximate_result_still_overflows_and_underflows(end):
    text = "cvt.rn.f16x2.f32 %r1, 100.5, -100.5; ex2.approx.f16x2 %r0, %r1;"
    assert under(text, approximation=end) == 0x7C000000


@pytest.mark.parametrize(
    ("multiply", "add", "contracts"),
    [("mul", "sub", True), ("mul.rn", "sub", False), ("mul", "sub.rn", False)],
)
def test_only_operations_that_name_no_rounding_contract(multiply, add, contracts):
    text = f"{multiply}.f32 %r1, 0f3F800001, 0f3F800001; mov.b32 %r2, %r1;"
    text += f"{add}.f32 %r0, 0f3F800002, %r2;"
    assert under(text) == 0
    assert under(text, contract=True) == (0xA8800000 if contracts else 0)


@pytest.mark.parametrize(
    ("text", "results"),
    [
        ("mov.f32 %r1, 0f3F800002; @%p1 {square};", (0xA8800000, 0)),
        ("{square}; @!%p1 mov.f32 %r1, 0f3F800002;", (0xA8800000, 0)),
        ("mov.f32 %r1, 0f00000002; @!%p1 bra L; {square}; L:", (0xA8800000, ONE + 2)),
        ("@%p1 {square}; @!%p1 mul.f32 %r1, 0f3F800001, 1.0;", (0xA8800000, 0x34000000)),
    ],
)
def test_each_thread_contracts_only_the_product_that_it_made(text, results):
    text = text.format(square="mul.f32 %r1, 0f3F800001, 0f3F800001")
    text = f"setp.eq.u32 %p1, cta, 0; {text} neg.f32 %r2, %r1; add.f32 %r0, 0f3F800002, %r2;"
    assert tuple(run(text, programs=2, settings=Settings(contract=True))[::32]) == results


def test_only_a_constant_divisor_becomes_a_reciprocal():
    quotient, product = np.float32([5]) / 3, np.float32([5]) * (np.float32(1) / 3)
    assert quotient != product
    settings = Settings(constant_reciprocals=True)
    for divisor, expected in (("mov.b32 %r1, 3.0", product), ("ld.global.b32 %r1, [in]", quotient)):
        got = run(f"{divisor}; div.full.f32 %r0, 5.0, %r1;", np.float32([3]), settings=settings)
        assert got[0] == expected.view(np.uint32)[0]


def test_a_matrix_instruction_may_truncate_and_may_saturate():
    def mma(form, operand, total):
        return (
            f"mov.b32 %r1, {operand}; mov.b32 %r2, {total}; mma.sync.aligned.{form}"
            " {%r0, %r3, %r4, %r5}, {%r1, %r1, %r1, %r1}, {%r1, %r1}, {%r2, %r2, %r2, %r2};"
        )

    below_one = mma("m16n8k16.row.col.f32.f16.f16.f32", "0x00010001", "-1.0")
    assert under(below_one) == ONE + 2**31
    assert under(below_one, truncate_dots=True) == ONE + 2**31 - 1
    for modifier, expected in (("", 2**31 + 31), (".satfinite", 2**31 - 1)):
        form = f"m16n8k32.row.col{modifier}.s32.s8.s8.s32"
        assert under(mma(form, "0x01010101", "0x7fffffff")) == expected

"""Integer instructions against Python's unbounded integers, and the modifiers that move bits."""

import itertools
import operator

import numpy as np
import pytest

from amdgcn_code import execute, pairs

EDGES = [0, 1, 31, 0x21, 0x8000, 0x800001, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF, 0x9ABC0D07]
TRIPLES = np.array(list(itertools.product(EDGES, repeat=3)), np.uint32)
LANES = np.arange(64, dtype=np.uint32)
WORD = 2**32


def signed(value, bits=32):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def limited(value, low, high):
    return max(low, min(value, high))


def text_of(value, bits=32):
    return f"{value:0{bits}b}"


def field(value, offset, width, is_signed):
    taken = (signed(value) if is_signed else value) // 2**offset % 2**width
    return signed(taken, width) if is_signed and width else taken


def parts(value, bits, is_signed=True):
    return [field(value, offset, bits, is_signed) for offset in range(0, 32, bits)]


def dot(a, b, *layout):
    return sum(map(operator.mul, parts(a, *layout), parts(b, *layout)))


def permuted(a, b, c):
    data = list((a * WORD + b).to_bytes(8, "little"))
    table = data + [255 * (data[at] > 127) for at in (1, 3, 5, 7)] + [0] + [255] * 243
    return int.from_bytes(bytes(table[each] for each in c.to_bytes(4, "little")), "little")


def halves(low, high):
    return low % 65536 + high % 65536 * 65536


VECTOR = {
    "v_subrev_u32 v4, v1, v2": lambda a, b, c: b - a,
    "v_sub_u32 v4, v1, v2 clamp": lambda a, b, c: max(a - b, 0),
    "v_add_i32 v4, v1, v2 clamp": lambda a, b, c: limited(
        signed(a) + signed(b), -(2**31), 2**31 - 1
    ),
    "v_mul_hi_i32 v4, v1, v2": lambda a, b, c: signed(a) * signed(b) // WORD,
    "v_mul_hi_u32 v4, v1, v2": lambda a, b, c: a * b // WORD,
    "v_mul_hi_i32_i24 v4, v1, v2": lambda a, b, c: signed(a, 24) * signed(b, 24) // WORD,
    "v_mad_i32_i24 v4, v1, v2, v3": lambda a, b, c: signed(a, 24) * signed(b, 24) + c,
    "v_mad_u32_u24 v4, v1, v2, v3": lambda a, b, c: a % 2**24 * (b % 2**24) + c,
    "v_mad_i32_i16 v4, v1, v2, v3 op_sel:[1,0,0,0]": lambda a, b, c: (
        signed(a >> 16, 16) * signed(b, 16) + c
    ),
    "v_ashrrev_i32 v4, v1, v2": lambda a, b, c: signed(b) // 2 ** (a % 32),
    "v_ashrrev_i16 v4, v1, v2": lambda a, b, c: signed(b, 16) // 2 ** (a % 16) % 65536,
    "v_lshlrev_b16 v4, v1, v2": lambda a, b, c: b * 2 ** (a % 16) % 65536,
    "v_bfe_u32 v4, v1, v2, v3": lambda a, b, c: field(a, b % 32, c % 32, False),
    "v_bfe_i32 v4, v1, v2, v3": lambda a, b, c: field(a, b % 32, c % 32, True),
    "v_bfm_b32 v4, v1, v2": lambda a, b, c: (2 ** (a % 32) - 1) * 2 ** (b % 32),
    "v_alignbit_b32 v4, v1, v2, v3": lambda a, b, c: (a * WORD + b) // 2 ** (c % 32),
    "v_alignbyte_b32 v4, v1, v2, v3": lambda a, b, c: (a * WORD + b) // 256 ** (c % 4),
    "v_perm_b32 v4, v1, v2, v3": permuted,
    "v_perm_b32 v4, v1, v2, 0x0b0a0908": lambda a, b, c: permuted(a, b, 0x0B0A0908),
    "v_perm_b32 v4, v1, v2, 0x0c060503": lambda a, b, c: permuted(a, b, 0x0C060503),
    "v_med3_i32 v4, v1, v2, v3": lambda *values: sorted(map(signed, values))[1],
    "v_bfrev_b32 v4, v1": lambda a, b, c: int(text_of(a)[::-1], 2),
    "v_bcnt_u32_b32 v4, v1, v2": lambda a, b, c: text_of(a).count("1") + b,
    "v_ffbh_u32 v4, v1": lambda a, b, c: text_of(a).find("1"),
    "v_ffbh_i32 v4, v1": lambda a, b, c: text_of(a).find("0" if a >> 31 else "1"),
    "v_ffbl_b32 v4, v1": lambda a, b, c: text_of(a)[::-1].find("1"),
    "v_dot4_i32_i8 v4, v1, v2, v3": lambda a, b, c: dot(a, b, 8) + c,
    "v_dot4_u32_u8 v4, v1, v2, v3 clamp": lambda a, b, c: min(dot(a, b, 8, False) + c, WORD - 1),
    "v_dot8_i32_i4 v4, v1, v2, v3": lambda a, b, c: dot(a, b, 4) + c,
    "v_mov_b32 v4, v3;; v_dot2c_i32_i16 v4, v1, v2": lambda a, b, c: dot(a, b, 16) + c,
    "v_sat_pk_u8_i16 v4, v1": lambda a, b, c: int.from_bytes(
        bytes(limited(each, 0, 255) for each in parts(a, 16)), "little"
    ),
    "v_cvt_pk_i16_i32 v4, v1, v2": lambda a, b, c: halves(
        *(limited(signed(each), -32768, 32767) for each in (a, b))
    ),
    # The older 16-bit instructions zero the high half, and the newer ones keep the other half.
    "v_mov_b32 v4, v3;; v_add_u16 v4, v1, v2": lambda a, b, c: halves(a + b, 0),
    "v_mov_b32 v4, v3;; v_add_i16 v4, v1, v2": lambda a, b, c: halves(a + b, c >> 16),
    "v_mov_b32 v4, v3;; v_mad_u16 v4, v1, v2, 1 op_sel:[0,1,0,1]": lambda a, b, c: halves(
        c, a * (b >> 16) + 1
    ),
    "v_pk_sub_i16 v4, v1, v2 op_sel:[1,0] op_sel_hi:[0,1]": lambda a, b, c: halves(
        (a >> 16) - b, a - (b >> 16)
    ),
    "v_pk_add_u16 v4, v1, 3": lambda a, b, c: halves(a + 3, a >> 16),
    "v_pk_add_u16 v4, v1, -3": lambda a, b, c: halves(a - 3, (a >> 16) - 1),
    "v_pk_ashrrev_i16 v4, 8, v1 op_sel_hi:[0,1]": lambda a, b, c: halves(*parts(a, 8)[1::2]),
    "v_add_u32_sdwa v4, sext(v1), v2 dst_sel:DWORD dst_unused:UNUSED_PAD"
    " src0_sel:BYTE_2 src1_sel:WORD_1": lambda a, b, c: parts(a, 8)[2] + (b >> 16),
    "v_mov_b32_sdwa v4, v1 dst_sel:BYTE_1 dst_unused:UNUSED_SEXT src0_sel:BYTE_3": lambda a, b, c: (
        parts(a, 8)[3] * 256
    ),
    "v_mov_b32 v4, v3;; v_mov_b32_sdwa v4, v1 dst_sel:WORD_1 dst_unused:UNUSED_PRESERVE"
    " src0_sel:DWORD": lambda a, b, c: halves(c, a),
    "v_cmp_lt_i16 vcc, v1, v2;; v_cndmask_b32 v4, v3, -v3, vcc": lambda a, b, c: (
        c + 2**31 * (signed(a, 16) < signed(b, 16))
    ),
    "v_sub_co_u32 v5, vcc, v1, v2;; v_subbrev_co_u32 v4, vcc, v1, v3, vcc": lambda a, b, c: (
        c - a - (a < b)
    ),
}


def expected(oracle, modulus=WORD):
    return [oracle(*triple) % modulus for triple in TRIPLES.tolist()]


@pytest.mark.parametrize("code", VECTOR)
def test_a_vector_instruction(code):
    registers = execute(code, dict(enumerate(TRIPLES.T, 1)), waves=16)
    assert registers[4, :1000].tolist() == expected(VECTOR[code])


WIDE = {
    "v_mad_i64_i32 v[4:5], vcc, v1, v2, v[2:3]": lambda a, b, c: (
        signed(a) * signed(b) + b + c * WORD
    ),
    "v_mad_u64_u32 v[4:5], vcc, v1, v2, -1": lambda a, b, c: a * b - 1,
    "v_ashrrev_i64 v[4:5], v1, v[2:3]": lambda a, b, c: (b + signed(c) * WORD) // 2 ** (a % 64),
    "v_lshl_add_u64 v[4:5], v[2:3], 3, v[2:3]": lambda a, b, c: 9 * (b + c * WORD),
    "v_pk_mov_b32 v[4:5], v[2:3], v[2:3] op_sel:[1,0]": lambda a, b, c: c + b * WORD,
}


@pytest.mark.parametrize("code", WIDE)
def test_a_vector_instruction_of_64_bits(code):
    registers = execute(code, dict(enumerate(TRIPLES.T, 1)), waves=16)
    assert pairs(registers, 4)[:1000].tolist() == expected(WIDE[code], 2**64)


def overflowing(total):
    return total, total != signed(total)


def nonzero(value):
    return value, value % WORD != 0


# Each gives the result and SCC, which was set before.
SCALAR = {
    "s_add_i32 s6, s4, s5": lambda a, b: overflowing(signed(a) + signed(b)),
    "s_sub_i32 s6, s4, s5": lambda a, b: overflowing(signed(a) - signed(b)),
    "s_addc_u32 s6, s4, s5": lambda a, b: (a + b + 1, a + b + 1 >= WORD),
    "s_subb_u32 s6, s4, s5": lambda a, b: (a - b - 1, b + 1 > a),
    "s_lshl3_add_u32 s6, s4, s5": lambda a, b: (8 * a + b, 8 * a + b >= WORD),
    "s_min_i32 s6, s4, s5": lambda a, b: (min(signed(a), signed(b)), signed(a) < signed(b)),
    "s_mul_hi_i32 s6, s4, s5": lambda a, b: (signed(a) * signed(b) // WORD, True),
    "s_abs_i32 s6, s4": lambda a, b: nonzero(abs(signed(a))),
    "s_ashr_i32 s6, s4, s5": lambda a, b: nonzero(signed(a) // 2 ** (b % 32)),
    "s_bfe_i32 s6, s4, 0x90017": lambda a, b: nonzero(field(a, 23, 9, True)),
    "s_bfe_i64 s[6:7], s[4:5], 0x200000;; s_mov_b32 s6, s7": lambda a, b: (-(a >> 31), a != 0),
    "s_lshr_b64 s[6:7], s[4:5], 40": lambda a, b: nonzero(b >> 8),
    "s_ff1_i32_b64 s6, s[4:5]": lambda a, b: (text_of(a + b * WORD, 64)[::-1].find("1"), True),
    "s_flbit_i32_b64 s6, s[4:5]": lambda a, b: (text_of(a + b * WORD, 64).find("1"), True),
    "s_bcnt1_i32_b64 s6, s[4:5]": lambda a, b: nonzero(text_of(a + b * WORD).count("1")),
    "s_movk_i32 s6, 0xff80": lambda a, b: (-128, True),
    "s_mov_b32 s6, s4;; s_addk_i32 s6, 0x8000": lambda a, b: overflowing(signed(a) - 32768),
    "s_mov_b32 s6, s4;; s_bitset0_b32 s6, s5": lambda a, b: (a & ~(2 ** (b % 32)), True),
    "s_mov_b32 s6, 0;; s_cmpk_gt_u32 s4, 0x8000": lambda a, b: (0, a > 32768),
    "s_mov_b32 s6, 0;; s_cmpk_gt_i32 s4, 0x8000": lambda a, b: (0, signed(a) > -32768),
    "s_pack_lh_b32_b16 s6, s4, s5": lambda a, b: (halves(a, b >> 16), True),
}


@pytest.mark.parametrize("code", SCALAR)
def test_a_scalar_instruction(code):
    cases = list(itertools.product(EDGES, repeat=2))
    inputs = dict(enumerate(np.array(cases, np.uint32).repeat(64, axis=0).T, 1))
    before = "v_readfirstlane_b32 s4, v1;; v_readlane_b32 s5, v2, 7;; s_cmp_eq_u32 0, 0"
    after = "s_cselect_b32 s7, 1, 0;; v_mov_b32 v3, s6;; v_mov_b32 v4, s7"
    registers = execute(f"{before};; {code};; {after}", inputs, programs=len(cases))
    wanted = [SCALAR[code](*case) for case in cases]
    assert registers[3:5, ::64].T.tolist() == [[value % WORD, scc] for value, scc in wanted]


KEPT = 99
DPP = {
    "quad_perm:[1,0,3,3]": lambda n: n - n % 4 + [1, 0, 3, 3][n % 4],
    "row_shl:3": lambda n: n + 3 if n % 16 < 13 else KEPT,
    "row_shr:8 bound_ctrl:1": lambda n: n - 8 if n % 16 >= 8 else 0,
    "row_shr:4 row_mask:0xd bank_mask:0xa": lambda n: (
        n - 4 if n // 16 != 1 and n // 4 % 2 else KEPT
    ),
    "row_ror:5": lambda n: n - 5 if n % 16 >= 5 else n + 11,
    "wave_shr:1": lambda n: n - 1 if n else KEPT,
    "wave_rol:1": lambda n: n + 1 if n < 63 else 0,
    "row_mirror": lambda n: n - n % 16 + 15 - n % 16,
    "row_half_mirror": lambda n: n - n % 8 + 7 - n % 8,
    "row_bcast:15 row_mask:0xa": lambda n: [KEPT, 15, KEPT, 47][n // 16],
    "row_bcast:31 row_mask:0xc": lambda n: 31 if n > 31 else KEPT,
    "row_newbcast:2": lambda n: n - n % 16 + 2,
}


@pytest.mark.parametrize("control", DPP)
def test_a_source_from_another_lane(control):
    registers = execute(f"v_mov_b32 v1, {KEPT};; v_mov_b32_dpp v1, v0 {control}")
    assert registers[1].tolist() == list(map(DPP[control], range(64)))


SWIZZLES = {
    "swizzle(SWAP,16)": lambda n: n + 16 if n % 32 < 16 else n - 16,
    "swizzle(REVERSE,8)": lambda n: n - n % 8 + 7 - n % 8,
    "swizzle(BROADCAST,4,1)": lambda n: n - n % 4 + 1,
    "swizzle(QUAD_PERM,3,2,0,0)": lambda n: n - n % 4 + [3, 2, 0, 0][n % 4],
    'swizzle(BITMASK_PERM,"01pip")': lambda n: n & 0b100101 | 8 | ~n & 2,
    "0x401f": lambda n: n ^ 16,
}


@pytest.mark.parametrize("pattern", SWIZZLES)
def test_a_swizzle(pattern):
    registers = execute(f"ds_swizzle_b32 v1, v0 offset:{pattern};; s_waitcnt lgkmcnt(0)")
    assert registers[1].tolist() == list(map(SWIZZLES[pattern], range(64)))


def test_disabled_lanes_neither_give_nor_take():
    code = """
        v_cmpx_ne_u32 vcc, 5, v0
        v_mov_b32_dpp v1, v0 row_shr:1
        ds_bpermute_b32 v2, v4, v0 offset:4
        v_mbcnt_lo_u32_b32 v3, exec_lo, 0
        v_mbcnt_hi_u32_b32 v3, exec_hi, v3
        v_writelane_b32 v4, 7, 5
        s_waitcnt lgkmcnt(0)
    """
    kept = np.full(64, KEPT, np.uint32)
    registers = execute(code, {1: kept, 2: kept, 3: kept, 4: 4 * LANES})
    assert registers[1, 3:8].tolist() == [2, 3, KEPT, KEPT, 6]
    assert registers[2, [3, 4, 5, 63]].tolist() == [4, 0, KEPT, 0]
    assert registers[3, [4, 5, 6, 63]].tolist() == [4, KEPT, 5, 62]
    assert registers[4, 4:7].tolist() == [16, 7, 24]


def test_a_register_that_was_never_written_holds_junk():
    assert set(execute("v_accvgpr_read_b32 v1, a9;; v_mov_b32 v2, s40")[1:3].flat) == {0xA5A5A5A5}

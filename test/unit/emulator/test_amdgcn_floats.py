"""Float and matrix instructions against the manual's examples, exact arithmetic and torch."""

import itertools
import re
from fractions import Fraction

import numpy as np
import pytest
import torch

from amdgcn_code import execute, pairs
from opt_fuse.runtime.emulator import CORNERS, Settings
from opt_fuse.runtime.emulator.amdgcn import matrix

INF, NAN, SIGNALING, NEGATIVE = 0x7F800000, 0x7FC00001, 0x7F800001, 0x80000000
ONE, TWO, HALF = 0x3F800000, 0x40000000, 0x3F000000
SATURATE = "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 23, 1), 1"


def result_of(code, *sources, **keywords):
    inputs = {at: np.uint32([each]) for at, each in enumerate(sources, 1)}
    return int(execute(code, inputs, **keywords)[4, 0])


@pytest.mark.parametrize("settings", CORNERS, ids=str)
def test_the_manuals_examples(settings):
    examples = {
        "v_exp_f32": {0xFF800000: 0, NEGATIVE: ONE, INF: INF},
        "v_log_f32": {0xBF800000: 0xFFC00000, NEGATIVE: 0xFF800000, ONE: 0, INF: INF},
        "v_rcp_f32": {0xFF800000: NEGATIVE, 0xC0000000: 0xBF000000, NEGATIVE: 0xFF800000},
        "v_rsq_f32": {0xFF800000: 0xFFC00000, NEGATIVE: 0xFF800000, 0x40800000: HALF},
        "v_sqrt_f32": {NEGATIVE: NEGATIVE, 0x40800000: TWO, INF: INF},
        "v_sin_f32": {0xFF7FFFFF: 0, NEGATIVE: NEGATIVE, 0x3E800000: ONE, INF: 0xFFC00000},
        "v_cos_f32": {0xFF7FFFFF: ONE, NEGATIVE: ONE, 0x3E800000: 0, INF: 0xFFC00000},
        "v_rcp_f16": {0xFC00: 0x8000, 0xC000: 0xB800, 0: 0x7C00},
        "v_rsq_f16": {0xFC00: 0xFE00, 0x4400: 0x3800},
    }
    for opcode, cases in examples.items():
        registers = execute(f"{opcode} v2, v1", {1: np.uint32(list(cases))}, settings=settings)
        assert registers[2, : len(cases)].tolist() == list(cases.values()), opcode


@pytest.mark.parametrize(
    ("code", "sources", "wanted"),
    [
        ("v_max_f32 v4, v1, v2", (NAN, ONE), ONE),
        ("v_max_f32 v4, v1, v2", (ONE, SIGNALING), NAN),
        ("v_max_f32 v4, v1, v2", (NEGATIVE, 0), 0),
        ("v_min_f32 v4, v1, v2", (0, NEGATIVE), NEGATIVE),
        ("v_min_f32 v4, -|v1|, -v2", (ONE, TWO), NEGATIVE | TWO),
        ("v_med3_f32 v4, v1, v2, v3", (NAN, TWO, ONE), ONE),
        ("v_med3_f32 v4, v1, v2, v3", (TWO, HALF, ONE), ONE),
        ("v_add_f32 v4, v1, v2", (ONE, SIGNALING), NAN),
        ("v_sub_f32 v4, v1, v1", (INF,), 0xFFC00000),
        ("v_add_f32 v4, v1, v1 clamp", (ONE,), ONE),
        ("v_max_f32 v4, v1, v1 clamp", (NAN,), 0),
        ("v_mul_f32 v4, v1, neg(0.5) clamp", (ONE,), 0),
        ("v_cvt_i32_f32 v4, v1", (NAN,), 0),
        ("v_cvt_i32_f32 v4, -v1", (INF,), NEGATIVE),
        ("v_cvt_u32_f32 v4, -v1", (TWO,), 0),
        ("v_cvt_f32_u32 v4, v1", (0xFFFFFF80,), 0x4F800000),
        ("v_fract_f32 v4, -v1", (1,), 0x3F7FFFFF),
        ("v_rcp_f32 v4, v1", (0x7FFFFF,), INF),
        ("v_exp_f32 v4, v1", (0xC2FE0000,), 0),
        ("v_ldexp_f32 v4, v1, v2", (0x3FC00000, -149 % 2**32), 2),
        ("v_frexp_exp_i32_f32 v4, v1", (1,), -148 % 2**32),
        ("v_fmamk_f32 v4, v1, 0x40400000, v2", (TWO, ONE), 0x40E00000),
        ("v_fmaak_f32 v4, v1, v2, 0x40400000", (TWO, ONE), 0x40A00000),
        ("v_cvt_f16_f32 v4, v1", (0x47800000,), 0x7C00),
        (f"{SATURATE};; v_cvt_f16_f32 v4, v1", (0x47800000,), 0x7BFF),
        (f"{SATURATE};; v_cvt_f16_f32 v4, v1", (INF,), 0x7C00),
        (f"{SATURATE};; v_pk_add_f16 v4, v1, v1", (0xFBFF3C00,), 0xFBFF4000),
        ("v_cvt_pkrtz_f16_f32 v4, v1, v2", (0x3F803FFF, 0x48000000), 0x7BFF3C01),
        ("v_pk_mul_f16 v4, v1, 2.0 op_sel_hi:[1,0] neg_hi:[1,0]", (0x42003C00,), 0xC6004000),
        ("v_pk_add_f16 v4, v1, 1.0", (0x42003C00,), 0x42004000),
        (
            "v_pk_mul_f32 v[4:5], v[2:3], v[2:3] op_sel:[1,0] neg_lo:[0,1]",
            (0, TWO, HALF),
            0xBF800000,
        ),
        ("v_pack_b32_f16 v4, v1, -v1 op_sel:[1,0,0]", (0x42003C00,), 0xBC004200),
        (
            "v_fma_mix_f32 v4, v1, v2, v1 op_sel:[1,0,0] op_sel_hi:[1,0,1]",
            (0x42003C00, TWO),
            0x40E00000,
        ),
        # 1 + 2**-11 + 2**-30 is a tie once it is an f32.
        (
            "v_mov_b32 v4, -1;; v_fma_mixhi_f16 v4, v1, 1.0, v2",
            (0x3F801000, 0x30800000),
            0x3C00FFFF,
        ),
        ("v_dot2_f32_f16 v4, v1, v2, 1.0", (0x42000001, 0x40007800), 0x40E00000),
    ],
)
def test_a_special_case(code, sources, wanted):
    assert hex(result_of(code, *sources)) == hex(wanted)


def test_the_mode_starts_as_the_descriptor_says():
    subnormal, smallest = 0x400000, 0x800000
    for allowed in range(4):
        mode = {"float_denorm_mode_32": allowed}
        assert result_of("v_mul_f32 v4, 2.0, v1", subnormal, **mode) == smallest * (allowed & 1)
        assert result_of("v_mul_f32 v4, 0.5, v1", smallest, **mode) == subnormal * (allowed >> 1)
    assert result_of("v_max_f32 v4, v1, v2", SIGNALING, ONE, ieee_mode=0) == ONE
    assert result_of("v_add_f32 v4, v1, v1 clamp", NAN, dx10_clamp=0) == NAN
    assert result_of("v_cvt_f16_f32 v4, v1", 0x47800000, fp16_overflow=1) == 0x7BFF
    doubled = "v_add_f32 v4, v1, v1 mul:2"
    assert result_of(doubled, HALF, ieee_mode=0, float_denorm_mode_32=0) == TWO
    assert result_of(doubled, HALF, ieee_mode=0) == result_of(doubled, HALF) == ONE


def test_each_wave_has_its_own_mode():
    code = (
        "s_setreg_b32 hwreg(HW_REG_MODE, 0, 2), s2;; v_add_f32 v2, 1.0, v1;; v_sub_f32 v3, v1, 1.0"
    )
    registers = execute(code, {1: np.float32([2**-30])}, programs=4)
    assert (registers[2, ::64] - ONE).tolist() == [0, 1, 0, 0]
    assert (0xBF800000 - registers[3, ::64]).tolist() == [0, 1, 0, 1]


def neighbours(exact, dtype):
    """The floats below and above a fraction."""
    near = dtype(float(exact))
    below = near if Fraction(float(near)) <= exact else np.nextafter(near, dtype(-np.inf))
    return below, below if Fraction(float(below)) == exact else np.nextafter(below, dtype(np.inf))


@pytest.mark.parametrize("mode", range(4))
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_fused_multiply_add_rounds_once(dtype, mode):
    a, b, c = np.random.default_rng(mode).standard_normal((3, 64)).astype(dtype)
    c[::2] = -(a * b)[::2]
    size = np.dtype(dtype).itemsize
    operands = ", ".join(f"v[{at}:{at + 1}]" if size == 8 else f"v{at}" for at in (8, 2, 4, 6))
    inputs = {
        at: each.view(f"u{size}").astype(f"u{max(size, 4)}")
        for at, each in ((2, a), (4, b), (6, c))
    }
    field = "float_round_mode_32" if size == 4 else "float_round_mode_16_64"
    registers = execute(f"v_fma_f{8 * size} {operands}", inputs, **{field: mode})
    for lane, got in enumerate(pairs(registers, 8, dtype) if size == 8 else registers[8]):
        exact = Fraction(float(a[lane])) * Fraction(float(b[lane])) + Fraction(float(c[lane]))
        down, up = neighbours(exact, dtype)
        nearest = min(down, up, key=lambda x: (abs(Fraction(float(x)) - exact), x.tobytes()[0] % 2))
        got = got if size == 8 else got.astype(f"u{size}").view(dtype)
        assert got == [nearest, up, down, down if exact > 0 else up][mode]


def test_every_comparison_and_class():
    values = np.float32([np.nan, -np.inf, -1, -1e-40, -0.0, 0, 1e-40, 1, np.inf])
    a, b = np.array(list(itertools.product(values, repeat=2))).T
    tests = {"lt": a < b, "le": a <= b, "gt": a > b, "ge": a >= b, "eq": a == b}
    tests["lg"] = tests["lt"] | tests["gt"]
    tests |= {f"n{name}": ~truth for name, truth in tests.items()}
    tests |= {"u": np.isnan(a) | np.isnan(b), "o": tests["le"] | tests["gt"]}
    select = ";; v_cndmask_b32 v3, 0, 1, vcc"
    for name, truth in tests.items():
        registers = execute(f"v_cmp_{name}_f32 vcc, v1, v2{select}", {1: a, 2: b}, waves=2)
        assert (registers[3, :81] == truth).all(), name
    each_class = np.concatenate([np.uint32([SIGNALING]), values.view(np.uint32)])
    inputs = {1: each_class.repeat(10), 2: np.uint32(1) << np.arange(10, dtype=np.uint32)}
    registers = execute(f"v_cmp_class_f32 vcc, v1, v2{select}", inputs, waves=2)
    assert (registers[3, :100].reshape(10, 10) == np.eye(10)).all()


FP8 = {"fp8": torch.float8_e4m3fnuz, "bf8": torch.float8_e5m2fnuz}


@pytest.mark.parametrize("name", FP8)
def test_conversions_of_fp8(name):
    codes = torch.arange(256, dtype=torch.int32)
    numbers = codes.to(torch.uint8).view(FP8[name]).float()
    code = f"v_cvt_pk_f32_{name}_sdwa v[2:3], v1 src0_sel:WORD_1"
    registers = execute(code, {1: codes.numpy() << 24}, waves=4)
    np.testing.assert_array_equal(registers[3].view(np.float32), numbers)

    ties = (numbers[:-1] + numbers[1:]) / 2
    extremes = torch.tensor([1e6, -1e6, torch.inf, -0.0])
    inputs = torch.cat([numbers, ties, ties.nextafter(2 * ties), extremes])
    largest = torch.finfo(FP8[name]).max
    for before, limited in (("", inputs), (SATURATE, inputs.clamp(-largest, largest))):
        code = f"{before};; v_mov_b32 v2, 7;; v_cvt_pk_{name}_f32 v2, v2, v1 op_sel:[0,0,1]"
        got = execute(code, {1: inputs.numpy()}, waves=13)[2, : len(inputs)]
        wanted = limited.to(FP8[name]).view(torch.uint8).long() << 24 | 7
        assert got.tolist() == wanted.tolist()


@pytest.mark.parametrize(
    ("name", "function"),
    [("rcp", np.reciprocal), ("sqrt", np.sqrt), ("exp", np.exp2), ("log", np.log2)],
)
def test_an_approximate_result_lies_on_either_side(name, function):
    x = np.random.default_rng(0).uniform(1.1, 9, 64).astype(np.float32)
    small, large = (
        execute(f"v_{name}_f32 v2, v1", {1: x}, settings=Settings(approximation=side))[2]
        for side in (-1, 1)
    )
    exact = function(x.astype(np.float64))
    assert (small.view(np.float32) < exact).all() and (exact < large.view(np.float32)).all()
    assert (large - small == 1).all()


TYPES = {
    **{"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "xf32": torch.float32},
    **{"f64": torch.float64, "i8": torch.int8, "i32": torch.int32, **FP8},
}


def as_registers(items, name):
    """From lanes × items."""
    return torch.from_numpy(items).to(TYPES[name]).view(torch.int32).numpy().T


def multiply(opcode, modifiers="", a_block=lambda b: b, b_lane=lambda lane: lane):
    """Each element is placed by the formulas of the manual's section 7.1.4."""
    found = re.fullmatch(r"v_mfma_(\w+?)_(\d+)x\d+x(\d+)_(?:(\d+)b_)?(\w+)", opcode)
    total, size, depth, blocks = found[1], int(found[2]), int(found[3]), int(found[4] or 1)
    per_lane, height = depth * size * blocks // 64, 1 if total == "f64" else 4
    blocks_in_item = -(-64 * height // size**2)
    rows_in_item = 64 // blocks_in_item // size
    groups = size // (height * rows_in_item)
    random = np.random.default_rng(0)
    left, right = random.integers(-4, 5, (2, 64, per_lane))
    addend = random.integers(-99, 99, (64, blocks * size**2 // 64))
    wanted = addend.copy()
    b, i, j = np.indices((blocks, size, size))
    item = i % height + height * (i // (height * rows_in_item) + groups * (b // blocks_in_item))
    lane = j + size * (i // height % rows_in_item + rows_in_item * (b % blocks_in_item))
    for k in range(depth):
        later = blocks * (k // per_lane)
        from_a = left[i + size * (a_block(b) + later), k % per_lane]
        wanted[lane, item] += from_a * right[b_lane(j + size * (b + later)), k % per_lane]

    names = found[5].split("_")
    given = {2: (left, names[0]), 4: (right, names[-1]), 8: (addend, total)}
    inputs, operands = {}, []
    for first, (items, name) in given.items():
        words = as_registers(items, name)
        inputs |= dict(enumerate(words, first))
        operands.append(f"v[{first}:{first + len(words) - 1}]")
    code = f"s_mov_b64 exec, 1;; {opcode} {operands[2]}, {', '.join(operands)} {modifiers}"
    wanted = as_registers(wanted, total).view(np.uint32)
    np.testing.assert_array_equal(execute(code, inputs)[8 : 8 + len(wanted)], wanted)


@pytest.mark.parametrize("opcode", matrix.DECODERS)
def test_the_layout_of_a_matrix_instruction(opcode):
    multiply(opcode)


def test_broadcasts_of_a_matrix_instruction():
    multiply("v_mfma_f32_4x4x4_16b_f16", "cbsz:2 abid:1", a_block=lambda b: b - b % 4 + 1)
    multiply("v_mfma_i32_4x4x4_16b_i8", "cbsz:4 abid:9", a_block=lambda b: 9)
    multiply("v_mfma_f32_32x32x1_2b_f32", "blgp:2", b_lane=lambda lane: lane % 32 + 32)
    multiply("v_mfma_f32_16x16x4_4b_bf16", "blgp:3", b_lane=lambda lane: (lane + 16) % 64)


def test_the_rounding_of_a_matrix_instruction():
    tiny = {
        2: np.float32([2**-13] * 2).view(np.uint64),
        4: np.float32([1.5 * 2**-14] * 2).view(np.uint64),
    }
    code = "v_mfma_f32_16x16x8_xf32 v[8:11], v[2:3], v[4:5], 1.0"
    assert execute(code, tiny)[8, 0] == ONE + 1
    assert execute(code, tiny, settings=Settings(truncate_dots=True))[8, 0] == ONE
    assert execute(code, dict.fromkeys(range(2, 6), np.uint32([NAN])))[8, 0] == 0xFFC00000
    almost_more = dict.fromkeys(range(2, 6), np.uint32([ONE + 0x1FFF]))
    assert execute(code, almost_more)[8].view(np.float32)[0] == 9

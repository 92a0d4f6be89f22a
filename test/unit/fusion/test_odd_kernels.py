"""Loops over memory, custom combiners, assembly and wide numbers, each with its right value."""

import itertools

import pytest
import torch
import triton
import triton.language as tl

import opt_fuse
from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.expr.combiners import fold_constants
from opt_fuse.dialects_ext.numerics.formats import F32
from opt_fuse.passes.pipeline import default_pipeline, run_pipeline
from opt_fuse.passes.raising.assembly import why_not_lanewise
from opt_fuse.targets import arithmetic
from user_kernels.oracles import assert_equal, codes, fused, product


@triton.jit
def _copy(X, Y, count):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(Y + i, tl.load(X + i, i < count), i < count)


def copy(x):
    y = torch.empty_like(x)
    _copy[(triton.cdiv(x.numel(), 256),)](x, y, x.numel())
    return y


def reasons(program):
    return {remark.name for remark in program.remarks if remark.kind == "missed"}


@triton.jit
def _update(Y, Z, steps, FORM: tl.constexpr):
    i = tl.arange(0, 4)
    if FORM == "while":
        k = 0
        while k < steps:
            tl.store(Y + i, tl.load(Y + i) * 2)
            k += 1
    else:
        for k in range(steps):
            if FORM == "for":
                tl.store(Y + i, tl.load(Y + i) * 2)
            elif FORM == "nested":
                for j in range(4):
                    tl.store(Y + j, tl.load(Y + j) * 2)
            elif FORM == "ping-pong":
                tl.store(Z + i, tl.load(Y + i) * 2)
                tl.store(Y + i, tl.load(Z + i) + 1)
            elif FORM == "atomic":
                tl.store(Y + i, 5.0)
                tl.atomic_add(Y + i, 1.0)
            elif FORM == "atomic on every row":
                tl.store(Y + k, 1.0)
                for j in range(steps):
                    tl.atomic_add(Y + j, 1.0)
            elif FORM == "earlier trip":
                tl.store(Y + k, tl.load(Z))
                tl.store(Z, 7.0)
            elif FORM == "last wins":
                tl.store(Y + i, k + 0.5)


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("for", [8, 8, 8, 8]),
        ("while", [8, 8, 8, 8]),
        ("nested", [8, 8, 8, 8]),
        ("ping-pong", [15, 15, 15, 15]),
        ("atomic", [6, 6, 6, 6]),
        ("atomic on every row", [4, 3, 2, 1]),
        ("earlier trip", [3, 7, 7, 1]),
        ("last wins", [2.5, 2.5, 2.5, 2.5]),
    ],
)
def test_a_loop_that_updates_memory_runs_every_trip(form, expected):
    def chain(x):
        y = copy(x)
        _update[(1,)](y, torch.full((4,), 3.0), 3, form)
        return y

    program = fused(chain, torch.ones(4), launches=2)
    assert program.run(torch.ones(4)).tolist() == expected
    assert reasons(program) == {"carried-in-memory"}


@triton.jit
def _cleared_twice(X, Y):
    tl.store(Y + tl.arange(0, 4), 0.0)
    for k in range(4):
        tl.store(Y + k - 1, 0.0, k > 0)
        tl.store(Y + k, tl.load(X + k))


def test_a_store_that_repeats_an_earlier_one_keeps_its_place_in_the_order():
    def chain(x):
        y = torch.empty(4)
        _cleared_twice[(1,)](copy(x), y)
        return y

    assert fused(chain, torch.ones(4), launches=2).run(torch.ones(4)).tolist() == [0, 0, 0, 1]


@triton.jit
def _stored_each_trip(X, Y, Z):
    i = tl.arange(0, 4)
    for _ in range(3):
        tl.store(Z + i, tl.load(X + i) + 1)
    tl.store(Y + i, tl.load(Z + i) * 2)


def test_a_value_that_every_trip_stores_again_still_merges():
    def chain(x):
        y = torch.empty(4)
        _stored_each_trip[(1,)](copy(x), y, torch.empty(4))
        return y

    assert fused(chain, torch.ones(4)).run(torch.ones(4)).tolist() == [4] * 4


@triton.jit
def _either(a, b):
    return tl.where(a, a, b)


@triton.jit
def _both(a, b):
    return tl.where(a, b, a)


@triton.jit
def _differ(a, b):
    return a != b


@triton.jit
def _agree(a, b):
    return a == b


@triton.jit
def _combine(X, Y, COMBINE: tl.constexpr, NUMBER: tl.constexpr, LOOP: tl.constexpr):
    row = tl.program_id(0)
    if LOOP:
        total = tl.load(X + row * 4)
        for k in range(1, 4):
            total = COMBINE(total, tl.load(X + row * 4 + k))
    else:
        x = tl.load(X + row * 4 + tl.arange(0, 4))
        # `tl.reduce` takes no function that came as an argument.
        totals = tl.reduce(x, 0, _either), tl.reduce(x, 0, _both), tl.reduce(x, 0, _differ)
        total = totals[NUMBER] if NUMBER < 3 else tl.reduce(x, 0, _agree)
    tl.store(Y + row, total)


@pytest.mark.parametrize("loop", [False, True])
@pytest.mark.parametrize(
    ("combiner", "oracle"),
    [
        (_either, lambda count: count > 0),
        (_both, lambda count: count == 4),
        (_differ, lambda count: count % 2 == 1),
        (_agree, lambda count: count % 2 == 0),
    ],
    ids=["or", "and", "xor", "xnor"],
)
def test_boolean_combiners_on_every_input(combiner, oracle, loop):
    def chain(x):
        y = torch.empty(16, dtype=torch.bool)
        _combine[(16,)](
            copy(x), y, combiner, [_either, _both, _differ, _agree].index(combiner), loop
        )
        return y

    x = torch.tensor(list(itertools.product([False, True], repeat=4)))
    program = fused(chain, x, launches=2 if combiner is _agree and not loop else 1)
    assert_equal(program.run(x), oracle(x.sum(1)))


@triton.jit
def _assembly(X, Y, TEXT: tl.constexpr, STEP: tl.constexpr):
    row, i = tl.program_id(0), tl.arange(0, 512)
    x = tl.load(X + row * 512 + i * STEP)
    tl.store(Y + row * 512 + i, tl.inline_asm_elementwise(TEXT, "=r,r", [x], tl.int8, True, 4))


@triton.jit
def _transpose(X, Y):
    row, i = tl.program_id(0), tl.arange(0, 512)
    tl.store(Y + i * 2 + row, tl.load(X + row * 512 + i))


@pytest.mark.parametrize(
    ("text", "oracle", "launches"),
    [
        ("and.b32 $0, $1, 0x0f0f0f0f;", lambda x: x & 15, 1),
        ("prmt.b32 $0, $1, 0, 0x0123;", lambda x: x.view(2, -1, 4).flip(2).flatten(1), 2),
        ("and.b32 $0, $1, 0xff;", lambda x: x * (torch.arange(512) % 4 == 0), 2),
    ],
    ids=["lanewise", "mixing", "by place"],
)
def test_packed_assembly_moves_only_if_its_lanes_are_independent(text, oracle, launches):
    def chain(x):
        y, z = torch.empty_like(x), x.new_empty(512, 2)
        _assembly[(2,)](x, y, text, 1)
        _transpose[(2,)](y, z)
        return z

    x = codes(2, 512)
    program = fused(chain, x, launches=launches)
    assert_equal(program.run(x), oracle(x).t())
    assert reasons(program) == ({"opaque-assembly"} if launches == 2 else set())


@pytest.mark.parametrize("rows", [1, 2])
def test_packed_assembly_of_a_broadcast_value_gets_whole_packs(rows):
    def chain(x):
        y = torch.empty_like(x)
        _assembly[(rows,)](copy(x), y, "and.b32 $0, $1, 0x0f0f0f0f;", 0)
        return y

    x = codes(rows, 512)
    program = fused(chain, x)
    assert_equal(program.run(x), (x[:, :1] & 15).expand(rows, 512))
    assert "0x0f0f0f0f" in program.compile()[0].asm["ptx"]


_FP4 = "cvt.rn.satfinite.e2m1x2.f32"


@pytest.mark.parametrize(
    ("text", "pack", "operands", "result", "holds"),
    [
        (arithmetic.WIDEN_BF16.text, 2, (16,), 32, True),
        (arithmetic.ROUND_TO_BYTES[0, 255].text, 4, (32,), 8, True),
        (f"{_FP4} a, $3, $1; {_FP4} b, $4, $2; mov.b16 $0, {{a, b}};", 2, (32, 32), 8, True),
        (f"{_FP4} a, $2, $1; {_FP4} b, $4, $3; mov.b16 $0, {{a, b}};", 2, (32, 32), 8, False),
        ("shr.u32 t, $1, 4; and.b32 $0, t, 0x0f0f0f0f;", 4, (8,), 8, True),
        ("shr.u32 $0, $1, 4;", 4, (8,), 8, False),
        ("add.u32 $0, $1, 0x01010101;", 4, (8,), 8, False),
        ("fma.rn.f16x2 $0, $1, $2, $1;", 2, (16, 16), 16, True),
        ("lop3.b32 $0, $1, 0x000f000f, 0x64006400, 0xea;", 2, (16,), 16, True),
        ("lop3.b32 $0, $1, 0x000f000f, 0x64000000, 0xea;", 2, (16,), 16, False),
        ("cvt.rn.f16x2.f32 $0, $2, $1;", 2, (32,), 16, True),
        ("cvt.rn.f16x2.f32 $0, $1, $2;", 2, (32,), 16, False),
        ("tanh.approx.f32 $0, $1;", 1, (32,), 32, True),
        ("shfl.sync.bfly.b32 $0, $1, 1, 31, -1;", 1, (32,), 32, False),
        ("mov.u32 $0, %laneid;", 1, (32,), 32, False),
        ("v_rcp_f32 $0, $1", 1, (32,), 32, True),
        ("v_mov_b32 $0, $1 quad_perm:[1,0,3,2]", 1, (32,), 32, False),
        ("v_rcp_f32 $0, $1\nds_swizzle_b32 $0, $0 offset:1", 1, (32,), 32, False),
    ],
)
def test_which_assembly_is_one_function_of_each_lane(text, pack, operands, result, holds):
    assert (why_not_lanewise(text, "", pack, operands, result) is None) == holds


@triton.jit
def _mx_dot(A, A_SCALE, B, B_SCALE, C):
    i, k, group = tl.arange(0, 16), tl.arange(0, 64), tl.arange(0, 2)
    a, b = tl.load(A + i[:, None] * 64 + k), tl.load(B + i * 64 + k[:, None])
    at = i[:, None] * 2 + group
    c = tl.dot_scaled(a, tl.load(A_SCALE + at), "e4m3", b, tl.load(B_SCALE + at), "e4m3")
    tl.store(C + i[:, None] * 16 + i, c)


def test_mx_scales_that_cancel_neither_overflow_nor_vanish():
    def chain(*operands):
        c = torch.empty(16, 16)
        _mx_dot[(1,)](*operands, c)
        return copy(c)

    a, b = torch.full((16, 64), 448.0), torch.full((16, 64), 2.0**-9)
    a, b = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
    a_scale = torch.tensor([[254, 0]] * 16, dtype=torch.uint8)
    b_scale = torch.tensor([[0, 253]] * 16, dtype=torch.uint8)
    program = fused(chain, a, a_scale, b, b_scale, target="b200")
    expected = torch.full((16, 16), 32 * 448 * 2.0**-9 * 1.5)
    assert_equal(program.run(a, a_scale, b, b_scale), expected)
    assert program.compile()


@triton.jit
def _wide(X, Y, big, FORM: tl.constexpr):
    i = tl.arange(0, 16)
    wide = i.to(tl.int64)
    if FORM == "shifted product":
        value = (wide * 6364136223846793005) >> 33
    elif FORM == "near the top":
        value = wide + big
    elif FORM == "compared":
        value = wide + big > 0
    elif FORM == "unsigned":
        value = (i - 5).to(tl.uint64) < 8
    elif FORM == "divided":
        value = (wide - 5) // big + (wide - 5 >> 40)
    elif FORM == "remainder":
        value = (wide - 5).to(tl.uint64) % 1000
    elif FORM == "stepped":
        value = i
        for _ in range(12):
            value = value * 1664525 + 1013904223
    elif FORM == "squared":
        value = tl.program_id(0) + 3
        for _ in tl.static_range(30):
            value = value * value
    else:
        value = i
        for _ in tl.static_range(24):
            value = value % 7 * 5 + value // 7 + tl.program_id(0)
    tl.store(Y + i, tl.load(X + i) + value)


def _signed(number, bits=64):
    return (number + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def _repeated(step, count, value):
    for _ in range(count):
        value = step(value)
    return value


_BIG = 2**63 - 4
_WIDE = {
    "shifted product": lambda i: _signed(i * 6364136223846793005) >> 33,
    "near the top": lambda i: _signed(i + _BIG),
    "compared": lambda i: int(i < 4),
    "unsigned": lambda i: int(5 <= i < 13),
    "divided": lambda i: -(i < 5),
    "remainder": lambda i: (i - 5) % 2**64 % 1000,
    "stepped": lambda i: _signed(_repeated(lambda h: h * 1664525 + 1013904223, 12, i), 32),
    "squared": lambda i: _signed(pow(3, 2**30, 2**32), 32),
    "nested": lambda i: _repeated(lambda h: h % 7 * 5 + h // 7, 24, i),
}


@pytest.mark.parametrize("form", _WIDE)
def test_index_arithmetic_that_wraps_merges_with_its_value(form):
    def chain(x):
        y = torch.empty_like(x)
        _wide[(1,)](copy(x), y, _BIG, form)
        return y

    x = torch.zeros(16, dtype=torch.int64)
    assert fused(chain, x).run(x).tolist() == list(map(_WIDE[form], range(16)))


@triton.jit
def _add_one(X, Y):
    i = tl.arange(0, 16)
    tl.store(Y + i, tl.load(X + i) + 1)


def _three_launches(x):
    y = torch.empty_like(x)
    _add_one[(1,)](copy(x), y)
    return copy(y)


@pytest.mark.parametrize(
    "broken",
    [
        "raise_kernels.raise_launch",
        "group_builder._TensorBuilder.write",
        "fusion.proposals.merge",
        "select_tiles.best_tile",
        "emission.section.SectionEmitter._store",
    ],
)
def test_a_fault_in_opt_fuse_leaves_the_launches_as_they_were(broken, monkeypatch):
    x = torch.arange(16.0)
    program = opt_fuse.capture(_three_launches, x, target="h100")
    monkeypatch.setattr(f"opt_fuse.passes.{broken}", lambda *_, **__: 1 // 0)
    with pytest.raises(ZeroDivisionError):
        program.optimize("always")

    monkeypatch.delenv("OPT_FUSE_RAISE_INTERNAL_ERRORS")
    optimized = program.optimize("always")
    assert str(optimized) == str(program.optimize("never"))
    assert reasons(optimized) == {"internal-error"}
    assert all("ZeroDivisionError" in str(r) for r in optimized.remarks if r.kind == "missed")
    assert_equal(optimized.run(x), x + 1)


def test_a_constant_that_hardware_approximates_is_not_folded():
    """Padding is dropped where it folds to zero, and a GPU's 1 / 3 may not be NumPy's."""
    zero, one, three = (expr.const(number, F32) for number in (0, 1, 3))
    third = expr.op("arith.divf", [one, three])
    assert fold_constants(expr.op("arith.mulf", [zero, third])) is zero
    gap = expr.op("arith.subf", [expr.op("arith.mulf", [third, three]), one])
    assert fold_constants(gap) is gap


@triton.jit
def _cube(X, Y):
    i = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)
    x = tl.load(X + i)
    tl.store(Y + i, tl.dot(tl.dot(x, x).to(tl.int8), x))


def test_a_kernel_with_two_dots_in_a_row_is_never_tiled_again():
    def cube(x):
        y = torch.empty_like(x, dtype=torch.int32)
        _cube[(1,)](x, y)
        return y

    x = codes(32, 32)
    program = opt_fuse.capture(cube, x, target="h100")
    run_pipeline(program.module, default_pipeline("always", retile=True))
    assert "fuse.tile" not in str(program)
    assert_equal(program.run(x), product(product(x, x).to(torch.int8), x))

"""Run-time integers: an optimized program is right for any value of those that it does not pin."""

import re
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

import opt_fuse
from opt_fuse.dialects_ext import variables
from opt_fuse.dialects_ext.host import kernels_of
from opt_fuse.passes import fit_tiles
from opt_fuse.passes.pipeline import run_pipeline
from opt_fuse.passes.registry import parse_pipeline
from opt_fuse.runtime.program import Program
from user_kernels import maps, matmuls, oracles
from user_kernels.oracles import assert_equal

X, W = oracles.normal(4, 64, dtype=torch.float32) * 9, oracles.codes(32, 64).t()
FUSE = "raise-kernels{fusion=always},fuse-producers{fusion=always}"


@triton.jit(do_not_specialize=["n"])
def _uses(X, Y, n, HOW: tl.constexpr):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    x = tl.load(X + i)
    if HOW == "rand":
        x = tl.floor(x + tl.rand(n, i))
    elif HOW == "offsets":
        x += ((n + i) % 7).to(tl.float32)
    elif HOW == "divisor":
        x += (i // n).to(tl.float32)
    elif HOW == "where":
        x = tl.where(i < n, x, 0.0)
    elif HOW == "branch":
        if n > 2:
            x = -x
    elif HOW == "address":
        x += tl.load(X + n * 64 + i % 64)
    elif HOW == "load mask":
        x = tl.load(X + i, i < n, other=1.0)
    elif HOW == "trips":
        for _ in range(n):
            x += 1.0
    tl.store(Y + i, x.to(Y.dtype.element_ty), mask=i < n if HOW == "store mask" else None)


@triton.jit(do_not_specialize=["n", "seed"])
def _seeded_row(X, Y, n, seed):
    i = tl.arange(0, 64)
    tl.store(Y + i, tl.load(X + n * 64 + i) + ((seed + i) % 5).to(tl.float32))


def uses(x, n, how, dtype=torch.int8):
    y = x.new_zeros(x.shape, dtype=dtype)
    _uses[(x.numel() // 64,)](x, y, n, how)
    return y


def captured(function, *arguments, varying=()):
    text = str(opt_fuse.capture(function, *arguments, target="h100"))
    for number in varying:
        text = text.replace(f"variable = {number} : i32", f"variable = {number} : i32, fuse.varies")
    return opt_fuse.parse(text)


def with_values(program, values):
    """The program through text, with other values in its variables."""
    text = str(program)
    for number, value in values.items():
        assert number not in variables.pinned(program.host)
        text, count = re.subn(rf"(variable = {number} : i32[^}}]*\}}) -?\d+", rf"\1 {value}", text)
        assert count
    return opt_fuse.parse(text)


def after(program, pipeline):
    module = opt_fuse.parse(str(program)).module
    return Program(module, run_pipeline(module, parse_pipeline(pipeline)).remarks)


def as_written(function, *arguments):
    return opt_fuse.capture(function, *arguments).run(*filter(torch.is_tensor, arguments))


def chain(x, w, n, how):
    return matmuls.plain(uses(x, n, how), w)


def code(program):
    return [str(kernel) for kernel in kernels_of(program.module).values()]


@pytest.mark.parametrize(
    ("how", "first", "later"),
    [
        ("rand", 77, -5),
        ("rand", 1 << 40, (7 << 50) + 3),
        ("offsets", 0, 2**31 - 9),
        ("offsets", 1 << 40, 1 << 41),
        ("divisor", 1, 3),
        ("where", 256, 70),
        ("branch", 0, 3),
    ],
)
def test_an_integer_that_is_data_stays_an_argument(how, first, later):
    program, other = (captured(chain, X, W, n, how).optimize("always") for n in (first, later))
    assert program.launch_count == 1
    assert code(program) == code(other)
    expected = as_written(chain, X, W, later, how)
    assert not torch.equal(program.run(X, W), expected)
    assert_equal(with_values(program, {0: later}).run(X, W), expected)


def twice(x, first, second):
    return uses(uses(x, first, "offsets", x.dtype), second, "where", x.dtype)


@pytest.mark.parametrize("between", ["cse", "canonicalize", "sccp"])
def test_equal_variables_stay_distinct_through_text_and_mlir_passes(between):
    program = captured(twice, X, 64, 64)
    for pipeline in (between, "raise-kernels", between, "fuse-producers{fusion=always}", between):
        program = after(program, pipeline)
    program = after(program, f"select-tiles,emit-kernels,{between}")
    assert program.launch_count == 1
    assert_equal(with_values(program, {0: 3, 1: 100}).run(X), as_written(twice, X, 3, 100))


def test_a_variable_survives_split_k_and_a_second_run():
    split = f"{FUSE},select-tiles{{tile=16x32x32:split_k=2}},emit-kernels"
    program = with_values(after(captured(chain, X, W, 1, "offsets"), split), {0: 2})
    assert program.launch_count == 2
    again = program.optimize("always")
    assert "stale-plan" not in [remark.name for remark in again.remarks]
    assert_equal(with_values(again, {0: 4}).run(X, W), as_written(chain, X, W, 4, "offsets"))


def test_a_variable_survives_another_tile(monkeypatch):
    large = f"{FUSE},select-tiles{{tile=64x32x64}},emit-kernels"
    program = after(captured(chain, X, W, 1, "offsets"), large)
    (first,) = program.host.launches
    spills = iter([8])
    real = fit_tiles.compile_kernel

    def compiled(*arguments):
        found = real(*arguments)
        facts = {name: getattr(found, name) for name in ("gpu", "excess", "shared_bytes")}
        return SimpleNamespace(**facts, asm={"ttgir": ""}, spill_bytes=next(spills, 0))

    monkeypatch.setattr(fit_tiles, "compile_kernel", compiled)
    fitted = after(program, "fit-tiles")
    assert fitted.host.launches[0].kernel_name != first.kernel_name
    assert_equal(with_values(fitted, {0: 4}).run(X, W), as_written(chain, X, W, 4, "offsets"))


SHAPING = ["address", "load mask", "store mask", "trips"]


@pytest.mark.parametrize("how", SHAPING)
def test_an_integer_that_shapes_a_merged_launch_is_pinned(how):
    program = captured(chain, X, W, 3, how).optimize("always")
    assert (program.launch_count, variables.pinned(program.host)) == (1, {0})
    assert_equal(program.run(X, W), as_written(chain, X, W, 3, how))


def between_chains(x, n, how):
    return maps.add(maps.add(uses(maps.add(maps.add(x, x), x), n, how, x.dtype), x), x)


@pytest.mark.parametrize("how", SHAPING)
def test_a_launch_that_a_varying_integer_shapes_stays_between_its_fused_neighbours(how):
    program = captured(between_chains, X, 3, how, varying=[0]).optimize("always")
    assert program.launch_count == 3
    assert "varying-integer" in [remark.name for remark in program.remarks]
    assert_equal(with_values(program, {0: 2}).run(X), as_written(between_chains, X, 2, how))


def seeded_row(x, n, seed):
    y = x.new_empty(1, 64)
    _seeded_row[(1,)](x, y, n, seed)
    return maps.add(y, y)


def test_a_seed_stays_free_beside_a_pinned_position():
    program = captured(seeded_row, X, 2, 2, varying=[1]).optimize("always")
    assert (program.launch_count, variables.pinned(program.host)) == (1, {0})
    assert_equal(with_values(program, {1: 9}).run(X), as_written(seeded_row, X, 2, 9))


def beside_a_chain(x, y, n):
    return uses(x, n, "address"), maps.add(maps.add(y, y), y)


def test_a_launch_that_is_put_back_pins_nothing():
    original = captured(beside_a_chain, X, X + 1, 1)
    raised = after(original, FUSE)
    assert variables.pinned(raised.host) == {0}
    program = after(raised, "select-tiles,emit-kernels")
    assert program.launch_count == 2
    expected = as_written(beside_a_chain, X, X + 1, 3)
    assert_equal(with_values(program, {0: 3}).run(X, X + 1), expected)


def reads_a_row_of_an_intermediate(x, q, w, n):
    rows, y = x.new_zeros(4, 64), x.new_empty(1, 64)
    product = matmuls.plain(q, w, rows[:1].view(torch.int32))
    scaled = maps.add(product, product)
    _seeded_row[(1,)](rows, y, n, 0)
    return scaled, y


def test_a_write_that_is_dropped_since_another_launch_misses_it_keeps_that_pin():
    q, w = oracles.codes(1, 64), oracles.codes(64, 64).t()
    program = captured(reads_a_row_of_an_intermediate, X, q, w, 2)
    program = after(program, "raise-kernels,fuse-epilogue{fusion=always},select-tiles,emit-kernels")
    assert "_seeded_row" in [launch.kernel_name for launch in program.host.launches]
    assert (program.launch_count, variables.pinned(program.host)) == (2, {0})

"""A new batch size takes no pass where that is proven right, and gets the passes' own program."""

import gc
import runpy
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

import opt_fuse
from differential import mismatches, outputs
from launch_kernels import integers, layer, linear_oracle
from opt_fuse.dialects_ext import variables
from opt_fuse.kernels import w8a8
from opt_fuse.passes import fit_tiles
from opt_fuse.passes.planning.launch_cost import launch_costs
from opt_fuse.runtime import disk_cache
from opt_fuse.runtime.disk_cache import optimize_cached
from opt_fuse.runtime.resizing.guessing import Guesser
from opt_fuse.support.caches import BoundedCache
from opt_fuse.targets.gpus import gpu_named
from opt_fuse.targets.store import Store
from resized import fuzz_sizes, optimized_quickly, summary
from stand_in import StandIn
from user_kernels import maps, matmuls, oracles, quantizers


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPT_FUSE_CACHE_DIR", str(tmp_path))
    return tmp_path / "programs"


def routes(function, arguments_at, sizes, target="h100", fusion="always", runs=True, **options):
    """Whether each size took no pass. Each must be the passes' program, with the right values."""
    quick = []
    for rows in sizes:
        arguments = arguments_at(rows)
        original = opt_fuse.capture(function, *arguments, target=target)
        program, is_quick = optimized_quickly(original, fusion=fusion, **options)
        assert summary(program) == summary(original.optimize(fusion, **options))
        if runs:
            expected, actual = (outputs(each.run, arguments) for each in (original, program))
            assert not mismatches(expected, actual, program.guarantees)
        quick.append(is_quick)
    return quick


@pytest.mark.parametrize(
    ("kind", "target", "sizes"),
    [
        ("fp8-rowwise", "h100", (16, 9, 15)),
        ("fp8-rowwise", "mi300x", (100, 65, 128)),
        ("fp8-blockwise", "h100", (32, 17, 31)),
        ("fp8-blockwise", "h100", (40, 33, 64)),
        ("int4", "h100", (3, 4)),
        ("fp8-rowwise", "h100", (4096, 3585, 3713, 4000)),
    ],
    ids=str,
)
def test_an_mlp_takes_the_passes_once_for_a_bucket(root, kind, target, sizes, folder):
    example = runpy.run_path(root / "examples" / "quantized_mlp.py")

    def arguments(rows):
        return example["mlp_arguments"](kind, rows, 4096, 14336, target, "meta")

    quick = routes(example["MLPS"][kind], arguments, sizes, target, "auto", runs=False)
    assert quick == [False] + [True] * (len(sizes) - 1)
    assert len(list(folder.iterdir())) == 1


@pytest.mark.parametrize("target", ["h100", "mi300x"])
def test_the_compiled_code_is_right_at_each_size(target):
    for rows in (20, 17, 31, 32):
        arguments = layer(rows, 32, 64)
        original = opt_fuse.capture(w8a8.linear, *arguments, target=target)
        program, is_quick = optimized_quickly(original, fusion="always")
        assert is_quick == (rows != 20)
        assert torch.equal(program.run(*arguments, executor="emulator"), linear_oracle(*arguments))


def test_a_resized_program_launches():
    with StandIn("h100"):
        for rows in (7, 5, 8):
            arguments = layer(rows, 32, 64)
            program = optimize_cached(opt_fuse.capture(w8a8.linear, *arguments), fusion="always")
            assert torch.equal(
                program.run(*arguments, executor="triton"), linear_oracle(*arguments)
            )


STYLES = [(each, matmuls.plain) for each in quantizers.STYLES]
STYLES += [(quantizers.whole_row, each) for each in matmuls.STYLES[1:]]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("quantize", "matmul"), STYLES)
def test_any_style_of_kernel_is_right(quantize, matmul):
    def linear(x, w, w_scale):
        q, q_scale = quantize(x)
        return maps.dequantize(matmul(q, w), q_scale, w_scale)

    quick = routes(linear, lambda rows: oracles.layer(rows, 40, 96), (37, 51, 33))
    # A clamp reads the last row for others, and partial sums have the batch size in a stride.
    assert quick[-1] == (quantize is not quantizers.clamped and "second" not in matmul.__name__)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 100), marks=pytest.mark.slow)])
def test_generated_chains_are_right_at_other_sizes(seeds):
    failures, quick = zip(*map(fuzz_sizes, seeds), strict=True)
    assert not any(failures) and any(quick)


@triton.jit(do_not_specialize=["seed"])
def _step(X, Y, rows, seed, HOW: tl.constexpr):
    row, column = tl.program_id(0) * 4 + tl.arange(0, 4)[:, None], tl.arange(0, 32)[None, :]
    live, source = row < rows, row
    if HOW == "reversed":
        source = rows - 1 - row
    elif HOW == "next row":
        source = tl.minimum(row + 1, rows - 1)
    elif HOW == "first row":
        source = row * 0
    elif HOW == "wrapped":
        source = row % rows
    x = tl.load(X + source * 32 + column, live, other=0)
    if HOW == "position":
        x += row * 3 + column
    elif HOW == "seed":
        x += (seed + row * 32 + column) % 7
    elif HOW == "shift":
        x += tl.load(X + row * 32 + (column + seed) % 32, live, other=0)
    elif HOW == "size":
        x += rows
    elif HOW == "last row":
        x = tl.where(row == rows - 1, 0, x)
    elif HOW == "one size":
        x = tl.where(rows == 45, -x, x)
    elif HOW == "even sizes":
        live &= row < rows // 2 * 2
    elif HOW == "fewer rows":
        live &= row < 50
    tl.store(Y + row * 32 + column, x, live)


def stepped(x, how="plain", seed=5, grid=None):
    y = torch.zeros_like(x)
    _step[(grid or triton.cdiv(len(x), 4),)](x, y, len(x), seed, how)
    return y


def twice(how, **options):
    return lambda x: stepped(stepped(x, how, **options))


def matrix(rows):
    return [integers(rows, 32, seed=rows)]


SIZES = (40, 45, 33, 63, 64)


@pytest.mark.parametrize("how", ["plain", "wrapped", "position", "seed", "shift"])
def test_rows_that_keep_to_themselves_are_quick(how):
    assert routes(twice(how), matrix, SIZES) == [False, True, True, True, True]


@pytest.mark.parametrize(
    "how",
    [
        "reversed",
        "next row",
        "first row",
        "size",
        "last row",
        "one size",
        "even sizes",
        "fewer rows",
    ],
)
def test_what_depends_on_the_size_takes_the_passes(how):
    assert not any(routes(twice(how), matrix, SIZES))
    program = optimize_cached(
        opt_fuse.capture(twice(how), *matrix(41), target="h100"), fusion="always"
    )
    (remark,) = (each for each in program.remarks if each.name == "size-by-size")
    assert "@_step" in remark.message


def test_a_program_that_leaves_the_formulas_is_not_served():
    def function(x):
        return stepped(stepped(x, grid=3 if len(x) == 45 else None))

    assert routes(function, matrix, (40, 45, 33)) == [False, False, True]


@triton.jit
def _times(X, Y, factor):
    offsets = tl.program_id(0) * 32 + tl.arange(0, 32)
    tl.store(Y + offsets, tl.load(X + offsets) * factor)


def times(factor):
    def function(x):
        _times[(len(x),)](x, y := torch.empty_like(x), factor)
        return stepped(y)

    return function


def test_another_integer_is_another_program():
    quick = [routes(times(factor), matrix, [rows]) for factor, rows in enumerate((41, 42), 2)]
    quick += [routes(times(factor), matrix, [rows]) for factor, rows in enumerate((51, 52), 2)]
    assert quick == [[False], [False], [True], [True]]


@pytest.mark.parametrize(("how", "is_free"), [("seed", True), ("shift", False)])
def test_a_variable_may_change_unless_it_is_pinned(how, is_free):
    assert routes(twice(how, seed=5), matrix, [40]) == [False]
    assert routes(twice(how, seed=9), matrix, [45]) == [is_free]
    program = optimize_cached(opt_fuse.capture(twice(how), *matrix(50)), fusion="always")
    assert bool(variables.pinned(program.host)) != is_free


@triton.jit
def _running_total(X, Y, rows):
    row, column = tl.arange(0, 64)[:, None], tl.arange(0, 32)[None, :]
    x = tl.load(X + row * 32 + column, row < rows, other=0)
    tl.store(Y + row * 32 + column, tl.cumsum(x, 0), row < rows)


def test_steps_that_are_not_understood_come_from_the_new_program():
    def function(x):
        y = stepped(stepped(x))
        _running_total[(1,)](y, total := torch.empty_like(y), len(y))
        return stepped(stepped(total.flip(0).cumsum(0, dtype=torch.int32)))

    assert routes(function, matrix, SIZES) == [False, True, True, True, True]


def test_torch_operators_that_merge_are_proven_at_each_size():
    def function(x):
        y = stepped(x).float()
        return stepped((y / y.abs().amax(-1, keepdim=True) * 100).to(x.dtype)).flip(1) + x

    assert routes(function, matrix, SIZES) == [False, True, True, True, True]


def test_rows_that_are_made_of_nothing_grow_with_the_batch():
    def function(x):
        return stepped(stepped(x) + torch.zeros_like(x[:, :1]).to(torch.int8))

    assert routes(function, matrix, SIZES[:3]) == [False, True, True]


def test_a_wrong_guess_of_what_grows_loses_no_merge():
    def function(x):
        return stepped(stepped(x) + x.new_ones(2, len(x), 1)[1].neg())

    with mock.patch.object(Guesser, "_made_up_rows", return_value={}):
        assert not routes(function, matrix, SIZES[:1])[0]


@pytest.mark.parametrize(
    "operators",
    [
        lambda y: y.flip(0),
        lambda y: y - y.amax(0),
        lambda y: y.roll(1, 0),
        lambda y: torch.cat((y[1:], y[:1] * 2)),
        lambda y: y * len(y),
        lambda y: y.triu(len(y) - 8),
    ],
)
def test_torch_operators_that_depend_on_the_size_take_the_passes(operators):
    assert not any(routes(lambda x: stepped(operators(stepped(x))), matrix, SIZES[:3]))


def test_a_slice_of_each_row():
    @triton.jit
    def second_half(X, Y):
        row, column = tl.program_id(0), tl.arange(0, 32)
        tl.store(Y + row * 32 + column, tl.load(X + row * 64 + column))

    def function(x):
        second_half[(len(x),)](x[:, 32:], y := x.new_empty(len(x), 32))
        return stepped(y)

    quick = routes(function, lambda rows: [integers(rows, 64)], SIZES)
    assert quick == [False, True, True, True, True]


def test_rows_may_lie_on_several_axes():
    def function(x):
        return stepped(stepped(x.view(-1, 32))).view(x.shape)

    shapes = iter([(3, 11), (5, 8), (1, 63), (2, 32)])
    quick = routes(function, lambda _: [integers(*next(shapes), 32)], range(4))
    assert quick == [False, True, True, True]


def test_a_wrong_guess_is_mended_by_a_second_size():
    @triton.jit
    def first_columns(X, Y, columns):
        offsets = tl.program_id(0) * 64 + tl.arange(0, 64)
        tl.store(Y + offsets, tl.load(X + offsets, tl.arange(0, 64) < columns, other=1))

    def function(x):
        first_columns[(len(x),)](x, y := torch.empty_like(x), 40)
        first_columns[(len(x),)](y, z := torch.empty_like(x), 40)
        return z

    quick = routes(function, lambda rows: [integers(rows, 64)], (40, 45, 50, 39))
    assert quick == [False, False, True, True]


def test_the_options_and_the_tuning_store_tell_templates_apart():
    assert routes(twice("plain"), matrix, (40, 41)) == [False, True]
    assert routes(twice("plain"), matrix, (42, 43), fusion="never") == [False, True]
    assert routes(twice("plain"), matrix, (44, 45), batch_invariant=True) == [False, True]
    Store(gpu_named("h100")).create()
    assert routes(twice("plain"), matrix, (46, 47)) == [False, True]


def test_a_resized_program_keeps_its_plans():
    for rows in (64, 37):
        original = opt_fuse.capture(w8a8.linear, *layer(rows, 32, 64), target="h100")
        program = opt_fuse.parse(str(optimize_cached(original)))
    gpu = gpu_named("h100")
    assert launch_costs(program.module, gpu) == launch_costs(original.optimize().module, gpu)
    again, arguments = program.optimize("always"), layer(37, 32, 64)
    assert "stale-plan" not in [remark.name for remark in again.remarks]
    assert torch.equal(again.run(*arguments), linear_oracle(*arguments))
    edited = opt_fuse.parse(str(program).replace("array<i64: 37, 64>", "array<i64: 36, 64>"))
    assert "stale-plan" in [remark.name for remark in edited.optimize("always").remarks]


def test_tiles_are_fitted_once_for_a_bucket(monkeypatch):
    seen = []

    def compile_kernel(kernel, gpu, options):
        """The first kernel spills."""
        seen.append(kernel.get_asm(use_local_scope=True))
        spills = 8 * (seen[-1] == seen[0])
        return SimpleNamespace(
            gpu=gpu, excess=None, asm={"ttgir": ""}, spill_bytes=spills, shared_bytes=0
        )

    monkeypatch.setattr(fit_tiles, "compile_kernel", compile_kernel)
    counts = []
    for rows in (40, 33, 64):
        arguments = layer(rows, 256, 512)
        original = opt_fuse.capture(w8a8.linear, *arguments, target="h100")
        fitted = optimize_cached(original, fusion="always").fitted()
        assert fitted.remarks[-1].name == "gave-way" and fitted.fitted() is fitted
        assert torch.equal(fitted.run(*arguments), linear_oracle(*arguments))
        counts.append(len(seen))
    assert len(set(counts)) == 1


@pytest.mark.parametrize("size", [1, 1000])
def test_a_damaged_template_is_made_again(folder, size, monkeypatch):
    assert routes(twice("plain"), matrix, [40]) == [False]
    (entry,) = folder.iterdir()
    entry.write_bytes((sound := entry.read_bytes())[:-size])
    monkeypatch.setattr(disk_cache, "_buckets", BoundedCache(1))
    assert routes(twice("plain"), matrix, (40, 41)) == [False, True]
    assert entry.read_bytes() == sound


def test_threads_make_one_template(folder):
    originals = [opt_fuse.capture(twice("plain"), *matrix(rows)) for rows in range(33, 39)]
    with ThreadPoolExecutor(len(originals)) as pool:
        programs = list(pool.map(optimize_cached, originals))
    assert len(list(folder.iterdir())) == 1
    for rows, program in enumerate(programs, 33):
        assert torch.equal(program.run(*matrix(rows)), *matrix(rows))


def test_another_process_finds_the_template():
    script = """
import sys, opt_fuse
from launch_kernels import layer, linear_oracle
from opt_fuse.kernels import w8a8
from resized import optimized_quickly
arguments = layer(int(sys.argv[1]), 32, 64)
program, is_quick = optimized_quickly(opt_fuse.capture(w8a8.linear, *arguments), fusion="always")
print(is_quick, program.run(*arguments).equal(linear_oracle(*arguments)))
"""
    said = [subprocess.check_output([sys.executable, "-c", script, n]) for n in ("64", "35")]
    assert [each.split() for each in said] == [[b"False", b"True"], [b"True", b"True"]]


@pytest.mark.parametrize("how", ["plain", "size"])
def test_no_program_outlives_its_user(how):
    programs = []
    for rows in range(33, 38):
        original = opt_fuse.capture(twice(how), *matrix(rows))
        programs += map(weakref.ref, (original, optimize_cached(original, fusion="always")))
    del original
    gc.collect()
    assert not any(program() for program in programs)


def test_calls_that_cannot_be_proved_do_not_spoil_a_bucket_for_those_that_can():
    @triton.jit
    def double(x_ptr, y_ptr, live):
        row = tl.program_id(0)
        at = row * 32 + tl.arange(0, 32)
        tl.store(y_ptr + at, tl.load(x_ptr + at, row < live) * 2, row < live)

    def function(x, live):
        y = torch.zeros_like(x)
        double[(len(x),)](x, y, live)
        return y

    quick = []
    for rows, live in [(40, 20), (37, 21), *((rows, rows) for rows in range(41, 46))]:
        x = integers(rows, 32)
        program, is_quick = optimized_quickly(opt_fuse.capture(function, x, live), fusion="always")
        assert torch.equal(program.run(x), x * 2 * (torch.arange(rows) < live)[:, None])
        quick.append(is_quick)
    assert quick[-3:] == [True] * 3

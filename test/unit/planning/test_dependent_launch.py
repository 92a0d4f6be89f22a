"""Dependent launch, and the weights that a kernel requests before its wait."""

import math
import re

import numpy as np
import pytest
import torch

import opt_fuse
from dependent_kernels import pair, shift
from few_rows import BF16, F16, I32, U8, packed, plain, quantized
from launch_kernels import integers, subtract
from layer_kernels import capture_matmul, capture_w8a8, matmul, optimized
from opt_fuse.dialects_ext.bindings import walk
from opt_fuse.dialects_ext.numerics.formats import shape_of
from opt_fuse.dialects_ext.timing_ops import Timing, timing_of
from opt_fuse.passes.emit_kernels import EmitKernels
from opt_fuse.passes.pipeline import run_pipeline
from opt_fuse.passes.raise_kernels import RaiseKernels
from opt_fuse.runtime.emulator import MissingWait, StrayLoad
from opt_fuse.runtime.emulator.memory import GlobalMemory
from opt_fuse.targets.cost.problems import Matmul, Operand
from opt_fuse.targets.cost.search_space import variations
from opt_fuse.targets.gpus import GPUS
from stand_in import StandIn

X, BIAS = integers(128), integers(128, seed=1)


def fused(function, target="h100", **options):
    return opt_fuse.capture(function, X, BIAS, target=target).optimize("always", **options)


def dependent(program):
    return [launch.options.get("launch_pdl", False) for launch in program.host.launches]


def triggers(program, position):
    return bool(program.host.scalar(program.host.launches[position].operands[-1]))


def timing(program):
    return [kind for op in walk(program.module.operation) if (kind := timing_of(op))]


@pytest.mark.parametrize("style", ["waits", "triggers-first", "loads-x-first", "never-waits"])
def test_authors_dependent_kernels_merge_into_one_that_waits(style):
    program = fused(lambda x, bias: pair(x, bias, style))
    assert dependent(program) == [True] and timing(program) == [Timing.WAIT, Timing.TRIGGER]
    for executor in ("evaluator", "emulator"):
        assert torch.equal(program.run(X, BIAS, executor=executor), X + 2 * BIAS)


@pytest.mark.parametrize(
    ("style", "stays_dependent"),
    [
        ("waits", True),
        ("loads-bias-first", True),
        ("loads-x-first", False),
        ("stores-first", False),
        ("never-waits", False),
        ("waits-in-a-branch", False),
        ("triggers-first", False),
    ],
)
def test_an_authors_kernel_stays_dependent_only_where_that_is_safe(style, stays_dependent):
    program = fused(lambda x, bias: shift(pair(x, bias), bias, style, scans=True))
    assert dependent(program) == [True, stays_dependent] and triggers(program, 0)
    assert ("early-access" not in {remark.name for remark in program.remarks}) == stays_dependent
    assert str(opt_fuse.parse(str(program)).optimize("always")) == str(program)


def test_an_early_load_whose_producer_was_merged_into_the_launch_before():
    def function(x, bias):
        first = shift(x, bias)
        return shift(first, bias), shift(first, x, "loads-x-first", scans=True)

    original = opt_fuse.capture(function, X, BIAS, target="h100")
    assert dependent(original.optimize("never")) == [False, False, True]
    for program in (original, original.optimize("always")):
        result = program.run(X, BIAS, executor="emulator")[1]
        assert result.tolist() == (2 * X + BIAS).cumsum(0).tolist()
    assert dependent(program) == [True, False]


def test_an_early_load_that_comes_to_follow_unknown_work():
    def function(x, bias):
        first = shift(x, bias)
        return shift(first, shift(x, bias, "loads-bias-first", scans=True))

    assert dependent(fused(function)) == [False, True]


def test_a_trigger_goes_when_the_launch_that_it_was_for_moves_away():
    def function(x, bias):
        first = shift(x, bias)
        return shift(first, bias, "waits", scans=True), shift(first, bias)

    original = opt_fuse.capture(function, X, BIAS, target="h100")
    assert timing(original.optimize("never")) == timing(original)
    program = original.optimize("always")
    assert dependent(program) == [True, True] and timing(program).count(Timing.TRIGGER) == 1
    assert "no-trigger" in {remark.name for remark in program.remarks}


def test_an_emitted_launch_that_comes_last_in_a_later_run_stops_triggering():
    program = fused(lambda x, bias: shift(pair(x, bias), bias, scans=True))
    run_pipeline(program.module, [RaiseKernels()])
    program.host.launches[1].op.erase()
    run_pipeline(program.module, [EmitKernels()])
    assert not triggers(program, 0)


def test_no_kernel_lets_an_unknown_launch_start_early():
    def function(x, bias):
        y = pair(pair(x, bias).sort().values, bias)
        return pair(shift(y, bias, scans=True), bias)

    program = fused(function)
    assert [triggers(program, position) for position in (0, 1, 3)] == [False, True, False]
    assert len({launch.kernel_name for launch in program.host.launches}) == 2


@pytest.mark.parametrize("target", ["a100", "mi300x"])
def test_another_gpu_gets_plain_launches(target):
    program = fused(lambda x, bias: shift(pair(x, bias), bias, "waits", scans=True))
    for compiled in (moved := program.retargeted(target)).compile():
        assert not getattr(compiled.kernel.metadata, "launch_pdl", False)
    assert moved.run(X, BIAS, executor="emulator").tolist() == (X + 3 * BIAS).cumsum(0).tolist()
    assert not timing(fused(pair, target)) and dependent(fused(pair, target)) == [False]


@pytest.mark.parametrize("inline_asm", [True, False])
def test_the_driver_is_told(inline_asm):
    program = fused(pair, inline_asm=inline_asm)
    with StandIn("h100") as gpu:
        assert torch.equal(program.run(X, BIAS, executor="triton"), X + 2 * BIAS)
    assert [launch.dependent for launch in gpu.launches] == [inline_asm]


@pytest.mark.parametrize("operator", [torch.mm, lambda *pair: torch.cumsum(pair[0], 0)])
def test_no_trigger_starts_an_operator_that_stays_with_torch(operator):
    def function(x, w):
        return operator((x @ w).relu(), w)

    x, w = torch.ones(16, 16), torch.ones(16, 16)
    program = opt_fuse.capture(function, x, w, target="h100").optimize("always")
    (launch,) = program.host.launches
    assert program.operator_count == 1 and program.host.scalar(launch.operands[-1]) == 0


def test_the_emulator_refuses_an_emitted_kernel_that_does_not_wait():
    text = re.sub(r".*griddepcontrol\.wait.*\n", "", str(fused(pair)))
    with pytest.raises(MissingWait, match="uses global memory before"):
        opt_fuse.parse(text).run(X, BIAS, executor="emulator")


def test_a_tile_turns_it_off_and_the_tuner_times_that():
    tile = opt_fuse.Tile.parse("16x64x128:dependent_launch=0:prefetch_kb=0")
    problem = Matmul(16, 4096, 4096, Operand(8), Operand(8), "int8", any_schedule=True)
    assert tile in variations(opt_fuse.Tile.parse("16x64x128"), problem, GPUS["h100"])
    layer = capture_w8a8(1, 256, 512, "h100")
    for knobs, expected in (("", [Timing.PREFETCH]), (":prefetch_kb=0", [])):
        program = optimized(layer, "always", tile="16x64x128:dependent_launch=0" + knobs)
        assert dependent(program) == [False] and timing(program) == expected


def test_w8a8_requests_30_kb_for_each_core_before_any_barrier():
    program = capture_w8a8(1, 4096, 4096, "h100").optimize()
    (launch,), (compiled,) = program.host.launches, program.compile()
    pattern = r"CCTL\.E\.PF2|ACQBULK|PREEXIT|BAR|LDG|STG"
    order = re.findall(rf"\b({pattern})", compiled.asm["sass"])
    requests = order.index("ACQBULK")
    assert set(order[:requests]) == {"CCTL.E.PF2"} and compiled.kernel.metadata.launch_pdl
    lines = requests * 32 * launch.options["num_warps"] * launch.grid[0]
    assert 128 * lines >= 30 * 1024 * GPUS["h100"].cores


@pytest.mark.parametrize(("m", "n"), [(16, 1024), (1, 14336), (4096, 4096), (4096, 16)])
def test_only_a_product_that_waits_for_memory_prefetches(m, n):
    program = optimized(capture_matmul(m, n, 4096, "int8", "int8", "h100"), "always", retile=True)
    requests = (op for op in walk(program.module.operation) if timing_of(op) is Timing.PREFETCH)
    lines = sum(math.prod(shape_of(op.result.type)) for op in requests)
    each_core = 128 * lines * program.host.launches[0].grid[0] / GPUS["h100"].cores
    assert each_core >= 30 * 1024 if m != n else not lines


def gate_and_up(m, n, k, target):
    _, (a, b), both = plain(m, 2 * n, k, target, torch.int8)

    def function(a, b):
        return subtract(matmul(a, b[:n]).view(-1), matmul(a, b[n:]).view(-1))

    return function, (a, b), (both[:, :n] - both[:, n:]).flatten()


@pytest.mark.parametrize(
    ("layer", "tile"),
    [
        (quantized(3, 70, 384, "h100"), "16x32x128"),
        (packed(1, 40, 768, "h100", BF16, U8), "16x32x64:split_k=3"),
        (packed(1, 40, 768, "h100", BF16, U8), "16x32x64:split_k=3:one_launch=1"),
        (packed(2, 64, 192, "h100", F16, I32, layout="kn"), "16x32x64"),
        (gate_and_up(1, 32, 256, "h100"), "16x32x128"),
    ],
    ids=["ragged", "split", "split-in-one", "packed-along-n", "gate-and-up"],
)
def test_small_weights_are_requested_whole_and_no_further(layer, tile, monkeypatch):
    function, arguments, expected = layer
    program = opt_fuse.capture(function, *arguments, target="h100")
    program, requested = optimized(program, "always", tile=tile, retile=True), []
    monkeypatch.setattr(GlobalMemory, "prefetch", lambda _, addresses: requested.extend(addresses))
    assert torch.equal(program.run(*arguments, executor="emulator"), expected)
    offsets = np.unique(requested) - min(requested)
    assert offsets.tolist() == list(range(0, arguments[1].nbytes, 128))


def test_the_emulator_refuses_a_prefetch_outside_every_buffer():
    function, arguments, _ = quantized(1, 24, 256, "h100")
    program = opt_fuse.capture(function, *arguments, target="h100")
    text = str(optimized(program, "always", tile="16x32x128")).replace("@$2 prefetch", "prefetch")
    with pytest.raises(StrayLoad, match="a prefetch"):
        opt_fuse.parse(text).run(*arguments, executor="emulator")


def test_a_file_from_triton_3_9_has_ops_for_the_wait_and_the_trigger():
    text = str(opt_fuse.capture(pair, X, BIAS, "waits", target="h100"))
    assembly = r'(%\w+ = )?tt.elementwise_inline_asm "griddepcontrol\.(\w+);.* -> i32'
    text, count = re.subn(assembly, r"tt.grid_dependency_\2", text)
    assert count == 2 and opt_fuse.parse(text).optimize("always").launch_count == 1

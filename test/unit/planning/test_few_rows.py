"""The schedules for small batches: their values, and the code that they compile to."""

import pytest
import torch

import opt_fuse
from few_rows import CASES, quantized
from layer_kernels import capture_matmul, optimized
from loop_figures import figures_of
from opt_fuse.targets.store import FOLDER_VARIABLE
from opt_fuse.targets.tiles import ImpossibleTile
from served_layers import LAYERS
from stand_in import StandIn


@pytest.mark.parametrize("target", ["h100", "mi300x"])
@pytest.mark.parametrize("name", CASES)
def test_compiled_code_gives_the_exact_product(name, target):
    program, arguments, expected = CASES[name].build(target)
    (launch,) = program.host.launches
    assert CASES[name].tile.rpartition(":")[2].partition("=")[0] in str(launch.op)
    assert torch.equal(program.run(*arguments, executor="emulator"), expected)
    assert torch.equal(program.run(*arguments), expected)


@pytest.mark.parametrize("name", ["words-of-bytes", "gemv-prologue"])
@pytest.mark.parametrize(("target", "other"), [("h100", "mi300x"), ("mi300x", "h100")])
def test_a_kernel_moves_to_the_other_vendor(name, target, other):
    program, arguments, expected = CASES[name].build(target, inline_asm=name != "gemv-prologue")
    assert torch.equal(program.retargeted(other).run(*arguments, executor="emulator"), expected)


def test_words_need_no_inline_assembly():
    program, arguments, expected = CASES["words-high-first"].build("h100", inline_asm=False)
    assert "inline_asm" not in str(program)
    assert torch.equal(program.run(*arguments), expected)


def test_a_gemv_refuses_a_dot_that_rounds_its_operands():
    with pytest.raises(ImpossibleTile, match="only a matrix instruction rounds"):
        optimized(capture_matmul(1, 64, 64, "tf32", "tf32", "h100"), tile="1x8x64:gemv=1")


def test_swapping_keeps_fp8_sums_short():
    """The author's 16 rows were added in f32. `wgmma` would add all of K in 14 bits."""
    program = capture_matmul(16, 64, 1024, "float8_e4m3fn", "float8_e4m3fn", "h100")
    assert "maxNumImpreciseAcc = 128 " in str(optimized(program, tile="16x64x512:swap_operands=1"))


@pytest.mark.parametrize(
    ("name", "target", "m", "most_ipb", "least_kb"),
    [
        ("w4a16", "h100", 1, 7, 30),
        ("w4a16", "mi300x", 16, 11, 11),
        ("block-fp8", "h100", 16, 3, 30),
        ("block-fp8", "mi300x", 1, 3, 11),
    ],
)
def test_auto_streams_the_served_layers(name, target, m, most_ipb, least_kb):
    layer, shape = LAYERS[name], (8192, 28672)
    figures = figures_of(layer.capture(m, *shape, target).optimize(), *shape, layer.bits)
    assert figures.ipb <= most_ipb and figures.flight_kb >= least_kb
    assert figures.has_native_fp8 == (name == "block-fp8") and not figures.compiled.spill_bytes


@pytest.mark.parametrize("target", ["h100", "mi300x"])
def test_one_row_of_w8a8_asks_for_its_weights_first(target):
    program = optimized(LAYERS["w8a8"].capture(1, 4096, 4096, target), inline_asm=False)
    figures = figures_of(program, 4096, 4096, 8)
    assert figures.tile.gemv and figures.requests_weights_first


def test_the_plain_schedule_keeps_the_merges_and_sets_no_knob_for_speed():
    program = LAYERS["w8a8"].capture(1, 4096, 4096, "h100").optimize(plain=True)
    (launch,) = program.host.launches
    assert "gemv" not in str(launch.op) and "launch_pdl" not in str(launch.op)


def test_the_tuner_times_the_plain_schedule(tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    program = LAYERS["w8a8"].capture(1, 64, 512, "h100")
    assert "gemv" in str(program.optimize())

    def timer(each):
        return each.launch_count + ("gemv" in str(each)) / 2

    tuned = opt_fuse.tune(program, timer=timer, tiles=1, log=False)
    assert tuned.microseconds == 1 and "gemv" not in str(program.optimize())


@pytest.mark.parametrize("plain_cost", [0.5, 1.5])
def test_the_first_use_times_the_plain_schedule(plain_cost):
    function, arguments, expected = quantized(1, 64, 512, "h100")
    with StandIn("h100") as gpu:
        gpu.cost = lambda launch: (
            1 if launch.dependent or "fused" not in launch.name else plain_cost
        )
        fused = opt_fuse.fuse(function, executor="triton", strict=True)
        fused(*arguments)
        del gpu.launches[:]
        assert torch.equal(fused(*arguments), expected)
        assert [launch.dependent for launch in gpu.launches] == [plain_cost > 1]


@pytest.mark.parametrize("m", [1, 16, 512])
@pytest.mark.parametrize("name", ["block-fp8", "w8a8"])
def test_q_k_and_v_quantize_their_input_once(name, m):
    layer, operands = LAYERS[name], []
    for n in (4096, 1024, 1024):
        x, *weights = layer.operands(m, n, 4096, "h100")
        operands += weights

    def attention(x, *weights):
        return [layer.function(x, *weights[at : at + 2]) for at in (0, 2, 4)]

    program = opt_fuse.capture(attention, x, *operands, target="h100").optimize()
    names = [launch.kernel_name for launch in program.host.launches]
    assert len(names) <= 4 and sum("matmul" not in each for each in names) <= 1, names

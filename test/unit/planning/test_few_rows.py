"""The schedules for small batches: their values, and the code that they compile to."""

import runpy

import pytest
import torch

import opt_fuse
from few_rows import CASES, case, drawn, packed, quantized
from layer_kernels import capture_matmul, meta, optimized
from loop_figures import figures_of
from opt_fuse import kernels
from opt_fuse.passes import fit_tiles
from opt_fuse.targets.compile import CompileError, compile_kernel
from opt_fuse.targets.gpus import gpu_named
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


@pytest.mark.slow
@pytest.mark.parametrize("target", ["h100", "mi300x"])
@pytest.mark.parametrize("seed", range(100))
def test_a_drawn_layer_and_schedule_give_the_exact_product(seed, target):
    program, arguments, expected = drawn(seed).build(target)
    assert torch.equal(program.run(*arguments, executor="emulator"), expected)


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


def test_a_lone_row_is_not_picked_out_of_each_groups_sum():
    tile = "16x32x128:num_warps=2:num_stages=2"
    program = optimized(
        LAYERS["block-fp8"].capture(1, 4096, 4096, "mi300x"), "never", tile=tile, retile=True
    )
    assert not [each for each in figures_of(program, 4096, 4096, 8).loop if "max" in each.opcode]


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


@pytest.mark.slow
@pytest.mark.parametrize("target", ["h100", "mi300x"])
@pytest.mark.parametrize("layout", ["nk", "kn", "odd"])
@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("bits", [2, 4])
@pytest.mark.parametrize("word", [torch.uint8, torch.int16, torch.int32])
def test_every_width_of_word_and_of_field(word, bits, signed, layout, target):
    options = {"bits": bits, "signed": signed, "layout": layout, "first": signed}
    each = case(packed, (2, 32, 128), "16x32x64:word_loads=1", torch.bfloat16, word, **options)
    program, arguments, expected = each.build(target)
    assert torch.equal(program.run(*arguments), expected)


def test_short_scale_groups_compile_on_b200():
    x, packed_weights = meta(128, 4096, name="bfloat16"), meta(14336, 2048, name="uint8")
    operands = x, packed_weights, meta(14336, 128, name="float32")
    program = opt_fuse.capture(kernels.matmul_int4, *operands, target="b200").optimize()
    assert "fuse.tile" in str(program) and program.fitted() is program


def test_a_schedule_that_does_not_compile_gives_way_to_the_plain_one(monkeypatch):
    def faulty(kernel, gpu, options):
        if "idp4a" in str(kernel):
            raise CompileError("no such instruction")
        return compile_kernel(kernel, gpu, options)

    monkeypatch.setattr(fit_tiles, "compile_kernel", faulty)
    program, arguments, expected = CASES["gemv-prologue"].build("h100")
    assert "idp4a" in str(program) and "idp4a" not in str(program.fitted())
    assert torch.equal(program.fitted().run(*arguments), expected)


@pytest.mark.parametrize(("name", "target"), [("w4a16", "mi300x"), ("block-fp8", "h100")])
def test_auto_keeps_a_loop_that_its_author_unrolled(root, name, target):
    peer = runpy.run_path(root / "benchmarks" / "hand_written.py")["PEERS"][name]
    operands = LAYERS[name].operands(16, 4096, 14336, target)
    written = opt_fuse.capture(lambda *x: peer(*x, gpu_named(target)), *operands, target=target)
    kept = [launch.kernel_name for launch in written.optimize().host.launches]
    assert written.host.launches[1].kernel_name in kept

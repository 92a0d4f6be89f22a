"""The library's block-scaled formats, and their dots, which stay native when they merge."""

import re

import pytest
import torch

import opt_fuse
from differential import mismatches, outputs
from indexed_layers import E2M1, from_mx, microscaled
from layer_kernels import optimized
from opt_fuse import kernels
from opt_fuse.targets.tiles import ImpossibleTile

FORMATS = ("mxfp4", "nvfp4", "mxfp8")


def nearest_e2m1(values):
    """By distance, with a tie going to the even code."""
    distances = (values.abs().clamp(max=6).double()[..., None] - E2M1).abs()
    return E2M1[(distances + 1e-12 * (torch.arange(8) % 2)).argmin(-1)].copysign(values)


@pytest.mark.parametrize("format", FORMATS)
def test_the_quantizer_follows_the_formats_rules(format):
    torch.manual_seed(0)
    x = torch.randn(7, 96) * 2.0 ** torch.arange(-9, 12, 3)[:, None]
    x[0, :32], x[1] = 0, (torch.arange(96) % 16 * 0.25 + torch.arange(96) % 2 * 2.25)
    groups = x.view(7, -1, 16 if format == "nvfp4" else 32)
    amax = groups.abs().amax(-1, keepdim=True)
    if format == "nvfp4":
        scales = (amax / 6).clamp(2.0**-6, 448).to(torch.float8_e4m3fn).float()
    else:
        scales = 2 ** (amax.log2().floor() - (2 if format == "mxfp4" else 8)).clamp(min=-127)
    scaled = groups * (1 / scales)
    codes = (
        nearest_e2m1(scaled) if "4" in format else scaled.clamp(-448, 448).to(torch.float8_e4m3fn)
    )
    actual = kernels.quantize_mx(x.t().contiguous().t(), format)
    assert torch.equal(actual[1].float(), scales[..., 0])
    assert torch.equal(from_mx(*actual), (codes.float() * scales).view_as(x))


@pytest.mark.parametrize("format", FORMATS)
def test_a_nan_or_an_infinity_makes_its_groups_scale_nan(format):
    x = torch.ones(3, 32)
    x[0, 3], x[1, 5] = float("nan"), -float("inf")
    assert kernels.quantize_mx(x, format)[1].float()[:, 0].isnan().tolist() == [True, True, False]


def test_bad_arguments_are_named():
    x = torch.ones(2, 64)
    with pytest.raises(ValueError, match="one of mxfp8, mxfp4, nvfp4"):
        kernels.quantize_mx(x, "fp4")
    with pytest.raises(ValueError, match="40 columns"):
        kernels.quantize_mx(x[:, :40])
    with pytest.raises(ValueError, match="holds 64 elements, and one of weight holds 32"):
        kernels.matmul_mx(*kernels.quantize_mx(x), *kernels.quantize_mx(x[:, :32]))
    with pytest.raises(TypeError, match="mi350x cannot multiply NVFP4"):
        microscaled("nvfp4").capture("mi350x")


@pytest.mark.parametrize(("m", "target"), [(1, "b200"), (5, "b200"), (5, "h100")])
@pytest.mark.parametrize("format", FORMATS)
def test_the_quantizer_and_the_epilogue_merge(format, m, target):
    if (format, target) == ("nvfp4", "h100"):
        pytest.skip("Triton has no such dot there")
    original, arguments = (layer := microscaled(format, m)).capture(target), layer.arguments
    fused = original.optimize("always")
    assert (fused.launch_count, "tt.dot_scaled" in str(fused)) == (1, target == "b200")
    expected, actual = outputs(original.run, arguments), outputs(fused.run, arguments)
    assert not mismatches(expected, actual, fused.guarantees)
    torch.testing.assert_close(
        fused.run(*arguments).float(), layer.expected(), atol=0.01, rtol=0.01
    )


def test_a_split_of_k_keeps_each_group_whole():
    original = (layer := microscaled("mxfp4", k=640)).capture("b200")
    fused = optimized(original, "always", tile="16x128x128:swap_operands=1:split_k=5")
    torch.testing.assert_close(fused.run(*layer.arguments), original.run(*layer.arguments))
    with pytest.raises(ImpossibleTile, match="split_k may be 1, 2, 4, 5, 10"):
        optimized(original, "always", tile="128x32x128:split_k=8")


NATIVE = {
    ("mxfp4", "b200"): r"tcgen05.mma\S*kind::mxf4.block_scale",
    ("nvfp4", "b200"): r"tcgen05.mma\S*kind::mxf4nvf4.block_scale",
    ("mxfp8", "b200"): r"tcgen05.mma\S*kind::mxf8f6f4.block_scale",
    ("mxfp4", "mi350x"): r"v_mfma_scale_f32",
    ("mxfp8", "mi350x"): r"v_mfma_scale_f32",
}
_QUICK = [("nvfp4", "b200", 16, "always"), ("mxfp4", "mi350x", 1, "auto")]


@pytest.mark.parametrize(
    ("format", "target", "m", "fusion"),
    [
        pytest.param(*case, marks=() if case in _QUICK else pytest.mark.slow)
        for pair in NATIVE
        for m in (1, 16, 100, 4096)
        for case in ((*pair, m, "auto"), (*pair, m, "always"))
    ],
)
def test_it_compiles_to_the_native_instruction_with_no_spills(format, target, m, fusion):
    fused = microscaled(format, m, 4096, 4096, "meta").capture(target).optimize(fusion)
    assert fused.launch_count <= 2
    launches = fused.compile()
    texts = [launch.asm.get("ptx") or launch.asm["amdgcn"] for launch in launches]
    assert any(re.search(NATIVE[format, target], text) for text in texts)
    assert not any(launch.spill_bytes for launch in launches)


@pytest.mark.parametrize("target", ["b200", "mi350x"])
def test_auto_merges_the_quantizer_where_that_is_predicted_to_win(target):
    assert microscaled("mxfp4", 1, 2048, 1024, "meta").capture(target).optimize().launch_count == 1


def test_a_program_with_torchs_packed_type_reads_back():
    layer = microscaled("mxfp4")
    program = opt_fuse.parse(str(layer.capture("b200").optimize()))
    assert "xvector<2xf4E2M1FN>" in str(program)
    torch.testing.assert_close(program.run(*layer.arguments), layer.function(*layer.arguments))
    with pytest.raises(opt_fuse.OptFuseError, match="float4_e2m1fn_x2"):
        program.run(layer.arguments[0], layer.arguments[1].view(torch.uint8), *layer.arguments[2:])


def test_torch_copies_the_packed_type():
    codes = kernels.quantize_mx(torch.randn(2, 32))[0]
    joined = opt_fuse.capture(lambda it: torch.cat([it, it]), codes).optimize().run(codes)
    assert torch.equal(joined.view(torch.uint8), codes.view(torch.uint8).repeat(2, 1))


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(4, 1, 256), (1, 24, 32)])
def test_a_scale_that_is_broadcast_compiles_on_amd(sizes):
    assert microscaled("mxfp4", *sizes, "meta").capture("mi350x").optimize().compile()

"""Options that change values reach the fused launch, and unknown ones keep a launch as it is."""

import copy
import re
import shutil
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

import opt_fuse
from opt_fuse.dialects_ext.launch_options import value_options
from opt_fuse.passes.pipeline import default_pipeline, run_pipeline
from opt_fuse.passes.remarks import Refusal
from opt_fuse.support.errors import OptFuseError
from opt_fuse.targets.gpus import gpu_named
from stand_in import StandIn


@triton.jit
def _ceil(x, y):
    i = tl.arange(0, 128)
    tl.store(y + i, libdevice.ceil(tl.load(x + i)))


@triton.jit
def _halve(x, y):
    i = tl.arange(0, 128)
    tl.store(y + i, tl.load(x + i) * 0.5)


@triton.jit
def _matmul(a, b, c, k: tl.constexpr):
    i, total = tl.arange(0, 32), tl.zeros((32, 32), tl.float32)
    for start in range(0, k, 32):
        left = tl.load(a + i[:, None] * k + start + i[None, :])
        total = tl.dot(left, tl.load(b + i[None, :] * k + start + i[:, None]), total)
    tl.store(c + i[:, None] * 32 + i[None, :], total)


def _captured(first, second, target="h100"):
    def chain(x):
        y, z = torch.empty_like(x), torch.empty_like(x)
        _ceil[(1,)](x, y, **first)
        _halve[(1,)](y, z, **second)
        return z

    return opt_fuse.capture(chain, torch.ones(128), target=target)


def _options(program):
    return [launch.options for launch in program.host.launches]


def _missed(program):
    return {remark.name: remark.message for remark in program.remarks if remark.kind == "missed"}


@pytest.fixture
def own_libdevice(tmp_path):
    packaged = Path(triton.__file__).parent / "backends/nvidia/lib/libdevice.10.bc"
    return str(shutil.copy(packaged, tmp_path))


@pytest.mark.parametrize(
    ("target", "options", "stage", "pattern", "expected"),
    [
        ("h100", {}, "ptx", r"cvt\.rpi\S*", "cvt.rpi.ftz.f32.f32"),
        ("h100", {"enable_reflect_ftz": False}, "ptx", r"cvt\.rpi\S*", "cvt.rpi.f32.f32"),
        ("h100", {"ptx_version": 83}, "ptx", r"\.version \S+", ".version 8.3"),
        ("mi300x", {}, "amdgcn", r"denorm_mode_32 \d", "denorm_mode_32 3"),
        (
            "mi300x",
            {"allow_flush_denorm": True},
            "amdgcn",
            r"denorm_mode_32 \d",
            "denorm_mode_32 0",
        ),
    ],
)
def test_an_option_that_both_launches_have_is_compiled_in(
    target, options, stage, pattern, expected
):
    (fused,) = _captured(options, options, target).optimize("always").compile()
    assert set(re.findall(pattern, fused.asm[stage])) == {expected}


def test_launches_that_differ_in_such_an_option_stay_apart():
    program = _captured({"enable_reflect_ftz": False}, {}).optimize("always")
    assert [each.get("enable_reflect_ftz") for each in _options(program)] == [False, None]
    assert "enable_reflect_ftz is False in one" in _missed(program)["options-differ"]


def test_launches_that_differ_in_scheduling_merge():
    first = {"num_warps": 1, "maxnreg": 64, "sanitize_overflow": False, "enable_reflect_ftz": True}
    assert _captured(first, {"num_stages": 1}).optimize("always").launch_count == 1


def test_an_unknown_option_keeps_its_launch():
    text = str(_captured({}, {})).replace("num_stages =", "fast_math = true, num_stages =", 1)
    program = opt_fuse.parse(text).optimize("always")
    assert [each.get("fast_math") for each in _options(program)] == [True, None]
    assert "fast_math=True" in _missed(program)["unknown-option"]


@pytest.mark.parametrize("target", ["h100", "mi300x"])
def test_every_option_of_this_triton_was_considered(target):
    parsed = triton.compiler.make_backend(gpu_named(target).triton_target()).parse_options({})
    refused = set()
    for name, value in vars(parsed).items():
        try:
            value_options({name: value})
        except Refusal:
            refused.add(name)
    of_the_target = {"arch", "base_arch", "backend_name", "warp_size"}
    unsafe = {"ir_override", "instrumentation_mode", "fpsan_homomorphic_casts", "llvm_fn_attrs"}
    assert refused <= of_the_target | unsafe


def test_a_library_is_kept_whether_the_launch_or_a_knob_names_it(own_libdevice):
    libraries = {"libdevice": own_libdevice}
    named = _captured({"extern_libs": libraries}, {"extern_libs": libraries})
    with triton.knobs.nvidia.scope():
        triton.knobs.nvidia.libdevice_path = own_libdevice
        by_knob = _captured({}, {})
    for program in (named, by_knob):
        fused = opt_fuse.parse(str(program)).optimize("always")
        assert [each["extern_libs"] for each in _options(fused)] == [libraries]
        assert "cvt.rpi" in fused.compile()[0].asm["ptx"]


def test_defaults_from_knobs_are_recorded():
    with triton.knobs.language.scope(), triton.knobs.compilation.scope():
        triton.knobs.language.default_fp_fusion = False
        triton.knobs.compilation.instrumentation_mode = "profile"
        first, second = _options(_captured({}, {"enable_fp_fusion": True}))
    assert first["enable_fp_fusion"] is False and "enable_fp_fusion" not in second
    assert first["instrumentation_mode"] == "profile"


def test_a_kernel_that_was_compiled_before_keeps_its_options():
    x = torch.ones(128)
    with StandIn("h100"):
        compiled = _ceil[(1,)](x, torch.empty_like(x), enable_reflect_ftz=False)

    def launch(x):
        compiled[(1, 1, 1)](x, x)

    (options,) = _options(opt_fuse.capture(launch, x, target="h100"))
    assert options == {"enable_reflect_ftz": False, "num_warps": 4, "num_stages": 3}


@pytest.mark.parametrize("state", ["same", "gone", "changed"])
def test_a_cached_kernel_may_name_the_library_of_another_installation(tmp_path, state):
    x = torch.ones(128)
    with StandIn("h100"):
        compiled = copy.copy(_ceil[(1,)](x, torch.empty_like(x)))
    ours = Path(triton.__file__).parent / "backends/nvidia/lib/libdevice.10.bc"
    theirs = tmp_path.joinpath(*ours.parts[-5:])
    if state != "gone":
        theirs.parent.mkdir(parents=True)
        theirs.write_bytes(ours.read_bytes() + b"\0" * 4 * (state == "changed"))
    compiled.metadata = compiled.metadata._replace(extern_libs=[("libdevice", str(theirs))])

    def launch(x):
        compiled[(1, 1, 1)](x, x)

    (options,) = _options(opt_fuse.capture(launch, x, target="h100"))
    assert ("extern_libs" in options) == (state == "changed")


def test_a_kernel_whose_code_comes_from_a_file_is_not_captured():
    with pytest.raises(OptFuseError, match="ir_override"):
        _captured({"ir_override": "kernel.ptx"}, {})


@triton.jit
def _divide(x, y):
    i = tl.arange(0, 128)
    tl.store(y + i, (tl.load(x + i) / tl.load(x)).to(tl.bfloat16))


def test_a_kernel_that_flushes_subnormals_keeps_its_division():
    def divide(x):
        _divide[(1,)](x, torch.empty_like(x), allow_flush_denorm=True)

    x = torch.ones(128, dtype=torch.bfloat16)
    program = opt_fuse.capture(divide, x, target="mi300x").optimize("never")
    assert "flushed-subnormals" in _missed(program) and "arith.mulf" not in str(program)


def test_both_halves_of_a_split_sum_keep_the_option():
    def product(a, b):
        c = torch.empty(32, 32)
        _matmul[(1,)](a, b, c, 256, allow_flush_denorm=True)
        return c

    a, b = torch.ones(2, 32, 256, dtype=torch.float16)
    module = opt_fuse.capture(product, a, b, target="mi300x").module
    run_pipeline(module, default_pipeline(tile="32x32x32:split_k=2"))
    program = opt_fuse.Program(module)
    assert [each.get("allow_flush_denorm") for each in _options(program)] == [True, True]

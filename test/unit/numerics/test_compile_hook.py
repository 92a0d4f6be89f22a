"""The hook changes what Triton compiles, and never mixes up its caches."""

import pytest
import torch
import triton
import triton.language as tl
from triton import knobs
from triton.compiler import ASTSource
from triton.language.extra import libdevice

import opt_fuse
from lone_kernels import triton_ir_of
from opt_fuse.dialects_ext.text.reader import parse_module
from opt_fuse.dialects_ext.text.shim import from_triton
from opt_fuse.passes.pipeline import default_pipeline, run_pipeline
from opt_fuse.targets.assembly import listing
from opt_fuse.targets.gpus import gpu_named
from stand_in import StandIn

TYPES = {"x": "*bf16", "scale": "*bf16", "codes": "*i8"}


@triton.jit
def quantize(x, scale, codes):
    lanes = tl.arange(0, 2048)
    quotient = (tl.load(x + lanes) / tl.load(scale)).to(tl.bfloat16).to(tl.float32)
    tl.store(codes + lanes, tl.clamp(libdevice.nearbyint(quotient), -127, 127).to(tl.int8))


def compiled(target, source=None):
    source = source or ASTSource(quantize, TYPES)
    return triton.compile(source, target=gpu_named(target).triton_target())


def rounds_apart(kernel):
    opcodes = [instruction.opcode for instruction in listing(kernel.asm).instructions]
    return any(opcode.startswith(("FRND", "v_rndne")) for opcode in opcodes)


@pytest.mark.parametrize("target", ["h100", "mi300x"])
def test_the_disk_cache_keeps_both_binaries(target):
    for _ in range(2):
        assert rounds_apart(compiled(target))
        with opt_fuse.legalize_triton():
            assert not rounds_apart(compiled(target))
    assert knobs.runtime.add_stages_inspection_hook is None


@pytest.mark.parametrize("flushes", [False, True])
def test_a_kernel_that_flushes_subnormals_keeps_its_divisions(flushes):
    with opt_fuse.legalize_triton():
        kernel = triton.compile(
            ASTSource(quantize, TYPES),
            target=gpu_named("mi300x").triton_target(),
            options={"allow_flush_denorm": flushes},
        )
    assert kernel.asm["amdgcn"].count("v_div_fixup_f32") == (8 if flushes else 1)


def test_the_innermost_options_apply():
    outer = opt_fuse.legalize_triton()
    try:
        with opt_fuse.legalize_triton(inline_asm=False):
            assert "cvt.pack" not in compiled("h100").asm["ptx"]
        assert "cvt.pack" in compiled("h100").asm["ptx"]
    finally:
        outer.remove()


def test_launches_switch_binaries_and_give_the_same_codes():
    x, scale = torch.linspace(-9, 9, 2048).bfloat16(), torch.tensor([0.06]).bfloat16()

    def launch():
        codes = torch.zeros(2048, dtype=torch.int8)
        kernel = quantize[(1,)](x, scale, codes)
        assert torch.equal(codes, (x / scale).round().clamp(-127, 127).to(torch.int8))
        return rounds_apart(kernel)

    with StandIn("h100"):
        assert launch()
        with opt_fuse.legalize_triton():
            assert not launch()
        assert launch()


def test_an_earlier_hook_still_runs_and_remarks_point_at_the_kernel(monkeypatch):
    seen = []

    def earlier(*arguments):
        seen.append(len(arguments))
        return "key", "hash"

    monkeypatch.setattr(knobs.runtime, "add_stages_inspection_hook", earlier)
    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
    with opt_fuse.legalize_triton() as hook:
        compiled("a100")
    assert 5 in seen
    assert knobs.runtime.add_stages_inspection_hook is earlier
    assert [(remark.name, remark.where.file) for remark in hook.remarks] == [
        ("reciprocal", __file__),
        ("merged", __file__),
    ]


def test_capture_records_what_the_author_wrote():
    def launch(x, scale):
        codes = torch.empty(2048, dtype=torch.int8)
        quantize[(1,)](x, scale, codes)
        return codes

    with opt_fuse.legalize_triton():
        program = opt_fuse.capture(launch, *torch.ones(2, 2048).bfloat16(), target="l40s")
    assert "nearbyint" in str(program)


@pytest.mark.parametrize("target", ["h100", "mi300x"])
def test_a_ttir_file_compiles_through_the_hook_or_after_the_pipeline(target, tmp_path):
    text = triton_ir_of(quantize, TYPES.values(), target)
    (tmp_path / "stock.ttir").write_text(text)
    with opt_fuse.legalize_triton():
        assert not rounds_apart(compiled(target, str(tmp_path / "stock.ttir")))
    module = parse_module(from_triton(text), trusted=True)
    run_pipeline(module, default_pipeline(), target)
    (tmp_path / "legal.ttir").write_text(str(module))
    assert not rounds_apart(compiled(target, str(tmp_path / "legal.ttir")))

import re
from pathlib import Path

import pytest
import triton

from opt_fuse.dialects_ext.host import kernels_of
from opt_fuse.dialects_ext.text import shim
from opt_fuse.dialects_ext.text.reader import parse_module
from opt_fuse.targets import assembly
from opt_fuse.targets.compile import CompileError, compile_kernel, signature
from opt_fuse.targets.gpus import GPUS
from opt_fuse.targets.retarget import _FUNCTIONS, UnsupportedOnTarget


def module_with(body, arguments=""):
    """A kernel that stores `%y`, which `body` makes from the loaded `%x`."""
    return parse_module(
        f"""tt.func public @kernel(%p: !tt.ptr<f32> {{tt.pointer_range = 32 : i32}}{arguments}) {{
          %x = tt.load %p : !tt.ptr<f32>
          {body}
          tt.store %p, %y : !tt.ptr<f32>
          tt.return
        }}
        tt.func private @twice(%x: f32) -> f32 attributes {{noinline = true}} {{
          %y = arith.addf %x, %x : f32
          tt.return %y : f32
        }}""",
        trusted=True,
    )


def compiled(module, target, **options):
    return compile_kernel(kernels_of(module)["kernel"], GPUS[target], options)


def call(symbol):
    return (
        f'%y = tt.extern_elementwise %x {{libname = "", libpath = "", pure = true, '
        f'symbol = "{symbol}"}} : (f32) -> f32'
    )


@pytest.mark.parametrize(
    ("symbol", "target", "instruction"),
    [
        ("__nv_rintf", "mi300x", "v_rndne_f32"),
        ("__triton_hip_rint", "mi300x", "v_rndne_f32"),
        ("__triton_hip_rint", "h100", "cvt.rni"),
        ("__ocml_floor_f32", "h100", "cvt.rmi"),
    ],
)
def test_library_calls_are_translated(symbol, target, instruction):
    module = module_with(call(symbol))
    before = str(module)
    assert instruction in compiled(module, target).asm[GPUS[target].arch.assembly]
    assert str(module) == before


def test_every_translation_for_amd_is_in_its_library():
    bitcode = Path(triton.__path__[0], "backends/amd/lib/ocml.bc").read_bytes()
    symbols = {row["hip"] for row in _FUNCTIONS if row["hip"].startswith("__ocml")}
    assert {symbol for symbol in symbols if symbol.encode() not in bitcode} == set()


def inline(text, register):
    return (
        f'%y = tt.elementwise_inline_asm "{text}" {{constraints = "={register},{register}", '
        "packed_element = 1 : i32, pure = true} %x : f32 -> f32"
    )


def through(fp8):
    return (
        f"%q = tt.fp_to_fp %x, rounding = rtne : f32 -> {fp8}\n%y = tt.fp_to_fp %q : {fp8} -> f32"
    )


@pytest.mark.parametrize(
    ("body", "target", "what"),
    [
        (call("__nv_frcp_rz"), "mi300x", "equivalent of __nv_frcp_rz"),
        (inline("tanh.approx.f32 $0, $1;", "f"), "mi300x", "inline assembly"),
        (inline("v_rcp_f32 $0, $1", "v"), "h100", "inline assembly"),
        (through("f8E4M3FN"), "a100", "float8_e4m3fn"),
        (through("f8E4M3FNUZ"), "h100", "float8_e4m3fnuz"),
    ],
)
def test_what_cannot_be_translated_is_refused_at_its_line(body, target, what):
    module = module_with(body)
    with pytest.raises(UnsupportedOnTarget, match=f":3:.*{target}.* has no .*{what}"):
        compiled(module, target)


def test_equal_kernels_share_a_binary_and_callees_come_along():
    first, second = (module_with("%y = tt.call @twice(%x) : (f32) -> f32") for _ in range(2))
    assert compiled(first, "a100") is compiled(second, "a100")
    assert compiled(first, "a100") is not compiled(second, "a100", num_warps=2)
    assert "add.f32" in compiled(first, "a100").asm["ptx"]


def test_tritons_failure_names_the_kernel():
    module = module_with("%y = arith.negf %x : f32")
    with pytest.raises(CompileError, match="@kernel for h100: num_warps must be a power of 2"):
        compiled(module, "h100", num_warps=3)
    assert "2048 threads" in compiled(module, "mi300x", num_warps=32).excess


def test_a_descriptor_is_one_argument_of_the_launcher():
    descriptor = ", %d: !tt.tensordesc<16x32xsi8>, %m: i32, %n: i32, %s: i64, %t: i64, %f: f32"
    module = module_with("%y = arith.negf %x : f32", descriptor)
    types = signature(kernels_of(module)["kernel"])
    assert list(types.values()) == ["*fp32", "tensordesc<i8[16,32]>", "fp32"]


KEYWORDS = "%0 = tt.load %p cacheModifier = cg evictionPolicy = evict_last {isVolatile = true} : T"
POLICY = (
    "%0 = tt.load %p {cachePolicy = #tt.cache_policy<cache_modifier = cg, "
    "eviction_policy = evict_last>, isVolatile = true} : T"
)


@pytest.mark.parametrize(
    "spellings",
    [
        {(3, 8): KEYWORDS, (3, 9): POLICY},
        {(3, 6): "  gpu.barrier loc(#a)", (3, 7): "  ttg.barrier all loc(#a)"},
        {(3, 7): "%d: !tt.tensordesc<tensor<8x8xf16>>", (3, 8): "%d: !tt.tensordesc<8x8xf16>"},
        {
            (3, 7): "tt.make_tensor_descriptor %p, [%m], [%s] : <f32>, <tensor<16xf32>>",
            (3, 9): "tt.make_tensor_descriptor %p, [%m], [%s] : <f32>, <16xf32>",
        },
    ],
)
def test_the_shim_turns_each_releases_spelling_into_each_others(spellings):
    for text in spellings.values():
        neutral = shim.from_triton(text)
        assert shim.from_triton(neutral) == neutral
        assert {release: shim.to_triton(neutral, release) for release in spellings} == spellings


def test_the_shim_leaves_strings_and_comments_alone():
    text = f'tt.print "gpu.barrier \\" {POLICY} !tt.tensordesc<8x8xf16>" // {KEYWORDS} gpu.barrier'
    assert shim.from_triton(text) == shim.to_triton(text, (3, 6)) == text


def test_cat_becomes_ops_that_every_jaxlib_has():
    body = """%a = tt.splat %x : f32 -> tensor<4xf32>
              %0 = tt.cat %a, %a : tensor<4xf32> -> tensor<8xf32>
              %y = arith.negf %x : f32"""
    assert re.search("tt.join.*tt.trans.*tt.reshape.*8xf32", str(module_with(body)), re.DOTALL)


def test_loops_multiply_their_instructions():
    sass = """
        /*0000*/       MOV R1, R2 ;
        /*0010*/       LDG.E.128 R4, [R2] ;
        /*0020*/       IMMA.16832.S8.S8 R8, R4, R6, R8 ;
        /*0030*/  @!P0 BRA 0x20 ;
        /*0040*/   @P1 BRA 0x10 ;
        /*0050*/       EXIT ;
        /*0060*/       BRA 0x60;
        /*0070*/       NOP;
    """
    amdgcn = (
        "k:\n\ts_mov_b32 s0, 0\n.LBB0_1:\n\t.loc 1 2\n\tbuffer_load_dwordx4 v[0:3], v4\n"
        ".LBB0_2: ; inner\n\tv_mfma_i32_16x16x32_i8 a[0:3], v0\n\ts_cbranch_scc1 .LBB0_2\n"
        "\ts_cbranch_scc0 .LBB0_1\n\ts_endpgm\n.Lfunc_end0:\n\ts_code_end\n"
    )
    for listing in (assembly.parse_sass(sass), assembly.parse_amdgcn(amdgcn)):
        assert listing.loops == (range(1, 5), range(2, 4))
        assert listing.executed([3, 10]) == 2 + 3 * 2 + 30 * 2
        assert listing.executed([3, 10], lambda each: each.is_matrix) == 30
        assert listing.executed([3, 10], lambda each: each.is_wide_load) == 3

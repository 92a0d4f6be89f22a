"""The library's compiled code, its settings, and its offsets past 2³¹."""

import re

import pytest
import torch

import library_references as reference
import opt_fuse
from library_cases import cases
from library_references import assert_rounds, assert_same, random_tensor
from opt_fuse import kernels
from opt_fuse.dialects_ext.text.shim import triton_version
from opt_fuse.kernels.settings import TABLE, launch_settings
from opt_fuse.targets.architectures import ARCHITECTURES
from opt_fuse.targets.gpus import gpu_named

# In PTX or AMDGCN. The benchmark reads SASS, which takes a second a kernel to disassemble.
WIDE_LOAD = re.compile(
    r"ld\.global\S*\.(v4\.b32|v2\.b64)|cp\.async\.cg|(global|buffer)_load_dwordx4"
)
WIDE_STORE = re.compile(r"st\.global\S*\.(v4\.b32|v2\.b64)|(global|buffer)_store_dwordx4")
NATIVE_FP8 = re.compile(r"mma\S*e4m3\.e4m3|v_mfma\S*(fp8_fp8|f8f6f4)")
MATRIX = re.compile(r"mma\.|v_mfma")


def assembly(case, target):
    (binary,) = case.capture(target).compile()
    text = binary.asm[binary.gpu.arch.assembly]
    assert (binary.spill_bytes, binary.excess) == (0, None), case.name
    assert not re.search(r"gpr_spill_count:\s*[1-9]", text), case.name
    return text


@pytest.mark.parametrize(
    "target", ["h100", "mi300x", pytest.param("mi350x", marks=pytest.mark.slow)]
)
def test_every_kernel_compiles_without_spills_to_wide_loads_and_stores(target):
    for case in cases(1024, 4096, 4096, target):
        text = assembly(case, target)
        if target != "h100" and case.name == "combine_inputs" and triton_version() < (3, 7):
            continue  # Its rewrite to buffer loads drops the promise of alignment.
        assert WIDE_LOAD.search(text), case.name
        # On AMD, Triton stores a product as the matrix unit holds it: four 16-bit values a lane.
        if target == "h100" or not case.name.startswith("matmul"):
            assert WIDE_STORE.search(text), case.name
        if case.name.startswith("matmul_fp8"):
            assert NATIVE_FP8.search(text), case.name


@pytest.mark.parametrize(
    ("target", "rows"),
    [("h100", 1), ("mi300x", 1), ("mi350x", 1), ("b200", 1024)]
    + [
        pytest.param(target, rows, marks=pytest.mark.slow)
        for target in ("h100", "b200", "l40s", "mi300x", "mi350x")
        for rows in (16, 37, 256, 4096)
    ],
)
def test_each_size_of_matmul_has_valid_settings(target, rows):
    for case in cases(rows, 4096, 4096, target):
        if case.name.startswith("matmul"):
            assert MATRIX.search(assembly(case, target)), case.name


def test_an_architecture_overrides_a_vendor_which_overrides_the_default():
    def settings(target):
        return launch_settings("matmul_fp8", gpu_named(target), 4096)

    assert [settings(each)["num_stages"] for each in ("l40s", "h100", "mi350x")] == [3, 4, 2]
    assert settings("mi300x") == {**settings("mi350x"), "kpack": 2}
    assert settings("mi300x")["block_m"] == settings("l40s")["block_m"]


def test_the_gpu_is_asked_for_once_and_again_when_it_is_another(monkeypatch):
    asked, detect = [], opt_fuse.frontends.capture.present_gpu
    monkeypatch.setattr(
        opt_fuse.frontends.capture, "present_gpu", lambda: asked.append(1) or detect()
    )
    for target, dtype in (("mi325x", torch.float8_e4m3fnuz), ("h200", torch.float8_e4m3fn)):
        with opt_fuse.pretend_gpu(target):
            assert [kernels.fp8_dtype() for _ in range(3)] == [dtype] * 3
    assert len(asked) == 2


def test_every_row_of_the_table_can_apply():
    scopes = {"default", *ARCHITECTURES, *(each.backend for each in ARCHITECTURES.values())}
    reach = {}
    for row in TABLE:
        assert row.scope in scopes
        assert row.up_to > reach.get((row.kernel, row.scope), 0), f"an earlier row hides {row}"
        reach[row.kernel, row.scope] = row.up_to


def far_apart(tensor, axis):
    """The same values, the last past 2³¹ elements. Pages that nobody touches cost nothing."""
    strides = list(tensor.movedim(axis, 0).contiguous().movedim(0, axis).stride())
    strides[axis] = 2**31 // (tensor.shape[axis] - 1) + 16
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype).copy_(tensor)


@pytest.mark.parametrize("axis", [0, 1])
def test_offsets_past_2_to_the_31(axis):
    near = random_tensor([3, 128], torch.bfloat16)
    far = far_apart(near, axis)
    assert_same(kernels.mul(far, near), near * near)
    assert_same(kernels.silu_mul(near, far), kernels.silu_mul(near, near))
    assert_same(kernels.rms_norm(far, near[0]), kernels.rms_norm(near, near[0]))
    for quantize in (kernels.quantize_fp8_rowwise, kernels.quantize_fp8_blockwise):
        assert_same(quantize(far)[0], reference.quantize_fp8(near, 1, 128, torch.float8_e4m3fn)[0])
    packed, scales = kernels.quantize_int4(far)
    weight = reference.dequantize_int4(*reference.quantize_int4(near, 128))
    assert_rounds(kernels.matmul_int4(far, packed, scales), *reference.matmul(near, weight))

    codes, ones = near.to(torch.float8_e4m3fn), torch.ones(3, 1)
    far_codes, exact = far_apart(codes, axis), reference.matmul(codes, codes)
    assert_rounds(kernels.matmul_fp8_rowwise(codes, ones[:, 0], far_codes, ones[:, 0]), *exact)
    assert_rounds(kernels.matmul_fp8_blockwise(far_codes, ones, codes, ones[:1]), *exact)

    rows = torch.arange(3)
    kernels.coalesce_batches([near], [far], rows, rows.flip(0))
    assert_same(far, near.flip(0))


def test_more_than_2_to_the_31_elements_get_64_bit_indices():
    def index_type(count):
        x = torch.empty(count, dtype=torch.int8, device="meta")
        text = str(opt_fuse.capture(kernels.mul, x, x))
        return re.search(r"arith.cmpi slt.*x(i\d+)>", text)[1]

    assert (index_type(2**30 + 1), index_type(2**31 + 1)) == ("i32", "i64")


@pytest.mark.slow
def test_more_than_2_to_the_31_elements_are_all_multiplied():
    x = torch.ones(2**31 + 5, dtype=torch.int8)
    x[-1] = 5
    product = kernels.mul(x, 3)
    assert product[-1] == 15 and product[:-1].min() == product[:-1].max() == 3

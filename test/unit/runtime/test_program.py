"""A program checks its arguments, never changes, and runs on torch tensors or NumPy arrays."""

import pickle
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch

import opt_fuse
from launch_kernels import chain, integers, layer, linear_oracle, scale, subtract
from opt_fuse import ArgumentError, InvalidProgram
from opt_fuse.kernels import w8a8
from opt_fuse.runtime.evaluator import MemoryLimit


@pytest.mark.parametrize("target", ["h100", "mi300x"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(1, 64, 256), (37, 101, 203), (300, 5, 1), (2, 1, 2100)])
def test_the_w8a8_chain_against_torch(shape, dtype, target):
    x, w, w_scale = layer(*shape, dtype)
    x[-1] *= shape[0] == 1
    bias = torch.linspace(-1, 1, shape[1]) if dtype == torch.float16 else None
    program = opt_fuse.capture(w8a8.linear, x, w, w_scale, bias, target=target)
    assert program.launch_count == 3
    tensors = [x, w, w_scale] if bias is None else [x, w, w_scale, bias]
    assert torch.equal(program.run(*tensors), linear_oracle(*tensors))


def test_the_w8a8_chain_names_a_wrong_argument():
    x, w, w_scale = layer(2, 8, 16)
    for arguments, message in [
        ((x.float(), w, w_scale), "bfloat16 or float16"),
        ((x, w[:, :8], w_scale), r"shape \[N, 16\]"),
        ((x, w, w_scale[:4]), "8 weight scales"),
    ]:
        with pytest.raises(ValueError, match=message):
            opt_fuse.capture(w8a8.linear, *arguments)


def test_the_example_is_what_its_script_captures(root):
    script = runpy.run_path(str(root / "examples" / "capture_w8a8_decode.py"))
    captured = opt_fuse.parse(script["program_text"]())
    saved = opt_fuse.load(root / "examples" / "w8a8_decode.mlir")

    def host(program):  # The kernels' text depends on the release of Triton.
        return program.host.op.get_asm(use_local_scope=True)

    assert host(captured) == host(saved)


def test_optimize_leaves_the_original_as_it_was():
    x, y = integers(40), integers(40, seed=1)
    program = opt_fuse.capture(chain, x, y, target="mi300x")
    text = str(program)
    fused = pickle.loads(pickle.dumps(program.optimize("always")))
    assert (program.launch_count, fused.launch_count, fused.target) == (2, 1, "mi300x")
    assert str(program) == text and not program.remarks and fused.remarks
    assert [str(each) for each in fused.guarantees] == ["result 0 is exact"]
    assert ["amdgcn" in each.asm for each in fused.compile()] == [True]
    with pytest.raises(ValueError, match="fusion must be one of auto, always, never"):
        program.optimize("sometimes")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda x, y, out: (x, y), "takes 3 tensors, not 2"),
        (lambda x, y, out: (x, 3, out), "argument 1 has type int"),
        (lambda x, y, out: (x, y.long(), out), "argument 1 is int64, but the program is for int32"),
        (lambda x, y, out: (x[:4], y, out), r"argument 0 has shape \[4\].*\[8\]"),
        (lambda x, y, out: (integers(16)[::2], y, out), r"argument 0 has strides \(2,\)"),
        (lambda x, y, out: (integers(9)[1:], y, out), "argument 0 is not aligned to 16"),
        (lambda x, y, out: (x.to("meta"), y, out), "meta tensor"),
        (lambda x, y, out: (x, y, x), "arguments 2 and 0 alias"),
        (lambda x, y, out: (x, y, np.broadcast_to(out.numpy(), 8)), "read-only"),
    ],
)
def test_run_refuses_what_the_program_was_not_captured_for(arguments, message):
    tensors = [integers(8, seed=seed) for seed in range(3)]
    with pytest.raises(ArgumentError, match=message):
        opt_fuse.capture(subtract, *tensors).run(*arguments(*tensors))


def test_aliasing_must_be_as_it_was_unless_it_is_harmless():
    base, y = integers(16), integers(8)
    assert not opt_fuse.capture(subtract, base[:8], y).run(y, y).any()
    program = opt_fuse.capture(subtract, base[:8], base[4:12])
    for second in (y, base[8:]):
        with pytest.raises(ArgumentError, match="must alias argument 0, starting 16 bytes"):
            program.run(base[:8], second)


def test_numpy_arrays_need_no_torch(tmp_path):
    def function(x):
        padded = torch.zeros(10, dtype=x.dtype)
        scale(x, out=padded[:8])
        return subtract(padded, torch.tensor(range(10), dtype=x.dtype))[2:]

    (tmp_path / "p.mlir").write_text(str(opt_fuse.capture(function, integers(8).bfloat16())))
    script = (
        "import sys, ml_dtypes, numpy, opt_fuse\n"
        "x = numpy.arange(8).astype(ml_dtypes.bfloat16)\n"
        "print(opt_fuse.load('p.mlir').run(x).astype(int).tolist(), 'torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output == "[2, 3, 4, 5, 6, 7, -8, -9] False\n"


def test_buffers_beyond_the_limit_are_refused_before_they_are_made():
    def function(x):
        return scale(x, out=x.new_empty(2**33)[:8])

    program = opt_fuse.capture(function, integers(8).to("meta"))
    with pytest.raises(MemoryLimit, match="32.0 GiB"):
        program.run(integers(8))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("aten.neg.default", "aten.no_such.default", "not an operator on tensors"),
        ("aten.neg.default", "aten.from_file.default", "not an operator on tensors"),
        ("aten.neg.default", "neg", "needs an 'op'"),
        ("\\22results\\22: [1]", "\\22results\\22: [0]", "needs a 'call'"),
        ("{\\22tensor\\22: 0}", "{\\22tensor\\22: 7}", "needs a 'call'"),
        ("{\\22tensor\\22: 0}", "{\\22torch\\22: \\22load\\22}", "not a value"),
        ("{\\22tensor\\22: 0}", "3", "aten.neg.default failed"),
    ],
)
def test_a_damaged_torch_call_is_a_located_error(old, new, message):
    text = str(opt_fuse.capture(lambda x: scale(-x), integers(8)))
    assert old in text
    with pytest.raises(InvalidProgram, match=message):
        opt_fuse.parse(text.replace(old, new)).run(integers(8))

"""`fold-qdq` against the same product in f64."""

import re

import pytest
import torch

import opt_fuse
from dequantize_kernels import dequantize, matmul
from opt_fuse.dialects_ext.text.reader import clone_module
from opt_fuse.passes.pipeline import default_pipeline, run_pipeline
from opt_fuse.runtime.checking.compare import compare

M, N = 19, 35


def folded(program):
    module = clone_module(program.module)
    report = run_pipeline(module, default_pipeline(fold_qdq=True))
    return opt_fuse.Program(module, report.remarks)


def names(program):
    return [remark.name for remark in program.remarks if remark.pass_name == "fold-qdq"]


class Operand:
    def __init__(self, form="scale", dtype=torch.int8, group=None, per_row=True):
        self.form, self.dtype, self.group, self.per_row = form, dtype, group, per_row

    def tensors(self, rows, depth):
        shape = rows if self.per_row else 1, -(-depth // (self.group or depth))

        def integers(shape):
            return torch.randint(0, 256, shape, dtype=torch.uint8).view(self.dtype)

        is_fp8 = self.dtype.is_floating_point
        codes = (
            (torch.randn(rows, depth) * 50).to(self.dtype) if is_fp8 else integers((rows, depth))
        )
        zeros = torch.randn(shape) * 30 if self.form == "offset" else integers(shape)
        return [codes, torch.rand(shape) + 0.5, zeros]

    def launch(self, codes, scales, zeros):
        return dequantize(codes, scales, zeros, self.form, self.group)

    def exact(self, codes, scales, zeros):
        depth = codes.shape[1]
        q = codes.double()
        s, z = (
            t.double().repeat_interleave(self.group or depth, 1)[:, :depth] for t in (scales, zeros)
        )
        by_form = {"scale": q * s, "divisor": q / s, "offset": q * s + z}
        return by_form.get(self.form, (q - z) * s)


def chain(lhs, rhs, depth, target="h100"):
    torch.manual_seed(0)
    tensors = lhs.tensors(M, depth) + rhs.tensors(N, depth)

    def function(*given):
        return matmul(lhs.launch(*given[:3]), rhs.launch(*given[3:]))

    return opt_fuse.capture(function, *tensors, target=target), tensors


ZERO_POINT = Operand("zero point")
CASES = {
    "per tensor": (Operand(per_row=False), Operand(per_row=False), 70),
    "per row and channel": (Operand(), Operand("divisor"), 70),
    "groups of two sizes": (Operand(group=64), Operand(group=32), 192),
    "zero points": (ZERO_POINT, Operand("float zero point", torch.uint8), 70),
    "ragged groups": (Operand("offset", group=32), Operand("zero point", group=32), 80),
    "offsets": (Operand("offset"), Operand("offset", torch.uint8), 70),
    "fp8": (Operand(dtype=torch.float8_e4m3fn), Operand(dtype=torch.float8_e5m2, group=32), 64),
}


@pytest.mark.parametrize("case", CASES)
def test_the_folded_dot_is_on_codes_and_closer_to_the_truth(case, request):
    lhs, rhs, depth = CASES[case]
    original, tensors = chain(lhs, rhs, depth)
    program = folded(original)
    assert (program.launch_count, names(program)) == (1, ["folded"])
    assert set(re.findall(r"tt\.dot .*?: tensor<[\dx]+(\w+)>", str(program))) <= {"i8", "f8E4M3FN"}

    exact = lhs.exact(*tensors[:3]) @ rhs.exact(*tensors[3:]).T
    before, after = original.run(*tensors), program.run(*tensors)
    errors = [(result - exact).abs().max() / exact.abs().max() for result in (before, after)]
    assert errors[1] < 1e-5 < errors[0]
    (guarantee,) = program.guarantees
    assert not guarantee.exact and "drops roundings to bf16" in str(guarantee)
    assert compare(before.numpy(), after.numpy(), guarantee) is None
    if request.config.getoption("--slow"):
        assert all(
            any(each.is_matrix for each in program.compile(target)[0].listing.instructions)
            for target in ("h100", "mi300x")
        )


def test_it_is_off_by_default():
    original, _ = chain(Operand(), Operand(), 70)
    assert not re.search(r"tt\.dot .*xi8>", str(original.optimize("always")))


@pytest.mark.parametrize(
    ("operand", "longest"), [(Operand(), 2**17 - 1), (ZERO_POINT, (2**31 - 1) // 255**2)]
)
def test_the_longest_sum_that_cannot_overflow(operand, longest):
    """Every product is the largest that the types allow."""

    def function(*tensors):
        return matmul(operand.launch(*tensors), operand.launch(*tensors))

    def extreme(depth):
        codes = torch.full((2, depth), -128, dtype=torch.int8)
        return codes, torch.ones(2, 1), torch.full((2, 1), 127, dtype=torch.int8)

    tensors = extreme(longest)
    result = folded(opt_fuse.capture(function, *tensors)).run(*tensors)
    exact = operand.exact(*tensors)
    assert torch.equal(result, (exact @ exact.T).float()) and result.min() > 2.1e9
    assert names(folded(opt_fuse.capture(function, *extreme(longest + 1)))) == [
        "accumulator-overflow"
    ]


def test_a_dequantized_operand_is_still_written_where_it_is_needed():
    def function(codes, scales, zeros):
        values = dequantize(codes, scales)
        return matmul(values, values), values

    tensors = Operand().tensors(M, 70)
    original = opt_fuse.capture(function, *tensors)
    program = folded(original)
    assert names(program) == ["folded"]
    assert torch.equal(program.run(*tensors)[1], original.run(*tensors)[1])


def test_codes_that_change_before_the_dot_are_not_used():
    def function(codes, scales, zeros):
        values = dequantize(codes, scales)
        codes.zero_()
        return matmul(values, values)

    program = folded(opt_fuse.capture(function, *Operand().tensors(M, 70)))
    assert names(program) == ["hazard"]

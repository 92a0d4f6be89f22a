"""Type promotion, scalars and edge values, as eager torch has them on each device."""

import pytest
import torch

import opt_fuse
from eager_cases import ELEMENTWISE, SUMS, TYPES, arguments_for, outcome_of, pairs_for
from eager_oracle import emitted, operators_of
from opt_fuse.passes.importing.aten.calls import FORMULAS

pytestmark = pytest.mark.filterwarnings("ignore:Mismatch dtype")


@pytest.mark.parametrize(
    ("expression", "types", "status"),
    [
        ("x + y", ("bf16", "f16"), "exact"),
        ("x + y", ("u8", "i8"), "exact"),
        ("x / y", ("i64", "bool"), "exact"),
        ("x * y", ("i32", "bf16"), "exact"),
        ("x * z", ("bf16", "f64"), "exact"),
        ("x + z", ("i8", "f16"), "exact"),
        ("z - x", ("i8", "i64"), "exact"),
        ("x + 0.3", ("bf16", "bf16"), "exact"),
        ("x * 0.3", ("bf16", "bf16"), "exact"),
        ("x >= 0.3", ("bf16", "bf16"), "exact"),
        ("x // 3", ("i8", "i8"), "exact"),
        ("x << y", ("i16", "u8"), "exact"),
        ("x.clamp(y, y.flip(0))", ("f16", "f32"), "exact"),
        ("x.to(torch.bfloat16)", ("i64", "i64"), "exact"),
        ("x.to(torch.float8_e4m3fn)", ("f32", "f32"), "exact"),
        ("x[::2].add_(x[1::2])", ("f32", "f32"), "exact"),
        ("torch.mul(x, 0.3, out=y)", ("bf16", "f32"), "exact"),
        ("torch._int_mm(x, y.t())", ("u8", "i8"), "exact"),
        ("x ** 0.5", ("f16", "f16"), "bounded"),
        ("F.silu(x)", ("bf16", "bf16"), "bounded"),
        ("x.softmax(-1)", ("bf16", "bf16"), "bounded"),
        # The CPU's own kernels for these are further off than the bound allows.
        ("x.log_softmax(-1)", ("bf16", "bf16"), "stays"),
        ("torch.erf(x)", ("bf16", "bf16"), "stays"),
        ("torch.sub(x, y, alpha=0.3)", ("bf16", "bf16"), "stays"),
    ],
    ids=str,
)
def test_the_cpus_values(expression, types, status):
    outcome = outcome_of(expression, types)
    assert outcome.status == status, outcome.detail


@pytest.mark.parametrize("expression", ["torch.exp(x)", "torch.tanh(x)", "torch.log2(x)"])
def test_compiled_functions_keep_subnormals(expression):
    outcome = outcome_of(expression, ("f32", "f32"), executor="emulator")
    assert outcome.status == "bounded", outcome.detail


def in_f32(number):
    return torch.tensor(number, dtype=torch.float32)


@pytest.mark.parametrize(
    ("function", "on_gpu", "name"),
    [
        (lambda x, z: x / 3, lambda x, z: x * (1 / in_f32(3)), "f32"),
        (lambda x, z: x + 0.3, lambda x, z: (x.float() + in_f32(0.3)).to(x.dtype), "bf16"),
        (lambda x, z: torch.mul(0.3, x), lambda x, z: x * 0.3, "bf16"),
        (lambda x, z: x * z, lambda x, z: x * z.to(x.dtype), "bf16"),
    ],
    ids=[
        "multiplies by a reciprocal",
        "keeps a number in f32",
        "on either side",
        "rounds a tensor with no axes",
    ],
)
def test_a_gpus_kernel(function, on_gpu, name):
    """Meta tensors stand for a GPU's. `test/gpu` asks a real one."""
    x, _, z = arguments_for("x + y", (name, "f32"))
    program = emitted(opt_fuse.capture(function, x.to("meta"), z.to("meta")))
    assert not operators_of(program) and program.guarantees[0].exact
    torch.testing.assert_close(program.run(x, z), on_gpu(x, z), rtol=0, atol=0, equal_nan=True)
    assert not torch.equal(on_gpu(x, z).nan_to_num(), function(x, z).nan_to_num())


PAIRS = [(name, name) for name in TYPES]
PAIRS += [("bf16", "f32"), ("f16", "bf16"), ("i32", "bf16"), ("u8", "i64"), ("f32", "bool")]


@pytest.mark.slow
@pytest.mark.parametrize("expression", ELEMENTWISE + SUMS)
def test_every_type(expression):
    found = {pair: outcome_of(expression, pair) for pair in pairs_for(expression, PAIRS)}
    assert not {pair: each.detail for pair, each in found.items() if each.status == "wrong"}
    assert any(each.status in ("exact", "bounded") for each in found.values())


def test_the_docs_name_every_operator(root):
    page = (root / "docs" / "operators.md").read_text()
    assert not {name for name in FORMULAS if f"`{name.partition('.')[0]}`" not in page}

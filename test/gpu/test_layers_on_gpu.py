"""Hugging Face's layers under torchao, which launch no Triton kernel, against eager on the GPU."""

import contextlib

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from triton import knobs  # noqa: E402

import hf_layers  # noqa: E402
import opt_fuse  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::opt_fuse.FallbackWarning")
MEDIUM = hf_layers.LLAMA_8B | {"hidden_size": 1024, "intermediate_size": 2816, "vocab_size": 512}
MEDIUM |= {"num_attention_heads": 8, "num_key_value_heads": 2}


@pytest.fixture(autouse=True)
def inference():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def require(form, card):
    if form != "bf16":
        pytest.importorskip("torchao")
    if form == "fp8-rowwise" and not card.is_rehearsal and card.properties.major < 9:
        pytest.skip("torch has no row-wise fp8 matmul for this GPU")


@contextlib.contextmanager
def launches():
    seen = []
    knobs.runtime.launch_enter_hook.add(seen.append)
    try:
        yield seen
    finally:
        knobs.runtime.launch_enter_hook.remove(seen.append)


def launched(function, *args):
    """The result of a warm call, and how many Triton kernels it launched."""
    function(*args)
    with launches() as seen:
        result = function(*args)
    return result, len(seen)


def error(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


@pytest.mark.parametrize(
    ("form", "m"),
    [*((form, 1) for form in hf_layers.FORMS), ("int8-dynamic", 256), ("fp8-rowwise", 256)],
)
def test_a_llama_layer_is_near_eager_in_few_calls(card, form, m):
    require(form, card)
    sizes, m = card.size((MEDIUM, m), (hf_layers.TINY, min(m, 17)))
    layer = hf_layers.layer(form, m, sizes=sizes, device=card.device)
    fused = opt_fuse.fuse(layer, strict=True, executor=card.executor)
    program = fused.program(*layer.args)
    result, count = launched(fused, *layer.args)
    # One code that rounds the other way, after a sum in another order, moves a whole row.
    assert error(result, layer(*layer.args)) < 0.03
    assert 0 < program.launch_count + program.operator_count <= (8 if m == 1 else 16)
    assert count == fused.program(*layer.args).launch_count


@pytest.mark.parametrize("m", [1, 24])
def test_an_int8_linear_has_eagers_bits(card, m):
    require("int8-dynamic", card)
    k, n = card.size((1024, 2048), (256, 128))
    linear = torch.nn.Linear(k, n, dtype=torch.bfloat16, device=card.device).requires_grad_(False)
    hf_layers.quantized(linear, "int8-dynamic")
    x = torch.randn(m, k, dtype=torch.bfloat16, device=card.device)
    fused = opt_fuse.fuse(linear, fusion="always", strict=True, executor=card.executor)
    result, count = launched(fused, x)
    assert count and all(each.exact for each in fused.program(x).guarantees)
    assert torch.equal(result, linear(x))


def test_a_model_decodes_with_a_growing_cache(real_card):
    device = real_card.device
    model = hf_layers.model("bf16", sizes=hf_layers.SMALL, device=device, layers=2, head=True)
    prompt = torch.tensor([[3, 1, 4]], device=device)
    options = {"max_new_tokens": 4, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(prompt, **options)
    model.compile(backend="opt_fuse", options={"fusion": "always"})
    with launches() as seen:
        actual = model.generate(prompt, **options)
    assert seen
    for step, pair in enumerate(zip(actual.logits, expected.logits, strict=True)):
        assert error(*pair) < 0.03
        if actual.sequences[0, 3 + step] != expected.sequences[0, 3 + step]:
            break  # Random weights give near ties, and the later steps then have other inputs.


def test_a_described_operator_merges(card):
    library = torch.library.Library("on_gpu", "FRAGMENT")
    library.define("gate(Tensor(a!) out, Tensor x) -> ()")

    def gate(out, x):
        out.copy_(x[:, :256].relu() * x[:, 256:])

    library.impl("gate", gate, "CompositeExplicitAutograd")
    opt_fuse.describe_op(torch.ops.on_gpu.gate, gate)

    def function(x):
        out = x.new_empty(len(x), 256)
        torch.ops.on_gpu.gate(out, x + 1)
        return out * 3

    x = torch.randn(8, 512, dtype=torch.bfloat16, device=card.device)
    fused = opt_fuse.fuse(function, fusion="always", strict=True, executor=card.executor)
    result, count = launched(fused, x)
    assert count == 1 and torch.equal(result, function(x))


@pytest.mark.filterwarnings("ignore::opt_fuse.HostTimeWarning")
@pytest.mark.parametrize("pure", [False, True])
def test_a_kernel_of_inductors_merges(real_card, pure):
    callee = torch.compile(lambda x, y: (x.relu() + y[1]).amax(-1, keepdim=True) - x)

    def function(x, y):
        return callee(x * 2, y) * 3

    fused = opt_fuse.fuse(function, fusion="always", strict=True, pure=pure)
    for x, y in torch.randint(-99, 99, (4, 2, 8, 512), device=real_card.device):
        with launches() as seen:
            result = fused(x, y)
        assert torch.equal(result, function(x, y))
    program = opt_fuse.capture(function, x, y)
    assert "@triton_" in str(program) and len(seen) == 1
    assert (program.optimize("always").operator_count, program.operator_count) == (0, 2)

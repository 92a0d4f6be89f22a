"""The ways in, on code with no Triton launch: torchao's linears, and Hugging Face's models."""

import runpy

import pytest
import torch

pytest.importorskip("transformers")
pytest.importorskip("torchao")

import hf_layers  # noqa: E402
import opt_fuse  # noqa: E402
from opt_fuse.runtime.arguments import to_numpy  # noqa: E402
from opt_fuse.runtime.torch.backend import backend  # noqa: E402
from opt_fuse.support.timeline import recording  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::opt_fuse.FallbackWarning")
WAYS = {
    "decorator": lambda function: opt_fuse.fuse(function, fusion="always", strict=True),
    "pure": lambda function: opt_fuse.fuse(function, fusion="always", strict=True, pure=True),
    "backend": lambda function: torch.compile(
        function, backend=backend, options={"fusion": "always", "strict": True}
    ),
}


@pytest.fixture(autouse=True)
def inference():
    torch.compiler.reset()
    backend.reset()
    with torch.no_grad():
        yield


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def launches(function, *args, **kwargs):
    with recording() as spans:
        result = function(*args, **kwargs)
    return result, sum(span.category == "launch" for span in spans)


def linear(form="int8-dynamic", seed=0, device="cpu"):
    torch.manual_seed(seed)
    made = torch.nn.Linear(64, 96, dtype=torch.bfloat16, device=device).requires_grad_(False)
    return hf_layers.quantized(made, form)


@pytest.mark.parametrize(
    ("form", "m", "fusion"),
    [
        ("int8-dynamic", 1, "auto"),
        *(slow(form, m, "always") for form in hf_layers.QUANTIZED for m in (1, 19, 256)),
        slow("int8-dynamic", 256, "auto"),
    ],
)
def test_each_linear_of_a_layer_keeps_its_guarantee(form, m, fusion):
    layer, calls = hf_layers.layer(form, m, "qwen2", hf_layers.TINY, "cpu"), []
    linears = [each for each in layer.module.modules() if isinstance(each, torch.nn.Linear)]
    hooks = [it.register_forward_hook(lambda *call: calls.append(call)) for it in linears]
    layer(*layer.args)
    for hook in hooks:
        hook.remove()
    assert len(calls) == 7
    for module, (x,), expected in calls:
        program = opt_fuse.capture(module, x).optimize(fusion)
        (guarantee,), actual = program.guarantees, program.run(x)
        assert program.launch_count and guarantee.exact == (form == "int8-dynamic")
        if guarantee.exact:
            assert torch.equal(actual.view(torch.int16), expected.view(torch.int16))
        else:
            outputs = ({("result", 0): to_numpy(each)} for each in (expected, actual))
            assert not program.mismatches(*outputs)


@pytest.mark.parametrize("way", ["decorator", slow("pure"), slow("backend")])
def test_no_change_to_a_quantized_weight_is_missed(way):
    module, x = linear(), torch.randn(3, 64, dtype=torch.bfloat16)
    fused = WAYS[way](lambda module, x: module(x))
    changes = [
        lambda: None,
        lambda: module.weight.qdata.neg_(),
        lambda: setattr(module.weight, "scale", module.weight.scale * 2),
        lambda: setattr(module, "weight", linear(seed=1).weight),
        lambda: setattr(module, "bias", None),
    ]
    earlier = torch.zeros(())
    for change in changes:
        change()
        expected = module(x)
        assert not torch.equal(expected, earlier)
        for _ in range(2):
            actual, count = launches(fused, module, x)
            assert torch.equal(actual, expected) and count == 1
        earlier = expected
    module.weight.act_quant_kwargs = None  # The same tensors, now weight-only.
    assert (fused(module, x) != module(x)).sum() < (earlier != module(x)).sum() / 10


@pytest.mark.parametrize("form", hf_layers.QUANTIZED)
def test_weights_are_read_where_they_lie(form):
    module = linear(form, device="meta")
    x = torch.empty(1, 64, dtype=torch.bfloat16, device="meta")
    program = opt_fuse.capture(module, x).optimize("always")
    storages = {each.untyped_storage()._cdata for each in program.captured}
    assert module.weight.qdata.untyped_storage()._cdata in storages
    assert max(view.storage.bytes for view in program.host_plan.allocations) < 64 * 96


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("form", hf_layers.QUANTIZED)
def test_a_layer_on_meta_tensors_gives_its_shape(form, way):
    layer = hf_layers.layer(form, 3, sizes=hf_layers.TINY, cached=9)
    result = WAYS[way](layer)(*layer.args)
    assert result.is_meta and result.shape == layer.args[0].shape


@pytest.mark.slow
def test_explain_counts_the_operators_and_names_attention():
    layer = hf_layers.layer("int8-dynamic", 1, sizes=hf_layers.TINY, device="cpu")
    explanation = opt_fuse.explain(layer, *layer.args)
    (program,), (before,) = explanation.programs, explanation.operators_before
    assert before > 200 and program.launch_count + program.operator_count <= 8
    assert any("attention" in str(each) for each in program.remarks if each.kind == "missed")


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("way", ["decorator", "backend"])
def test_generating_at_growing_lengths_needs_no_new_program(way, cache):
    model = hf_layers.model("int8-dynamic", "llama", hf_layers.TINY, "cpu", layers=2, head=True)
    options = {"do_sample": False, "cache_implementation": cache, "disable_compile": True}
    options |= {"max_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}
    prompts = torch.tensor([[[3, 1, 4]], [[2, 7, 1]], [[1, 6, 1]]])
    expected = [model.generate(each, **options) for each in prompts]
    model.forward = WAYS[way](model.forward)
    cache_info, traces = backend.cache_info if way == "backend" else model.forward.cache_info, []
    for prompt, theirs in zip(prompts, expected, strict=True):
        ours, count = launches(model.generate, prompt, **options)
        assert torch.equal(ours.sequences, theirs.sequences) and 12 <= count <= 12 * 16
        torch.testing.assert_close(ours.logits, theirs.logits, rtol=0, atol=0.02)
        traces.append(cache_info().traces)
    if cache == "dynamic":
        model.generate(prompts[0], **options | {"max_new_tokens": 40})
    assert cache_info().traces == traces[1]


@pytest.mark.slow
def test_flan_t5_generates_eagers_tokens(root, capsys):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("google/flan-t5-small", "model.safetensors")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    example = runpy.run_path(str(root / "examples" / "flan_t5.py"))
    assert example["main"]([]) == 0
    *_, eager, ours, verdict = capsys.readouterr().out.splitlines()
    assert eager.split(None, 1)[1] == ours.split(None, 1)[1] and "Das Haus ist" in ours
    assert verdict.startswith("The tokens are the same") and " 0 Triton" not in verdict

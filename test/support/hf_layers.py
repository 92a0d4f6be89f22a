"""Layers from Hugging Face's transformers, quantized by torchao, with random weights."""

import contextlib
import copy
import inspect
from dataclasses import dataclass
from unittest import mock

import torch
import transformers

import opt_fuse

QUANTIZED = ("int8-dynamic", "int8-weight-only", "fp8-rowwise")
FORMS = (*QUANTIZED, "bf16")
FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma2", "phi3", "olmo2", "gpt_neox")
FAMILIES += ("gpt2", "t5")
LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
}
SMALL = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 512,
}
TINY = SMALL | {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}


def quantized(module, form):
    """The module, changed in place. Only the form "bf16" does without torchao."""
    if form == "bf16":
        return module
    from torchao import quantization as ao

    kind, options = {
        "int8-dynamic": (ao.Int8DynamicActivationInt8WeightConfig, {}),
        "int8-weight-only": (ao.Int8WeightOnlyConfig, {}),
        "fp8-rowwise": (ao.Float8DynamicActivationFloat8WeightConfig, {"granularity": ao.PerRow()}),
    }[form]
    # torchao makes fp8 weights only where it finds a GPU.
    anywhere = mock.patch("torchao.quantization.quant_api._check_hardware_support")
    with contextlib.nullcontext() if next(module.parameters()).is_cuda else anywhere:
        ao.quantize_(module, kind(set_inductor_config=False, **options))
    return module


def model(form, family="llama", sizes=LLAMA_8B, device="meta", layers=1, head=False):
    """A model in bf16. With `head` it can generate."""
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    width = sizes["intermediate_size"]
    own = {
        "gpt2": {"n_inner": width},
        "t5": {"d_ff": width, "d_kv": sizes["head_dim"], "feed_forward_proj": "gated-gelu"},
    }.get(family, {})
    config = transformers.AutoConfig.for_model(
        family, num_hidden_layers=layers, **sizes, **tokens, **own
    )
    torch.manual_seed(0)
    with torch.device(device):
        kind = transformers.AutoModelForCausalLM if head else transformers.AutoModel
        made = kind.from_config(config, dtype=torch.bfloat16)
        _use_linears(made)
    made.eval().requires_grad_(False)
    for parameter in made.parameters():
        if parameter.ndim == 1:  # Gains of one and biases of zero would hide faults.
            parameter.add_(torch.randn_like(parameter) / 8)
    return quantized(made, form)


def _use_linears(made):
    """GPT-2 has a transposed linear of its own, which torchao passes over."""
    for name, old in list(made.named_modules()):
        if isinstance(old, transformers.Conv1D):
            made.set_submodule(name, torch.nn.Linear(*old.weight.shape, dtype=torch.bfloat16))


@dataclass(frozen=True)
class Layer:
    """One layer as a function of tensors, and its arguments."""

    module: torch.nn.Module
    args: tuple

    def __call__(self, x):
        return self.module(x)

    def capture(self, target="h100"):
        return opt_fuse.capture(self, *self.args, target=target)


class _RotaryLayer(Layer):
    def __call__(self, x, cos, sin):
        return self.module(x, position_embeddings=(cos, sin))


class _T5Layer(Layer):
    def __call__(self, x, bias):
        return self.module(x, position_bias=bias)[0]


class _GrowingCache:
    def __init__(self, keys, values):
        self.held = keys, values

    def update(self, keys, values, *rest, **options):
        return torch.cat([self.held[0], keys], -2), torch.cat([self.held[1], values], -2)


@dataclass(frozen=True)
class _CachedLayer(Layer):
    keyword: str

    def __call__(self, x, cos, sin, keys, values):
        cache = {self.keyword: _GrowingCache(keys, values)}
        return self.module(x, position_embeddings=(cos, sin), **cache)


def layer(form, m, family="llama", sizes=LLAMA_8B, device="meta", cached=0):
    """A decoder layer, or T5's encoder layer. A rotary one may have `cached` earlier tokens."""
    whole = model(form, family, sizes | {"vocab_size": 16}, device)

    def random(*shape):
        return torch.randn(1, *shape, device=device, dtype=torch.bfloat16)

    x = random(m, sizes["hidden_size"])
    if family == "gpt2":
        return Layer(whole.h[0], (x,))
    if family == "t5":
        return _T5Layer(whole.encoder.block[0], (x, random(sizes["num_attention_heads"], m, m)))
    positions = torch.arange(5, 5 + m, device=device)[None]
    module, args = whole.layers[0], (x, *whole.rotary_emb(x, positions))
    if not cached:
        return _RotaryLayer(module, args)
    heads = sizes["num_attention_heads" if family == "gpt_neox" else "num_key_value_heads"]
    past = [random(heads, cached, sizes["head_dim"]) for _ in range(2)]
    return _CachedLayer(module, (*args, *past), _cache_keyword(module))


@contextlib.contextmanager
def int_mm_as_on_a_gpu():
    """There `_int_mm` refuses up to 16 rows, and torchao multiplies the codes in f32 instead."""
    real = torch._int_mm

    def int_mm(a, b):
        if len(a) <= 16:
            raise RuntimeError("self.size(0) needs to be greater than 16")
        return real(a, b)

    with mock.patch.object(torch, "_int_mm", int_mm):
        yield


def decoding_step(form, layers, family="llama", sizes=LLAMA_8B, device="meta", cached=128):
    """A function from a token and a KV cache to logits and the next cache, and its arguments."""
    whole = model(form, family, sizes, device, layers, head=True)
    shape = 1, sizes["num_key_value_heads"], cached, sizes["head_dim"]
    past = [[torch.randn(shape, device=device).bfloat16() for _ in "kv"] for _ in range(layers)]
    keyword, filled = _cache_keyword(whole), transformers.DynamicCache()
    for index, (keys, values) in enumerate(past):
        filled.update(keys, values, index)

    def step(token, past):
        cache = copy.copy(filled)
        cache.layers = list(map(copy.copy, filled.layers))
        for each, (keys, values) in zip(cache.layers, past, strict=True):
            each.keys, each.values = keys, values
        logits = whole(token, **{keyword: cache}).logits
        return logits, [(each.keys, each.values) for each in cache.layers]

    return step, (torch.zeros(1, 1, dtype=torch.long, device=device), past)


def _cache_keyword(module):
    names = inspect.signature(module.forward).parameters
    return next(each for each in ("cache", "past_key_values", "layer_past") if each in names)

"""Decoder layers from Hugging Face's transformers, quantized by torchao, with random weights."""

import contextlib
from dataclasses import dataclass
from unittest import mock

import torch
import transformers
from torchao import quantization as ao

import opt_fuse

FORMS = {
    "int8-dynamic": lambda: ao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False),
    "int8-weight-only": lambda: ao.Int8WeightOnlyConfig(set_inductor_config=False),
    "fp8-rowwise": lambda: ao.Float8DynamicActivationFloat8WeightConfig(
        granularity=ao.PerRow(), set_inductor_config=False
    ),
    "bf16": None,
}
FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma2", "phi3", "olmo2", "gpt_neox")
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


def model(form, family="llama", sizes=LLAMA_8B, device="meta", layers=1):
    """A decoder with no head, in bf16."""
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=layers, **sizes, **tokens)
    torch.manual_seed(0)
    with torch.device(device):
        made = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
    made.eval().requires_grad_(False)
    for parameter in made.parameters():
        if parameter.ndim == 1:  # Gains of one and biases of zero would hide faults.
            parameter.add_(torch.randn_like(parameter) / 8)
    if FORMS[form] is not None:
        on_a_gpu = torch.device(device).type == "cuda"
        with contextlib.nullcontext() if on_a_gpu else _fp8_allowed():
            ao.quantize_(made, FORMS[form]())
    return made


def _fp8_allowed():
    """torchao makes fp8 weights only where it finds a GPU."""
    return mock.patch("torchao.quantization.quant_api._check_hardware_support")


@dataclass(frozen=True)
class Layer:
    """One layer as a function of tensors, and its arguments. It has no cache."""

    module: torch.nn.Module
    args: tuple

    def __call__(self, x, cos, sin):
        return self.module(x, position_embeddings=(cos, sin))

    def capture(self, target="h100"):
        return opt_fuse.capture(self, *self.args, target=target)


def layer(form, m, family="llama", sizes=LLAMA_8B, device="meta"):
    whole = model(form, family, sizes | {"vocab_size": 16}, device)
    x = torch.randn(1, m, sizes["hidden_size"], device=device, dtype=torch.bfloat16)
    positions = torch.arange(5, 5 + m, device=device)[None]
    return Layer(whole.layers[0], (x, *whole.rotary_emb(x, positions)))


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

"""Generate text with distilgpt2 in w8a8, with and without `@opt_fuse.fuse`.

Every linear layer runs the unfused three-launch chain of `opt_fuse.kernels.w8a8`. The second pass
differs by one decorator. It runs on a GPU if there is one, else on the CPU evaluator, and exits
with 1 if any logit differs. It needs `transformers`, and downloads the model (350 MB) once.
"""

import argparse
import contextlib
import itertools
import sys

import torch
import triton
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

import opt_fuse
from opt_fuse.kernels import w8a8
from opt_fuse.support.timeline import recording


class W8A8Linear(torch.nn.Module):
    def __init__(self, weights, bias):
        super().__init__()
        codes, scales = w8a8.quantize_weights(weights)
        self.register_buffer("codes", codes)
        self.register_buffer("scales", scales)
        self.register_buffer("bias", bias)

    def forward(self, x):
        y = w8a8.linear(x.reshape(-1, x.shape[-1]), self.codes, self.scales, self.bias)
        return y.view(*x.shape[:-1], -1)


class FusedW8A8Linear(W8A8Linear):
    forward = opt_fuse.fuse(W8A8Linear.forward, strict=True)


def quantize_layers(model):
    """Replace each linear layer, and return the new ones."""
    layers = []
    for name, module in list(model.named_modules()):
        if isinstance(module, Conv1D | torch.nn.Linear):
            weights = module.weight.T if isinstance(module, Conv1D) else module.weight
            layers.append(W8A8Linear(weights, None if module.bias is None else module.bias.data))
            model.set_submodule(name, layers[-1])
    return layers


@contextlib.contextmanager
def counting_launches(device):
    """Yield a function that gives the number of Triton launches so far."""
    if device == "cpu":
        with opt_fuse.evaluate_launches(), recording() as spans:
            yield lambda: sum(span.category == "launch" for span in spans)
        return
    launches = []
    hooks = triton.knobs.runtime.launch_enter_hook
    hooks.add(launches.append)
    try:
        yield lambda: len(launches)
    finally:
        hooks.remove(launches.append)


def generate(model, prompt, count, device):
    """Decode greedily. For each new token: the token, its logits, and the launches that it took."""
    totals = [0]
    with (
        counting_launches(device) as launches,
        model.register_forward_hook(lambda *_: totals.append(launches())),
    ):
        output = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=count,
            do_sample=False,
            pad_token_id=model.config.eos_token_id,
            output_logits=True,
            return_dict_in_generate=True,
        )
    tokens = output.sequences[0, prompt.shape[1] :].tolist()
    counts = [after - before for before, after in itertools.pairwise(totals)]
    return list(zip(tokens, output.logits, counts, strict=True))


@torch.no_grad()
def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=8)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args(argv)
    device = arguments.device

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
    layers = quantize_layers(model.to(device).eval())
    prompt = tokenizer(arguments.prompt, return_tensors="pt").input_ids.to(device)
    if not prompt.numel() or arguments.tokens < 1:
        parser.error("give a prompt, and ask for at least one token")

    before = generate(model, prompt, arguments.tokens, device)
    for layer in layers:
        layer.__class__ = FusedW8A8Linear
    if device != "cpu":  # The first call with each shape also checks and times both versions.
        generate(model, prompt, 2, device)
    after = generate(model, prompt, arguments.tokens, device)

    print(f"{len(layers)} w8a8 layers, on {'the CPU evaluator' if device == 'cpu' else device}")
    print(f"{'step':<8}{'token':<16}{'launches':<12}logits")
    same = True
    for step, ((_, expected, unfused), (token, logits, fused)) in enumerate(
        zip(before, after, strict=True)
    ):
        identical = torch.equal(expected.view(torch.uint8), logits.view(torch.uint8))
        same &= identical
        phase, text = "decode" if step else "prompt", repr(tokenizer.decode(token))
        counts, verdict = f"{unfused} -> {fused}", "identical" if identical else "DIFFER"
        print(f"{phase:<8}{text:<16}{counts:<12}{verdict}")
    print(arguments.prompt + tokenizer.decode([token for token, _, _ in after]))
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())

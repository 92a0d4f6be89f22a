"""Quantize flan-t5-small with torchao, add one line, and generate the same text.

The model has no Triton kernel: opt-fuse writes them from its torch operators. With no GPU those
kernels' IR runs on a CPU evaluator, which shows their values and is slower than eager torch. The
exit status is 1 if a token differs. It needs `transformers` and `torchao`, and downloads the model
(300 MB) once.
"""

import argparse
import sys

import torch
import triton
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from opt_fuse.support.timeline import recording


def generate(model, inputs, count):
    """The greedy tokens, and how many Triton kernels were launched for them."""
    on_gpu, hooks = [], triton.knobs.runtime.launch_enter_hook
    hooks.add(on_gpu.append)
    try:
        with recording() as spans:
            tokens = model.generate(**inputs, max_new_tokens=count, do_sample=False)
    finally:
        hooks.remove(on_gpu.append)
    return tokens[0].tolist(), len(on_gpu) + sum(span.category == "launch" for span in spans)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", default="Translate to German: The house is wonderful.")
    parser.add_argument("--tokens", type=int, default=16, help="the most to generate")
    parser.add_argument("--model", default="google/flan-t5-small", help="a hub name or a folder")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args(argv)
    if arguments.tokens < 1:
        parser.error("ask for at least one token")

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    inputs = tokenizer(arguments.prompt, return_tensors="pt").to(arguments.device)
    model = AutoModelForSeq2SeqLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
    quantize_(model.to(arguments.device), Int8DynamicActivationInt8WeightConfig())
    expected, _ = generate(model, inputs, arguments.tokens)

    model.compile(backend="opt_fuse")  # The one line.

    if arguments.device != "cpu":  # The first calls also check and time the new kernels.
        generate(model, inputs, arguments.tokens)
    tokens, launches = generate(model, inputs, arguments.tokens)
    print("eager:   ", tokenizer.decode(expected, skip_special_tokens=True))
    print("opt-fuse:", tokenizer.decode(tokens, skip_special_tokens=True))
    where = "the CPU evaluator" if arguments.device == "cpu" else torch.cuda.get_device_name()
    print(
        f"The tokens {'are the same' if tokens == expected else 'DIFFER'}."
        f" The decoder ran {launches / (len(tokens) - 1):.0f} Triton kernels a token, on {where}."
    )
    return 0 if tokens == expected else 1


if __name__ == "__main__":
    sys.exit(main())

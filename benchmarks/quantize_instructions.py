"""Instructions per element of a bf16 quantizer, from stock Triton and after the legalize passes.

The count is the difference between 32 and 16 elements a thread, which leaves out what a program
does once. It covers SASS on NVIDIA and vector instructions on AMD. It needs no GPU.
"""

import argparse
import contextlib
import sys

import triton
import triton.language as tl
from triton.compiler import ASTSource
from triton.language.extra import libdevice

from opt_fuse.runtime.compile_hook import legalize_triton
from opt_fuse.targets.assembly import listing
from opt_fuse.targets.gpus import gpu_named

GOALS = {"h100": 0.55, "mi300x": 0.5}
FP8 = {"ocp": ("*fp8e4nv", 448.0), "fnuz": ("*fp8e4b8", 240.0)}


@triton.jit
def quantize(x, scales, codes, BLOCK: tl.constexpr, FORM: tl.constexpr, LIMIT: tl.constexpr):
    lanes = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    quotient = tl.load(x + lanes) / tl.load(scales + tl.program_id(0))
    value = quotient.to(tl.bfloat16).to(tl.float32)
    if FORM != "fp8, clamp":
        value = libdevice.nearbyint(value)
    if FORM == "int8, max then min":
        value = tl.minimum(tl.maximum(value, -LIMIT), LIMIT)
    else:
        value = tl.clamp(value, -LIMIT, LIMIT)
    tl.store(codes + lanes, value.to(codes.dtype.element_ty))


def per_element(gpu, form, mode):
    codes, limit = FP8[gpu.arch.fp8] if form.startswith("fp8") else ("*i8", 127.0)
    counts = []
    with mode:
        for elements in (16, 32):
            constants = {"BLOCK": elements * 4 * gpu.arch.warp_size, "FORM": form, "LIMIT": limit}
            types = {"x": "*bf16", "scales": "*bf16", "codes": codes}
            aligned = {(position,): [["tt.divisibility", 16]] for position in range(3)}
            source = ASTSource(
                quantize, types | dict.fromkeys(constants, "constexpr"), constants, aligned
            )
            code = listing(triton.compile(source, target=gpu.triton_target()).asm).instructions
            counts.append(sum(not each.opcode.startswith(("s_", "NOP")) for each in code))
    return (counts[1] - counts[0]) / 16


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=["h100", "a100", "mi300x", "mi350x"])
    print("| target | quantizer | stock | legalized | ratio | ratio without assembly |")
    print("|---|---|---|---|---|---|")
    missed = []
    for gpu in map(gpu_named, parser.parse_args().targets):
        for form in ("int8, clamp", "int8, max then min", "fp8, clamp")[: 3 if gpu.arch.fp8 else 2]:
            modes = (
                contextlib.nullcontext,
                legalize_triton,
                lambda: legalize_triton(inline_asm=False),
            )
            stock, ours, plain = (per_element(gpu, form, mode()) for mode in modes)
            print(
                f"| {gpu.name} | {form} | {stock:.2f} | {ours:.2f} | {ours / stock:.2f}"
                f" | {plain / stock:.2f} |"
            )
            if form.startswith("int8") and ours / stock > GOALS.get(gpu.name, 1):
                missed.append(f"{gpu.name}, {form}")
    if missed:
        sys.exit(f"over the goal: {'; '.join(missed)}")


if __name__ == "__main__":
    main()

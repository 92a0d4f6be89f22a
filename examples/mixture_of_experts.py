"""A mixture-of-experts layer in fp8, written with `opt_fuse.kernels` and fused.

    python examples/mixture_of_experts.py
    python examples/mixture_of_experts.py --tokens 40

It runs on the evaluator if there is no GPU.
"""

import argparse

import torch

import opt_fuse
from opt_fuse import kernels

EXPERTS, TOP_K, WIDTH, HIDDEN = 8, 2, 256, 128


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tokens", type=int, default=1)
    tokens = parser.parse_args().tokens

    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        x, router = torch.randn(tokens, WIDTH).bfloat16(), torch.randn(WIDTH, EXPERTS)
        gate_up = kernels.quantize_fp8_rowwise(torch.randn(EXPERTS, 2 * HIDDEN, WIDTH) / 16)
        down = kernels.quantize_fp8_rowwise(torch.randn(EXPERTS, WIDTH, HIDDEN) / 16)
    factors, expert_ids = (x.float() @ router / 16).softmax(-1).topk(TOP_K)
    # Sorting pays once tokens share experts.
    order = kernels.sort_by_expert(expert_ids, EXPERTS, 16) if tokens * TOP_K > EXPERTS else None

    arguments = x, gate_up, down, expert_ids, factors, order
    fused = opt_fuse.fuse(kernels.routed_mlp_fp8)
    expected, result = kernels.routed_mlp_fp8(*arguments).float(), fused(*arguments).float()
    programs = opt_fuse.capture(kernels.routed_mlp_fp8, *arguments), fused.program(*arguments)
    before, after = (each.launch_count + each.operator_count for each in programs)
    difference = (result - expected).abs().max() / expected.abs().max()
    print(f"{before} GPU calls before fusion, {after} after")
    print(f"fused and unfused differ by {difference:.2%} of the largest")


if __name__ == "__main__":
    main()

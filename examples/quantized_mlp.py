"""A transformer's MLP with fp8 or int4 weights, written with `opt_fuse.kernels` and fused.

    python examples/quantized_mlp.py
    python examples/quantized_mlp.py --rows 64 --weights int4 --target mi300x
    python examples/quantized_mlp.py --save mlp.mlir && fuse-report mlp.mlir --html mlp.html

It counts launches at the sizes of Llama 3 8B, on meta tensors, and then runs a small copy, on the
evaluator if there is no GPU.
"""

import argparse
from pathlib import Path

import torch

import opt_fuse
from opt_fuse import kernels


def rowwise_mlp(x, norm, gate, up, down):
    quantized = kernels.quantize_fp8_rowwise(kernels.rms_norm(x, norm))
    gates = kernels.matmul_fp8_rowwise(*quantized, *gate)
    ups = kernels.matmul_fp8_rowwise(*quantized, *up)
    hidden = kernels.quantize_fp8_rowwise(kernels.silu_mul(gates, ups))
    return kernels.matmul_fp8_rowwise(*hidden, *down)


def blockwise_mlp(x, norm, gate, up, down):
    quantized = kernels.quantize_fp8_blockwise(kernels.rms_norm(x, norm))
    gates = kernels.matmul_fp8_blockwise(*quantized, *gate)
    ups = kernels.matmul_fp8_blockwise(*quantized, *up)
    hidden = kernels.quantize_fp8_blockwise(kernels.silu_mul(gates, ups))
    return kernels.matmul_fp8_blockwise(*hidden, *down)


def int4_mlp(x, norm, gate, up, down):
    normed = kernels.rms_norm(x, norm)
    hidden = kernels.silu_mul(kernels.matmul_int4(normed, *gate), kernels.matmul_int4(normed, *up))
    return kernels.matmul_int4(hidden, *down)


MLPS = {"fp8-rowwise": rowwise_mlp, "fp8-blockwise": blockwise_mlp, "int4": int4_mlp}


def quantize_weight(weight, kind, target):
    if kind == "int4":
        return kernels.quantize_int4(weight)
    if kind == "fp8-blockwise":
        return kernels.quantize_fp8_blockwise(weight, 128, kernels.fp8_dtype(target))
    return kernels.quantize_fp8_rowwise(weight, kernels.fp8_dtype(target))


def mlp_arguments(kind, rows, width, hidden, target, device):
    def random(*shape):
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    shapes = (hidden, width), (hidden, width), (width, hidden)
    weights = [quantize_weight(random(n, k) / k**0.5, kind, target) for n, k in shapes]
    return random(rows, width), 1 + random(width) / 8, *weights


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--weights", choices=MLPS, default="fp8-rowwise")
    parser.add_argument("--rows", type=int, default=1)
    parser.add_argument("--target", help="default: the GPU that is present, or h100")
    parser.add_argument("--save", type=Path, help="write the unfused program to this file")
    options = parser.parse_args()
    kind, rows, target = options.weights, options.rows, options.target

    arguments = mlp_arguments(kind, rows, 4096, 14336, target, "meta")
    program = opt_fuse.capture(MLPS[kind], *arguments, target=target)
    fused = program.optimize()
    print(f"{kind}, M = {rows}, on {program.target}:", end=" ")
    print(f"{program.launch_count} launches before fusion, {fused.launch_count} after")
    if options.save:
        options.save.write_text(str(program))

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() and target is None else "cpu"
    arguments = mlp_arguments(kind, rows, 256, 512, target, device)
    unfused = opt_fuse.capture(MLPS[kind], *arguments, target=target).run(*arguments).float()
    result = opt_fuse.fuse(MLPS[kind], target=target)(*arguments).float()
    difference = (result - unfused).abs().max() / unfused.abs().max()
    print(f"at 256 × 512 on {device}, fused and unfused differ by {difference:.2%} of the largest")
    print(*fused.guarantees, sep="\n")


if __name__ == "__main__":
    main()

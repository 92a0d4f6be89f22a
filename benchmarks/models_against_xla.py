"""Kernels and temporary bytes of a Flax decoder and of a training step, beside XLA's own.

It needs XLA's CUDA plugin, as `qwix_against_xla.py` does, and runs nothing.
"""

from __future__ import annotations

import argparse
import itertools
import sys
from pathlib import Path
from typing import Any

sys.path += [
    str(Path(__file__).resolve().parent.parent / it) for it in ("examples", "test/support")
]

from qwix_against_xla import compile_for, find_device, kernel_count

# isort: split
import flax_decoder
import jax

import opt_fuse.jax


def row(label: str, device: Any, function: Any, arguments: Any, donated: int | None = None) -> None:
    """A decoder's cache is donated. Each side gets the layout of weights that suits it."""
    cells = []
    for each in (function, opt_fuse.jax.fuse(function)):
        compiled = compile_for(
            device, each, arguments, donated, donated is not None and each is not function
        )
        cells += [
            kernel_count(compiled),
            f"{compiled.memory_analysis().temp_size_in_bytes / 1e6:,.1f}",
        ]
    print(f"| {label} | {cells[0]} | {cells[2]} | {cells[1]} | {cells[3]} |", flush=True)


def loss(weights: Any, x: Any) -> Any:
    for pair in weights:
        x = jax.checkpoint(lambda x, w: x + jax.nn.gelu(x @ w[0]) @ w[1])(x, pair)
    return (x.astype("float32") ** 2).sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=flax_decoder.FORMATS)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 2048], help="values of M")
    options = parser.parse_args()
    if (device := find_device()) is None:
        sys.exit(1)
    print("| function | kernels: XLA | fused | temporary MB: XLA | fused |\n" + "|---" * 5 + "|")
    shapes = (512, 4096), (4096, 512), (8192, 512)
    *pair, x = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes)
    row("gradient of 6 checkpointed MLPs", device, jax.grad(loss), ([pair] * 6, x))
    for format, rows in itertools.product(options.formats, options.rows):
        model = flax_decoder.decoder(format, flax_decoder.Sizes())
        arguments = jax.eval_shape(
            lambda model=model, rows=rows: flax_decoder.arguments(model, rows)
        )
        row(f"{format}, M = {rows}", device, model.apply, arguments, donated=2)


if __name__ == "__main__":
    main()

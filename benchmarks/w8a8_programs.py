"""The w8a8 layer, captured and optimized with a chosen tile, for the benchmarks that compile it."""

from __future__ import annotations

from collections.abc import Container

import torch

import opt_fuse
from opt_fuse.dialects_ext.text.reader import clone_module
from opt_fuse.kernels import w8a8
from opt_fuse.passes.pipeline import default_pipeline, run_pipeline


def capture_layer(m: int, n: int, k: int, target: str) -> opt_fuse.Program:
    x = torch.empty(m, k, dtype=torch.bfloat16, device="meta")
    w = torch.empty(n, k, dtype=torch.int8, device="meta")
    return opt_fuse.capture(w8a8.linear, x, w, torch.empty(n, device="meta"), target=target)


def with_tile(
    program: opt_fuse.Program, tile: opt_fuse.Tile, fusion: str, without: Container[str] = ()
) -> opt_fuse.Program:
    """The default pipeline, less the passes named in `without`, with one tile for every dot."""
    blocks = f"{tile.block_m}x{tile.block_n}x{tile.block_k}"
    text = f"{blocks}:num_warps={tile.num_warps}:num_stages={tile.num_stages}"
    passes = [step for step in default_pipeline(fusion, tile=text) if step.name not in without]
    module = clone_module(program.module)
    run_pipeline(module, passes, program.target)
    return opt_fuse.Program(module)

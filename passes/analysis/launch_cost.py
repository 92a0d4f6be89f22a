"""The predicted cost of each launch of a program, with the tile that it really has."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from opt_fuse.dialects_ext.bindings import ir, walk
from opt_fuse.dialects_ext.formats import shape_of
from opt_fuse.targets.gpus import Gpu
from opt_fuse.targets.problems import Matmul
from opt_fuse.targets.tiles import ImpossibleTile, Tile


def authors_tile(
    kernel: ir.Operation, attributes: Mapping[str, Any], problem: Matmul, gpu: Gpu
) -> Tile | None:
    """The tile of a launch with these attributes, read from its largest `tt.dot`."""
    shapes = [
        (*shape_of(op.results[0].type)[-2:], shape_of(op.operands[0].type)[-1])
        for op in walk(kernel)
        if op.name == "tt.dot"
    ]
    if not shapes:
        return None
    block_m, block_n, block_k = max(shapes, key=math.prod)
    tiles = problem.batch * math.ceil(problem.m / block_m) * math.ceil(problem.n / block_n)
    stages = attributes.get("num_stages", 3 if gpu.arch.async_copy else 2)
    split = max(1, math.prod(attributes["grid"]) // tiles)
    try:
        return Tile(
            block_m, block_n, block_k, attributes.get("num_warps", 4), stages, split_k=split
        )
    except ImpossibleTile:
        return None

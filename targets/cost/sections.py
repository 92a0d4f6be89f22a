"""A kernel of several sections as one problem, for which a tile is chosen and priced."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opt_fuse.targets.cost import rowwise
from opt_fuse.targets.cost.problems import Matmul, Problem, Rowwise
from opt_fuse.targets.gpus import Gpu
from opt_fuse.targets.tiles import Tile


def as_one(problems: Sequence[Problem]) -> Problem:
    """Beside a product, a section with no dot only copies, and so counts for its bytes."""
    if len(problems) == 1:
        return problems[0]
    others = [problem for problem in problems if isinstance(problem, Rowwise)]
    if products := [problem for problem in problems if isinstance(problem, Matmul)]:
        whole = _as_one_product(products) if len(products) > 1 else products[0]
        return replace(whole, copied_bytes=sum(problem.bytes for problem in others))
    return _as_one_rowwise(others)


def tile_beside(problem: Rowwise, warps: int, is_beside_dots: bool, gpu: Gpu) -> Tile:
    """The best tile for a further section with no dot, which must have its kernel's warps.

    A product's registers and shared memory leave a core few programs, so each copies all it can.
    """
    space = rowwise.search_space(problem, gpu)
    distance = np.abs(space.num_warps - warps)
    space = space.where(distance == distance.min())
    if is_beside_dots:
        lanes = space.block_m * space.block_n
        space = space.where(lanes == lanes.max())
    times = np.round(rowwise.estimate(problem, space, gpu).microseconds, 6)
    return replace(next(iter(space.where(np.argsort(times, kind="stable")))), num_warps=warps)


def _as_one_rowwise(problems: Sequence[Rowwise]) -> Rowwise:
    """The first, lengthened until it has the traffic and the arithmetic of all."""
    lead = problems[0]
    traffic = sum(problem.bytes for problem in problems) / lead.bytes
    growth = max(
        traffic, sum(problem.operations for problem in problems) / (lead.operations or math.inf)
    )
    rows, columns, depth = (part * traffic for part in lead.contiguous_bytes)
    lead = replace(lead, contiguous_bytes=(rows, columns, depth))
    if lead.rows == 1 and lead.columns > 1:
        return replace(lead, columns=math.ceil(lead.columns * growth))
    return replace(lead, rows=math.ceil(lead.rows * growth))


def _as_one_product(problems: Sequence[Matmul]) -> Matmul:
    """Sections share a tile, so it is chosen for the one whose programs hold the most.

    That one is widened until it has the work of all, and is offered only what suits them all.
    """
    lead = max(problems, key=lambda p: (p.column_sweeps, p.dots, p.rhs.bits, p.operations))
    growth = sum(problem.operations for problem in problems) / lead.operations
    if lead.column_sweeps:
        lead = replace(lead, batch=math.ceil(lead.batch * growth))
    elif len({problem.m for problem in problems}) > 1:
        lead = replace(lead, m=math.ceil(lead.m * growth))
    else:
        widest = max(problem.tiled_n for problem in problems if problem.dots == lead.dots)
        lead = replace(lead, n=math.ceil(lead.n * growth), n_run=widest)
    operands = (problem.lhs for problem in problems)
    return replace(
        lead,
        lhs=max([lead.lhs, *operands], key=lambda lhs: lhs.instructions + lhs.sweep_instructions),
        splittable=all(p.splittable and (p.k, p.k_unit) == (lead.k, lead.k_unit) for p in problems),
        fixed_depth=max(problem.fixed_depth for problem in problems),
        scaled_group=max(problem.scaled_group for problem in problems),
        exact_products=all(problem.exact_products for problem in problems),
        is_precise_fp8=any(problem.is_precise_fp8 for problem in problems),
        has_one_loop=all(problem.has_one_loop for problem in problems),
        scales_each_column=any(problem.scales_each_column for problem in problems),
    )

"""Mixture-of-experts layers in fp8.

A *pair* is a token and one of its experts, numbered `token * top_k + choice`. An expert outside
`0 .. E - 1`, such as -1, is on another rank, and gives zeros.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from opt_fuse.kernels.checks import FLOATS, check_dtype, check_tensor, common_device
from opt_fuse.kernels.launching import FP8_DTYPES, Launcher
from opt_fuse.kernels.layers import silu_mul
from opt_fuse.kernels.layout import as_rows, count_blocks
from opt_fuse.kernels.matmul import IMPRECISE_TERMS, operand_tile
from opt_fuse.kernels.quantize import quantize_fp8_rowwise

_INDICES = (torch.int32, torch.int64)
_BLOCK_ROWS = (16, 32, 64, 128)


class ExpertOrder(NamedTuple):
    """The pairs in blocks, each of which has one expert."""

    pairs: torch.Tensor
    """Blocks × rows. The number of pairs stands for padding."""
    experts: torch.Tensor
    """For each block, or -1."""
    blocks: torch.Tensor
    """One element: how many of the blocks are used."""


@triton.jit
def routed_matmul_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    factors: tl.tensor,
    pairs: tl.tensor,
    experts: tl.tensor,
    blocks: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    count: tl.tensor,
    n: tl.tensor,
    E: tl.constexpr,
    K: tl.constexpr,
    PAIRS_OF_A_ROW: tl.constexpr,
    IMPRECISE_TERMS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    across = (n - 1) // BLOCK_N + 1
    block, lane = (tl.program_id(0) // across).to(tl.int64), tl.arange(0, BLOCK_M)
    column = (tl.program_id(0) % across).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    if pairs is None:
        pair = tl.where(lane == 0, block, count)
    else:
        if block >= tl.load(blocks):
            return
        pair = tl.load(pairs + block * BLOCK_M + lane).to(tl.int64)
    expert = tl.load(experts + block).to(tl.int64)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    if (expert >= 0) & (expert < E):
        row, rows = pair // PAIRS_OF_A_ROW, count // PAIRS_OF_A_ROW
        own = weight + expert * strides[2][0]
        for step in range((K + BLOCK_K - 1) // BLOCK_K):
            left = operand_tile(x, strides[0], row, rows, step, K, BLOCK_K, True)
            right = operand_tile(own, strides[2][1:], column, n, step, K, BLOCK_K, True)
            total = tl.dot(left, right.T, total, max_num_imprecise_acc=IMPRECISE_TERMS)
        total *= tl.load(x_scales + row * strides[1][0], row < rows)[:, None]
        own_scales = weight_scales + expert * strides[3][0]
        total *= tl.load(own_scales + column * strides[3][1], column < n)[None, :]
        if factors is not None:
            total *= tl.load(factors + pair, pair < count).to(tl.float32)[:, None]
    mask = (pair < count)[:, None] & (column < n)[None, :]
    tl.store(out + pair[:, None] * n + column[None, :], total, mask)


def sort_by_expert(expert_ids: torch.Tensor, experts: int, block_rows: int = 16) -> ExpertOrder:
    """Put the pairs of M × top_k ids in blocks, in torch, and with no wait for the GPU."""
    check_tensor("expert_ids", expert_ids, _INDICES, ndim=2)
    if type(experts) is not int or experts < 1:
        raise ValueError(f"experts must be a positive integer, not {experts!r}")
    _check_block_rows(block_rows)
    ids, count, device = expert_ids.flatten().long(), expert_ids.numel(), expert_ids.device
    ids, pairs = ids.masked_fill((ids < 0) | (ids > experts), experts).sort(stable=True)
    starts = torch.searchsorted(ids, torch.arange(experts + 2, device=device))
    sizes = (starts.diff() + block_rows - 1) // block_rows
    ends = sizes.cumsum(0)
    most = min(count, count // block_rows + experts + 1)
    places = (ends - sizes)[ids] * block_rows + torch.arange(count, device=device) - starts[ids]
    padded = torch.full((most * block_rows,), count, device=device).scatter(0, places, pairs)
    owners = torch.searchsorted(ends, torch.arange(most, device=device), right=True)
    owners = owners.masked_fill(owners >= experts, -1)
    return ExpertOrder(padded.view(most, block_rows).int(), owners.int(), ends[-1:].int())


def routed_matmul_fp8(
    x: torch.Tensor,
    x_scales: torch.Tensor,
    weight: torch.Tensor,
    weight_scales: torch.Tensor,
    expert_ids: torch.Tensor,
    order: ExpertOrder | None = None,
    factors: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
) -> torch.Tensor:
    """`x[t] @ weight[expert_ids[t, j]].T * factors[t, j]`, as M × top_k × N.

    `x` is M × K or M × top_k × K, and `weight` is E × N × K, each with a scale for every row. With
    no `order` each pair has a block of its own, which suits decoding.
    """
    check_tensor("expert_ids", expert_ids, _INDICES, ndim=2)
    check_tensor("x", x, FP8_DTYPES, min_ndim=2)
    check_tensor("weight", weight, [x.dtype], ndim=3)
    check_dtype("out_dtype", out_dtype, FLOATS)
    (m, top_k), (experts, n, k) = expert_ids.shape, weight.shape
    check_tensor("x", x, shape=(m, k) if x.ndim == 2 else (m, top_k, k))
    check_tensor("x_scales", x_scales, [torch.float32], shape=x.shape[:-1])
    check_tensor("weight_scales", weight_scales, [torch.float32], shape=(experts, n))
    tensors = {"x": x, "x_scales": x_scales, "weight": weight, "weight_scales": weight_scales}
    tensors["expert_ids"] = expert_ids
    if factors is not None:
        check_tensor("factors", factors, FLOATS, shape=(m, top_k))
        tensors["factors"] = factors = factors.contiguous()
    pairs, owners, blocks = None, expert_ids.reshape(-1).contiguous(), None
    if order is not None:
        _check_order(order)
        tensors |= {f"order.{name}": each for name, each in order._asdict().items()}
        pairs, owners, blocks = (each.contiguous() for each in order)
    launcher = Launcher(common_device(tensors), x.dtype)
    block_m = _BLOCK_ROWS[0] if pairs is None else pairs.shape[1]
    settings = launcher.settings("matmul_fp8", block_m)
    operands = (as_rows(x), x_scales.reshape(-1), weight, weight_scales)
    out = torch.empty((m, top_k, n), dtype=out_dtype, device=x.device)
    terms = min(launcher.fact("imprecise_fp8_terms"), IMPRECISE_TERMS, settings["block_k"])
    launcher.launch(
        routed_matmul_kernel,
        len(owners) * count_blocks(n, settings["block_n"]) if out.numel() else 0,
        settings,
        *(*operands, factors, pairs, owners, blocks, out),
        *(tuple(operand.stride() for operand in operands), m * top_k, n),
        E=experts,
        K=k,
        PAIRS_OF_A_ROW=top_k if x.ndim == 2 else 1,
        IMPRECISE_TERMS=terms,
        BLOCK_M=block_m,
        BLOCK_N=settings["block_n"],
        BLOCK_K=settings["block_k"],
    )
    return out


def routed_mlp_fp8(
    x: torch.Tensor,
    gate_up: tuple[torch.Tensor, torch.Tensor],
    down: tuple[torch.Tensor, torch.Tensor],
    expert_ids: torch.Tensor,
    factors: torch.Tensor,
    order: ExpertOrder | None = None,
) -> torch.Tensor:
    """The sum over each token's experts of `down(silu(gate(x)) * up(x))`, times its factor.

    The weights are results of `quantize_fp8_rowwise`: E × 2H × K with the gates first, and
    E × K × H.
    """
    check_tensor("x", x, FLOATS, ndim=2)
    check_tensor("gate_up", gate_up[0], FP8_DTYPES, ndim=3)
    if gate_up[0].shape[1] % 2:
        raise ValueError(f"gate_up has {gate_up[0].shape[1]} rows, which do not fall into halves")
    route, fp8 = (expert_ids, order), gate_up[0].dtype
    both = routed_matmul_fp8(*quantize_fp8_rowwise(x, fp8), *gate_up, *route, out_dtype=x.dtype)
    hidden = quantize_fp8_rowwise(silu_mul(*both.tensor_split(2, -1)), fp8)
    return routed_matmul_fp8(*hidden, *down, *route, factors, x.dtype).sum(1)


def _check_block_rows(rows: int) -> None:
    if type(rows) is not int or rows not in _BLOCK_ROWS:
        raise ValueError(f"a block must have 16, 32, 64 or 128 rows, not {rows!r}")


def _check_order(order: ExpertOrder) -> None:
    if not isinstance(order, ExpertOrder):
        raise TypeError(f"order must be a result of sort_by_expert, not {type(order).__name__}")
    check_tensor("order.pairs", order.pairs, _INDICES, ndim=2)
    check_tensor("order.experts", order.experts, _INDICES, shape=order.pairs.shape[:1])
    check_tensor("order.blocks", order.blocks, _INDICES, shape=(1,))
    _check_block_rows(order.pairs.shape[1])

"""The merges under which a sum could not keep its fixed order."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.expr import Dot, Expr, Load, Order, Reduce, Write
from opt_fuse.passes.planning.schedule import dots_in, reductions_of_dots
from opt_fuse.passes.remarks import Reason
from opt_fuse.targets.gpus import Gpu

FIXED_ORDER = Reason(
    "fixed-order",
    "The program is batch-invariant, and one kernel could not add a float sum in the order that "
    "it has at every other batch size.",
    "Drop `batch_invariant` to merge them",
)


def check_orders(
    first: Sequence[Write], second: Sequence[Write], merged: Sequence[Write], gpu: Gpu
) -> None:
    """Raises a `Refusal`. All three are over the same slots."""
    values = [write.value for write in merged]
    along_products = reductions_of_dots(values)
    for node in filter(expr.is_ordered, expr.nodes(values)):
        is_over_tiles = node in along_products or node.order is Order.PAIRWISE
        if isinstance(node, Reduce) and is_over_tiles and dots_in([node]):
            raise FIXED_ORDER("a sum with a fixed order would run over the tiles of a dot")
        if isinstance(node, Dot) and max(node.grains.values(), default=1) > 1:
            raise FIXED_ORDER("a dot's result is repeated, which would shrink its tile")
    if gpu.arch.backend == "cuda" and gpu.arch.matrix_warps == 1:
        for dot in filter(expr.is_ordered, dots_in(write.value for write in second)):
            for side in dot.children:
                _check_widths(side, first)


def _check_widths(operand: Expr, producer: Sequence[Write]) -> None:
    """Triton deals K out to `mma` instructions by the narrowest load behind an operand."""
    own = _loads([operand])
    read = {load.buffer for load in own}
    if inlined := [write.value for write in producer if write.buffer in read]:
        narrowest = min(load.format.bits for load in own + _loads(inlined))
        if narrowest < operand.format.bits:
            raise FIXED_ORDER(f"an operand that comes from {narrowest}-bit loads would reorder K")


def _loads(roots: Iterable[Expr]) -> list[Load]:
    return [node for node in expr.nodes(roots) if isinstance(node, Load)]

"""Whether a legal merge is worth making."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from opt_fuse.dialects_ext.expr.group import Computation, Group
from opt_fuse.passes.analysis.shuffles import shuffles_in
from opt_fuse.passes.context import Context
from opt_fuse.passes.planning.workload import describe_bucket, tuning_key
from opt_fuse.passes.remarks import Reason
from opt_fuse.targets.cost.problems import Matmul, Rowwise
from opt_fuse.targets.cost.ranking import best_tile
from opt_fuse.targets.gpus import Gpu

NOT_PROFITABLE = Reason(
    "not-profitable",
    "One kernel is predicted, or was timed, to be slower than two.",
    'Use `fusion="always"` to merge them anyway, or `fuse-run --tune` to let timing decide',
)


def predicted_microseconds(computation: Computation, gpu: Gpu) -> float:
    return best_tile(describe_bucket(computation, gpu), gpu)[1]


def _microseconds_alone(group: Group, gpu: Gpu) -> float:
    problem = describe_bucket(group.computation, gpu)
    is_butterfly = shuffles_in(write.value for write in group.computation.writes)
    if group.has_origin and is_butterfly and isinstance(problem, Rowwise):
        # Its author's kernel would stay, and that may move lanes for less than an emitted one.
        problem = replace(problem, instructions=0, depth_instructions=0)
    return best_tile(problem, gpu)[1]


def judge(merged: Computation, parts: Sequence[Group], context: Context) -> str:
    """Why a merge pays, for its remark. Raises a `Refusal` if it does not."""
    gpu = context.gpu
    together = predicted_microseconds(merged, gpu)
    apart = sum(_microseconds_alone(part, gpu) for part in parts)
    estimates = f"predicted {together:.1f} us merged and {apart:.1f} us apart on {gpu.name}"
    if verdict := context.verdict(tuning_key(merged, gpu)):
        if verdict.emit:
            return f"tuning chose this ({estimates})"
        raise NOT_PROFITABLE(f"tuning found that faster ({estimates})")
    if together > apart:
        raise NOT_PROFITABLE(estimates + _cause(merged, gpu))
    return estimates


def _cause(merged: Computation, gpu: Gpu) -> str:
    problem = describe_bucket(merged, gpu)
    if not isinstance(problem, Matmul):
        return ""
    tile = best_tile(problem, gpu)[0]
    if problem.column_sweeps:
        return ", since one program would compute whole rows of the product"
    if problem.lhs.instructions and (columns := -(-problem.n // tile.block_n)) > 1:
        return f", since each of {columns} columns of tiles would repeat the prologue"
    if problem.rhs.instructions and (rows := -(-problem.m // tile.block_m)) > 1:
        return f", since each of {rows} rows of tiles would repeat the prologue"
    return ""

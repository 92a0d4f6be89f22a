"""Whether a legal merge is worth making."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from opt_fuse.dialects_ext.expr.group import Computation, Group
from opt_fuse.dialects_ext.host import HostFunction
from opt_fuse.passes.context import Context
from opt_fuse.passes.planning.counters import may_be_cleared
from opt_fuse.passes.planning.replacing import (
    UNPRICED_SCHEDULE,
    alone,
    as_emitted,
    unpriced_features,
)
from opt_fuse.passes.planning.workload import describe_bucket, tuning_key
from opt_fuse.passes.remarks import Reason
from opt_fuse.targets.cost.library import least_error
from opt_fuse.targets.cost.prediction import Gain, Prediction
from opt_fuse.targets.cost.problems import Matmul
from opt_fuse.targets.cost.ranking import best_tile
from opt_fuse.targets.gpus import Gpu

NOT_PROFITABLE = Reason(
    "not-profitable",
    "One kernel was timed to be slower than two, or is not predicted to be faster by more than "
    "the cost model's error.",
    'Use `fusion="always"` to merge them anyway, or `fuse-run --tune` to let timing decide',
)
VENDOR_MATMUL = Reason(
    "vendor-matmul",
    "A torch matmul is a call of the vendor's library, such as cuBLAS or hipBLASLt. A merge would "
    "give that up, and is not predicted to be faster by more than the cost model's error.",
    NOT_PROFITABLE.remedy,
)


@dataclass(frozen=True)
class Benefit:
    why: str
    """For the merge's remark."""
    microseconds: float
    """The predicted gain. It is infinite if tuning chose the merge."""


def judge(
    host: HostFunction, merged: Computation, parts: Sequence[Group], context: Context
) -> Benefit:
    """Raises a `Refusal` if a merge does not pay."""
    gpu = context.gpu
    together = as_emitted(merged, gpu, zeroed=may_be_cleared(parts))
    verdict = context.verdict(tuning_key(merged, gpu))
    # The tuner takes each question for a decision that it must store, so ask no needless one.
    asked = Context(gpu) if verdict else context
    kernels = [alone(host, part, asked, may_be_cleared([part])) for part in parts]
    apart = Prediction.total(kernel.time for kernel in kernels)
    estimates = f"predicted {together} merged and {apart} apart on {gpu.name}"
    if together.risk:
        worst = (
            Prediction(each.microseconds + each.risk, each.least) for each in (together, apart)
        )
        estimates += ", or {} and {} at worst".format(*worst)
    if verdict:
        if verdict.emit:
            return Benefit(f"tuning chose this ({estimates})", math.inf)
        raise NOT_PROFITABLE(f"tuning found that faster ({estimates})")
    for part, kernel in zip(parts, kernels, strict=True):
        if kernel.is_authors and (features := unpriced_features(host, part, gpu)):
            raise UNPRICED_SCHEDULE(f"{part.label} would lose its {features}")
    authors = Prediction.total(kernel.time for kernel in kernels if kernel.is_authors)
    emitted = Prediction.total(kernel.time for kernel in kernels if not kernel.is_authors)
    gain = Gain.of(together, authors, emitted, gpu)
    if is_vendors := any(part.operator and part.computation.dots for part in parts):
        gain = replace(gain, error=max(gain.error, least_error(together, apart, gpu)))
    if gain.is_clear:
        return Benefit(estimates, gain.microseconds)
    reason = NOT_PROFITABLE
    if is_vendors:
        reason, estimates = VENDOR_MATMUL, f"the vendor's library keeps the matmul: {estimates}"
    if gain.microseconds > 0:
        raise reason(f"{estimates}, and the model may err by {gain.error:.1f} us")
    raise reason(estimates + _cause(merged, gpu))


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

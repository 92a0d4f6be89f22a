"""Whether a legal merge is worth making."""

from __future__ import annotations

from collections.abc import Sequence

from opt_fuse.passes.analysis.group import Computation, Group
from opt_fuse.passes.analysis.schedule import reductions_of_dots, sides_of
from opt_fuse.passes.remarks import Reason
from opt_fuse.targets.gpus import Gpu

NOT_PROFITABLE = Reason(
    "not-profitable",
    "One kernel is predicted to be slower than two.",
    'Use `fusion="always"` to merge them anyway',
)


def judge(merged: Computation, parts: Sequence[Group], gpu: Gpu) -> str:
    """Why a merge pays, for its remark. Raises a `Refusal` if it does not."""
    before = {dot for part in parts for dot in part.computation.dots}
    sizes = {dot.lhs.height for dot in before}
    for dot in merged.dots:
        rows = sides_of(dot)[0]
        if dot.lhs.height > max(sizes, default=0) and rows and rows.size > 4:
            raise NOT_PROFITABLE(f"each column of tiles would quantize {rows.size} rows again")
    if reductions_of_dots(write.value for write in merged.writes):
        raise NOT_PROFITABLE("one program would compute whole rows of the dot")
    return "it saves a launch"

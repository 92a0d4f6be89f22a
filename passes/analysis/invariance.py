"""What a batch-invariant program may not do.

Each batch size is optimized alone, and whether a launch raises, merges or is replaced depends on
that size. So each of those choices must give the same bits either way.
"""

from __future__ import annotations

from collections.abc import Sequence

from opt_fuse.dialects_ext import expr
from opt_fuse.dialects_ext.expr import Write
from opt_fuse.passes.analysis.exactness import freedom_of
from opt_fuse.passes.remarks import Reason

BATCH_VARIANT = Reason(
    "batch-variant",
    "The program is batch-invariant, and a new kernel need not have this one's bits: it holds a "
    "float sum or dot, or something else that is only bounded.",
    "Move the exact work before and after it to kernels of their own, which merge, or drop "
    "`batch_invariant`",
)
BATCH_VARIANT_FMA = Reason(
    "batch-variant-fma",
    "The program is batch-invariant, and the kernel is free to contract multiplies and adds, which "
    "a new kernel would round apart.",
    "Launch it with `enable_fp_fusion=False`",
)


def check_replaceable(writes: Sequence[Write]) -> None:
    """Raise a `Refusal` unless every new kernel for a launch's writes has that launch's bits."""
    free = (node for node in expr.nodes(w.value for w in writes) if not expr.is_ordered(node))
    causes = sorted({cause for node in free for cause in freedom_of(node).causes})
    if others := [cause for cause in causes if cause.kind != "contraction"]:
        raise BATCH_VARIANT(f"the program is batch-invariant, and it holds {others[0]}")
    if causes:
        raise BATCH_VARIANT_FMA(f"the program is batch-invariant, and it holds {causes[0]}")

"""Why an operator of another library stays as it is."""

from __future__ import annotations

from opt_fuse.dialects_ext.builder import get_attribute
from opt_fuse.dialects_ext.host import HostFunction
from opt_fuse.passes.remarks import Reason, Refusal, Report

UNDESCRIBED = Reason(
    "undescribed-operator",
    "An operator is native code of another library, so what it computes is not known.",
    "If torch or Triton can express it, say so with opt_fuse.describe_op(operator, function)",
)


def undescribed(name: str) -> Refusal | None:
    """For the full name of an ordered operator. None if no description could stand for it."""
    namespace = name.partition(".")[0]
    if namespace in ("aten", "prims") or "c10d" in namespace:
        return None
    return UNDESCRIBED(f"nothing merges with or across torch.ops.{name}, which has no description")


def name_undescribed(host: HostFunction, report: Report) -> None:
    """Give one remark for each such operator."""
    ordered = (op for op in host.ops if op.name == "fuse.torch" and "ordered" in op.attributes)
    first = {get_attribute(op, "op"): op for op in reversed(list(ordered))}
    for name, op in reversed(first.items()):
        if refusal := undescribed(name):
            report.missed(op, refusal, f"'{name}' stays with torch")

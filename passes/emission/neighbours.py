"""Keeps the launches that stay as ordered as they were, once others have merged or moved."""

from __future__ import annotations

from opt_fuse.dialects_ext.bindings import erase, ir, walk
from opt_fuse.dialects_ext.builder import constant
from opt_fuse.dialects_ext.host import HostFunction, kernels_of
from opt_fuse.dialects_ext.timing_ops import DEPENDENT
from opt_fuse.passes.analysis.launch_order import (
    WAS_FOLLOWED,
    followed_by_launches,
    is_trigger,
    unsafe_launches,
)
from opt_fuse.passes.remarks import Report


def keep_launches_ordered(host: HostFunction, report: Report) -> None:
    """Give a plain launch to each author's kernel that is no longer safe as a dependent one."""
    for launch, refusal in unsafe_launches(host):
        report.missed(launch.op, refusal, f"@{launch.kernel_name} is no longer a dependent launch")
        del launch.op.attributes[DEPENDENT]


def withdraw_triggers(host: HostFunction, report: Report) -> None:
    """A trigger that was meant for a launch of the program must not start unknown work."""
    marked = [launch for launch in host.launches if WAS_FOLLOWED in launch.op.attributes]
    for launch in marked:
        del launch.op.attributes[WAS_FOLLOWED]
    followed = followed_by_launches(host) if marked else set()
    for launch in (each for each in marked if each.op not in followed):
        kernel = kernels_of(host.module)[launch.kernel_name]
        if "fuse.tile" in launch.op.attributes and DEPENDENT in launch.options:
            with ir.InsertionPoint(launch.op):
                launch.op.operands[len(launch.operands) - 1] = constant(0, launch.operands[-1].type)
        elif triggers := list(filter(is_trigger, walk(kernel))):
            message = f"@{launch.kernel_name} loses its trigger: the launch after it has moved"
            report.note(launch.op, "no-trigger", message)
            for op in triggers:
                erase(op)

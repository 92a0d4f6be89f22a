"""What the legalize passes share: they change a kernel's code and not its meaning."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.host import kernels_of
from opt_fuse.dialects_ext.stored_plans import StoredPlans
from opt_fuse.passes.framework import KernelPass, for_target
from opt_fuse.passes.registry import pass_text
from opt_fuse.passes.remarks import Report


@dataclass(frozen=True)
class Legalization(KernelPass):
    """An emitted kernel keeps its plan, which notes the pass so that `fit-tiles` can repeat it."""

    def apply(self, module: ir.Module, report: Report) -> None:
        plans, text = StoredPlans(module), pass_text(self)
        for kernel in self.kernels(module, for_target(report, module)):
            with plans.kept_through(text, kernel):
                self.run(kernel, report)

    def kernels(self, module: ir.Module, report: Report) -> Iterable[ir.Operation]:
        """Those that this pass may rewrite."""
        return kernels_of(module).values()

from __future__ import annotations

from dataclasses import dataclass

from opt_fuse.dialects_ext.bindings import ir, source_line
from opt_fuse.dialects_ext.host import BATCH_INVARIANT, HostFunction
from opt_fuse.dialects_ext.numerics import bounds
from opt_fuse.passes.framework import HostPass
from opt_fuse.passes.remarks import Report
from opt_fuse.support.errors import InvalidProgram


@dataclass(frozen=True)
class MarkBatchInvariant(HostPass):
    """Require of every later pass that a row's bits do not depend on the size of its batch.

    It puts `fuse.batch_invariant` on the module, where later runs find it too. It must come before
    `import-stablehlo` and `raise-kernels`. `--batch-invariant` starts any pipeline with it.
    """

    name = "mark-batch-invariant"

    def run(self, host: HostFunction, report: Report) -> None:
        if host.is_batch_invariant:
            return
        for op in host.ops:
            if op.name == "fuse.group" or bounds.ATTRIBUTE in op.attributes:
                raise InvalidProgram(
                    "passes have already run on this program without batch invariance, and their "
                    "choices may depend on its size; ask for it on the program that it came from",
                    source_line(op.location),
                )
        host.module.operation.attributes[BATCH_INVARIANT] = ir.UnitAttr.get()

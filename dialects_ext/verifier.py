"""What makes a module a valid program, beyond what MLIR itself checks."""

from __future__ import annotations

from opt_fuse.dialects_ext.bindings import ir, source_line
from opt_fuse.dialects_ext.errors import InvalidProgram


def verify(module: ir.Module) -> None:
    """Raise `InvalidProgram` at the first fault."""
    try:
        module.operation.verify()
    except ir.MLIRError as error:
        first = error.error_diagnostics[0]
        raise InvalidProgram(first.message, source_line(first.location)) from None

"""Programs from text and back."""

from __future__ import annotations

from pathlib import Path

from opt_fuse.dialects_ext.bindings import ir, new_context, source_line
from opt_fuse.dialects_ext.errors import InvalidProgram
from opt_fuse.dialects_ext.verifier import verify


def parse_module(text: str, filename: str = "<string>", trusted: bool = False) -> ir.Module:
    """Parse and verify a program, in a context of its own."""
    try:
        module = ir.Module.parse(text, new_context())
    except ir.MLIRError as error:
        first = error.error_diagnostics[0]
        raise InvalidProgram(first.message, source_line(first.location)) from None
    verify(module)
    return module


def read_module(path: str | Path) -> ir.Module:
    return parse_module(Path(path).read_text(), str(path))


def print_module(module: ir.Module, debuginfo: bool = False) -> str:
    return str(module.operation.get_asm(enable_debug_info=debuginfo))


def clone_module(module: ir.Module) -> ir.Module:
    """A copy with every location, in a context of its own, so that another thread may use it."""
    return ir.Module.parse(module.operation.get_asm(enable_debug_info=True), new_context())

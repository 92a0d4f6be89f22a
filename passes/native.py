"""MLIR's own passes, as steps of our pipelines."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from opt_fuse.dialects_ext.bindings import erase, ir, new_context, passmanager, walk
from opt_fuse.dialects_ext.builder import create
from opt_fuse.dialects_ext.variables import VARIABLE
from opt_fuse.dialects_ext.verifier import first_diagnostic
from opt_fuse.passes.framework import Pass
from opt_fuse.passes.remarks import Report
from opt_fuse.support.errors import OptFuseError

NATIVE_PASSES = {
    "canonicalize": "Fold constants and apply each op's canonical patterns.",
    "cse": "Merge equal ops that have no side effects.",
    "inline": "Inline calls.",
    "loop-invariant-code-motion": "Hoist invariant ops out of loops.",
    "sccp": "Propagate constants through control flow.",
    "strip-debuginfo": "Drop every location.",
    "symbol-dce": "Drop private functions that nothing refers to.",
}
"""The ones that the help lists. Any other pass that jaxlib registers is accepted too."""


@dataclass(frozen=True)
class NativePass(Pass):
    """A pass written in C++, named as MLIR's pipelines name it."""

    text: str
    anchor: str = ""
    """The kind of function to run on, where that is not the whole module."""

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.text.partition("{")[0]

    def apply(self, module: ir.Module, report: Report) -> None:
        nested = f"{self.anchor}({self.text})" if self.anchor else self.text
        try:
            with _no_unknown_symbol_tables(module), _opaque_variables(module):
                passmanager.PassManager.parse(f"builtin.module({nested})").run(module.operation)
        except ir.MLIRError as error:
            message, where = first_diagnostic(error)
            raise OptFuseError(f"{self.name} failed: {message}", where) from error


@contextmanager
def _no_unknown_symbol_tables(module: ir.Module) -> Iterator[None]:
    """MLIR fears that an unregistered op with exactly one region is a symbol table. `symbol-dce`
    then gives up and `inline` crashes, so meanwhile each of ours has a second, empty region.
    """
    _change_region_count(module, 1, 2)
    try:
        yield
    finally:
        _change_region_count(module, 2, 1)


@contextmanager
def _opaque_variables(module: ir.Module) -> Iterator[None]:
    """MLIR would merge a run-time integer with any equal constant, so meanwhile it is none."""
    _rename_variables(module, "arith.constant", "fuse.opaque")
    try:
        yield
    finally:
        _rename_variables(module, "fuse.opaque", "arith.constant")


def _rename_variables(module: ir.Module, old: str, new: str) -> None:
    for op in list(walk(module.operation)):
        if op.name == old and VARIABLE in op.attributes:
            attributes = {name: op.attributes[name] for name in op.attributes}
            with ir.InsertionPoint(op), op.location:
                op.result.replace_all_uses_with(
                    create(new, (), [op.result.type], attributes).result
                )
            erase(op)


def _change_region_count(module: ir.Module, old: int, new: int) -> None:
    for op in reversed(list(walk(module.operation))):
        if op.name.startswith("fuse.") and len(op.regions) == old:
            attributes = {name: op.attributes[name] for name in op.attributes}
            with ir.InsertionPoint(op), op.location:
                types = [result.type for result in op.results]
                copy = create(op.name, op.operands, types, attributes, regions=new)
            op.regions[0].blocks[0].append_to(copy.regions[0])
            for before, after in zip(op.results, copy.results, strict=True):
                before.replace_all_uses_with(after)
            erase(op)


def native_pass_fault(text: str) -> str | None:
    """Why MLIR does not accept `text` as a pass with options, or None if it does."""
    # MLIR reports a bad option on standard error, and only a bad name in its exception.
    with tempfile.TemporaryFile() as captured:
        sys.stderr.flush()
        standard_error = os.dup(2)
        os.dup2(captured.fileno(), 2)
        try:
            passmanager.PassManager.parse(f"any({text})", new_context())
        except ValueError as error:
            captured.seek(0)
            lines = (captured.read().decode(errors="replace") + str(error)).strip().splitlines()
            return lines[0].rpartition(": ")[2]
        finally:
            os.dup2(standard_error, 2)
            os.close(standard_error)
    return None

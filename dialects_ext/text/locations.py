"""Source locations on the way in and on the way out."""

from __future__ import annotations

import re

from opt_fuse.dialects_ext.bindings import ir, source_line
from opt_fuse.dialects_ext.text.source_text import STRING, without_strings
from opt_fuse.support.errors import SourceLine

PARSER_FILE = "-"
"""The name that the bindings give to text that they parse."""

_PLAIN_OPS = re.compile(
    r"arith\.(?!divf)|math\.(?!roundeven)|memref\.|ub\.|.*(?:return|yield)$|tt\.(?:addptr|splat|broadcast|expand_dims"
    r"|make_range|reshape|trans|bitcast|get_program_id|get_num_programs)$"
)
"""Ops that would drown the output in locations, and that a remark seldom points at."""


def name_the_file(module: ir.Module, filename: str) -> None:
    """Make the ops that have no location of their own point into `filename`."""

    def renamed(location: ir.Location) -> ir.Location:
        if isinstance(location, ir.FileLineColLoc) and location.filename == PARSER_FILE:
            return ir.Location.file(filename, location.start_line or 1, location.start_col or 1)
        return location

    def visit(op: ir.Operation) -> ir.WalkResult:
        op.location = renamed(op.location)
        for argument in _block_arguments(op):
            argument.set_location(renamed(argument.location))
        return ir.WalkResult.ADVANCE

    with module.context:
        module.operation.walk(visit)


def print_with_python_lines(module: ir.Module, generic: bool) -> str:
    """The module's text with only the locations that a later remark needs.

    Positions in MLIR files are left out, so the text depends on no such file's name or layout.
    """
    with module.context:
        unknown = ir.Location.unknown()

        def visit(op: ir.Operation) -> ir.WalkResult:
            where = None if _PLAIN_OPS.match(op.name) else source_line(op.location)
            in_python = where is not None and where.file.endswith(".py")
            op.location = _location(where) if where and in_python else unknown
            for argument in _block_arguments(op):
                argument.set_location(unknown)
            return ir.WalkResult.ADVANCE

        copy = module.operation.clone(ip=False).operation
        copy.walk(visit)
        copy.location = unknown
        text = copy.get_asm(
            enable_debug_info=True, use_local_scope=True, print_generic_op_form=generic
        )
    # MLIR prints every location or none.
    return re.sub(rf"({STRING})| loc\(unknown\)", lambda match: match[1] or "", text) + "\n"


def without_locations(text: str) -> str:
    """Text whose `loc(...)`s are blanked, so that each op is located where it is written."""
    characters, start, depth = list(text), None, 0
    for mark in re.finditer(r"(?:#[\w.$-]+ *= *)?\bloc\(|[()]", without_strings(text)):
        if start is None and len(mark[0]) > 1:
            start = mark.start()
        if start is not None:
            depth += -1 if mark[0] == ")" else 1
            if depth == 0:
                characters[start : mark.end()] = re.sub(r".", " ", text[start : mark.end()])
                start = None
    return "".join(characters)


def _location(where: SourceLine) -> ir.Location:
    return ir.Location.file(where.file, where.line, where.column)


def _block_arguments(op: ir.Operation) -> list[ir.BlockArgument]:
    return [value for region in op.regions for block in region.blocks for value in block.arguments]

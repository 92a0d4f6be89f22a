"""The inline PTX that changes when things happen, and no value: dependent launch and prefetches."""

from __future__ import annotations

import re
from enum import Enum

from opt_fuse.dialects_ext.bindings import ir
from opt_fuse.dialects_ext.builder import create, get_attribute, shaped
from opt_fuse.dialects_ext.numerics.formats import I32, shape_of

DEPENDENT = "launch_pdl"
"""The option that lets a launch start before the one in front of it has ended."""
RELEASES = "fuse.releases"
"""On an atomic that publishes what all of a program's threads stored before its last barrier."""


class Timing(Enum):
    WAIT = "griddepcontrol.wait;"
    """Stop until the launch before has ended, and its stores can be seen."""
    TRIGGER = "@$1 griddepcontrol.launch_dependents;"
    """Once every program has done this, a dependent launch that follows may start."""
    PREFETCH = "@$2 prefetch.global.L2 [$1];"
    """Bring the line at an address into L2, where a mask holds. L2 is never stale."""


_SPELLINGS = {
    Timing.WAIT: r"griddepcontrol\.wait",
    Timing.TRIGGER: r"(@\$\d )?griddepcontrol\.launch_dependents",
    Timing.PREFETCH: r"(@\$\d )?(prefetch\.global\.L2 \[\$\d\]"
    r"|cp\.async\.bulk\.prefetch\.L2\.global \[\$\d\], ?\$?\d+)",
}
_CONSTRAINTS = {Timing.WAIT: "=r", Timing.TRIGGER: "=r,b", Timing.PREFETCH: "=r,l,b"}
_DUMMY_RESULT = r"( ?mov\.[bsu]32 \$0, ?0 ?;)?"


def timing_of(op: ir.Operation) -> Timing | None:
    """Which of these an op is, if it is no more than that."""
    if op.name != "tt.elementwise_inline_asm" or get_attribute(op, "pure"):
        return None
    if any(True for result in op.results for _ in result.uses):
        return None
    text = " ".join(re.sub(r"//.*", "", get_attribute(op, "asm_string")).split())
    for kind, spelling in _SPELLINGS.items():
        if re.fullmatch(f"{spelling} ?;{_DUMMY_RESULT}", text):
            return kind
    return None


def create_timing(kind: Timing, *operands: ir.Value) -> ir.Operation:
    """A trigger takes a condition, and a prefetch pointers and a mask. The result is a dummy."""
    attributes = {
        "asm_string": f"{kind.value} // unused $0",
        "constraints": _CONSTRAINTS[kind],
        "pure": False,
        "packed_element": 1,
    }
    result = shaped(shape_of(operands[0].type) if operands else (), I32.type)
    return create("tt.elementwise_inline_asm", operands, [result], attributes)

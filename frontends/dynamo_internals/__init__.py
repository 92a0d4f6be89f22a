"""Every private name of Dynamo that opt-fuse uses. Importing this takes seconds."""

from opt_fuse.support.versions import require_supported

require_supported("torch")

from torch._dynamo.comptime import comptime

from opt_fuse.frontends.dynamo_internals import context_variables, eager, holes, launches
from opt_fuse.frontends.dynamo_internals.callbacks import (
    enter_decorated,
    has_side_effects,
    leave_decorated,
    proxies_of,
)
from opt_fuse.frontends.dynamo_internals.reasons import first_line, noting_graph_breaks, reason_of
from opt_fuse.frontends.dynamo_internals.state import OWNER, takes_launches
from opt_fuse.frontends.dynamo_internals.whole import Traced, hint_of, trace_whole

__all__ = [
    "OWNER",
    "Traced",
    "comptime",
    "enter_decorated",
    "first_line",
    "has_side_effects",
    "hint_of",
    "leave_decorated",
    "noting_graph_breaks",
    "proxies_of",
    "reason_of",
    "takes_launches",
    "trace_whole",
]

launches.install()
eager.install()
holes.install()
context_variables.install()

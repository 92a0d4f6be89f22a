"""How a program holds the collectives of `torch.distributed`, whose arguments are C++ objects."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from opt_fuse.frontends.torch_internals import (
    finished_work,
    process_group_named,
    result_slots,
    schema_of,
    script_class,
)
from opt_fuse.support.errors import InvalidProgram
from opt_fuse.support.nesting import Tagged, leaves

_SUM = 0
_WITH_FACTOR = 8
"""`PREMUL_SUM`, whose factor cannot be read."""
_reductions: dict[int, Any] = {}
"""Python can construct only a sum, so the others are kept as they were captured."""


def is_collective(name: str) -> bool:
    return "c10d" in name.partition(".")[0]


def is_point_to_point(operator: Any) -> bool:
    """A program waits for each step, and a send that waits for its receive may never end."""
    name = str(operator)
    return is_collective(name) and ("send" in name or "recv" in name)


def stand_in_result(operator: Any, args: Sequence[Any]) -> Any:
    """What an operator of `c10d` returns: its first argument, and something to wait for."""
    returns = [str(each.type) for each in schema_of(operator).returns]
    values = [finished_work() if each.endswith("Work") else args[0] for each in returns]
    return tuple(values) if len(values) > 1 else next(iter(values), None)


def named(value: Any) -> Any:
    """A process group or a reduction as a program can hold it. Anything else stays as it is."""
    kind = script_class(value)
    if kind == "ProcessGroup":
        return Tagged("group", torch.distributed.ProcessGroup.unbox(value).group_name)
    if kind == "ReduceOp" and value.op() != _WITH_FACTOR:
        _reductions[value.op()] = value
        return Tagged("reduction", value.op())
    return value


def argument_named(tag: str, name: Any) -> Any:
    """The inverse of `named`."""
    if tag == "group":
        return process_group_named(name).boxed()
    if tag == "reduction" and name == _SUM:
        return torch.classes.c10d.ReduceOp()
    if tag == "reduction" and name in _reductions:
        return _reductions[name]
    raise InvalidProgram(f"the {tag} {name!r} exists only in the process that captured it")


def wait_for(name: str, returned: Any) -> None:
    """Order later work after a collective. On a GPU the stream waits, and the host does not."""
    if name.startswith("_c10d_functional."):
        for tensor in result_slots(returned):
            getattr(torch.ops, name.partition(".")[0]).wait_tensor(tensor)
    for each in leaves(returned):
        if script_class(each) == "Work":
            each.wait()

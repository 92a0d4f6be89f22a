"""`opt_fuse.explain`: what the backend makes of one call."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from opt_fuse.frontends import dynamo_internals
from opt_fuse.frontends.capture import device_of
from opt_fuse.frontends.capture.trace import users_among
from opt_fuse.runtime.program import Program
from opt_fuse.runtime.torch.backend import Backend, options_of
from opt_fuse.runtime.torch.replays import Replay
from opt_fuse.support.errors import SourceLine
from opt_fuse.support.nesting import leaves


@dataclass(frozen=True)
class Explanation:
    programs: list[Program]
    """Optimized, in the order in which they ran. One that ran twice is here twice."""
    launches_before: list[int]
    """For each program."""
    graph_breaks: list[str]
    """Where and why Dynamo ended a graph. Nothing fuses across one."""
    left_to_torch: list[str]
    """Where and why a graph was split, or operators were left as they are."""
    operators_before: list[int] = field(default_factory=list)
    """For each program."""

    def __str__(self) -> str:
        after = sum(each.launch_count for each in self.programs)
        change = f"{sum(self.launches_before)} launches became {after}"
        if any(self.operators_before):
            left = sum(each.operator_count for each in self.programs)
            change += f", and {sum(self.operators_before)} torch operators became {left}"
        lines = [
            f"{_counted(len(self.programs), 'program')}: {change}."
            f" {_counted(len(self.graph_breaks), 'graph break')}."
        ]
        for number, program in enumerate(self.programs):
            if (first := self.programs.index(program)) != number:
                lines.append(f"program {number}: the same as program {first}")
                continue
            before = self.launches_before[number]
            lines.append(f"program {number}: {before} -> {program.launch_count} launches")
            if any(operators := self.operators_before[number : number + 1]):
                lines[-1] += f", {operators[0]} -> {program.operator_count} torch operators"
            lines += [f"  {remark}" for remark in program.remarks]
        lines += [f"graph break: {each}" for each in self.graph_breaks]
        lines += [f"left to torch: {each}" for each in self.left_to_torch]
        return "\n".join(lines)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def explain(function: Callable[..., Any], /, *args: Any, **options: Any) -> Explanation:
    """Call a function or a model once through the backend, and print what fused and what did not.

    The options are the backend's. The call has its usual effects.
    """
    backend, chosen = Backend(), options_of(options)
    played: list[Replay] = []
    replays = backend.replays(chosen)
    replays.listener = played.append
    compiled = torch.compile(function, backend=backend, options=options or None, dynamic=False)
    device = device_of(leaves(args, torch.Tensor))
    with dynamo_internals.noting_graph_breaks() as breaks, chosen.as_written(device):
        compiled(*args)
    fused = [(each, each.program) for each in played if each.program and not each.is_idle]
    idle = [each.program for each in played if each.program and each.is_idle]
    missed = (str(it) for program in idle for it in program.remarks if it.kind == "missed")
    explanation = Explanation(
        [program for _, program in fused],
        [each.launches_before for each, _ in fused],
        list(dict.fromkeys(map(_described, breaks))),
        list(dict.fromkeys([*replays.splits, *missed])),
        [each.operators_before for each, _ in fused],
    )
    print(explanation)
    return explanation


def _described(graph_break: Any) -> str:
    where = users_among(
        SourceLine(it.filename, it.lineno) for it in reversed(graph_break.user_stack)
    )
    reason = dynamo_internals.first_line(graph_break.reason)
    return f"{where}: {reason}" if where else reason

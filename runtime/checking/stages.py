"""Cuts a program into stages, so that the buffers between them can be read and replaced."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from opt_fuse.dialects_ext.bindings import erase, ir
from opt_fuse.dialects_ext.builder import attribute, create
from opt_fuse.dialects_ext.host import HostFunction
from opt_fuse.dialects_ext.text.reader import clone_module
from opt_fuse.runtime.program import Program

Execute = Callable[[Program, Sequence[Any]], list[Any]]
"""Runs a program on tensors or arrays, with its own buffers zeroed, and lists its results."""


class Timeline:
    """When a program uses its buffers. Steps and buffers are numbered in order of appearance."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.first_use: dict[int, int] = {}
        self.last_use: dict[int, int] = {}
        self.last_write: dict[int, int] = {}
        self.writers: Counter[int] = Counter()
        self.steps, self.buffers = program.host_plan.steps, program.host_plan.allocations
        numbers = {view.storage: number for number, view in enumerate(self.buffers)}
        for time, step in enumerate(self.steps):
            used = {n: numbers[v.storage] for n, v in step.views.items() if v.storage in numbers}
            for number in used.values():
                self.first_use.setdefault(number, time)
                self.last_use[number] = time
            for number in {used[position] for position in step.writes if position in used}:
                self.last_write[number] = time
                self.writers[number] += 1

    def handed_on(self, step: int) -> list[int]:
        """The buffers that a step writes for the last time, and that a later one reads."""
        return [n for n, last in self.last_write.items() if last == step < self.last_use[n]]


class StagedRun:
    """One run of a program, a few steps at a time. It writes its inputs as the program does."""

    def __init__(self, timeline: Timeline, execute: Execute, inputs: Sequence[Any]) -> None:
        self.timeline, self.execute, self.inputs = timeline, execute, inputs
        self.buffers: dict[int, Any] = {}
        """What the steps so far have left. The next stage reads whatever is put here."""
        self._done = 0

    def run_through(self, step: int) -> list[Any]:
        """Run up to and including a step, and list the results as they then stand."""
        given = sorted(self.buffers)
        made = [n for n, first in self.timeline.first_use.items() if self._done <= first <= step]
        stage = _stage(self.timeline.program, range(self._done, step + 1), given, made)
        results = self.execute(stage, [*self.inputs, *(self.buffers[n] for n in given)])
        self.buffers |= zip(made, results, strict=False)
        self._done = step + 1
        return results[len(made) :]

    def finish(self) -> list[Any]:
        return self.run_through(len(self.timeline.steps) - 1)


def _stage(program: Program, steps: range, given: Sequence[int], made: Sequence[int]) -> Program:
    """Some steps alone, with buffers `given` as its last arguments and `made` as first results."""
    with program.lock:
        module = clone_module(program.module)
        host = HostFunction.find(module)
        assert host is not None
        clones = dict(zip(program.host.ops, host.ops, strict=True))
        others = [
            clones[each.op] for n, each in enumerate(program.host_plan.steps) if n not in steps
        ]
    with module.context, host.op.location:
        for op in others + [op for op in host.ops if op.name == "memref.dealloc"]:
            erase(op)
        buffers = [op.result for op in host.ops if op.name == "memref.alloc"]
        for buffer in (buffers[number] for number in given):
            buffer.replace_all_uses_with(host.block.add_argument(buffer.type, host.op.location))
            erase(buffer.owner.operation)
        results = [*(buffers[number] for number in made), *host.results]
        erase(host.ops[-1])
        with ir.InsertionPoint(host.block):
            create("func.return", results)
        attributes = host.op.attributes
        types = ([each.type for each in values] for values in (host.arguments, results))
        attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*types))
        if "arg_attrs" in attributes:
            attributes["arg_attrs"] = attribute([*attributes["arg_attrs"], *[{}] * len(given)])
        for name in ("res_attrs", "fuse.results"):
            if name in attributes:
                del attributes[name]
    return Program(module)

"""A host function as typed steps, which the launcher, the evaluator and the JAX tracer all follow.

Allocations and views are not steps. A step names its memory by `View`, and each executor makes a
storage where it is first used.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from opt_fuse.dialects_ext.bindings import ir, source_line
from opt_fuse.dialects_ext.builder import constant_value, defining_op, get_attribute
from opt_fuse.dialects_ext.effects import effects_of
from opt_fuse.dialects_ext.host import (
    VIEW_OPS,
    HostFunction,
    Launch,
    View,
    argument_attributes,
    kernels_of,
)
from opt_fuse.dialects_ext.host_ops import data_of
from opt_fuse.dialects_ext.numerics.formats import Format, format_of
from opt_fuse.dialects_ext.stablehlo import XLA_OP
from opt_fuse.dialects_ext.variables import variable_of
from opt_fuse.runtime.arguments import Parameters, as_complex
from opt_fuse.support import nesting
from opt_fuse.support.errors import InvalidProgram, SourceLine

_PASSIVE_OPS = (*VIEW_OPS, "arith.constant", "memref.alloc", "memref.dealloc", "func.return")
"""The host ops that only name memory or numbers."""


@dataclass(frozen=True)
class Scalar:
    number: int | float
    format: Format
    variable: int | None = None
    """Its position among a run's variables, if a run may give it another value."""

    def given(self, variables: Sequence[int] | None) -> int | float:
        if variables is None or self.variable is None:
            return self.number
        return variables[self.variable]


@dataclass(frozen=True)
class HostDescriptor:
    """A tensor descriptor. Among a launch's arguments, its sizes and strides follow it."""

    view: View
    block: list[int]
    padding: Literal["zero", "nan"]
    round_to_tf32: bool


@dataclass(frozen=True, eq=False)
class Step:
    """A host op that does something. One of no subclass, such as a group, cannot run."""

    op: ir.Operation
    where: SourceLine | None
    views: dict[int, View]
    """The operands that are memory, by position."""
    reads: list[int]
    writes: list[int]

    def cannot_run(self) -> InvalidProgram:
        advice = "; run emit-kernels first" if self.op.name == "fuse.group" else ""
        return InvalidProgram(f"cannot run '{self.op.name}'{advice}", self.where)


@dataclass(frozen=True, eq=False)
class LaunchStep(Step):
    name: str
    kernel: ir.Operation
    grid: tuple[int, int, int]
    options: dict[str, Any]
    arguments: list[View | Scalar | HostDescriptor]
    is_emitted: bool


@dataclass(frozen=True, eq=False)
class FillStep(Step):
    value: int | float


@dataclass(frozen=True, eq=False)
class DataStep(Step):
    data: bytes


@dataclass(frozen=True, eq=False)
class TorchStep(Step):
    operator: str
    args: list[Any]
    """As `nesting.decode` takes them, with each tensor as the position of its operand."""
    kwargs: dict[str, Any]
    results: list[int | None]
    """For each tensor in the operator's schema, the operand that receives it, if it is used."""
    is_ordered: bool
    """Whether it may have effects beyond its operands."""


@dataclass(frozen=True, eq=False)
class XlaStep(Step):
    stablehlo: str
    equation: int | None
    """The equation of a traced function that it stands for, if it does."""


class HostPlan:
    """Make it under the program's lock, and hold the lock to use an op or a `Storage.root`."""

    def __init__(self, host: HostFunction) -> None:
        self.module, self._host, self._kernels = host.module, host, kernels_of(host.module)
        with host.module.context:
            arguments = {value: self._memory(value) for value in host.arguments}
            self.results = [self._memory(value) for value in host.results]
            self.allocations = [
                self._memory(op.result) for op in host.ops if op.name == "memref.alloc"
            ]
            self.steps = [self._step(op) for op in host.ops if op.name not in _PASSIVE_OPS]
            self.structure: str | None = get_attribute(host.op, "fuse.results")
            """How the function nested its results, as JSON."""
            self.captured = sum("fuse.captured" in each for each in argument_attributes(host.op))
            """How many of the arguments the function used without being given them."""
        self.launches = [step for step in self.steps if isinstance(step, LaunchStep)]
        written = {step.views[n].storage for step in self.steps for n in step.writes}
        self.parameters = Parameters(arguments, written)

    def nested(self, outputs: Sequence[Any]) -> Any:
        """The results, as the function returned them."""
        if self.structure is None or len(outputs) != len(self.results):
            return tuple(outputs) if len(outputs) > 1 else next(iter(outputs), None)
        try:
            return nesting.decode(json.loads(self.structure), outputs.__getitem__, None, _result)
        except (ValueError, TypeError, IndexError) as error:
            raise InvalidProgram(f"'fuse.results' is malformed: {error}") from None

    def _memory(self, value: ir.Value) -> View:
        if (view := self._host.view(value)) is None:
            raise InvalidProgram(f"a program takes and returns only memrefs, not {value.type}")
        return view

    def _step(self, op: ir.Operation) -> Step:
        views = {n: view for n, value in enumerate(op.operands) if (view := self._host.view(value))}
        effects = effects_of(op, self._kernels)
        reads, writes = sorted(effects.reads & set(views)), sorted(effects.writes & set(views))
        common = op, source_line(op.location), views, reads, writes
        if op.name == "fuse.launch":
            launch, is_emitted = Launch(op), "fuse.fusion" in op.attributes
            name, kernel = launch.kernel_name, self._kernels[launch.kernel_name]
            arguments = [_argument(value, views.get(n)) for n, value in enumerate(op.operands)]
            return LaunchStep(
                *common, name, kernel, launch.grid, launch.options, arguments, is_emitted
            )
        if op.name == "fuse.fill":
            return FillStep(*common, get_attribute(op, "value"))
        if op.name == "fuse.data":
            return DataStep(*common, data_of(op))
        if op.name == "fuse.torch":
            operator, call = get_attribute(op, "op"), json.loads(get_attribute(op, "call"))
            fields = call["args"], call["kwargs"], call["results"], "ordered" in op.attributes
            return TorchStep(*common, operator, *fields)
        if op.name == XLA_OP:
            return XlaStep(*common, get_attribute(op, "stablehlo"), get_attribute(op, "step"))
        return Step(*common)


def _result(tag: str, value: Any) -> Any:
    if tag != "complex":
        raise ValueError(f"a result cannot be a {tag}")
    return as_complex(value)


def _argument(value: ir.Value, view: View | None) -> View | Scalar | HostDescriptor:
    op = defining_op(value)
    if view is None:
        number = constant_value(value)
        assert number is not None, "the verifier allows only constants"
        return Scalar(number, format_of(value.type), variable_of(value))
    if op is None or op.name != "fuse.descriptor":
        return view
    block = [int(size) for size in re.findall(r"(\d+)x", str(value.type).split("<")[-1])]
    padding, rounds = get_attribute(op, "padding", "zero"), get_attribute(op, "round_to_tf32")
    return HostDescriptor(view, block, padding, bool(rounds))

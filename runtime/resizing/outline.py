"""A captured program taken apart: the numbers that a batch size may change, and all the rest."""

from __future__ import annotations

import hashlib
import itertools
import math
import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from opt_fuse.dialects_ext.bindings import ir, ops_in
from opt_fuse.dialects_ext.builder import constant_value
from opt_fuse.dialects_ext.host import VIEW_OPS, HostFunction, Launch, kernels_of, layout_of
from opt_fuse.dialects_ext.text.kernel_text import kernel_text
from opt_fuse.dialects_ext.variables import VARIABLE

STEP = "fuse.step"
"""While a template is made: the name that an op has in the captured program's outline."""

_KNOWN_OPS = (
    *VIEW_OPS,
    *("arith.constant", "memref.alloc", "func.return"),
    *("fuse.launch", "fuse.fill", "fuse.data", "fuse.torch"),
)
_SIZED_ATTRIBUTES = ("grid", "static_sizes", "static_strides", "function_type", STEP)
_INTEGER_HINT = re.compile(r"(: i(?:32|64)) \{tt\.divisibility = \d+ : i32\}")
"""Triton's note that an integer is a multiple of 16. No pass reads it."""


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


@dataclass
class Outline:
    """Arguments are named `a0`, `a1`, and the ops that are no constants `s0`, `s1`."""

    rows: int
    """What is taken for its batch size."""
    form: str = ""
    """A digest of all that the passes can see, but for the fields below."""
    numbers: dict[str, int] = field(default_factory=dict)
    """Such as `s3 grid 0`, `s3 operand 5`, `a0 bytes`, and `s2 tail`: the bytes after a view."""
    layouts: dict[str, Layout] = field(default_factory=dict)
    variables: dict[int, int] = field(default_factory=dict)
    hints: dict[str, str] = field(default_factory=dict)
    """For each launch, the attributes of its kernel's arguments."""


def steps_of(host: HostFunction) -> dict[str, ir.Operation]:
    ops = (op for op in host.ops if op.name != "arith.constant")
    return {f"s{number}": op for number, op in enumerate(ops)}


def value_names(host: HostFunction) -> dict[ir.Value, str]:
    names = {value: f"a{number}" for number, value in enumerate(host.arguments)}
    return names | {op.result: name for name, op in steps_of(host).items() if len(op.results)}


def outline_of(host: HostFunction) -> Outline | None:
    """None for a program that is not just as capture makes them."""
    top_level = ops_in(host.module.body)
    if any(op.name != "tt.func" and op != host.op for op in top_level):
        return None
    if any(op.name not in _KNOWN_OPS or "fuse.fusion" in op.attributes for op in host.ops):
        return None
    outline, names, kernels = Outline(_rows(host)), value_names(host), kernels_of(host.module)
    form: list[object] = [*_attributes(host.module.operation), *_attributes(host.op)]
    form += [_digest_without_hints(kernel_text(each, locations=True)) for each in kernels.values()]
    for value, name in names.items():
        if (view := host.view(value)) is None:
            return None
        form += [name, view.format.name, view.offset, len(view.shape)]
        outline.numbers[f"{names[view.storage.root]} bytes"] = view.storage.bytes
        outline.numbers[f"{name} tail"] = view.storage.bytes - view.end
        outline.numbers[f"{name} dense"] = view.is_dense
        if isinstance(value.type, ir.MemRefType) and 0 not in view.shape:
            outline.layouts[name] = Layout(*layout_of(value.type))
        else:  # An empty tensor, or a descriptor, whose kernel is given its shape.
            form += [str(value.type), view.shape, view.strides]
    for name, op in steps_of(host).items():
        form += [op.name, str(op.location), *_attributes(op)]
        for position, value in enumerate(op.operands):
            form.append(names.get(value) or _scalar(value, f"{name} operand {position}", outline))
        if op.name == "fuse.launch":
            launch = Launch(op)
            outline.numbers |= {f"{name} grid {n}": count for n, count in enumerate(launch.grid)}
            if "arg_attrs" in (attributes := kernels[launch.kernel_name].attributes):
                outline.hints[name] = str(attributes["arg_attrs"])
    outline.form = _digest(repr(form))
    return outline


@lru_cache(maxsize=256)
def _digest_without_hints(kernel: str) -> str:
    return _digest(_INTEGER_HINT.sub(r"\1", kernel))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _attributes(op: ir.Operation) -> Iterator[str]:
    return (f"{n}={op.attributes[n]}" for n in op.attributes if n not in _SIZED_ATTRIBUTES)


def _scalar(value: ir.Value, name: str, outline: Outline) -> str:
    """Note an integer among the numbers. Returns what is left of a scalar for the form."""
    op, type_ = value.owner.operation, str(value.type)
    if type_ not in ("i32", "i64"):
        return " ".join(_attributes(op))
    number = constant_value(value)
    assert isinstance(number, int)
    outline.numbers[name] = number
    if VARIABLE in op.attributes:
        outline.variables[op.attributes[VARIABLE].value] = number
    return " ".join([type_, *(text for text in _attributes(op) if not text.startswith("value="))])


def leading_counts(shape: tuple[int, ...]) -> list[int]:
    """The products of a shape's first axes, but for the last of several."""
    return list(itertools.accumulate(shape[:-1] or shape, operator.mul))


def _rows(host: HostFunction) -> int:
    """The rows of the first matrix that is returned or given. Any guess is safe."""
    given, returned = (
        [tuple(value.type.shape) for value in values if isinstance(value.type, ir.MemRefType)]
        for values in (host.arguments, host.results)
    )
    shapes = sorted([*returned, *given], key=lambda shape: len(shape) < 2)
    if not shapes:
        return 1
    known = {count for shape in given for count in leading_counts(shape)}
    counts = leading_counts(shapes[0]) or [math.prod(shapes[0])]
    return max((count for count in counts if count in known - {1}), default=counts[-1])

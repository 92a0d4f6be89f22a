"""A program under construction: its buffers, its functions and its host code."""

import contextlib
import itertools
from collections import Counter
from dataclasses import dataclass

from fuzzer.grammar import promises
from fuzzer.grammar.types import Type

_HEADER = """import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from fuzzer.grammar.data import sample
"""

_TARGETS = {"nvidia": ("h100", "b200", "a100"), "amd": ("mi350x", "mi300x")}
_WITH_MX = ("b200", "mi350x")


@dataclass(eq=False)
class Buffer:
    """A flat piece of memory, and what is known of its values."""

    name: str
    type: Type
    size: int
    contents: str
    """At first: `empty` or `zeros`, or for an argument one of the kinds of `data.sample`."""
    seed: int = 0
    start: int = 0
    """Where the last launch began to write."""
    is_small: bool = False
    """It holds whole numbers so small that adding more to them is exact."""
    is_written: bool = False
    is_read: bool = False
    """By a launch after the last that wrote it."""
    may_be_bounded: bool = False
    reordered = False
    """No generated sum depends on its order."""

    @property
    def is_argument(self):
        return self.contents not in ("empty", "zeros")


@dataclass(frozen=True)
class Output:
    buffer: Buffer


class Program:
    is_checked_in_eager = False

    def __init__(self, choices):
        self.choices = choices
        self.vendor = choices.pick("vendor", "nvidia", "nvidia", "amd")
        self.emulated = choices.given("emulate", "")
        """The target, if a campaign that runs compiled code has fixed it."""
        self.needs_mx = False
        if self.emulated:
            self.vendor = "amd" if self.emulated in _TARGETS["amd"] else "nvidia"
        self.is_unruly = choices.chance("unruly", 3)
        """Whether it may hold forms that seldom raise or merge. Without this few programs would."""
        self.functions, self.host, self.buffers, self.results = [], [], [], []
        self.launches = []
        """A `promises.Launch` for each."""
        self.hazards = []
        self._numbers = itertools.count(1)
        self._children = Counter()

    @contextlib.contextmanager
    def node(self, kind):
        """Name the choices inside by their place in the tree, so that shrinking keeps the rest."""
        outer = self.choices.scope
        self.choices.scope = f"{outer}{kind}{self._children[outer, kind]}."
        self._children[outer, kind] += 1
        try:
            yield
        finally:
            self.choices.scope = outer

    def fresh(self, prefix):
        return f"{prefix}{next(self._numbers)}"

    def buffer(self, type, size, contents):
        buffer = Buffer(self.fresh("b"), type, size, contents, seed=len(self.buffers))
        buffer.is_small = contents in ("small", "zeros")
        if buffer.is_argument:
            buffer.seed += self.choices.pick("data", *range(0, 1000, 100))
        self.buffers.append(buffer)
        return buffer

    def function(self, name, parameters, lines, noinline=False):
        head = f"@triton.jit{'(noinline=True)' * noinline}\ndef {name}({', '.join(parameters)}):"
        self.functions.append(_block(head, lines))
        return name

    @property
    def arguments(self):
        return [Output(buffer) for buffer in self.buffers if buffer.is_argument]

    def suits(self, target):
        needs_ocp_fp8 = any("float8e4nv" in text or "e4m3" in text for text in self.functions)
        if needs_ocp_fp8 and target in ("a100", "mi300x"):
            return False
        return target in _TARGETS[self.vendor] and (target in _WITH_MX or not self.needs_mx)

    def broken_promise(self, original, optimized):
        return promises.broken(self.launches, original, optimized)

    def source(self):
        given = [each for each in self.buffers if each.is_argument]
        allocations = [
            f"{each.name} = torch.{each.contents}({each.size}, dtype={each.type.torch})"
            for each in self.buffers
            if not each.is_argument
        ]
        samples = [
            f"    sample({each.size}, {each.type.torch}, {each.contents!r}, {each.seed}),"
            for each in given
        ]
        results = "".join(f"{each.buffer.name}, " for each in self.results).strip()
        host = _block(
            f"def program({', '.join(each.name for each in given)}):",
            [*allocations, *self.host, f"return ({results})"],
        )
        inputs = _block("def inputs():", ["return (", *samples, ")"])
        return "\n\n".join([_HEADER, *self.functions, host, inputs])


def _block(head, lines):
    return "\n    ".join([head, *lines]) + "\n"

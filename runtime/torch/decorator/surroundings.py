"""Find all that a call can read: its arguments, and the state that its code names.

Starting from the function and its arguments, the survey follows containers, closures, globals and
attributes. It follows a global or an attribute only if some code that it has reached mentions that
name, which keeps it small where the objects are large.
"""

from __future__ import annotations

import enum
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType, MethodType, ModuleType
from typing import Any, Literal

import numpy as np
import torch
import triton

from opt_fuse.frontends.capture.trace import CaptureError, is_plain_tensor
from opt_fuse.frontends.torch_internals import OPERATOR_TYPES, OperatorBase, custom_op_bodies
from opt_fuse.runtime.torch.decorator.mentions import Mentions, module_owner, names_in, owner_of
from opt_fuse.support.nesting import is_record

Access = tuple[Literal["root", "attribute", "item", "object"], Any]
"""How to get from one value to the next. An `object` access starts afresh from a fixed object."""
Path = tuple[Access, ...]
Kind = Literal[
    "tensor", "constant", "sequence", "mapping", "function", "wrapper", "object", "fixed", "same"
]

ARGS: Path = (("root", "args"),)
KWARGS: Path = (("root", "kwargs"),)
MOST_VALUES = 200_000

_CONSTANTS = (
    *(type(None), bool, int, float, complex, str, bytes, range, slice, enum.Enum, np.generic),
    *(torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format, np.dtype),
    *(triton.language.dtype, set, frozenset, np.ndarray, bytearray),
)
_PARTS = {
    "method": ("__self__", "__func__"),
    "FusedMethod": ("__self__", "__func__"),
    "Fused": ("__wrapped__",),
    "partial": ("func", "args", "keywords"),
    "property": ("fget",),
    "cached_property": ("func",),
    "staticmethod": ("__func__",),
    "classmethod": ("__func__",),
}
"""What wraps a function, by the name of its type."""
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_CALLED_BY_MODULES = ("forward", "_forward_hooks", "_forward_pre_hooks")
_NOT_OPERATORS = ("__init__", "__post_init__", "__repr__", "__setstate__", "__getstate__")


class Follow(enum.Enum):
    GUARDED = enum.auto()
    UNGUARDED = enum.auto()
    IF_WIDE = enum.auto()


Child = tuple[Path, Any, Follow]


def _if_named(is_named: bool) -> Follow:
    return Follow.GUARDED if is_named else Follow.IF_WIDE


@dataclass
class Snapshot:
    """One value, as it was when the survey reached it."""

    kind: Kind
    value: Any
    summary: Any
    """What must stay equal: a constant, a length, keys, or the path at which it was first seen."""
    is_guarded: bool
    """False inside libraries, whose state matters only as the way to a tensor."""


class Survey:
    """The values that one call can reach, by path, parents first.

    A `wide` survey follows every attribute, to find tensors that are reached by computed names.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        mentions: Mentions,
        wide: bool = False,
    ) -> None:
        self.mentions = mentions
        self.wide = wide
        known = None
        # A visit can find more names and code, which lead further from the values already visited.
        while known != (len(mentions.names), len(mentions.codes)):
            known = (len(mentions.names), len(mentions.codes))
            self.snapshots: dict[Path, Snapshot] = {}
            self.first_paths: dict[int, Path] = {}
            roots = [(ARGS, args), (KWARGS, kwargs), ((("root", "function"),), function)]
            self._pending = deque((path, value, True) for path, value in roots)
            while self._pending:
                self._visit(*self._pending.popleft())

    def _visit(self, path: Path, value: Any, is_guarded: bool) -> None:
        if len(self.snapshots) > MOST_VALUES:
            raise CaptureError(f"its code can reach more than {MOST_VALUES} values")
        kind, summary = _describe(value)
        if kind not in ("constant", "tensor") and summary != 0:
            first = self.first_paths.setdefault(id(value), path)
            if first in self.snapshots and (self.snapshots[first].is_guarded or not is_guarded):
                if first != path and path[-1][0] != "object":
                    self.snapshots[path] = Snapshot("same", value, first, is_guarded)
                return
            self.first_paths[id(value)] = path
        if path in self.snapshots and self.snapshots[path].is_guarded:
            return
        self.snapshots[path] = Snapshot(kind, value, summary, is_guarded)
        if is_guarded and isinstance(value, str) and value.isidentifier():
            self.mentions.names.add(value)  # It may be on its way to a `getattr`.
        for accesses, child, follow in self._children(kind, value):
            start = () if accesses[0][0] == "object" else path
            if self.wide or follow is not Follow.IF_WIDE:
                self._pending.append(
                    ((*start, *accesses), child, is_guarded and follow is Follow.GUARDED)
                )

    def _children(self, kind: Kind, value: Any) -> Iterator[Child]:
        if kind == "sequence":
            yield from (
                ((("item", index),), item, Follow.GUARDED) for index, item in enumerate(value)
            )
        elif kind == "mapping":
            yield from (
                ((("item", key),), item, Follow.GUARDED) for key, item in list(value.items())
            )
        elif kind == "function":
            yield from self._function_children(value)
        elif parts := _PARTS.get(type(value).__name__):
            yield from (
                ((("attribute", name),), getattr(value, name), Follow.GUARDED) for name in parts
            )
        elif isinstance(value, OPERATOR_TYPES):
            for body in (custom_op_bodies(value) or {}).values():
                yield (("object", _Held(body)),), body, Follow.GUARDED
        elif kind != "constant":
            yield from self._attributes(kind, value)

    def _function_children(self, function: FunctionType) -> Iterator[Child]:
        code = function.__code__
        owner = owner_of(code.co_filename)
        guarded = Follow.GUARDED if owner == "user" else Follow.UNGUARDED
        if owner != "framework" or code.co_name == "forward":
            self.mentions.add(code)
        for index, (name, cell) in enumerate(
            zip(code.co_freevars, function.__closure__ or (), strict=True)
        ):
            try:
                contents = cell.cell_contents
            except ValueError:
                continue
            accesses: Path = (("attribute", "__closure__"), ("item", _Cell(index, name)))
            # A decorator from a framework holds the user's function in its closure.
            if owner != "framework" or isinstance(contents, FunctionType | MethodType):
                yield (*accesses, ("attribute", "cell_contents")), contents, Follow.GUARDED
        if owner == "framework":
            return
        for name in ("__defaults__", "__kwdefaults__"):
            if defaults := getattr(function, name):
                yield (("attribute", name),), defaults, guarded
        for name in names_in(code).keys() & function.__globals__.keys():
            accesses = (("object", _Held(function.__globals__)), ("item", name))
            yield accesses, function.__globals__[name], guarded

    def _attributes(self, kind: Kind, value: Any) -> Iterator[Child]:
        names = self.mentions.names
        guarded = Follow.GUARDED
        if isinstance(value, ModuleType | type):
            module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
            owner = module_owner(module)
            if owner == "framework" and not hasattr(value, "forward"):
                return
            guarded = Follow.GUARDED if owner == "user" else Follow.UNGUARDED
            for base in getattr(value, "__bases__", ()):
                yield (("object", _Held(base)),), base, Follow.GUARDED
        elif kind == "fixed":
            return
        elif not is_plain_tensor(value):
            yield (("object", _Held(type(value))),), type(value), Follow.GUARDED
        is_module = isinstance(value, torch.nn.Module)
        # Triton's objects, such as a `constexpr`, are read by code that the survey does not enter.
        every = is_record(value) or type(value).__module__.startswith("triton.")
        every |= kind == "object" and (
            isinstance(value, torch.Tensor) or self.mentions.computes_names
        )
        table: Path = (("attribute", "__dict__"),)
        for name, child in list(getattr(value, "__dict__", {}).items()):
            if is_module and name in _MODULE_TABLES:
                lists_all = type(value).__module__.startswith("torch.nn.modules.container")
                lists_all |= self.mentions.computes_names
                if lists_all:
                    yield (*table, ("item", name)), child, Follow.GUARDED
                    continue
                for key, member in child.items():
                    yield (*table, ("item", name), ("item", key)), member, _if_named(key in names)
            elif name in names or every or _is_implicit(name, child):
                yield (*table, ("item", name)), child, guarded
            elif not name.startswith("__") and not isinstance(value, ModuleType | type):
                yield (*table, ("item", name)), child, Follow.IF_WIDE
        for name in _slots(type(value)):
            if hasattr(value, name):
                yield (
                    (("attribute", name),),
                    getattr(value, name),
                    _if_named(every or name in names),
                )

    def holder(self, path: Path) -> int:
        """The identity of the innermost object on a path that can hold others."""
        snapshots = (self.snapshots.get(path[:end]) for end in range(len(path), 0, -1))
        holders = (each for each in snapshots if each and each.kind not in ("constant", "tensor"))
        return next((id(each.value) for each in holders), 0)

    def is_log(self, path: Path, earlier: Survey) -> bool:
        """Whether a changed value is a variable that is only ever added to, as a count of calls is.

        As in `jax.jit`, such a log sees only the calls that are traced.
        """
        now, before = self.snapshots[path], earlier.snapshots.get(path)
        if path[0] in (*ARGS, *KWARGS) or now.kind == "tensor":
            return False
        if before and now.kind == before.kind == "sequence" and now.summary < before.summary:
            return False
        return self.mentions.reads[last_name(path)] <= 1

    def changed_since(self, earlier: Survey) -> list[Path]:
        """The guarded paths whose values differ, outermost only."""
        changed: list[Path] = []
        for path, now in self.snapshots.items():
            before = earlier.snapshots.get(path)
            differs = now.is_guarded and (before is None or not _is_unchanged(before, now))
            if differs and not any(path[: len(each)] == each for each in changed):
                changed.append(path)
        return changed


@dataclass(frozen=True, eq=False)
class _Held:
    """An object in a path, which need not be hashable."""

    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Held) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


class _Cell(int):
    """The position of a variable in a closure, with its name."""

    name: str

    def __new__(cls, index: int, name: str) -> _Cell:
        cell = super().__new__(cls, index)
        cell.name = name
        return cell


def last_name(path: Path) -> str:
    """The innermost variable or attribute on a path."""
    for index in reversed(range(len(path))):
        how, key = path[index]
        if isinstance(key, _Cell):
            return key.name
        before = path[index - 1]
        if how == "item" and (before[0] == "object" or before[1] in ("__dict__", *_MODULE_TABLES)):
            return str(key)
        if how == "attribute" and key != "cell_contents":
            return str(key)
    return "an argument"


def _describe(value: Any) -> tuple[Kind, Any]:
    if is_plain_tensor(value):
        return "tensor", None
    if isinstance(value, _CONSTANTS):
        return "constant", fingerprint(value)
    if isinstance(value, tuple | list | deque):
        return "sequence", len(value)
    if isinstance(value, dict):
        return "mapping", tuple(value)
    if isinstance(value, FunctionType):
        return "function", value.__code__
    if type(value).__name__ in _PARTS:
        return "wrapper", None
    shared = (ModuleType, type, triton.KernelInterface, OperatorBase, *OPERATOR_TYPES)
    if isinstance(value, shared) or not (hasattr(value, "__dict__") or _slots(type(value))):
        return "fixed", id(value)
    return "object", len(getattr(value, "__dict__", ())) or None


def fingerprint(value: Any) -> Any:
    """Equal for constants that no code can tell apart: not for 0.0 and -0.0, but for two NaNs."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, float | complex):
        return repr(value)
    return value.copy() if isinstance(value, set | bytearray) else value


def _is_unchanged(before: Snapshot, now: Snapshot) -> bool:
    if type(before.value) is not type(now.value):
        return False
    if now.kind == "tensor" or "same" in (before.kind, now.kind):
        return before.value is now.value
    return bool(before.summary == now.summary)


def _is_implicit(name: str, member: Any) -> bool:
    """Whether Python or torch uses an attribute although no code names it."""
    is_operator = name.startswith("__") and isinstance(member, FunctionType)
    return name in _CALLED_BY_MODULES or (is_operator and name not in _NOT_OPERATORS)


def _slots(kind: type) -> list[str]:
    members = (
        name
        for base in kind.__mro__
        for name, member in vars(base).items()
        if type(member).__name__ == "member_descriptor" and "__slots__" in vars(base)
    )
    return list(members)

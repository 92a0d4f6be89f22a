"""Write the test of whether a call has the same arguments as one that was recorded."""

from __future__ import annotations

import enum
import itertools
import logging
import threading
import types
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
import triton.language as tl

from opt_fuse.dialects_ext.host import ALIGNMENT, span
from opt_fuse.frontends.aliasing import overlapping
from opt_fuse.frontends.capture.subclasses import is_self_contained, is_wrapper
from opt_fuse.frontends.capture.trace import is_plain_tensor
from opt_fuse.frontends.torch_internals import (
    count_function_modes,
    is_autocasting,
    no_function_modes,
)
from opt_fuse.runtime.source import FunctionSource
from opt_fuse.runtime.torch.options import Place
from opt_fuse.targets.triton_internals import ACTIVE_DRIVER_FIELD, JITFunction, driver

_MOST_PAIRS = 15
"""Up to this many pairs of tensors, testing each for overlap is faster than sorting them."""
_MOST_VALUES = 50_000
_EQUAL = (int, str, bytes, torch.device, torch.Size, frozenset, range)
_IDENTICAL = (
    *(type(None), bool, type, enum.Enum, torch.dtype, torch.layout, torch.memory_format),
    *(types.ModuleType, types.FunctionType, JITFunction, tl.dtype),
    *(logging.Logger, type(threading.Lock()), type(threading.RLock())),
)
_HEAP_TYPE = 1 << 9
_INTEGER_WIDTHS = (-(2**63), -(2**31), 2**31, 2**63, 2**64)
"""Where Triton changes the type that it gives an integer."""


class Unsignable(Exception):
    """An argument has state that cannot be compared."""


def is_constant(value: Any) -> bool:
    return type(value) in (*_EQUAL, float, complex) or isinstance(value, _IDENTICAL)


class Signature:
    """Lines of Python that go on only for arguments like these. They hold no tensor.

    With `looks_inside`, the attributes of objects and tensors are part of it. The integers at the
    positions in `variables` are not.
    """

    def __init__(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        looks_inside: bool,
        variables: Collection[int] = (),
    ) -> None:
        self.source = FunctionSource("replay", "args, kwargs, runs=True")
        self.refer = self.source.refer
        self.tensors: dict[str, torch.Tensor] = {}
        """By the names that the lines give them."""
        self.args, self.kwargs, self.looks_inside = args, kwargs, looks_inside
        self._names: dict[int, tuple[str, Any]] = {}
        self._opens_objects = looks_inside
        self._count = itertools.count()
        self._conditions: list[str] = []
        self._settings()
        self._conditions.append(
            f"tuple(kwargs) == {self.refer(tuple(kwargs))}" if kwargs else "not kwargs"
        )
        self._conditions.append(f"len(args) == {len(args)}")
        try:
            for position, value in enumerate(args):
                if position in variables and type(value) is int:
                    low = max(each for each in _INTEGER_WIDTHS if each <= value)
                    high = min(each for each in _INTEGER_WIDTHS if each > value)
                    given = f"args[{position}]"
                    self.require(f"type({given}) is int", f"{low} <= {given} < {high}")
                else:
                    self._value(f"args[{position}]", value)
            for key, value in kwargs.items():
                self._value(f"kwargs[{self.refer(key)}]", value)
        except (RecursionError, ValueError):
            raise Unsignable("an argument is too large") from None

    def require(self, *conditions: str) -> None:
        self._conditions += conditions

    def _settings(self) -> None:
        """The state of torch that changes what a function does."""
        refer = self.refer
        self.require(f"{refer(torch.get_default_dtype)}() is {refer(torch.get_default_dtype())}")
        if self.looks_inside:  # A default device is a mode.
            self.require(f"{refer(count_function_modes)}() == {count_function_modes()}")
        if is_autocasting():
            self.require(f"{refer(_autocast)}() == {refer(_autocast())}")
        else:
            self.require(f"not {refer(is_autocasting)}()")

    def _value(self, path: str, value: Any) -> None:
        refer, kind = self.refer, type(value)
        if isinstance(value, _IDENTICAL):
            self.require(f"{path} is {refer(value)}")
            return
        if id(value) in self._names:
            self.require(f"{path} is {self._names[id(value)][0]}")
            return
        if (number := next(self._count)) > _MOST_VALUES:
            raise Unsignable("an argument is too large")
        name = f"value{number}"
        self.require(f"type({name} := {path}) is {refer(kind)}")
        if kind in _EQUAL or (kind is float and value and value == value):
            self.require(f"{name} == {refer(value)}")
        elif kind in (float, complex):
            self.require(f"repr({name}) == {refer(repr(value))}")
        else:
            self._names[id(value)] = name, value
            self._object(name, value)

    def _object(self, name: str, value: Any) -> None:
        if isinstance(value, torch.Tensor) and not is_plain_tensor(value):
            self._wrapper(name, value)
            return
        if isinstance(value, torch.Tensor):
            self.tensor(name, value)
        elif isinstance(value, tuple | list):
            self.require(f"len({name}) == {len(value)}")
            for position, item in enumerate(value):
                self._value(f"{name}[{position}]", item)
        elif isinstance(value, dict):
            self._dict(name, value)
        elif isinstance(value, set) and all(map(is_constant, value)):
            self.require(f"{name} == {self.refer(frozenset(value))}")
        elif isinstance(value, types.MethodType):
            self._value(f"{name}.__func__", value.__func__)
            self._value(f"{name}.__self__", value.__self__)
            return
        elif not self._opens_objects or not all(map(_is_python, type(value).__mro__)):
            raise Unsignable(f"an argument has a {type(value).__name__}")
        if self._opens_objects:
            self._attributes(name, value)

    def _wrapper(self, name: str, tensor: torch.Tensor) -> None:
        """A tensor subclass is compared by its attributes, its inner tensors among them."""
        kind = type(tensor)
        if not (is_wrapper(kind) if self.looks_inside else is_self_contained(kind)):
            raise Unsignable(f"an argument is a {kind.__name__} with no memory of its own")
        self.require(f"{self.refer(_outside)}({name}) == {self.refer(_outside(tensor))}")
        opened, self._opens_objects = self._opens_objects, True
        self._attributes(name, tensor)
        self._opens_objects = opened

    def _dict(self, name: str, value: dict[Any, Any]) -> None:
        if not all(map(is_constant, value)):
            raise Unsignable("an argument has a dict whose keys are objects")
        self.require(f"tuple({name}) == {self.refer(tuple(value))}" if value else f"not {name}")
        for key, item in value.items():
            self._value(f"{name}[{self.refer(key)}]", item)

    def _attributes(self, name: str, value: Any) -> None:
        if type(own := getattr(value, "__dict__", None)) is dict:
            if own:
                self._value(f"{name}.__dict__", own)
            else:
                self.require(f"not {name}.__dict__")
        for kind in type(value).__mro__:
            for slot in vars(kind).values() if "__slots__" in vars(kind) else ():
                if isinstance(slot, types.MemberDescriptorType):
                    given = f"getattr({name}, {self.refer(slot.__name__)}, ...)"
                    if hasattr(value, slot.__name__):
                        self._value(given, getattr(value, slot.__name__))
                    else:
                        self.require(f"{given} is ...")

    def tensor(self, name: str, tensor: torch.Tensor) -> None:
        if not is_plain_tensor(tensor):
            raise Unsignable(f"an argument is a {type(tensor).__name__} with no memory of its own")
        refer = self.refer
        gradients = f"({name}.requires_grad and {refer(torch.is_grad_enabled)}())"
        self.require(
            f"{name}.dtype is {refer(tensor.dtype)}",
            f"{name}.shape == {refer(tensor.shape)}",
            f"{name}.stride() == {refer(tensor.stride())}",
            f"{name}.is_cpu" if tensor.is_cpu else f"{name}.device == {refer(tensor.device)}",
            f"({name}_at := {name}.data_ptr()) % {ALIGNMENT} == {tensor.data_ptr() % ALIGNMENT}",
        )
        if self.looks_inside:  # Dynamo has tested these of a graph's arguments.
            needs_gradients = tensor.requires_grad and torch.is_grad_enabled()
            self.require(gradients if needs_gradients else f"not {gradients}")
            if tensor.is_complex():
                self.require(f"not {name}.is_conj()")
            if tensor.numel() < 2 or not tensor.is_contiguous():  # As `conj().imag` is.
                self.require(f"not {name}.is_neg()")
        self.tensors[name] = tensor

    def finish(self, place: Place) -> None:
        """Write the test. The lines that follow are reached by the calls that pass it."""
        self._aliasing()
        site, refer = place.site, self.refer
        if site is not None and (site.device.type != "cuda" or not self.tensors):
            self.require(f"{refer(driver)}.{ACTIVE_DRIVER_FIELD} is {refer(site.driver)}")
            self.require(f"{refer(site.driver.get_current_device)}() == {site.index}")
        with self.source.block("try"):
            for condition in self._conditions:
                self.source.line(f"if not ({condition}): return {refer(MISS)}")
        with self.source.block("except Exception"):  # Such as a tensor with no memory.
            self.source.line(f"return {refer(MISS)}")
        self.source.line("if not runs: return None")

    def _aliasing(self) -> None:
        names, tensors = [f"{name}_at" for name in self.tensors], self.tensors.values()
        sizes = [span(each.shape, each.stride()) * each.itemsize for each in tensors]
        groups = overlapping([each.data_ptr() for each in tensors], sizes)
        filled = [position for position, size in enumerate(sizes) if size]
        if groups or len(filled) * (len(filled) - 1) > 2 * _MOST_PAIRS:
            found = f"{self.refer(overlapping)}([{', '.join(names)}], {self.refer(sizes)})"
            self.require(f"{found} == {self.refer(groups)}")
            return
        for one, other in itertools.combinations(filled, 2):
            self.require(f"not {-sizes[other]} < {names[other]} - {names[one]} < {sizes[one]}")


MISS = object()
"""What a function that starts with a `Signature` returns for other arguments."""


def _outside(tensor: torch.Tensor) -> tuple[Any, ...]:
    with no_function_modes():  # Each of these would otherwise run the subclass's Python.
        gradients = tensor.requires_grad and torch.is_grad_enabled()
        return tensor.dtype, tensor.shape, tensor.stride(), gradients


def _is_python(kind: type) -> bool:
    """Whether all the state that a class adds is in `__dict__` and `__slots__`."""
    is_native = isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
    is_written = kind.__flags__ & _HEAP_TYPE and not is_native
    return bool(is_written or kind in (object, types.SimpleNamespace))


def _autocast() -> list[Any]:
    kinds = ("cpu", "cuda")
    return [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in kinds]

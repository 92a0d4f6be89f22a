"""Nested arguments and results: walking them, and writing them as JSON inside the IR."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from opt_fuse.support.errors import InvalidProgram

_ATOMS = frozenset((int, float, bool, str, type(None)))
_TORCH_KINDS = ("dtype", "layout", "memory_format")


def map_leaves(change: Callable[[Any], Any], value: Any, stop: type | tuple[type, ...] = ()) -> Any:
    """A copy of tuples, lists, dicts and dataclasses with `change` applied to all else."""
    if type(value) in _ATOMS or isinstance(value, stop):
        return change(value)
    if isinstance(value, tuple | list):
        items = [map_leaves(change, item, stop) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if is_record(value):
        result = copy.copy(value)
        for name in (field.name for field in dataclasses.fields(value)):
            object.__setattr__(result, name, map_leaves(change, getattr(value, name), stop))
        return result
    if isinstance(value, dict):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = map_leaves(change, item, stop)
        return result
    return change(value)


def leaves(value: Any, kind: type | tuple[type, ...] = object) -> list[Any]:
    """The innermost values of a nested one, or all those of one kind, in order."""
    return list(_leaves(value, kind, ()))


def _leaves(value: Any, kind: type | tuple[type, ...], outer: tuple[int, ...]) -> Iterator[Any]:
    items = None if kind is not object and isinstance(value, kind) else _items_of(value)
    if items is None and isinstance(value, kind):
        yield value
    elif items is not None and id(value) not in outer:
        for item in items:
            yield from _leaves(item, kind, (*outer, id(value)))


def _items_of(value: Any) -> Iterable[Any] | None:
    if isinstance(value, tuple | list):
        return value
    if is_record(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return value.values() if isinstance(value, dict) else None


def is_record(value: Any) -> bool:
    """Whether a value is an instance of a dataclass, other than one that is also a dict."""
    return hasattr(type(value), "__dataclass_fields__") and not isinstance(value, dict)


@dataclasses.dataclass(frozen=True)
class Tagged:
    """Stands for something that JSON cannot hold, which can be made again from `value`."""

    tag: str
    value: Any


def encode(value: Any, position: Callable[[Any], int | None]) -> Any:
    """A nested value as JSON data. `position` numbers the tensors. Raises `TypeError`."""
    if (index := position(value)) is not None:
        return {"tensor": index}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, complex):
        return {"complex": encode([value.real, value.imag], position)}
    if isinstance(value, Tagged):
        return {"tag": value.tag, "of": encode(value.value, position)}
    if isinstance(value, list):
        return [encode(item, position) for item in value]
    if isinstance(value, tuple):
        return {"tuple": encode(list(value), position)}
    if is_record(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {"dict": encode([[key, item] for key, item in value.items()], position)}
    if type(value).__module__ == "torch" and type(value).__name__ in _TORCH_KINDS:
        return {"torch": str(value).removeprefix("torch.")}
    if type(value).__module__ == "torch" and type(value).__name__ == "device":
        return {"device": None}
    raise TypeError(f"a value of type {type(value).__name__}")


def decode(
    data: Any,
    tensor: Callable[[int], Any],
    device: Any = None,
    tagged: Callable[[str, Any], Any] = Tagged,
) -> Any:
    """The inverse of `encode`. Every device becomes `device`, where the program runs."""
    inner = functools.partial(decode, tensor=tensor, device=device, tagged=tagged)
    match data:
        case list():
            return [inner(item) for item in data]
        case {"tensor": int(index)}:
            return tensor(index)
        case {"float": "inf" | "-inf" | "nan" as text}:
            return float(text)
        case {"complex": [_, _] as parts}:
            return complex(*inner(parts))
        case {"tag": str(tag), "of": value}:
            return tagged(tag, inner(value))
        case {"tuple": list(items)}:
            return tuple(inner(items))
        case {"dict": list(items)}:
            return dict(inner(items))
        case {"device": None}:
            return device
        case {"torch": str(name)}:
            import torch

            if type(getattr(torch, name, None)).__name__ in _TORCH_KINDS:
                return getattr(torch, name)
        case None | bool() | int() | float() | str():
            return data
    raise InvalidProgram(f"{data!r} is not a value that a program can hold")

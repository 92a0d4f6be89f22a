"""The attributes of an `Op` or a `Dot`, which must outlive the IR that they were read from."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any

from opt_fuse.dialects_ext.attributes import Int64, Verbatim, typed
from opt_fuse.dialects_ext.bindings import ir, new_context

AttributesLike = Mapping[str, Any] | Iterable[tuple[str, str]]
"""Typed values by name, or pairs of a name and MLIR's text for its value."""


class Attributes(Mapping[str, Any]):
    """A hashable mapping to enums, booleans, integers, strings and `Verbatim`s."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = dict(values)

    @staticmethod
    def of(op_name: str, given: AttributesLike) -> Attributes:
        if isinstance(given, Attributes):
            return given
        if not isinstance(given, Mapping):
            given = {name: _parsed(text) for name, text in given}
        values = {name: typed(op_name, name, _detached(given[name])) for name in sorted(given)}
        return Attributes(values) if values else NO_ATTRIBUTES

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return hash(frozenset(self._values.items()))

    def __repr__(self) -> str:
        return repr(self._values)


NO_ATTRIBUTES = Attributes({})


@cache
def _parsed(text: str) -> Any:
    return _detached(ir.Attribute.parse(text, new_context()))


def _detached(value: Any) -> Any:
    """A value that needs no MLIR context, from which `builder.attribute` makes the same again."""
    if isinstance(value, ir.BoolAttr | ir.StringAttr):
        return value.value
    if isinstance(value, ir.IntegerAttr) and (type_ := str(value.type)) in ("i32", "i64"):
        return value.value if type_ == "i32" else Int64(value.value)
    return Verbatim(str(value)) if isinstance(value, ir.Attribute) else value

"""The attributes of an `Op` or a `Dot`, which must outlive the IR that they were read from."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from typing import Any

from opt_fuse.dialects_ext.attributes import Int64, Verbatim, typed
from opt_fuse.dialects_ext.bindings import ir, new_context
from opt_fuse.dialects_ext.builder import attribute

AttributesLike = Mapping[str, Any] | Iterable[tuple[str, str]]
"""Typed values by name, or pairs of a name and MLIR's text for its value."""


class Attributes(tuple[tuple[str, str], ...]):
    """Pairs of a name and MLIR's text for its value, which is what plugins compare and hash."""

    typed: Mapping[str, Any]
    """The same values as enums, booleans, integers, strings and `Verbatim`s."""

    @staticmethod
    def of(op_name: str, given: AttributesLike) -> Attributes:
        if isinstance(given, Attributes):
            return given
        if not isinstance(given, Mapping):
            given = {name: _parsed(text) for name, text in given}
        values = {name: typed(op_name, name, _detached(given[name])) for name in sorted(given)}
        attributes = Attributes((name, _printed(value)) for name, value in values.items())
        attributes.typed = values
        return attributes


NO_ATTRIBUTES = Attributes.of("", {})


@lru_cache(maxsize=1 << 10, typed=True)
def _printed(value: Any) -> str:
    with new_context():
        return str(attribute(value))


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

"""Some of Dynamo's guards pass where they should not. This mends them for `trace_whole`."""

from __future__ import annotations

import collections
import functools
import math
import sys
from typing import Any

import torch
from torch._dynamo import guards, variables
from torch._dynamo import source as sources
from torch._dynamo.variables import builder

from opt_fuse.frontends.dynamo_internals.state import (
    TRACING,
    takes_launches,
)

_DictGuards = torch._C._dynamo.guards.DictGuardManager
_PLAIN_DICTS = (dict, collections.OrderedDict, collections.defaultdict)


def install() -> None:
    theirs = guards.GuardBuilder
    their_equals, their_manager = theirs.EQUALS_MATCH, theirs.get_guard_manager_from_source
    their_constant, their_same_object = theirs.CONSTANT_MATCH, builder.make_dupe_guard

    @functools.wraps(their_equals)
    def equals(self: Any, guard: Any, *args: Any, **kwargs: Any) -> None:
        their_equals(self, guard, *args, **kwargs)
        if TRACING.is_tracing and type(number := self.get(guard)) is float and not number:
            sign = math.copysign(1, number)  # 0.0 equals -0.0.
            check = self.get_guard_manager(guard).add_lambda_guard
            check(lambda given: math.copysign(1, given) == sign, ["the sign of a zero"], None)

    @functools.wraps(their_constant)
    def constant(self: Any, guard: Any, *args: Any, **kwargs: Any) -> None:
        their_constant(self, guard, *args, **kwargs)
        # Dynamo skips a dict whose version is the same, and Python 3.13 keeps none for attributes.
        item = guard.originating_source
        is_attribute = getattr(getattr(item, "base", None), "member", None) == "__dict__"
        if TRACING.is_tracing and sys.version_info >= (3, 13) and is_attribute:
            name, value = getattr(item, "index", None), self.get(guard)
            check = self.get_guard_manager_from_source(item.base).add_lambda_guard
            if isinstance(name, str) and value == value:
                check(lambda given: given.get(name) == value, ["an attribute"], None)

    def same_object(one: Any, other: Any) -> Any:
        # Dynamo takes an argument and a global for one object without a guard that they stay so.
        if (guard := their_same_object(one, other)) or not (other and one != other):
            return guard
        return (
            functools.partial(theirs.DUPLICATE_INPUT, source_b=other) if takes_launches() else None
        )

    def manager(self: Any, source: Any) -> Any:
        if TRACING.is_tracing and hasattr(source, "member"):
            owner = self.get(source.base)
            if isinstance(owner, dict) and not owner and type(owner) not in _PLAIN_DICTS:
                raise RuntimeError("the attributes of an empty dict have no guards")
        found = their_manager(self, source)
        if TRACING.is_tracing and isinstance(found, _DictGuards):
            value = self.get(source)  # `move_to_end` leaves the order that Dynamo compares.
            if isinstance(value, collections.OrderedDict) and len(keys := list(value)) > 1:
                seen = vars(self).setdefault("opt_fuse_ordered", set())
                if source not in seen:
                    seen.add(source)
                    found.add_lambda_guard(lambda given: list(given) == keys, ["the order"], None)
        return found

    theirs.EQUALS_MATCH, theirs.get_guard_manager_from_source = equals, manager
    theirs.CONSTANT_MATCH, builder.make_dupe_guard = constant, same_object
    if torch.__version__ < "2.13":
        _guard_class_attributes()


def _guard_class_attributes() -> None:
    """Earlier releases take a number or a string in a class for a constant."""
    their_attribute = variables.UserDefinedClassVariable.var_getattr

    def attribute(self: Any, tx: Any, name: str) -> Any:
        found = their_attribute(self, tx, name)
        is_literal = type(found) is variables.ConstantVariable and not name.startswith("__")
        if TRACING.is_tracing and is_literal and self.source is not None:
            guard = sources.AttrSource(self.source, name).make_guard
            guards.install_guard(guard(guards.GuardBuilder.CONSTANT_MATCH))
        return found

    variables.UserDefinedClassVariable.var_getattr = attribute

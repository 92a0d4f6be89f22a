"""Finding the classes that extend opt-fuse, so that nothing has to list them."""

from __future__ import annotations

import functools
import importlib
import pkgutil
import sys
from collections.abc import Iterator
from typing import TypeVar

Base = TypeVar("Base")


def subclasses(cls: type[Base]) -> Iterator[type[Base]]:
    """All that derive from a class, but for those of a module that failed to load."""
    for subclass in cls.__subclasses__():
        if subclass.__module__ in sys.modules:
            yield subclass
        yield from subclasses(subclass)


@functools.cache
def import_modules_of(package: str) -> None:
    for module in pkgutil.iter_modules(sys.modules[package].__path__, f"{package}."):
        importlib.import_module(module.name)

"""Which names a body of code mentions, and whose code it is."""

from __future__ import annotations

import dis
import functools
import os
import sysconfig
from collections import Counter
from dataclasses import dataclass, field
from types import CodeType, ModuleType
from typing import Literal

import numpy as np

from opt_fuse.frontends.capture.trace import MACHINERY
from opt_fuse.support.files import PACKAGE_FOLDER

Owner = Literal["framework", "library", "user"]

_FRAMEWORKS = (*MACHINERY, os.path.join(np.__path__[0], ""))
_STANDARD = (sysconfig.get_path("stdlib"), "<frozen")
_COMPUTE_NAMES = ("getattr", "vars", "__dict__", "children", "modules", "parameters", "buffers")


def owner_of(filename: str) -> Owner:
    if filename.startswith(_FRAMEWORKS):
        return "framework"
    if filename.startswith(PACKAGE_FOLDER + os.sep) or f"-packages{os.sep}" in filename:
        return "library"
    return "framework" if filename.startswith(_STANDARD) else "user"


def module_owner(module: ModuleType | None) -> Owner:
    if filename := getattr(module, "__file__", None):
        return owner_of(filename)
    is_built_in = getattr(getattr(module, "__spec__", None), "origin", None) in (
        "built-in",
        "frozen",
    )
    return "framework" if is_built_in else "user"


@dataclass
class Mentions:
    """The names in all the code that has been reached."""

    names: set[str] = field(default_factory=set)
    reads: Counter[str] = field(default_factory=Counter)
    """In how many places the user's own code reads each."""
    codes: set[CodeType] = field(default_factory=set)

    def add(self, code: CodeType) -> None:
        if code not in self.codes:
            self.codes.add(code)
            self.names.update(names_in(code))
            if owner_of(code.co_filename) == "user":
                self.reads.update(names_in(code))

    @property
    def computes_names(self) -> bool:
        """Whether the user's code may read attributes without naming them."""
        return any(self.reads[name] for name in _COMPUTE_NAMES)


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Counter[str]:
    """Globals, attributes, closure variables and strings, each with the places that read it."""
    names: Counter[str] = Counter()
    for instruction in dis.get_instructions(code):
        value, operation = instruction.argval, instruction.opname
        if isinstance(value, CodeType):
            names.update(names_in(value))
        elif operation.startswith("LOAD_") and not operation.startswith(("LOAD_FAST", "LOAD_CLOS")):
            constants = value if isinstance(value, tuple) else [value]
            names.update(each for each in constants if isinstance(each, str))
        elif operation in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF", "IMPORT_FROM"):
            names[value] += 0
    return names

"""Python functions written at run time, for the paths on which every microsecond counts."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any


class FunctionSource:
    """The lines of one function. Objects reach it by name, so no user's text becomes code."""

    def __init__(self, name: str, parameters: str) -> None:
        self.name = name
        self.lines = [f"def {name}({parameters}):"]
        self._objects: dict[str, Any] = {}
        self._depth = 1

    def refer(self, value: Any) -> str:
        """An expression for an object."""
        if value is None or type(value) in (bool, int):
            return repr(value)
        name = f"_{len(self._objects)}"
        self._objects[name] = value
        return name

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1

    def function(self) -> Callable[..., Any]:
        scope = dict(self._objects)
        exec(compile("\n".join(self.lines), f"<opt-fuse {self.name}>", "exec"), scope)
        function: Callable[..., Any] = scope.pop(self.name)
        return function

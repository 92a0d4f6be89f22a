"""Replacements for other libraries' functions that only the thread that asked for them sees."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from opt_fuse.frontends.torch_internals import hide_from_dynamo

State = TypeVar("State")
Replacement = Callable[..., Any]
"""Called with the thread's state, the original function, and the caller's arguments."""


class ThreadPatches(Generic[State]):
    """A set of replacements. They are installed while any thread uses them, and no longer."""

    def __init__(self, targets: Callable[[], Iterable[tuple[Any, str, Replacement]]]) -> None:
        self._targets = targets
        self._local = threading.local()
        self._lock = threading.Lock()
        self.users = 0
        """How many contexts, in all threads, have the replacements applied."""
        self._originals: dict[tuple[Any, str], Any] = {}

    @property
    def state(self) -> State | None:
        return getattr(self._local, "state", None)

    @contextlib.contextmanager
    def applied(self, state: State) -> Iterator[None]:
        with self._lock:
            for owner, name, replacement in self._targets():
                if (owner, name) not in self._originals:
                    self._originals[owner, name] = original = vars(owner)[name]
                    setattr(owner, name, self._wrap(original, replacement))
            self.users += 1
        try:
            with self.using(state):
                yield
        finally:
            with self._lock:
                self.users -= 1
                while self._originals and not self.users:
                    (owner, name), original = self._originals.popitem()
                    setattr(owner, name, original)

    @contextlib.contextmanager
    def using(self, state: State | None) -> Iterator[None]:
        """Change this thread's state for a while. With None it sees the originals."""
        outer, self._local.state = self.state, state
        try:
            yield
        finally:
            self._local.state = outer

    def _wrap(self, original: Any, replacement: Replacement) -> Any:
        if isinstance(original, property):
            return property(self._wrap(original.fget, replacement), original.fset)

        @hide_from_dynamo
        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            state = self.state
            if state is None:
                return original(*args, **kwargs)
            return replacement(state, original, *args, **kwargs)

        return patched

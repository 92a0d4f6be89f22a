"""A cache for what `functools.lru_cache` cannot hold: a value made from more than its key."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class BoundedCache(Generic[Value]):
    """Drops the least recently used values to keep their weight within `capacity`. Thread-safe."""

    def __init__(self, capacity: int, weight: Callable[[Value], int] = lambda value: 1) -> None:
        self._capacity = capacity
        self._weight = weight
        self._values: OrderedDict[Hashable, Value] = OrderedDict()
        self._lock = threading.RLock()

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            if (value := self._values.get(key)) is not None:
                self._values.move_to_end(key)
            return value

    def put(self, key: Hashable, value: Value) -> Value:
        with self._lock:
            self._values[key] = value
            self._values.move_to_end(key)
            while sum(map(self._weight, self._values.values())) > self._capacity:
                self._values.popitem(last=False)
        return value

    def values(self) -> list[Value]:
        with self._lock:
            return list(self._values.values())

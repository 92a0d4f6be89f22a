"""A cache for what `functools.lru_cache` cannot hold: a value made from more than its key."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

Value = TypeVar("Value")


@dataclass(slots=True)
class _Slot(Generic[Value]):
    value: Value
    last_use: int


class BoundedCache(Generic[Value]):
    """Drops the least recently used values to keep their weight within `capacity`. Thread-safe."""

    def __init__(self, capacity: int, weight: Callable[[Value], int] = lambda value: 1) -> None:
        self._capacity = capacity
        self._weight = weight
        self._slots: dict[Hashable, _Slot[Value]] = {}
        self._clock = itertools.count()
        self._lock = threading.RLock()

    def get(self, key: Hashable) -> Value | None:
        # Every call of a fused function comes here, so it takes no lock and hashes the key once.
        if (slot := self._slots.get(key)) is None:
            return None
        slot.last_use = next(self._clock)
        return slot.value

    def put(self, key: Hashable, value: Value) -> Value:
        with self._lock:
            slots = self._slots
            slots[key] = _Slot(value, next(self._clock))
            while sum(map(self._weight, self.values())) > self._capacity:
                del slots[min(slots, key=lambda each: slots[each].last_use)]
        return value

    def values(self) -> list[Value]:
        with self._lock:
            return [slot.value for slot in self._slots.values()]

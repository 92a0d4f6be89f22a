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
    weight: int


class BoundedCache(Generic[Value]):
    """Drops the least recently used values to keep their weight within `capacity`. Thread-safe."""

    def __init__(self, capacity: int, weight: Callable[[Value], int] = lambda value: 1) -> None:
        self._capacity = capacity
        self._weight = weight
        self._slots: dict[Hashable, _Slot[Value]] = {}
        self._total = 0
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
            if (old := slots.get(key)) is not None:
                self._total -= old.weight
            slots[key] = slot = _Slot(value, next(self._clock), self._weight(value))
            self._total += slot.weight
            while self._total > self._capacity:
                oldest, _ = min(slots.items(), key=lambda item: item[1].last_use)
                self._total -= slots.pop(oldest).weight
        return value

    def values(self) -> list[Value]:
        with self._lock:
            return [slot.value for slot in self._slots.values()]

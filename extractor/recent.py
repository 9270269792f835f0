"""A small cache that threads can share."""

from collections.abc import Hashable
from typing import Generic, TypeVar

from cachetools import LRUCache

from extractor.forking import ForkSafeLock

Value = TypeVar("Value")


class Recent(Generic[Value]):
    """An `LRUCache` behind a lock. Unlike `functools.lru_cache`, it lets misses be filled in one batch."""

    def __init__(self, size: int) -> None:
        self._values: LRUCache[Hashable, Value] = LRUCache(size)
        self._lock = ForkSafeLock()

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            return self._values.get(key)

    def put(self, key: Hashable, value: Value) -> Value:
        with self._lock:
            self._values[key] = value
        return value

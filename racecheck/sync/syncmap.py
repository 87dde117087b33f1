"""Go's `sync.Map`."""

from __future__ import annotations

from _thread import allocate_lock
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class SyncMap(Generic[K, V]):
    """A mapping that is safe without a lock."""

    def __init__(self) -> None:
        self._entries: dict[K, V] = {}
        self._mutex = allocate_lock()

    def load(self, key: K, default: V | None = None) -> V | None:
        return self._entries.get(key, default)

    def store(self, key: K, value: V) -> None:
        with self._mutex:
            self._entries[key] = value

    def load_or_store(self, key: K, value: V) -> tuple[V, bool]:
        """The value now under `key`, and whether it was there already."""
        with self._mutex:
            found = key in self._entries
            return self._entries.setdefault(key, value), found

    def load_and_delete(self, key: K, default: V | None = None) -> V | None:
        with self._mutex:
            return self._entries.pop(key, default)

    def delete(self, key: K) -> None:
        self.load_and_delete(key)

    def items(self) -> list[tuple[K, V]]:
        """Go's `Range`, as a list."""
        with self._mutex:
            return list(self._entries.items())

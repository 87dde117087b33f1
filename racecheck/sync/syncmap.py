"""Go's `sync.Map`: reading a key follows the writes of that key, and nothing else."""

from __future__ import annotations

from typing import Generic, TypeVar

from racecheck.shadow._core import acquire, announce, gate, release
from racecheck.shadow.effects import Effect

K = TypeVar("K")
V = TypeVar("V")

CHANNELS = 65521  # Keys are spread over this many, so that deleted ones need no cleaning up.


class SyncMap(Generic[K, V]):
    """A mapping that is safe without a lock."""

    __slots__ = ("__weakref__", "_entries")

    def __init__(self) -> None:
        # Each method is one atomic call of the dict. A value is boxed to tell who stored it.
        self._entries: dict[K, tuple[V]] = {}

    def __repr__(self) -> str:
        return f"SyncMap({ {key: value for key, (value,) in self._entries.copy().items()}!r})"

    def load(self, key: K, default: V | None = None) -> V | None:
        if gate.on:
            announce(self._entries, key, Effect.GET)
        box = self._entries.get(key)
        if gate.on:
            acquire(self, hash(key) % CHANNELS)
        return box[0] if box else default

    def store(self, key: K, value: V) -> None:
        if gate.on:
            self._before_write(key, Effect.SET)
        self._entries[key] = (value,)

    def load_or_store(self, key: K, value: V) -> tuple[V, bool]:
        """The value now under `key`, and whether it was there already."""
        announce(self._entries, key, Effect.ADD)
        ours = (value,)
        box = self._entries.get(key)
        if not box:
            release(self, hash(key) % CHANNELS)
            box = self._entries.setdefault(key, ours)
        if box is not ours:
            acquire(self, hash(key) % CHANNELS)
        return box[0], box is not ours

    def load_and_delete(self, key: K, default: V | None = None) -> V | None:
        self._before_write(key, Effect.DELETE)
        box = self._entries.pop(key, None)
        acquire(self, hash(key) % CHANNELS)
        return box[0] if box else default

    def delete(self, key: K) -> None:
        self._before_write(key, Effect.DELETE)
        self._entries.pop(key, None)

    def items(self) -> list[tuple[K, V]]:
        """Go's `Range`, as a list."""
        announce(self._entries, None, Effect.READ_ALL)
        entries = self._entries.copy()
        for key in entries if gate.on else ():
            acquire(self, hash(key) % CHANNELS)
        return [(key, value) for key, (value,) in entries.items()]

    def _before_write(self, key: K, effect: Effect) -> None:
        announce(self._entries, key, effect)
        release(self, hash(key) % CHANNELS)

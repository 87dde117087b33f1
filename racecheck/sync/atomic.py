"""Go's `sync/atomic`."""

from __future__ import annotations

from _thread import allocate_lock
from typing import Generic, TypeVar

T = TypeVar("T")


class Atomic(Generic[T]):
    """One value that threads read and replace without a lock."""

    def __init__(self, value: T) -> None:
        self._value = value
        self._mutex = allocate_lock()

    def load(self) -> T:
        return self._value

    def store(self, value: T) -> None:
        self.swap(value)

    def swap(self, value: T) -> T:
        with self._mutex:
            old, self._value = self._value, value
            return old

    def compare_and_swap(self, expected: T, value: T) -> bool:
        with self._mutex:
            if self._value is not expected and self._value != expected:
                return False
            self._value = value
            return True

    def add(self: Atomic[int], amount: int) -> int:
        """Add `amount` and return the new value."""
        with self._mutex:
            self._value += amount
            return self._value

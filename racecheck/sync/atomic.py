"""Go's `sync/atomic`: an operation that sees a write follows it."""

from __future__ import annotations

from _thread import allocate_lock
from collections.abc import Callable
from typing import Generic, TypeVar

from racecheck.shadow import _core
from racecheck.shadow.effects import Effect, Mark

T = TypeVar("T")


class Atomic(Generic[T]):
    """One value that threads read and replace without a lock."""

    def __init__(self, value: T) -> None:
        self._value = value
        self._mutex = allocate_lock()

    def __repr__(self) -> str:
        return f"Atomic({self._value!r})"

    def __reduce__(self) -> tuple[type, tuple[T]]:
        return type(self), (self.load(),)

    def load(self) -> T:
        if not _core.gate.on:
            return self._value
        _core.announce(self, "_value", Effect.READ_ATTRIBUTE)
        value = self._value
        _core.acquire(self)
        return value

    def store(self, value: T) -> None:
        self._update(lambda _: (True, value), reads=False)

    def swap(self, value: T) -> T:
        """Store `value` and return the old one."""
        return self._update(lambda _: (True, value))[0]

    def compare_and_swap(self, expected: T, value: T) -> bool:
        """Store `value` if the present one is, or equals, `expected`."""
        # To an observer, one that fails is a read, so that a loop of them is seen to be a spin.
        if _core.gate.on and _core.announce(self, "_value", Effect.READ_ATTRIBUTE):
            seen = self._value
            if not (seen is expected or seen == expected):
                _core.acquire(self)
                return False
        return self._update(lambda old: (old is expected or bool(old == expected), value))[1]

    def add(self: Atomic[int], amount: int) -> int:
        """Add `amount` and return the new value."""
        return self._update(lambda old: (True, old + amount))[0] + amount

    def _update(self, change: Callable[[T], tuple[bool, T]], reads: bool = True) -> tuple[T, bool]:
        # An observer runs one thread at a time, and the mutex would only give it more choices to try.
        if _core.announce(self, "_value", Effect.WRITE_ATTRIBUTE):
            return self._apply(change, reads)
        with self._mutex:
            return self._apply(change, reads)

    def _apply(self, change: Callable[[T], tuple[bool, T]], reads: bool) -> tuple[T, bool]:
        old = self._value
        if reads:
            _core.acquire(self)
        stores, new = change(old)
        if stores:
            _core.release(self)
            self._value = new
        return old, stores


_core.mark_code(Atomic._update.__code__, Mark.BOOKKEEPING)

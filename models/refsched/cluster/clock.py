"""Time, as a setting."""

from __future__ import annotations

import math
import threading
import time

from racecheck import Atomic


class Clock:
    """Real time, in seconds since the epoch.

    It starts on a whole second, because backoff is counted in whole seconds: so the same run behaves the
    same whenever it starts.
    """

    def __init__(self) -> None:
        self._start = math.floor(time.time())
        self._origin = time.monotonic()

    def now(self) -> float:
        return self._start + (time.monotonic() - self._origin)

    def wait_until(self, condition: threading.Condition, deadline: float) -> None:
        """Like `condition.wait`, which the caller holds: it may return early."""
        condition.wait(max(0.0, deadline - self.now()))


class ManualClock(Clock):
    """Time that passes only by `advance`."""

    def __init__(self, start: float = 0.0) -> None:
        self._now = Atomic(start)
        self._lock = threading.Lock()
        self._sleepers: list[threading.Condition] = []

    def now(self) -> float:
        return self._now.load()

    def wait_until(self, condition: threading.Condition, deadline: float) -> None:
        with self._lock:
            if self.now() >= deadline:
                return
            if condition not in self._sleepers:
                self._sleepers.append(condition)
        condition.wait()

    def advance(self, seconds: float) -> None:
        with self._lock:
            self._now.store(self.now() + seconds)
            sleepers, self._sleepers = self._sleepers, []
        for condition in sleepers:
            with condition:
                condition.notify_all()

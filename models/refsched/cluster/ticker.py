"""Periodic work that sleeps while there is none, so that an idle scheduler has no timer running."""

from __future__ import annotations

import math
from collections.abc import Callable

from refsched.cluster.clock import Clock
from refsched.cluster.mailbox import Mailbox


class Ticker(Mailbox[None]):
    """Once armed, calls `tick` at each multiple of `period`, for as long as it returns True."""

    def __init__(self, name: str, period: float, tick: Callable[[], bool], clock: Clock) -> None:
        super().__init__(name, lambda _: self.arm() if tick() else None, clock)
        self._period = period
        self._start = math.floor(clock.now())

    def arm(self) -> None:
        with self._changed:
            if not self._items:
                periods = math.floor((self._clock.now() - self._start) / self._period)
                self.post(None, self._start + (periods + 1) * self._period)

"""The clock of one schedule."""

from __future__ import annotations

from math import inf

from racecheck.primitives.base import Op
from racecheck.unmocked import keep_builtins

keep_builtins(globals())


TICK, LONGEST_TICK = 1e-6, 0.01
READINGS_BEFORE_HURRYING = 500
_SLACK = 1e-3  # so that a timeout of exactly the whole allowance does not fire early


class ShortSleeps:
    """While all the sleeps fit in the time that may be skipped, any of them can end at any moment.

    Then only a reading of a clock, or a timeout that they bring near, could tell one order from another.
    """

    def __init__(self, allowance: float) -> None:
        self._allowance = allowance
        self._slept = 0.0
        self._shortest_timeout = inf
        self._clock_was_used = False

    def begins(self, op: Op, seconds: float) -> bool:
        """Takes note of a timed wait, and returns whether it is a short sleep."""
        if op.waits_for == "time" and seconds < self._allowance:
            self._slept += seconds
            return True
        self._shortest_timeout = min(self._shortest_timeout, seconds)
        return False

    def uses_clock(self, among_threads: bool = True) -> None:
        self._clock_was_used |= among_threads or self._slept > 0

    @property
    def may_matter(self) -> bool:
        if not self._slept:
            return False
        is_near = self._shortest_timeout <= self._allowance + self._slept
        return self._clock_was_used or is_near or self._slept >= self._allowance


class VirtualClock:
    """`skip` is the time that may pass, in all, while some thread could run."""

    stalled = 0.0
    idle_jumps = 0
    """How often time has moved on because no thread could run."""

    def __init__(self, skip: float, ignores_short_sleeps: bool) -> None:
        self.now = 0.0
        self.skip = self.skip_left = skip - _SLACK
        self.short_sleeps = ShortSleeps(self.skip_left) if ignores_short_sleeps else None

    @property
    def lateness(self) -> float:
        return self.skip - self.skip_left

    def spend(self, seconds: float) -> None:
        self.skip_left -= seconds
        self.stalled += seconds

    def stall(self, seconds: float) -> None:
        self.spend(seconds)
        self.now += seconds

    def is_read(self, among_threads: bool) -> None:
        if self.short_sleeps:
            self.short_sleeps.uses_clock(among_threads)

    def is_near(self, deadline: float) -> bool:
        return deadline < self.now + self.skip_left

    def begin_wait(self, op: Op, seconds: float) -> bool:
        """Returns whether it is a short sleep."""
        return self.short_sleeps is not None and self.short_sleeps.begins(op, seconds)

    def expire(self, deadline: float, skip_from: float, is_short_sleep: bool) -> None:
        if self.short_sleeps and not is_short_sleep:
            self.short_sleeps.uses_clock()
        self.skip_left -= max(0.0, deadline - skip_from)
        self.advance_to(deadline)

    def advance_to(self, deadline: float) -> None:
        self.now = max(self.now, deadline)

    def count_idle_jump(self) -> int:
        self.idle_jumps += 1
        return self.idle_jumps

    def tick(self, readings: int, among_threads: bool) -> bool:
        """For a thread that has read the clock this often in a row. Returns whether time was hurried."""
        self.is_read(among_threads)
        hurry = readings - READINGS_BEFORE_HURRYING
        self.now += min(TICK * hurry, LONGEST_TICK) if hurry > 0 else TICK
        return hurry > 0

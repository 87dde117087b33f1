"""Tells whether a schedule's sleeps were mere pauses, whose order among themselves cannot matter."""

from __future__ import annotations

from math import inf

from racecheck.unmocked import keep_builtins

keep_builtins(globals())


class Naps:
    """While all the sleeps fit in the time that may be skipped, any of them can end at any moment.

    Then only a reading of a clock, or a timeout that they bring near, could tell one order from another.
    """

    def __init__(self, allowance: float) -> None:
        self._allowance = allowance
        self._slept = 0.0
        self._shortest_timeout = inf
        self._clock_was_used = False

    def begins(self, verb: str, seconds: float) -> bool:
        """Takes note of a timed wait, and returns whether it is a nap."""
        if verb == "sleep" and seconds < self._allowance:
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

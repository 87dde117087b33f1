"""Ends a schedule that goes on and on, and tells an endless loop from a test that is merely long."""

from __future__ import annotations

from sys import _getframe
from typing import TYPE_CHECKING

from racecheck.explore import failures
from racecheck.explore.primitives.clocks import cpu_seconds
from racecheck.explore.spinning import local_state
from racecheck.explore.tasks import Task, Wait, never
from racecheck.explore.turns import MOST_IDLE_JUMPS, QUANTUM
from racecheck.unmocked import keep_builtins

if TYPE_CHECKING:
    from racecheck.explore.runtime import Runtime

keep_builtins(globals())

MOST_STEPS = 1_500_000
MOST_SECONDS = 15.0
STEPS_WATCHED = 2_000


class Overrun:
    next_check = QUANTUM
    _began = 0.0
    _watched_from = 0
    _remedy = "a larger budget"

    def __init__(self, seconds: float) -> None:
        self._seconds = min(seconds, MOST_SECONDS)
        self._anchors: dict[Task, object] = {}
        self._looping: set[Task] = set()

    def times_out_in(self, seconds: float) -> None:
        """Leave time to run the test on real threads instead."""
        if seconds / 3 < self._seconds:
            self._seconds, self._remedy = max(round(seconds / 3, 2), 0.01), "a longer timeout"

    def check(self, runtime: Runtime, task: Task) -> None:
        index = len(runtime.trace)
        self.next_check = index + QUANTUM
        self._began = self._began or cpu_seconds()
        if self._watched_from:
            self._watch(runtime, task, index)
        elif runtime.main.wait and runtime.main.wait.verb == "drain":
            only_daemons = all(each.daemon or each.wait for each in runtime.live)
            if index - runtime.idle_mark >= (QUANTUM if only_daemons else MOST_STEPS):
                runtime.cut_off("a thread was still running long after the test had returned")
        elif index >= MOST_STEPS or cpu_seconds() - self._began >= self._seconds:
            self._watched_from = self.next_check = index

    def _watch(self, runtime: Runtime, task: Task, index: int) -> None:
        """If each running thread comes back to the same local values, none is working through anything."""
        self.next_check = index + 1
        state = (task.place, local_state(_getframe()))
        if task not in self._anchors:
            self._anchors[task] = state
        elif self._anchors[task] == state:
            self._looping.add(task)
        if index - self._watched_from < STEPS_WATCHED:
            return
        is_looping = self._looping == self._anchors.keys()
        long_enough = index >= MOST_STEPS or runtime.idle_jumps >= MOST_IDLE_JUMPS
        is_early = self._seconds < MOST_SECONDS and index < MOST_STEPS
        if is_looping and is_early:
            # It might never end on real threads either, so it gets the time that a verdict needs.
            self._seconds, self._watched_from, self._anchors, self._looping = MOST_SECONDS, 0, {}, set()
            return
        runtime.closing = True
        if long_enough and is_looping:
            for each in self._looping:
                each.wait = Wait("loop", None, never)
            runtime.stuck(failures.stuck(runtime, "livelock"))
        else:
            runtime.escape = f"it is too long to control: it had not ended after {index:,} steps"
            if is_early:
                runtime.escape += f" and {self._seconds:g} s ({self._remedy} allows up to {MOST_SECONDS:g})"

"""The interface of a strategy, and the one that never departs from the default."""

from __future__ import annotations

import sys
from collections.abc import Container
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from racecheck.explore.runtime import Runtime
    from racecheck.explore.tasks import Task

NEVER = sys.maxsize


class Strategy:
    """Chooses the next task. The runtime owns blocking, waking and time.

    `choose` is called when the running task blocks, yields or ends, before a step at one of the places in
    `stops`, and before any step once the trace is `next_stop` long. Both may change in `begin` and `choose`.
    """

    name = "default"
    stops: Container[int] = frozenset()
    next_stop = NEVER
    ignores_naps = False
    """Sleeps are to be recorded as touching no clock. `Runtime.naps` then tells whether that was right."""
    finished = False
    """It has no more schedules to offer."""
    complete = False
    """It finished, and covered every distinct schedule."""

    def begin(self) -> None:
        """A schedule is about to run."""

    def choose(self, runtime: Runtime, candidates: list[Task], default: Task) -> Task:
        return default

    def end(self, runtime: Runtime) -> None:
        """The schedule has run and passed."""

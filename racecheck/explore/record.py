"""What a schedule tells as it runs, and what it leaves behind for strategies and reports."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

from racecheck.explore.events import SYNC, WRITE, Event
from racecheck.explore.tasks import Failure, Task
from racecheck.unmocked import keep_builtins

if TYPE_CHECKING:
    from racecheck.shadow import _core

keep_builtins(globals())


class Listener(Protocol):
    """Sees a schedule as it runs. Steps are reported just before they take effect."""

    def access(self, task: Task, site: _core.Site | None, target: Any, key: Any, effect: int) -> None: ...
    def sync(self, task: Task, verb: str, target: Any, succeeded: bool) -> None: ...
    def switch(self, task: Task, chosen: Task, default: Task) -> None: ...


class Record:
    # How it ended: at most one of these is set.
    failure: Failure | None = None
    escape: str | None = None
    interrupt: BaseException | None = None

    killed = 0
    """How many threads had to be unwound."""
    length = 0
    """How many steps it had taken when it began to close."""
    blocked_on_stranger = False
    uncontrolled = False
    """The test went on to its end on real threads."""
    outside_call: str | None = None

    def __init__(self) -> None:
        self.trace: list[Event] = []
        self.causes: dict[int, int] = {}
        """For a step that another thread's step made possible, the index of that one."""
        self.unfinished: list[Event] = []
        """The steps that threads were blocked on when the schedule ended."""
        self.deviations: list[tuple[int, Task, int, Task, bool]] = []
        """Each choice against the default: (index, task, its place, chosen, whether it preempted)."""
        self.limits: list[str] = []

    def limit(self, reason: str) -> None:
        """Record why a search that includes this schedule cannot be exhaustive."""
        if reason not in self.limits:
            self.limits.append(reason)

    def wrote_since(self, index: int) -> bool:
        return any(event[4] & (WRITE | SYNC) == WRITE for event in self.trace[index:])

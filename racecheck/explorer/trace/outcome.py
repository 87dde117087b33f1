"""How a schedule went, for strategies and reports."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from racecheck.explorer.trace.events import Event
from racecheck.explorer.trace.timeline import Draw, Timeline
from racecheck.findings.model import Access, Kind
from racecheck.primitives.base import SYNC, WRITE, Op
from racecheck.unmocked import keep_builtins

keep_builtins(globals())


class Blocked(NamedTuple):
    """A thread that could not go on."""

    op: Op
    sentence: str
    access: Access
    doing: str = ""


@dataclass
class Failure:
    """Why a schedule failed. Two failures with one `signature` are taken for the same bug."""

    kind: Kind
    location: str
    message: str
    signature: tuple[object, ...]
    accesses: tuple[Access, ...] = ()
    exception: BaseException | None = field(default=None, repr=False)
    in_cleanup: bool = False
    blocked: tuple[Blocked, ...] = ()
    on_uncontrolled_lock: bool = False
    """Some thread waits for a lock that was taken outside the schedule."""
    thread: int = -1
    """The id of the one that raised."""
    task_wakes: tuple[EarlyWake, ...] = ()


def is_verdict(error: BaseException | None) -> bool:
    """Whether it is how a test says that it has failed."""
    return isinstance(error, (AssertionError, TimeoutError)) or not isinstance(error, Exception)


Impatience = Literal["early", "late", "ends", "clock"]
"""A test looked too early or too late, a sleep that it meant to cancel ended, or it measured a stall."""


class EarlyWake(NamedTuple):
    """A sleep or timeout that ended while the threads that are `ready` could have gone first."""

    thread: int
    since: int
    position: int
    seconds: float
    is_sleep: bool
    ready: tuple[str, ...]
    access: Access
    draws: tuple[tuple[Draw, int], ...] = ()
    """For an asyncio task, whose lane is then `thread`: what makes a replay more patient."""
    fault: Impatience = "early"

    @property
    def location(self) -> str:
        return self.access.location


class Blame(NamedTuple):
    """What the asyncio tasks have to do with an exception."""

    name: str
    wakes: list[EarlyWake]
    before_guard: tuple[Blocked, ...]


COLLECT = 1 << 20
"""In the place of a thread's number: the garbage collector runs. Above it, the rest is a drawn value."""


class Deviation(NamedTuple):
    """A choice against the default. Threads go by their numbers, and `thread_id` is that of the trace."""

    position: int
    thread_id: int
    thread: int
    point: int
    to: int
    preempts: bool
    visits: int = 0
    """For a drawn value, which has no step to be counted by."""


class Outcome:
    # How it ended: at most one of these is set.
    failure: Failure | None = None
    fallback: str | None = None
    """Why the test needs real threads."""
    interrupt: BaseException | None = None

    only_run: str | None = None
    """Why this run, though it was whole, must be the last."""

    has_finalizers = False
    hid_steps = 0
    has_gaps = False
    """Some of the hidden steps conflict, or later schedules will hide other steps than this one."""

    def __init__(self, exposed: set[int]) -> None:
        self.closing = False
        """It is over, and its threads are being unwound."""
        self.trace: list[Event] = []
        self.causes: dict[int, int] = {}
        """For a step that another thread's step made possible, the index of that one."""
        self.unfinished: list[Event] = []
        """The steps that threads were blocked on when the schedule ended."""
        self.deviations: list[Deviation] = []
        self.timeline = Timeline()
        self.fired_timers: set[Draw] = set()
        self.lanes: list[tuple[int, int, int]] = []
        """From each position on, a thread's steps are those of this asyncio task, or its own again."""
        self.warnings: list[Failure] = []
        self.early_wakes: list[EarlyWake] = []
        self.guarded_writes: list[tuple[int, int]] = []
        """The thread and position of each change under a lock that took no step."""
        self.cache_callers: set[int] = set()
        """The ids of the frames whose call of an `lru_cache` is a step."""
        self.limits: list[str] = []
        self.varies: dict[str, None] = {}
        """What it used that may differ from run to run."""
        self.exposed = exposed
        """Scheduling points, of the whole search, at which a switch may matter though no steps conflict."""

    def incomplete(self, reason: str) -> None:
        """Record why a search that includes this schedule cannot be exhaustive."""
        if reason not in self.limits:
            self.limits.append(reason)

    def has_gaps_in_trace(self) -> None:
        self.has_gaps = True

    def cannot_be_repeated(self, reason: str) -> None:
        self.only_run = reason

    def leaves_finalizers(self) -> None:
        self.has_finalizers = True
        self.incomplete(
            "garbage with finalizers was left in cycles, and when it is collected is only sampled"
        )

    def close(self) -> None:
        self.closing = True

    def cut_off(self, reason: str) -> None:
        self.incomplete(reason)
        self.close()

    def fail(self, failure: Failure | None) -> None:
        self.failure = failure

    def fall_back(self, reason: str | None) -> None:
        self.failure, self.fallback = None, reason

    def interrupted(self, error: BaseException) -> None:
        self.interrupt = error

    def warn(self, failure: Failure) -> None:
        self.warnings.append(failure)

    def by_lane(self) -> list[Event]:
        """The trace with each asyncio task as a thread of its own."""
        if not self.lanes:
            return self.trace
        changes, lanes, trace = iter(self.lanes), dict[int, int](), []
        change = next(changes, None)
        for index, (thread, *rest) in enumerate(self.trace):
            while change and change[0] <= index:
                lanes[change[1]], change = change[2], next(changes, None)
            trace.append((lanes.get(thread, thread), *rest))
        return trace  # type: ignore[return-value]

    def wrote_since(self, index: int) -> bool:
        return any(event[4] & (WRITE | SYNC) == WRITE for event in self.trace[index:])

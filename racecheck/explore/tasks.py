"""A controlled thread, what it can wait for, and how a schedule can end."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from types import FrameType
from typing import TYPE_CHECKING, Any

from greenlet import greenlet

from racecheck.explore.events import BEGIN
from racecheck.findings.model import Access, Kind

if TYPE_CHECKING:
    from racecheck.shadow import _core

# How much the runtime controls just now.
OFF = 0
DORMANT = 1  # the test has started no thread yet and may never: it blocks and sleeps for real
SOLO = 2  # time is virtual, but there is one thread, so nothing to choose or record
CONCURRENT = 3

FIRST_SPIN_CHECK = 16


class Abort(BaseException):
    """Unwinds a thread whose schedule is over."""


class AbortCleanup(Exception):
    """The same inside cleanup code, where one finalizer must not stop the others."""


class Wait:
    """What a task is blocked on: it can go on once `ready(target)`, or at `deadline`."""

    __slots__ = ("deadline", "ready", "since", "target", "verb")

    def __init__(
        self, verb: str, target: Any, ready: Callable[[Any], object], deadline: float = inf, since: int = 0
    ) -> None:
        self.verb = verb
        self.target = target
        self.ready = ready
        self.deadline = deadline
        self.since = since


def never(_: object) -> bool:
    return False


class Task:
    """One controlled thread."""

    # The step that it is about to take.
    place = BEGIN
    touches = 0
    wait: Wait | None = None
    yielding = False
    at_checkpoint: str | None = None

    checkpoint: str | None = None
    """The last one that it came to."""
    done = False
    joined = False
    daemon = False
    children = 0
    aborts = 0
    late_wakes = 0
    thread: threading.Thread | None = None
    starter: Task | None = None
    last_name = ""
    locals: object = None
    shadow: _core.Thread | None = None
    runner: greenlet

    # For `spinning`: steps since its last write, when to look closer, and the lap being watched.
    quiet = 0
    spin_check = FIRST_SPIN_CHECK
    anchor = -1
    anchor_index = 0
    anchor_state: object = None
    stalls = 0
    clock_readings = 0

    inside: object = None
    """The list that it has just begun to sort, or the generator that it has just resumed."""
    spin_check_outside = FIRST_SPIN_CHECK

    def __init__(self, id: int, number: int, ident: int) -> None:
        self.id = id
        """The same in every schedule of a search, whichever thread was started first."""
        self.number = number
        """Its position in the order of starting; the test itself is 0."""
        self.ident = ident

    @property
    def name(self) -> str:
        return self.thread.name if self.thread else self.last_name or f"thread {self.number}"

    def go_inside(self, target: object) -> None:
        """Its next step is then looked at closely, at no cost to all the others."""
        self.spin_check_outside = self.spin_check or self.spin_check_outside
        self.inside, self.spin_check = target, 0

    def frame(self, running: FrameType) -> FrameType | None:
        """Its innermost frame, which is `running` unless it is paused."""
        return self.runner.gr_frame or (running if self.runner else None)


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

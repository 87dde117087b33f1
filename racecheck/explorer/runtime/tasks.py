"""A controlled thread, and what it can wait for."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from math import inf
from types import FrameType
from typing import Any, NamedTuple

from greenlet import getcurrent, greenlet

from racecheck.explorer.runtime.spin_loops import SpinDetector
from racecheck.explorer.trace.events import BEGIN
from racecheck.primitives.base import Op, Region
from racecheck.shadow import _core

_hooks = vars(threading)

# The steps that belong to no primitive.
START = Op("start")
STARTED = Op("started", "starts {}", always_shown=True)
BEGINS = Op("begin")
ENDS = Op("end", "ends", always_shown=True)
READ_CLOCK = Op("clock")
YIELD = Op("yield", "yields")
COLLECT = Op("collect", "runs the garbage collector", always_shown=True)
TELL = Op("tell", always_shown=True)
LEND = Op("lend")
CHECKPOINT = Op("checkpoint", "reaches {}", always_shown=True)
SPIN = Op("spin", "spins again", blocked="spins on a value that no thread changes", paused="is spinning")
LOOP = Op("loop", blocked="goes round one loop without end")
DRAIN = Op("drain", paused="has returned")
"""The test has returned, and its other threads go on."""


def switch(runner: greenlet, *args: object) -> None:
    """Greenlets share their OS thread's trace and profile functions, where threads each have their own."""
    trace = sys.gettrace()
    if trace is None and _hooks["_trace_hook"] is None and _hooks["_profile_hook"] is None:
        runner.switch(*args)
        return
    profile, swaps_profile = sys.getprofile(), _hooks["_profile_hook"] is not None
    sys.settrace(None)
    if swaps_profile:
        sys.setprofile(None)
    runner.switch(*args)
    sys.settrace(trace)
    if swaps_profile:
        sys.setprofile(profile)


def set_hooks(is_starting: bool) -> None:
    """As `threading` does for each of its threads. They end with the thread."""
    if (trace := _hooks["_trace_hook"]) is not None or sys.gettrace() is not None:
        sys.settrace(trace if is_starting else None)
    if (profile := _hooks["_profile_hook"]) is not None:
        sys.setprofile(profile if is_starting else None)


class Told(NamedTuple):
    """A row of a report that is no step, or the reason for the next row."""

    text: str
    frame: FrameType | None
    is_reason: bool


class Wait:
    """What a task is blocked on: it can go on once `ready(target)`, or at `deadline`."""

    __slots__ = ("deadline", "op", "ready", "region", "since", "target")

    def __init__(
        self,
        op: Op,
        target: Any,
        ready: Callable[[Any], object],
        deadline: float = inf,
        since: int = 0,
        region: Region | None = None,
    ) -> None:
        self.op = op
        self.target = target
        self.ready = ready
        self.deadline = deadline
        self.since = since
        self.region = region


class Task:
    """One controlled thread."""

    __slots__ = ("__dict__", "id", "last_wait", "point", "spin", "touches")  # for shadow/c/steps.c
    children = 0
    timeouts = late_wakes = 0
    sliced_at = -1
    """The index in the trace at which it last used up a time slice."""
    locals: object = None
    loop_state: object = None
    loop: object = None
    """The event loop whose selector it is in."""
    lane_name = ""
    """For reports, the name of the asyncio task that it is running."""
    shadow: _core.Thread | None = None
    runner: greenlet

    def __init__(
        self, id: int, number: int, ident: int, thread: threading.Thread | None, starter: Task | None = None
    ) -> None:
        self.id = id
        """The same in every schedule of a search, whichever thread was started first."""
        self.point, self.touches = BEGIN, 0
        """The step that it is about to take."""
        self.wait: Wait | None = None
        self.last_wait: Op | None = None
        self.yielding = self.done = False
        self.lane = id
        self.number = number
        """Its position in the order of starting; the test itself is 0."""
        self.ident = ident
        self.thread = thread
        self.starter = starter
        self.daemon = starter is not None and (thread is None or thread.daemon)
        self.spin = SpinDetector()
        self._name = f"thread {number}"

    @property
    def name(self) -> str:
        return self.thread.name if self.thread else self._name

    @property
    def shown_name(self) -> str:
        return self.lane_name or self.name

    def pause_for(self, other: Task) -> None:
        """The program may be in a greenlet of its own, as SQLAlchemy's asyncio layer is."""
        outermost, self.runner = self.runner, getcurrent()
        try:
            switch(other.runner)
        finally:
            self.runner = outermost

    def waits_in(self, op: Op) -> bool:
        return self.wait is not None and self.wait.op is op

    def can_run(self, now: float) -> bool:
        wait = self.wait
        return wait is None or bool(wait.ready(wait.target)) or wait.deadline <= now

    def end(self) -> None:
        # The program may look at when its thread objects die.
        self.done, self.point, self._name, self.thread = True, 0, self.name, None

    def frame(self, running: FrameType) -> FrameType | None:
        """Its innermost frame, which is `running` unless it is paused."""
        return self.runner.gr_frame or (running if self.runner else None)

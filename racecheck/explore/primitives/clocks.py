"""Virtual time: `sleep` and the clocks."""

from __future__ import annotations

import datetime
import time
from functools import partial
from sys import _getframe
from typing import TYPE_CHECKING, Any

from racecheck.explore.events import SYNC
from racecheck.explore.primitives.hooks import Function, Hooks, active
from racecheck.explore.tasks import SOLO, never
from racecheck.unmocked import keep_builtins

if TYPE_CHECKING:
    from racecheck.explore.runtime import Runtime

keep_builtins(globals())

TICK = 1e-6
READINGS_BEFORE_HURRYING = 500
LONGEST_TICK = 0.01


def install(hooks: Hooks) -> None:
    hooks.builtin(time, "sleep", SOLO, _sleep)
    for clock in ("time", "monotonic", "perf_counter"):
        hooks.builtin(time, clock, SOLO, partial(_clock, clock, 1))
        hooks.builtin(time, f"{clock}_ns", SOLO, partial(_clock, clock, 10**9))
    hooks.builtin(datetime.datetime, "now", SOLO, _now)


def _sleep(real: Function) -> Function:
    def sleep(seconds: Any) -> None:
        if not isinstance(seconds, int | float) or not seconds >= 0:
            real(seconds)
        elif seconds:
            active.runtime.wait("sleep", None, SYNC, _getframe(1), never, seconds)
        else:
            active.runtime.give_way("yield", _getframe(1))

    return sleep


def _elapsed(runtime: Runtime) -> float:
    """Each reading is later than the last, and a loop that only watches the clock hurries it."""
    runtime.read_clock()
    task = runtime.current
    task.clock_readings += 1
    task.quiet, task.anchor = 0, -1
    hurry = task.clock_readings - READINGS_BEFORE_HURRYING
    if hurry > 0:
        runtime.limit("a loop watched the clock, which was hurried for it")
        runtime.next_stop, task.yielding = 0, True
    runtime.now += min(TICK * hurry, LONGEST_TICK) if hurry > 0 else TICK
    return runtime.now


def _clock(name: str, per_second: int, real: Function) -> Function:
    def clock() -> float:
        runtime = active.runtime
        if name not in runtime.clock_origins:
            runtime.clock_origins[name] = real() / per_second
        seconds = runtime.clock_origins[name] + _elapsed(runtime)
        return seconds if per_second == 1 else int(seconds * per_second)

    return clock


def _now(real: Function) -> Function:
    return lambda cls, tz=None: cls.fromtimestamp(_wall_clock(), tz)


_wall_clock = time.time

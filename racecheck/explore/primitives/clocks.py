"""Virtual time: `sleep` and the clocks."""

from __future__ import annotations

import datetime
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.machinery import BuiltinImporter, ModuleSpec
from importlib.util import module_from_spec
from sys import _getframe
from typing import TYPE_CHECKING, Any

from racecheck.explore.events import SYNC
from racecheck.explore.primitives.hooks import Function, Hooks, active
from racecheck.explore.tasks import CONCURRENT, SOLO, never
from racecheck.unmocked import keep_builtins

if TYPE_CHECKING:
    from racecheck.explore.runtime import Runtime

keep_builtins(globals())

TICK = 1e-6
READINGS_BEFORE_HURRYING = 500
LONGEST_TICK = 0.01

# A private copy, which mocks and freezegun do not reach. It shares its C functions with the real module.
_time: Any = module_from_spec(ModuleSpec("time", BuiltinImporter))  # type: ignore[arg-type]
BuiltinImporter.exec_module(_time)
real_seconds: Callable[[], float] = _time.monotonic
cpu_seconds: Callable[[], float] = _time.process_time
# In a list for the same reason. freezegun's class is a subclass of the real one.
_DATETIME = [each for each in getattr(datetime.datetime, "__mro__", ()) if each.__name__ == "datetime"]


def install(hooks: Hooks) -> None:
    hooks.builtin(_time, "sleep", SOLO, _sleep)
    for clock in ("time", "monotonic", "perf_counter"):
        hooks.builtin(_time, clock, SOLO, partial(_clock, clock, 1))
        hooks.builtin(_time, f"{clock}_ns", SOLO, partial(_clock, clock, 10**9))
    for kind in _DATETIME:
        hooks.builtin(kind, "now", SOLO, _now)


@contextmanager
def beneath_time_machine() -> Iterator[None]:
    """time-machine replaces the same C functions, and its journey may begin or end outside our search."""
    patcher: Any = sys.modules.get("_time_machine")
    hatch = getattr(sys.modules.get("time_machine"), "escape_hatch", None)
    travels = hatch and hasattr(patcher, "unpatch") and hatch.is_travelling()
    if travels:
        patcher.unpatch()
    try:
        yield
    finally:
        if travels:
            patcher.patch()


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
    if runtime.naps:
        runtime.naps.uses_clock(runtime.level == CONCURRENT)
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
    return lambda cls, tz=None: cls.fromtimestamp(_time.time(), tz)

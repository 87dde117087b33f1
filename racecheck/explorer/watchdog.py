"""Breaks into a schedule that is stuck outside our control, and carries signals out of one."""

from __future__ import annotations

import _thread
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

from racecheck.explorer.runtime.execution import Execution
from racecheck.primitives.base import CONCURRENT, OFF, is_paused, pause, resume
from racecheck.primitives.clocks import cpu_seconds
from racecheck.shadow import _native
from racecheck.stacks import is_ours, outwards, position
from racecheck.unmocked import keep_builtins

keep_builtins(globals())

PERIOD = 0.25
SECONDS_BLOCKED = 2.0
SECONDS_COMPUTING = 20.0
IDLE_SHARE = 0.02
_WAKE = getattr(signal, "SIGURG", None)
_INTERRUPTS = [getattr(signal, name) for name in ("SIGINT", "SIGALRM") if hasattr(signal, name)]


class Watchdog:
    """Signals reach only the main thread, so elsewhere this does nothing."""

    def __init__(self, running: Callable[[], Execution | None], schedules: Callable[[], int]) -> None:
        self.threads = 0
        self.interrupt: BaseException | None = None
        self._execution, self._schedules = running, schedules
        self._handlers: list[tuple[int, Any, Any]] = []
        self._running = _thread.allocate_lock()
        self._verdict: tuple[object, str] | None = None

    def start(self) -> None:
        # Among threads this look is a step, at which stored tokens switch.
        if self._running.locked() or threading.current_thread() is not threading.main_thread():
            return
        pause()
        self._running.acquire()
        for number in _INTERRUPTS:
            if callable(handler := signal.getsignal(number)):
                self._handle(number, partial(self._interrupt, handler))
        if _WAKE and signal.getsignal(_WAKE) is not None:
            self._handle(_WAKE, self._break_in)
            # `threading` does not list a bare thread, so the test cannot see this one.
            _thread.start_new_thread(self._watch, (threading.get_ident(), started := threading.Event()))
            started.wait()
            self.threads = 1
        resume()

    def stop(self) -> None:
        with suppress(RuntimeError):
            self._running.release()
        while self._handlers:
            number, ours, before = self._handlers.pop()
            if signal.getsignal(number) is ours:
                signal.signal(number, before)

    def _handle(self, number: int, handler: Callable[..., None]) -> None:
        self._handlers.append((number, handler, signal.signal(number, handler)))

    def _interrupt(self, handler: Callable[..., object], number: int, frame: FrameType | None) -> None:
        """What Ctrl-C or pytest-timeout raises must not be swallowed by whichever thread is running."""
        level = _native.set_level(OFF)
        try:
            handler(number, frame)
        except BaseException as error:
            again, self.interrupt = self.interrupt, error
            if execution := self._execution():
                execution.schedule.interrupted(error)
                execution.dispatcher.stop_after(0)
            if again or not (frame and is_ours(frame)):
                raise
        finally:
            _native.set_level(level)

    def _progress(self) -> object:
        now = self._execution()
        return now and (self._schedules(), len(now.schedule.trace), now.level, now.schedule.clock.now)

    def _watch(self, main: int, started: threading.Event) -> None:
        started.set()
        seen, quiet, began = None, 0.0, cpu_seconds()
        while _WAKE and not self._running.acquire(timeout=PERIOD):
            execution, progress = self._execution(), self._progress()
            if progress != seen or not execution:
                seen, quiet, began = progress, 0.0, cpu_seconds()
                continue
            quiet += PERIOD
            computed = cpu_seconds() - began
            if quiet >= SECONDS_BLOCKED and computed < IDLE_SHARE * quiet:
                self._verdict = (progress, "blocks in a call outside our control")
            elif computed >= SECONDS_COMPUTING and (execution.level == CONCURRENT or execution.closing):
                self._verdict = (progress, "loops in code that is not instrumented")
            else:
                continue
            seen = None
            signal.pthread_kill(main, _WAKE)

    def _break_in(self, number: int, frame: FrameType | None) -> None:
        execution, verdict = self._execution(), self._verdict
        debugging = any(each.f_globals.get("__name__") == "bdb" for each in outwards(frame))
        in_the_test = (_native.level() or is_paused()) and not debugging
        if execution and verdict and verdict[0] == self._progress() and in_the_test:
            execution.abandon(f"{execution.current.name} {verdict[1]}, at {position(frame)}")

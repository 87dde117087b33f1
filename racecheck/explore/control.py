"""Puts the process under control for a series of schedules, and resets it between them."""

from __future__ import annotations

import _thread
import gc
import itertools
import random
import subprocess  # noqa: F401  # so that its C half is there to intercept
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from math import inf
from types import TracebackType
from typing import Any, ClassVar, Self

from racecheck.errors import UsageError
from racecheck.explore import _native
from racecheck.explore.journal import Journal
from racecheck.explore.primitives import (
    clocks,
    delegates,
    futures,
    locks,
    outside,
    pools,
    queues,
    signals,
    threads,
)
from racecheck.explore.primitives.hooks import Hooks, active
from racecheck.explore.record import Listener
from racecheck.explore.runtime import Runtime
from racecheck.explore.strategies.base import Strategy
from racecheck.explore.tasks import OFF, Abort
from racecheck.explore.unseen import CallWatch, Unseen
from racecheck.explore.watchdog import Watchdog
from racecheck.shadow import _core
from racecheck.unmocked import keep_builtins

keep_builtins(globals())

DEFAULT_SKIP = 1.0
_NAMERS: tuple[Any, ...] = (ThreadPoolExecutor, threading)  # They number what they make, from 0 and from 1.


class Control:
    """A context manager. Inside it, `run` runs one schedule; outside a schedule nothing is controlled.

    With `reset`, what a schedule wrote to older objects is undone before the next begins. `skip` is the
    time that one schedule may skip while a thread could still run. `interrupts` end a search rather
    than fail a schedule. With `whole_signals`, semaphores and events have steps of their own.
    """

    current: ClassVar[Control | None] = None

    def __init__(
        self,
        *,
        reset: bool = True,
        skip: float = DEFAULT_SKIP,
        seed: int = 0,
        interrupts: tuple[type[BaseException], ...] = (),
        whole_signals: bool = False,
    ) -> None:
        self.reset = reset
        self.skip = skip
        self.seed = seed
        self.interrupts: tuple[type[BaseException], ...] = (KeyboardInterrupt, *interrupts)
        self.whole_signals, self.used_signals = whole_signals, False
        self.patience_seconds = inf
        """The CPU time after which a schedule that is getting somewhere is too long to control."""
        self.exposed: set[int] = set()
        """Places at which a switch may matter, though no steps conflict there."""
        self.journal = Journal()
        self.call_watch = CallWatch(self.journal.cached_codes)
        self.task_ids: dict[tuple[int, int], int] = {}
        self.runtime: Runtime | None = None
        self.interrupt: BaseException | None = None
        self.schedules = 0
        self.random_state: tuple[Any, ...] | None = None
        self.excepthook = threading.excepthook
        self._hooks = Hooks()
        self.watchdog = Watchdog(self)
        self._name_counters = [vars(owner)["_counter"] for owner in _NAMERS]
        self._left_threads = self._first_left_threads = False
        self._outer: Control | None = None

    def __enter__(self) -> Self:
        outer = Control.current
        if outer and outer.runtime and _native.level():
            outer.runtime.leaves_control("it runs a search of its own")
            outer.runtime.let_go()
        if outer and outer.runtime and not (outer.runtime.uncontrolled and _native.on_owner()):
            raise UsageError("a search cannot start while a schedule of another search is running")
        self._outer, Control.current = outer, self
        _native.claim()
        try:
            if not outer:
                with clocks.beneath_time_machine():
                    for primitive in (locks, queues, threads, futures, pools, delegates, clocks, outside):
                        primitive.install(self._hooks)
                if self.whole_signals:
                    signals.install(self._hooks)
            _native.track_ages(self.reset)
        except BaseException:
            self.__exit__(None, None, None)
            raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if self.runtime:
                self.runtime.leave(Abort())
                self._close(self.runtime)
            # The last schedule's writes stay, as one plain run's would, unless they tell of dead threads.
            if self._left_threads:
                self.journal.restore()
        finally:
            _core.observe(None)
            _native.track_ages(False)
            self.call_watch.stop()
            self.watchdog.stop()
            with clocks.beneath_time_machine():
                self._hooks.remove()
            if self.random_state:
                random.setstate(self.random_state)
            for owner, counter in zip(_NAMERS, self._name_counters, strict=True):
                owner._counter = counter
            Control.current = self._outer
        if self.interrupt and error is None:
            raise self.interrupt

    def run(
        self,
        body: Callable[[], object],
        strategy: Strategy,
        listener: Listener | None = None,
        cleanup: Callable[[], object] | None = None,
    ) -> Runtime:
        runtime = self.begin(strategy, listener)
        runtime.call(body)
        return self.end(runtime, cleanup)

    def begin(
        self, strategy: Strategy, listener: Listener | None = None, dormant: bool = False, wary: bool = False
    ) -> Runtime:
        """Start a schedule, whose parts then run through `Runtime.call`. `end` must follow.

        A `wary` one looks out for races in code that takes no steps, and names them among its limits.
        """
        if self.interrupt:
            raise self.interrupt
        self.restore()
        if not dormant:
            self.threads_begin()
        self.schedules += 1
        self.excepthook = threading.excepthook
        for first, owner in enumerate(_NAMERS):
            owner._counter = itertools.count(first).__next__
        self.runtime = active.runtime = Runtime(self, strategy, dormant, listener)
        if wary:
            self.runtime.unseen = Unseen(self.runtime)
        return self.runtime

    def end(self, runtime: Runtime, cleanup: Callable[[], object] | None = None) -> Runtime:
        if cleanup:
            runtime.call(cleanup, cleanup=True)
        self._close(runtime)
        if interrupt := runtime.interrupt or self.interrupt:
            raise interrupt
        if runtime.failure and not runtime.escape and (helper := self._outside_help(runtime)):
            runtime.failure, runtime.escape = None, f"it depends on {helper}, older than the test"
        elif _native.last_stranger() and (names := older_threads()):
            runtime.limit(f"threads older than the test ran uncontrolled: {', '.join(names)}")
        if self.journal.used_up:
            runtime.limit(
                f"it advances {self.journal.used_up}, which is older than the test and is not reset"
            )
        unseen, runtime.unseen = runtime.unseen, None
        if unseen and not (runtime.failure or runtime.escape):
            unseen.judge()
        return runtime

    def _close(self, runtime: Runtime) -> None:
        runtime.finish()
        self.call_watch.end()
        _native.set_level(OFF)
        _core.observe(None)
        self._left_threads = runtime.killed > 0
        self._first_left_threads |= self._left_threads and self.schedules == 1
        self.runtime = None

    def restore(self) -> None:
        """Undo the last schedule."""
        if self.journal:
            # Its garbage goes first, since a finalizer may still write to what is about to be restored.
            gc.collect(0)
        self.journal.restore()
        self._left_threads = False

    def give_up_on_reset(self) -> None:
        """Something that cannot be put back, such as a used-up iterator, no longer fits what was."""
        self.restore()
        if not self._first_left_threads:
            self.journal.return_to_first_outcome()

    def threads_begin(self) -> None:
        """Do what only a test with threads should pay for."""
        if self.reset:
            self.journal.find_caches()
        if not self._outer or self._outer.runtime:
            self.watchdog.start()

    def uses_old_channel(self, runtime: Runtime, channel: str) -> bool:
        """An old thread may be at the other end of an old queue or event. Returns whether there is one."""
        names = older_threads()
        if names and not runtime.closing:
            runtime.leaves_control(f"it uses {channel}, perhaps with {', '.join(names)}, older than the test")
        return bool(names)

    @staticmethod
    def _outside_help(runtime: Runtime) -> str:
        """The older threads that might have saved a failed schedule, had it waited for them."""
        names = older_threads()
        return ", ".join(names) if names and (_native.last_stranger() or runtime.blocked_on_stranger) else ""


def older_threads() -> list[str]:
    """The names of the real threads besides this one, less those of the test runner."""
    running: dict[int, threading.Thread] = vars(threading)["_active"].copy()
    here = _thread.get_ident() if not _native.level() else active.runtime.main.ident
    real = sys._current_frames()
    return sorted(
        thread.name
        for ident, thread in running.items()
        if ident in real
        and ident != here
        and thread is not threading.main_thread()
        and not thread.name.startswith(("pytest_timeout", "Dummy-"))
    )

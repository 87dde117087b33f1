"""Puts the process under control for a series of schedules, and resets it between them."""

from __future__ import annotations

import gc
from collections.abc import Callable
from functools import cache, partial
from types import TracebackType
from typing import ClassVar, Self

from racecheck import primitives
from racecheck.dependencies.interpreter import FREE_THREADED
from racecheck.errors import UsageError
from racecheck.explorer.reset.undo_log import UndoLog
from racecheck.explorer.runtime.access_filter import AccessFilter
from racecheck.explorer.runtime.collector import runs_instrumented_code, silence
from racecheck.explorer.runtime.execution import Execution, Shared
from racecheck.explorer.runtime.schedule import Schedule
from racecheck.explorer.runtime.strategy import Listener, Strategy
from racecheck.explorer.trace.numbering import UNCHANGING_C_TYPES
from racecheck.explorer.uninstrumented.footprints import Footprints
from racecheck.explorer.uninstrumented.sharing import CallWatch
from racecheck.explorer.watchdog import Watchdog
from racecheck.patching import Layer, Patcher
from racecheck.primitives import older_threads
from racecheck.primitives.base import DORMANT, OFF, Abort, Ending, active, after_reset, before_schedule
from racecheck.primitives.clocks import beneath_time_machine
from racecheck.shadow import _core, _native
from racecheck.unmocked import keep_builtins

keep_builtins(globals())

DEFAULT_SKIP = 1.0
SHORTEST_WAIT = 1e-3


@cache
def _footprints() -> Footprints:
    """New caches would make each search look through the heap for those of the program."""
    return Footprints(primitives.modelled_types())


class Session:
    """A context manager. Inside it, `run` runs one schedule; outside a schedule nothing is controlled.

    With `reset`, what a schedule wrote to pre-existing objects is undone before the next begins. `skip` is
    the time that one schedule may skip while a thread could still run. `interrupts` end a search rather
    than fail a schedule. `inner_locks` is for stored schedules that count the steps inside events and
    semaphores. Without `follows_calls`, the steps are those of the first release, which is faster. With
    `latency`, `asyncio.sleep` and an awaited `AsyncMock` may take longer. Without `stalls`, no loop is late.
    """

    current: ClassVar[Session | None] = None

    def __init__(
        self,
        *,
        reset: bool = True,
        skip: float = DEFAULT_SKIP,
        seed: int = 0,
        interrupts: tuple[type[BaseException], ...] = (),
        inner_locks: bool = False,
        follows_calls: bool = True,
        latency: bool = False,
        stalls: bool = True,
    ) -> None:
        self.execution: Execution | None = None
        self.schedules = 0
        self._reset = reset
        self._undo_log = UndoLog()
        self._call_watch = CallWatch(self._undo_log.cached_codes)
        footprints = _footprints()
        self._filter = AccessFilter(self._undo_log.cached_codes, footprints)
        self._watchdog = Watchdog(lambda: self.execution, lambda: self.schedules)
        self.shared = Shared(
            skip=skip,
            seed=seed,
            interrupts=(KeyboardInterrupt, *interrupts),
            inner_locks=inner_locks,
            follows_calls=follows_calls and not inner_locks,
            footprints=footprints,
            not_opaque=(*footprints.modelled, *UNCHANGING_C_TYPES),
            undo_log=self._undo_log,
            call_watch=self._call_watch,
            before_threads=self._before_threads,
            latency=latency,
            stalls=stalls,
            own_threads=lambda: self._watchdog.threads,
        )
        self._patcher = Patcher(Layer.CONTROL)
        self._left_threads = self._first_left_threads = self._has_aborted = False
        self._has_finalizers = self._has_collected = False
        self._uncontrolled = ""
        self._outer: Session | None = None
        self._ending: Ending | None = None
        self._first_waited: float | None = None

    def __enter__(self) -> Self:
        outer = Session.current
        if running := outer and outer.execution:
            if _native.level():
                running.give_up("it runs a search of its own")
                running.release()
            if not (running.is_released and _native.on_owner()):
                raise UsageError("a search cannot start while a schedule of another search is running")
        self._outer, Session.current = outer, self
        _native.claim()
        try:
            if not outer:
                with beneath_time_machine():
                    primitives.install(self._patcher)
            _native.track_ages(self._reset)
        except BaseException:
            self.__exit__(None, None, None)
            raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if self.execution:
                self.execution.leave(Abort())
                self._close(self.execution)
            # The last schedule's writes stay, as one plain run's would, unless they tell of dead threads.
            if self._undo_log.ends_at_first_outcome and self.schedules > 1:
                self.give_up_on_reset()
            elif self._left_threads:
                self._undo_log.restore()
            if self._ending and self._ending.is_cut_short:
                self._clear_up()
            if self._has_aborted and self._reset:
                silence.begin()
                gc.collect()
        finally:
            silence.end()
            _core.observe(None)
            _native.track_ages(False)
            self._call_watch.stop()
            self._watchdog.stop()
            self.shared.footprints.forget()
            with beneath_time_machine():
                self._patcher.undo()
            Session.current = self._outer
        if self._watchdog.interrupt and error is None:
            raise self._watchdog.interrupt

    def run(
        self,
        body: Callable[[], object],
        strategy: Strategy,
        listener: Listener | None = None,
        cleanup: Callable[[], object] | None = None,
    ) -> Schedule:
        execution = self.begin(strategy, listener)
        execution.call(body)
        return self.end(execution, cleanup)

    def begin(
        self,
        strategy: Strategy,
        listener: Listener | None = None,
        dormant: bool = False,
        tracks_uninstrumented: bool = False,
        hides_steps: bool = False,
    ) -> Execution:
        """Start a schedule, whose parts then run through `Execution.call`. `end` must follow.

        With `hides_steps`, a long schedule leaves out the accesses that seem not to conflict.
        """
        if self._watchdog.interrupt:
            raise self._watchdog.interrupt
        self.restore()
        if not dormant:
            self._before_threads()
        self.schedules = self.shared.schedules = self.schedules + 1
        for listen in before_schedule:
            listen()
        self.execution = active.scheduler = Execution(
            *(self.shared, strategy, listener),
            dormant=dormant,
            tracks_uninstrumented=tracks_uninstrumented,
            access_filter=self._filter if hides_steps else None,
        )
        self.execution.dispatcher.real_time.usual = self._first_waited
        return self.execution

    def end(self, execution: Execution, cleanup: Callable[[], object] | None = None) -> Schedule:
        if cleanup:
            execution.call(cleanup, cleanup=True)
        self._close(execution)
        schedule = execution.schedule
        if interrupt := schedule.interrupt or self._watchdog.interrupt:
            raise interrupt
        self._allow_for_older_threads(execution)
        if schedule.clock.now >= execution.alarm[0]:
            schedule.fall_back(execution.alarm[1])
        if self._undo_log.used_up:
            schedule.incomplete(
                f"it advances {self._undo_log.used_up}, which is older than the test and is not reset"
            )
        if execution.uninstrumented and not (schedule.failure or schedule.fallback):
            execution.uninstrumented.check()
        return schedule

    def _allow_for_older_threads(self, execution: Execution) -> None:
        schedule = execution.schedule
        failure = None if schedule.fallback else schedule.failure
        is_suspect = _native.last_uncontrolled() or (failure and failure.on_uncontrolled_lock)
        has_waited = failure and (schedule.clock.now > SHORTEST_WAIT or not failure.exception)
        # Whether a sleeper wakes during a schedule that passes is chance.
        if has_waited or (self.schedules == 1 and not failure):
            is_suspect = is_suspect or older_threads.is_any_asleep()
        names = older_threads.names() if is_suspect else ""
        # They might have saved the schedule, had it waited for them. It waits for one behind a socket.
        had_time = failure and failure.exception and execution.dispatcher.real_time.active()
        if failure and names and not had_time:
            schedule.fall_back(f"it depends on {names}, older than the test")
        elif failure and self.shared.restarted and self.schedules == 1 and not schedule.deviations:
            schedule.fall_back(f"it fails when {', '.join(self.shared.restarted)} is started afresh")
        elif names:
            self._uncontrolled = self._uncontrolled or names  # A server's come and go.
            schedule.incomplete(f"threads older than the test ran uncontrolled: {self._uncontrolled}")

    def _looks_for_finalizers(self, execution: Execution) -> bool:
        """Without the GIL every collection is a full one, so then only a few schedules are asked."""
        is_due = not self.schedules & (self.schedules - 1)
        schedule = execution.schedule
        may_matter = execution.follows_calls and len(schedule.tasks) > 1 and not schedule.failure
        return bool(may_matter and (is_due or (execution.uninstrumented and not FREE_THREADED)))

    def _close(self, execution: Execution) -> None:
        execution.finish()
        self._call_watch.end()
        _native.set_level(OFF)
        _core.observe(None)
        self._has_collected = self._looks_for_finalizers(execution)
        if self._has_collected and runs_instrumented_code(partial(gc.collect, 0))[1]:
            execution.schedule.leaves_finalizers()
            self._has_finalizers = True
        self._has_aborted |= execution.was_aborted
        execution.steps.collector.resume()
        self._left_threads = execution.steps.unwinder.killed > 0
        self._first_left_threads |= self._left_threads and self.schedules == 1
        self.execution = None
        schedule = execution.schedule
        if self._first_waited is None:
            self._first_waited = execution.dispatcher.real_time.waited
        if execution.level != DORMANT:
            is_cut_short = bool(
                schedule.failure or schedule.fallback or schedule.interrupt or self._left_threads
            )
            error = schedule.failure.exception if schedule.failure else schedule.interrupt
            self._ending = Ending(self.schedules == 1, is_cut_short, error)

    def _clear_up(self) -> None:
        if ending := self._ending:
            self._ending = None
            silence.begin()
            for clear_up in after_reset:
                clear_up(ending)
        silence.end()

    def stop_tracking_calls(self) -> None:
        self._call_watch.stop()

    def restore(self) -> None:
        """Undo the last schedule."""
        if self._undo_log:
            # Its garbage goes first, since a finalizer may still write to what is about to be restored.
            self._collect_garbage()
        self._undo_log.restore()
        self._clear_up()
        self._left_threads = False

    def _collect_garbage(self) -> None:
        """Without the GIL, only after a few schedules, until one is seen to leave a finalizer."""
        is_cut_short = self._ending and self._ending.is_cut_short
        if not FREE_THREADED or self._has_finalizers or is_cut_short:
            gc.collect(0)
        elif not (self._has_collected or self.schedules & (self.schedules - 1)):
            self._has_finalizers = runs_instrumented_code(gc.collect)[1]

    def give_up_on_reset(self) -> None:
        """Something that cannot be put back, such as a used-up iterator, no longer fits what was."""
        self.restore()
        if not self._first_left_threads:
            self._undo_log.return_to_first_outcome()

    def _before_threads(self) -> None:
        """Do what only a test with threads should pay for."""
        if self._reset:
            self._undo_log.find_caches()
        if not self._outer or self._outer.execution:
            self._watchdog.start()

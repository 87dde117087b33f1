"""The event loops of one schedule: which are controlled, how they poll, and how they are stopped."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from inspect import CORO_CREATED, getcoroutinestate, unwrap
from sys import _getframe
from types import CoroutineType
from typing import Any

from racecheck.dependencies.interpreter import FREE_THREADED
from racecheck.explorer.runtime import failures
from racecheck.explorer.runtime.async_tasks import AsyncTasks
from racecheck.explorer.runtime.lifecycle import Lifecycle
from racecheck.explorer.runtime.runnable import Dispatcher
from racecheck.explorer.runtime.schedule import Schedule
from racecheck.explorer.runtime.spin_loops import local_state
from racecheck.explorer.runtime.steps import Steps
from racecheck.explorer.runtime.tasks import YIELD, Task, Wait
from racecheck.explorer.runtime.timers import Timers, pending
from racecheck.primitives import await_chains
from racecheck.primitives.base import DORMANT, SOLO, Op, never
from racecheck.shadow import _native
from racecheck.unmocked import keep_builtins

keep_builtins(globals())

BUSY_ITERATIONS = 200
"""After so many in a row a loop is taken to poll: other threads get a turn, and its iterations take time."""
ITERATIONS_IN_A_SECOND_ASLEEP, ITERATIONS_IN_A_SECOND_OF_TIMEOUT = 1_000, 20_000
ITERATIONS_TO_LIVELOCK = 10_000
ITERATIONS_TO_UNWIND = 100
POLLS = Op("poll in vain", blocked="has tasks that yield to each other without end")


class Run:
    """One call of `run_forever`."""

    busy = 0
    snapshot: object = None
    snapshot_at = 0

    def __init__(self, thread: Task, is_cleanup: bool) -> None:
        self.thread, self.is_cleanup = thread, is_cleanup


class EventLoops:
    """`refuse` leaves the test to real threads and real time. `has_given_up` tells whether it needs those."""

    def __init__(
        self,
        schedule: Schedule,
        steps: Steps,
        dispatcher: Dispatcher,
        lifecycle: Lifecycle,
        timers: Timers,
        takes_control: Callable[[], bool],
        refuse: Callable[[str], None],
    ) -> None:
        self._schedule, self._steps, self._lifecycle = schedule, steps, lifecycle
        self._takes_control, self.refuse = takes_control, refuse
        self.timers = timers
        self.tasks = AsyncTasks(schedule, steps, dispatcher, self.timers)
        self._loops: dict[int, tuple[Any, object]] = {}  # each with the executor that it came with
        self._runs: dict[int, Run] = {}

    def takes(self, loop: Any) -> bool:
        if id(loop) in self._loops:
            return True
        if loop._thread_id is not None:  # It runs in an uncontrolled thread, or around this search.
            return False
        if reason := _why_not_controlled(loop):
            self.refuse(reason)
            return False
        if not self._takes_control():
            return False
        if self._steps.level == DORMANT:
            self._steps.set_level(SOLO)
        executor = loop._default_executor
        has_real_threads = executor is not None and _native.is_old(executor)
        self._loops[id(loop)] = (loop, executor if has_real_threads else None)
        if has_real_threads:
            loop._default_executor = None
        self._schedule.uses_loops(self.tasks, _exchange_running_loop)
        return True

    def begin_run(self, loop: Any) -> None:
        self._runs[id(loop)] = Run(self._schedule.current, self._schedule.closing)
        self.timers.loops.append(loop)
        if not self._schedule.closing:
            self._lifecycle.begin_concurrency(id(loop))

    def end_run(self, loop: Any) -> None:
        if loop in self.timers.loops:
            self.timers.loops.remove(loop)
            if _native.level():
                self._schedule.enter_lane(self._schedule.current.id)
                self._lifecycle.end_concurrency(id(loop))

    def runs_elsewhere(self, loop: Any) -> bool:
        run = self._runs.get(id(loop))
        return run is not None and run.thread is not self._schedule.current and not run.thread.done

    def poll(self, loop: Any, is_busy: bool, select: Callable[[], Any]) -> Any:
        schedule, run = self._schedule, self._runs[id(loop)]
        run.busy = run.busy + 1 if is_busy else 0
        # A task swallows the abort, so it is raised again from here. Later runs may cancel what is left.
        if schedule.closing and (not run.is_cleanup or run.busy > ITERATIONS_TO_UNWIND):
            self._steps.abandon(schedule.current)
        if run.busy > BUSY_ITERATIONS:
            self._keeps_polling(loop, run)
        self.timers.polls(loop)
        wakes, run.thread.loop = len(schedule.early_wakes), loop
        try:
            events = select()
        finally:
            run.thread.loop = None
        # The timer's own task may have looked too early. Its thread has not.
        schedule.early_wakes[wakes:] = [
            each for each in schedule.early_wakes[wakes:] if each.thread != run.thread.id
        ]
        return events

    def _keeps_polling(self, loop: Any, run: Run) -> None:
        schedule = self._schedule
        timers = [self.timers.by_handle.get(id(each)) for each in loop._scheduled[:1]]
        sleepers = [each.wait for each in schedule.live if each.wait and each.wait.deadline < float("inf")]
        if timers or sleepers:
            is_sleep = any(each and each.is_sleep for each in timers) or any(
                each.op.waits_for == "time" for each in sleepers
            )
            pace = ITERATIONS_IN_A_SECOND_ASLEEP if is_sleep else ITERATIONS_IN_A_SECOND_OF_TIMEOUT
            schedule.clock.advance_to(schedule.clock.now + 1 / pace)
        others = [
            each for each in schedule.live if each is not run.thread and each.can_run(schedule.clock.now)
        ]
        if others:
            self._steps.offer_switch(YIELD, _getframe())
        if others or sleepers or timers or len(loop._selector.get_map()) > 1:
            run.snapshot = None
        elif run.busy % ITERATIONS_TO_LIVELOCK < BUSY_ITERATIONS // 10 and run.busy > BUSY_ITERATIONS * 2:
            self._look_for_livelock(loop, run)

    def _look_for_livelock(self, loop: Any, run: Run) -> None:
        """Nothing has been written for thousands of iterations, and every task is as it was."""
        schedule = self._schedule
        state = [
            local_state(frame, 1) for task in self.tasks.pending() for frame in await_chains.frames_of(task)
        ]
        if run.busy % ITERATIONS_TO_LIVELOCK == 0:
            run.snapshot = None if schedule.wrote_since(run.snapshot_at) else state
            run.snapshot_at = len(schedule.trace)
        elif state == run.snapshot:
            run.thread.loop = loop
            schedule.block(run.thread, Wait(POLLS, None, never))
            schedule.fail(failures.stuck(schedule, "livelock"))
            schedule.unblock(run.thread)
            self._steps.abandon(run.thread)

    def call_handler(self, context: dict[str, Any]) -> None:
        schedule, error = self._schedule, context.get("exception")
        if not isinstance(error, BaseException) or schedule.closing:
            return
        failure = failures.raised(schedule, schedule.current, error, False)
        if "future" in context and "handle" not in context:
            schedule.warn(failures.never_retrieved(failure))
        else:
            schedule.fail(failures.unhandled(failure))

    def handler_returned(self) -> None:
        """An abort inside the handler would be logged as its own exception."""
        if self._schedule.failure:
            self._steps.abandon(self._schedule.current)

    def finish(self, is_first: bool) -> int:
        """Leave nothing of this schedule on a loop that outlives it. Returns how many tasks were pending.

        If the test's own run leaves some, later tests may need them, so that run is the only one.
        """
        for record in self.tasks.by_lane.values():
            if (task := record.task()) is not None and task._log_traceback:
                self.call_late_handler(task)
        if is_first and not self._steps.unwinder.has_aborted and any(map(_keeps_tasks, self._loops.values())):
            self._schedule.cannot_be_repeated("it leaves tasks or timers on an event loop that outlives it")
            for loop, executor in self._loops.values():
                loop._default_executor = executor
            return 0
        left = self.tasks.close_pending()
        finds_the_young = _native.is_old(sys) and not FREE_THREADED
        if finds_the_young and (self._schedule.failure or self._steps.unwinder.has_aborted):
            _close_unstarted_coroutines()
        for loop, executor in self._loops.values():
            if loop._closed:
                vars(loop).setdefault("call_exception_handler", _ignore)
            else:
                loop._ready.clear()
                loop._scheduled.clear()
                loop._timer_cancelled_count, loop._default_executor = 0, executor
        self._loops.clear()
        return left

    def call_late_handler(self, task: Any) -> None:
        schedule = self._schedule
        task._log_traceback = False
        if not schedule.failure and not self._steps.unwinder.has_aborted:
            failure = failures.raised(schedule, schedule.main, task._exception, False)
            schedule.warn(failures.never_retrieved(failure))


def _keeps_tasks(entry: tuple[Any, object]) -> bool:
    loop = entry[0]
    is_kept = _native.is_old(loop) and not loop._closed
    return is_kept and bool(sys.modules["asyncio"].tasks.all_tasks(loop) or pending(loop))


def _close_unstarted_coroutines() -> None:
    """Each would warn, perhaps during a later test, that it was never awaited."""
    for each in gc.get_objects(0):
        if (
            type(each) is CoroutineType
            and getcoroutinestate(each) == CORO_CREATED
            and not _native.is_old(each)
        ):
            each.close()


def _ignore(_: object) -> None:
    """What is collected after its schedule must not be logged during another."""


def _why_not_controlled(loop: Any) -> str:
    asyncio, kind = sys.modules["asyncio"], type(loop)
    stock = asyncio.selector_events.BaseSelectorEventLoop
    if not issubclass(kind, stock) or kind._run_once is not stock._run_once:
        return f"it runs an event loop of {kind.__module__.partition('.')[0]}, which is not modelled"
    owner: Any = next(each for each in kind.__mro__ if "time" in vars(each))
    if unwrap(owner.time) is not unwrap(stock.time):
        return "its event loop has a clock of its own"
    if owner is not asyncio.BaseEventLoop:  # freezegun puts back a copy, which our patch does not reach.
        del owner.time
    if _native.is_old(loop):
        work = [*asyncio.tasks.all_tasks(loop), *pending(loop), *loop._ready]
        if any(map(_native.is_old, work)):
            return "its event loop has tasks or timers that are older than the test"
    return ""


def _exchange_running_loop(incoming: Any, exchange_locals: Callable[[], None]) -> Any:
    """Greenlets share what asyncio keeps for each OS thread."""
    events = sys.modules["_asyncio"]
    loop, task = events._get_running_loop(), None
    if loop is None and incoming is None:
        exchange_locals()
        return None
    outgoing = None
    if loop is not None:
        if _TASK_IS_PER_THREAD and (task := events.current_task(loop)) is not None:
            events._leave_task(loop, task)
        outgoing = (loop, task, sys.get_asyncgen_hooks(), sys.get_coroutine_origin_tracking_depth())
        events._set_running_loop(None)
    exchange_locals()
    loop, task, hooks, depth = incoming or (None, None, (None, None), 0)
    events._set_running_loop(loop)
    if task is not None:
        events._enter_task(loop, task)
    sys.set_asyncgen_hooks(*hooks)
    sys.set_coroutine_origin_tracking_depth(depth)
    return outgoing


_TASK_IS_PER_THREAD = sys.version_info >= (3, 14)

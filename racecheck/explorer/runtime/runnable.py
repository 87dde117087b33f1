"""Which task takes the next step, and when time moves on. A strategy chooses among those that may."""

from __future__ import annotations

from collections.abc import Callable
from math import inf

from racecheck.explorer.runtime import failures
from racecheck.explorer.runtime.real_time import RealTime
from racecheck.explorer.runtime.schedule import Schedule
from racecheck.explorer.runtime.spin_loops import SHOWN_TO_SPIN
from racecheck.explorer.runtime.step_limit import MAX_IDLE_JUMPS, TIME_SLICE, StepLimit
from racecheck.explorer.runtime.strategy import Listener, Strategy
from racecheck.explorer.runtime.tasks import DRAIN, SPIN, Task, Wait
from racecheck.explorer.trace.outcome import COLLECT, Deviation
from racecheck.explorer.trace.timeline import Draw
from racecheck.primitives.base import never
from racecheck.primitives.queues import GET
from racecheck.shadow import _core
from racecheck.unmocked import keep_builtins

keep_builtins(globals())

STEPS_IN_A_SECOND_ASLEEP, STEPS_IN_A_SECOND_OF_TIMEOUT = 20_000, 200_000
MAX_STALLS = 3_000
MAX_JUMPS_PAST_SPINNER = 10
"""A periodic thread would otherwise keep a loop that only looks stuck from ever going on."""
LONGEST_TEST = 600.0
SECONDS_AFTER_THE_TEST = 10.0
WAKES_AFTER_THE_TEST = 3


class Dispatcher:
    """`pick` must be called before a step at one of `stops`, and once the trace is `next_stop` long."""

    __slots__ = ("__dict__", "next_stop", "stops")  # for shadow/c/steps.c
    skip_from = 0.0
    """The time from which waking the task that was just picked counts as skipping."""
    returned_at = inf
    _max_idle_jumps = MAX_IDLE_JUMPS
    _idle_mark = _jumps_past_spinner = 0

    def __init__(self, schedule: Schedule, strategy: Strategy, is_fair: bool) -> None:
        self._schedule, self._strategy, self._is_fair = schedule, strategy, is_fair
        self.step_limit, self.real_time = StepLimit(), RealTime(schedule)
        self._draws: dict[tuple[int, int], int] = {}
        self._slice_ends, self._is_catching_up = TIME_SLICE, False
        strategy.begin()
        self.may_collect = type(strategy).collects is not Strategy.collects
        self.goes_on = None if type(strategy).goes_on is Strategy.goes_on else strategy.goes_on
        self.stops = strategy.stops
        self.next_stop = min(strategy.next_stop, self._slice_ends)

    def stop_after(self, steps: int) -> None:
        self.next_stop = len(self._schedule.trace) + steps

    def after_hidden_stretch(self) -> None:
        """Its next steps show whether it spins. If it polls, they are what moves time on for a sleeper."""
        steps = TIME_SLICE if self._schedule.timed_waits else SHOWN_TO_SPIN
        _core.show_accesses(steps)
        self._slice_ends = min(self._slice_ends, len(self._schedule.trace) + steps)
        self.next_stop = min(self.next_stop, self._slice_ends)

    def clear_stops(self) -> None:
        self.stops = frozenset()

    def allow_idle_wakes(self, count: int) -> None:
        """This many sleeps and timeouts that change nothing make a livelock."""
        self._max_idle_jumps = count

    def begin_drain(self) -> None:
        schedule = self._schedule
        self.returned_at, self._idle_mark = schedule.clock.now, len(schedule.trace)
        schedule.main.point = 0
        schedule.block(schedule.main, Wait(DRAIN, None, never))

    def collects(self, task: Task) -> bool:
        schedule = self._schedule
        if schedule.closing or task.waits_in(DRAIN) or not self._strategy.collects(schedule):
            return False
        schedule.deviations.append(
            Deviation(len(schedule.trace), task.id, task.number, task.point, COLLECT, True)
        )
        return True

    def draw(self, point: int, ahead: Callable[[], list[float]]) -> tuple[Draw, int]:
        schedule, task = self._schedule, self._schedule.current
        at = Draw(task.number, point, self._draws.get((task.number, point), 0))
        self._draws[task.number, point] = at.visits + 1
        value = 0 if schedule.closing else self._strategy.draw(schedule, at, ahead)
        if value:
            schedule.deviations.append(
                Deviation(len(schedule.trace), task.id, task.number, point, COLLECT + value, True, at.visits)
            )
        return at, value

    def pick(self, task: Task, listener: Listener | None) -> Task | None:
        """The task that goes next, or None if the schedule is over."""
        schedule, strategy, index = self._schedule, self._strategy, len(self._schedule.trace)
        if schedule.closing and index < self.next_stop:
            return task
        if index >= self._slice_ends:
            task.yielding, task.sliced_at = True, index
        if index >= self.step_limit.next_check and not schedule.closing:
            self.step_limit.check(schedule, task, self._idle_mark)
        if schedule.closing or schedule.interrupt:
            return None
        candidates, default = self._options(task)
        if default is None:
            return None
        chosen = strategy.choose(schedule, candidates, default)
        if chosen is not default:
            preempts = not task.yielding and default is task
            schedule.deviations.append(
                Deviation(index, task.id, task.number, task.point, chosen.number, preempts)
            )
        if (
            listener
            and chosen is task
            and task.loop
            and not task.can_run(schedule.clock.now)
            and len(candidates) > 1
        ):
            listener.switch(task, chosen)  # Time passes, though another thread could run.
        if chosen is not task or task.yielding:
            self._slice_ends = index + TIME_SLICE
            if listener and chosen is not task:
                listener.switch(task, chosen)
            task.yielding = False
        self.stops = strategy.stops
        self.next_stop = min(strategy.next_stop, self._slice_ends, self.step_limit.next_check)
        if self._is_catching_up:
            self.next_stop, self._is_catching_up = 0, False
        return chosen

    def _options(self, task: Task) -> tuple[list[Task], Task | None]:
        """The tasks that may go next, and the one that does unless a strategy says otherwise.

        If there is none, the schedule is over, and has been failed if it should be.
        """
        schedule = self._schedule
        now = self.skip_from = schedule.clock.now
        ready = [
            each
            for each in schedule.live
            if (wait := each.wait) is None or wait.ready(wait.target) or wait.deadline <= now
        ]
        default = None
        if ready:
            default = task if task in ready and not task.yielding else _next_after(task, ready)
        if ready and not schedule.timed_waits:
            return ready, default

        timed = [each for each in schedule.live if _deadline(each) < inf and each not in ready]
        if schedule.main.waits_in(DRAIN):
            timed = self._still_due(timed)
        earliest = min(timed, key=_deadline, default=None)
        if not ready and self.real_time.causes:
            if self.real_time.wait_for_tasks(_deadline(earliest) if earliest else inf):
                return self._options(task)
            if schedule.closing or schedule.interrupt:
                return [], None
        if not ready:
            default = self._when_idle(earliest)
            if default is None or default is not earliest:
                return [default] if default else [], default
            self.skip_from = _deadline(default)
        elif earliest and earliest.wait and _overdue(earliest.wait, now, len(schedule.trace)):
            schedule.incomplete("a thread ran so long without blocking that time had to move on")
            if starved := self._starved(earliest.wait, ready):
                self._is_catching_up = True
                due = [each for each in starved if each in ready] or [default or task]
                default = task if task in due else due[0]
                return [default], default
            self.skip_from = _deadline(earliest)
            return [earliest], earliest
        horizon = self.skip_from + schedule.clock.skip_left
        return ready + [each for each in timed if _deadline(each) < horizon or each is default], default

    def _starved(self, overdue: Wait, ready: list[Task]) -> list[Task]:
        """Time does not move on for a thread that polls until each other one has had a time slice."""
        schedule = self._schedule
        if not self._is_fair or _overdue(
            overdue, schedule.clock.now, len(schedule.trace) - len(schedule.live) * TIME_SLICE
        ):
            return []
        return [
            each
            for each in schedule.live
            if each.sliced_at < overdue.since
            and (
                each in ready or (each.wait and each.wait.op.waits_for == "lock" and each.wait is not overdue)
            )
        ]

    def _still_due(self, timed: list[Task]) -> list[Task]:
        """Once the test has returned, time goes on only a little: a periodic thread would never end."""
        if any(not each.daemon for each in timed):
            return [each for each in timed if _deadline(each) < self.returned_at + SECONDS_AFTER_THE_TEST]
        near = [each for each in timed if self._schedule.clock.is_near(_deadline(each))]
        due = [each for each in near if each.late_wakes < WAKES_AFTER_THE_TEST]
        if len(due) < len(near):
            self._schedule.incomplete("a daemon thread kept waking after the test had returned")
        return due

    def _when_idle(self, earliest: Task | None) -> Task | None:
        schedule = self._schedule
        draining = schedule.main.waits_in(DRAIN)
        spinners = (each for each in schedule.live if each.waits_in(SPIN) and not (draining and each.daemon))
        spinner = min(spinners, key=lambda each: each.spin.stalls, default=None)
        may_spin = spinner is not None and spinner.spin.stalls < MAX_STALLS
        if earliest and earliest.wait:
            # The loop may only look stuck, so it gets a few more iterations before a guard's timeout fires.
            is_guard = (
                earliest is schedule.main and not earliest.loop and earliest.wait.op.waits_for != "time"
            )
            self._jumps_past_spinner = self._jumps_past_spinner + 1 if spinner else 0
            is_starved = self._is_fair and self._jumps_past_spinner > MAX_JUMPS_PAST_SPINNER
            return spinner if may_spin and (is_guard or is_starved) else self._jump(earliest, draining)
        if may_spin:
            return spinner
        if spinner:
            schedule.fail(failures.stuck(schedule, "livelock"))
        elif not draining or any(map(_holds_up_exit, schedule.live[1:])):
            schedule.fail(failures.stuck(schedule, "deadlock"))
        return None

    def _jump(self, earliest: Task, draining: bool) -> Task | None:
        schedule = self._schedule
        if schedule.clock.count_idle_jump() % self._max_idle_jumps:
            return earliest
        if draining:
            schedule.cut_off("a thread kept waking long after the test had returned")
        elif self._waits_in_vain():
            schedule.fail(failures.stuck(schedule, "livelock"))
        else:
            self._idle_mark = len(schedule.trace)
            return earliest
        return None

    def _waits_in_vain(self) -> bool:
        """Nothing was written for thousands of sleeps, or the test itself has been blocked for an age."""
        schedule, clock = self._schedule, self._schedule.clock
        is_waiting = _deadline(schedule.main) == inf or schedule.main.loop is not None
        test_is_blocked = is_waiting and clock.idle_jumps >= MAX_IDLE_JUMPS
        return not schedule.wrote_since(self._idle_mark) or (test_is_blocked and clock.now > LONGEST_TEST)


def _deadline(task: Task) -> float:
    return task.wait.deadline if task.wait else inf


def _next_after(task: Task, tasks: list[Task]) -> Task:
    for each in tasks:
        if each.number > task.number:
            return each
    return tasks[0]


def _overdue(wait: Wait, now: float, steps: int) -> bool:
    """A timeout is often a guard against hangs, so it is given more steps than a sleep."""
    pace = STEPS_IN_A_SECOND_ASLEEP if wait.op.waits_for == "time" else STEPS_IN_A_SECOND_OF_TIMEOUT
    return steps - wait.since >= max(TIME_SLICE, (wait.deadline - now) * pace)


def _holds_up_exit(task: Task) -> bool:
    """Python itself stops an executor's idle workers at exit."""
    if task.daemon or _deadline(task) < inf:
        return False
    pooled = getattr(getattr(task.thread, "_target", None), "__module__", "") == "concurrent.futures.thread"
    return not (pooled and task.waits_in(GET))

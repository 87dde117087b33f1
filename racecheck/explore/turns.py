"""Which task takes the next step, and how virtual time moves. A strategy chooses among those that may."""

from __future__ import annotations

from math import inf
from typing import TYPE_CHECKING

from racecheck.explore import _native, failures
from racecheck.explore.tasks import Task, Wait
from racecheck.unmocked import keep_builtins

if TYPE_CHECKING:
    from racecheck.explore.runtime import Runtime

keep_builtins(globals())

QUANTUM = 20_000
"""Steps after which a thread that never blocks gives way."""
STEPS_IN_A_SECOND_ASLEEP, STEPS_IN_A_SECOND_OF_TIMEOUT = 20_000, 200_000
MOST_IDLE_JUMPS = 10_000
MOST_STALLS = 3_000
LONGEST_TEST = 600.0
SECONDS_AFTER_THE_TEST = 10.0
WAKES_AFTER_THE_TEST = 3


def pick(runtime: Runtime, task: Task) -> Task | None:
    """The task that goes next, or None if the schedule is over."""
    index = len(runtime.trace)
    if runtime.closing and index < runtime.next_stop:
        return task
    if index >= runtime.turn_ends:
        task.yielding = True
    if index >= runtime.overrun.next_check and not runtime.closing:
        runtime.overrun.check(runtime, task)
    if runtime.closing or runtime.interrupt:
        return None
    candidates, default = options(runtime, task)
    if default is None:
        return None
    chosen = runtime.strategy.choose(runtime, candidates, default)
    if chosen is not default:
        preempts = not task.yielding and default is task
        runtime.deviations.append((index, task, task.place, chosen, preempts))
    if chosen is not task or task.yielding:
        runtime.turn_ends = index + QUANTUM
        if runtime.listener and chosen is not task:
            runtime.listener.switch(task, chosen, default)
        task.yielding = False
    runtime.stops = runtime.strategy.stops
    runtime.next_stop = min(runtime.strategy.next_stop, runtime.turn_ends, runtime.overrun.next_check)
    return chosen


def hand_over(runtime: Runtime, task: Task, chosen: Task) -> None:
    runtime.current = chosen
    task.locals = _native.exchange_locals(chosen.locals)
    chosen.locals = None
    if chosen.shadow:
        chosen.shadow.enter()


def options(runtime: Runtime, task: Task) -> tuple[list[Task], Task | None]:
    """The tasks that may go next, and the one that does unless a strategy says otherwise.

    If there is none, the schedule is over, and has been failed if it should be.
    """
    now = runtime.now
    ready = [
        each
        for each in runtime.live
        if (wait := each.wait) is None or wait.ready(wait.target) or wait.deadline <= now
    ]
    default = None
    if ready:
        default = task if task in ready and not task.yielding else _next_after(task, ready)
    runtime.skip_from = now
    if ready and not runtime.timed_waits:
        return ready, default

    timed = [each for each in runtime.live if each.wait and each.wait.deadline < inf and each not in ready]
    if runtime.main.wait and runtime.main.wait.verb == "drain":
        timed = _still_due(runtime, timed)
    earliest = min(timed, key=_deadline, default=None)
    if not ready:
        default = _when_idle(runtime, earliest)
        if default is None or default is not earliest:
            return [default] if default else [], default
        runtime.skip_from = _deadline(default)
    elif earliest and earliest.wait and _overdue(earliest.wait, now, len(runtime.trace)):
        runtime.limit("a thread ran so long without blocking that time had to move on")
        runtime.skip_from = _deadline(earliest)
        return [earliest], earliest
    horizon = runtime.skip_from + runtime.skip_left
    return ready + [each for each in timed if _deadline(each) < horizon or each is default], default


def _deadline(task: Task) -> float:
    return task.wait.deadline if task.wait else inf


def _next_after(task: Task, tasks: list[Task]) -> Task:
    for each in tasks:
        if each.number > task.number:
            return each
    return tasks[0]


def _overdue(wait: Wait, now: float, steps: int) -> bool:
    """A timeout is often a guard against hangs, so it is given more steps than a sleep."""
    pace = STEPS_IN_A_SECOND_ASLEEP if wait.verb == "sleep" else STEPS_IN_A_SECOND_OF_TIMEOUT
    return steps - wait.since >= max(QUANTUM, (wait.deadline - now) * pace)


def _still_due(runtime: Runtime, timed: list[Task]) -> list[Task]:
    """Once the test has returned, time goes on only a little: a periodic thread would never end."""
    if any(not each.daemon for each in timed):
        return [each for each in timed if _deadline(each) < runtime.returned_at + SECONDS_AFTER_THE_TEST]
    near = [each for each in timed if _deadline(each) < runtime.now + runtime.skip_left]
    due = [each for each in near if each.late_wakes < WAKES_AFTER_THE_TEST]
    if len(due) < len(near):
        runtime.limit("a daemon thread kept waking after the test had returned")
    return due


def _when_idle(runtime: Runtime, earliest: Task | None) -> Task | None:
    draining = runtime.main.wait is not None and runtime.main.wait.verb == "drain"
    spinners = [each for each in runtime.live if each.wait and each.wait.verb == "spin"]
    spinner = min(
        (each for each in spinners if not (draining and each.daemon)),
        key=lambda each: each.stalls,
        default=None,
    )
    if earliest and earliest.wait:
        # The loop may only look stuck, so it gets a few more laps before a guard's timeout fires.
        guard = earliest is runtime.main and earliest.wait.verb != "sleep"
        if spinner and guard and spinner.stalls < MOST_STALLS:
            return spinner
        return _jump(runtime, earliest, draining)
    if spinner and spinner.stalls < MOST_STALLS:
        return spinner
    if spinner:
        runtime.stuck(failures.stuck(runtime, "livelock"))
    elif not draining or any(_holds_up_exit(each) for each in runtime.live if each is not runtime.main):
        runtime.stuck(failures.stuck(runtime, "deadlock"))
    return None


def _jump(runtime: Runtime, earliest: Task, draining: bool) -> Task | None:
    runtime.idle_jumps += 1
    if runtime.idle_jumps % (runtime.patience or MOST_IDLE_JUMPS):
        return earliest
    if not draining and _waits_in_vain(runtime):
        runtime.stuck(failures.stuck(runtime, "livelock"))
        return None
    if draining:
        runtime.cut_off("a thread kept waking long after the test had returned")
        return None
    runtime.idle_mark = len(runtime.trace)
    return earliest


def _waits_in_vain(runtime: Runtime) -> bool:
    """Nothing was written for thousands of sleeps, or the test itself has been blocked for an age."""
    if not runtime.wrote_since(runtime.idle_mark):
        return True
    test_is_blocked = _deadline(runtime.main) == inf and runtime.idle_jumps >= MOST_IDLE_JUMPS
    return test_is_blocked and runtime.now > LONGEST_TEST


def _holds_up_exit(task: Task) -> bool:
    """Python itself stops an executor's idle workers at exit."""
    if task.daemon or _deadline(task) < inf:
        return False
    pooled = getattr(getattr(task.thread, "_target", None), "__module__", "") == "concurrent.futures.thread"
    return not (pooled and task.wait and task.wait.verb == "get")

"""Describes a schedule that raised, blocked or spun."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import _lru_cache_wrapper
from math import inf
from sys import _getframe
from traceback import walk_tb
from types import FrameType

from racecheck.explorer.runtime.schedule import Schedule
from racecheck.explorer.runtime.tasks import DRAIN, Task, Wait
from racecheck.explorer.trace.outcome import Blame, Blocked, EarlyWake, Failure
from racecheck.findings.model import Kind
from racecheck.findings.passwords import hide_passwords
from racecheck.shadow import _native
from racecheck.stacks import describe_stack, instrumented_frame, library_call, outwards, users_frame
from racecheck.unmocked import keep_builtins

keep_builtins(globals())

_STANDARD_LIBRARY = os.path.dirname(os.__file__)


def raised(schedule: Schedule, task: Task, error: BaseException, in_cleanup: bool) -> Failure:
    blame = schedule.async_tasks.blame(error) if schedule.async_tasks else Blame("", [], ())
    name = blame.name or task.name
    shown = error  # A task group wraps even a single exception.
    while schedule.async_tasks and isinstance(shown, BaseExceptionGroup) and len(shown.exceptions) == 1:
        shown = shown.exceptions[0]
    access = describe_stack("raise", name, [*walk_tb(shown.__traceback__ or error.__traceback__)][::-1])
    try:
        text = hide_passwords(str(shown).strip().partition("\n")[0])
    except Exception:
        text = ""
    message = f"{name} raised {type(shown).__name__}" + (f": {text}" if text else "")
    # A guard such as join(timeout=5) turns a deadlock into an assertion: say what is behind it.
    others = [each for each in _others(schedule, task) if not each.can_run(-inf)]
    blocked = [*_all_blocked(schedule, others)] if schedule.clock.idle_jumps else []
    if blame.before_guard:
        message += "\nWhen the timeout fired, " + "; ".join(each.sentence for each in blame.before_guard)
    if blocked:
        message += "\nBy then " + "; ".join(each.sentence for each in blocked)
    signature = (type(shown).__name__, access.file, access.line)
    accesses = (access, *(each.access for each in blocked))
    wakes = tuple(each._replace(access=replace(each.access, thread=name)) for each in blame.wakes)
    failure = Failure("failing-schedule", access.location, message, signature, accesses, error, in_cleanup)
    return replace(failure, thread=task.id, task_wakes=wakes)


def _others(schedule: Schedule, task: Task) -> list[Task]:
    return [each for each in schedule.live if each is not task and not each.waits_in(DRAIN)]


def unhandled(failure: Failure) -> Failure:
    headline, newline, rest = failure.message.partition("\n")
    return replace(failure, message=f"{headline}, which reached the event loop's handler{newline}{rest}")


def never_retrieved(failure: Failure) -> Failure:
    headline = failure.message.partition("\n")[0]
    return replace(failure, message=f"{headline}, which nothing awaited", exception=None)


def early_wake(
    schedule: Schedule, task: Task, wait: Wait, seconds: float, frame: FrameType
) -> EarlyWake | None:
    others = _others(schedule, task)
    ready = tuple(each.name for each in others if each.can_run(wait.deadline + schedule.clock.stalled))
    if not ready:
        return None
    caller = users_frame(frame) or frame
    access = describe_stack(wait.op.name, task.name, [(caller, caller.f_lineno)])
    is_sleep = wait.op.waits_for == "time"
    return EarlyWake(task.id, wait.since, len(schedule.trace), seconds, is_sleep, ready, access)


def stuck(schedule: Schedule, kind: Kind) -> Failure:
    tasks = [task for task in schedule.live if task.wait and task.wait.op is not DRAIN]
    blocked = tuple(_all_blocked(schedule, tasks))
    culprit = min(
        blocked,
        key=lambda each: (
            os.path.dirname(each.access.file) == _STANDARD_LIBRARY,
            each.op.waits_for == "thread",
        ),
    )
    awaited = [
        task.wait.target for task in tasks if task.wait and task.wait.op.waits_for in ("lock", "signal")
    ]
    return Failure(
        *(
            kind,
            culprit.access.location,
            describe_stuck(kind, blocked),
            (kind,),
            tuple(each.access for each in blocked),
        ),
        blocked=blocked,
        on_uncontrolled_lock=any(not schedule.holder_of(each) and _native.is_old(each) for each in awaited),
    )


def describe_stuck(kind: Kind, blocked: tuple[Blocked, ...]) -> str:
    noun = "task" if any(each.op.name == "await" for each in blocked) else "thread"
    opening = f"{noun.title()}s keep running, but the test gets no further"
    opening = f"No {noun} can go on" if kind == "deadlock" else opening
    return f"{opening}: " + "; ".join(each.sentence for each in blocked)


def _all_blocked(schedule: Schedule, threads: list[Task]) -> Iterator[Blocked]:
    """A thread whose event loop is idle stands for that loop's tasks."""
    for thread in threads:
        tasks = schedule.async_tasks.blocked(thread.loop) if thread.loop and schedule.async_tasks else ()
        yield from tasks or [_blocked(schedule, thread)]


def _blocked(schedule: Schedule, task: Task) -> Blocked:
    assert task.wait
    frame, op, target = task.frame(_getframe()), task.wait.op, task.wait.target
    frame = instrumented_frame(frame) if op.words else frame
    access = describe_stack(op.name, task.shown_name, [(each, each.f_lineno) for each in outwards(frame)])
    call, holder = library_call(frame), schedule.holder_of(target)
    if call and op.waits_for in ("lock", "signal", "io") and (holder is None or holder is task):
        doing = f"waits in {call}()"
    elif op.waits_for != "lock":
        doing = op.blocked.format(name_of(target))
    elif holder is task:
        doing = "waits for a lock that it holds itself"
    elif holder:
        doing = f"waits for a lock that {holder.name} " + ("left locked" if holder.done else "holds")
    else:
        doing = "waits for a lock that was taken before the test"
    return Blocked(op, f"{task.shown_name} {doing}, at {access.location}", access, doing)


def name_of(target: object) -> str:
    """Runs none of the user's code."""
    if type(target) is _lru_cache_wrapper:
        return str(vars(target).get("__name__", "a function"))
    return target.name if type(target) is Task else target if type(target) is str else type(target).__name__

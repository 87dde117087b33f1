"""How controlled threads start and end, and how a schedule is torn down."""

from __future__ import annotations

import threading
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING

from greenlet import getcurrent, greenlet

from racecheck.explore import _native, turns
from racecheck.explore.events import BEGIN, BLOCKING, END, MAY_EXPIRE, MOVES_CLOCK, SYNC, WRITE
from racecheck.explore.primitives.locks import force_open
from racecheck.explore.tasks import CONCURRENT, SOLO, Task
from racecheck.shadow import _core
from racecheck.sync.threads import ThreadInfo
from racecheck.unmocked import keep_builtins

if TYPE_CHECKING:
    from racecheck.explore.runtime import Runtime

keep_builtins(globals())

FIRST_IDENT = 1 << 20  # far below any address that a real thread could have
STEPS_TO_UNWIND = 2_000
MOST_ABORTS = 20

_immortals: list[greenlet] = []
"""Threads that swallow every exception. Freeing one would only wake it again."""


def main_task(runner: greenlet) -> Task:
    task = Task(0, 0, threading.get_ident())
    task.runner, task.thread = runner, threading.current_thread()
    task.shadow = _core.current_thread() if _core.detecting() else None
    return task


def spawn(
    runtime: Runtime, function: Callable[[], object], frame: FrameType, thread: threading.Thread | None = None
) -> Task:
    """Make a task that will run `function`. The caller keeps the turn."""
    parent = runtime.current
    if runtime.closing:
        runtime.abandon(parent)
    if runtime.level != CONCURRENT:
        if runtime.unseen:
            runtime.control.call_watch.begin(runtime)
        runtime.set_level(CONCURRENT)
    if thread is None:
        runtime.step("start", None, SYNC, frame)
    else:
        started = vars(thread)["_started"]
        runtime.step("start", started, SYNC | WRITE, frame)
        if started._flag:
            raise RuntimeError("threads can only be started once")
    ids = runtime.control.task_ids
    parent.children += 1
    parent.quiet, parent.anchor = 0, -1
    number = len(runtime.tasks)
    task = Task(ids.setdefault((parent.id, parent.children), len(ids) + 1), number, FIRST_IDENT + 64 * number)
    task.starter = parent
    task.thread, task.daemon = thread, thread is None or thread.daemon
    task.runner = greenlet(_run, runtime.main.runner)
    # A greenlet's stack grows from where it is first entered, so that must be here and not in a sibling.
    task.runner.switch(runtime, task, function, getcurrent())
    if parent.shadow:
        task.shadow = _core.Thread(ThreadInfo.here(task.name))
    runtime.tasks.append(task)
    runtime.live.append(task)
    runtime.unjoined += 1
    if runtime.listener:
        runtime.listener.sync(parent, "started", task, True)
    return task


def _run(runtime: Runtime, task: Task, function: Callable[[], object], starter: greenlet) -> None:
    started_at = len(runtime.trace) - 1
    starter.switch()
    _native.start_at_top()
    chosen = None
    try:
        try:
            if not runtime.closing:
                runtime.causes[len(runtime.trace)] = started_at
                runtime.record(task, BEGIN, 0, SYNC, "begin", None)
                function()
        except SystemExit:
            pass
        # Its thread-local values die now, while it can still run their finalizers.
        _native.exchange_locals(None)
        if not runtime.closing:
            number = -task.id
            if END in runtime.stops or len(runtime.trace) >= runtime.next_stop:
                task.place, task.touches = END, number
                runtime.choose(task)
            runtime.record(task, END, number, SYNC | WRITE, "end", None)
            _retire(runtime, task)
            chosen = turns.pick(runtime, task)
    except BaseException as error:
        runtime.record_exception(task, error)
    if not task.done:
        _retire(runtime, task)
    if chosen is None:
        runtime.closing, chosen = True, runtime.main
    turns.hand_over(runtime, task, chosen)
    # A finished greenlet passes control to its parent.
    task.runner.parent = chosen.runner


def _retire(runtime: Runtime, task: Task) -> None:
    task.done, task.place = True, 0
    runtime.live.remove(task)
    if task.shadow:
        task.shadow.end()
    if task.thread:
        mark_ended(task.thread)
        # The program may look at when its thread objects die.
        task.last_name, task.thread = task.name, None


def joined(runtime: Runtime, task: Task) -> None:
    """The current task has seen `task` end."""
    if task.shadow:
        _core.join(task.shadow)
    if not task.joined:
        task.joined = True
        runtime.unjoined -= 1
        if not runtime.unjoined and not runtime.closing:
            runtime.set_level(SOLO)
            runtime.objects.clear()


def unwind(runtime: Runtime, task: Task) -> None:
    """Return when `task` should raise `Abort`. The main task is the last to be stopped."""
    task.aborts += 1
    if task is runtime.main:
        stop_others(runtime)
        return
    if task.aborts > MOST_ABORTS:
        _immortals.append(task.runner)
        _retire(runtime, task)
    if task.done or not runtime.killed:
        turns.hand_over(runtime, task, runtime.main)
        runtime.main.runner.switch()
    runtime.next_stop = len(runtime.trace) + STEPS_TO_UNWIND


def stop_others(runtime: Runtime) -> None:
    """Unwind every other task, and free the locks that they leave behind."""
    runtime.closing = True
    runtime.stops = frozenset()
    runtime.length = runtime.length or len(runtime.trace)
    runtime.listener = None
    for task in runtime.live[1:]:
        if task.wait and task.wait.verb != "spin":
            near = task.wait.deadline < runtime.now + runtime.skip_left
            mode = SYNC | WRITE | BLOCKING | (MAY_EXPIRE | MOVES_CLOCK if near else 0)
            runtime.unfinished.append((task.id, task.place, task.touches, None, mode))
    while len(runtime.live) > 1:
        task = runtime.live[-1]
        runtime.killed += 1
        runtime.next_stop = len(runtime.trace) + STEPS_TO_UNWIND
        turns.hand_over(runtime, runtime.main, task)
        task.runner.switch()
    for lock, holder in list(runtime.holders.values()):
        if holder is not runtime.main:
            force_open(runtime, lock)
    if runtime.level == CONCURRENT:
        runtime.set_level(SOLO)


class _Ended:
    """Stands in for the handle of a thread that never had an OS thread."""

    def is_done(self) -> bool:
        return True

    def join(self, timeout: float | None = None) -> None:
        return None


def mark_ended(thread: threading.Thread) -> None:
    """Leave `thread` as `threading` would, for code that looks at it after the schedule."""
    fields = vars(thread)
    threading._active.pop(fields["_ident"], None)  # type: ignore[attr-defined]
    if "_is_stopped" in fields:
        fields.update(_is_stopped=True, _tstate_lock=None)
    else:
        fields["_os_thread_handle" if "_os_thread_handle" in fields else "_handle"] = _Ended()

"""Drives the controlled runtime from outside, one step at a time."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from sys import _getframe
from typing import TYPE_CHECKING, Self

from racecheck.explore import _native
from racecheck.explore.control import Control
from racecheck.explore.narrate import Labeller, Narrator
from racecheck.explore.primitives.hooks import active
from racecheck.explore.strategies.base import NEVER, Strategy
from racecheck.explore.tasks import CONCURRENT, Abort, Failure, Task
from racecheck.findings.model import Step
from racecheck.unmocked import keep_builtins

if TYPE_CHECKING:
    from racecheck.explore.runtime import Runtime

keep_builtins(globals())


def checkpoint(name: str) -> None:
    """Name this moment in the current thread, for `Stepper.run_to_checkpoint` and for reports."""
    if _native.level() == CONCURRENT:
        runtime = active.runtime
        task = runtime.current
        task.checkpoint = task.at_checkpoint = name
        try:
            runtime.give_way("checkpoint", _getframe(1), name)
        finally:
            task.at_checkpoint = None


class ScheduleFailed(AssertionError):
    """A stepped thread raised, or the driver itself blocked for good."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class _Manual(Strategy):
    """Lends the turn to `target` until `enough()`; otherwise the driver keeps it whenever it can run."""

    name = "manual"
    target: Task | None = None
    enough: Callable[[], bool]

    def choose(self, runtime: Runtime, candidates: list[Task], default: Task) -> Task:
        target, driver = self.target, runtime.main
        if target and _can_run(runtime, target) and (runtime.current is driver or not self.enough()):
            self.next_stop = 0
            return target
        self.target = None
        self.next_stop = NEVER
        if driver.wait is None or _can_run(runtime, driver):
            return driver
        self.next_stop = 0
        return default


def _can_run(runtime: Runtime, task: Task) -> bool:
    wait = task.wait
    return not task.done and (wait is None or bool(wait.ready(wait.target)) or wait.deadline <= runtime.now)


class Stepper:
    """One schedule whose every choice is the caller's. Nothing is controlled between its calls.

    No state is reset, so the caller builds the program afresh, inside `controlled`, for each `Stepper`.
    Any method that runs code raises `ScheduleFailed` if the schedule fails.
    """

    def __init__(self, label: Labeller | None = None, narrate: bool = False) -> None:
        self._control = Control(reset=False, skip=0.0).__enter__()
        self._strategy = _Manual()
        self._narrator = Narrator(label) if narrate or label else None
        self.runtime = self._control.begin(self._strategy, self._narrator)
        if self._narrator:
            self._narrator.runtime = self.runtime
        self._closed = False
        self._touched: dict[int, set[int]] = {}
        self._counted = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Unwind every thread and give the process back."""
        if not self._closed:
            self._closed = True
            self._control.__exit__(None, None, None)

    @contextmanager
    def controlled(self) -> Iterator[None]:
        """Run the block as the main thread. If it blocks, other threads run until it can go on."""
        runtime = self.runtime
        runtime.enter()
        try:
            yield
        except Abort:
            if not runtime.closing:
                raise
        finally:
            runtime.leave(None)
        if runtime.interrupt:
            raise runtime.interrupt
        if runtime.failure:
            raise ScheduleFailed(runtime.failure) from runtime.failure.exception
        if runtime.closing:
            raise RuntimeError(f"the schedule is over: {runtime.escape or '; '.join(runtime.limits)}")

    def start(self, function: Callable[[], object], name: str | None = None) -> Task:
        with self.controlled():
            threading.Thread(target=function, name=name, daemon=True).start()
        return self.runtime.tasks[-1]

    def threads(self) -> list[Task]:
        """Those that have not ended, in the order of starting."""
        return self.runtime.live[1:]

    def runnable(self) -> list[Task]:
        return [task for task in self.threads() if _can_run(self.runtime, task)]

    def step(self, task: Task, until: Callable[[], bool] = lambda: True) -> None:
        """Let `task` take one step, and more until `until()`, or until it blocks or ends."""
        self._strategy.target, self._strategy.enough = task, until
        with self.controlled():
            self.runtime.give_way("lend", _getframe())
        self.runtime.main.quiet = 0

    def run_to_shared_access(self, task: Task) -> None:
        """Run `task` until it is about to touch an object that another thread has touched."""
        self.step(
            task,
            lambda: bool(self._users().get(task.touches, {task.id}) - {task.id}) or bool(task.at_checkpoint),
        )

    def run_to_checkpoint(self, task: Task) -> str | None:
        """Returns the checkpoint's name, or None if the task blocked or ended first."""
        self.step(task, lambda: task.at_checkpoint is not None)
        return task.at_checkpoint

    def advance(self, seconds: float | None = None) -> None:
        """Move the clock on, by default to the next deadline. No thread runs."""
        runtime = self.runtime
        if seconds is None:
            due = [
                task.wait.deadline
                for task in runtime.live
                if task.wait and runtime.now < task.wait.deadline < inf
            ]
            runtime.now = min(due, default=runtime.now)
        else:
            runtime.now += seconds

    def steps(self) -> tuple[Step, ...]:
        """The schedule so far, if `narrate` or `label` was given."""
        return self._narrator.steps() if self._narrator else ()

    def _users(self) -> dict[int, set[int]]:
        for thread, _, number, _, _ in self.runtime.trace[self._counted :]:
            if number:
                self._touched.setdefault(number, set()).add(thread)
        self._counted = len(self.runtime.trace)
        return self._touched

"""Where Go starts a goroutine.

A thread that ends takes no shared lock here. One that did would order itself before every later thread,
and hide races that the real scheduler has.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

Predicate = Callable[[], bool]
_KEPT_THREADS = 256


def remaining(deadline: float | None) -> float | None:
    """The timeout that is left until a deadline of `time.monotonic`."""
    return None if deadline is None else max(0.0, deadline - time.monotonic())


def never() -> bool:
    return False


class _Task(threading.Thread):
    def __init__(self, name: str, work: Callable[[], None], is_parked: Predicate) -> None:
        super().__init__(name=name, daemon=True)
        self._work = work
        self._changed = threading.Condition()
        self._is_parked = is_parked
        self._ended = False

    def run(self) -> None:
        try:
            self._work()
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify_all()

    def park(self, is_parked: Predicate) -> None:
        with self._changed:
            self._is_parked = is_parked
            self._changed.notify_all()

    def settle(self, deadline: float | None) -> bool:
        """Waits until it ends or parks. Returns False if it was parked all along."""
        with self._changed:
            if not self._ended and self._is_parked():
                return False
            self._changed.wait_for(lambda: self._ended or self._is_parked(), remaining(deadline))
            ended = self._ended
        if ended:
            self.join()
        return True


def park(is_parked: Predicate) -> None:
    """Says that the calling task, if it is one, cannot go on for as long as `is_parked` holds."""
    if isinstance(task := threading.current_thread(), _Task):
        task.park(is_parked)


class Tasks:
    """Runs each task on a thread of its own. `on_crash` gets what a task raises."""

    def __init__(self, on_crash: Callable[[Exception], None]) -> None:
        self._on_crash = on_crash
        self._lock = threading.Lock()
        self._running: list[_Task] = []
        self._prune_at = _KEPT_THREADS

    def spawn(self, name: str, work: Callable[[], None], is_parked: Predicate = never) -> None:
        """`is_parked` says that the task cannot go on until some other work is done, or time passes."""

        def run() -> None:
            try:
                work()
            except Exception as error:
                self._on_crash(error)

        task = _Task(name, run, is_parked)
        with self._lock:
            task.start()
            self._running.append(task)
            if len(self._running) > self._prune_at:
                self._running = [each for each in self._running if each.is_alive()]
                self._prune_at = _KEPT_THREADS + 2 * len(self._running)

    def finish_ready(self, deadline: float | None = None) -> bool:
        """Lets every task run until it ends or parks. Returns whether there was one to run."""
        with self._lock:
            running = list(self._running)
        ran = [each for each in running if each.settle(deadline)]
        ended = {each for each in ran if not each.is_alive()}
        with self._lock:
            self._running = [each for each in self._running if each not in ended]
        return bool(ran)


class InlineTasks(Tasks):
    """Keeps tasks until `finish_ready` runs them on the calling thread."""

    def __init__(self, on_crash: Callable[[Exception], None]) -> None:
        super().__init__(on_crash)
        self._pending: list[tuple[Callable[[], None], Predicate]] = []

    def spawn(self, name: str, work: Callable[[], None], is_parked: Predicate = never) -> None:
        self._pending.append((work, is_parked))

    def finish_ready(self, deadline: float | None = None) -> bool:
        pending, self._pending = self._pending, []
        ran = False
        for work, is_parked in pending:
            if is_parked():
                self._pending.append((work, is_parked))
            else:
                work()
                ran = True
        return ran

"""The threads of one example of a machine: who runs when, and what the detector is told."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from math import inf
from types import FrameType
from typing import TYPE_CHECKING

from racecheck.explore import failures
from racecheck.explore.stepping import ScheduleFailed, Stepper
from racecheck.explore.strategies.base import NEVER, Strategy
from racecheck.explore.tasks import CONCURRENT, Task
from racecheck.shadow import _core
from racecheck.shadow.effects import Mark

if TYPE_CHECKING:
    from racecheck.explore.runtime import Runtime

MOST_STEPS_TO_SETTLE = 200_000
MOST_STEPS_TO_AN_UNLOCK = 500
_FRAMES_OF_A_LOCK = 8

Pick = Callable[[list[Task]], Task | None]
"""Given the threads that can run, returns the next, or None to give the turn back to the rule."""


class _Lending(Strategy):
    name = "machine"
    pick: Pick | None = None
    each_step = False
    sees_accesses = True
    forced_turns = 0

    def choose(self, runtime: Runtime, candidates: list[Task], default: Task) -> Task:
        driver = runtime.main
        if driver not in candidates:
            chosen, self.next_stop = default, 0
            self.forced_turns += 1
        elif self.pick and (picked := self.pick([each for each in candidates if each is not driver])):
            chosen, self.next_stop = picked, 0 if self.each_step else NEVER
        else:
            chosen, self.next_stop, self.pick = driver, NEVER, None
        if chosen is driver or not self.sees_accesses:
            # Without its writes, any loop would look like a spin.
            chosen.spin_check, chosen.anchor = NEVER, -1
        return chosen


@cache
def _nobody() -> _core.Thread:
    """The detector ignores all that a thread does after its end."""
    thread = _core.Thread("nobody", False)
    thread.end()
    return thread


def _is_inside_our_lock(frame: FrameType | None) -> bool:
    for _ in range(_FRAMES_OF_A_LOCK):
        if frame is None:
            break
        if _core.code_mark(frame.f_code) == Mark.BOOKKEEPING and "racecheck" in frame.f_code.co_filename:
            return True
        frame = frame.f_back
    return False


class Threads(Stepper):
    """The detector must be on. Threads run only from inside `acting`.

    Without `may_spin`, only `take_steps` reports each access to the runtime. That halves the cost, and the
    detector sees as much, but a loop that waits for a flag is no longer recognised.
    """

    def __init__(self, may_spin: bool) -> None:
        super().__init__()
        self._lending = self.runtime.strategy = _Lending()
        self._may_spin = may_spin
        self._stops_at_checkpoints = False
        self._last = 0

    @contextmanager
    def acting(self) -> Iterator[None]:
        with self.controlled():
            self._see_accesses(self._may_spin)
            yield

    @contextmanager
    def unobserved(self) -> Iterator[None]:
        task = self.runtime.current
        shadow, task.shadow = task.shadow, _nobody()
        task.shadow.enter()
        try:
            yield
        finally:
            task.shadow = shadow
            if shadow:
                shadow.enter()

    def checkpoint(self, name: str) -> None:
        task = self.runtime.current
        if task.checkpoint != name:
            task.checkpoint = name
            if self._stops_at_checkpoints and task is not self.runtime.main:
                self.runtime.give_way("checkpoint", sys._getframe(1), name)

    def by_name(self) -> dict[str, Task]:
        """The live threads. Of several with one name, the later ones are `name #2` and so on."""
        seen: Counter[str] = Counter()
        named = {}
        for task in self.threads():
            seen[task.name] += 1
            named[task.name if seen[task.name] == 1 else f"{task.name} #{seen[task.name]}"] = task
        return named

    def forced_turns(self) -> int:
        """How often a thread has run because the machine itself was blocked."""
        return self._lending.forced_turns

    def has_deadline(self) -> bool:
        return any(task.wait and self.runtime.now < task.wait.deadline < inf for task in self.threads())

    # Lending the turn.

    def take_steps(self, task: Task, steps: int) -> None:
        left = steps + 1

        def pick(ready: list[Task]) -> Task | None:
            nonlocal left
            if task not in ready:
                return None
            # A pause inside a lock's own code, or in the machine's, is the same as one just before it.
            if task is not self.runtime.current or not (
                task.shadow is _nobody() or _is_inside_our_lock(sys._getframe(3))
            ):
                left -= 1
            return task if left >= 0 and (left or task is not self.runtime.current) else None

        self._lend(pick, each_step=True)

    def take_critical_section(self, task: Task) -> None:
        """Until it has held a lock and holds none, or until it blocks or ends."""
        has_held, left = False, iter(range(MOST_STEPS_TO_AN_UNLOCK))

        def pick(ready: list[Task]) -> Task | None:
            nonlocal has_held
            holds = task in self._holders().values()
            if task not in ready or (has_held and not holds) or next(left, None) is None:
                return None
            has_held |= holds
            return task

        self._lend(pick, each_step=True)

    def take_turn(self, task: Task) -> None:
        """Until its next checkpoint, or until it blocks, gives way or ends."""
        once = iter([task])
        self._lend(lambda ready: next(once, None) if task in ready else None, checkpoints=True)

    def take_turns(self, turns: int, without: Task | None) -> None:
        left = iter(range(turns))
        self._lend(
            lambda ready: None if next(left, None) is None else self._next(ready, without), checkpoints=True
        )

    def settle(self, without: Task | None = None) -> None:
        trace = self.runtime.trace
        limit = len(trace) + MOST_STEPS_TO_SETTLE
        self._lend(lambda ready: self._next(ready, without) if len(trace) < limit else None)
        if len(trace) >= limit and (busy := [each.name for each in self.runnable() if each is not without]):
            raise AssertionError(
                f"the threads do not come to rest: after {MOST_STEPS_TO_SETTLE:,} steps in which no time"
                f" passed, these still run: {', '.join(busy)}"
            )

    def _next(self, ready: list[Task], without: Task | None) -> Task | None:
        ready = [each for each in ready if each is not without]
        if not ready:
            return None
        chosen = next((each for each in ready if each.number > self._last), ready[0])
        self._last = chosen.number
        return chosen

    def _lend(self, pick: Pick, each_step: bool = False, checkpoints: bool = False) -> None:
        lending = self._lending
        lending.pick, lending.each_step, self._stops_at_checkpoints = pick, each_step, checkpoints
        self._see_accesses(self._may_spin or each_step)
        try:
            self.runtime.give_way("lend", sys._getframe())
        finally:
            lending.pick, self._stops_at_checkpoints = None, False
        self._see_accesses(self._may_spin)

    def _see_accesses(self, wanted: bool) -> None:
        self._lending.sees_accesses = wanted
        if wanted:
            self.runtime.enter()
        elif self.runtime.level == CONCURRENT:
            self.runtime.main.spin_check = NEVER
            _core.observe(None)

    # Locks.

    def _holders(self) -> dict[int, Task]:
        """By the id of the lock."""
        tasks = {id(task.shadow.info): task for task in self.threads() if task.shadow}
        return {
            lock: tasks[id(info)]
            for info, held, _ in _core.threads()
            if id(info) in tasks
            for lock, _ in held
        }

    def is_inside_a_critical_section(self) -> bool:
        """Whether we have paused some thread that holds a lock."""
        paused = self.runnable()
        return bool(paused) and (
            any(task in paused for task in self._holders().values())
            or any(_is_inside_our_lock(task.runner.gr_frame) for task in paused)
        )

    def check_for_deadlock(self) -> None:
        """An idle worker may wait for ever, but not for a lock whose holder waits for a lock in turn."""
        holders = self._holders()
        awaits = {
            task: holders[id(task.wait.target)]
            for task in self.threads()
            if task.wait and task.wait.deadline == inf and id(task.wait.target) in holders
        }
        while free := [task for task, holder in awaits.items() if holder not in awaits]:
            del awaits[free[0]]
        if awaits:
            raise ScheduleFailed(failures.stuck(self.runtime, "deadlock"))

"""Recognises a loop that cannot end until another thread writes.

A task that has only read for a while gets an anchor: a place and the values of its local variables.
If it comes back to the anchor with the same values, the lap changed nothing. Anchors move at
doubling intervals, as in Brent's cycle detection, so a long computation pays for only a few.
"""

from __future__ import annotations

import sys
from collections import Counter
from inspect import CO_OPTIMIZED
from types import FrameType, WrapperDescriptorType

from racecheck.explore.events import ITERATES, SYNC, WRITE, Event, conflict
from racecheck.explore.stacks import is_ours
from racecheck.explore.tasks import Task
from racecheck.unmocked import keep_builtins

keep_builtins(globals())

DEEPEST_STACK = 24
_BY_VALUE = frozenset({int, float, str})


def completes_a_lap(task: Task, place: int, target: object, frame: FrameType, trace: list[Event]) -> bool:
    """Called before a step at the task's anchor, or when its quiet spell reaches `spin_check`."""
    index = len(trace)
    if place == task.anchor and task.quiet:
        if (_identity(target), local_state(frame)) == task.anchor_state:
            if not _advances_a_loop(task, trace):
                task.stalls += 1
                return True
            task.anchor = -1
        if index - task.anchor_index > task.spin_check // 4:
            task.anchor = -1
    if task.quiet >= task.spin_check:
        task.spin_check = 2 * task.quiet + 2
        task.anchor, task.anchor_index, task.anchor_state = (
            place,
            index,
            (_identity(target), local_state(frame)),
        )
        task.stalls = 0
    return False


def _advances_a_loop(task: Task, trace: list[Event]) -> bool:
    """A loop over equal items changes no variable. An inner loop would take more than one step a lap."""
    lap = trace[task.anchor_index :]
    return 1 in Counter(event[2] for event in lap if event[0] == task.id and event[4] & ITERATES).values()


def _identity(value: object) -> object:
    """Each lap may make its own iterator, and whether that gets the last one's address is chance."""
    kind = type(value)
    if kind in _BY_VALUE:
        return value
    return id(kind) if type(vars(kind).get("__next__")) is WrapperDescriptorType else id(value)


def local_state(innermost: FrameType) -> list[object]:
    state: list[object] = []
    frame: FrameType | None = innermost
    for _ in range(DEEPEST_STACK):
        if frame is None:
            break
        if not is_ours(frame):
            state.append(frame.f_lasti)
            if frame.f_code.co_flags & CO_OPTIMIZED:
                variables = frame.f_locals
                state += map(_identity, variables.values())
                # Before 3.13 the frame keeps this copy, and with it objects that the program lets go.
                if type(variables) is dict and sys.getrefcount(variables) <= 3:
                    variables.clear()
        frame = frame.f_back
    return state


class Lap:
    """The reads of a lap that changed nothing. The next can differ only after a write to one of them."""

    def __init__(self, task: Task, trace: list[Event], tasks: list[Task]) -> None:
        self._task = task
        self._trace = trace
        self._tasks = tasks
        self._reads: set[Event] = set()
        self._scanned = task.anchor_index
        self.waker: int | None = None

    def disturbed(self) -> bool:
        while self.waker is None and self._scanned < len(self._trace):
            event = self._trace[self._scanned]
            if event[0] == self._task.id:
                self._reads.add(event)
            elif self._is_progress(event) and any(conflict(event, read) for read in self._reads):
                self.waker = self._scanned
            self._scanned += 1
        return self.waker is not None

    def _is_progress(self, event: Event) -> bool:
        """Two threads that poll under one lock must not keep waking each other."""
        if event[4] & SYNC and any(
            task.id == event[0] and task.stalls and not task.done for task in self._tasks
        ):
            return False
        return bool(event[4] & WRITE)

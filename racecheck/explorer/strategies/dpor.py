"""Optimal dynamic partial order reduction: sleep sets and wakeup trees.

After Abdulla, Aronis, Jonsson and Sagonas, "Optimal dynamic partial order reduction" (POPL 2014).
One departure: an object has no name that holds across runs, only its number by first touch. A step kept
from an earlier run is looked up in this one by its causal past. If it is not there, it is assumed to touch
any object that the two runs do not number alike. That can cost a redundant schedule, and never loses one.
"""

from __future__ import annotations

from itertools import accumulate
from typing import TYPE_CHECKING

from racecheck.explorer.runtime.strategy import NEVER, Systematic
from racecheck.explorer.trace.events import INSERTS, MAY_EXPIRE, MOVES_CLOCK, SPANS, Event, Span, conflict
from racecheck.explorer.trace.happens_before import Analysis
from racecheck.primitives.base import RESIZES, SYNC, VARIES, WRITE
from racecheck.unmocked import keep_builtins

if TYPE_CHECKING:
    from racecheck.explorer.runtime.schedule import Schedule
    from racecheck.explorer.runtime.tasks import Task

keep_builtins(globals())

Branch = tuple[Event, int, list["Branch"]]
"""A node of a wakeup tree: a step, its past, and the branches that are to follow it."""

MAX_WORK = 20_000_000


class Dpor(Systematic):
    name = "dpor"

    def __init__(self, max_work: int = MAX_WORK) -> None:
        self._max_work = max_work
        self.ignores_short_sleeps = True
        self._start_over()

    def _start_over(self) -> None:
        self._exact = True
        self._analysis = Analysis()
        self._asleep: list[tuple[Event, ...]] = [()]
        self._branches: dict[int, list[Branch]] = {}
        self._plan: list[Event] = []
        self._fork = 0
        self._planned = 0
        self._redundant_from = NEVER

    def begin(self) -> None:
        self._planned = len(self._plan)
        self._redundant_from = NEVER
        self._stop_after(0, 0)

    def _stop_after(self, index: int, thread: int) -> None:
        plan, planned = self._plan, self._planned
        while index < planned and plan[index][0] == thread:
            index += 1
        self.next_stop = index if index < planned else NEVER

    def choose(self, schedule: Schedule, candidates: list[Task], default: Task) -> Task:
        index = len(schedule.trace)
        if index < self._planned:
            wanted = self._plan[index][0]
            for task in candidates:
                if task.id == wanted:
                    self._stop_after(index, wanted)
                    return task
            self._planned, self.next_stop = index, NEVER
        if index < self._fork:
            return default
        asleep = self._sleepers(schedule.trace)
        if asleep:
            sleeping = {event[0] for event in asleep}
            if default.id in sleeping:
                return next((task for task in candidates if task.id not in sleeping), default)
        return default

    def _sleepers(self, trace: list[Event]) -> tuple[Event, ...]:
        """Extend the sleep sets to the end of `trace`, and return the last."""
        sets = self._asleep
        asleep = sets[-1]
        index = len(sets) - 1
        while asleep and index < len(trace):
            event = trace[index]
            for sleeper in asleep:
                if sleeper[0] == event[0]:
                    self._redundant_from = min(self._redundant_from, index)
                elif not conflict(sleeper, event):
                    continue
                asleep = tuple(each for each in asleep if each is not sleeper)
            sets.append(asleep)
            index += 1
        sets += [()] * (len(trace) - index)
        return asleep

    def end(self, schedule: Schedule) -> None:
        trace, fork = schedule.trace, self._fork
        self.work += len(trace)
        if trace[:fork] != self._plan[:fork]:
            pairs = enumerate(zip(trace, self._plan, strict=False))
            self.diverged_at = next((index for index, (got, due) in pairs if got != due), len(trace))
            self.finished = True
            return
        if schedule.clock.short_sleeps and schedule.clock.short_sleeps.may_matter:
            self.ignores_short_sleeps = False
            self._start_over()
            return
        self._sleepers(trace)
        followed = min(self._planned, len(trace))
        if followed < len(self._plan):
            # A timeout cannot fire early once the allowance is spent. Anything else is a gap.
            self._exact &= bool(self._plan[followed][4] & MOVES_CLOCK)
        for index in [each for each in self._branches if each > min(followed, self._redundant_from)]:
            self._exact &= followed == len(self._plan)
            del self._branches[index]
        if trace:
            self._reverse_races(schedule)
        if not self.finished:
            self._backtrack(trace)
        self.open_forks = len(self._branches)

    def _reverse_races(self, schedule: Schedule) -> None:
        ran = len(schedule.trace)
        trace = schedule.trace + schedule.unfinished
        races, clocks, pasts = self._analysis.of(trace, schedule.causes, ran, self._fork)
        if len(races) * ran > self._max_work:
            self.gave_up = self.finished = True
            return
        self.work += len(races) * ran // 16
        newest: list[int] = []
        by_past: dict[int, Event] = {}
        for earlier, later in races:
            if earlier >= self._redundant_from:
                continue
            first = trace[earlier]
            thread = first[0]
            indexes = [
                index
                for index in range(earlier + 1, ran)
                if clocks[index][thread] < earlier and trace[index][0] != thread
            ]
            sequence = [*map(trace.__getitem__, indexes), _moved_before(trace[later], first)]
            for sleeper in self._asleep[earlier]:
                if _may_go_first(sleeper, sequence, NEVER) is not None:
                    break
            else:
                if not newest:
                    newest = [*accumulate((max(event[2], _key_number(event)) for event in trace), max)]
                    by_past = dict(zip(pasts, trace, strict=True))
                its_pasts = [*map(pasts.__getitem__, indexes), pasts[later]]
                _insert(self._branches.setdefault(earlier, []), sequence, its_pasts, by_past, newest[earlier])

    def _backtrack(self, trace: list[Event]) -> None:
        branches = self._branches
        while branches:
            fork = max(branches)
            if not branches[fork] or fork >= len(trace):
                del branches[fork]
                continue
            event, _, children = branches[fork].pop(0)
            asleep = (*self._asleep[fork], trace[fork])
            if any(sleeper[0] == event[0] for sleeper in asleep):
                continue
            self._asleep[fork:] = [asleep]
            self._fork, self._plan = fork, [*trace[:fork], event]
            while children:
                if len(children) > 1:
                    branches[len(self._plan)] = children[1:]
                event, _, children = children[0]
                self._plan.append(event)
            return
        self.finished, self.complete = True, self._exact


def _key_number(event: Event) -> int:
    key = event[3]
    if type(key) is Span:
        return max(key.used)
    return -key if type(key) is int and key < 0 else 0


def _moved_before(event: Event, other: Event) -> Event:
    """The most that `event` may do once it goes before `other`, whose effect it will no longer see."""
    key, mode = event[3:]
    if type(key) is Span:
        return (*event[:3], Span(key.used, key.used), mode | WRITE) if mode & VARIES else event
    if mode & MAY_EXPIRE:
        mode |= MOVES_CLOCK | WRITE
    elif mode & SYNC:
        mode |= WRITE if mode & VARIES else 0
    elif other[4] & RESIZES and mode & (VARIES | RESIZES):
        mode |= WRITE | RESIZES | INSERTS
    return event if mode == event[4] else (*event[:4], mode)


def _may_go_first(step: Event, sequence: list[Event], newest: int) -> int | None:
    """Whether a schedule that starts with `step` can cover `sequence` (it is a "weak initial").

    Returns where its thread first appears in the sequence, or the length; None if it cannot go first.
    Objects numbered above `newest` have other numbers in the run that `step` came from.
    """
    thread = step[0]
    for position, event in enumerate(sequence):
        if event[0] == thread:
            for index in range(position):
                if conflict(sequence[index], event):
                    return None
            return position
    _, point, number, key, mode = step
    key_is_foreign = _key_number(step) > newest
    for event in sequence:
        if (either := mode | event[4]) & SPANS:
            are_foreign = min(max(each[2], _key_number(each)) for each in (step, event)) > newest
            if conflict(step, event) or (are_foreign and either & WRITE and not either & SYNC):
                return None
            continue
        same_object = (
            event[2] if number > newest and event[2] > newest and not (mode ^ event[4]) & SYNC else number
        )
        same_key = event[3] if key_is_foreign and _key_number(event) > newest else key
        if conflict((thread, point, same_object, same_key, mode), event):
            return None
    return len(sequence)


def _insert(
    branches: list[Branch], sequence: list[Event], pasts: list[int], by_past: dict[int, Event], newest: int
) -> None:
    while sequence:
        for event, past, children in branches:
            position: int | None
            if event[0] == sequence[0][0]:
                position = 0
            elif twin := by_past.get(past):
                position = _may_go_first((*twin[:4], event[4]), sequence, NEVER)
            else:
                position = _may_go_first(event, sequence, newest)
            if position is not None:
                if not children:
                    return
                del sequence[position : position + 1], pasts[position : position + 1]
                branches = children
                break
        else:
            for event, past in zip(sequence, pasts, strict=True):
                branches.append((event, past, []))
                branches = branches[-1][2]
            return

"""Strategies that draw schedules at random. They choose only where threads have been seen to share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from math import inf
from random import Random
from typing import TYPE_CHECKING

from racecheck.explorer.runtime.strategy import Strategy
from racecheck.explorer.strategies.delays import Delays
from racecheck.explorer.trace.events import BLOCKING, END, Event, shared_steps
from racecheck.explorer.trace.numbering import releases
from racecheck.explorer.trace.timeline import Draw
from racecheck.primitives.base import SYNC, VARIES, WRITE
from racecheck.shadow import _core
from racecheck.unmocked import keep_builtins

if TYPE_CHECKING:
    from racecheck.explorer.runtime.schedule import Schedule
    from racecheck.explorer.runtime.tasks import Task

keep_builtins(globals())

ALWAYS_LEARN_FROM, THEN_LEARN_EVERY = 12, 5
MANY_CHOICES = 1_000
CROWD = 5


class _OwnRandom(Random):
    """Beneath the patch that watches the program's draws, which would cost more than they do."""

    random = _core.intercept(Random.random, None)
    getrandbits = _core.intercept(Random.getrandbits, None)


def _only_looks(mode: int) -> bool:
    """A try that succeeded writes, but would only have looked had it come earlier."""
    return mode & (SYNC | BLOCKING) == SYNC and bool(mode & VARIES or not mode & WRITE)


class Contention:
    """The points at which threads conflict, and how often a run passes each."""

    def __init__(self) -> None:
        self.points: set[int] = set()
        self.visits: dict[int, int] = {}
        self.is_long = False
        self.roles: dict[int, frozenset[int]] = {}
        """For each thread, the points at which it was first seen to conflict."""
        self.has_crowd = False
        self.locations: list[frozenset[int]] = []
        """For each shared location, the points that touch it."""
        self.visits_by_thread: Counter[tuple[int, int]] = Counter()
        self._runs = 0

    def start_over(self) -> None:
        """Later schedules will show more steps."""
        self._runs = 0

    def learn(self, schedule: Schedule) -> None:
        self._runs += 1
        if self.is_long and self._runs & (self._runs - 1):  # Then only at powers of two.
            return
        if not self.is_long and self._runs > ALWAYS_LEARN_FROM and self._runs % THEN_LEARN_EVERY:
            return
        shared = [schedule.trace[index] for index in shared_steps(schedule.trace)]
        # Pausing before a release or an end matters only to a thread that looks without blocking.
        probed = {number for _, _, number, _, mode in shared if _only_looks(mode)}
        for _, point, number, _, _ in shared:
            if number in probed or not (point == END or point in releases):
                self.points.add(point)
        self.points |= schedule.exposed
        self.visits |= Counter(event[1] for event in schedule.trace if event[1] in self.points)
        self.is_long = sum(self.visits.values()) > MANY_CHOICES
        if not self.is_long:
            self._learn_locations([event for event in shared if event[1] in self.points])
        self._learn_roles(schedule, shared)

    def _learn_locations(self, shared: list[Event]) -> None:
        touching: dict[object, set[int]] = {}
        for _, point, number, key, _ in shared:
            if number > 0:
                touching.setdefault((number, key), set()).add(point)
        self.locations = list(dict.fromkeys(map(frozenset, touching.values())))
        self.visits_by_thread = Counter(event[:2] for event in shared)

    def _learn_roles(self, schedule: Schedule, shared: list[Event]) -> None:
        if len(schedule.tasks) > CROWD and any(task.id not in self.roles for task in schedule.tasks):
            seen: dict[int, set[int]] = {task.id: set() for task in schedule.tasks}
            for thread, point, *_ in shared:
                seen[thread].add(point)
            self.roles = {thread: frozenset(points) for thread, points in seen.items()} | self.roles
            sizes = Counter(self.roles.values())
            self.has_crowd = len(sizes) > 2 and max(sizes.values()) >= CROWD


class Sampler(Strategy):
    def __init__(self, seed: int, contention: Contention | None = None) -> None:
        self.random = _OwnRandom(f"{self.name} {seed}")
        self.contention = contention or Contention()
        self.stops = self.contention.points
        self._delays = Delays(self.random)
        self._eagerness = 0.0
        self._eager: dict[Task, tuple[object, bool]] = {}

    def begin(self) -> None:
        self._eagerness = self.random.choice((0.1, 0.5, 1.0))
        self._eager.clear()
        self._delays.begin()

    def draw(self, schedule: Schedule, at: Draw, ahead: Callable[[], list[float]]) -> int:
        return self._delays.draw(schedule, at.point, ahead)

    def willing(self, schedule: Schedule, candidates: list[Task], default: Task) -> list[Task]:
        """The candidates, less a task that yields and some of the timers that could fire early."""
        if schedule.current.yielding and len(candidates) > 1:
            candidates = [task for task in candidates if task is not schedule.current]
        if not schedule.timed_waits:
            return candidates
        return [
            task for task in candidates if task is default or self._is_willing(schedule, task)
        ] or candidates

    def _is_willing(self, schedule: Schedule, task: Task) -> bool:
        wait = task.wait
        if task.can_run(schedule.clock.now):
            return True
        if self._eager.get(task, (None,))[0] is not wait:
            self._eager[task] = (wait, self.random.random() < self._eagerness)
        return self._eager[task][1]

    def end(self, schedule: Schedule) -> None:
        self.contention.learn(schedule)
        self._delays.learn(schedule)


class RandomWalk(Sampler):
    """Switches with a chance that differs from schedule to schedule, so that long runs happen too."""

    name = "random"

    def begin(self) -> None:
        super().begin()
        self._restlessness = self.random.choice((1.0, 0.5, 0.2, 0.05))
        self._drawn = self.random.random()

    def goes_on(self, schedule: Schedule, point: int) -> bool:
        if self._drawn < self._restlessness:
            return False
        self._drawn = self.random.random()
        return True

    def choose(self, schedule: Schedule, candidates: list[Task], default: Task) -> Task:
        if default is schedule.current:
            drawn, self._drawn = self._drawn, self.random.random()
            if drawn >= self._restlessness:
                return default
        return self.random.choice(self.willing(schedule, candidates, default))


class Pos(Sampler):
    """Partial order sampling (Yuan, Yang and Gu, CAV 2018).

    The step of highest priority goes next, and the steps that race with it draw new priorities.
    """

    name = "pos"

    def begin(self) -> None:
        super().begin()
        self._priorities: dict[Task, float] = {}

    def choose(self, schedule: Schedule, candidates: list[Task], default: Task) -> Task:
        priorities = self._priorities
        candidates = self.willing(schedule, candidates, default)
        for task in candidates:
            if task not in priorities:
                priorities[task] = self.random.random()
        chosen = self._best(schedule, candidates)
        for task in candidates:
            if task is chosen or (task.touches and task.touches == chosen.touches):
                del priorities[task]
        return chosen

    def _best(self, schedule: Schedule, candidates: list[Task]) -> Task:
        return max(candidates, key=self._priorities.__getitem__)


class ByPriority(Sampler):
    """The thread of highest priority runs. Each draws one when it first could."""

    def begin(self) -> None:
        super().begin()
        self._priorities: dict[Task, float] = {}
        self._lowest = 0.0

    def _demote(self, task: Task) -> None:
        self._priorities[task] = self._lowest = self._lowest - 1

    def _highest(self, schedule: Schedule, candidates: list[Task], default: Task) -> Task:
        priorities = self._priorities
        for task in candidates:
            if task not in priorities:
                priorities[task] = self.random.random()
        return max(self.willing(schedule, candidates, default), key=priorities.__getitem__)

    def _is_highest(self, schedule: Schedule) -> bool:
        priorities, now = self._priorities, schedule.clock.now
        own = priorities.get(schedule.current, -inf)
        for task in schedule.live:  # noqa: SIM110, since a generator would double the cost
            if priorities.get(task, inf) > own and task.can_run(now):
                return False
        return True


class Pct(ByPriority):
    """Probabilistic concurrency testing (Burckhardt, Kothari, Musuvathi and Nagarakatte, ASPLOS 2010).

    The thread of highest priority runs, and drops to the lowest at a few change points. The paper
    draws those evenly from all steps. A third of ours are; the rest are drawn evenly from points, or
    favour rare ones, so that a line which runs once is not drowned by a loop.
    """

    name = "pct"
    anywhere = 0.7
    """The chance that a change point may be any visit to its point, not just the first or second."""

    def begin(self) -> None:
        super().begin()
        self._visits: dict[int, int] = {}
        self._changes: set[tuple[int, int]] = set()
        if visits := self.contention.visits:
            draw = self.random
            for _ in range(draw.choice((1, 1, 1, 2, 2, 3, 4))):
                slant = draw.choice((1, 0, -1))
                [point] = draw.choices(list(visits), [count**slant for count in visits.values()])
                among = visits[point] if draw.random() < self.anywhere else min(visits[point], 2)
                self._changes.add((point, draw.randint(1, among)))
                self._visits[point] = 0
        # In a long run a woken thread of higher priority waits for a change point, which is far cheaper.
        self.stops = self._visits if self.contention.is_long else self.contention.points

    def goes_on(self, schedule: Schedule, point: int) -> bool:
        visits = self._visits.get(point)
        if (visits is not None and (point, visits + 1) in self._changes) or not self._is_highest(schedule):
            return False
        if visits is not None:
            self._visits[point] = visits + 1
        return True

    def choose(self, schedule: Schedule, candidates: list[Task], default: Task) -> Task:
        current, changes = schedule.current, False
        if current.point in self._visits:
            self._visits[current.point] += 1
            changes = (current.point, self._visits[current.point]) in self._changes
            if changes:
                self._pass(current.point)
        if changes or current.yielding:
            self._demote(current)
        return self._highest(schedule, candidates, default)

    def _pass(self, point: int) -> None:
        self._changes.remove((point, self._visits[point]))
        if all(each != point for each, _ in self._changes):
            del self._visits[point]


class PctByRole(Pct):
    """For a crowd of like threads and a few others, of which PCT would seldom run one at the right moment.

    The test starts all its threads first, and a change point switches to a role drawn evenly.
    """

    name = "pct by role"
    anywhere = 0.2

    def choose(self, schedule: Schedule, candidates: list[Task], default: Task) -> Task:
        self._priorities.setdefault(schedule.main, 1.0)
        lowest = self._lowest
        chosen = super().choose(schedule, candidates, default)
        if self._lowest == lowest or schedule.current.yielding:
            return chosen
        by_role: dict[object, list[Task]] = {}
        for task in self.willing(schedule, candidates, default):
            if task is not schedule.current:
                by_role.setdefault(self.contention.roles.get(task.id), []).append(task)
        if by_role:
            chosen = self.random.choice(self.random.choice(list(by_role.values())))
            self._priorities[chosen] = max(self._priorities.values()) + 1
        return chosen

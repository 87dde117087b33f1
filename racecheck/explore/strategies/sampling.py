"""Strategies that draw schedules at random. They choose only where threads have been seen to share."""

from __future__ import annotations

from collections import Counter
from random import Random
from typing import TYPE_CHECKING

from racecheck.explore.accesses import releases
from racecheck.explore.events import BLOCKING, END, SYNC, WRITE, Event, shared_steps
from racecheck.explore.strategies.base import Strategy
from racecheck.unmocked import keep_builtins

if TYPE_CHECKING:
    from racecheck.explore.runtime import Runtime
    from racecheck.explore.tasks import Task

keep_builtins(globals())

ALWAYS_LEARN_FROM, THEN_LEARN_EVERY = 12, 5
MANY_CHOICES = 1_000
CROWD = 5


class Sharing:
    """The places at which threads conflict, and how often a run passes each."""

    def __init__(self) -> None:
        self.places: set[int] = set()
        self.visits: dict[int, int] = {}
        self.is_long = False
        self.roles: dict[int, frozenset[int]] = {}
        """For each thread, the places at which it was first seen to conflict."""
        self.has_crowd = False
        self.locations: list[frozenset[int]] = []
        """For each shared location, the places that touch it."""
        self.visits_by_thread: Counter[tuple[int, int]] = Counter()
        self._runs = 0

    def learn(self, runtime: Runtime) -> None:
        self._runs += 1
        if self._runs > (2 if self.is_long else ALWAYS_LEARN_FROM) and self._runs % THEN_LEARN_EVERY:
            return
        shared = [runtime.trace[index] for index in shared_steps(runtime.trace)]
        # Pausing before a release or an end matters only to a thread that looks without blocking.
        probed = {number for _, _, number, _, mode in shared if mode & (SYNC | BLOCKING | WRITE) == SYNC}
        for _, place, number, _, _ in shared:
            if number in probed or not (place == END or place in releases):
                self.places.add(place)
        self.places |= runtime.exposed
        self.visits |= Counter(event[1] for event in runtime.trace if event[1] in self.places)
        self.is_long = sum(self.visits.values()) > MANY_CHOICES
        if not self.is_long:
            self._learn_locations([event for event in shared if event[1] in self.places])
        self._learn_roles(runtime, shared)

    def _learn_locations(self, shared: list[Event]) -> None:
        touching: dict[object, set[int]] = {}
        for _, place, number, key, _ in shared:
            if number > 0:
                touching.setdefault((number, key), set()).add(place)
        self.locations = list(dict.fromkeys(map(frozenset, touching.values())))
        self.visits_by_thread = Counter(event[:2] for event in shared)

    def _learn_roles(self, runtime: Runtime, shared: list[Event]) -> None:
        if len(runtime.tasks) > CROWD and any(task.id not in self.roles for task in runtime.tasks):
            seen: dict[int, set[int]] = {task.id: set() for task in runtime.tasks}
            for thread, place, *_ in shared:
                seen[thread].add(place)
            self.roles = {thread: frozenset(places) for thread, places in seen.items()} | self.roles
            sizes = Counter(self.roles.values())
            self.has_crowd = len(sizes) > 2 and max(sizes.values()) >= CROWD


class Sampler(Strategy):
    def __init__(self, seed: int, sharing: Sharing | None = None) -> None:
        self.random = Random(f"{self.name} {seed}")
        self.sharing = sharing or Sharing()
        self.stops = self.sharing.places
        self._eagerness = 0.0
        self._eager: dict[Task, tuple[object, bool]] = {}

    def begin(self) -> None:
        self._eagerness = self.random.choice((0.1, 0.5, 1.0))
        self._eager.clear()

    def willing(self, runtime: Runtime, candidates: list[Task], default: Task) -> list[Task]:
        """The candidates, less a task that gives way and some of the timers that could fire early."""
        if runtime.current.yielding and len(candidates) > 1:
            candidates = [task for task in candidates if task is not runtime.current]
        if not runtime.timed_waits:
            return candidates
        return [
            task for task in candidates if task is default or self._is_willing(runtime, task)
        ] or candidates

    def _is_willing(self, runtime: Runtime, task: Task) -> bool:
        wait = task.wait
        if wait is None or wait.deadline <= runtime.now or wait.ready(wait.target):
            return True
        if self._eager.get(task, (None,))[0] is not wait:
            self._eager[task] = (wait, self.random.random() < self._eagerness)
        return self._eager[task][1]

    def end(self, runtime: Runtime) -> None:
        self.sharing.learn(runtime)


class RandomWalk(Sampler):
    """Switches with a chance that differs from schedule to schedule, so that long runs happen too."""

    name = "random"

    def begin(self) -> None:
        super().begin()
        self._restlessness = self.random.choice((1.0, 0.5, 0.2, 0.05))

    def choose(self, runtime: Runtime, candidates: list[Task], default: Task) -> Task:
        if default is runtime.current and self.random.random() >= self._restlessness:
            return default
        return self.random.choice(self.willing(runtime, candidates, default))


class Pos(Sampler):
    """Partial order sampling (Yuan, Yang and Gu, CAV 2018).

    The step of highest priority goes next, and the steps that race with it draw new priorities.
    """

    name = "pos"

    def begin(self) -> None:
        super().begin()
        self._priorities: dict[Task, float] = {}

    def choose(self, runtime: Runtime, candidates: list[Task], default: Task) -> Task:
        priorities = self._priorities
        candidates = self.willing(runtime, candidates, default)
        for task in candidates:
            if task not in priorities:
                priorities[task] = self.random.random()
        chosen = max(candidates, key=priorities.__getitem__)
        for task in candidates:
            if task is chosen or (task.touches and task.touches == chosen.touches):
                del priorities[task]
        return chosen


class Pct(Sampler):
    """Probabilistic concurrency testing (Burckhardt, Kothari, Musuvathi and Nagarakatte, ASPLOS 2010).

    The thread of highest priority runs, and drops to the lowest at a few change points. The paper
    draws those evenly from all steps. A third of ours are; the rest are drawn evenly from places, or
    favour rare ones, so that a line which runs once is not drowned by a loop.
    """

    name = "pct"
    anywhere = 0.7
    """The chance that a change point may be any visit to its place, not just the first or second."""

    def begin(self) -> None:
        super().begin()
        self._priorities: dict[Task, float] = {}
        self._lowest = 0.0
        self._visits: dict[int, int] = {}
        self._changes: set[tuple[int, int]] = set()
        if visits := self.sharing.visits:
            draw = self.random
            for _ in range(draw.choice((1, 1, 1, 2, 2, 3, 4))):
                slant = draw.choice((1, 0, -1))
                [place] = draw.choices(list(visits), [count**slant for count in visits.values()])
                among = visits[place] if draw.random() < self.anywhere else min(visits[place], 2)
                self._changes.add((place, draw.randint(1, among)))
                self._visits[place] = 0
        # In a long run a woken thread of higher priority waits for a change point, which is far cheaper.
        self.stops = self._visits if self.sharing.is_long else self.sharing.places

    def choose(self, runtime: Runtime, candidates: list[Task], default: Task) -> Task:
        priorities, current = self._priorities, runtime.current
        for task in candidates:
            if task not in priorities:
                priorities[task] = self.random.random()
        changes = False
        if current.place in self._visits:
            self._visits[current.place] += 1
            changes = (current.place, self._visits[current.place]) in self._changes
        if changes or current.yielding:
            priorities[current] = self._lowest = self._lowest - 1
        return max(self.willing(runtime, candidates, default), key=priorities.__getitem__)


class PctByRole(Pct):
    """For a crowd of like threads and a few others, of which PCT would seldom run one at the right moment.

    The test starts all its threads first, and a change point hands over to a role drawn evenly.
    """

    name = "pct by role"
    anywhere = 0.2

    def choose(self, runtime: Runtime, candidates: list[Task], default: Task) -> Task:
        self._priorities.setdefault(runtime.main, 1.0)
        lowest = self._lowest
        chosen = super().choose(runtime, candidates, default)
        if self._lowest == lowest or runtime.current.yielding:
            return chosen
        by_role: dict[object, list[Task]] = {}
        for task in self.willing(runtime, candidates, default):
            if task is not runtime.current:
                by_role.setdefault(self.sharing.roles.get(task.id), []).append(task)
        if by_role:
            chosen = self.random.choice(self.random.choice(list(by_role.values())))
            self._priorities[chosen] = max(self._priorities.values()) + 1
        return chosen

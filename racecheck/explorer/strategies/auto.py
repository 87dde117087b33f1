"""Exhausts a small test, and shares its time with sampling when that is taking long."""

from __future__ import annotations

from itertools import chain, count, cycle, repeat
from typing import TYPE_CHECKING

from racecheck.explorer.runtime.strategy import Strategy, Systematic
from racecheck.explorer.strategies import SAMPLERS
from racecheck.explorer.strategies.bandit import Bandit
from racecheck.explorer.strategies.collecting import Collecting
from racecheck.explorer.strategies.cross_check import CrossCheck
from racecheck.explorer.strategies.dpor import Dpor
from racecheck.explorer.strategies.learning import LearningPos
from racecheck.explorer.strategies.sampling import Contention, Pct, PctByRole, Pos, RandomWalk
from racecheck.explorer.strategies.timer_orders import TimerOrders
from racecheck.explorer.strategies.uniform import Uniform
from racecheck.unmocked import keep_builtins

if TYPE_CHECKING:
    from racecheck.explorer.runtime.schedule import Schedule

keep_builtins(globals())

HEAD_START, SHORT_HEAD_START = 12_000, 4_000
SOME_FORKS, MANY_FORKS = 6, 12
"""Each may double the schedules that are left."""
EARLY_SAMPLES = 10
MAX_WORK_A_SCHEDULE = 500_000
LONG_SCHEDULE = 1_000
SCHEDULE_OVERHEAD = 100
DISCOUNT_IF_NEW = 8
"""While sampling reaches new behaviour, the test is too large to exhaust soon."""


class Portfolio:
    """Hands out the strategy for each schedule. Shares are counted in steps, so a seed repeats a search."""

    def __init__(self, name: str, seed: int) -> None:
        self.name = name
        self._contention = contention = Contention()
        self._pct, self._long_runs = Pct(seed, contention), count()
        pos, walk = Pos(seed, contention), RandomWalk(seed, contention)
        learning, uniform = LearningPos(seed, contention), Uniform(seed, contention)
        # POS finds most bugs soonest, and PCT most of the rest: those that need one thread to wait long.
        self._bandit = Bandit({learning: 0.65, self._pct: 0.2, uniform: 0.1, walk: 0.05})
        self._samplers = cycle(
            [SAMPLERS[name](seed, contention)] if name in SAMPLERS else [self._pct, pos, walk]
        )
        self._by_role, self._by_role_due = PctByRole(seed, contention), cycle((True, False, False))
        self._collecting, self._collections = Collecting(seed, contention), cycle([False])
        self._keeps_turn = chain([True, False] * EARLY_SAMPLES, repeat(True))
        self.cross_check = CrossCheck(seed) if name == "auto" else None
        self.dpor: Systematic | None = None
        self._has_finalizers = self._is_limited = False
        self._sampled = 0
        self._systematic = 0
        self._length = 0
        self.restart()

    def restart(self) -> None:
        if self.name in ("auto", "dpor"):
            self.dpor = Dpor(MAX_WORK_A_SCHEDULE) if self.name == "auto" else Dpor()

    def next(self) -> Strategy:
        if self.name != "dpor" and next(self._collections):
            return self._collecting
        dpor = self.dpor
        if dpor and not dpor.finished:
            # Depth-first search stays near the end of one schedule, which pays only if it can finish.
            is_unlikely = self._is_limited or dpor.open_forks > MANY_FORKS
            weight = (4 if is_unlikely else 1) * (4 if self._length > LONG_SCHEDULE else 1)
            head_start = SHORT_HEAD_START if is_unlikely else HEAD_START
            is_due = (dpor.work + self._systematic - head_start) * weight <= self._sampled
            # A slow test may get only ten schedules, and they must not all reorder a pool's shutdown.
            if self.name == "dpor" or (is_due and (dpor.open_forks <= SOME_FORKS or next(self._keeps_turn))):
                return dpor
        if self.name == "auto" and self._contention.has_crowd and next(self._by_role_due):
            return self._by_role
        # The others decide at every shared step, so in a long run they are slow and seldom pause for long.
        if self.name == "auto" and self._contention.is_long and next(self._long_runs) % 4:
            return self._pct
        if self.name == "auto" and not self._contention.is_long:
            return self._bandit.next()
        return next(self._samplers)

    def passed(self, strategy: Strategy, schedule: Schedule) -> Strategy:
        """Returns the strategy that the schedule counts for: one thread leaves DPOR nothing to reorder."""
        if type(strategy) is Dpor and len(schedule.tasks) == 1 and schedule.timeline.has_choices:
            strategy = self.dpor = TimerOrders()
        if schedule.has_gaps and len(schedule.tasks) > 1:
            self._contention.start_over()
            self._systematic += len(schedule.trace) if strategy is self.dpor else 0
            self._systematic += self.dpor.work if self.dpor else 0
            self.restart()
            return strategy
        strategy.end(schedule)
        self._length = len(schedule.trace)
        self._is_limited |= len(schedule.tasks) > 1 and bool(schedule.limits or schedule.timeline.has_choices)
        if schedule.has_finalizers and not self._has_finalizers:
            self._has_finalizers, self._collections = True, cycle([True, False])
        overhead = SCHEDULE_OVERHEAD + schedule.hid_steps  # A long test is slow, however few steps it shows.
        if strategy is self.dpor:
            if self.cross_check:
                self.cross_check.learn(schedule)
            self._systematic += overhead
            if self.name == "auto" and self._length > LONG_SCHEDULE and not self._contention.points:
                self._contention.learn(schedule)
        else:
            is_judged = self.name == "auto" and self._length <= LONG_SCHEDULE
            is_new = is_judged and self._bandit.reward(strategy, schedule.trace)
            self._sampled += (self._length + overhead) // (DISCOUNT_IF_NEW if is_new else 1)
        return strategy

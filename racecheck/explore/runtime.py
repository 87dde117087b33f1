"""One schedule: runs threads as greenlets, one at a time, and records each step.

A task announces a step, the strategy may hand the turn to another task, and the step is recorded
once the task has the turn again. The test itself runs in the caller's own greenlet.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from math import inf
from types import FrameType, GeneratorType
from typing import TYPE_CHECKING, Any, NoReturn

from greenlet import getcurrent

from racecheck.explore import _native, failures, lifecycle, midway, turns
from racecheck.explore.accesses import (
    NOT_OPAQUE,
    Numbering,
    attribute_write_mode,
    item_mode,
    place_of_call,
    place_of_site,
    places,
)
from racecheck.explore.events import (
    AVAILABLE,
    BLOCKING,
    CLOCK_READING,
    LAST_RESORT,
    MAY_EXPIRE,
    MOVES_CLOCK,
    READS_CLOCK,
    SYNC,
    WRITE,
    Key,
)
from racecheck.explore.naps import Naps
from racecheck.explore.overrun import Overrun
from racecheck.explore.primitives.locks import GUARDED_FIELDS, look_inside
from racecheck.explore.record import Listener, Record
from racecheck.explore.tasks import (
    CONCURRENT,
    DORMANT,
    FIRST_SPIN_CHECK,
    OFF,
    SOLO,
    Abort,
    AbortCleanup,
    Failure,
    Task,
    Wait,
    never,
)
from racecheck.shadow import _core
from racecheck.shadow.effects import READS, Effect
from racecheck.unmocked import keep_builtins

if TYPE_CHECKING:
    from racecheck.explore.control import Control
    from racecheck.explore.strategies.base import Strategy
    from racecheck.explore.unseen import Unseen

keep_builtins(globals())

_LAST_ATTRIBUTE_EFFECT, _SORT = int(Effect.DELETE_ATTRIBUTE), int(Effect.SORT)
_READ_ATTRIBUTE, _OPAQUE_CALL = int(Effect.READ_ATTRIBUTE), int(Effect.OPAQUE_CALL)
_READ_EFFECTS = sum(1 << effect for effect in READS)
_CLOCK_SLACK = 1e-3  # so that a timeout of exactly the whole allowance does not fire early
_getframe = sys._getframe


class Runtime(Record):
    closing = False
    cleaning_up = False
    unjoined = 0
    timed_waits = 0
    idle_jumps = 0
    idle_mark = 0
    patience = 0
    """If set, how many sleeps and timeouts that change nothing make a livelock."""
    now = 0.0
    skip_from = 0.0
    returned_at = inf
    seeded = False
    collects_garbage = False
    unseen: Unseen | None = None

    def __init__(
        self, control: Control, strategy: Strategy, dormant: bool, listener: Listener | None
    ) -> None:
        super().__init__()
        self.control = control
        self.strategy = strategy
        self.listener = listener
        self.level = DORMANT if dormant else SOLO
        self.skip_left = control.skip - _CLOCK_SLACK
        self.naps = Naps(self.skip_left) if strategy.ignores_naps else None
        self.main = self.current = lifecycle.main_task(getcurrent())
        self.tasks = [self.main]
        self.live = [self.main]
        self.by_thread: dict[tuple[int, int | None], Task] = {}
        self.clock_origins: dict[object, float] = {}
        self.holders: dict[int, tuple[Any, Task]] = {}
        self.generating: set[int] = set()
        self.exposed = control.exposed
        self._cached_codes = control.journal.cached_codes
        self.objects = Numbering()
        self._numbers = self.objects.numbers
        self._observer = _native.observer(control.journal.before_write, self.access, _READ_EFFECTS)
        self.turn_ends = turns.QUANTUM
        self.overrun = Overrun(control.patience_seconds)
        strategy.begin()
        self.stops = strategy.stops
        self.next_stop = min(strategy.next_stop, self.turn_ends)

    # Running the test.

    def call(self, function: Callable[[], object], cleanup: bool = False) -> None:
        """Run part of the test under control. What it raises becomes the schedule's failure."""
        self.cleaning_up = cleanup
        self.enter()
        try:
            function()
        except BaseException as error:
            self.leave(error)
        else:
            self.leave(None)

    def enter(self) -> None:
        if self.control.schedules == 1:
            # The test runner's own loops have left old iterators to be recycled.
            _native.set_births(_native.set_births(False))
        if not self.uncontrolled:
            self.set_level(self.level)

    def leave(self, error: BaseException | None) -> None:
        if error is not None and not self.closing and not self.uncontrolled:
            _native.set_level(OFF)
            self.record_exception(self.main, error)
            self.set_level(self.level)
            lifecycle.stop_others(self)
        _native.set_level(OFF)

    def finish(self) -> None:
        """Let the remaining threads run until they end or block, then unwind those that are left."""
        if len(self.live) > 1 and not self.closing:
            self.call(self._drain)
        self.closing = True
        if self.length:
            del self.trace[self.length :]
        self.objects.clear()
        self.by_thread.clear()
        if self.collects_garbage:
            gc.enable()

    def _drain(self) -> None:
        self.returned_at, self.idle_mark = self.now, len(self.trace)
        self.main.wait, self.main.place = Wait("drain", None, never), 0
        self.choose(self.main)

    def set_level(self, level: int) -> None:
        if level >= SOLO and not self.closing and gc.isenabled():
            # A collection would run finalizers at a point that no schedule can repeat.
            self.collects_garbage = True
            gc.disable()
        self.level = level
        _native.set_level(level)
        _core.observe(self._observer, level != CONCURRENT)

    # Ending early.

    def record_exception(self, task: Task, error: BaseException) -> None:
        if self.closing:
            return
        self.closing = True
        if isinstance(error, self.control.interrupts):
            self.interrupt = error
        elif not self.interrupt:
            self.failure = failures.raised(self, task, error)
            self.failure.in_cleanup = self.cleaning_up and task is self.main

    def stuck(self, failure: Failure) -> None:
        self.failure = failure
        self.blocked_on_stranger = any(
            task.wait.verb == "acquire"
            and id(task.wait.target) not in self.holders
            and _native.is_old(task.wait.target)
            for task in self.live
            if task.wait
        )

    def cut_off(self, reason: str) -> None:
        self.limit(reason)
        self.closing = True

    def escaped(self, reason: str) -> NoReturn:
        """Give up on the schedule, because the current task is about to leave our control."""
        if not self.closing:
            self.escape = reason
        self.abandon(self.current)

    def leaves_control(self, reason: str) -> None:
        """The test is about to do something that only real threads and real time can serve."""
        if self.level == DORMANT:
            self.outside_call = self.outside_call or reason
        else:
            self.escaped(reason)

    def let_go(self) -> None:
        """Leave the rest of a dormant test to real threads."""
        self.escape, self.uncontrolled = self.outside_call, True
        _native.set_level(OFF)
        _core.observe(None)

    def abandon(self, task: Task) -> NoReturn:
        """End the schedule from inside `task`. This always raises."""
        self.closing = True
        lifecycle.unwind(self, task)
        if self.cleaning_up and task is self.main and task.aborts < lifecycle.MOST_ABORTS:
            raise AbortCleanup("the schedule is over")
        raise Abort

    # Steps.

    def access(self, site: _core.Site | None, target: Any, key: Any, effect: int) -> None:
        if effect == _OPAQUE_CALL and (key is None or issubclass(type(target), NOT_OPAQUE)):
            if key is None and site:
                midway.use_without_a_call(self, site, target, _getframe(1))
            return
        if effect == _READ_ATTRIBUTE and key in GUARDED_FIELDS and look_inside(self, target, _getframe(1)):
            return
        task, trace = self.current, self.trace
        place = places.get(site) or place_of_site(site, _getframe(1))
        if task.quiet >= task.spin_check or place == task.anchor:
            midway.look_closer(self, task, place, _getframe(1), target)
        if self._cached_codes and id(_getframe(1).f_code) in self._cached_codes:
            self.exposed.add(place)
            midway.misses_cache(self, _getframe(1))
        number = self._numbers.get(id(target)) or self.objects.add(target)
        event_key: Key = key if effect <= _LAST_ATTRIBUTE_EFFECT else self.objects.key(target, key, effect)
        if site is None and not (key is None or type(key) is str):
            event_key = None
        if place in self.stops or len(trace) >= self.next_stop:
            task.place, task.touches = place, number
            self.choose(task)
        if effect <= _LAST_ATTRIBUTE_EFFECT:
            mode = effect and attribute_write_mode(target)
        else:
            mode = item_mode(target, key, event_key, effect)
        trace.append((task.id, place, number, event_key, mode))
        if mode & WRITE:
            task.quiet = task.stalls = task.clock_readings = 0
            task.spin_check, task.anchor = FIRST_SPIN_CHECK, -1
            if (
                effect >= _SORT
                and task.inside is not target
                and (effect == _SORT or type(target) is GeneratorType)
            ):
                task.go_inside(target)
        else:
            task.quiet += 1
        if self.listener:
            self.listener.access(task, site, target, key, effect)
        if task.inside is target and type(target) is GeneratorType:
            if key in ("next", "send", "__next__"):
                midway.enter_generator(self, target, _getframe(1))
            task.go_inside(target)

    def record(
        self,
        task: Task,
        place: int,
        number: int,
        mode: int,
        verb: str,
        target: object,
        succeeded: bool = True,
    ) -> None:
        self.trace.append((task.id, place, number, None, mode))
        if self.listener:
            self.listener.sync(task, verb, target, succeeded)

    def _announce(self, task: Task, verb: str, target: object, frame: FrameType) -> int:
        place = place_of_call(verb, frame)
        if task.quiet >= task.spin_check or place == task.anchor:
            midway.look_closer(self, task, place, frame, target)
        task.quiet += 1
        task.place = place
        task.touches = (
            0 if target is None else self._numbers.get(id(target)) or self.objects.add_plain(target)
        )
        return place

    def step(
        self,
        verb: str,
        target: Any,
        mode: int,
        frame: FrameType,
        available: Callable[[Any], object] = never,
        if_available: int = 0,
    ) -> None:
        """A step that never blocks. `if_available` is added to its mode if `available(target)`."""
        if self.level != CONCURRENT or self.closing:
            return
        task = self.current
        place = self._announce(task, verb, target, frame)
        if place in self.stops or len(self.trace) >= self.next_stop:
            self.choose(task)
        was_available = bool(available(target))
        if was_available:
            mode |= AVAILABLE | if_available
        self.record(task, place, task.touches, mode, verb, target, was_available)

    def wait(
        self,
        verb: str,
        target: Any,
        mode: int,
        frame: FrameType,
        ready: Callable[[Any], object],
        timeout: float | None,
    ) -> bool:
        """A step that blocks until `ready(target)`. Returns False if `timeout` runs out first."""
        task = self.current
        if self.closing or self.level != CONCURRENT:
            return bool(ready(target)) or self._wait_alone(task, Wait(verb, target, ready), timeout)
        deadline, is_nap = inf, False
        if timeout is not None:
            is_nap = self.naps is not None and self.naps.begins(verb, timeout)
            self.read_clock(SYNC if is_nap else READS_CLOCK)
            deadline = self.now + timeout
        place = self._announce(task, verb, target, frame)
        if not ready(target) or place in self.stops or len(self.trace) >= self.next_stop:
            task.wait = Wait(verb, target, ready, deadline, len(self.trace))
            self.timed_waits += timeout is not None
            try:
                self.choose(task)
            finally:
                task.wait = None
                self.timed_waits -= timeout is not None
        near = deadline < self.now + self.skip_left or deadline <= self.now
        if succeeded := bool(ready(target)):
            mode |= BLOCKING | AVAILABLE | (MAY_EXPIRE if near else 0)
        else:
            mode = SYNC | MOVES_CLOCK | (MAY_EXPIRE if near else BLOCKING | LAST_RESORT | mode)
            if is_nap:
                mode = SYNC
            elif self.naps:
                self.naps.uses_clock()
            self.skip_left -= max(0.0, deadline - self.skip_from)
            self.now = max(self.now, deadline)
            task.late_wakes += self.returned_at < inf
            task.quiet, task.anchor, task.spin_check, task.clock_readings = 0, -1, FIRST_SPIN_CHECK, 0
        self.record(task, place, task.touches, mode, verb, target, succeeded)
        return succeeded

    def _wait_alone(self, task: Task, wait: Wait, timeout: float | None) -> bool:
        if timeout is None or self.closing:
            if not self.closing:
                task.wait = wait
                self.stuck(failures.stuck(self, "deadlock"))
                task.wait = None
            self.abandon(task)
        self.now += timeout
        task.clock_readings = 0
        return False

    def read_clock(self, mode: int = READS_CLOCK) -> None:
        task = self.current
        if self.level == CONCURRENT and not self.closing:
            if CLOCK_READING in self.stops or len(self.trace) >= self.next_stop:
                task.place, task.touches = CLOCK_READING, 0
                self.choose(task)
            self.record(task, CLOCK_READING, 0, mode, "clock", None)

    def give_way(self, verb: str, frame: FrameType, label: object = None) -> None:
        """A step that touches nothing, before which the strategy is always asked."""
        if self.level == CONCURRENT and not self.closing:
            task = self.current
            place = self._announce(task, verb, None, frame)
            task.yielding = verb == "yield"
            self.choose(task)
            self.record(task, place, 0, SYNC, verb, label)

    def choose(self, task: Task) -> None:
        """Return when `task`, which has announced its step, may take it."""
        chosen = turns.pick(self, task)
        if chosen is None:
            self.abandon(task)
        elif chosen is not task:
            turns.hand_over(self, task, chosen)
            chosen.runner.switch()
            if self.closing:
                self.abandon(task)

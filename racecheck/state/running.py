"""Runs a scenario under control: in threads, one call after another, or each call in its turn."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, ItemsView, Iterator, KeysView, Sequence, ValuesView
from dataclasses import dataclass
from functools import cache, partial
from traceback import walk_tb
from types import MappingProxyType
from typing import Any, NamedTuple

from racecheck.detect.detector import detector
from racecheck.errors import UsageError
from racecheck.explore.control import Control
from racecheck.explore.events import RESUME
from racecheck.explore.narrate import Narrator
from racecheck.explore.runtime import Runtime
from racecheck.explore.strategies.base import Strategy
from racecheck.explore.tasks import CONCURRENT, Abort, Task
from racecheck.findings.model import Finding
from racecheck.instrument.compiling import instrumented_code
from racecheck.state import caller
from racecheck.state.scenario import COPY, OTHER, PEER, STATE, Argument, Call, Calls, Scenario
from racecheck.state.subject import Factory, Subject
from racecheck.state.values import SCALARS, Camera, Picture, Sharing, has_identity_only

# Work is counted in steps, so that a verdict does not depend on the machine.
WORK_OF_A_RUN, WORK_OF_A_THREAD, WORK_OF_A_CALL, WORK_OF_A_SPIN = 30, 45, 5, 100
IDLE_WAKES = 40
"""A call that wakes this often and changes nothing is polling, and counts as blocked."""
MOST_STEPS_IN_ORDER = 15_000
SECONDS_TO_SETTLE = 0.25
_LOOPED_OVER = (list, dict, set, deque, KeysView, ValuesView, ItemsView, MappingProxyType)


class Raised(NamedTuple):
    kind: type[BaseException]


@dataclass(frozen=True)
class Blocked:
    """The result of a call that never returned."""


class Wait(NamedTuple):
    on_purpose: bool
    """On a condition, event, semaphore or queue, rather than for a lock."""
    acted: bool
    """It changed something first, as one that arrives at a barrier does."""


BLOCKED, NOT_CALLED = Blocked(), Picture("not called")


@cache
def _loop_over() -> Callable[[Any], list[object]]:
    namespace: dict[str, Any] = {"__name__": caller.__name__}
    exec(instrumented_code(caller.__file__), namespace)
    function: Callable[[Any], list[object]] = namespace["loop_over"]
    return function


class _Impatient(Strategy):
    """Gives up on calls that go on and on."""

    next_stop = MOST_STEPS_IN_ORDER

    def choose(self, runtime: Runtime, candidates: list[Task], default: Task) -> Task:
        if len(runtime.trace) >= self.next_stop:
            runtime.cut_off(f"calls that took more than {MOST_STEPS_IN_ORDER:,} steps were given up")
        return default


class Supplies:
    """Builds arguments. An object without `==` stays the same object for as long as nothing changes it."""

    def __init__(self) -> None:
        self._kept: dict[Argument, tuple[object, object]] = {}
        self._changing: set[Argument] = set()

    def get(self, argument: Argument, in_this_run: dict[Argument, object]) -> object:
        if argument in in_this_run:
            return in_this_run[argument]
        if argument in self._kept:
            value, picture = self._kept[argument]
            if Camera(type(value)).take(value) == picture:
                return in_this_run.setdefault(argument, value)
            del self._kept[argument]
            self._changing.add(argument)
        value = argument.build()
        if type(value) not in SCALARS and has_identity_only(value) and not isinstance(value, Iterator):
            in_this_run[argument] = value
            if argument not in self._changing:
                self._kept[argument] = value, Camera(type(value)).take(value)
        return value


class Run:
    """One execution of `calls`, which are known by their index."""

    runtime: Runtime

    def __init__(self, runner: Runner, calls: Calls, as_reference: bool) -> None:
        self.calls = calls
        self.results: list[object] = [NOT_CALLED] * len(calls)
        self.errors: dict[int, Exception] = {}
        self.waits: dict[int, Wait] = {}
        self.began: dict[int, int] = {}
        self.ended: dict[int, int] = {}
        """For each call, how many beginnings and ends came before."""
        self.steps: dict[int, slice] = {}
        self.running: dict[object, int] = {}
        self.races: list[Finding] = []
        self.sharing: Sharing | None = None
        self._runner, self._as_reference = runner, as_reference
        subject = self._subject = runner.subject
        self._factory: Factory = subject.model if as_reference and subject.model else subject.factory
        self._objects: dict[str, Any] = {}
        self._values: list[list[object]] = []
        self._things: dict[int, list[object]] = {}

    def prepare(self) -> None:
        """Everything is made before any thread starts, so that making it is no race."""
        self._objects[STATE] = self._factory()
        if any(call.on == OTHER or PEER in call.arguments for call in self.calls):
            self._objects[OTHER] = self._factory()
        built: dict[Argument, object] = {}
        self._values = [self._arguments(call, built) for call in self.calls]

    def _arguments(self, call: Call, built: dict[Argument, object]) -> list[object]:
        peer = self._objects.get(OTHER if call.on == STATE else STATE)
        return [peer if each is PEER else self._runner.supplies.get(each, built) for each in call.arguments]

    def perform(self, index: int) -> None:
        call, trace = self.calls[index], self.runtime.trace
        first_step = len(trace)
        self.began[index] = len(self.began) + len(self.ended)
        self.results[index] = BLOCKED
        task = self.runtime.current
        self.running[task] = index
        task.quiet, task.anchor = 0, -1  # One call after another is not a loop that spins.
        try:
            if call.operation.kind == "clone":
                result: object = self._clone(call)
            else:
                target = self._objects[call.on]
                result = self._picture(index, call.operation.apply(target, self._values[index]))
        except Exception as error:
            result, self.errors[index] = Raised(type(error)), error
        except Abort as abort:
            self.waits[index] = self._wait(abort, first_step)
            raise
        if not self.runtime.closing:
            self.results[index], self.steps[index] = result, slice(first_step, len(trace))
            self.ended[index] = len(self.began) + len(self.ended)

    def _clone(self, call: Call) -> Picture:
        source, subject = self._objects[STATE], self._subject
        if self._as_reference and subject.clone == "independent":
            # The perfect copy is a new object that has been through the same calls.
            twin, built = self._factory(), dict[Argument, object]()
            for index in self.ended:
                earlier = self.calls[index]
                try:
                    result = earlier.operation.apply(twin, self._arguments(earlier, built))
                    if isinstance(result, Iterator) and result is not twin:
                        _loop_over()(result)
                except Exception:
                    continue
        else:
            twin = source if self._as_reference and subject.model else call.operation.apply(source, [])
        self._objects[COPY] = twin
        if not self._as_reference and len(self.runtime.tasks) == 1 and subject.clone == "independent":
            self.sharing = Sharing(source, twin)
        return Picture("a copy")

    def _picture(self, index: int, result: object) -> object:
        if type(result) in SCALARS:
            return result
        if result is self._objects[self.calls[index].on]:
            return Picture("itself")
        camera = Camera(self._subject.type, self._runner.opens_things)
        picture = camera.take(_loop_over()(result) if isinstance(result, Iterator) else result)
        if isinstance(result, _LOOPED_OVER):
            _loop_over()(result)
        self._things[index] = camera.things
        return picture

    def _wait(self, abort: Abort, first_step: int) -> Wait:
        codes = [frame.f_code for frame, _ in walk_tb(abort.__traceback__)]
        names = {code.co_qualname for code in codes if code.co_filename == threading.__file__}
        on_a_queue = any(code.co_filename.endswith("queues.py") for code in codes)
        acted = "Barrier.wait" in names or self.runtime.wrote_since(first_step)
        return Wait("Condition.wait" in names or on_a_queue, acted)

    def identities(self) -> list[int]:
        """Which of the objects without `==` that the calls returned are one and the same."""
        numbers: dict[tuple[str, int], int] = {}
        return [
            numbers.setdefault((self.calls[index].on, id(thing)), len(numbers))
            for index in sorted(self._things)
            for thing in self._things[index]
        ]

    @property
    def was_given_up(self) -> bool:
        return bool(self.blocked) and not self.runtime.failure

    @property
    def blocked(self) -> list[int]:
        return [index for index in self.began if index not in self.ended]


class Runner:
    """Use it inside `with runner.control:`, with the detector on."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.control = Control(reset=False, skip=0.0)
        self.supplies = Supplies()
        self.work = 0
        self.limits: dict[str, None] = {}
        self.opens_things = True
        _loop_over()

    def in_order(self, calls: Calls, order: Sequence[int] | None = None, as_reference: bool = False) -> Run:
        """One call after another, in one thread, until one blocks."""
        run = Run(self, calls, as_reference)

        def body() -> None:
            run.prepare()
            _stay_watched(run.runtime)
            for index in range(len(calls)) if order is None else order:
                run.perform(index)

        return self._execute(run, body, _Impatient())

    def in_threads(self, scenario: Scenario, strategy: Strategy, narrator: Narrator | None = None) -> Run:
        run = Run(self, scenario.calls, as_reference=False)

        def lane(indexes: range) -> None:
            for index in indexes:
                run.perform(index)

        def body() -> None:
            for thread in _start(run, scenario, lane):
                thread.join()
            lane(range(len(run.calls) - len(scenario.after), len(run.calls)))

        return self._execute(run, body, strategy, narrator)

    def in_turns(self, scenario: Scenario, order: Sequence[int]) -> Run:
        """Each call in its own thread, but none begins until the one before has returned or blocked."""
        run = Run(self, scenario.calls, as_reference=True)
        gates = {index: threading.Lock() for lane in scenario.lanes() for index in lane}

        def lane(indexes: range) -> None:
            for index in indexes:
                gates[index].acquire()
                run.perform(index)

        def body() -> None:
            for gate in gates.values():
                gate.acquire()
            threads = _start(run, scenario, lane)
            for index in order:
                gates[index].release()
                time.sleep(SECONDS_TO_SETTLE)
            for thread in threads:
                thread.join()
            for index in range(len(run.calls) - len(scenario.after), len(run.calls)):
                run.perform(index)

        return self._execute(run, body, Strategy())

    def _execute(
        self, run: Run, body: Callable[[], None], strategy: Strategy, narrator: Narrator | None = None
    ) -> Run:
        self.current = run
        runtime = run.runtime = self.control.begin(strategy, narrator)
        runtime.patience = IDLE_WAKES
        if narrator:
            narrator.runtime = runtime
        runtime.call(body)
        self.control.end(runtime)
        run.races = [each for each in detector.findings() if each.severity == "error"]
        detector.checkpoint()
        self.work += WORK_OF_A_RUN + len(runtime.trace)
        self.work += WORK_OF_A_SPIN * sum(event[1] == RESUME for event in runtime.trace)
        self.work += WORK_OF_A_THREAD * (len(runtime.tasks) - 1) + WORK_OF_A_CALL * len(run.began)
        self.limits |= dict.fromkeys(runtime.limits)
        name = self.subject.name
        if runtime.escape:
            raise UsageError(
                f"{name} cannot be checked, because {runtime.escape}. Leave that call out:"
                f" check_state({name}, operations=[...])"
            )
        if runtime.failure and not run.began:
            raise UsageError(
                f"the factory worked once and then failed ({runtime.failure.message}). It must return a new"
                f" object each time: write check_state(lambda: {name}(...))"
            ) from runtime.failure.exception
        return run


def _stay_watched(runtime: Runtime) -> None:
    """With one thread the runtime takes no steps, and so could not see a call that spins or polls."""
    runtime.unjoined += 1
    runtime.set_level(CONCURRENT)


def _start(run: Run, scenario: Scenario, lane: Callable[[range], None]) -> list[threading.Thread]:
    run.prepare()
    _stay_watched(run.runtime)
    for index in range(len(scenario.before)):
        run.perform(index)
    threads = [
        threading.Thread(target=partial(lane, indexes), name=f"thread {number}")
        for number, indexes in enumerate(scenario.lanes(), 1)
    ]
    for thread in threads:
        thread.start()
    return threads

"""Notices when threads share an object inside code that takes no steps, where no search can be exhaustive.

The interpreter tells us of each Python call. One that is not instrumented is taken to use its arguments
and the globals that it names, somewhere between two steps of its thread. If nothing in the schedule
orders that against another thread's use, and one of them may write, the function is named.
"""

from __future__ import annotations

import sys
from bisect import bisect_left
from collections.abc import Callable, Container
from functools import cache, lru_cache
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from racecheck.explorer.trace.events import Key, Span
from racecheck.explorer.trace.happens_before import Analysis
from racecheck.explorer.trace.numbering import FIRST_PROVISIONAL, Numbering
from racecheck.explorer.trace.outcome import Outcome
from racecheck.explorer.uninstrumented.bytecode_effects import Effects, effects_of
from racecheck.explorer.uninstrumented.footprints import ATOMS, Footprints, Sort, behind, is_in_c
from racecheck.instrument.selection import NEVER, OUR_FOLDER
from racecheck.primitives import answers_for
from racecheck.primitives.base import CONCURRENT, OFF, SYNC, WRITE
from racecheck.primitives.databases import is_unknown_driver
from racecheck.shadow import _core, _native
from racecheck.shadow.effects import Mark
from racecheck.stacks import CALL_THE_PROGRAM, is_ours
from racecheck.unmocked import keep_builtins

keep_builtins(globals())

MAX_CALLS = 20_000
MAX_CHAIN = 3
"""How many attributes in a row a function is taken to follow."""
TOOLS = ("_pytest", "pluggy", "xdist", "execnet", "pytest_timeout", "coverage", "bdb", "pdb")
_WEAK_CONTAINERS = ("weakref", "_weakrefset")
_RUN_JOBS = ("run", "worker", "_invoke_callbacks", "mapstar", "starmapstar", "callHandlers")
_FREE_TOOLS = (4, 3)
_monitoring: Any = getattr(sys, "monitoring", None)
_effects_of = cache(effects_of)
_HOLD_NOTHING = ATOMS | {FunctionType, ModuleType}
_getframe = sys._getframe


class Use(NamedTuple):
    position: int
    """Twice the index of a step, or the odd number between two steps."""
    thread: int
    writes: bool
    keys: frozenset[Key] | None
    """The attributes that it may touch, if it cannot touch every part."""
    culprit: str
    """Empty for a step."""


class Callee(NamedTuple):
    """What is the same in every call of a function."""

    module: str
    culprit: str
    global_names: frozenset[Key]
    effects: Effects

    @classmethod
    def of(cls, code: CodeType, scope: dict[str, Any]) -> Callee:
        module = str(scope.get("__name__"))
        culprit = f"{module}.{code.co_qualname}, which is not instrumented"
        if "__file__" in scope and code.co_filename != "<string>" and module.partition(".")[0] not in NEVER:
            culprit += f" (see --race-include={module.partition('.')[0]})"
        return cls(module, culprit, frozenset(code.co_names), _effects_of(code))


class UninstrumentedUses:
    """What one schedule's threads used between their steps."""

    def __init__(
        self, outcome: Outcome, objects: Numbering, thread: Callable[[], int], footprints: Footprints
    ) -> None:
        self.outcome, self._objects, self._thread = outcome, objects, thread
        self._sort_of = footprints.sort_of
        self._uses: dict[int, dict[Use, None]] = {}
        self._uses_under_lock: dict[int, list[Use]] = {}
        self._calls = 0

    @property
    def has_given_up(self) -> bool:
        return self._calls > MAX_CALLS

    def call(self, frame: FrameType, callee: Callee) -> None:
        code, scope, (module, culprit, global_names, effects) = frame.f_code, frame.f_globals, callee
        if is_unknown_driver(package := module.partition(".")[0]):
            self.outcome.incomplete(f"it uses {package}, a database driver whose statements are not searched")
        self._calls += 1
        if self.has_given_up:
            self.outcome.incomplete(f"threads made too many calls to tell what they share, such as {culprit}")
            return
        inputs, changed, attributes, sets_globals, sets_cells = effects
        variables = frame.f_locals
        chain = 1 if code.co_name == "__init__" else MAX_CHAIN  # which only stores what it is given
        for names, values in ((inputs, variables), (code.co_names, scope)):
            for name in names:
                if type(value := values.get(name)) not in _HOLD_NOTHING:
                    self._use_with_parts(value, name in changed, attributes, culprit, chain)
        self.use(scope, sets_globals, global_names, culprit)
        if module in _WEAK_CONTAINERS and (owner := variables.get("selfref", lambda: None)()) is not None:
            self.use(owner.data, True, None, "a weak container, whose items may die at any time")
        if sets_cells:
            self.use(code, True, None, culprit)

    def _use_with_parts(
        self, target: Any, writes: bool, names: frozenset[str] | None, culprit: str, chain: int
    ) -> None:
        sort = self._sort_of(type(target))
        if sort is Sort.CONTAINER or type(target) is memoryview:
            self.use(behind(target), writes, None, culprit)
            for part in _fields(target).values() if chain else ():
                if self._sort_of(type(part)) is Sort.CONTAINER:
                    self._use_with_parts(part, writes, None, culprit, chain - 1)
        elif chain and (sort in (Sort.INSTANCE, Sort.OPAQUE, Sort.ITERATOR) or _is_python_class(target)):
            kind: Any = type(target)
            self.use(target, writes, names and _without_methods(names, kind), culprit)
            fields = _fields(target)
            for name in fields if names is None else filter(names.__contains__, fields):
                if type(part := fields[name]) not in _HOLD_NOTHING and self._may_look_inside(part, names):
                    self._use_with_parts(part, writes, names, culprit, 0 if names is None else chain - 1)

    def _may_look_inside(self, part: object, names: frozenset[str] | None) -> bool:
        return self._sort_of(type(part)) is Sort.CONTAINER or bool(names and names & _fields(part).keys())

    def use(self, target: object, writes: bool, keys: frozenset[Key] | None, culprit: str) -> None:
        use = Use(2 * len(self.outcome.trace) - 1, self._thread(), writes, keys, culprit)
        _core.touch(target, writes)
        self._uses.setdefault(self._objects.provisional_number(target), {})[use] = None

    def use_under_lock(self, target: object, culprit: str) -> None:
        """A write that can race only with a step, which spares most schedules the analysis.

        It belongs to the step that took the lock, which may be the whole call.
        """
        trace, thread = self.outcome.trace, self._thread()
        is_own = bool(trace) and trace[-1][0] == thread
        use = Use(2 * len(trace) - 1 - is_own, thread, True, None, culprit)
        _core.touch(target, True)
        self._uses_under_lock.setdefault(self._objects.provisional_number(target), []).append(use)

    def check(self) -> None:
        """Limit the search if two threads may have raced there, and have sampling switch near there."""
        trace = self.outcome.trace
        shared = [] if self.has_given_up else self._shared_objects()
        if not shared:
            return
        clocks = Analysis().of(trace, self.outcome.causes, len(trace)).clocks
        steps: dict[int, list[int]] = {}
        for index, event in enumerate(trace):
            steps.setdefault(event[0], []).append(index)

        def span(use: Use) -> list[int]:
            """The step itself, or those of its thread just before and after."""
            own = steps.get(use.thread, [])
            at = bisect_left(own, use.position / 2)
            return own[max(at - use.position % 2, 0) : at + 1]

        def precedes(first: Use, second: Use) -> bool:
            before, after = span(first), span(second)
            if not before or not after or 2 * before[-1] < first.position:
                return False
            return clocks[after[0]][first.thread] >= before[-1]

        for uses in shared:
            latest: dict[object, Use] = {}
            for use in sorted(uses, key=lambda each: each.position):
                for other in latest.values():
                    if _may_race(other, use) and not precedes(other, use):
                        self.outcome.exposed.update(trace[index][1] for index in span(other) + span(use))
                        culprit = other.culprit or use.culprit
                        self.outcome.incomplete(f"threads share an object inside {culprit}")
                        return
                latest[use[1:4], bool(use.culprit)] = use

    def _shared_objects(self) -> list[list[Use]]:
        """The uses, steps included, of each object that two threads use and one may write."""
        renumbered = self._objects.renumbered
        uses: dict[int, list[Use]] = {}
        for number, between in self._uses.items():
            uses.setdefault(renumbered.get(number, number), []).extend(between)
        for number, guarded in self._uses_under_lock.items():
            if (number := renumbered.get(number, number)) < FIRST_PROVISIONAL:
                uses.setdefault(number, []).extend(guarded)
        for index, (thread, _, number, key, mode) in enumerate(self.outcome.trace if uses else ()):
            if type(key) is Span:
                for each in key.used & uses.keys():
                    uses[each].append(Use(2 * index, thread, each in key.written, None, ""))
            elif number in uses and not mode & SYNC:
                keys = frozenset([key]) if type(key) is str else None
                uses[number].append(Use(2 * index, thread, bool(mode & WRITE), keys, ""))
        return [
            each
            for each in uses.values()
            if len({use.thread for use in each}) > 1 and any(use.writes for use in each)
        ]


@lru_cache(4096)
def _without_methods(names: frozenset[str], kind: Any) -> frozenset[Key]:
    return names.difference(
        name for base in kind.__mro__ for name in names if type(vars(base).get(name)) is FunctionType
    )


def _is_python_class(target: Any) -> bool:
    return issubclass(type(target), type) and not is_in_c(target)


def _fields(target: object) -> dict[str, object]:
    try:
        return dict(object.__getattribute__(target, "__dict__")) if type(target).__dictoffset__ else {}
    except (AttributeError, TypeError):
        return {}


def _may_race(first: Use, second: Use) -> bool:
    if first.thread == second.thread or not (first.writes or second.writes):
        return False
    overlap = first.keys is None or second.keys is None or not first.keys.isdisjoint(second.keys)
    return overlap and bool(first.culprit or second.culprit)


def is_modelled(code: CodeType, scope: dict[str, Any]) -> bool:
    """Whether its steps or a primitive's say all that it does, or it belongs to the test runner."""
    file = code.co_filename
    if _core.code_mark(code) or file.startswith(OUR_FOLDER):
        return True
    # What `dataclass` and `namedtuple` write only stores its arguments.
    if (file == "<string>" and code.co_name == "__init__") or "_tuple_new" in code.co_names:
        return True
    module = str(scope.get("__name__"))
    return module.partition(".")[0] in TOOLS or answers_for(module, code.co_qualname)


def _works_for_the_program(frame: FrameType | None, unmodelled: Container[int]) -> bool:
    """`unmodelled` holds the ids of some code that is known not to be modelled."""
    while frame and (id(frame.f_code) in unmodelled or not is_modelled(frame.f_code, frame.f_globals)):
        frame = frame.f_back
    if frame and is_ours(frame):
        return frame.f_code.co_name in CALL_THE_PROGRAM
    if frame is None or _core.code_mark(frame.f_code) in (Mark.CHECKED, Mark.BORROWED):
        return True
    return frame.f_code.co_name in _RUN_JOBS


def note_cache_miss(outcome: Outcome, frame: FrameType) -> None:
    """For an uninstrumented caller a hit takes no step, so no conflict shows that others could miss too."""
    if id(frame.f_back) not in outcome.cache_callers:
        name = frame.f_code.co_qualname
        outcome.incomplete(f"the lru_cache of {name} was filled, and races for that are only sampled")


class CallWatch:
    """Passes calls to a schedule's `UninstrumentedUses`. Without `sys.monitoring`, it is a profiler."""

    def __init__(self, cached_codes: set[int]) -> None:
        self._cached_codes = cached_codes
        self._uses: UninstrumentedUses | None = None
        self._tool: int | None = None
        self._ignored: dict[int, CodeType] = {}
        self._watched: dict[int, CodeType] = {}
        self._callees: dict[int, Callee] = {}

    def begin(self, uses: UninstrumentedUses) -> None:
        if self._uses is uses or uses.has_given_up:
            return
        self._uses = uses
        if self._tool is None and _monitoring:
            self._tool = next((each for each in _FREE_TOOLS if _monitoring.get_tool(each) is None), None)
            if self._tool is not None:
                _monitoring.use_tool_id(self._tool, "racecheck")
                self._listen(self._monitor)
        if self._tool is None and sys.getprofile() is None:
            _native.set_profile(self._profile, self._ignored)

    def end(self) -> None:
        uses, self._uses = self._uses, None
        if uses and self._tool is None:
            if sys.getprofile() == self._profile:
                sys.setprofile(None)
            else:
                uses.outcome.incomplete("a profiler hid the calls of code that is not instrumented")

    def stop(self) -> None:
        self.end()
        if self._tool is not None:
            self._listen(None)
            _monitoring.free_tool_id(self._tool)
            self._tool = None

    def _listen(self, callback: object) -> None:
        events = _monitoring.events.PY_START, _monitoring.events.PY_RESUME, _monitoring.events.PY_RETURN
        for event in events:
            _monitoring.register_callback(self._tool, event, callback)
        _monitoring.set_events(self._tool, sum(events) if callback else 0)

    def _monitor(self, *_: object) -> object:
        return None if self._sees(_getframe(1)) else _monitoring.DISABLE

    def _profile(self, frame: FrameType, event: str, _: object) -> None:
        if event in ("call", "return") and id(frame.f_code) not in self._ignored and not self._sees(frame):
            self._ignored[id(frame.f_code)] = frame.f_code

    def _sees(self, frame: FrameType) -> bool:
        """Returns whether later calls of the same code matter."""
        code = frame.f_code
        is_cached = id(code) in self._cached_codes
        if not is_cached and id(code) not in self._watched:
            if is_modelled(code, frame.f_globals):
                return False
            self._watched[id(code)] = code
        uses = self._uses
        if uses and uses.has_given_up and self._tool is not None:
            self.stop()  # The search cannot be exhaustive now, and each call would still pay.
        if uses and not uses.has_given_up and _native.level() == CONCURRENT and not uses.outcome.closing:
            _native.set_level(OFF)
            try:
                if is_cached:
                    note_cache_miss(uses.outcome, frame)
                elif _works_for_the_program(frame, self._watched):
                    if id(code) not in self._callees:
                        self._callees[id(code)] = Callee.of(code, frame.f_globals)
                    uses.call(frame, self._callees[id(code)])
            finally:
                _native.set_level(CONCURRENT)
        return True

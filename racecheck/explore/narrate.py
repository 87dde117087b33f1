"""Writes down a schedule, step by step, in words."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice
from math import inf
from sys import _getframe
from types import CellType, FrameType, MemberDescriptorType
from typing import TYPE_CHECKING, Any

from racecheck.explore import _native
from racecheck.explore.events import shared_steps
from racecheck.explore.stacks import is_ours, library_call, source_line, users_frame
from racecheck.explore.tasks import OFF, Task
from racecheck.findings.model import Step
from racecheck.shadow.effects import READS, Effect
from racecheck.unmocked import keep_builtins

if TYPE_CHECKING:
    from racecheck.explore.runtime import Runtime
    from racecheck.shadow import _core

keep_builtins(globals())

Labeller = Callable[[FrameType], str]
"""Given a step's innermost frame, returns the caller's own words for it, or nothing."""

MOST_ROWS = 200
MOST_REMEMBERED = 50_000
MOST_STEPS_TOLD = 200_000
LONGEST_VALUE = 40
_UNSET = object()
_SYNC_WORDS = {
    "acquire": ("takes the lock", "times out on the lock"),
    "try": ("takes the lock", "finds the lock held"),
    "release": ("releases the lock",) * 2,
    "locked": ("finds the lock free", "finds the lock held"),
    "is_set": ("Event.is_set()",) * 2,
    "put": ("puts an item",) * 2,
    "get": ("gets an item", "finds the queue empty"),
    "qsize": ("reads the queue's size",) * 2,
    "empty": ("finds the queue not empty", "finds the queue empty"),
    "sleep": ("wakes from sleep",) * 2,
    "yield": ("gives way",) * 2,
    "sort": ("is sorting a list, which looks empty meanwhile",) * 2,
    "generate": ("is inside a generator",) * 2,
    "started?": ("looks whether a thread has started",) * 2,
    "look": ("looks at the state of a queue, semaphore, event or barrier",) * 2,
    "print": ("prints",) * 2,
    "advance": ("advances an iterator",) * 2,
    "signal": ("signals",) * 2,
    "file": ("uses the file system",) * 2,
    "resume": ("spins again",) * 2,
    "started": ("starts {}",) * 2,
    "join": ("joins {}", "times out joining {}"),
    "is_alive": ("finds {} ended", "finds {} alive"),
    "end": ("ends",) * 2,
    "checkpoint": ("reaches {}",) * 2,
}


@dataclass(slots=True)
class _Row:
    index: int
    step: Step
    always: bool


class Narrator:
    """A `Listener`. It calls none of the user's code, not even a `__repr__`."""

    def __init__(self, label: Labeller | None = None) -> None:
        self.runtime: Runtime
        self._label = label
        self._rows: deque[_Row] = deque(maxlen=MOST_REMEMBERED)
        self._reason = ""
        self._written: tuple[_Row, Callable[[], object]] | None = None

    def access(self, task: Task, site: _core.Site | None, target: Any, key: Any, effect: int) -> None:
        if len(self.runtime.trace) > MOST_STEPS_TOLD:
            return
        level = _native.set_level(OFF)
        self._settle()
        frame = _getframe(2)
        name = (
            _name_of(site, target, key, effect) if site else f"{library_call(frame) or 'an atomic operation'}"
        )
        if site is None:
            self._add(task, f"{name}()", frame)
        elif effect == Effect.OPAQUE_CALL:
            self._add(task, f"calls {name}", frame)
        elif effect == Effect.CONTAINS:
            self._add(task, f"looks for {show(key)} in {site.text}{_is_there(target, key)}", frame)
        elif effect in READS:
            verb = "iterates" if effect == Effect.ITERATE else "reads"
            self._add(task, f"{verb} {name}{_value(_peek(target, key, effect), ':')}", frame)
        else:
            deletes = effect in (Effect.DELETE, Effect.DELETE_ATTRIBUTE)
            assigns = effect in (Effect.WRITE_ATTRIBUTE, Effect.SET)
            row = self._add(
                task, f"{'deletes' if deletes else 'writes' if assigns else 'changes'} {name}", frame
            )
            if not deletes:
                self._written = (row, lambda: _peek(target, key, effect))
        _native.set_level(level)

    def sync(self, task: Task, verb: str, target: Any, succeeded: bool) -> None:
        self._settle()
        if verb not in _SYNC_WORDS:
            return
        level = _native.set_level(OFF)
        frame = _getframe(1)
        action = _SYNC_WORDS[verb][not succeeded].format(target.name if type(target) is Task else target)
        call = library_call(frame)
        if call and verb not in ("started", "end", "join", "sleep"):
            action = f"{call}()" + (" times out" if verb in ("acquire", "get") and not succeeded else "")
        self._add(
            task,
            action,
            None if verb == "end" else frame,
            verb in ("started", "end", "checkpoint")
            or (not succeeded and verb in ("acquire", "get", "sleep")),
        )
        _native.set_level(level)

    def switch(self, task: Task, chosen: Task, default: Task) -> None:
        self._settle()
        wait, now = task.wait, self.runtime.now
        if task.done:
            reason = f"{task.name} has ended"
        elif wait and not wait.ready(wait.target) and wait.deadline > now:
            call = library_call(_getframe(1))
            doing = {"spin": "is spinning", "sleep": "sleeps", "drain": "has returned"}.get(wait.verb)
            awaited = (
                f"for {wait.target.name}" if wait.verb == "join" else f"in {call}()" if call else "for a lock"
            )
            reason = f"{task.name} {doing or f'waits {awaited}'}"
        else:
            reason = f"{task.name} gives way" if task.yielding else f"{task.name} is preempted"
        if chosen.wait and now < chosen.wait.deadline < inf and not chosen.wait.ready(chosen.wait.target):
            reason += f"; {chosen.wait.deadline - now:.3g} s pass"
        # A thread that did nothing worth a row still explains the switch that follows.
        self._reason = f"{self._reason}; {reason}" if self._reason and len(self._reason) < 120 else reason

    def _add(self, task: Task, action: str, innermost: FrameType | None, always: bool = False) -> _Row:
        frame = users_frame(innermost)
        if self._label and innermost and (label := self._label(innermost)):
            action = f"{label}: {action}"
        step = Step(task.name, action, switch=self._reason)
        if frame and not is_ours(frame):
            step = Step(
                task.name,
                action,
                frame.f_code.co_filename,
                frame.f_lineno,
                frame.f_code.co_qualname,
                "",
                self._reason,
            )
        self._reason = ""
        self._rows.append(row := _Row(len(self.runtime.trace) - 1, step, always))
        return row

    def _settle(self) -> None:
        """A write is announced before it happens, so its value is read at the next step."""
        if self._written:
            (row, peek), self._written = self._written, None
            mark = " =" if " writes " in f" {row.step.action}" else " to"
            row.step = replace(row.step, action=row.step.action + _value(peek(), mark))

    def describe(self, index: int) -> str:
        """The last step at or before `index`."""
        step = next((row.step for row in reversed(self._rows) if row.index <= index and row.step.file), None)
        return f"{step.thread} {step.action} ({step.file}:{step.line})" if step else "the start of the test"

    def every_step(self) -> tuple[Step, ...]:
        """With nothing left out, for a caller that chooses among them itself."""
        self._settle()
        return tuple(row.step for row in self._rows)

    def steps(self) -> tuple[Step, ...]:
        """The steps that threads share, and at the end how the schedule failed."""
        self._settle()
        shared = set(shared_steps(self.runtime.trace + self.runtime.unfinished))
        steps: list[Step] = []
        reason = ""
        for row in self._rows:
            reason = "; ".join(filter(None, (reason, row.step.switch)))
            if row.always or row.index in shared:
                step = replace(row.step, switch=reason)
                if not steps or replace(steps[-1], switch="") != step:
                    steps.append(step)
                reason = ""
        if failure := self.runtime.failure:
            reason = "; ".join(filter(None, (reason, self._reason)))
            for access in failure.accesses:
                action = f"raises {type(failure.exception).__name__}" if access.op == "raise" else "is stuck"
                steps.append(
                    Step(access.thread, action, access.file, access.line, access.function, "", reason)
                )
                reason = ""
        return tuple(replace(step, source=source_line(step.file, step.line)) for step in _abridge(steps))


def _abridge(steps: list[Step]) -> list[Step]:
    """In a long schedule, keep the steps nearest to each switch."""
    if len(steps) <= MOST_ROWS // 4:
        return steps
    turns: list[list[Step]] = []
    for step in steps:
        if not turns or turns[-1][0].thread != step.thread:
            turns.append([])
        turns[-1].append(step)
    ends = max(2, min(8, MOST_ROWS // len(turns) // 2))
    kept: list[Step] = []
    for turn in turns:
        left_out = len(turn) - 2 * ends
        kept += (
            [*turn[:ends], Step(turn[0].thread, f"... {left_out} more steps"), *turn[-ends:]]
            if left_out > 1
            else turn
        )
    if len(kept) > 2 * MOST_ROWS:
        kept[MOST_ROWS:-MOST_ROWS] = [Step(kept[MOST_ROWS].thread, "... many more steps and switches")]
    return kept


def _name_of(site: _core.Site, target: Any, key: Any, effect: int) -> str:
    if site.name and site.name == key:
        bare = type(target) is CellType or (type(target) is dict and effect > Effect.DELETE_ATTRIBUTE)
        name = key if bare or not site.text else f"{site.text}.{key}"
        return f"{name}()" if effect == Effect.OPAQUE_CALL else str(name)
    if effect <= Effect.DELETE_ATTRIBUTE:
        return f"{type(target).__name__}.{key}"
    return (
        f"{site.text}[{show(key)}]"
        if effect in (Effect.GET, Effect.SET, Effect.DELETE, Effect.GET_OR_FILL)
        else site.text
    )


def _is_there(target: Any, key: Any) -> str:
    if type(key) not in (str, int) or type(target) not in (dict, set):
        return ""
    return ": there" if key in target else ": missing"


def _value(value: object, mark: str) -> str:
    return "" if value is _UNSET else f"{mark} {show(value)}"


def _peek(target: Any, key: Any, effect: int) -> object:
    kind = type(target)
    try:
        if kind is CellType:
            return target.cell_contents
        if effect <= Effect.DELETE_ATTRIBUTE:
            if issubclass(kind, type):
                return next(vars(base)[key] for base in target.__mro__ if key in vars(base))
            inherited = next((vars(base)[key] for base in kind.__mro__ if key in vars(base)), _UNSET)
            if type(inherited) is MemberDescriptorType:
                return inherited.__get__(target)
            return object.__getattribute__(target, "__dict__").get(key, inherited)
        if effect not in (Effect.GET, Effect.SET, Effect.GET_OR_FILL):
            return target
        if type(key) in (str, int):
            return dict.get(target, key, _UNSET) if issubclass(kind, dict) else list.__getitem__(target, key)
    except (AttributeError, LookupError, StopIteration, TypeError, ValueError):
        pass
    return _UNSET


def show(value: Any, depth: int = 2) -> str:
    kind = type(value)
    if kind in (str, bytes):
        text = repr(value[:LONGEST_VALUE])
    elif kind in (bool, float, slice, type(None)) or (kind is int and value.bit_length() < 200):
        text = repr(value)
    elif kind in (list, tuple, set, deque, dict) and depth:
        parts = [
            show(each, depth - 1) + (f": {show(item, depth - 1)}" if kind is dict else "")
            for each, item in islice(value.items() if kind is dict else zip(value, value, strict=True), 5)
        ]
        brackets = "()" if kind is tuple else "{}" if kind in (dict, set) else "[]"
        text = brackets[0] + ", ".join(parts + ["..."] * (len(value) > 5)) + brackets[1]
    else:
        text = f"<{kind.__name__}>"
    return text if len(text) <= LONGEST_VALUE else f"{text[: LONGEST_VALUE - 3]}..."

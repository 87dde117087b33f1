"""Pauses in the midst of what looks like one step: a sort, a generator's turn, a lap of a spin loop."""

from __future__ import annotations

from types import FrameType, GeneratorType
from typing import TYPE_CHECKING, Any

from racecheck.explore.events import ITERATES, LAST_RESORT, RESUME, WRITE_ALL
from racecheck.explore.spinning import Lap, completes_a_lap
from racecheck.explore.tasks import Task, Wait
from racecheck.shadow.effects import Hook
from racecheck.unmocked import keep_builtins

if TYPE_CHECKING:
    from racecheck.explore.runtime import Runtime
    from racecheck.shadow import _core

keep_builtins(globals())

_ITEM_HOOKS = (Hook.LOAD_ITEM, Hook.STORE_ITEM, Hook.AUGMENT_ITEM)
_DRAINING = frozenset({"list", "tuple", "set", "sorted", "sum", "any", "all", "join", "extend", "next"})


def look_closer(runtime: Runtime, task: Task, place: int, frame: FrameType, target: object) -> None:
    if task.inside is not None:
        # A list looks empty while its sort calls back, and a running generator refuses other callers.
        busy, task.inside, task.spin_check = task.inside, None, task.spin_check_outside
        if busy is not target and getattr(busy, "gi_running", True):
            runtime.step("generate" if type(busy) is GeneratorType else "sort", busy, WRITE_ALL, frame)
    if not runtime.closing and completes_a_lap(task, place, target, frame, runtime.trace):
        lap = Lap(task, runtime.trace, runtime.tasks)
        task.place, task.touches, task.wait = RESUME, 0, Wait("spin", lap, Lap.disturbed)
        try:
            runtime.choose(task)
        finally:
            task.wait = None
        if lap.waker is None:
            runtime.limit("a loop that looked like a spin had to be run on")
        else:
            runtime.causes[len(runtime.trace)] = lap.waker
        runtime.record(task, RESUME, 0, LAST_RESORT if lap.waker is None else 0, "resume", None)
        task.anchor_index = len(runtime.trace)


def misses_cache(runtime: Runtime, frame: FrameType) -> None:
    """A hit takes no step, so no conflict shows that another thread could miss too. Sampling must try it."""
    runtime.limit(
        f"the lru_cache of {frame.f_code.co_qualname} was filled, and races for that are only sampled"
    )


def use_without_a_call(runtime: Runtime, site: _core.Site, target: Any, frame: FrameType) -> None:
    """The items of a buffer, or a loop or function that advances an iterator which others may hold too."""
    task = runtime.current
    if site.hook in _ITEM_HOOKS:
        if runtime.unseen:
            culprit = f"a {type(target).__name__}, whose items take no steps"
            runtime.unseen.use(target, site.hook != Hook.LOAD_ITEM, None, culprit)
        return
    runtime.objects.add_weakly(target)
    loops = site.hook == Hook.ITERATE
    runtime.step("advance", target, WRITE_ALL | (ITERATES if loops else 0), frame)
    if type(target) is GeneratorType and (loops or site.name in _DRAINING):
        enter_generator(runtime, target, frame)
        task.go_inside(target)


def enter_generator(runtime: Runtime, generator: Any, frame: FrameType) -> None:
    """A generator that uses only its own variables has no step to be paused at, so one stands in."""
    if runtime.closing or generator.gi_running or generator.gi_frame is None:
        return
    if id(generator) in runtime.generating:
        raise ValueError("generator already executing")
    runtime.generating.add(id(generator))
    try:
        runtime.step("generate", generator, WRITE_ALL, frame)
    finally:
        runtime.generating.discard(id(generator))

"""Pauses in the midst of what looks like one step: a sort, a generator's turn, a lap of a spin loop."""

from __future__ import annotations

from types import FrameType, GeneratorType
from typing import TYPE_CHECKING, Any

from racecheck.explore.events import LAST_RESORT, RESUME, WRITE_ALL
from racecheck.explore.spinning import Lap, completes_a_lap
from racecheck.explore.tasks import FIRST_SPIN_CHECK, Task, Wait
from racecheck.unmocked import keep_builtins

if TYPE_CHECKING:
    from racecheck.explore.runtime import Runtime

keep_builtins(globals())


def look_closer(runtime: Runtime, task: Task, place: int, frame: FrameType, target: object) -> None:
    if task.inside is not None:
        # A list looks empty while its sort calls back, and a running generator refuses other callers.
        busy, task.inside, task.spin_check = task.inside, None, FIRST_SPIN_CHECK
        if busy is not target and getattr(busy, "gi_running", True):
            runtime.step("generate" if type(busy) is GeneratorType else "sort", busy, WRITE_ALL, frame)
    elif not runtime.closing and completes_a_lap(task, place, target, frame, runtime.trace):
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


def misses_cache(runtime: Runtime, place: int, frame: FrameType) -> None:
    """A hit takes no step, so no conflict shows that another thread could miss too. Sampling must try it."""
    runtime.exposed.add(place)
    runtime.limit(
        f"the lru_cache of {frame.f_code.co_qualname} was filled, and races for that are only sampled"
    )


def enter_generator(runtime: Runtime, generator: Any, method: object, frame: FrameType) -> None:
    """A generator that uses only its own variables has no step to be paused at, so one stands in."""
    if runtime.closing or generator.gi_running or generator.gi_frame is None:
        return
    if method not in ("next", "send", "__next__"):
        return
    if id(generator) in runtime.generating:
        raise ValueError("generator already executing")
    runtime.generating.add(id(generator))
    try:
        runtime.step("generate", generator, WRITE_ALL, frame)
    finally:
        runtime.generating.discard(id(generator))

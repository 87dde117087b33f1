"""Says whether the framework lets two places run at once."""

from __future__ import annotations

from dataclasses import dataclass

from refsched.triage.places import Place, Thread

SINGLE_THREADS = (
    Thread.STARTUP,
    Thread.SCHEDULING,
    Thread.SESSION,
    Thread.BACKOFF_FLUSHER,
    Thread.LEFTOVER_FLUSHER,
    Thread.CLEANER,
)
# Phases that one parallel call can be in at the same time.
FILTERING = ("Filter", "AddPod", "RemovePod", "preemption dry run")
BACKGROUND = "informer handlers, the queue's flushers and eviction threads"
NEIGHBOURS = {
    Thread.STARTUP: "nothing: the scheduler's threads have not started",
    Thread.SCHEDULING: f"binding threads of earlier pods, {BACKGROUND}",
    Thread.WORKER: "the other workers of its parallel call, binding threads and informer handlers",
    Thread.BINDING: f"other binding threads, later scheduling cycles and their workers, {BACKGROUND}",
    Thread.HANDLER: "every other thread, other handlers too; one handler takes its events in order",
    Thread.SESSION: "informer handlers and the cache's workers",
}


@dataclass(frozen=True, slots=True)
class Overlap:
    """`at_once` is None when the frames do not decide it. Locks that the code itself takes are not seen."""

    at_once: bool | None
    reason: str


def overlap(first: Place, second: Place) -> Overlap:
    one, other = first.thread, second.thread
    if one is None or other is None:
        return Overlap(None, "a stack is on none of the framework's threads, or too little of it is left")
    threads = {one, other}
    if Thread.TEST in threads:
        return Overlap(None, "a test calls this code itself, outside the framework's threads")
    if one == other:
        return _on_one_kind_of_thread(one, first.phase, second.phase)
    if Thread.STARTUP in threads:
        return Overlap(False, "profiles are built before the scheduler starts its threads")
    if Thread.WORKER in threads and threads & {Thread.SCHEDULING, Thread.SESSION}:
        return Overlap(False, "the thread that starts parallel workers waits until all have finished")
    if Thread.BINDING in threads and threads & {Thread.SCHEDULING, Thread.WORKER}:
        return Overlap(True, "a pod's binding runs beside the scheduling cycles of later pods")
    return Overlap(True, f"the {one} and the {other} are independent; only a common lock would order them")


def neighbours(place: Place) -> str | None:
    """What may run beside the place, for a report that shows only one side."""
    if place.thread is None or place.thread is Thread.TEST:
        return None
    return NEIGHBOURS.get(place.thread, "every other thread")


def _on_one_kind_of_thread(thread: Thread, one: str | None, other: str | None) -> Overlap:
    if thread in SINGLE_THREADS:
        return Overlap(
            False, f"a scheduler has only one {thread}; look for a second scheduler in the process"
        )
    if thread not in (Thread.WORKER, Thread.HANDLER):
        return Overlap(True, f"one {thread} does not wait for another")
    if one is None or other is None:
        return Overlap(None, f"that depends on the phase of each {thread}, which the frames do not show")
    if thread is Thread.HANDLER:
        if one == other:
            return Overlap(False, "one handler takes its events in order")
        return Overlap(True, "each kind of event has a handler of its own, and nothing orders them")
    if one == other or (one in FILTERING and other in FILTERING):
        return Overlap(True, "the workers of one parallel call run side by side and share the cycle's state")
    return Overlap(False, f"all {one} workers finish before or start after all {other} workers")

"""The process's one detector."""

from __future__ import annotations

import os
import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from operator import itemgetter

from racecheck import primitives, watching
from racecheck.detect import watched
from racecheck.detect.lock_order import Held, LockGraph
from racecheck.detect.races import RaceLog, RawRace, Record
from racecheck.detect.tasks import TaskChecks
from racecheck.errors import InternalError
from racecheck.findings.model import Finding
from racecheck.findings.notes import warning
from racecheck.instrument.session import instrumenter
from racecheck.patching import Layer, Patcher
from racecheck.primitives.threads import ThreadInfo, replaced_by
from racecheck.shadow import _core

LIMITS = {
    "items_forgotten": "{} items of very large or fast-changing containers were forgotten early",
    "threads_merged": "{} ended threads that nobody joined were forgotten early",
    "nestings_dropped": "{} nestings of locks were not checked for order, past the limit for one test",
    "deep_calls": "the arguments of {} calls such as copy.deepcopy were not checked, deep in a recursion",
}


class Detector:
    def __init__(self) -> None:
        self._starts = 0
        self._patcher = Patcher(Layer.DETECT)
        self._threads: defaultdict[int, list[tuple[int, ThreadInfo]]] = defaultdict(list)  # by slot
        self._races, self._locks = RaceLog(), LockGraph()
        self._pending: list[Finding] = []
        self._watching_modules: set[str] = set()
        self._notes: dict[str, None] = {}
        self.threads_started = 0
        self.tasks = TaskChecks()
        _core.on_watched_value(watched.adopt)
        os.register_at_fork(after_in_child=_core.after_fork)

    def start(self) -> None:
        """Calls nest: it runs until each has had its `stop`."""
        self._starts += 1
        if self._starts == 1:
            self.checkpoint()
            self._pending = []  # Nobody asked for them before the last stop.
            instrumenter.include()
            primitives.install(self._patcher)
            self.tasks.install(self._patcher)
            _core.detect(True)
            watching.watcher = self._watch
            for cls, request in list(watching.classes.items()):
                self._watch(cls, request)

    def stop(self) -> None:
        self._starts -= 1
        if not self._starts:
            watching.watcher = None
            _core.detect(False)
            self._patcher.undo()

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Run for a check that takes its own findings. Those from before are kept for whoever ran it then."""
        self.start()
        earlier = self.findings()
        self.checkpoint()
        try:
            yield
        finally:
            self._pending = earlier
            self.stop()

    def findings(self) -> list[Finding]:
        """What has been found since the last call, less repeats since the last checkpoint."""
        found, self._pending = self._pending + self._drain(), []
        return found

    def checkpoint(self) -> None:
        """Begin a new test or schedule: ended threads count as joined, and findings may repeat."""
        self._pending += self._drain()
        if self._locks.gave_up:
            self._notes["the search for lock-order cycles was cut short in a very large graph"] = None
        self._races, self._locks = RaceLog(), LockGraph()
        self.tasks.checkpoint()
        _core.settle()
        floor = _core.statistics()["floor"]
        for history in self._threads.values():
            del history[: max(0, bisect_right(history, floor + 1, key=itemgetter(0)) - 1)]

    def notes(self) -> list[str]:
        """What was not checked."""
        counts = _core.statistics()
        notes = [*self._notes, *(text.format(counts[name]) for name, text in LIMITS.items() if counts[name])]
        if library := replaced_by():
            notes.append(warning(f"{library} has replaced threads with its own, which were not checked"))
        for library in self.tasks.foreign_loops:
            notes.append(f"the tasks of {library}'s event loop were not checked")
        if _core.untracked_types:
            names = ", ".join(sorted(_core.untracked_types))
            notes.append(f"these types keep attributes out of sight, which were not checked: {names}")
        if _core.unchecked_array_calls:
            names = ", ".join(sorted(_core.unchecked_array_calls))
            notes.append(
                f"what these did to an array that another thread may be using was not checked: {names}"
            )
        return notes

    def _drain(self) -> list[Finding]:
        if _core.statistics()["internal_errors"]:
            raise InternalError("racecheck's core failed to record something, so races may have been missed")
        if not (events := _core.drain()):  # as after most phases of most tests
            return self.tasks.new_findings(())
        races: dict[str, list[RawRace]] = {"race": [], "task race": []}
        for kind, *fields in events:
            if kind == "thread":
                slot, born, info, counted = fields
                self.threads_started += counted
                self._threads[slot].append((born, _known(info)))
            elif kind == "nesting":
                thread, info, held = fields
                self._locks.add(thread, _known(info), [Held(*each) for each in held])
            else:
                records = [each and Record(*each) for each in fields[5:]]
                races[kind].append(RawRace._make([*fields[:5], *records]))
        return [
            *self._races.new_findings(races["race"], self._thread_of),
            *self._locks.new_findings(),
            *self.tasks.new_findings(races["task race"]),
        ]

    def _thread_of(self, slot: int, time: int) -> ThreadInfo:
        history = self._threads[slot]
        index = bisect_right(history, time, key=itemgetter(0))
        return history[index - 1][1] if index else ThreadInfo("an earlier thread")

    def _watch(self, obj: object, request: watching.Request) -> None:
        if request.module not in self._watching_modules:
            self._watching_modules.add(request.module)
            instrumenter.include(request.module)
        if isinstance(obj, type):
            _core.watch_class(obj, request.name or obj.__name__, request.deep)
        elif watched.is_data(obj) or (request.deep and isinstance(obj, tuple)):
            watched.watch_object(obj, request.name or type(obj).__name__, request.deep)
        else:
            self._notes[
                f"watch() did nothing for a {type(obj).__name__}: it has no state that can be seen"
            ] = None


def _known(info: object) -> ThreadInfo:
    """The core names a thread that it did not see start by its identifier."""
    if isinstance(info, ThreadInfo):
        return info
    running = vars(threading)["_active"].get(info)
    return ThreadInfo(running.name if running else f"thread {info}")


detector = Detector()

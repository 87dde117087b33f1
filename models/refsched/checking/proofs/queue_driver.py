"""Drives the real queue by named moves, and says where a pod is."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from refsched.api.builders import make_node, make_pod
from refsched.cluster.clock import ManualClock
from refsched.framework.events import ActionType, ClusterEvent
from refsched.queue.backoff import Backoff
from refsched.queue.entry import QueuedPodInfo
from refsched.queue.nominator import Nominator
from refsched.queue.scheduling_queue import MAX_UNSCHEDULABLE_SECONDS, SchedulingQueue
from refsched.scheduler.scheduler import Scheduler

# Each move is an operation of the model, with one way of making its choices.
MOVES = {
    "add": ("add", "add gated"),
    "update": ("update", "update gated"),
    "delete": ("delete",),
    "pop": ("pop",),
    "done": ("done",),
    "requeue": ("requeue rejected", "requeue pending", "requeue errored"),
    "late done": ("late done",),
    "late requeue": ("late requeue rejected", "late requeue errored"),
    "activate": ("activate",),
    "reconsider": ("node added", "flush unschedulable"),
    "flush backoff": ("flush backoff", "wait and flush backoff"),
}
OPERATION_OF = {move: operation for operation, moves in MOVES.items() for move in moves}
_REJECTOR = ("NodeResourcesFit",)


@cache
def _scheduler() -> Scheduler:
    """Never started: the queue only asks its plugins for their order, gates and hints."""
    return Scheduler()


class QueueDriver:
    """An entry is late once its flight has ended, as that of a pod whose binding fails has."""

    def __init__(self, names: tuple[str, ...] = ("pod",)) -> None:
        self._clock = clock = ManualClock()
        nominator = Nominator(_scheduler().informers)
        self._queue = SchedulingQueue(_scheduler().profiles, nominator, Backoff(clock, 1, 10), clock)
        self._pods = {name: make_pod(name) for name in names}
        self._flying: dict[str, QueuedPodInfo] = {}
        self._late: dict[str, QueuedPodInfo] = {}

    def places(self, name: str) -> list[str]:
        found = [each.place for each in self._queue.contents() if each.pod.name == name]
        return sorted("unschedulable" if place == "gated" else place for place in found)

    def allows(self, move: str, name: str) -> bool:
        operation = OPERATION_OF[move]
        if operation.startswith("late"):
            return name in self._late
        if operation in ("done", "requeue"):
            return name in self._flying
        return operation != "add" or name not in self._flying

    def make(self, move: str, name: str) -> None:
        queue, old, operation = self._queue, self._pods[name], OPERATION_OF[move]
        if operation in ("add", "update"):
            gates = ("gate",) if move.endswith("gated") else ()
            new = self._pods[name] = replace(old, scheduling_gates=gates)
            queue.add(new) if operation == "add" else queue.update(old, new)
        elif operation.endswith(("done", "requeue")):
            self._end_attempt(move, name)
        elif move == "delete":
            queue.delete(old)
        elif move == "pop":
            if entry := queue.try_pop():
                self._flying[entry.pod.name] = entry
        elif move == "activate":
            queue.activate([old])
        elif move == "node added":
            queue.move_all(ClusterEvent("Node", ActionType.ADD), None, make_node("node"))
        elif move == "flush unschedulable":
            self._clock.advance(MAX_UNSCHEDULABLE_SECONDS + 1)
            queue.flush_unschedulable()
        else:
            self._clock.advance(11 if move.startswith("wait") else 0)
            queue.flush_backoff()

    def _end_attempt(self, move: str, name: str) -> None:
        entry = (self._late if move.startswith("late") else self._flying).pop(name)
        if move.endswith("done"):
            self._queue.done(entry)
            self._late[name] = entry
            return
        entry.pod = self._pods[name]
        entry.unschedulable_plugins = _REJECTOR if move.endswith("rejected") else ()
        entry.pending_plugins = _REJECTOR if move.endswith("pending") else ()
        self._queue.requeue(entry)

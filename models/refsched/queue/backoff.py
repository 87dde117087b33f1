"""How long a pod waits after a failed attempt, and where."""

from __future__ import annotations

import math

from racecheck import RWLock
from refsched.api.objects import Pod
from refsched.cluster.clock import Clock
from refsched.queue.entry import QueuedPodInfo
from refsched.queue.heap import Heap, Less


def backoff_seconds(failures: int, initial: int, maximum: int) -> int:
    """`initial`, doubled for each further failure, up to `maximum`. No step exceeds `maximum`."""
    if failures <= 0:
        return 0
    seconds = min(initial, maximum)
    for _ in range(failures - 1):
        if seconds > maximum - seconds:
            return maximum
        seconds += seconds
    return seconds


class Backoff:
    """Computes a pod's backoff from its own entry, so that there is no second record to drift from it."""

    def __init__(self, clock: Clock, initial: int, maximum: int) -> None:
        self.clock = clock
        self.initial = initial
        self.maximum = maximum

    def record_failure(self, entry: QueuedPodInfo) -> None:
        """Called under the queue's lock, as the pod is requeued."""
        entry.timestamp = self.clock.now()
        if entry.rejectors:
            entry.unschedulable_count += 1
            entry.consecutive_errors_count = 0
        else:
            entry.consecutive_errors_count += 1

    def duration(self, entry: QueuedPodInfo) -> int:
        failures = entry.consecutive_errors_count or entry.unschedulable_count
        return backoff_seconds(failures, self.initial, self.maximum)

    def expiry(self, entry: QueuedPodInfo) -> float:
        """In whole seconds, so that pods that expire in the same one are ordered by priority."""
        seconds = self.duration(entry)
        return math.floor(entry.timestamp + seconds) if seconds else -math.inf

    def is_backing_off(self, entry: QueuedPodInfo) -> bool:
        return self.expiry(entry) >= math.floor(self.clock.now())


class BackoffQueue:
    """Two heaps: rejected pods may be popped early, and pods that met an error may not."""

    def __init__(self, backoff: Backoff, less: Less) -> None:
        self._backoff = backoff
        self._tie_break = less
        self._lock = RWLock()
        self._rejected = Heap(self._less)
        self._errored = Heap(self._less)

    def _less(self, first: QueuedPodInfo, second: QueuedPodInfo) -> bool:
        one, other = self._backoff.expiry(first), self._backoff.expiry(second)
        return one < other if one != other else self._tie_break(first, second)

    def push(self, entry: QueuedPodInfo) -> None:
        with self._lock.write():
            (self._rejected if entry.rejectors else self._errored).push(entry)

    def pop_rejected(self) -> QueuedPodInfo | None:
        with self._lock.write():
            return self._rejected.pop()

    def pop_expired(self) -> list[QueuedPodInfo]:
        expired = []
        with self._lock.write():
            for heap in (self._rejected, self._errored):
                while (head := heap.peek()) and not self._backoff.is_backing_off(head):
                    heap.pop()
                    expired.append(head)
        return expired

    def update(self, pod: Pod) -> QueuedPodInfo | None:
        with self._lock.write():
            for heap in (self._rejected, self._errored):
                if entry := heap.get(pod.key):
                    entry.pod = pod
                    heap.push(entry)
                    return entry
        return None

    def remove(self, key: str) -> QueuedPodInfo | None:
        with self._lock.write():
            return self._rejected.remove(key) or self._errored.remove(key)

    def __contains__(self, key: str) -> bool:
        with self._lock.read():
            return bool(self._rejected.get(key) or self._errored.get(key))

    def __len__(self) -> int:
        with self._lock.read():
            return len(self._rejected) + len(self._errored)

    def entries(self) -> list[QueuedPodInfo]:
        with self._lock.read():
            return self._rejected.entries() + self._errored.entries()

"""Pods that a Permit plugin holds back."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping

from racecheck import RWLock, SyncMap
from refsched.api.objects import Pod
from refsched.cluster.clock import Clock
from refsched.framework.status import Status

MAX_WAIT_SECONDS = 15 * 60


def _duration(seconds: float) -> str:
    """As Go prints one."""
    if 0 < seconds < 1:
        return f"{seconds * 1000:g}ms"
    minutes, rest = divmod(seconds, 60)
    return (f"{minutes:g}m" if minutes else "") + f"{rest:g}s"


class WaitingPod:
    """The first verdict wins. The thread that waits also keeps the time, where Go has a timer a plugin."""

    def __init__(self, pod: Pod, timeouts: Mapping[str, float], clock: Clock) -> None:
        self.pod = pod
        self._clock = clock
        self._started = clock.now()
        self._changed = threading.Condition()
        self._timeouts = {plugin: min(seconds, MAX_WAIT_SECONDS) for plugin, seconds in timeouts.items()}
        self._verdict: Status | None = None

    def pending_plugins(self) -> list[str]:
        with self._changed:
            return list(self._timeouts)

    def allow(self, plugin: str) -> None:
        """The pod goes on once every plugin that holds it has allowed it."""
        with self._changed:
            self._expire()
            self._timeouts.pop(plugin, None)
            if not self._timeouts:
                self._decide(Status())

    def reject(self, plugin: str, message: str) -> None:
        with self._changed:
            self._expire()
            self._decide(Status.unschedulable(message).with_plugin(plugin))

    def is_undecided(self) -> bool:
        with self._changed:
            self._expire()
            return self._verdict is None

    def is_rejected(self) -> bool:
        with self._changed:
            self._expire()
            return self._verdict is not None and not self._verdict.is_success

    def wait(self) -> Status:
        with self._changed:
            while True:
                self._expire()
                if self._verdict is not None:
                    return self._verdict
                self._clock.wait_until(self._changed, self._started + min(self._timeouts.values()))

    def _decide(self, verdict: Status) -> None:
        if self._verdict is None:
            self._verdict = verdict
            self._changed.notify_all()

    def _expire(self) -> None:
        if self._verdict is None:
            plugin, seconds = min(self._timeouts.items(), key=lambda each: each[1])
            if self._clock.now() >= self._started + seconds:
                message = f"rejected due to timeout after waiting {_duration(seconds)} at plugin {plugin}"
                self._decide(Status.unschedulable(message).with_plugin(plugin))


class WaitingPods:
    """By UID. One map serves all profiles."""

    def __init__(self) -> None:
        self._lock = RWLock()
        self._pods: dict[str, WaitingPod] = {}
        self.rolling_back: SyncMap[str, Pod] = SyncMap()  # from a rejected wait's end to that of Unreserve

    def add(self, waiting: WaitingPod) -> None:
        with self._lock.write():
            self._pods[waiting.pod.uid] = waiting

    def remove(self, uid: str) -> None:
        with self._lock.write():
            self._pods.pop(uid, None)

    def get(self, uid: str) -> WaitingPod | None:
        with self._lock.read():
            return self._pods.get(uid)

    def turned_away(self) -> list[Pod]:
        """The pods that were rejected or timed out, and whose Unreserve has not ended."""
        with self._lock.read():
            rejected = [each.pod for each in self._pods.values() if each.is_rejected()]
        return [*rejected, *(pod for _, pod in self.rolling_back.items())]

    def iterate(self, callback: Callable[[WaitingPod], object]) -> None:
        """Calls back under the read lock."""
        with self._lock.read():
            for waiting in self._pods.values():
                callback(waiting)

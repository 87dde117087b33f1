"""Evicts a preemptor's victims on a thread of its own, and keeps the preemptor out of the queue meanwhile."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from refsched.api.objects import Pod
from refsched.cluster.api_server import ApiError, NotFoundError
from refsched.framework.handle import Handle


@dataclass
class _Eviction:
    last_victim: Pod | None = None  # set once it is the only one left
    has_gated: bool = False


class Evictor:
    """v1.34 lets go of the preemptor before the last eviction, so it can preempt that victim again and again.

    This one holds it until the last victim is seen to go, and wakes it if it was turned away in that time.
    """

    def __init__(self, handle: Handle, plugin: str) -> None:
        self.handle = handle
        self._plugin = plugin
        self._lock = threading.Lock()
        self._evictions: dict[str, _Eviction] = {}

    def holds_back(self, preemptor: Pod) -> bool:
        with self._lock:
            eviction = self._evictions.get(preemptor.uid)
            if eviction is None or (eviction.last_victim and self._is_leaving(eviction.last_victim)):
                return False
            eviction.has_gated = True
            return True

    def start(self, preemptor: Pod, node_name: str, victims: Sequence[Pod]) -> None:
        eviction = _Eviction()

        def run() -> None:
            self.clear_lesser_nominations(preemptor, node_name)
            succeeded = self.evict_all(victims[:-1])
            if succeeded:
                with self._lock:
                    eviction.last_victim = victims[-1]
                succeeded = self.evict(victims[-1])
            with self._lock:
                if self._evictions.get(preemptor.uid) is eviction:
                    del self._evictions[preemptor.uid]
                wake = eviction.has_gated or not succeeded
            if wake:
                self.handle.activate([preemptor])

        with self._lock:
            self._evictions[preemptor.uid] = eviction
        self.handle.tasks.spawn(f"eviction for {preemptor.key}", run)

    def clear_lesser_nominations(self, preemptor: Pod, node_name: str) -> None:
        for nominee in self.handle.nominator.nominated_pods_for_node(node_name):
            if nominee.priority < preemptor.priority:
                with suppress(ApiError):
                    self.handle.api.patch(nominee, nominated_node_name="")

    def evict_all(self, victims: Sequence[Pod]) -> bool:
        evicted = [False] * len(victims)

        def evict(index: int) -> bool:
            evicted[index] = self.evict(victims[index])
            return not evicted[index]

        self.handle.parallelizer.until(len(victims), evict, "eviction worker")
        return all(evicted)

    def evict(self, victim: Pod) -> bool:
        """Returns False if the API server refused."""
        if waiting := self.handle.waiting_pods.get(victim.uid):
            waiting.reject(self._plugin, "preempted")
            return True
        try:
            if self.handle.api.patch(victim, preempted=True).deletion_timestamp is None:
                self.handle.api.delete(victim)
        except NotFoundError:
            pass
        except ApiError:
            return False
        return True

    def _is_leaving(self, victim: Pod) -> bool:
        stored = self.handle.informers.get(Pod, victim.key)
        return stored is None or stored.uid != victim.uid or stored.deletion_timestamp is not None

"""What plugins keep for one pod's scheduling and binding."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import Any, Self

from racecheck import SyncMap, watch
from refsched.api.objects import Pod

PODS_TO_ACTIVATE = "kubernetes.io/pods-to-activate"
READING = 'reading "{}" from cycleState: not found'
FAILED_TO_READ = 'failed to read "{}" from cycleState: not found'


class StateNotFoundError(LookupError):
    """Nothing was written under the key. If a plugin lets it escape, the attempt ends with an Error."""


def clone_values(entries: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """A value with a `clone` method is cloned. Any other is shared, like one whose Clone returns itself."""
    return [(key, value.clone() if hasattr(value, "clone") else value) for key, value in entries]


@watch
class CycleState:
    """Each operation is atomic, as since Kubernetes v1.24. Nothing protects the inside of a value."""

    def __init__(self) -> None:
        self.skip_filter_plugins: frozenset[str] = frozenset()
        self.skip_score_plugins: frozenset[str] = frozenset()
        self._storage: Any = self._new_storage()

    def _new_storage(self) -> Any:
        return SyncMap()

    def _store(self, key: str, value: Any) -> None:
        self._storage.store(key, value)

    def _entries(self) -> Iterable[tuple[str, Any]]:
        entries: list[tuple[str, Any]] = self._storage.items()
        return entries

    def get(self, key: str) -> Any:
        """The value, or None."""
        return self._storage.load(key)

    def read(self, key: str) -> Any:
        value = self.get(key)
        if value is None:
            raise StateNotFoundError(f'error reading "{key}" from cycleState: not found')
        return value

    def write(self, key: str, value: Any) -> None:
        self._store(key, watch(value, f"CycleState[{key!r}]", deep=True))

    def delete(self, key: str) -> None:
        self._storage.delete(key)

    def clone(self) -> Self:
        copy = type(self)()
        copy.skip_filter_plugins = self.skip_filter_plugins
        copy.skip_score_plugins = self.skip_score_plugins
        for key, value in clone_values(self._entries()):
            copy.write(key, value)
        return copy


def require(state: CycleState, key: str, message: str = "not found") -> Any:
    """`state.read`, for the built-in plugins that word a missing key in their own way."""
    value = state.get(key)
    if value is None:
        raise StateNotFoundError(message.format(key))
    return value


class PodsToActivate:
    """Pods that go straight to the active queue once this pod has passed Permit, and again once it is bound.

    It is in every CycleState under `PODS_TO_ACTIVATE`, and clones share it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pods: dict[str, Pod] = {}

    def add(self, *pods: Pod) -> None:
        with self._lock:
            for pod in pods:
                self._pods[pod.key] = pod

    def take(self) -> list[Pod]:
        """For the scheduler, which reads without the lock: no plugin may be adding by then."""
        pods = list(self._pods.values())
        if pods:
            self._pods = {}
        return pods

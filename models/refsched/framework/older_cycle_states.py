"""CycleState as it was before Kubernetes v1.24. Pass one as `Parts(cycle_state=...)`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from racecheck import RWLock, watch
from refsched.framework.cycle_state import CycleState


@watch
class CallerLockedCycleState(CycleState):
    """To v1.21: a plain map and a public lock, which built-in plugins ignore. A clone has a new lock."""

    def __init__(self) -> None:
        super().__init__()
        self.lock = RWLock()

    def _new_storage(self) -> Any:
        return {}

    def get(self, key: str) -> Any:
        return self._storage.get(key)

    def _store(self, key: str, value: Any) -> None:
        self._storage[key] = value

    def _entries(self) -> Iterable[tuple[str, Any]]:
        yield from self._storage.items()

    def delete(self, key: str) -> None:
        self._storage.pop(key, None)


@watch
class InternalLockCycleState(CallerLockedCycleState):
    """v1.22 and v1.23: each operation takes the lock itself, but `clone` still walks the map without it."""

    def get(self, key: str) -> Any:
        with self.lock.read():
            return super().get(key)

    def _store(self, key: str, value: Any) -> None:
        with self.lock.write():
            super()._store(key, value)

    def delete(self, key: str) -> None:
        with self.lock.write():
            super().delete(key)

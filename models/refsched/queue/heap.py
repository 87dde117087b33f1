"""A heap of queue entries that can also find and remove one by key, which `heapq` cannot."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from refsched.queue.entry import QueuedPodInfo

Less = Callable[[QueuedPodInfo, QueuedPodInfo], bool]


class _Item(NamedTuple):
    key: str
    arrival: int
    entry: QueuedPodInfo


class Heap:
    """Entries that `less` does not tell apart leave in order of arrival. The owner locks it."""

    def __init__(self, less: Less) -> None:
        self._less = less
        self._items: list[_Item] = []
        self._positions: dict[str, int] = {}
        self._arrivals = 0

    def __len__(self) -> int:
        return len(self._items)

    def entries(self) -> list[QueuedPodInfo]:
        return [item.entry for item in self._items]

    def get(self, key: str) -> QueuedPodInfo | None:
        position = self._positions.get(key)
        return None if position is None else self._items[position].entry

    def peek(self) -> QueuedPodInfo | None:
        return self._items[0].entry if self._items else None

    def push(self, entry: QueuedPodInfo) -> None:
        """Adds the entry, or puts it in place of the one with its key."""
        key = entry.pod.key
        position = self._positions.get(key)
        if position is None:
            self._arrivals += 1
            self._items.append(_Item(key, self._arrivals, entry))
            self._settle(len(self._items) - 1, self._items[-1])
        else:
            self._settle(position, self._items[position]._replace(entry=entry))

    def pop(self) -> QueuedPodInfo | None:
        return self.remove(self._items[0].key) if self._items else None

    def remove(self, key: str) -> QueuedPodInfo | None:
        position = self._positions.pop(key, None)
        if position is None:
            return None
        removed, last = self._items[position], self._items.pop()
        if last is not removed:
            self._settle(position, last)
        return removed.entry

    def _precedes(self, first: _Item, second: _Item) -> bool:
        if first.arrival < second.arrival:
            return not self._less(second.entry, first.entry)
        return self._less(first.entry, second.entry)

    def _settle(self, hole: int, item: _Item) -> None:
        items = self._items
        while hole and self._precedes(item, items[parent := (hole - 1) // 2]):
            self._place(hole, items[parent])
            hole = parent
        while (child := 2 * hole + 1) < len(items):
            if child + 1 < len(items) and self._precedes(items[child + 1], items[child]):
                child += 1
            if not self._precedes(items[child], item):
                break
            self._place(hole, items[child])
            hole = child
        self._place(hole, item)

    def _place(self, position: int, item: _Item) -> None:
        self._items[position] = item
        self._positions[item.key] = position

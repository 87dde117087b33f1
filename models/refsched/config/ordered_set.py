"""Names in order of insertion, each once."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from racecheck import watch


@watch
class OrderedSet:
    """Iteration is over the live list: loop over `names()` to delete on the way."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._names: list[str] = []
        for name in names:
            self.insert(name)

    def insert(self, name: str) -> None:
        if name not in self._names:
            self._names.append(name)

    def delete(self, name: str) -> None:
        if name in self._names:
            self._names.remove(name)

    def names(self) -> list[str]:
        """A copy."""
        return list(self._names)

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        for name in self._names:  # noqa: UP028 (a loop of our own is what the detector follows)
            yield name

    def __len__(self) -> int:
        return len(self._names)

"""Orders futures by age where `concurrent.futures` would by address, which no two runs share."""

from __future__ import annotations

from collections.abc import Iterator
from collections.abc import Set as AbstractSet
from concurrent.futures import Future, _base
from itertools import count
from logging import LogRecord
from typing import Any

from racecheck.explore import _native
from racecheck.explore.primitives.hooks import Function, Hooks
from racecheck.explore.tasks import Abort
from racecheck.shadow import _core
from racecheck.unmocked import keep_builtins

keep_builtins(globals())

_births = count(1)


def install(hooks: Hooks) -> None:
    hooks.attribute(Future, "__init__", lambda real: _core.around(real, None, _number, True))
    hooks.attribute(_base._AcquireFutures, "__init__", _lock_oldest_first)
    hooks.attribute(_base, "DoneAndNotDoneFutures", _in_order)
    hooks.shadow_builtin(_base, "set", _OldestFirst)
    hooks.attribute(_base.LOGGER, "filters", lambda _: [*_base.LOGGER.filters, _is_news])


def _is_news(record: LogRecord) -> bool:
    """A worker logs whatever ends it, even the end of its schedule."""
    return not (record.exc_info and record.exc_info[0] is Abort)


def _number(error: object, future: Any, *_: object, **__: object) -> None:
    if error is None and _native.level():
        future._condition._racecheck_birth = next(_births)


def _age(future: Any) -> tuple[int, int]:
    return getattr(getattr(future, "_condition", None), "_racecheck_birth", 0), id(future)


class _OldestFirst(set[Any]):
    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=_age))

    def __sub__(self, other: AbstractSet[Any]) -> set[Any]:
        return _OldestFirst(super().__sub__(other))

    def pop(self) -> Any:
        oldest = min(self, key=_age) if self else super().pop()
        self.discard(oldest)
        return oldest


def _lock_oldest_first(_: Function) -> Function:
    def initialise(holder: Any, futures: Any) -> None:
        holder.futures = sorted(futures, key=_age)

    return initialise


def _in_order(real: Function) -> Function:
    return lambda done, not_done: real(_OldestFirst(done), _OldestFirst(not_done))

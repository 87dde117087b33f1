"""Puts the `lru_cache`s of instrumented functions back as they were."""

from __future__ import annotations

import gc
import sys
from functools import _lru_cache_wrapper, cache
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR
from types import CodeType, FunctionType
from typing import Any
from weakref import ref

from racecheck.dependencies.interpreter import FREE_THREADED
from racecheck.instrument.session import instrumenter
from racecheck.unmocked import keep_builtins

keep_builtins(globals())

_SUSPENDS = CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR
MAX_REFILLED = 2_000
MAX_REFILLED_FOR_HITS = 50

Call = tuple[tuple[Any, ...], dict[str, Any], object]


class SavedCache:
    """A cache has no way to set its contents, so it is emptied and its old calls are made again."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper
        self.code: CodeType | None = getattr(wrapper.__wrapped__, "__code__", None)
        self._calls = _calls_in(wrapper)
        self._info = wrapper.cache_info()
        # A large cache is not filled again only to put back its count of hits.
        self._compared = slice(self._info.hits + self._info.currsize > MAX_REFILLED_FOR_HITS, None)

    def restore(self) -> None:
        wrapper = self._wrapper
        if self._calls == []:
            wrapper.cache_clear()
        elif self._calls and wrapper.cache_info()[self._compared] != self._info[self._compared]:
            wrapper.cache_clear()
            _refill(wrapper, self._calls + self._calls[-1:] * min(self._info.hits, MAX_REFILLED))
            self._info = wrapper.cache_info()


def save_caches() -> list[SavedCache]:
    wrapped = ((each, getattr(each, "__wrapped__", None)) for each in _all_caches())
    return [SavedCache(each) for each, function in wrapped if instrumenter.is_instrumented(function)]


_known_caches: list[ref[Any]] = []
_references_when_known = 0


def _all_caches() -> list[Any]:
    """Each cache holds a reference to its type, so the count of those says when to search the heap again."""
    global _references_when_known
    caches = [each() for each in _known_caches]
    references = sys.getrefcount(_lru_cache_wrapper)
    if references != _references_when_known or None in caches or FREE_THREADED:  # which defers counts
        caches = [each for each in gc.get_referrers(_lru_cache_wrapper) if type(each) is _lru_cache_wrapper]
        _known_caches[:], _references_when_known = map(ref, caches), references
    return caches


def _calls_in(wrapper: Any) -> list[Call] | None:
    """Arguments and results, least recently used first. None if they cannot be read or put back."""
    _, _, bound, size = wrapper.cache_info()
    if not size:
        return []
    function = wrapper.__wrapped__
    if size > MAX_REFILLED or type(function) is not FunctionType or function.__code__.co_flags & _SUSPENDS:
        return None
    # The collector is shown a key, a result and a type for each link, then the table, function and mark.
    parts = gc.get_referents(wrapper)
    links = 0 if bound is None else 3 * size
    if len(parts) < links + 4 or parts[links + 2] is not function or type(parts[links + 1]) is not dict:
        return None
    table, _, mark = parts[links + 1 : links + 4]
    entries = table.items() if bound is None else zip(parts[1:links:3], parts[2:links:3], strict=False)
    typed = wrapper.cache_parameters()["typed"]
    return [(*_arguments(key, mark, typed), result) for key, result in entries]


def _arguments(key: Any, mark: object, typed: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A key is the arguments, a mark and the keywords' names and values, and then perhaps their types."""
    if type(key) is not tuple:
        return (key,), {}
    split = next((index for index, part in enumerate(key) if part is mark), None)
    if split is None:
        return key[: len(key) // 2] if typed else key, {}
    named = key[split + 1 :]
    if typed:
        named = named[: (len(named) - split) // 3 * 2]
    return key[:split], dict(zip(named[::2], named[1::2], strict=True))


def _refill(wrapper: Any, calls: list[Call]) -> None:
    function, answer = wrapper.__wrapped__, _Answer()
    code = function.__code__
    stub = _stub(len(code.co_freevars))
    constants = tuple(answer if each == "answer" else each for each in stub.co_consts)
    function.__code__ = stub.replace(co_consts=constants)
    try:
        for args, keywords, answer.value in calls:
            wrapper(*args, **keywords)
    finally:
        function.__code__ = code


class _Answer:
    value: object


@cache
def _stub(cells: int) -> CodeType:
    """Code that returns its constant's `value`, and fits a function with this many closure cells."""
    names = "".join(f"cell{index}, " for index in range(cells))
    source = f"lambda {names}: lambda *args, **keywords: 'answer'.value if args is not None else ({names})"
    return eval(source)(*range(cells)).__code__  # type: ignore[no-any-return]

"""Marks a watched object, and what it holds, in shadow memory."""

from __future__ import annotations

import contextlib
import sys
from collections import deque
from collections.abc import Iterator
from types import MemberDescriptorType, NoneType, SimpleNamespace

from racecheck.instrument.operations import CONTAINERS
from racecheck.shadow import _core

MAX_LABEL = 80
WRAPPERS = ("UserDict", "UserList", "ChainMap")
_SCALARS = (str, int, float, bool, NoneType)


def attributes(obj: object) -> Iterator[tuple[str, object]]:
    if type(obj).__dictoffset__:
        with contextlib.suppress(AttributeError):
            yield from object.__getattribute__(obj, "__dict__").copy().items()
    for base in type(obj).__mro__:
        for name, slot in tuple(vars(base).items()) if "__slots__" in vars(base) else ():
            if isinstance(slot, MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    yield name, slot.__get__(obj)


def _items(obj: object) -> list[object]:
    # By the base type's methods, so that none of the user's code runs.
    if isinstance(obj, dict):
        return [*dict.values(obj)]
    bases = (list, tuple, set, frozenset, deque)
    return next(([*base.__iter__(obj)] for base in bases if issubclass(type(obj), base)), [])  # type: ignore[arg-type]


def is_data(obj: object) -> bool:
    """Locks, threads, loggers, functions and classes are not the state of whoever refers to them."""
    kind = type(obj)
    if issubclass(kind, (*CONTAINERS, SimpleNamespace)) or kind.__name__ in WRAPPERS:
        return True
    package = str(kind.__module__).partition(".")[0]
    return not issubclass(kind, type) and package != "racecheck" and package not in sys.stdlib_module_names


def watch_object(root: object, label: str, deep: bool) -> None:
    waiting, tuples = deque([(root, label)]), set()
    while waiting:
        obj, label = waiting.popleft()
        if issubclass(type(obj), tuple | frozenset):
            if id(obj) in tuples:
                continue
            tuples.add(id(obj))
        elif not is_data(obj) or not _core.watch(obj, label, deep):
            continue
        for name, value in attributes(obj) if deep or obj is root else ():
            if type(value) not in _SCALARS and (deep or issubclass(type(value), CONTAINERS)):
                waiting.append((value, _label(label, name)))
        if deep:
            waiting.extend((item, _label(label, None)) for item in _items(obj) if type(item) not in _SCALARS)


def _label(owner: str, attribute: str | None) -> str:
    return (
        owner if len(owner) > MAX_LABEL else f"{owner}[...]" if attribute is None else f"{owner}.{attribute}"
    )


def adopt(value: object, label: str, attribute: str | None, deep: bool) -> None:
    watch_object(value, _label(label, attribute), deep)

"""`watch`: put an object under Go's rules."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from racecheck.errors import UsageError

T = TypeVar("T")


class Request(NamedTuple):
    name: str | None
    deep: bool
    module: str


# Classes are decorated at import, which may be long before anything checks.
classes: WeakKeyDictionary[type, Request] = WeakKeyDictionary()
watcher: Callable[[object, Request], None] | None = None  # set while the detector runs


def watch(obj: T, name: str | None = None, *, deep: bool = False) -> T:
    """Return `obj` itself, watched. As a class decorator, watch every instance.

    Any race on a watched object, its attributes or the containers that they hold is an error, and so is
    changing the size or order of one of those during a loop over it. `deep` covers all that it reaches.
    `name` is what reports call it. This does nothing while nothing is checking.
    """
    if name is not None and not isinstance(name, str):
        raise UsageError(f"the name must be a string, as in watch(obj, 'devices'), not {name!r}")
    if watcher or isinstance(obj, type):
        request = Request(name, deep, sys._getframe(1).f_globals.get("__name__", ""))
        if isinstance(obj, type):
            classes[obj] = request
        if watcher:
            watcher(obj, request)
    return obj

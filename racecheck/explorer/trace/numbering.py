"""Turns an announced step into the scheduling point, object, key and mode of an event."""

from __future__ import annotations

import os
import re
from _thread import LockType, RLock
from collections import deque
from contextvars import ContextVar
from datetime import date, time, timedelta, tzinfo
from decimal import Decimal
from itertools import count
from struct import Struct
from types import CodeType, FrameType
from typing import Any
from weakref import ref

from racecheck.explorer.trace.events import INSERTS, ITERATES, ON_CLASS, Key, point_of
from racecheck.primitives.base import READ, RESIZES, SIZE_ONLY, VARIES, WRITE, WRITE_ALL, Op
from racecheck.shadow import _core
from racecheck.shadow.effects import READS, Effect
from racecheck.stacks import is_ours
from racecheck.unmocked import keep_builtins

keep_builtins(globals())

SMALL_INDEX = 1 << 16
MAX_STRIPES = 256
MAX_POINTS = 200_000
FIRST_PROVISIONAL = 1 << 40

points: dict[object, int] = {}
"""By site, or by operation and calling code."""
releases: set[int] = set()
"""The points at which a lock is released."""

_SET, _SIZE, _ITERATE = int(Effect.SET), int(Effect.SIZE), int(Effect.ITERATE)
_LOOKUPS = frozenset({Effect.GET, Effect.CONTAINS})
_INDEXING = frozenset({Effect.GET, Effect.SET})
_LOCKS = (LockType, RLock)
UNCHANGING_C_TYPES = (
    ContextVar,
    re.Pattern,
    re.Match,
    Struct,
    Decimal,
    date,
    time,
    timedelta,
    tzinfo,
    ref,
    CodeType,
)
"""Their methods change nothing that another thread can see."""
_FILLS = frozenset({Effect.GET_OR_FILL, Effect.ADD})
_REMOVES = frozenset({Effect.DELETE, Effect.REMOVE})
_VALUE_TYPES = frozenset({str, int, bytes, float, bool, type(None)})


_ATOMIC = Op("atomic")


def _new_point(token: object, frame: FrameType, *words: object) -> int:
    """No line number goes into a point, so that a token survives an added print or breakpoint.

    Tokens hash the names of our own files too, so one that has been renamed keeps `FILE_IN_TOKENS`.
    """
    if len(points) > MAX_POINTS:
        points.clear()
    file = frame.f_globals.get("FILE_IN_TOKENS") if is_ours(frame) else None
    code = frame.f_code
    point = points[token] = point_of(file or code.co_filename.rpartition(os.sep)[2], code.co_name, *words)
    return point


def point_of_call(op: Op, frame: FrameType) -> int:
    token = (op.name, frame.f_code.co_name, frame.f_code.co_filename)
    point = points.get(token)
    if point is None:
        point = _new_point(token, frame, op.name)
        if op.releases:
            releases.add(point)
    return point


def point_of_site(site: _core.Site | None, frame: FrameType) -> int:
    return _new_point(site, frame, site.hook, site.text, site.name) if site else point_of_call(_ATOMIC, frame)


def point_of_unknown(site: _core.Site, frame: FrameType) -> int:
    token = (site, "unknown")
    return points.get(token) or _new_point(token, frame, site.hook, site.text, site.name, "unknown")


class Numbering:
    """Numbers the objects and keys of one run. It keeps alive only what it cannot see die."""

    def __init__(self) -> None:
        self.numbers, self._provisional = _core.by_address
        self.count = 0
        self.renumbered: dict[int, int] = {}
        """The numbers of objects that had a provisional one before they took part in a step."""
        self._provisional_numbers = count(FIRST_PROVISIONAL)
        self._keys: dict[object, int] = {}
        self._weak: dict[int, tuple[int, int, object]] = {}
        self._strong: list[object] = []
        self.clear()

    def number(self, target: object) -> int:
        return self.numbers.get(id(target)) or self.add(target)

    def add(self, target: Any) -> int:
        """An object shares its number with its `__dict__`: `vars(x)["a"]` is `x.a`."""
        kind = type(target)
        if kind is list and 0 < len(target) <= MAX_STRIPES and type(target[0]) in _LOCKS:
            # A number that is given early holds across more runs, which spares DPOR guesses.
            for lock in target:
                if type(lock) in _LOCKS and id(lock) not in self.numbers:
                    self.add_plain(lock)
        namespace = namespace_of(target)
        alias = 0 if namespace is None else id(namespace)
        number = self.numbers.get(alias)
        if number is None:
            number = self.count = self.count + 1
            if alias:
                self.numbers[alias] = number
        self.numbers[id(target)] = number
        if provisional := self._provisional.pop(alias or id(target), 0):
            self.renumbered[provisional] = number
        self._hold(target, alias)
        return number

    def provisional_number(self, target: object) -> int:
        """A number that leaves those of the steps as they are, since a library's first call may differ."""
        if id(target) not in self.numbers and (namespace := namespace_of(target)) is not None:
            target = namespace
        number = self.numbers.get(id(target)) or self._provisional.get(id(target))
        if not number:
            number = self._provisional[id(target)] = next(self._provisional_numbers)
            self._hold(target, 0)
        return number

    def _hold(self, target: object, alias: int) -> None:
        if type(target).__weakrefoffset__:
            watcher = ref(target, self._forget)
            self._weak[id(watcher)] = (id(target), alias, watcher)
        elif type(target) is object or not _core.sees_deaths_of(type(target)):
            self._strong.append(target)

    def add_plain(self, target: object) -> int:
        """For a primitive, whose attributes are not its state."""
        if id(target) in self._provisional:
            return self.add(target)
        number = self.numbers[id(target)] = self.count = self.count + 1
        self._hold(target, 0)
        return number

    def _forget(self, watcher: object) -> None:
        for address in self._weak.pop(id(watcher), (0, 0))[:2]:
            self.numbers.pop(address, None)
            self._provisional.pop(address, None)

    def clear(self) -> None:
        self.numbers.clear()
        self._provisional.clear()
        self._weak.clear()
        self._strong.clear()

    def key(self, target: Any, key: Any, effect: int) -> Key:
        """The event's key for an item, or None where the access may touch any item."""
        if effect >= _SIZE:
            return None
        kind = type(key)
        if not issubclass(type(target), (dict, set)):
            indexed = kind is int and 0 <= key < SMALL_INDEX and effect in _INDEXING
            return key if indexed else None
        if kind is str:
            if key.isidentifier():
                return key  # type: ignore[no-any-return]
        elif kind is int or kind is bool or (kind is float and key.is_integer()):
            if 0 <= key < SMALL_INDEX:
                return int(key)
        elif not _compares_plainly(key):
            return None
        # Such keys are often addresses or paths, which differ from run to run.
        token = key if kind in _VALUE_TYPES else hash(key)
        number = self._keys.get(token)
        if number is None:
            number = self._keys[token] = self.count = self.count + 1
        return -number


def namespace_of(target: object) -> object:
    if type(target).__dictoffset__ and not issubclass(type(target), (type, dict, list, set, deque)):
        try:
            return object.__getattribute__(target, "__dict__")
        except AttributeError:
            return None
    return None


def _compares_plainly(key: Any) -> bool:
    """Whether hashing and comparing `key` runs none of the user's code."""
    kind: Any = type(key)
    if kind is tuple:
        return all(map(_compares_plainly, key))
    return kind in _VALUE_TYPES or (kind.__hash__ is object.__hash__ and kind.__eq__ is object.__eq__)


def attribute_write_mode(target: object) -> int:
    return WRITE | ON_CLASS if issubclass(type(target), type) else WRITE


def item_mode(target: Any, key: Any, event_key: Key, effect: int) -> int:
    """What the access is about to do, which depends on whether the key is there just now."""
    if effect in _LOOKUPS:
        return READ
    if event_key is None:
        if effect == _ITERATE:
            return ITERATES
        return SIZE_ONLY if effect == _SIZE else READ if effect in READS else WRITE_ALL
    if issubclass(type(target), dict):
        present, grows = dict.__contains__(target, key), WRITE | RESIZES | INSERTS
    elif issubclass(type(target), set):
        present, grows = set.__contains__(target, key), WRITE | RESIZES
    else:
        return WRITE
    if effect == _SET:
        return WRITE | VARIES if present else grows
    if effect in _FILLS:
        return VARIES if present else grows
    if effect in _REMOVES:
        return WRITE | RESIZES if present else VARIES
    return WRITE | RESIZES | INSERTS

"""The steps of a schedule, and when the order of two steps can matter."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple
from zlib import crc32

from racecheck.primitives.base import RESIZES, SIZE_ONLY, WRITE, Region


class Span(NamedTuple):
    """The objects that one step uses, and those of them that it writes."""

    used: frozenset[int]
    written: frozenset[int]
    regions: tuple[tuple[int, bool, Any], ...] = ()
    """If it uses only parts of its objects: each object, whether the part is written, and its `Region`.
    That is also asked about a step on one item, and is then given the index."""

    def conflicts(self, other: Span) -> bool:
        if self.written.isdisjoint(other.used) and other.written.isdisjoint(self.used):
            return False
        return not (self.regions and other.regions) or any(
            number == other_number and (writes or other_writes) and region.conflicts(other_region)
            for number, writes, region in self.regions
            for other_number, other_writes, other_region in other.regions
        )


Key = str | int | Region | Span | None
Event = tuple[int, int, int, Key, int]
"""(thread, point, object, key, mode), as a plain tuple because there are millions.

A scheduling point is a hash of where in the code the step is, the same in every process. Objects are numbered
from 1 in the order that the run first touches them; 0 is none, and a thread is its negated id. A key is a
name, a small index, the negated number of any other key, a region, a span, or None for the whole object.
"""

# The rest of a mode, beside the flags of `primitives/base.py`.
INSERTS = 1 << 2  # into a dict, which remembers the order
BLOCKING = 1 << 5  # could not have run unless its object was available
MAY_EXPIRE = 1 << 7  # its timeout is near enough for the search to skip to
ON_CLASS = 1 << 9  # instances see a class's attribute too
READS_CLOCK = 1 << 10
MOVES_CLOCK = 1 << 11
LAST_RESORT = 1 << 12  # ran only because nothing else could
ITERATES = 1 << 13  # one step of a loop over a container
IN_REGION = 1 << 14  # its key is a `Region`
SPANS = 1 << 15  # its key is a `Span`

CLOCK = READS_CLOCK | MOVES_CLOCK
BEYOND_OBJECT = ON_CLASS | MOVES_CLOCK | LAST_RESORT


def point_of(*words: object) -> int:
    return crc32(" ".join(map(str, words)).encode(errors="replace")) & 0xFFFFFF


BEGIN, END, RESUME, CLOCK_READING, COLLECTION = map(point_of, ("begin", "end", "resume", "clock", "collect"))


def conflict(first: Event, second: Event) -> bool:
    """Whether two steps of different threads may give another result in the other order."""
    _, _, object_a, key_a, mode_a = first
    _, _, object_b, key_b, mode_b = second
    either = mode_a | mode_b
    if either & BEYOND_OBJECT and (
        either & LAST_RESORT
        or (either & MOVES_CLOCK and mode_a & CLOCK and mode_b & CLOCK)
        or (either & ON_CLASS and key_a == key_b)
    ):
        return True
    if either & SPANS:
        if mode_b & SPANS:
            first, second = second, first
        return bool(either & ON_CLASS) or span_of(first).conflicts(span_of(second))
    if object_a != object_b or not either & WRITE or not object_a:
        return False
    if key_a is None or key_b is None:
        return bool(either & RESIZES) or not either & SIZE_ONLY
    if either & IN_REGION:
        region: Any = key_a
        return not mode_a & mode_b & IN_REGION or bool(region.conflicts(key_b))
    return key_a == key_b or bool(mode_a & mode_b & INSERTS)


def span_of(event: Event) -> Span:
    if isinstance(key := event[3], Span):
        return key
    used, writes = frozenset([event[2]]), bool(event[4] & WRITE)
    return Span(used, used if writes else frozenset(), ((event[2], writes, key),) if type(key) is int else ())


def buckets(event: Event, class_keys: set[Key]) -> tuple[list[object], list[object]]:
    """An index for `conflict`: where to look for a step's conflicts, and where to file it for theirs.

    `class_keys` are the names that the trace writes on a class.
    """
    _, _, number, key, mode = event
    looks: list[object]
    files: list[object]
    if isinstance(key, Span):
        looks = [*key.used, *(("class", name) for name in class_keys)]
        files = [*key.used, *((each, None) for each in key.used), *(("named", name) for name in class_keys)]
    elif key is None or mode & IN_REGION:
        looks, files = [number], [number, (number, None)]
    else:
        looks = [(number, key), (number, None)]
        files = [number, (number, key), (number, None)] if mode & INSERTS else [number, (number, key)]
        if key in class_keys:
            looks.append(("named" if mode & ON_CLASS else "class", key))
            files += [("named", key), ("class", key)] if mode & ON_CLASS else [("named", key)]
    return ([*looks, "clock"], [*files, "clock"]) if mode & CLOCK else (looks, files)


def contended(trace: Iterable[Event]) -> list[int]:
    """The indexes of the steps on objects that are written, and touched by more than one thread."""
    first_user: dict[int, int] = {}
    shared: set[int] = set()
    written: set[int] = set()
    class_keys: set[Key] = set()
    clock = 0
    for thread, _, number, key, mode in trace:
        if type(key) is Span:
            shared.update(each for each in key.used if first_user.setdefault(each, thread) != thread)
            written |= key.written
            continue
        if first_user.setdefault(number, thread) != thread:
            shared.add(number)
        if mode & WRITE:
            written.add(number)
        if mode & BEYOND_OBJECT:
            clock = CLOCK | LAST_RESORT
            if mode & ON_CLASS:
                class_keys.add(key)
    shared &= written
    shared.discard(0)
    return [
        index
        for index, (_, _, number, key, mode) in enumerate(trace)
        if number in shared
        or mode & clock
        or key in class_keys
        or (type(key) is Span and (class_keys or not shared.isdisjoint(key.used)))
    ]


def shared_steps(trace: list[Event]) -> list[int]:
    """The indexes of the steps that conflict with some step of another thread."""
    kinds: defaultdict[Event, list[int]] = defaultdict(list)
    for index in contended(trace):
        thread, _, number, key, mode = trace[index]
        kinds[thread, 0, number, key, mode].append(index)
    class_keys = {kind[3] for kind in kinds if kind[4] & ON_CLASS}
    filed: defaultdict[object, list[Event]] = defaultdict(list)
    looks = {}
    for kind in kinds:
        looks[kind], files = buckets(kind, class_keys)
        for name in files:
            filed[name].append(kind)

    def is_shared(kind: Event) -> bool:
        for name in looks[kind]:
            for other in filed.get(name, ()):
                if other[0] != kind[0] and conflict(kind, other):
                    return True
        return bool(kind[4] & (BEYOND_OBJECT | CLOCK))

    return sorted(chain.from_iterable(map(kinds.__getitem__, filter(is_shared, kinds))))

"""The steps of a schedule, and when the order of two steps can matter."""

from __future__ import annotations

from collections.abc import Iterable
from zlib import crc32

Key = str | int | None
Event = tuple[int, int, int, Key, int]
"""(thread, place, object, key, mode), as a plain tuple because there are millions.

A place is a hash of where in the code the step is, the same in every process. Objects are numbered
from 1 in the order that the run first touches them; 0 is none, and a thread is its negated id.
 A key is a name, a small index,
the negated number of any other key, or None for the whole object.
"""

READ = 0
WRITE = 1 << 0
RESIZES = 1 << 1
INSERTS = 1 << 2  # into a dict, which remembers the order
SIZE_ONLY = 1 << 3
SYNC = 1 << 4  # on a lock, queue or thread
BLOCKING = 1 << 5  # could not have run unless its object was available
AVAILABLE = 1 << 6  # its object was available just before
MAY_EXPIRE = 1 << 7  # its timeout is near enough for the search to skip to
VARIES = 1 << 8  # might write, had it come earlier
ON_CLASS = 1 << 9  # instances see a class's attribute too
READS_CLOCK = 1 << 10
MOVES_CLOCK = 1 << 11
LAST_RESORT = 1 << 12  # ran only because nothing else could
ITERATES = 1 << 13  # one step of a loop over a container

WRITE_ALL = WRITE | RESIZES
# An event's flag is to its lock as a size to a container: only the steps that are marked so change it.
READS_FLAG, WRITES_FLAG = SYNC | SIZE_ONLY | AVAILABLE, SYNC | WRITE_ALL
CLOCK = READS_CLOCK | MOVES_CLOCK
BEYOND_OBJECT = ON_CLASS | MOVES_CLOCK | LAST_RESORT


def place_of(*words: object) -> int:
    return crc32(" ".join(map(str, words)).encode(errors="replace")) & 0xFFFFFF


BEGIN, END, RESUME, CLOCK_READING = map(place_of, ("begin", "end", "resume", "clock"))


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
    if object_a != object_b or not either & WRITE or not object_a:
        return False
    if key_a is None or key_b is None:
        return bool(either & RESIZES) or not either & SIZE_ONLY
    return key_a == key_b or bool(mode_a & mode_b & INSERTS)


def contended(trace: Iterable[Event]) -> list[int]:
    """The indexes of the steps on objects that are written, and touched by more than one thread."""
    first_user: dict[int, int] = {}
    shared: set[int] = set()
    written: set[int] = set()
    class_keys: set[Key] = set()
    clock = 0
    for thread, _, number, key, mode in trace:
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
        if number in shared or mode & clock or key in class_keys
    ]


def shared_steps(trace: list[Event]) -> list[int]:
    """The indexes of the steps that conflict with some step of another thread."""
    indexes = contended(trace)
    kinds = {(event[0], 0, *event[2:]) for event in map(trace.__getitem__, indexes)}
    by_key: dict[tuple[int, Key], list[Event]] = {}
    by_object: dict[int, list[Event]] = {}
    wide: list[Event] = []
    for kind in kinds:
        by_key.setdefault(kind[2:4], []).append(kind)
        by_object.setdefault(kind[2], []).append(kind)
        if kind[4] & INSERTS:
            by_key.setdefault((kind[2], None), []).append(kind)
        if kind[4] & ON_CLASS:
            wide.append(kind)

    def is_shared(kind: Event) -> bool:
        thread, _, number, key, mode = kind
        if mode & (BEYOND_OBJECT | CLOCK):
            return True
        groups = [by_object[number]] if key is None else [by_key[number, key], by_key.get((number, None), [])]
        return any(other[0] != thread and conflict(kind, other) for each in (*groups, wide) for other in each)

    shared = set(filter(is_shared, kinds))
    return [index for index in indexes if (trace[index][0], 0, *trace[index][2:]) in shared]

"""Finds the pairs of steps in a trace whose order could be reversed, with vector clocks."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from operator import itemgetter
from typing import NamedTuple

from racecheck.explorer.trace.events import (
    BLOCKING,
    IN_REGION,
    LAST_RESORT,
    MAY_EXPIRE,
    ON_CLASS,
    SPANS,
    Event,
    Key,
    buckets,
    conflict,
    contended,
)
from racecheck.primitives.base import AVAILABLE, LACKED_ITEM, LACKED_ROOM, NEEDS_ITEM, NEEDS_ROOM
from racecheck.unmocked import keep_builtins

keep_builtins(globals())

Clock = list[int]
"""For each thread, the index of its last step that happens before, or -1. A step's own thread may lag."""
Kind = tuple[int, int, Key]
"""A thread, a mode and a region."""
Latest = dict[Kind, int]
"""The last index of each."""
_thread_of = itemgetter(0)


class HappensBefore(NamedTuple):
    races: list[tuple[int, int]]
    """As (earlier, later) indexes."""
    clocks: list[Clock]
    pasts: list[int]
    """A hash of all that a step's thread had seen. Equal pasts, in any two runs, lead to the same step."""


def _could_have_run(mode: int, earlier_mode: int) -> bool:
    lacked = (NEEDS_ITEM if earlier_mode & LACKED_ITEM else 0) | (
        NEEDS_ROOM if earlier_mode & LACKED_ROOM else 0
    )
    return bool(earlier_mode & AVAILABLE) and not mode & lacked


class Analysis:
    """Finds the races of one trace after another. Of a prefix that two share, it keeps what it has found."""

    def __init__(self) -> None:
        self._given: object = None
        self._causes: dict[int, int] = {}
        self._interesting: list[int] = []
        self._found = HappensBefore([], [], [])
        self._outcomes: list[int] = []
        self._history: defaultdict[object, Latest] = defaultdict(dict)
        self._filed: list[tuple[int, Latest, Kind, int | None]] = []  # with the index that each one replaced

    def _keep(self, length: int) -> None:
        races, clocks, pasts = self._found
        del races[bisect_left(races, length, key=itemgetter(1)) :]
        del clocks[length:], pasts[length:], self._outcomes[length:]
        while self._filed and self._filed[-1][0] >= length:
            _, latest, kind, replaced = self._filed.pop()
            if replaced is None:
                del latest[kind]
            else:
                latest[kind] = replaced

    def of(self, trace: list[Event], causes: dict[int, int], ran: int, shared: int = 0) -> HappensBefore:
        """The first `shared` steps ran in the last trace too. The result holds until the next call.

        Steps from index `ran` on never ran: they can be the later of a race and are never the earlier.
        """
        indexes = contended(trace)
        class_keys = {trace[index][3] for index in indexes if trace[index][4] & ON_CLASS}
        threads = max(map(_thread_of, trace)) + 1
        count = bisect_left(indexes, shared)
        if (
            (threads, class_keys) != self._given
            or indexes[:count] != self._interesting[: bisect_left(self._interesting, shared)]
            or any(index < shared for index, _ in causes.items() ^ self._causes.items())
        ):
            shared = count = 0
            self._history.clear()
            self._filed.clear()
        self._given, self._interesting, self._causes = (threads, class_keys), indexes, causes
        self._keep(shared)
        self._extend(trace, ran, threads, {*indexes[count:]}, class_keys)
        return self._found

    def _extend(
        self, trace: list[Event], ran: int, threads: int, interesting: set[int], class_keys: set[Key]
    ) -> None:
        (races, clocks, pasts), outcomes = self._found, self._outcomes
        causes, history, filed = self._causes, self._history, self._filed
        current = [[-1] * threads] * threads
        last_step = [-1] * threads
        seen = [hash((thread, 0)) for thread in range(threads)]
        for thread, index in dict(zip(map(_thread_of, trace), range(len(clocks)), strict=False)).items():
            current[thread], last_step[thread], seen[thread] = clocks[index], index, outcomes[index] + 1

        def after(clock: Clock, index: int) -> Clock:
            merged = [ours if ours > theirs else theirs for ours, theirs in zip(clock, clocks[index])]  # noqa: B905
            if merged[thread := trace[index][0]] < index:
                merged[thread] = index
            return merged

        for index, event in enumerate(trace[len(clocks) :], len(clocks)):
            thread, _, number, key, mode = event
            clock = current[thread]
            if index in causes:
                clock = current[thread] = after(clock, causes[index])
                seen[thread] = hash((seen[thread], outcomes[causes[index]]))
            past = seen[thread]
            pasts.append(past)
            if index in interesting:
                looks, files = buckets(event, class_keys)
                earlier = [
                    other
                    for name in looks
                    if name in history
                    for (by, _, _), other in history[name].items()
                    if by != thread and other > clock[by] and conflict(trace[other], event)
                ]
                if earlier:
                    earlier.sort(reverse=True)
                    if mode & BLOCKING:
                        # It can go before the step that blocked it, but not the one that unblocked it.
                        covered = clock
                        for other in earlier:
                            by, _, target, _, other_mode = trace[other]
                            if _could_have_run(mode, other_mode) and target == number and other > covered[by]:
                                races.append((other, index))
                                covered = after(covered, other)
                    for other in earlier:
                        if other > clock[trace[other][0]]:
                            if not mode & (BLOCKING | LAST_RESORT) or mode & MAY_EXPIRE:
                                races.append((other, index))
                            clock = after(clock, other)
                            past += hash((outcomes[other], 1))
                if mode & LAST_RESORT:
                    for other in last_step:
                        clock = after(clock, other) if other >= 0 else clock
                current[thread] = clock
                if index < ran:
                    kind = thread, mode, key if mode & (IN_REGION | SPANS) else None
                    for name in files:
                        latest = history[name]
                        filed.append((index, latest, kind, latest.get(kind)))
                        latest[kind] = index
            clocks.append(clock)
            last_step[thread] = index
            seen[thread] = past + 1
            outcomes.append(past)

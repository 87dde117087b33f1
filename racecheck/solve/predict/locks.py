"""Which locks of a run only exclude, so that their critical sections could have come in another order."""

from __future__ import annotations

import contextlib
import logging
import threading
from functools import cache
from types import CodeType

from racecheck.instrument.selection import OUR_FOLDER
from racecheck.shadow import _core
from racecheck.shadow.effects import Mark
from racecheck.solve.predict.log import GIVE, HOLD, PROBE, SHARED, SIGNAL, TAKE, UNHOLD, Entry

_GO_BETWEENS = (OUR_FOLDER, threading.__file__, contextlib.__file__)


def taker_of(context: int) -> tuple[CodeType, int] | None:
    """The code and instruction on whose behalf a lock was taken."""
    stack = _core.context(context)[1]
    return next((each for each in stack if not each[0].co_filename.startswith(_GO_BETWEENS)), None)


def reorderable(entries: list[Entry]) -> dict[int, int]:
    """For each such lock, the position of the first entry that takes it.

    A lock keeps its order if code that we cannot see into takes it, since what that code reads may depend
    on the order, or if it is used as a signal: tried, asked about, or released by another thread.
    A semaphore is a lock if it was used as one.
    """

    @cache
    def is_seen_through(context: int) -> bool:
        taker = taker_of(context)
        return bool(taker and (_core.code_mark(taker[0]) == Mark.CHECKED or _is_logging(taker[0])))

    first: dict[int, int] = {}
    pinned: set[int] = set()
    holders: dict[int, dict[object, int]] = {}
    just_left: dict[object, int] = {}
    for position, entry in enumerate(entries):
        kind = entry[0]
        if kind not in (HOLD, UNHOLD, SIGNAL, PROBE, TAKE, GIVE):
            continue
        _, thread, lock, number, context = entry
        holding = holders.get(lock)
        if kind in (HOLD, TAKE):
            shared = kind == HOLD and number & SHARED
            first.setdefault(lock, position)
            holding = holders.setdefault(lock, {})
            taken = holding and not (shared and all(holding.values()))
            if taken or (kind == TAKE and number) or not is_seen_through(context):
                pinned.add(lock)
            holding[thread] = shared
        elif holding and thread in holding:
            if kind in (UNHOLD, GIVE):
                del holding[thread]
                just_left[thread] = lock
            if kind == GIVE and number != 1:
                pinned.add(lock)
        elif kind in (PROBE, GIVE) or (holding is not None and just_left.pop(thread, None) != lock):
            pinned.add(lock)
    return {lock: position for lock, position in first.items() if lock not in pinned}


def _is_logging(code: CodeType) -> bool:
    """Nobody means a log line to order anything."""
    return code.co_filename == logging.__file__

"""To the explorer, a `put` or `get` of a plain `Queue` or `LifoQueue` is one step.

A subclass, a patched queue, one older than the test, and one on whose conditions some thread waits take the
steps of their locks instead. A call blocks without joining those conditions, so any waiter may go first, as
one that had only just come could.
"""

from __future__ import annotations

import sys
from queue import Empty, Full, Queue
from sys import _getframe
from typing import Any

from racecheck.patching import Function, Patcher
from racecheck.primitives.base import (
    AVAILABLE,
    CONCURRENT,
    LACKED_ITEM,
    LACKED_ROOM,
    NEEDS_ITEM,
    NEEDS_ROOM,
    OFF,
    SYNC,
    VARIES,
    WRITE,
    Op,
    active,
)
from racecheck.primitives.events import stand_in
from racecheck.primitives.locks import lock_is_free
from racecheck.primitives.queues import EXACT
from racecheck.shadow import _core, _native
from racecheck.unmocked import keep_builtins

keep_builtins(globals())

PUT = Op(
    "put in a queue", "puts an item", "finds the queue full", "signal", "waits for room", needs=NEEDS_ROOM
)
GET = Op(
    "get from a queue", "gets an item", "finds it empty", "signal", "waits for an item", needs=NEEDS_ITEM
)
_NAMESPACE = vars(sys.modules[Queue.__module__])


def control(patcher: Patcher) -> None:
    patcher.replace(Queue, "put", _put)
    patcher.replace(Queue, "get", _get)


def _put(real: Function) -> Function:
    def put(self: Any, item: object, block: Any = True, timeout: Any = None) -> Any:
        is_due = _step(PUT, self, block, timeout)
        if is_due is None:
            return real(self, item, block, timeout)
        if not is_due:
            raise Full
        if _core.detecting():
            return _at_once(real, self, item)
        self._put(item)
        self.unfinished_tasks += 1
        return None

    return stand_in(real, put, "Queue.put")


def _get(real: Function) -> Function:
    def get(self: Any, block: Any = True, timeout: Any = None) -> Any:
        is_due = _step(GET, self, block, timeout)
        if is_due is None:
            return real(self, block, timeout)
        if not is_due:
            raise Empty
        return _at_once(real, self) if _core.detecting() else self._get()

    return stand_in(real, get, "Queue.get")


def _is_patched(queue: Any) -> bool:
    """Then a call may run the program's code under the queue's lock."""
    try:
        return not queue._put.__globals__ is queue._get.__globals__ is queue._qsize.__globals__ is _NAMESPACE
    except AttributeError:
        return True


def _step(op: Op, queue: Any, block: Any, timeout: Any) -> bool | None:
    """Whether the call can go ahead, or None if it must take the steps of its locks."""
    if type(queue) not in EXACT or _native.level() != CONCURRENT or _native.is_old(queue):
        return None
    scheduler, mutex = active.scheduler, queue.mutex
    is_valid = timeout is None or not block or (type(timeout) in (int, float) and timeout >= 0)
    if not is_valid or not scheduler.follows_calls or _is_patched(queue):
        return None

    def is_ready(_: object) -> object:
        has_enough = queue.queue if op is GET else not 0 < queue.maxsize <= len(queue.queue)
        return (has_enough or getattr(queue, "is_shutdown", False)) and lock_is_free(mutex)

    if block and timeout != 0:
        scheduler.wait(op, mutex, SYNC | WRITE, _getframe(2), is_ready, timeout)
    else:
        scheduler.step(op, mutex, SYNC | VARIES, _getframe(2), is_ready, WRITE)
    # Whoever holds its lock may be halfway through a change, and a waiter is woken by a step of its own.
    has_waiters = queue.not_empty._waiters or queue.not_full._waiters
    if has_waiters or getattr(queue, "is_shutdown", False) or not lock_is_free(mutex) or _is_patched(queue):
        return None
    size = len(queue.queue)
    if lacks := (0 if size else LACKED_ITEM) | (LACKED_ROOM if 0 < queue.maxsize <= size else 0):
        scheduler.add_to_last_step(lacks | AVAILABLE)
    return not lacks & (LACKED_ITEM if op is GET else LACKED_ROOM)


def _at_once(real: Function, queue: Any, *item: object) -> Any:
    """The detector needs to see the real call."""
    active.scheduler.changes_under_lock(queue.queue, "a queue, without its lock")
    level = _native.set_level(OFF)
    try:
        return real(queue, *item, False)
    finally:
        _native.set_level(level)

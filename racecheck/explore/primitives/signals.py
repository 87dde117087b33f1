"""Semaphores and events with steps of their own, which spares a search the orders of their inner locks."""

from __future__ import annotations

import threading
from contextlib import suppress
from functools import partial
from operator import attrgetter
from sys import _getframe
from typing import TYPE_CHECKING, Any

from racecheck.explore import _native
from racecheck.explore.events import READS_FLAG, SYNC, VARIES, WRITE, WRITES_FLAG
from racecheck.explore.primitives.hooks import Function, Hooks, active
from racecheck.explore.stacks import library_call
from racecheck.explore.tasks import CONCURRENT, OFF
from racecheck.shadow import _core
from racecheck.shadow.effects import Mark
from racecheck.unmocked import keep_builtins

if TYPE_CHECKING:
    from racecheck.explore.runtime import Runtime

keep_builtins(globals())

_EVENT: Any = threading.Event


def install(hooks: Hooks) -> None:
    for name in ("acquire", "__enter__"):
        hooks.attribute(threading.Semaphore, name, _acquire)
    for owner in (threading.Semaphore, threading.BoundedSemaphore):
        hooks.attribute(owner, "release", _release)
    for name in ("set", "clear"):
        hooks.attribute(threading.Event, name, partial(_change_flag, name))
    hooks.attribute(threading.Event, "wait", _wait)


def _acquire(real: Function) -> Function:
    def acquire(self: Any, blocking: Any = True, timeout: Any = None) -> Any:
        is_valid = timeout is None or (blocking and type(timeout) in (int, float))
        if not is_valid or not (runtime := _runtime_for(self)):
            return real(self, blocking, timeout)
        lock, has_permit = self._cond._lock, partial(_has_permit, self)
        if not blocking or (timeout is not None and timeout <= 0):
            runtime.step("try", lock, SYNC | VARIES, _getframe(1), has_permit, WRITE)
        elif not runtime.wait("acquire", lock, SYNC | WRITE, _getframe(1), has_permit, timeout):
            return False
        return has_permit(lock) and _at_once(runtime, real, self, blocking, timeout)

    return _named(acquire, "Semaphore.acquire")


def _release(real: Function) -> Function:
    def release(self: Any, n: Any = 1) -> Any:
        if not (runtime := _runtime_for(self)):
            return real(self, n)
        runtime.step("signal", self._cond._lock, SYNC | WRITE, _getframe(1), partial(_has_permit, self))
        return _at_once(runtime, real, self, n)

    return _named(release, "Semaphore.release")


def _has_permit(semaphore: Any, _lock: object) -> bool:
    return bool(semaphore._value != 0)


class _Waiter:
    """Stands among the locks that an event's condition releases, so that any `set` wakes it."""

    released = False

    def __init__(self, thread: int) -> None:
        self.thread = thread

    def release(self) -> None:
        if _native.level():
            active.runtime.step("release", self, SYNC | WRITE, _getframe(1))
        self.released = True


def _change_flag(name: str, real: Function) -> Function:
    def change(self: Any) -> None:
        if type(self) is not _EVENT or not (runtime := _runtime_for(self)):
            real(self)
            return
        runtime.step("signal", self._cond._lock, WRITES_FLAG, _getframe(1))
        waiters = self._cond._waiters
        woken = [each for each in waiters if type(each) is _Waiter] if name == "set" else []
        for waiter in woken:
            waiters.remove(waiter)
        _at_once(runtime, real, self)
        # Not in the order of arriving, which no conflict records.
        for waiter in sorted(woken, key=attrgetter("thread")):
            waiter.release()

    return _named(change, f"Event.{name}")


def _wait(real: Function) -> Function:
    def wait(self: Any, timeout: Any = None) -> Any:
        is_valid = timeout is None or (type(timeout) in (int, float) and timeout <= threading.TIMEOUT_MAX)
        if not is_valid or type(self) is not _EVENT or not (runtime := _runtime_for(self)):
            return real(self, timeout)
        frame, condition = _getframe(1), self._cond
        runtime.step("is_set", condition._lock, READS_FLAG, frame)
        if self._flag or (timeout is not None and timeout <= 0):
            return _tell_the_detector(self, self._flag)
        condition._waiters.append(waiter := _Waiter(runtime.current.id))
        try:
            woken = runtime.wait("acquire", waiter, SYNC | WRITE, frame, attrgetter("released"), timeout)
            if not woken:
                runtime.step("is_set", condition._lock, READS_FLAG, frame)  # A `set` may find it still there.
        finally:
            with suppress(ValueError):
                condition._waiters.remove(waiter)
        return _tell_the_detector(self, woken)

    return _named(wait, "Event.wait")


def _tell_the_detector(event: Any, answer: bool) -> bool:
    """It orders a thread by what the thread saw, which the flag may no longer show."""
    if _core.detecting():
        level, flag, event._flag = _native.set_level(OFF), event._flag, answer
        try:
            event.is_set()
        finally:
            event._flag = flag
            _native.set_level(level)
    return answer


def _named(handler: Function, name: str) -> Function:
    """Reports call a step by the function that it is in, and the detector looks through this one."""
    handler.__name__, handler.__qualname__ = name.partition(".")[2], name
    handler.__code__ = handler.__code__.replace(co_qualname=name)
    _core.mark_code(handler.__code__, Mark.DETOUR)
    return handler


def _runtime_for(signal: Any) -> Runtime | None:
    if _native.level() != CONCURRENT or not (control := active.runtime.control).whole_signals:
        return None
    control.used_signals = True
    if _native.is_old(signal):
        control.journal.save_fields(signal)
        control.uses_old_channel(active.runtime, f"{library_call(_getframe(1))}()")
    return active.runtime


def _at_once(runtime: Runtime, real: Function, signal: Any, *args: object) -> Any:
    level, condition = _native.set_level(OFF), signal._cond
    try:
        if not condition._lock.locked() and all(type(each) is _Waiter for each in condition._waiters):
            return real(signal, *args)
    finally:
        _native.set_level(level)
    runtime.limit(
        f"{library_call(_getframe(1))}() met a thread that came in by a method bound before the search"
    )
    return real(signal, *args)


_core.mark_code(_at_once.__code__, Mark.DETOUR)

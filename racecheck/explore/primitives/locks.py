"""`Lock` and `RLock`. Conditions, events, semaphores, barriers, queues and futures are built on them.

The real lock holds the state: it is taken for real once the runtime knows that it is free.
"""

from __future__ import annotations

import queue
import sys
import threading
from _thread import LockType, RLock
from contextlib import suppress
from functools import partial, wraps
from types import FrameType
from typing import TYPE_CHECKING, Any

from racecheck.explore import _native
from racecheck.explore.accesses import place_of_call
from racecheck.explore.events import READS_FLAG, SYNC, VARIES, WRITE, WRITES_FLAG
from racecheck.explore.journal import Undo
from racecheck.explore.primitives.hooks import Function, Hooks, active
from racecheck.explore.stacks import library_call, position
from racecheck.explore.tasks import CONCURRENT, DORMANT, OFF, SOLO
from racecheck.shadow import _core
from racecheck.shadow.effects import Mark
from racecheck.unmocked import keep_builtins

if TYPE_CHECKING:
    from racecheck.explore.runtime import Runtime

keep_builtins(globals())

_getframe = sys._getframe
_ENTER_CONDITION = threading.Condition.__enter__.__code__
_ROSTER_LOCK = vars(threading)["_active_limbo_lock"]
_PRIMITIVES = (
    *(queue.Queue, queue.LifoQueue, queue.PriorityQueue),
    *(threading.Semaphore, threading.BoundedSemaphore, threading.Event, threading.Barrier),
)
GUARDED_FIELDS = frozenset({"unfinished_tasks", "is_shutdown", "_value", "_flag", "_count", "_state"})
_is_old = _native.is_old
# `locked` and `_is_owned` as they are beneath our handlers.
_real: dict[str, Function] = {}
_releasing: set[int] = set()


def install(hooks: Hooks) -> None:
    hooks.builtin(LockType, "locked locked_lock", CONCURRENT, partial(_query, "locked"))
    hooks.builtin(LockType, "acquire acquire_lock __enter__", DORMANT, partial(_acquire, _lock_is_free))
    hooks.builtin(LockType, "release release_lock __exit__", DORMANT, _release)
    hooks.builtin(RLock, "_is_owned", SOLO, _is_owned)
    hooks.builtin(RLock, "_recursion_count", SOLO, _recursion_count)
    hooks.builtin(RLock, "locked", CONCURRENT, partial(_query, "reentrant locked"))
    hooks.builtin(RLock, "acquire __enter__", DORMANT, partial(_acquire, _rlock_is_free))
    hooks.builtin(RLock, "release __exit__ _release_save", DORMANT, _release_reentrant)
    hooks.builtin(RLock, "_acquire_restore", DORMANT, _acquire_restore)
    hooks.attribute(threading.Event, "is_set", _is_set)
    for name in ("broken", "n_waiting"):
        hooks.attribute(threading.Barrier, name, _guarded_property)


def _lock_is_free(lock: Any) -> bool:
    return not _real["locked"](lock)


# The runtime asks on behalf of any task, which must not order the one that happens to be running.
_core.mark_code(_lock_is_free.__code__, Mark.BOOKKEEPING)


def _rlock_is_free(lock: Any) -> bool:
    """All tasks share one OS thread, so a real RLock is "owned" whichever of them holds it."""
    return not _real["owned"](lock) and id(lock) not in _releasing


def _is_mine(runtime: Runtime, lock: Any) -> bool:
    if held := runtime.holders.get(id(lock)):
        return held[1] is runtime.current
    return runtime.current is runtime.main and _real["owned"](lock)


def _transparent(handler: Function) -> Function:
    """The detector looks through these frames to see who takes a lock."""
    _core.mark_code(handler.__code__, Mark.DETOUR)
    return handler


def _acquire(is_free: Function, real: Function) -> Function:
    reentrant = is_free is _rlock_is_free

    def acquire(lock: Any, blocking: Any = True, timeout: Any = -1) -> Any:
        runtime = active.runtime
        if _is_old(lock):
            _remember(runtime, lock, _getframe(1))
        if lock is _ROSTER_LOCK and runtime.level == CONCURRENT:
            _take_census(runtime, _getframe(1))
        # `__enter__` may take no arguments.
        given = () if blocking is True and timeout == -1 else (blocking, timeout)
        if reentrant and _is_mine(runtime, lock):
            return real(lock, *given)
        if runtime.level == DORMANT or (
            timeout != -1 and not (blocking and 0 <= timeout <= threading.TIMEOUT_MAX)
        ):
            # A bad timeout is for the real method to refuse.
            return real(lock, *given)
        if not blocking or timeout == 0:
            # A condition tries its plain lock only to check that the caller holds it.
            if _getframe(1).f_code.co_name != "_is_owned":
                runtime.step("try", lock, SYNC | VARIES, _getframe(1), is_free, WRITE)
            taken = is_free(lock) and real(lock, False)
        else:
            limit = None if timeout == -1 else timeout
            frame = _getframe(1)
            mode = SYNC | WRITE if reentrant or not _changes_a_flag(frame) else WRITES_FLAG
            taken = runtime.wait("acquire", lock, mode, frame, is_free, limit) and real(lock)
        if taken:
            runtime.holders[id(lock)] = (lock, runtime.current)
        return taken

    return _transparent(acquire)


def _take_census(runtime: Runtime, frame: FrameType) -> None:
    """A list of threads depends on every start and end, which do not conflict. Sampling must try it."""
    is_census = frame.f_code.co_name in ("enumerate", "active_count")
    if is_census and frame.f_back and _core.code_mark(frame.f_back.f_code) == Mark.CHECKED:
        runtime.exposed.add(place_of_call("acquire", frame))
        runtime.limit(f"it lists threads that may be starting or ending, at {position(frame)}")


def _changes_a_flag(frame: FrameType) -> bool:
    """An event's flag changes within the step that takes its lock."""
    caller = frame.f_back if frame.f_code is _ENTER_CONDITION else None
    return caller is not None and caller.f_code.co_qualname in ("Event.set", "Event.clear")


def _release(real: Function) -> Function:
    def release(lock: Any, *exception: object) -> Any:
        runtime = active.runtime
        if _is_old(lock):
            _remember(runtime, lock, _getframe(1))
        runtime.step("release", lock, SYNC | WRITE, _getframe(1))
        runtime.holders.pop(id(lock), None)
        return None if runtime.closing and _lock_is_free(lock) else real(lock, *exception)

    return _transparent(release)


def _release_reentrant(real: Function) -> Function:
    def release(lock: Any, *exception: object) -> Any:
        runtime = active.runtime
        if runtime.level == DORMANT:
            return real(lock, *exception)
        if not _is_mine(runtime, lock):
            if runtime.closing:
                return None
            raise RuntimeError("cannot release un-acquired lock")
        result = real(lock, *exception)
        if _rlock_is_free(lock):
            # Only the outermost release is a step, and that is known only now. Until the step the
            # lock must look held, which the detector need not hear of.
            runtime.holders[id(lock)] = (lock, runtime.current)
            _releasing.add(id(lock))
            try:
                runtime.step("release", lock, SYNC | WRITE, _getframe(1))
            finally:
                _releasing.discard(id(lock))
                runtime.holders.pop(id(lock), None)
        return result

    return _transparent(release)


def _acquire_restore(real: Function) -> Function:
    def acquire_restore(lock: Any, state: object) -> Any:
        runtime = active.runtime
        if runtime.level != DORMANT:
            runtime.wait("acquire", lock, SYNC | WRITE, _getframe(1), _rlock_is_free, None)
            runtime.holders[id(lock)] = (lock, runtime.current)
        return real(lock, state)

    return _transparent(acquire_restore)


def _is_owned(real: Function) -> Function:
    _real["owned"] = real
    return lambda lock: _is_mine(active.runtime, lock)


def _recursion_count(real: Function) -> Function:
    return lambda lock: real(lock) if _is_mine(active.runtime, lock) else 0


def _query(name: str, real: Function) -> Function:
    _real[name] = real

    def locked(lock: Any) -> Any:
        is_free = _lock_is_free if type(lock) is LockType else _rlock_is_free
        active.runtime.step("locked", lock, SYNC, _getframe(1), is_free)
        return real(lock) or id(lock) in _releasing

    return locked


def _is_set(real: Function) -> Function:
    @wraps(real)
    def is_set(event: Any) -> Any:
        # It reads the flag without the lock, but every write of the flag is under it.
        # A subclass may write it in methods of its own.
        if _native.level() == CONCURRENT:
            lock = event._cond._lock
            if type(event) is threading.Event:
                active.runtime.step("is_set", lock, READS_FLAG, _getframe(1))
            else:
                active.runtime.step("is_set", lock, SYNC, _getframe(1), _lock_is_free)
        return real(event)

    return is_set


def look_inside(runtime: Runtime, owner: Any, frame: FrameType) -> bool:
    """A primitive's own field changes under its lock, without a step. Returns whether `owner` is one."""
    if type(owner) not in _PRIMITIVES:  # A subclass may write such a field itself.
        return False
    fields = vars(owner)
    lock = fields.get("mutex") or getattr(fields.get("_cond"), "_lock", None)
    if type(lock) is LockType:
        runtime.step("look", lock, SYNC, frame, _lock_is_free)
    return type(lock) is LockType


def _guarded_property(real: Any) -> property:
    def look(owner: object) -> None:
        if _native.level() == CONCURRENT:
            look_inside(active.runtime, owner, _getframe(1))

    return property(_core.around(real.fget, look, None, True), doc=real.__doc__)


def _remember(runtime: Runtime, lock: Any, frame: FrameType) -> None:
    """Arrange for a lock that is older than the search, and what it guards, to be put back."""
    journal = runtime.control.journal
    journal.save(lock, _save_lock)
    if journal.save_synchronisers(frame):
        runtime.control.uses_old_channel(runtime, f"{library_call(frame)}()")


def _save_lock(lock: Any) -> Undo | None:
    if type(lock) is not LockType:
        return partial(_open, lock) if _rlock_is_free(lock) else None
    return partial(_open, lock) if _lock_is_free(lock) else partial(lock.acquire, False)


def _open(lock: Any) -> None:
    with suppress(RuntimeError):
        if type(lock) is LockType:
            lock.release()
        else:
            vars(RLock)["_release_save"](lock)


def force_open(runtime: Runtime, lock: Any) -> None:
    level = _native.set_level(OFF)
    _open(lock)
    runtime.holders.pop(id(lock), None)
    _native.set_level(level)

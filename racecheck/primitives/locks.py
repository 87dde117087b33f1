"""Locks and conditions: a release happens before the next acquire.

Barriers, queues and futures are built on them. Under the explorer the real lock still holds the state: it is
taken for real once the scheduler knows that it is free.
"""

from __future__ import annotations

import queue
import threading
from _thread import LockType, RLock
from contextlib import suppress
from functools import partial
from sys import _getframe
from types import FrameType
from typing import Any

from racecheck.patching import Function, Patcher, mark
from racecheck.primitives import older_threads
from racecheck.primitives.base import (
    CONCURRENT,
    DORMANT,
    OFF,
    SOLO,
    SYNC,
    VARIES,
    WRITE,
    WRITES_FLAG,
    Op,
    Scheduler,
    Undo,
    active,
    before_schedule,
)
from racecheck.shadow import _core, _native
from racecheck.shadow.effects import Mark
from racecheck.stacks import library_call, position
from racecheck.unmocked import keep_builtins

keep_builtins(globals())

TYPES = (LockType, RLock)
ACQUIRE = Op("acquire", "takes the lock", "times out on the lock", "lock", "waits for a lock")
AWAIT_NOTIFY = Op("acquire", "is notified", "times out", "signal", "waits to be notified")
TRY = Op("try", "takes the lock", "finds the lock held")
RELEASE = Op("release", "releases the lock", releases=True)
LOCKED = Op("locked", "finds the lock free", "finds the lock held")
LOOK = Op("look", "looks at the state of a queue, semaphore, event or barrier")
ACTIONS = {
    LockType: {
        "acquire": "acquire acquire_lock __enter__",
        "release": "release release_lock __exit__",
        "locked": "locked locked_lock",
    },
    RLock: {
        "reacquire": "acquire __enter__",
        "rerelease": "release __exit__",
        "restore": "_acquire_restore",
        "save": "_release_save",
        "locked": "locked",
    },
}
_ENTER_CONDITION = threading.Condition.__enter__.__code__
_WAIT_ON_CONDITION = threading.Condition.wait.__code__
_ASK_OWNER = vars(threading.Condition)["_is_owned"].__code__
_CHANGE_FLAG = (threading.Event.set.__code__, threading.Event.clear.__code__)
_LIST_THREADS = (threading.enumerate.__code__, threading.active_count.__code__)
_SYNCHRONISERS = frozenset({"threading", "queue", "concurrent.futures._base", "concurrent.futures.thread"})
_PRIMITIVES = (
    *(queue.Queue, queue.LifoQueue, queue.PriorityQueue),
    *(threading.Semaphore, threading.BoundedSemaphore, threading.Event, threading.Barrier),
)
GUARDED_FIELDS = frozenset({"unfinished_tasks", "is_shutdown", "_value", "_flag", "_count", "_state"})
_is_old = _native.is_old
_releasing: set[int] = set()
# These are beneath all our handlers. The scheduler asks on behalf of any task, which must order none.
_is_locked, _is_held = (_core.intercept(each, None) for each in (LockType.locked, vars(RLock)["_is_owned"]))
lock_is_free = _core.free_test(_is_locked, set())
# All tasks share one OS thread, so a real RLock is "owned" whichever of them holds it.
_rlock_is_free = _core.free_test(_is_held, _releasing)
_unowned: set[int] = set()
"""The lock that all executors share, once this schedule has saved it."""


def handler(action: str, real: object) -> object:
    assert callable(real)
    return _core.lock_handler(real, action)


def detect(patcher: Patcher) -> None:
    for lock_type, actions in ACTIONS.items():
        for action, names in actions.items():
            patcher.replace(lock_type, names, partial(handler, action))
    helpers = "__enter__ __exit__ _release_save _acquire_restore _is_owned wait_for notify_all"
    mark(threading.Condition, helpers, Mark.CONDITION)
    mark(threading.Condition, "wait notify", Mark.WAITER)


def control(patcher: Patcher) -> None:
    patcher.listen(before_schedule, _unowned.clear)
    patcher.replace(LockType, "locked locked_lock", _query, level=CONCURRENT)
    patcher.replace(
        LockType, "acquire acquire_lock __enter__", partial(_acquire, lock_is_free), level=DORMANT
    )
    patcher.replace(LockType, "release release_lock __exit__", _release, level=DORMANT)
    patcher.replace(RLock, "_is_owned", _is_owned, level=SOLO)
    patcher.replace(RLock, "_recursion_count", _recursion_count, level=SOLO)
    patcher.replace(RLock, "locked", _query, level=CONCURRENT)
    patcher.replace(RLock, "acquire __enter__", partial(_acquire, _rlock_is_free), level=DORMANT)
    patcher.replace(RLock, "release __exit__ _release_save", _release_reentrant, level=DORMANT)
    patcher.replace(RLock, "_acquire_restore", _acquire_restore, level=DORMANT)


def _is_mine(scheduler: Scheduler, lock: Any) -> bool:
    if holder := scheduler.holder_of(lock):
        return holder is scheduler.current
    return scheduler.current is scheduler.main and _is_held(lock)


def _transparent(handler: Function) -> Function:
    """The detector looks through these frames to see who takes a lock."""
    _core.mark_code(handler.__code__, Mark.DETOUR)
    return handler


def _sped_up(
    action: str, real: Function, handler: Function, op: Op, is_free: Function, special: object = None
) -> Function:
    return _core.lock_step(action, (real, _transparent(handler), op, is_free, _force_open, special))


def _acquire(is_free: Function, real: Function) -> Function:
    reentrant = is_free is _rlock_is_free
    roster_lock = vars(threading)["_active_limbo_lock"]  # A forked child has a new one.

    def acquire(lock: Any, blocking: Any = True, timeout: Any = -1) -> Any:
        scheduler = active.scheduler
        if _is_old(lock):
            _remember(scheduler, lock, _getframe(1))
        if lock is roster_lock and scheduler.level == CONCURRENT:
            _note_listing_of_threads(scheduler, _getframe(1))
        # `__enter__` may take no arguments.
        given = () if blocking is True and timeout == -1 else (blocking, timeout)
        if reentrant and _is_mine(scheduler, lock):
            return real(lock, *given)
        if scheduler.level == DORMANT or (
            timeout != -1 and not (blocking and 0 <= timeout <= threading.TIMEOUT_MAX)
        ):
            # A bad timeout is for the real method to refuse.
            return real(lock, *given)
        if not blocking or timeout == 0:
            # A condition tries its plain lock only to check that the caller holds it.
            if _getframe(1).f_code is not _ASK_OWNER:
                scheduler.step(TRY, lock, SYNC | VARIES, _getframe(1), is_free, WRITE)
            taken = is_free(lock) and real(lock, False)
        else:
            limit = None if timeout == -1 else timeout
            frame = _getframe(1)
            mode = SYNC | WRITE if reentrant or not _changes_a_flag(frame) else WRITES_FLAG
            op = AWAIT_NOTIFY if frame.f_code is _WAIT_ON_CONDITION else ACQUIRE
            taken = scheduler.wait(op, lock, mode, frame, is_free, limit) and real(lock)
        if taken:
            scheduler.hold(lock, _force_open)
        return taken

    special = (roster_lock, _WAIT_ON_CONDITION, *_CHANGE_FLAG)
    return _sped_up("acquire", real, acquire, ACQUIRE, is_free, special)


def _note_listing_of_threads(scheduler: Scheduler, frame: FrameType) -> None:
    """A list of threads depends on every start and end, which do not conflict. Sampling must try it."""
    if (
        frame.f_code in _LIST_THREADS
        and frame.f_back
        and _core.code_mark(frame.f_back.f_code) == Mark.CHECKED
    ):
        reason = f"it lists threads that may be starting or ending, at {position(frame)}"
        scheduler.incomplete(reason, (ACQUIRE, frame))


def _changes_a_flag(frame: FrameType) -> bool:
    """An event's flag changes within the step that takes its lock."""
    caller = frame.f_back if frame.f_code is _ENTER_CONDITION else None
    return caller is not None and caller.f_code in _CHANGE_FLAG


def _release(real: Function) -> Function:
    def release(lock: Any, *exception: object) -> Any:
        scheduler = active.scheduler
        if _is_old(lock):
            _remember(scheduler, lock, _getframe(1))
        scheduler.step(RELEASE, lock, SYNC | WRITE, _getframe(1), lock_is_free)
        scheduler.unhold(lock)
        return None if scheduler.closing and lock_is_free(lock) else real(lock, *exception)

    return _sped_up("release", real, release, RELEASE, lock_is_free)


def _release_reentrant(real: Function) -> Function:
    def release(lock: Any, *exception: object) -> Any:
        scheduler = active.scheduler
        if scheduler.level == DORMANT:
            return real(lock, *exception)
        if not _is_mine(scheduler, lock):
            if scheduler.closing:
                return None
            raise RuntimeError("cannot release un-acquired lock")
        result = real(lock, *exception)
        if _rlock_is_free(lock):
            _released(lock, 2)
        return result

    return _sped_up("release_reentrant", real, release, RELEASE, _rlock_is_free, _released)


@_transparent
def _released(lock: Any, depth: int = 1) -> None:
    """Only the outermost release is a step, which is known too late. Until the step, the lock looks held."""
    scheduler = active.scheduler
    scheduler.hold(lock, _force_open)
    _releasing.add(id(lock))
    try:
        scheduler.step(RELEASE, lock, SYNC | WRITE, _getframe(depth))
    finally:
        _releasing.discard(id(lock))
        scheduler.unhold(lock)


def _acquire_restore(real: Function) -> Function:
    def acquire_restore(lock: Any, state: object) -> Any:
        scheduler = active.scheduler
        if scheduler.level != DORMANT:
            scheduler.wait(ACQUIRE, lock, SYNC | WRITE, _getframe(1), _rlock_is_free, None)
            scheduler.hold(lock, _force_open)
        return real(lock, state)

    return _transparent(acquire_restore)


def _is_owned(real: Function) -> Function:
    return lambda lock: _is_mine(active.scheduler, lock)


def _recursion_count(real: Function) -> Function:
    return lambda lock: real(lock) if _is_mine(active.scheduler, lock) else 0


def _query(real: Function) -> Function:
    def locked(lock: Any) -> Any:
        is_free = lock_is_free if type(lock) is LockType else _rlock_is_free
        active.scheduler.step(LOCKED, lock, SYNC, _getframe(1), is_free)
        return real(lock) or id(lock) in _releasing

    return locked


def look_inside(owner: Any, frame: FrameType) -> bool:
    """A primitive's own field changes under its lock, without a step. Returns whether `owner` is one."""
    if type(owner) not in _PRIMITIVES:  # A subclass may write such a field itself.
        return False
    fields = vars(owner)
    lock = fields.get("mutex") or getattr(fields.get("_cond"), "_lock", None)
    if type(lock) is LockType:
        active.scheduler.step(LOOK, lock, SYNC, frame, lock_is_free)
    return type(lock) is LockType


def _remember(scheduler: Scheduler, lock: Any, frame: FrameType) -> None:
    """Arrange for a lock that is older than the search, and what it guards, to be put back."""
    if id(lock) in _unowned:
        return
    caller: FrameType | None = frame
    owners = []
    while (
        caller and caller.f_globals.get("__name__") in _SYNCHRONISERS
    ):  # an event, queue, future or executor
        if hasattr(owner := caller.f_locals.get("self"), "__dict__") and _is_old(owner):
            owners.append(owner)
        caller = caller.f_back
    if owners:
        older_threads.before_use(lock, f"{library_call(frame)}()")
    elif frame.f_code.co_name == "submit":
        _unowned.add(id(lock))
    scheduler.save_for_reset(lock, _save_lock)
    for owner in owners:
        scheduler.save_for_reset(owner)


def _save_lock(lock: Any) -> Undo | None:
    if type(lock) is not LockType:
        return partial(_open, lock) if _rlock_is_free(lock) else None
    return partial(_open, lock) if lock_is_free(lock) else partial(lock.acquire, False)


def _open(lock: Any) -> None:
    with suppress(RuntimeError):
        if type(lock) is LockType:
            lock.release()
        else:
            vars(RLock)["_release_save"](lock)


def _force_open(lock: Any) -> None:
    level = _native.set_level(OFF)
    _open(lock)
    _native.set_level(level)

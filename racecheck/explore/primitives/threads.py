"""Starting, joining and identifying threads."""

from __future__ import annotations

import _thread
import contextvars
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps
from operator import attrgetter
from types import FrameType
from typing import TYPE_CHECKING, Any

from racecheck.explore import _native, lifecycle
from racecheck.explore.events import SYNC
from racecheck.explore.primitives.delegates import announce_call, announcing
from racecheck.explore.primitives.hooks import Function, Hooks, active
from racecheck.explore.stacks import position
from racecheck.explore.tasks import CONCURRENT, DORMANT, SOLO
from racecheck.shadow import _core
from racecheck.shadow.effects import Mark
from racecheck.unmocked import keep_builtins

if TYPE_CHECKING:
    from racecheck.explore.runtime import Runtime

keep_builtins(globals())

_getframe = sys._getframe
_is_done = attrgetter("done")
_HELD = _thread.allocate_lock()
_HELD.acquire()
_running: dict[int, threading.Thread] = vars(threading)["_active"]


def install(hooks: Hooks) -> None:
    hooks.attribute(threading.Thread, "start", _start)
    hooks.attribute(threading.Thread, "join", _join)
    hooks.attribute(threading.Thread, "is_alive", _is_alive)
    hooks.attribute(threading.Thread, "ident", _ident)
    hooks.attribute(ThreadPoolExecutor, "__init__", _make_pool)
    hooks.builtin(_thread, "start_new_thread start_new start_joinable_thread", DORMANT, _start_bare)
    hooks.builtin(_thread, "get_ident", SOLO, lambda real: lambda: active.runtime.current.ident)
    hooks.builtin(_thread, "_count", DORMANT, _count)
    hooks.builtin(_thread, "get_native_id", SOLO, _native_id)


def _takes_control(runtime: Runtime) -> bool:
    """Whether a new thread can be ours. If not, the test has to run on real threads from here on."""
    if runtime.level == DORMANT and runtime.outside_call:
        runtime.let_go()
        return False
    runtime.control.threads_begin()
    return True


def _start(real: Function) -> Function:
    @wraps(real)
    def start(thread: Any) -> Any:
        unstarted = _native.level() and getattr(thread, "_initialized", False) and not thread._started._flag
        if not unstarted:
            _look_for_start(thread, _getframe(1))
        if not unstarted or not _takes_control(runtime := active.runtime):
            return real(thread)
        runtime.control.journal.save_fields(thread)
        runtime.control.journal.save_fields(thread._started)
        context = getattr(thread, "_context", None)
        if not isinstance(context, contextvars.Context):
            inherits = getattr(sys.flags, "thread_inherit_context", False)
            context = contextvars.copy_context() if inherits else None
        task = lifecycle.spawn(runtime, partial(_bootstrap, runtime, thread, context), _getframe(1), thread)
        vars(thread).update(_ident=task.ident, _native_id=task.ident)
        thread._started._flag = True
        _running[task.ident] = thread
        runtime.by_thread[id(thread), task.ident] = task
        if "_tstate_lock" in vars(thread):
            # Before 3.13, a started thread with no lock must be marked as stopped.
            thread._tstate_lock = _HELD
        return None

    return start


def _key(thread: threading.Thread) -> tuple[int, int | None]:
    """The address alone may have been that of an earlier thread."""
    return id(thread), vars(thread).get("_ident")


def _look_for_start(thread: threading.Thread, frame: FrameType) -> None:
    """What follows depends on whether the thread has been started, which is no news to its starter."""
    if _native.level() == CONCURRENT and (started := vars(thread).get("_started")):
        runtime = active.runtime
        task = runtime.by_thread.get(_key(thread))
        if task is None or runtime.current not in (task, task.starter):
            runtime.step("started?", started, SYNC, frame)


def _ident(real: Any) -> property:
    def look(thread: threading.Thread) -> None:
        if _core.code_mark(_getframe(1).f_code) == Mark.CHECKED:
            _look_for_start(thread, _getframe(1))

    return property(_core.around(real.fget, look, None, True), doc=real.__doc__)


def _bootstrap(runtime: Runtime, thread: threading.Thread, context: contextvars.Context | None) -> None:
    try:
        announce_call(vars(thread).get("_target"))
        if type(thread) is threading.Timer:
            thread.function = announcing(thread.function)
        if context is None:
            thread.run()
        else:
            context.run(thread.run)
    except Exception:
        # A test that sets its own hook expects the exception.
        if runtime.closing or threading.excepthook is runtime.control.excepthook:
            raise
        threading.excepthook(threading.ExceptHookArgs((*sys.exc_info(), thread)))


def _start_bare(real: Function) -> Function:
    def start_new_thread(function: Any, *args: Any, **keywords: Any) -> Any:
        runtime = active.runtime
        if not args or type(args[0]) is not tuple or getattr(function, "__name__", "") == "_bootstrap":
            runtime.leaves_control(
                f"a thread is started in a way that bypasses Thread.start, at {position(_getframe())}"
            )
        if runtime.level == DORMANT and not _takes_control(runtime):
            return real(function, *args, **keywords)
        job = partial(function, *args[0], **(args[1] if args[1:] else {}))
        return lifecycle.spawn(runtime, job, _getframe(1)).ident

    return start_new_thread


def _join(real: Function) -> Function:
    @wraps(real)
    def join(thread: Any, timeout: float | None = None) -> Any:
        if not _native.level():
            return real(thread, timeout)
        runtime = active.runtime
        _look_for_start(thread, _getframe(1))
        task = runtime.by_thread.get(_key(thread))
        if task is None or task is runtime.current:
            if task is None and thread.ident in _running and thread is not threading.current_thread():
                runtime.leaves_control(f"it joins {thread.name}, a thread that is older than the test")
            return real(thread, timeout)
        if runtime.wait(
            "join", task, SYNC, _getframe(1), _is_done, None if timeout is None else max(timeout, 0)
        ):
            lifecycle.joined(runtime, task)
        return None

    return join


def _is_alive(real: Function) -> Function:
    @wraps(real)
    def is_alive(thread: Any) -> Any:
        _look_for_start(thread, _getframe(1))
        task = active.runtime.by_thread.get(_key(thread)) if _native.level() else None
        if task is None:
            return real(thread)
        active.runtime.step("is_alive", task, SYNC, _getframe(1), _is_done)
        if task.done:
            lifecycle.joined(active.runtime, task)
        return not task.done

    return is_alive


class _InStartingOrder(set[threading.Thread]):
    def __iter__(self) -> Iterator[threading.Thread]:
        return iter(sorted(super().__iter__(), key=lambda thread: thread.ident or 0))


def _make_pool(real: Function) -> Function:
    """A pool joins its workers in the order of their addresses, which no two runs share."""

    def order_workers(error: object, pool: Any, *_: object, **__: object) -> None:
        if error is None and _native.level():
            pool._threads = _InStartingOrder()

    return _core.around(real, None, order_workers, True)


def _count(real: Function) -> Function:
    return lambda: real() - active.runtime.control.watchdog.threads + len(active.runtime.live) - 1


def _native_id(real: Function) -> Function:
    return lambda: real() if active.runtime.current is active.runtime.main else active.runtime.current.ident

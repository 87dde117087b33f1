"""`multiprocessing.pool.ThreadPool`, which is all threads and queues but for one pipe that wakes it."""

from __future__ import annotations

from multiprocessing.pool import Pool, ThreadPool
from queue import SimpleQueue
from typing import Any

from racecheck.explore import _native
from racecheck.explore.primitives.hooks import Function, Hooks, active
from racecheck.shadow import _core
from racecheck.unmocked import keep_builtins

keep_builtins(globals())


def install(hooks: Hooks) -> None:
    hooks.attribute(ThreadPool, "_setup_queues", lambda real: _core.around(real, _drop_pipe, None, True))
    hooks.attribute(Pool, "_wait_for_updates", _wait_for_updates)


class _Notifier(SimpleQueue[None]):
    _reader = None


class _Context:
    SimpleQueue = _Notifier


def _drop_pipe(pool: Any) -> None:
    # After an outside call, the pool's threads will be real ones.
    if _native.level() and not active.runtime.outside_call:
        pool._ctx = _Context


def _wait_for_updates(real: Function) -> object:
    def wait_for_updates(sentinels: object, notifier: Any, *args: object, **keywords: object) -> None:
        if type(notifier) is not _Notifier:
            real(sentinels, notifier, *args, **keywords)
            return
        notifier.get()
        while not notifier.empty():
            notifier.get()

    return staticmethod(wait_for_updates)

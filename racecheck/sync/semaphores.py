"""Semaphores: an acquire follows the releases that it needed, so one with two permits is no mutex."""

import threading
from sys import _getframe, maxsize
from typing import Any

from racecheck.shadow import _core
from racecheck.shadow.effects import Mark
from racecheck.sync.patches import Patches, mark
from racecheck.unmocked import keep_builtins

keep_builtins(globals())


def _give(semaphore: threading.Semaphore, n: object = 1, *_: object, **__: object) -> None:
    if isinstance(n, int) and _core.code_mark(_getframe(1).f_code) != Mark.BOOKKEEPING:
        _core.give(semaphore, min(n, maxsize // 2))


def _take(result: object, semaphore: threading.Semaphore, *_: object, **__: object) -> None:
    if result is True:
        _core.take(semaphore, int(min(vars(semaphore)["_value"], maxsize)))


def _acquired(result: object, lock: object, *_: object, **__: object) -> None:
    if result is True:
        _core.acquire(lock)


def install(patches: Patches) -> None:
    mark(threading.Semaphore, "acquire release", Mark.BOOKKEEPING)
    mark(threading.BoundedSemaphore, "release", Mark.BOOKKEEPING)
    patches.around(threading.Semaphore, "acquire __enter__", after=_take)
    for owner in (threading.Semaphore, threading.BoundedSemaphore):
        patches.around(owner, "release", before=_give)

    def install_multiprocessing(module: Any) -> None:
        patches.around(module.SemLock, "acquire __enter__", after=_acquired)
        patches.around(module.SemLock, "release __exit__", before=lambda lock, *_: _core.release(lock))

    patches.when_imported("_multiprocessing", install_multiprocessing)

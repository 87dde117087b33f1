"""`queue.SimpleQueue`, which is written in C and uses no Python lock."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from racecheck.explore import _native
from racecheck.explore.events import SYNC, VARIES, WRITE
from racecheck.explore.journal import Undo
from racecheck.explore.primitives.hooks import Function, Hooks, active
from racecheck.explore.tasks import CONCURRENT, DORMANT, OFF

if TYPE_CHECKING:
    from racecheck.explore.runtime import Runtime

_getframe = sys._getframe
_real: dict[str, Function] = {}


def install(hooks: Hooks) -> None:
    hooks.builtin(SimpleQueue, "qsize", CONCURRENT, partial(_query, "qsize"))
    hooks.builtin(SimpleQueue, "empty", CONCURRENT, partial(_query, "empty"))
    hooks.builtin(SimpleQueue, "put put_nowait", DORMANT, _put)
    hooks.builtin(SimpleQueue, "get", DORMANT, _get)
    hooks.builtin(SimpleQueue, "get_nowait", DORMANT, _get_nowait)


def _query(name: str, real: Function) -> Function:
    _real[name] = real

    def query(queue: Any) -> Any:
        active.runtime.step(name, queue, SYNC, _getframe(1), _real["qsize"])
        return real(queue)

    return query


def _put(real: Function) -> Function:
    def put(queue: Any, *args: object, **keywords: object) -> Any:
        _runtime_for(queue).step("put", queue, SYNC | WRITE, _getframe(1), _real["qsize"])
        return real(queue, *args, **keywords)

    return put


def _get(real: Function) -> Function:
    def get(queue: Any, block: Any = True, timeout: Any = None) -> Any:
        runtime = _runtime_for(queue)
        if runtime.level == DORMANT or (block and timeout is not None and timeout < 0):
            return real(queue, block, timeout)
        if not block or timeout == 0:
            runtime.step("get", queue, SYNC | VARIES, _getframe(1), _real["qsize"], WRITE)
        elif not runtime.wait("get", queue, SYNC | WRITE, _getframe(1), _real["qsize"], timeout):
            raise Empty
        return real(queue, False)

    return get


def _get_nowait(real: Function) -> Function:
    def get_nowait(queue: Any) -> Any:
        _runtime_for(queue).step("get", queue, SYNC | VARIES, _getframe(1), _real["qsize"], WRITE)
        return real(queue)

    return get_nowait


def _runtime_for(queue: Any) -> Runtime:
    runtime = active.runtime
    if _native.is_old(queue) and not runtime.control.uses_old_channel(runtime, "a SimpleQueue"):
        runtime.control.journal.save(queue, _save)
    return runtime


def _drain(queue: Any) -> Iterator[object]:
    for _ in range(SimpleQueue.qsize(queue)):
        yield SimpleQueue.get_nowait(queue)


def _refill(queue: Any, items: list[object]) -> None:
    list(_drain(queue))
    for item in items:
        SimpleQueue.put(queue, item)


def _save(queue: Any) -> Undo:
    level = _native.set_level(OFF)
    items = list(_drain(queue))
    _refill(queue, items)
    _native.set_level(level)
    return partial(_refill, queue, items)

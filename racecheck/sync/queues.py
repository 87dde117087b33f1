"""Queues: getting an item follows putting that item, and a put follows the get that made room for it.

`join`, `empty` and `qsize` follow everything, through the queue's mutex. So do all the calls of a
`PriorityQueue` or a subclass, since those run the user's code under it.
"""

from __future__ import annotations

import queue
from functools import partial
from typing import Any

from racecheck.shadow import _core
from racecheck.shadow.effects import Mark
from racecheck.sync.locks import handler
from racecheck.sync.patches import Patches, mark
from racecheck.unmocked import keep_builtins

keep_builtins(globals())

EXACT = (queue.Queue, queue.LifoQueue)


def _put(owner: queue.Queue[Any], item: object) -> None:
    if type(owner) in EXACT:
        _core.send(owner, item)
        if owner.maxsize > 0:
            _core.take(owner, int(min(owner.maxsize, 1 << 60)) - len(owner.queue) - 1)


def _got(item: object, owner: queue.Queue[Any]) -> None:
    if type(owner) in EXACT:
        if owner.maxsize > 0:
            _core.give(owner, 1)
        if not _core.receive(owner, item):  # It was put in by hand, or before checking began.
            _core.acquire(owner.mutex)


def _maybe_shut_down(result: object, owner: queue.Queue[Any], *_: object, **__: object) -> None:
    if type(result) is vars(queue)["ShutDown"]:
        _core.acquire(owner.mutex)


def install(patches: Patches) -> None:
    mark(queue.Queue, "put get task_done", Mark.QUEUE)
    for owner in EXACT:
        patches.around(owner, "_put", before=_put, always=True)
        patches.around(owner, "_get", after=_got, always=True)
    if hasattr(queue, "ShutDown"):
        patches.around(queue.Queue, "put get", after=_maybe_shut_down)
    patches.replace(queue.SimpleQueue, "put put_nowait", partial(handler, "put"))
    patches.replace(queue.SimpleQueue, "get get_nowait", partial(handler, "get"))
    patches.replace(queue.SimpleQueue, "empty qsize", partial(handler, "peek"))

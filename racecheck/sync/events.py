"""`Event`: seeing it set follows every `set`, and seeing it unset every `clear`. Waiters order nothing."""

import threading
from sys import _getframe

from racecheck.shadow import _core
from racecheck.shadow.effects import Mark
from racecheck.sync.patches import Patches, mark

CLEARED, SET = 1, 2
THREAD_START = getattr(threading.Thread.start, "__code__", None)


def _seen(result: object, event: threading.Event, *_: object, **__: object) -> None:
    # A new thread has no news for its parent, whose clock would only grow.
    if _getframe(1).f_code is not THREAD_START:
        _core.acquire(event, SET if result is True else CLEARED)


def install(patches: Patches) -> None:
    mark(threading.Event, "set clear wait", Mark.BOOKKEEPING)
    patches.around(threading.Event, "set", before=lambda event, *_, **__: _core.release(event, SET))
    patches.around(threading.Event, "clear", before=lambda event, *_, **__: _core.release(event, CLEARED))
    patches.around(threading.Event, "wait is_set", after=_seen)

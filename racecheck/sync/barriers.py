"""`Barrier`: every arrival, and the action, come before every departure of the same round.

All of these run under the barrier's lock, and nobody enters until the last round has left.
"""

import threading

from racecheck.shadow import _core
from racecheck.shadow.effects import Mark
from racecheck.sync.patches import Patches, mark
from racecheck.unmocked import keep_builtins

keep_builtins(globals())


def _arrived(result: object, barrier: threading.Barrier) -> None:
    _core.release(barrier)
    if isinstance(result, BaseException):
        _core.acquire(barrier)


def install(patches: Patches) -> None:
    mark(threading.Barrier, "wait _enter _release _wait _exit _break", Mark.BOOKKEEPING)
    patches.around(threading.Barrier, "_enter", after=_arrived)
    patches.around(threading.Barrier, "_release", before=_core.acquire, after=_arrived)
    patches.around(threading.Barrier, "_exit", before=_core.acquire)
    patches.around(threading.Barrier, "_break reset", before=_core.release)

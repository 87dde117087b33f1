"""Locks and conditions: a release orders what came before it with what follows the next acquire."""

import _thread
import threading
from functools import partial

from racecheck.shadow import _core
from racecheck.shadow.effects import Mark
from racecheck.sync.patches import Patches, mark

ACTIONS = {
    _thread.LockType: {
        "acquire": "acquire acquire_lock __enter__",
        "release": "release release_lock __exit__",
        "locked": "locked locked_lock",
    },
    _thread.RLock: {
        "reacquire": "acquire __enter__",
        "rerelease": "release __exit__",
        "restore": "_acquire_restore",
        "save": "_release_save",
        "locked": "locked",
    },
}


def handler(action: str, real: object) -> object:
    assert callable(real)
    return _core.lock_handler(real, action)


def install(patches: Patches) -> None:
    for lock_type, actions in ACTIONS.items():
        for action, names in actions.items():
            patches.replace(lock_type, names, partial(handler, action))
    helpers = "__enter__ __exit__ _release_save _acquire_restore _is_owned wait_for notify_all"
    mark(threading.Condition, helpers, Mark.CONDITION)
    mark(threading.Condition, "wait notify", Mark.WAITER)

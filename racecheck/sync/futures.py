"""Futures and executors: a task follows its `submit`, and its result and callbacks follow the task.

Those edges come from the work queue and the future's own lock. A worker learns nothing else from
the executor's bookkeeping, or a task would seem to follow whatever its submitter did meanwhile.
"""

from typing import Any

from racecheck.shadow import _core
from racecheck.shadow.effects import Mark
from racecheck.sync.patches import Patches, mark


def _before_callbacks(future: Any) -> None:
    if future._done_callbacks:
        _core.acquire(future._condition._lock)


def install(patches: Patches) -> None:
    def install_futures(module: Any) -> None:
        mark(module.Future, "set_running_or_notify_cancel set_result set_exception", Mark.BOOKKEEPING)
        mark(module._AsCompletedWaiter, "add_result add_exception add_cancelled", Mark.BOOKKEEPING)
        mark(module._AllCompletedWaiter, "_decrement_pending_calls", Mark.BOOKKEEPING)
        patches.around(module.Future, "_invoke_callbacks", before=_before_callbacks)

    def install_executor(module: Any) -> None:
        mark(module.ThreadPoolExecutor, "submit _adjust_thread_count shutdown", Mark.BOOKKEEPING)
        mark(module, "_worker _python_exit", Mark.BOOKKEEPING)

    patches.when_imported("concurrent.futures._base", install_futures)
    patches.when_imported("concurrent.futures.thread", install_executor)

"""Thread pools: each worker lingers over its first task, so that the other workers get some too.

Under the GIL one worker would otherwise run every quick task, and tasks on one thread cannot race.
"""

from _thread import get_ident
from collections.abc import Callable
from queue import SimpleQueue
from types import SimpleNamespace
from typing import Any

from racecheck.shadow import _core
from racecheck.sync.patches import Patches
from racecheck.unmocked import keep_builtins

keep_builtins(globals())

LINGER_MICROSECONDS = 2000
MOST_LINGERS = 25

_new_workers: set[int] = set()
_submitters: set[int] = set()


def _took_a_task(*_: object) -> None:
    if (worker := get_ident()) in _new_workers:
        _new_workers.discard(worker)
        # On a busy machine the submitter may be slow to come back from starting this worker, or the next.
        for _attempt in range(MOST_LINGERS):
            _core.linger(LINGER_MICROSECONDS)
            if not _submitters:
                break


def _worker_starts(executor: Callable[[], object], *_: object) -> None:
    if getattr(executor(), "_max_workers", 1) != 1:
        _new_workers.add(get_ident())


def _worker_ends(*_: object) -> None:
    _new_workers.discard(get_ident())


def _lingering(tasks: SimpleQueue[Any]) -> SimpleNamespace:
    """Stands for a `ThreadPool`'s queue in one worker, which only calls `get`."""
    pauses = [LINGER_MICROSECONDS]

    def took(task: object) -> None:
        if task is not None and pauses:
            _core.linger(pauses.pop())

    return SimpleNamespace(get=_core.around(tasks.get, None, took))


def _worker_maker(real: Callable[..., Any]) -> Any:
    def make_worker(*args: Any, **keywords: Any) -> Any:
        match keywords.get("args"):
            case [SimpleQueue() as tasks, *others]:
                keywords["args"] = (_lingering(tasks), *others)
        return real(*args, **keywords)

    return staticmethod(make_worker)


def install(patches: Patches) -> None:
    def install_executor(module: Any) -> None:
        patches.around(module, "_worker", _worker_starts, _worker_ends, always=True)
        patches.around(
            module.ThreadPoolExecutor,
            "_adjust_thread_count",
            lambda *_: _submitters.add(get_ident()),
            lambda *_: _submitters.discard(get_ident()),
            always=True,
        )
        patches.around(module._base.Future, "set_running_or_notify_cancel", after=_took_a_task)

    patches.when_imported("concurrent.futures.thread", install_executor)
    patches.when_imported(
        "multiprocessing.pool", lambda module: patches.replace(module.ThreadPool, "Process", _worker_maker)
    )

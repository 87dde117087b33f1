"""Child processes are counted, so that a report can say that they went unchecked.

The explorer follows those of `subprocess`, in `streams/children.py`. It gives up on any other.
"""

from __future__ import annotations

import os
import subprocess
import sys
from functools import partial
from sys import _getframe
from typing import Any

from racecheck.findings.notes import reason
from racecheck.patching import Function, Layer, Patcher
from racecheck.primitives.base import DORMANT, active
from racecheck.shadow import _core
from racecheck.stacks import library_call, position
from racecheck.unmocked import keep_builtins

keep_builtins(globals())


class Children:
    """Not an audit hook, which would tax every `id()` and `open()` in the process."""

    def __init__(self) -> None:
        self.started = 0
        self._counting = False

    def start(self) -> None:
        if not self._counting:
            self._counting = True
            if hasattr(os, "register_at_fork"):
                os.register_at_fork(after_in_parent=self._count)
            self._count_calls(subprocess.Popen, "_execute_child")
            Patcher(Layer.DETECT).when_imported(
                "multiprocessing.process", lambda module: self._count_calls(module.BaseProcess, "start")
            )

    def _count_calls(self, owner: type, name: str) -> None:
        setattr(owner, name, _core.around(getattr(owner, name), None, self._count, True))

    def _count(self, *_: Any, **__: Any) -> None:
        self.started += 1


children = Children()


def control(patcher: Patcher) -> None:
    starts = partial(giving_up, "starts a process")
    patcher.replace(os, "fork forkpty posix_spawn posix_spawnp", starts, level=DORMANT)
    patcher.replace(sys.modules.get("_posixsubprocess"), "fork_exec", starts, level=DORMANT)


def giving_up(doing: str, real: Function) -> Function:
    def call(*args: object, **keywords: object) -> Any:
        frame = _getframe()
        inside = f" in {name}()" if (name := library_call(frame)) else ""
        active.scheduler.give_up(reason(f"it {doing}{inside}", f", at {position(frame)}"))
        return real(*args, **keywords)

    return call

"""Counts child processes, so that a report can say that they went unchecked."""

from __future__ import annotations

import os
import subprocess
from multiprocessing.process import BaseProcess
from typing import Any

from racecheck.shadow import _core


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
            for owner, name in ((subprocess.Popen, "_execute_child"), (BaseProcess, "start")):
                setattr(owner, name, _core.around(getattr(owner, name), None, self._count, True))

    def _count(self, *_: Any, **__: Any) -> None:
        self.started += 1


children = Children()

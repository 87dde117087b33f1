"""Calls listeners before and after any module is imported, with no frame in its tracebacks."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from importlib.machinery import ModuleSpec

from racecheck.shadow import _core
from racecheck.unmocked import keep_builtins

keep_builtins(globals())

before_import: list[Callable[[str], None]] = []
after_import: list[Callable[[str], None]] = []


def _before(spec: ModuleSpec) -> None:
    for listener in tuple(before_import):
        listener(spec.name)


def _after(result: object, spec: ModuleSpec) -> None:
    for listener in tuple(after_import):
        listener(spec.name)


@cache
def listen_to_imports() -> None:
    machinery = vars(sys.modules["_frozen_importlib"])
    machinery["_load_unlocked"] = _core.around(machinery["_load_unlocked"], _before, _after, True)

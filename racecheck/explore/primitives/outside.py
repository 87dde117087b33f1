"""Calls that reach beyond the schedule: other processes, the network, chance, imports, the collector."""

from __future__ import annotations

import _random
import _socket
import gc
import io
import os
import random
import select
import sys
from functools import partial
from sys import _getframe
from types import FrameType
from typing import Any

from racecheck.explore import _native
from racecheck.explore.events import READ, WRITE
from racecheck.explore.primitives.hooks import Function, Hooks, active
from racecheck.explore.stacks import library_call, position, serves_pytest
from racecheck.explore.tasks import CONCURRENT, DORMANT, OFF, SOLO
from racecheck.shadow import _core
from racecheck.unmocked import keep_builtins

keep_builtins(globals())

_shared_generator = random.random.__self__  # type: ignore[attr-defined]
_FILE_SYSTEM = object()
_CHANGE_FILES = "open close mkdir rmdir remove unlink rename replace link symlink chdir"
_paused: list[tuple[int, bool]] = []


def install(hooks: Hooks) -> None:
    waits_outside = [
        (os, "fork forkpty posix_spawn posix_spawnp system", "starts a process"),
        (sys.modules.get("_posixsubprocess"), "fork_exec", "starts a process"),
        (os, "pipe pipe2", "opens a pipe"),
        (select, "select", "waits for I/O"),
        (_socket.socket, "_accept connect connect_ex recv recv_into recvfrom recvfrom_into", "uses a socket"),
        (getattr(select, "epoll", None), "poll", "waits for I/O"),
        (getattr(select, "kqueue", None), "control", "waits for I/O"),
        (type(select.poll()) if hasattr(select, "poll") else None, "poll", "waits for I/O"),
    ]
    for owner, names, doing in waits_outside:
        hooks.builtin(owner, names, DORMANT, partial(_leaves_control, doing))
    hooks.builtin(_random.Random, "random getrandbits", DORMANT, _draw)
    hooks.builtin(_random.Random, "seed", DORMANT, _seed)
    hooks.builtin(os, "stat lstat access listdir scandir getcwd", CONCURRENT, partial(_on_files, READ))
    hooks.builtin(os, _CHANGE_FILES, CONCURRENT, partial(_on_files, WRITE))
    hooks.builtin(sys.modules.get("fcntl"), "flock lockf", CONCURRENT, partial(_on_files, WRITE))
    hooks.builtin(io, "open", CONCURRENT, _open)
    hooks.builtin(gc, "collect", SOLO, _collect)
    hooks.attribute(sys.modules["_frozen_importlib"], "_find_and_load", _atomic)


def _leaves_control(doing: str, real: Function) -> Function:
    def call(*args: object, **keywords: object) -> Any:
        frame = _getframe()
        inside = f" in {name}()" if (name := library_call(frame)) else ""
        active.runtime.leaves_control(f"it {doing}{inside}, at {position(frame)}")
        return real(*args, **keywords)

    return call


def _file_step(mode: int, frame: FrameType) -> None:
    """The file system is one object, so that a test of a path can race with its creation."""
    if not serves_pytest(frame):
        active.runtime.step("file", _FILE_SYSTEM, mode, frame)


def _on_files(mode: int, real: Function) -> Function:
    def call(*args: object, **keywords: object) -> Any:
        __tracebackhide__ = True
        _file_step(mode, _getframe(1))
        return real(*args, **keywords)

    return call


def _open(real: Function) -> Function:
    def open(file: object, mode: Any = "r", *args: object, **keywords: object) -> Any:
        __tracebackhide__ = True
        writes = isinstance(mode, str) and mode.strip("rbt")
        _file_step(WRITE if writes else READ, _getframe(1))
        return real(file, mode, *args, **keywords)

    return open


def _draw(real: Function) -> Function:
    def draw(generator: Any, *args: object) -> Any:
        runtime = active.runtime
        if generator is _shared_generator and not runtime.seeded:
            runtime.seeded = True
            # A schedule that depends on the draws can be repeated only if they are.
            if runtime.level != DORMANT:
                runtime.control.random_state = runtime.control.random_state or generator.getstate()
                generator.seed(runtime.control.seed)
            runtime.limit(
                f"the test is not deterministic: it draws from `random` at {position(_getframe())},"
                " so every schedule was given the same numbers"
            )
        return real(generator, *args)

    return draw


def _seed(real: Function) -> Function:
    def seed(generator: Any, *args: object) -> Any:
        if generator is _shared_generator and args and args[0] is not None:
            active.runtime.seeded = True
        return real(generator, *args)

    return seed


def _collect(real: Function) -> Function:
    def collect(*args: object, **keywords: object) -> Any:
        active.runtime.objects.let_go()
        return real(*args, **keywords)

    return collect


def pause(*_: object) -> None:
    """Until `resume`, code runs for real and in one step, and what it makes and writes is kept."""
    if _native.on_owner():
        _paused.append((_native.set_level(OFF), _native.set_births(False)))


def resume(*_: object) -> None:
    if _native.on_owner() and _paused:
        level, young = _paused.pop()
        _native.set_births(young)
        _native.set_level(level)


def _atomic(real: Function) -> Function:
    """A module is imported once, so its import cannot be a part of any one schedule."""
    return _core.around(real, pause, resume, True)


def is_paused() -> bool:
    return bool(_paused) and _paused[-1][0] != OFF

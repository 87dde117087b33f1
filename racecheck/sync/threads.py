"""Threads: one follows its `start`, and `join` or a false `is_alive` follows all that it did."""

from __future__ import annotations

import _thread
import threading
from collections.abc import Callable
from dataclasses import dataclass
from sys import _getframe
from threading import Thread, Timer  # by name, since tests mock them
from types import CodeType, FrameType
from typing import Any

from racecheck.shadow import _core
from racecheck.shadow.effects import Mark
from racecheck.sync.patches import Patches, mark
from racecheck.unmocked import keep_builtins

keep_builtins(globals())

ENDED = 1
START_DEPTH = 10
MAX_START_STACKS = 1000
TOOL_MODULES = ("pytest_timeout", "execnet")  # Their threads run none of the user's code.

# A hundred thousand threads started by one loop share one stack.
_start_stacks: dict[tuple[tuple[int, int], ...], tuple[tuple[CodeType, int], ...]] = {}


@dataclass(frozen=True, slots=True)
class ThreadInfo:
    """A thread's name, and the code and line of each frame that started it."""

    name: str
    started: tuple[tuple[CodeType, int], ...] = ()

    @classmethod
    def here(cls, name: str) -> ThreadInfo:
        frames: list[tuple[CodeType, int]] = []
        frame: FrameType | None = _getframe(1)
        while frame and len(frames) < START_DEPTH:
            frames.append((frame.f_code, frame.f_lineno))
            frame = frame.f_back
        if len(_start_stacks) > MAX_START_STACKS:
            _start_stacks.clear()
        key = tuple((id(code), line) for code, line in frames)
        return cls(name, _start_stacks.setdefault(key, tuple(frames)))


def _belongs_to_a_tool(function: object, owner: object) -> bool:
    target = vars(owner).get("function") if isinstance(owner, Timer) else function
    return str(getattr(target, "__module__", "")).startswith(TOOL_MODULES)


def _starter(real: Callable[..., Any]) -> Callable[..., Any]:
    def start(*args: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        if not args or not callable(function := args[0]):
            return real(*args, **keywords)
        owner = getattr(function, "__self__", None)
        if not isinstance(owner, Thread):
            owner = None
        name = (
            vars(owner)["_name"]
            if owner is not None
            else f"thread of {getattr(function, '__name__', 'a call')}"
        )
        thread = _core.Thread(ThreadInfo.here(name), not _belongs_to_a_tool(function, owner))

        def end(*_: object, **__: object) -> None:
            if owner is not None:
                _core.release(owner, ENDED)
            thread.end()

        body = _core.around(function, lambda *_, **__: thread.enter(), end, True, True)
        try:
            return real(body, *args[1:], **keywords)
        except Exception:
            thread.end()
            raise

    return start


def _maybe_ended(result: object, thread: threading.Thread, *_: object, **__: object) -> None:
    if not result:
        _core.acquire(thread, ENDED)
        _core.rest()


def replaced_by() -> str:
    """The library, such as gevent, that has put greenlets in the place of threads."""
    package = str(getattr(threading.get_ident, "__module__", "")).partition(".")[0]
    return package if package in ("gevent", "eventlet") else ""


def install(patches: Patches) -> None:
    bookkeeping = "start join is_alive _bootstrap_inner _delete _stop _set_tstate_lock _wait_for_tstate_lock"
    mark(threading.Thread, bookkeeping, Mark.BOOKKEEPING)
    mark(threading, "_maintain_shutdown_locks _shutdown", Mark.BOOKKEEPING)
    patches.replace(_thread, "start_new_thread start_new start_joinable_thread", _starter)
    patches.around(threading.Thread, "join is_alive", after=_maybe_ended)

"""Whose race it is: the running test's, a fixture's, an import's, or that of a test that left a thread."""

from __future__ import annotations

import inspect
import os
import threading
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import pytest

from racecheck.findings.model import Access, Finding, Frame
from racecheck.report.paths import short_path

SECONDS_FOR_LEFTOVERS = 1.0
# Their threads do the work of whoever uses them next.
POOLS = ("concurrent.futures", "multiprocessing.pool")

Function = tuple[str, str]  # its file and qualified name

# Tests may have replaced these by the time that their report is made.
_running_threads, _clock = threading.enumerate, time.monotonic


def _function(function: Any) -> Function | None:
    code = getattr(inspect.unwrap(function), "__code__", None) if inspect.isroutine(function) else None
    return (code.co_filename, code.co_qualname) if code else None


def _functions(frames: Iterable[Frame]) -> list[Function]:
    """A nested function counts as the one that it is written in."""
    return [(frame.file, frame.function.partition(".<locals>")[0]) for frame in frames]


def _is_in(item: pytest.Item | None, frames: Iterable[Frame]) -> bool:
    return _function(getattr(item, "function", None)) in _functions(frames)


def _starter(thread: threading.Thread, last_test: pytest.Item | None) -> pytest.Item | None:
    target = vars(thread).get("_target") or vars(thread).get("function")
    shared = str(getattr(target, "__module__", "")).startswith((*POOLS, "pytest_timeout"))
    return None if shared or isinstance(thread, vars(threading)["_DummyThread"]) else last_test


def _excuses_races(item: pytest.Item) -> bool:
    return any(map(item.get_closest_marker, ("race_ignore", "xfail")))


def _frames_of(finding: Finding) -> list[Frame]:
    return [frame for each in finding.accesses for frame in (*each.stack, *each.thread_started)]


class Origins:
    def __init__(self) -> None:
        self._fixtures: dict[Function, tuple[str, str]] = {}
        self._starters: dict[threading.Thread, pytest.Item | None] = {}
        self._leftovers: dict[str, pytest.Item] = {}
        self.look_at_threads(after=None)

    def meet_fixture(self, fixture: pytest.FixtureDef[object]) -> None:
        if function := _function(fixture.func):
            self._fixtures[function] = (fixture.argname, fixture.scope)

    def look_at_threads(self, after: pytest.Item | None) -> None:
        """Call this between tests: a thread that was not there the last time was left by that test."""
        self._starters = {
            thread: self._starters[thread] if thread in self._starters else _starter(thread, after)
            for thread in _running_threads()
        }
        self._leftovers = {thread.name: item for thread, item in self._starters.items() if item}

    def wait_for_leftovers(self) -> list[str]:
        """The interpreter would wait for them too. Returns the names of those that are still running."""
        deadline, threads = (
            _clock() + SECONDS_FOR_LEFTOVERS,
            [t for t, item in self._starters.items() if item],
        )
        for thread in threads:
            if not thread.daemon and thread.is_alive():
                threading.Thread.join(thread, max(0, deadline - _clock()))
        running = _running_threads()
        return [thread.name for thread in threads if thread in running]

    def attribute(self, finding: Finding, running: pytest.Item | None) -> tuple[Finding, pytest.Item | None]:
        """The finding with its origin, and the test that it belongs to."""
        left = {each: item for each in finding.accesses if (item := self._left_by(each, running))}
        if not left:
            return replace(finding, origin=self._describe(finding, running)), running
        access, starter = next(iter(left.items()))
        origin = f"{access.thread} was started by {starter.nodeid} and outlived it."
        # Parameters share a function, so the running test's frames may look like the starter's.
        involved = running and any(
            _is_in(running, each.stack) or not _is_in(starter, each.stack)
            for each in finding.accesses
            if each not in left
        )
        return replace(finding, origin=origin), running if involved else starter

    def other_user(self, finding: Finding, item: pytest.Item) -> pytest.Item | None:
        """A test's marker does not excuse the race of a fixture that an unmarked test uses too."""
        if not _excuses_races(item):
            return None
        fixtures = filter(None, map(self._fixtures.get, _functions(_frames_of(finding))))
        shared = {name for name, scope in fixtures if scope != "function"}
        users = (
            each for each in item.session.items if shared.intersection(getattr(each, "fixturenames", ()))
        )
        return next((each for each in users if not _excuses_races(each)), None) if shared else None

    def _left_by(self, access: Access, running: pytest.Item | None) -> pytest.Item | None:
        starter = self._leftovers.get(access.thread)
        if starter is None or _is_in(running, (*access.stack, *access.thread_started)):
            return None
        fixtures = (self._fixtures.get(each) for each in _functions(access.thread_started))
        return None if any(each and each[1] != "function" for each in fixtures) else starter

    def _describe(self, finding: Finding, running: pytest.Item | None) -> str:
        frames = _frames_of(finding)
        for function in _functions(frames):
            if function in self._fixtures:
                name, scope = self._fixtures[function]
                return f"It involves the fixture {name} ({scope} scope)."
        modules = [
            frame.file for frame in frames if frame.function == "<module>" and os.path.isfile(frame.file)
        ]
        if modules:
            return f"It involves code run at the import of {short_path(modules[0])}."
        return "" if running else "It happened outside any test."

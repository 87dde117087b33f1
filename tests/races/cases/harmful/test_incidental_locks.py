"""Locks that both threads happen to pass, on either side of a race."""

import logging
import sys
import threading
from types import SimpleNamespace
from unittest import mock

from running import in_turn


def race_between(first, second):
    stats = SimpleNamespace(hits=0)

    def work():
        first()
        stats.hits += 1  # race
        second()

    in_turn(work, work)


def test_a_mock():
    client = mock.Mock()
    race_between(lambda: client.connect(), lambda: client.close())


def test_a_disabled_logger():
    log, levels = logging.Logger("quiet", logging.CRITICAL), iter(range(1, 5))
    race_between(*[lambda: log.log(next(levels), "not shown")] * 2)


def test_a_tracer():
    tool = {"lock": threading.Lock()}
    exec("def trace(*event):\n    with lock: pass", tool)  # which is not instrumented
    before = sys.gettrace()
    race_between(lambda: sys.settrace(tool["trace"]) or (lambda: None)(), lambda: sys.settrace(before))

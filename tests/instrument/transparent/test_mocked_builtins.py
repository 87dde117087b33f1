"""Mocks see the program's calls alone, and a mock that misbehaves breaks nothing else."""

import builtins
import os
import queue
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

NAMES = "all any callable getattr hash int isinstance len list max min open print str tuple type vars".split()


def synchronize():
    event, bounded, permits = threading.Event(), queue.Queue(1), threading.Semaphore(0)
    reading, writing = os.pipe()
    left, right = socket.socketpair()

    def work():
        bounded.put(1)
        permits.release()
        os.write(writing, b"x")
        left.send(b"y")
        event.set()

    with left, right, ThreadPoolExecutor(1) as pool:
        future = pool.submit(work)
        results = bounded.get(), permits.acquire(), os.read(reading, 1), right.recv(1), event.wait()
        future.result()
    os.close(reading)
    os.close(writing)
    return results


def recording(real, callers):
    def spy(*args, **keywords):
        if (caller := sys._getframe(1).f_globals["__name__"]).startswith("racecheck"):
            callers.append(caller)
        return real(*args, **keywords)

    return spy


@pytest.mark.parametrize("name", NAMES)
def test_builtins(name):
    synchronize()
    callers, real = [], getattr(builtins, name)
    setattr(builtins, name, recording(real, callers))
    try:
        # The standard library itself needs some of them to be classes.
        results = synchronize() if name not in ("int", "str", "list", "tuple", "type") else start_a_thread()
    finally:
        setattr(builtins, name, real)
    assert results == (1, True, b"x", b"y", True)
    assert callers == []


def start_a_thread():
    event = threading.Event()
    thread = threading.Thread(target=event.set, name="named")
    thread.start()
    thread.join()
    return 1, True, b"x", b"y", event.wait()


@pytest.mark.parametrize(
    "target", ["os.fstat", "os.fspath", "stat.S_IFMT", "sys._getframe", "threading.Timer"]
)
def test_library_functions(target):
    with mock.patch(target) as mocked:
        assert synchronize() == (1, True, b"x", b"y", True)
    mocked.assert_not_called()


@pytest.mark.parametrize(
    "target", ["builtins.open", "ast.parse", "os.listdir", "os.makedirs", "os.path.realpath", "os.replace"]
)
def test_an_import_under_a_mock(target, tmp_path, monkeypatch):
    tmp_path.joinpath("late.py").write_text("answer = [42].pop()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    with mock.patch(target, side_effect=FileNotFoundError) as mocked:
        import late
    del sys.modules["late"]
    assert late.answer == 42
    mocked.assert_not_called()


def test_a_real_thread_starts_while_its_class_is_mocked():
    thread = threading.Thread(name="real")
    with mock.patch("threading.Thread"):
        thread.start()
    thread.join()
    assert thread.ident is not None

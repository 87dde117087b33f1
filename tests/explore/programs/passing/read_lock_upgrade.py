"""A reader gives up its read lock before writing and then checks again."""

import threading
from contextlib import contextmanager


class SharedLock:
    def __init__(self):
        self._changed = threading.Condition()
        self._readers = 0

    @contextmanager
    def reading(self):
        with self._changed:
            self._readers += 1
        try:
            yield
        finally:
            with self._changed:
                self._readers -= 1
                self._changed.notify_all()

    @contextmanager
    def writing(self):
        with self._changed:
            self._changed.wait_for(lambda: self._readers == 0)
            yield


def intern(lock, symbols, name):
    with lock.reading():
        if name in symbols:
            return
    with lock.writing():
        if name not in symbols:
            symbols.append(name)


def test_read_lock_upgrade():
    lock, symbols = SharedLock(), []
    parsers = [threading.Thread(target=intern, args=(lock, symbols, "x")) for _ in range(2)]
    for parser in parsers:
        parser.start()
    for parser in parsers:
        parser.join()
    assert symbols == ["x"]

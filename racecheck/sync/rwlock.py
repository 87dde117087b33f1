"""Go's `sync.RWMutex`."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager


class RWLock:
    """Many readers or one writer: `with lock.read():` and `with lock.write():`."""

    def __init__(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._readers = 0
        self._writers = threading.Lock()
        self._writing = False

    def read(self) -> AbstractContextManager[None]:
        return self._read()

    def write(self) -> AbstractContextManager[None]:
        return self._write()

    @contextmanager
    def _read(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._writing)
            self._readers += 1
        try:
            yield
        finally:
            with self._changed:
                self._readers -= 1
                self._changed.notify_all()

    @contextmanager
    def _write(self) -> Iterator[None]:
        with self._writers:
            with self._changed:
                self._writing = True
                self._changed.wait_for(lambda: not self._readers)
            try:
                yield
            finally:
                with self._changed:
                    self._writing = False
                    self._changed.notify_all()

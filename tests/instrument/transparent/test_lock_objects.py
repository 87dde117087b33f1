"""Locks keep their type, repr, context-manager behaviour and error messages."""

import _thread
import re
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor


def failure(func, *args):
    try:
        func(*args)
    except (RuntimeError, ValueError) as error:
        return str(error)


def check():
    lock, rlock = threading.Lock(), threading.RLock()
    assert isinstance(lock, _thread.LockType)
    assert isinstance(rlock, type(threading.RLock()))
    assert not isinstance(rlock, type(lock))
    assert weakref.ref(lock)() is lock

    assert re.fullmatch(r"<unlocked _thread\.lock object at 0x\w+>", repr(lock))
    with lock as entered:
        assert entered is True and lock.locked()
        assert repr(lock).startswith("<locked _thread.lock object")
        assert lock.acquire(blocking=False) is False
    with rlock, rlock:
        assert f"owner={threading.get_ident()} count=2" in repr(rlock)

    assert failure(lock.release) == "release unlocked lock"
    assert failure(rlock.release) == "cannot release un-acquired lock"
    assert failure(lock.acquire, False, 1) == ("can't specify a timeout for a non-blocking call")
    assert failure(threading.Condition(lock).notify) == ("cannot notify on un-acquired lock")


def test_lock_objects():
    with ThreadPoolExecutor(max_workers=1) as worker:
        worker.submit(check).result()

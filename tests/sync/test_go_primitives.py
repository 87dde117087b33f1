"""`RWLock`, `Atomic` and `SyncMap` as plain tools. What they order is among the cases in tests/races."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import racecheck
from racecheck import Atomic, RWLock, SyncMap


def in_threads(*jobs):
    threads = [threading.Thread(target=job) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def test_atomic_operations():
    value = Atomic(1)
    assert (value.swap(2), value.add(3), value.load()) == (1, 5, 5)
    assert not value.compare_and_swap(4, 9)
    assert value.compare_and_swap(5, 6)
    twin = copy.deepcopy(value)
    value.store(7)
    assert (repr(value), twin.load()) == ("Atomic(7)", 6)


def test_atomic_additions_are_all_kept():
    total = Atomic(0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: [total.add(1) for _ in range(2000)], range(4)))
    assert total.load() == 8000


def test_sync_map_operations():
    values = SyncMap()
    assert values.load("a", "missing") == "missing"
    assert values.load_or_store("a", None) == (None, False)
    assert values.load_or_store("a", None) == (None, True)
    values.store("b", 2)
    assert values.items() == [("a", None), ("b", 2)]
    assert (values.load_and_delete("b"), values.load_and_delete("b", 0)) == (2, 0)
    values.delete("a")
    values.delete("a")
    assert repr(values) == "SyncMap({})"


def test_readers_hold_the_lock_together():
    lock, both_inside = RWLock(), threading.Barrier(2, timeout=60)

    def read():
        with lock.read():
            return both_inside.wait()

    with ThreadPoolExecutor(2) as pool:
        assert sorted(future.result() for future in [pool.submit(read), pool.submit(read)]) == [0, 1]


@pytest.mark.parametrize("side", ["read", "write"])
def test_leaving_a_lock_that_is_not_held(side):
    with pytest.raises(RuntimeError, match="not held"):
        getattr(RWLock(), side)().__exit__(None, None, None)


def test_no_schedule_shows_a_reader_half_a_write():
    def program():
        lock, pair = RWLock(), [0, 0]

        def write():
            with lock.write():
                pair[0] += 1
                pair[1] += 1

        def read():
            with lock.read():
                assert pair[0] == pair[1]

        in_threads(write, read, write)
        assert pair == [2, 2]

    result = racecheck.explore(program, strategy="dpor", seconds=120)
    assert result.exhaustive
    assert not result.findings


def test_reading_twice_deadlocks_with_a_waiting_writer_as_in_go():
    def program():
        lock = RWLock()

        def write():
            with lock.write():
                pass

        def read_twice():
            with lock.read(), lock.read():
                pass

        in_threads(read_twice, write)

    assert [finding.kind for finding in racecheck.explore(program, seconds=120).findings] == ["deadlock"]


def test_watch_returns_its_argument_and_checks_the_name():
    devices = []
    assert racecheck.watch(devices, "devices", deep=True) is devices
    with pytest.raises(racecheck.UsageError, match="must be a string"):
        racecheck.watch(devices, True)

"""Each test has one error that `--race` misses. Its docstring is the kind, and its lines are marked."""

import logging
import queue
import threading
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from timing import in_turn

import racecheck

hits = calls = 0
LOCK = threading.Lock()


def across(before, after=None):
    state = SimpleNamespace(total=0)

    def first():
        state.total += 1  # race
        before()

    def second():
        (after or before)()
        state.total += 1  # race

    in_turn(first, second)
    assert state.total == 2


def passing(lock):
    def through():
        with lock:
            pass

    return through


def test_lock():
    """lost-update"""
    across(passing(threading.Lock()))


def test_rlock():
    """lost-update"""
    lock = threading.RLock()

    def twice():
        with lock, lock:
            pass

    across(twice)


def test_semaphore_as_a_lock():
    """lost-update"""
    across(passing(threading.Semaphore()))


def test_condition_that_nobody_waits_on():
    """lost-update"""
    condition = threading.Condition()

    def notify():
        with condition:
            condition.notify_all()

    across(notify)


def test_read_write_lock():
    """lost-update"""
    lock = racecheck.RWLock()
    across(passing(lock.write()), passing(lock.read()))


def test_log_line():
    """lost-update"""
    across(lambda: logging.getLogger("shop").warning("sold"))


def test_counter_that_nobody_looks_at():
    """lost-update"""
    lock, seen = threading.Lock(), SimpleNamespace(count=0, log=[], by_key={"k": 0})

    def count():
        with lock:
            seen.count += 1
            seen.by_key["k"] += 1
            seen.log.append(1)

    across(count)


def test_flag_that_was_set_already():
    """lost-update"""
    lock, config = threading.Lock(), SimpleNamespace(enabled=True)

    def enable():
        with lock:
            config.enabled = True

    def require():
        with lock:
            assert config.enabled

    across(enable, require)


def test_globals():
    """lost-update"""

    def first():
        global hits, calls
        hits += 1  # race
        with LOCK:
            calls += 1

    def second():
        global hits, calls
        with LOCK:
            calls += 1
        hits += 1  # race

    in_turn(first, second)


def test_sections_must_swap():
    """lost-update"""
    lock, state = threading.Lock(), SimpleNamespace(total=0, owner=None)

    def first():
        with lock:
            state.owner = "first"
            state.total += 1  # race

    def second():
        with lock:
            state.owner = "second"
        state.total += 1  # race

    in_turn(first, second)


def test_chain_of_three_threads():
    """lost-update"""
    left, right, state = threading.Lock(), threading.Lock(), SimpleNamespace(total=0)

    def first():
        state.total += 1  # race
        passing(left)()

    def relay():
        passing(left)()
        passing(right)()

    def last():
        passing(right)()
        state.total += 1  # race

    in_turn(first, relay, last)


def test_signals_from_a_third_thread():
    """lost-update"""
    lock, state = threading.Lock(), SimpleNamespace(total=0, open=False)
    go, jobs, opened = threading.Event(), queue.Queue(), threading.Condition()

    def first():
        with opened:
            opened.wait_for(lambda: state.open)
        with lock:
            state.total += 1  # race

    def boss():
        with opened:
            state.open = True
            opened.notify()
        go.set()
        jobs.put(1)

    def second():
        go.wait()
        jobs.get()
        passing(lock)()
        state.total += 1  # race

    in_turn(first, boss, second)


def test_signal_sent_before_the_access():
    """lost-update"""
    lock, state, results = threading.Lock(), SimpleNamespace(total=0), queue.SimpleQueue()

    def first():
        results.put("started")
        state.total += 1  # race
        passing(lock)()

    def second():
        results.get()
        passing(lock)()
        state.total += 1  # race

    in_turn(first, second)


def test_read_outside_the_lock():
    """lost-update"""
    lock, account = threading.Lock(), SimpleNamespace(balance=0)

    def deposit():
        balance = account.balance  # race
        with lock:
            account.balance = balance + 1

    def reset():
        with lock:
            account.balance = 10  # race

    in_turn(deposit, reset)


def test_guard():
    """check-then-act"""
    lock, cache = threading.Lock(), {"k": 1}

    def look():
        if "k" in cache:  # race
            assert cache["k"]  # race
        passing(lock)()

    def evict():
        passing(lock)()
        cache.pop("k", None)  # race

    in_turn(look, evict)


def test_loop():
    """mutated-while-iterating"""
    lock, listeners = threading.Lock(), {"a": 1, "b": 2}

    def notify():
        for _ in listeners:  # race
            pass
        passing(lock)()

    def subscribe():
        with lock:
            listeners["c"] = 3  # race

    in_turn(notify, subscribe)


def test_watched_dict():
    """unsynchronized-access"""
    lock, table = threading.Lock(), racecheck.watch({"a": 0, "b": 0}, "table")

    def first():
        table["a"] = 1  # race
        passing(lock)()

    def second():
        passing(lock)()
        table["b"] = 1  # race

    in_turn(first, second)


def test_executor():
    """lost-update"""
    lock, state = threading.Lock(), SimpleNamespace(total=0)

    def first():
        time.sleep(0.02)
        state.total += 1  # race
        passing(lock)()

    def second():
        time.sleep(0.08)
        passing(lock)()
        state.total += 1  # race

    with ThreadPoolExecutor(2) as pool:
        for future in [pool.submit(first), pool.submit(second)]:
            future.result()


def test_lock_that_starts_as_a_gate():
    """lost-update"""
    lock, state = threading.Lock(), SimpleNamespace(total=0)

    def work():
        passing(lock)()
        state.total += 1  # race
        passing(lock)()

    with lock:
        state.total = 5
        runner = threading.Thread(target=in_turn, args=(work, work))
        runner.start()
    runner.join()


def test_thread_that_is_joined_late():
    """lost-update"""
    lock, state = threading.Lock(), SimpleNamespace(total=0)

    def early():
        state.total += 1  # race
        passing(lock)()

    thread = threading.Thread(target=early)
    thread.start()
    in_turn(int, passing(lock))
    state.total += 1  # race
    thread.join()


def nest(outer, inner):
    def take():
        with outer:  # noqa: SIM117
            with inner:  # race
                pass

    return take


def test_deadlock():
    """deadlock"""
    a, b = threading.Lock(), threading.RLock()
    in_turn(nest(a, b), nest(b, a))


def test_deadlock_of_three():
    """deadlock"""
    a, b, c = (threading.Lock() for _ in range(3))
    in_turn(nest(a, b), nest(b, c), nest(c, a))


class Case(unittest.TestCase):
    def test_unittest(self):
        """lost-update"""
        across(passing(threading.Lock()))

"""Reads whose value is written back."""

import array
import collections
import dataclasses
import datetime
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from running import in_turn

import racecheck

visits = 0


class Slotted:
    __slots__ = ("count",)
    made = 0

    def __init__(self):
        self.count = 0


class Gauge:
    def __init__(self):
        self._level = 0
        self._lock = threading.Lock()

    def get(self):
        return self._level  # race

    def set(self, level):
        self._level = level  # race

    def set_locked(self, level):
        with self._lock:
            self._level = level  # race

    def raise_by_one(self):
        self._level = self.get() + 1  # race


class Audited:
    def __setattr__(self, name, value):
        super().__setattr__(name, value)  # race


def twice(job):
    in_turn(job, job)


def test_slot():
    box = Slotted()

    def bump():
        box.count += 1  # race

    twice(bump)


def test_class_attribute_through_type():
    def bump():
        type(Slotted()).made += 1  # race

    twice(bump)


def test_module_attribute_against_global(both_orders):
    def from_outside():
        sys.modules[__name__].visits += 1  # race

    def from_inside():
        global visits
        visits += 1  # race

    both_orders(from_outside, from_inside)


def test_getattr_and_setattr():
    stats = SimpleNamespace(hits=0)

    def bump(name="hits"):
        setattr(stats, name, getattr(stats, name) + 1)  # race

    twice(bump)


def test_instance_dict(both_orders):
    stats = SimpleNamespace(hits=0)

    def by_name():
        stats.__dict__["hits"] += 1  # race

    def by_vars():
        vars(stats)["hits"] += 1  # race

    both_orders(by_name, by_vars)


def test_update_against_reset(both_orders):
    stats = SimpleNamespace(hits=0)

    def bump():
        stats.hits += 1  # race
        stats.hits = 7

    def reset():
        stats.hits = 0  # race

    both_orders(bump, reset)


def test_getter_and_setter():
    gauge = Gauge()
    twice(lambda: gauge.set(gauge.get() + 1))


def test_getter_and_direct_write():
    twice(Gauge().raise_by_one)


def test_unlocked_getter_and_locked_setter():
    gauge = Gauge()
    twice(lambda: gauge.set_locked(gauge.get() + 1))


def test_read_outside_the_lock():
    stats, lock = SimpleNamespace(hits=0), threading.Lock()

    def bump():
        hits = stats.hits  # race
        with lock:
            stats.hits = hits + 1  # race

    twice(bump)


def test_write_after_the_lock():
    stats, lock = SimpleNamespace(hits=0), threading.Lock()

    def bump():
        with lock:
            hits = stats.hits  # race
        stats.hits = hits + 1  # race

    twice(bump)


def test_custom_setattr():
    record = Audited()
    record.size = 0

    def grow():
        record.size += 1  # race

    twice(grow)


def test_running_maximum():
    stats = SimpleNamespace(peak=0)

    def note():
        stats.peak = max(stats.peak, 5)  # race

    twice(note)


def test_toggle():
    switch = SimpleNamespace(on=False)

    def toggle():
        switch.on = not switch.on  # race

    twice(toggle)


def test_swap():
    pair = [1, 2]

    def swap():
        pair[0], pair[1] = pair[1], pair[0]  # race

    twice(swap)


def test_take_and_replace():
    buffer = SimpleNamespace(head=SimpleNamespace(next=SimpleNamespace(next=None)))

    def pop():
        node = buffer.head  # race
        buffer.head = node.next  # race

    twice(pop)


def test_copy_changed_and_stored():
    registry = SimpleNamespace(routes={})

    def add():
        routes = dict(registry.routes)  # race
        routes[threading.get_ident()] = 1
        registry.routes = routes  # race

    twice(add)


def test_save_and_restore():
    settings = SimpleNamespace(mode="fast")

    def borrow():
        saved = settings.mode  # race
        settings.mode = "slow"  # race
        settings.mode = saved  # race

    twice(borrow)


def test_tuple_key():
    grid = {(1, "a"): 0}

    def bump():
        grid[tuple([1, "a"])] += 1  # race

    twice(bump)


def test_equal_keys_that_are_not_identical():
    @dataclasses.dataclass(frozen=True)
    class Day:
        date: datetime.date

    totals = {Day(datetime.date(2020, 1, 1)): 0}

    def bump():
        totals[Day(datetime.date(2020, 1, 1))] += 1  # race

    twice(bump)


def test_negative_index(both_orders):
    totals = [0, 0]

    def from_the_end():
        totals[-1] += 1  # race

    def from_the_start():
        totals[1] += 1  # race

    both_orders(from_the_end, from_the_start)


def test_bytearray():
    flags = bytearray(2)

    def set_bit():
        flags[0] |= 1  # race

    twice(set_bit)


def test_array():
    sums = array.array("d", [0])

    def add():
        sums[0] += 1  # race

    twice(add)


def test_counter_item():
    words = collections.Counter()

    def count():
        words["a"] += 1  # race

    twice(count)


def test_counter_update():
    words = collections.Counter()
    twice(lambda: words.update(["a"]))  # race


def test_user_dict():
    totals = collections.UserDict(a=0)

    def bump():
        totals["a"] += 1  # race

    twice(bump)


def test_update_against_clear(both_orders):
    totals = {"a": 0}

    def bump():
        totals["a"] = totals.get("a", 0) + 1  # race

    both_orders(bump, lambda: totals.clear())  # race


def test_two_permits_are_no_mutex():
    stats, permits = SimpleNamespace(hits=0), threading.Semaphore(2)

    def bump():
        with permits:
            stats.hits += 1  # race

    twice(bump)


def test_putting_does_not_order_producers():
    stats, done = SimpleNamespace(hits=0), queue.Queue()

    def bump():
        done.put("starting")
        stats.hits += 1  # race
        done.put("done")

    twice(bump)


def test_waiting_does_not_order_waiters():
    stats, ready = SimpleNamespace(hits=0), threading.Event()
    ready.set()

    def bump():
        ready.wait()
        stats.hits += 1  # race
        ready.wait()

    twice(bump)


def test_printing_does_not_order():
    stats = SimpleNamespace(hits=0)

    def bump():
        print("before", flush=True)
        stats.hits += 1  # race
        print("after", flush=True)

    twice(bump)


def test_between_two_barriers():
    stats, barrier = SimpleNamespace(hits=0), threading.Barrier(2)

    def bump():
        barrier.wait()
        stats.hits += 1  # race
        barrier.wait()

    worker = threading.Thread(target=bump)
    worker.start()
    bump()
    worker.join()


def test_between_submit_and_result():
    stats = SimpleNamespace(hits=0)

    def bump():
        stats.hits += 1  # race

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        future = pool.submit(bump)
        bump()
        future.result()


def test_changed_after_it_was_queued():
    orders, order = queue.SimpleQueue(), {"count": 0}

    def ship():
        orders.get()["count"] += 1  # race

    worker = threading.Thread(target=ship)
    worker.start()
    orders.put(order)
    order["count"] += 1  # race
    worker.join()


def test_join_that_timed_out():
    stats, finish = SimpleNamespace(hits=0), threading.Event()

    def bump():
        stats.hits += 1  # race
        finish.wait()

    worker = threading.Thread(target=bump)
    worker.start()
    worker.join(0.01)
    stats.hits += 1  # race
    finish.set()
    worker.join()


def test_writing_under_a_read_lock():
    stats, lock = SimpleNamespace(hits=0), racecheck.RWLock()

    def bump():
        with lock.read():
            stats.hits += 1  # race

    twice(bump)


def test_sync_map_orders_only_one_key():
    stats, seen = SimpleNamespace(hits=0), racecheck.SyncMap()

    def bump(key):
        seen.load(key)
        stats.hits += 1  # race
        seen.store(key, True)

    in_turn(lambda: bump(1), lambda: bump(2))


def test_thread_started_by_the_constructor():
    class Ticker:
        def __init__(self):
            self.ticks = 0
            self.thread = threading.Thread(target=self.tick)
            self.thread.start()
            self.ticks += 1  # race

        def tick(self):
            self.ticks += 1  # race

    Ticker().thread.join()

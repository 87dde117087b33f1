"""Races that cannot raise or lose anything."""

import collections
import contextlib
import threading
from types import SimpleNamespace

from running import in_turn


def twice(job):
    in_turn(job, job)


def test_fill_if_missing():
    groups = {}

    def add():
        if "a" not in groups:  # race
            groups["a"] = []  # race
        groups["a"].append(1)  # race

    twice(add)


def test_get_then_fill():
    cache = {}

    def look():
        value = cache.get("a")  # race
        if value is None:
            value = len("a")
        cache["a"] = value  # race

    twice(look)


def test_fill_on_key_error():
    cache = {}

    def look():
        try:
            return cache["a"]  # race
        except KeyError:
            cache["a"] = 1  # race
            return 1

    twice(look)


def test_fill_with_or():
    page = SimpleNamespace(title=None)

    def title():
        page.title = page.title or "home"  # race

    twice(title)


def test_double_checked_fill():
    holder, lock = SimpleNamespace(value=None), threading.Lock()

    def get():
        if holder.value is None:  # race
            with lock:
                if holder.value is None:
                    holder.value = [1]  # race
        return holder.value[0]  # race

    twice(get)


def test_double_checked_removal():
    cache, lock = {"a": 1}, threading.Lock()

    def evict():
        if "a" in cache:  # race
            with lock:
                cache.pop("a", None)  # race

    twice(evict)


def test_compare_and_swap():
    counter, lock = SimpleNamespace(value=0), threading.Lock()

    def bump():
        seen = counter.value  # race
        with lock:
            if counter.value == seen:
                counter.value = seen + 1  # race

    twice(bump)


def test_failure_is_expected():
    jobs = [1]

    def take():
        if jobs:  # race
            with contextlib.suppress(IndexError):
                jobs.pop()  # race

    twice(take)


def test_pop_with_a_default():
    cache = {"a": 1}

    def evict():
        if "a" in cache:  # race
            cache.pop("a", None)  # race

    twice(evict)


def test_single_consumer(both_orders):
    jobs = collections.deque([1])

    def drain():
        while jobs:  # race
            jobs.popleft()  # race

    both_orders(drain, lambda: jobs.append(2))  # race


def test_each_removes_its_own_key():
    sessions = {"a": 1, "b": 2}

    def leave(name):
        sessions.pop(name, None)  # race

    in_turn(lambda: leave("a"), lambda: leave("b"))


def test_each_removes_its_own_item():
    connections = [10, 20]

    def leave(number):
        if number in connections:  # race
            connections.remove(number)  # race

    in_turn(lambda: leave(10), lambda: leave(20))


def test_each_counts_under_its_own_new_key():
    totals = {}

    def count(name):
        totals[name] = totals.get(name, 0) + 1  # race

    in_turn(lambda: count("a"), lambda: count("b"))


def test_extending_in_place():
    log = SimpleNamespace(lines=[])

    def note():
        log.lines += ["a"]  # race

    twice(note)


def test_derived_from_another_field():
    view = SimpleNamespace(width=2, area=0)

    def measure():
        view.area = view.width * view.width  # race

    twice(measure)


def test_read_and_unrelated_write():
    class Status:
        text = "idle"

        def get(self):
            return self.text  # race

        def set(self, text):
            self.text = text  # race

    status = Status()

    def report():
        len(status.get())
        status.set("done")

    twice(report)


def test_atomic_snapshots(both_orders):
    values = {"a": 1}
    both_orders(
        lambda: (list(values.items()), sorted(values), sum(values.values()), [*values]),  # race
        lambda: values.update(b=2),  # race
    )


def test_values_replaced_during_a_loop(both_orders):
    values = [1, 2]

    def replace():
        values[0] = 3  # race

    both_orders(lambda: [each for each in values], replace)  # race


def test_reference_kept_before_the_check(both_orders):
    client = SimpleNamespace(socket=[])

    def send():
        socket = client.socket  # race
        if socket is not None:
            socket.copy()

    def close():
        client.socket = None  # race

    both_orders(send, close)


def test_class_attribute_read_through_an_instance(both_orders):
    class Job:
        paused = False

    def pause():
        Job.paused = True  # race

    both_orders(lambda: Job().paused, pause)  # race


def test_variable_rebound_after_the_start():
    stop = False

    def look():
        return stop  # race

    worker = threading.Thread(target=look)
    worker.start()
    stop = True  # race
    worker.join()


def test_object_handed_over_in_a_deque():
    mailbox = collections.deque()

    def send():
        parcel = SimpleNamespace(stamps=0)
        parcel.stamps += 1
        mailbox.append(parcel)  # race

    def receive():
        parcel = mailbox.popleft()  # race
        parcel.stamps += 1

    in_turn(send, receive)


def test_opposite_lock_orders():
    first, second = threading.Lock(), threading.RLock()

    def forwards():
        with first, second:  # race
            pass

    def backwards():
        with second, first:  # race
            pass

    in_turn(forwards, backwards)


def test_ring_of_three_locks():
    locks = [threading.Lock() for _ in range(3)]

    def dine(seat):
        with locks[seat], locks[(seat + 1) % 3]:  # race
            pass

    in_turn(*(lambda seat=seat: dine(seat) for seat in range(3)))

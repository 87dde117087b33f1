"""Sharing that something orders, and accesses that only look shared."""

import _thread
import asyncio
import collections
import concurrent.futures
import contextvars
import functools
import gc
import multiprocessing
import os
import queue
import select
import socket
import sys
import threading
import time
import weakref
from types import SimpleNamespace

import pytest
from running import in_turn

from racecheck import Atomic, RWLock, SyncMap, watch


def hand_over(signal, wait):
    """Both threads update one total, with nothing between them but the signal."""
    stats = SimpleNamespace(total=0)

    def first():
        stats.total += 1
        signal()

    def second():
        wait()
        stats.total += 1

    threads = [threading.Thread(target=job) for job in (second, first)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert stats.total == 2


def until(condition):
    def wait():
        while not condition():
            time.sleep(0.001)

    return wait


def test_polling_an_event():
    event = threading.Event()
    hand_over(event.set, until(event.is_set))


def test_polling_for_a_cleared_event():
    event = threading.Event()
    event.set()
    hand_over(event.clear, until(lambda: not event.is_set()))


def test_polling_a_lock():
    lock = threading.Lock()
    lock.acquire()
    hand_over(lock.release, until(lambda: not lock.locked()))


@pytest.mark.parametrize(
    "kind",
    [queue.Queue, queue.LifoQueue, queue.PriorityQueue, queue.SimpleQueue, multiprocessing.SimpleQueue],
)
def test_queues(kind):
    items = kind()
    hand_over(lambda: items.put(None), items.get)


@pytest.mark.parametrize("kind", [queue.Queue, queue.SimpleQueue])
def test_polling_a_queue(kind):
    items = kind()
    hand_over(lambda: items.put(item=None), until(lambda: not items.empty()))


def test_room_in_a_bounded_queue():
    items = queue.Queue(1)
    items.put(1)
    hand_over(items.get, lambda: items.put(2))


def test_releasing_several_permits():
    permits = threading.Semaphore(0)
    hand_over(lambda: permits.release(n=2), permits.acquire)


def test_semaphore_as_a_mutex():
    stats, mutex = SimpleNamespace(total=0), threading.BoundedSemaphore(1)

    def bump():
        for _ in range(100):
            with mutex:
                stats.total += 1

    in_turn(bump, bump, bump)


def test_multiprocessing_lock():
    lock = multiprocessing.Lock()
    lock.acquire()
    hand_over(lock.release, lock.acquire)


def test_barrier_action():
    stats = SimpleNamespace(total=0)

    def action():
        stats.total += 1

    barrier = threading.Barrier(2, action)

    def take_part():
        for round_number in range(3):
            barrier.wait()
            assert stats.total == round_number + 1

    worker = threading.Thread(target=take_part)
    worker.start()
    take_part()
    worker.join()


def test_bare_future():
    future = concurrent.futures.Future()
    hand_over(lambda: future.set_result(1), until(future.done))


def test_as_completed():
    def build():
        record = SimpleNamespace(size=0)
        record.size += 1
        return record

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        for future in concurrent.futures.as_completed([pool.submit(build) for _ in range(6)]):
            future.result().size += 1


def test_pipe():
    reading, writing = os.pipe()
    with open(reading, "rb") as source, open(writing, "wb", buffering=0) as sink:
        hand_over(lambda: sink.write(b"a\n"), source.readline)
        hand_over(lambda: os.write(writing, b"a"), lambda: select.select([reading], [], []))
        os.read(reading, 1)
        hand_over(sink.close, source.read)


def test_tcp():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as client:
        accepted = []
        hand_over(lambda: client.connect(server.getsockname()), lambda: accepted.append(server.accept()[0]))
        with accepted[0] as peer, peer.makefile("rb") as lines:
            hand_over(lambda: client.sendall(b"a\n"), lines.readline)
            hand_over(lambda: peer.send(b"a"), lambda: client.recv(1))
            hand_over(client.close, lambda: peer.recv(1))


def test_run_coroutine_threadsafe():
    stats, loop = SimpleNamespace(total=0), asyncio.new_event_loop()

    async def bump():
        stats.total += 1

    runner = threading.Thread(target=loop.run_forever)
    runner.start()
    for _ in range(3):
        stats.total += 1
        asyncio.run_coroutine_threadsafe(bump(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    runner.join()
    loop.close()


def test_low_level_thread():
    stats, done = SimpleNamespace(total=0), _thread.allocate_lock()

    def bump():
        stats.total += 1
        done.release()

    done.acquire()
    stats.total += 1
    _thread.start_new_thread(bump, ())
    with done:
        stats.total += 1


def test_atomic():
    flag = Atomic(False)
    hand_over(lambda: flag.store(True), until(flag.load))
    hand_over(lambda: flag.swap(False), until(lambda: flag.compare_and_swap(False, True)))


def test_sync_map():
    values = SyncMap()
    hand_over(lambda: values.store("a", 1), until(lambda: values.load("a")))
    hand_over(lambda: values.delete("a"), until(lambda: not values.load("a")))
    hand_over(lambda: values.load_or_store("b", 1), until(values.items))


def test_read_write_lock_on_a_watched_dict():
    values, lock = watch({}), RWLock()

    def write():
        with lock.write():
            values["a"] = values.get("a", 0) + 1

    def read():
        with lock.read():
            return [each for each in values]

    in_turn(read, write, read, read, write)


def test_elements_of_a_watched_list():
    slots = watch([0, 0])

    def fill(index):
        slots[index] += 1

    in_turn(lambda: fill(0), lambda: fill(1))


def test_removal_that_ends_a_watched_loop():
    names = watch(["a", "b"])
    for name in names:
        names.remove(name)
        break


def test_property_with_its_own_lock():
    class Level:
        def __init__(self):
            self._lock, self._value = threading.Lock(), 0

        @property
        def value(self):
            with self._lock:
                return self._value

        @value.setter
        def value(self, value):
            with self._lock:
                self._value = value

    level = Level()

    def write():
        level.value = 1

    in_turn(write, lambda: level.value, write)


def test_dict_subclass_with_its_own_lock():
    lock = threading.RLock()

    class Locked(dict):
        def __setitem__(self, key, value):
            with lock:
                super().__setitem__(key, value)

        def __len__(self):
            with lock:
                return super().__len__()

        def __contains__(self, key):
            with lock:
                return super().__contains__(key)

    values = Locked()

    def write():
        values["a"] = 1

    in_turn(write, lambda: (len(values), "a" in values, not values), write)


def test_published_by_a_cache_written_in_c():
    class Table:
        def __init__(self):
            self.rows = []
            self.rows.append(1)

    table = functools.cache(Table)
    in_turn(*[lambda: [row for row in table().rows]] * 2)


def test_finalizer_in_the_last_thread():
    class Handle:
        def __init__(self):
            self.uses = 0

        def use(self):
            self.uses += 1

        def __del__(self):
            self.uses += 1

    handles = [Handle()]
    kept = [handles[0]]
    in_turn(lambda: handles.pop().use(), lambda: kept.clear())
    gc.collect()


def test_context_variables():
    current = contextvars.ContextVar("current")

    def handle():
        current.set(SimpleNamespace(depth=0))
        current.get().depth += 1

    in_turn(handle, handle)


def test_keys_iterated_while_a_value_changes(both_orders):
    values = {"a": 1, "b": 2}

    def replace():
        values["a"] = 3

    both_orders(lambda: ([key for key in values], len(values), values["b"]), replace)


def test_instance_shadows_its_class(both_orders):
    class Job:
        retries = 0

    first, second = Job(), Job()

    def retry(job):
        job.retries += 1

    both_orders(lambda: retry(first), lambda: retry(second))


def test_short_lived_keys():
    class Token:
        pass

    def work():
        seen = SimpleNamespace(tokens={})
        for _ in range(50):
            token = Token()
            seen.tokens[token] = 1
            if token in seen.tokens:
                del seen.tokens[token]

    in_turn(work, work)


def test_reading_library_containers():
    kept = SimpleNamespace
    shared = [
        weakref.WeakSet([kept]),
        weakref.WeakKeyDictionary({kept: 1}),
        collections.ChainMap({1: 2}),
        collections.Counter("a"),
    ]

    def read():
        return [(len(each), [item for item in each], 1 in each) for each in shared]

    in_turn(read, read)


def test_opposite_orders_under_an_outer_lock():
    outer, first, second = threading.Lock(), threading.Lock(), threading.Lock()

    def take(*locks):
        with outer, locks[0], locks[1]:
            pass

    in_turn(lambda: take(first, second), lambda: take(second, first))


def test_opposite_order_that_backs_off():
    first, second = threading.Lock(), threading.Lock()

    def forwards():
        with first, second:
            pass

    def backwards():
        with second:
            if first.acquire(blocking=False):
                first.release()

    in_turn(forwards, backwards)


def test_the_lock_of_an_instrumented_tracer():
    calls, lock = {"count": 0}, threading.Lock()

    def trace(*_):
        with lock:
            calls["count"] += 1

    def work():
        sys.settrace(trace)
        (lambda: None)()
        sys.settrace(None)

    threads = [threading.Thread(target=work) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert calls == {"count": 2}

"""In each test, something besides the order of critical sections keeps the two updates apart."""

import queue
import threading
import time
from concurrent.futures import Future
from types import SimpleNamespace

from timing import in_turn


def when(announce, has_happened):
    """The second update runs only if it has seen, under the lock, what follows the first."""
    lock, state = threading.Lock(), SimpleNamespace(total=0)

    def first():
        state.total += 1
        with lock:
            announce()

    def second():
        with lock:
            happened = has_happened()
        if happened:
            state.total += 1

    in_turn(first, second)


def test_flag():
    job = SimpleNamespace(ready=False)
    when(lambda: setattr(job, "ready", True), lambda: job.ready)


def test_counter():
    job = SimpleNamespace(count=0)

    def count():
        job.count += 1

    when(count, lambda: job.count)


def test_ticket():
    tickets = 0

    def draw():
        nonlocal tickets
        tickets += 1
        return tickets == 2

    when(draw, draw)


def test_list():
    box = []
    when(lambda: box.append(1), lambda: box and box.pop())


def test_emptied_list():
    box = [1]
    when(lambda: box.clear(), lambda: not box)


def test_removed_key():
    busy = {"k": 1}
    when(lambda: busy.pop("k"), lambda: "k" not in busy)


def test_changed_value():
    done = {"k": False}
    when(lambda: done.update(k=True), lambda: all(done.values()))


def test_first_to_claim():
    owners = {}
    when(lambda: owners.setdefault("k", 1), lambda: owners.setdefault("k", 2) == 1)


def test_set():
    done = set()
    when(lambda: done.add(1), lambda: len(done))


def test_event():
    done = threading.Event()
    when(done.set, done.is_set)


def test_queue():
    box = queue.Queue()
    when(lambda: box.put(1), lambda: not box.empty())


def test_semaphore():
    permits = threading.Semaphore(0)
    when(permits.release, lambda: permits.acquire(blocking=False))


def test_future():
    future = Future()
    when(lambda: future.set_result(1), future.done)


def test_lock_as_a_token():
    token = threading.Lock()

    def is_taken():
        return not token.acquire(blocking=False)

    when(is_taken, is_taken)


def test_lock_as_a_signal():
    gate = threading.Lock()
    gate.acquire()

    def is_open():
        return gate.acquire(blocking=False)

    when(gate.release, is_open)


def test_bare_notify():
    condition, state = threading.Condition(), SimpleNamespace(total=0)

    def wait():
        with condition:
            woken = condition.wait(1)
        if woken:
            state.total += 1

    def notify():
        state.total += 1
        with condition:
            condition.notify()

    in_turn(wait, notify)


def test_flag_set_earlier_in_the_same_section():
    lock, job = threading.Lock(), SimpleNamespace(total=0, ready=False)

    def first():
        with lock:
            job.ready = True
            job.total += 1

    def second():
        with lock:
            ready = job.ready
        if ready:
            job.total += 1

    in_turn(first, second)


def test_swapping_would_change_a_read():
    lock, job = threading.Lock(), SimpleNamespace(total=0, closed=False)

    def work():
        with lock:
            if not job.closed:
                job.total += 1

    def close():
        with lock:
            job.closed = True
        job.total += 1

    in_turn(work, close)


def test_thread_started_inside_the_section():
    lock, job = threading.Lock(), SimpleNamespace(total=0)

    def later():
        with lock:
            pass
        job.total += 1

    with lock:
        thread = threading.Thread(target=later)
        thread.start()
        job.total += 1
    thread.join()


def test_polling():
    lock, job = threading.Lock(), SimpleNamespace(total=0, stage=0)

    def stage(number):
        while True:
            with lock:
                if job.stage == number:
                    break
            time.sleep(0.001)
        job.total += 1
        with lock:
            job.stage += 1

    in_turn(lambda: stage(2), lambda: stage(1), lambda: stage(0), pause=0.01)


def test_cycle_under_an_outer_lock():
    outer, a, b = (threading.Lock() for _ in range(3))

    def forth():
        with outer, a, b:
            pass

    def back():
        with outer, b, a:
            pass

    in_turn(forth, back)

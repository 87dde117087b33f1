"""A worker sees a non-empty queue, loses the last item, and blocks in get()."""

import queue
import threading


def resize_all(pending, finished):
    while not pending.empty():
        name = pending.get()
        finished.put(f"small-{name}")


def test_empty_then_blocking_get():
    pending, finished = queue.Queue(), queue.Queue()
    for name in ("a.png", "b.png", "c.png"):
        pending.put(name)
    workers = [threading.Thread(target=resize_all, args=(pending, finished)) for _ in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert finished.qsize() == 3

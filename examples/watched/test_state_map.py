"""Parallel workers write different keys of one state map. Go would crash, so a watched map fails."""

import threading

from racecheck import RWLock, watch


@watch
class FaultyState:
    def __init__(self):
        self.storage = {}

    def write(self, key, value):
        self.storage[key] = value


class RepairedState(FaultyState):
    def __init__(self):
        super().__init__()
        self.lock = RWLock()

    def write(self, key, value):
        with self.lock.write():
            self.storage[key] = value


def filter_in_parallel(state):
    workers = [threading.Thread(target=state.write, args=(node, "fits")) for node in ("node-1", "node-2")]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert state.storage == {"node-1": "fits", "node-2": "fits"}


def test_faulty():
    filter_in_parallel(FaultyState())


def test_repaired():
    filter_in_parallel(RepairedState())

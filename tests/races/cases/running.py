"""Runs jobs one after another in threads that nothing orders, so that no case depends on luck."""

import threading
import time

import pytest


def in_turn(*jobs):
    threads = [threading.Thread(target=job) for job in jobs]
    for thread in threads:
        thread.start()
        # `is_alive` and `join` would order the next job after this one.
        while thread in list(threading._active.values()):
            time.sleep(0.0005)
    for thread in threads:
        thread.join()


@pytest.fixture(params=["forwards", "backwards"])
def both_orders(request):
    """A race's class must not depend on which thread ran first."""
    return lambda *jobs: in_turn(*(jobs if request.param == "forwards" else reversed(jobs)))

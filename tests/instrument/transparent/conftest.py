import threading

import pytest


@pytest.fixture(autouse=True)
def bystander():
    """A second thread keeps every hook at work."""
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    yield
    done.set()
    thread.join()

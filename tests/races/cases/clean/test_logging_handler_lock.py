"""A handler's emit() relies on the lock that logging takes around it."""

import logging
import threading


class CountingHandler(logging.Handler):
    def __init__(self):
        super().__init__()
        self.by_level = {}

    def emit(self, record):
        self.by_level[record.levelname] = self.by_level.get(record.levelname, 0) + 1


def test_logging_handler_lock():
    handler = CountingHandler()
    logger = logging.Logger("orders")
    logger.addHandler(handler)
    workers = [threading.Thread(target=logger.warning, args=("order %d is late", n)) for n in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    handler.close()
    assert handler.by_level == {"WARNING": 3}

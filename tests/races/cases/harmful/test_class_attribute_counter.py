"""Constructors running in different threads count instances on the class."""

import threading


class Connection:
    opened = 0

    def __init__(self, host):
        self.host = host
        Connection.opened += 1  # race


def test_class_attribute_counter():
    before = Connection.opened
    dialers = [
        threading.Thread(target=Connection, args=(host,)) for host in ("primary", "replica", "archive")
    ]
    for dialer in dialers:
        dialer.start()
    for dialer in dialers:
        dialer.join()
    assert Connection.opened - before == 3

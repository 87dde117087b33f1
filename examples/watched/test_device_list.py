"""A list of ignored devices is rebuilt in place while another thread looks through it."""

import threading

from racecheck import Atomic, watch


class FaultyDevices:
    def __init__(self):
        self.ignored = watch(["gpu-memory"], "ignored devices")

    def rebuild(self, names):
        self.ignored.clear()
        self.ignored.extend(names)

    def ignores(self, name):
        return name in self.ignored


class RepairedDevices:
    """A new list is built aside and published whole."""

    def __init__(self):
        self.ignored = Atomic(watch(["gpu-memory"], "ignored devices"))

    def rebuild(self, names):
        devices = watch([], "ignored devices")
        devices.extend(names)
        self.ignored.store(devices)

    def ignores(self, name):
        return name in self.ignored.load()


def read_while_rebuilding(devices):
    informer = threading.Thread(target=devices.rebuild, args=(["gpu-memory", "gpu-cores"],))
    informer.start()
    assert not devices.ignores("cpu")
    informer.join()


def test_faulty():
    read_while_rebuilding(FaultyDevices())


def test_repaired():
    read_while_rebuilding(RepairedDevices())

"""Races that come close to an error, and are none."""

import threading
from types import SimpleNamespace

import pytest
from running import in_turn


class Pool:
    def __init__(self):
        self.size, self.lock = 0, threading.Lock()

    def grow(self):
        before = self.size  # race
        with self.lock:
            self.size += 1  # race
        return before


def test_an_unlocked_look_before_a_locked_update():
    pool = Pool()
    in_turn(pool.grow, pool.grow)


def test_a_list_that_a_flag_hands_over():
    channel = SimpleNamespace(buffers=["first"], idle=False)

    def flush():
        assert channel.buffers[0]
        if len(channel.buffers) > 1:
            channel.buffers.pop(0)

    def serve():
        channel.buffers.append("second")
        flush()
        channel.idle = True  # race

    in_turn(serve, lambda: channel.idle and flush())  # race


class Store:
    FRESH = "fresh"

    def __init__(self):
        self.value = None

    def get(self):
        return self.value  # race

    def set(self, value):
        self.value = value  # race

    def build(self):
        return object()

    def reset(self):
        self.set(self.FRESH)

    def fill(self):
        value = self.get()
        if value is None:
            value = self.build()
            self.set(value)
        return value


@pytest.mark.parametrize("method", [Store.reset, Store.fill])
def test_a_setter_is_given_what_no_getter_returned(method):
    store = Store()
    in_turn(*[lambda: (store.get(), method(store))] * 2)

"""Races that come close to an error, and are none."""

import threading
from types import SimpleNamespace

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

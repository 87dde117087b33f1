"""Tests that a racing write can invalidate, so that what they guard raises or takes the wrong thing."""

import collections
import heapq
import threading
from types import SimpleNamespace

from running import in_turn


class Stack:
    def __init__(self):
        self._items = [1]

    def is_empty(self):
        return not self._items  # race

    def pop(self):
        return self._items.pop()  # race


def twice(job):
    in_turn(job, job)


def test_length_then_pop():
    jobs = collections.deque([1])

    def take():
        if len(jobs) > 0:  # race
            jobs.popleft()  # race

    twice(take)


def test_drain_loop():
    jobs = [1, 2]

    def drain():
        while jobs:  # race
            jobs.pop()  # race

    twice(drain)


def test_heap():
    heap = [1]

    def take():
        if heap:  # race
            heapq.heappop(heap)  # race

    twice(take)


def test_lookup_against_removal(both_orders):
    cache = {"a": 1}

    def look():
        return cache["a"] if "a" in cache else None  # race

    both_orders(look, lambda: cache.pop("a", None))  # race


def test_lookup_against_clear(both_orders):
    cache = {"a": 1}

    def look():
        return "a" in cache and cache["a"]  # race

    both_orders(look, lambda: cache.clear())  # race


def test_removal_is_not_hidden_by_an_insert(both_orders):
    cache = {"a": 1}

    def look():
        if "a" in cache:  # race
            return cache["a"]  # race
        return None

    def refresh():
        del cache["a"]  # race
        cache["a"] = 2

    both_orders(look, refresh)


def test_result_kept_in_a_variable():
    members = {"a"}

    def leave():
        present = "a" in members  # race
        if present:
            members.remove("a")  # race

    twice(leave)


def test_checked_under_the_lock_and_done_outside():
    cache, lock = {"a": 1}, threading.Lock()

    def evict():
        with lock:
            present = "a" in cache  # race
        if present:
            del cache["a"]  # race

    twice(evict)


def test_checked_outside_and_done_under_the_lock():
    cache, lock = {"a": 1}, threading.Lock()

    def evict():
        if "a" in cache:  # race
            with lock:
                del cache["a"]  # race

    twice(evict)


def test_none_check_then_use(both_orders):
    client = SimpleNamespace(socket=[])

    def send():
        if client.socket is not None:  # race
            client.socket.copy()  # race

    def close():
        client.socket = None  # race

    both_orders(send, close)


def test_callback_cleared(both_orders):
    button = SimpleNamespace(on_click=int)

    def click():
        if button.on_click:  # race
            button.on_click()  # race

    def detach():
        button.on_click = None  # race

    both_orders(click, detach)


def test_hasattr_then_delete():
    page = SimpleNamespace(cached=1)

    def invalidate():
        if hasattr(page, "cached"):  # race
            del page.cached  # race

    twice(invalidate)


def test_index_then_delete(both_orders):
    names = ["a", "b"]

    def drop():
        del names[names.index("b")]  # race

    both_orders(drop, lambda: names.insert(0, "c"))  # race


def test_peek_then_pop(both_orders):
    timers = [5, 9]

    def fire():
        if timers[0] < 10:  # race
            heapq.heappop(timers)  # race

    both_orders(fire, lambda: heapq.heappush(timers, 1))  # race


def test_indexing_up_to_the_length(both_orders):
    rows = [1, 2]

    def total():
        return sum(rows[index] for index in range(len(rows)))  # race

    both_orders(total, lambda: rows.pop())  # race


def test_keys_copied_then_used(both_orders):
    sessions = {"a": 1}

    def total():
        return [sessions[key] for key in list(sessions)]  # race

    both_orders(total, lambda: sessions.pop("a"))  # race


def test_eviction_when_full():
    cache = collections.OrderedDict(a=1, b=2)

    def trim():
        if len(cache) > 1:  # race
            cache.popitem(last=False)  # race

    twice(trim)


def test_through_methods():
    stack = Stack()

    def take():
        if not stack.is_empty():
            stack.pop()

    twice(take)


def test_user_dict():
    cache = collections.UserDict(a=1)

    def evict():
        if "a" in cache:  # race
            del cache["a"]  # race

    twice(evict)


def test_mapping_mixin():
    cache = collections.UserDict(a=1)
    twice(lambda: cache.pop("a", None))  # race

"""Harmless neighbours of the cases in `harmful/test_through_helpers.py`."""

import threading
from types import SimpleNamespace

from running import in_turn

STATUS = {"phase": "new"}


def get_phase():
    return STATUS["phase"]  # race


def set_phase(phase):
    STATUS["phase"] = phase  # race


def last_phase():
    return "done"


class Registry:
    def __init__(self):
        self.items = {"a": 1}
        self.lock = threading.Lock()

    def has(self, key):
        return key in self.items  # race

    def drop(self, key):
        del self.items[key]  # race

    def forget(self, key):
        self.items.pop(key, None)  # race


def test_helper_is_checked_again_under_a_lock():
    registry = Registry()

    def discard():
        if registry.has("a"):
            with registry.lock:
                if "a" in registry.items:
                    registry.drop("a")

    in_turn(discard, discard)


def test_helper_repeats_the_test_under_a_lock():
    registry = Registry()

    def discard():
        if "a" in registry.items:  # race
            with registry.lock:
                if registry.has("a"):
                    registry.drop("a")

    in_turn(discard, discard)


def test_guarded_helper_cannot_raise():
    registry = Registry()

    def discard():
        if registry.has("a"):
            registry.forget("a")

    in_turn(discard, discard)


def test_comparison_does_not_decide_the_update(both_orders):
    progress = SimpleNamespace(done=0)

    def step(is_leader):
        if progress.done > 100:  # race
            print("nearly there")
        if is_leader:
            progress.done += 1  # race

    both_orders(lambda: step(True), lambda: step(False))


def test_setter_is_given_an_unrelated_result():
    def finish():
        print(get_phase())
        set_phase(last_phase())

    in_turn(finish, finish)


def test_published_by_keyword(both_orders):
    status = {"phase": "new"}
    both_orders(lambda: status.update(phase="done"), lambda: status["phase"])  # race


def test_only_consumer_removes_the_head(both_orders):
    jobs = [1]
    both_orders(lambda: jobs.remove(jobs[0]), lambda: jobs.append(2))  # race


def test_cleared_without_a_copy(both_orders):
    recent = [1]
    both_orders(lambda: recent.clear(), lambda: recent.append(2))  # race

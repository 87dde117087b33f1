"""A long test hides the calls of uninstrumented code that do not race, and its verdicts stay."""

import bisect
import copy
import heapq
import itertools
import json
import operator
import random
import threading
from collections import deque
from functools import partial

import pytest

import racecheck
from racecheck.explorer.runtime import accesses
from racecheck.explorer.runtime.strategy import NEVER
from racecheck.explorer.strategies.auto import Portfolio
from racecheck.primitives.base import pause, resume
from support.exploring import failure_of, passes, run_all

OLDER = []


class Box:
    def __init__(self):
        self.lock, self.value = threading.Lock(), 0
        self.items, self.recent = [5], deque([1], maxlen=3)
        self.table = {"items": self.items}
        self.cursor = iter((1, 2, 3, 4, 5, 6))


def add(box, number):
    box.value = 2 * box.value + number


HIDDEN_USES = [
    add,
    lambda box, number: box.value,
    lambda box, number: len(box.items),
    lambda box, number: box.recent.append(number),
    lambda box, number: heapq.heappush(box.items, number),
    lambda box, number: bisect.insort(box.items, 7 - number),
    lambda box, number: len(operator.iconcat(box.items, (number,))),
    lambda box, number: operator.setitem(box.table, "last", number),
    lambda box, number: operator.countOf(box.items, 0),
    lambda box, number: sum(box.recent),
    lambda box, number: str(box.table),
    lambda box, number: list(map(box.items.append, (number,))),
    lambda box, number: max(box.recent, key=box.items.count),
    lambda box, number: partial(heapq.heappush, box.items)(number),
    lambda box, number: json.dumps(box.table),
    lambda box, number: copy.copy(box.items),
]
USES = [
    *HIDDEN_USES,
    lambda box, number: max((box,), key=operator.attrgetter("value")).value,
    lambda box, number: operator.setitem(vars(box), "value", 9 + number),
    lambda box, number: list(itertools.islice(box.cursor, 1)),
]


def search(seed):
    """Whether it was exhaustive, and the outcomes. Some uses hold a lock, and some are of a private box."""
    draw, reached = random.Random(seed), set()
    places = ("locked", "locked", "unlocked", "private")
    plans = [[(draw.choice(USES), draw.choice(places)) for _ in range(size)] for size in (3, 2, 1)]

    def run(box, number, seen):
        for use, place in plans[number]:
            if place == "locked":
                with box.lock:
                    seen.append(use(box, number))
            else:
                seen.append(use(Box() if place == "private" else box, number))

    def program():
        box, seen = Box(), ([], [], [])
        run_all(*(partial(run, box, number, each) for number, each in enumerate(seen)))
        outcome = repr((box.value, box.table, box.recent, seen))
        pause()  # so that it is not undone
        reached.add(outcome)
        resume()

    result = racecheck.explore(program, strategy="dpor", schedules=2000)
    assert not result.findings
    return result.exhaustive, reached if result.exhaustive else None


@pytest.mark.parametrize("seed", range(60))
def test_hiding_reaches_the_outcomes_of_every_step(seed, monkeypatch):
    monkeypatch.setattr(accesses, "LONG_TRACE", 1)
    hidden = search(seed)
    monkeypatch.setattr(accesses, "LONG_TRACE", NEVER)
    assert hidden == search(seed)


@pytest.fixture
def lengths(monkeypatch):
    """Those of the traces of a search that hides from the first step."""
    found, passed = [], Portfolio.passed
    monkeypatch.setattr(accesses, "LONG_TRACE", 1)
    monkeypatch.setattr(Portfolio, "passed", lambda *args: found.append(len(args[2].trace)) or passed(*args))
    return found


@pytest.mark.parametrize("use", HIDDEN_USES)
def test_a_use_of_a_private_object_takes_no_step(use, lengths):
    def work(number):
        box = Box()
        for _ in range(100):
            use(box, number)

    passes(lambda: run_all(partial(work, 0), partial(work, 1)), schedules=4)
    assert lengths[-1] < 20


@pytest.mark.parametrize("use", HIDDEN_USES)
def test_a_use_under_its_objects_lock_takes_only_the_steps_of_the_lock(use, lengths):
    def work(box, number):
        for _ in range(20):
            with box.lock:
                use(box, number)

    def program():
        box = Box()
        run_all(partial(work, box, 0), partial(work, box, 1))

    passes(program, schedules=30, strategy="pct")
    assert max(lengths[-20:]) < 2 * 2 * 20 + 20


def test_a_call_that_only_reads_shared_state_leaves_its_other_readers_hidden(lengths):
    def work(box):
        operator.countOf(box.items, 0)
        for _ in range(100):
            assert box.items[0] == 5

    def program():
        run_all(*[partial(work, Box())] * 2)

    assert passes(program).exhaustive
    assert lengths[-1] < 20


def test_what_a_call_writes_to_an_older_object_is_undone(lengths):
    def program():
        assert not OLDER
        box = Box()
        run_all(lambda: (heapq.heappush(OLDER, 1), add(box, 0)), partial(add, box, 1))

    assert passes(program).schedules > 2
    OLDER.clear()


def test_a_call_that_writes_after_calling_back_still_races(lengths):
    def program():
        items, begun, seen = [3], threading.Event(), []

        def look():
            begun.wait()
            seen.append(len(items))

        run_all(lambda: bisect.insort(items, 1, key=lambda item: begun.set() or item), look)
        assert seen == [2]

    assert failure_of(program).kind == "failing-schedule"


def test_a_spin_that_makes_a_hidden_call_is_a_livelock(lengths):
    def program():
        box = Box()

        def spin():
            while not operator.countOf(box.items, 0):
                pass

        run_all(spin)

    assert failure_of(program).kind == "livelock"

"""DPOR against a brute-force model of small programs that shares no code with it."""

import threading
import time
from functools import cache, partial
from queue import Empty, SimpleQueue
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from racecheck.explorer.session import Session
from racecheck.explorer.strategies.dpor import Dpor
from racecheck.explorer.trace.happens_before import Analysis
from racecheck.instrument.session import instrumenter
from support.exploring import run_all

names, locks = st.sampled_from("xy"), st.integers(0, 1)
plain = st.one_of(
    st.tuples(st.sampled_from(["read", "write", "write-if-zero", "insert", "pop", "has", "fill"]), names),
    st.tuples(st.sampled_from(["size", "keys", "append", "put", "get", "poll", "get-briefly"]), st.none()),
    st.just(("nap", None)),
)
statement = st.one_of(
    plain.map(lambda op: [op]),
    st.builds(lambda n, op: [("acquire", n), op, ("release", n)], locks, plain),
    locks.map(lambda n: [("acquire", n), ("acquire", 1 - n), ("release", 1 - n), ("release", n)]),
    st.builds(
        lambda how, n: [(how, n), ("release-if-taken", n)], st.sampled_from(["try", "try-briefly"]), locks
    ),
    st.sampled_from(["wait", "notify", "notify-all"]).map(
        lambda op: [("acquire", 0), (op, 0), ("release", 0)]
    ),
)
thread = st.lists(statement, min_size=1, max_size=2).map(
    lambda parts: tuple(op for part in parts for op in part)
)
programs = st.lists(thread, min_size=2, max_size=3).map(tuple)


def data_step(op, argument, me, cells, table, items):
    """What a step on plain data returns. The model and the real program both use it."""
    if op == "read":
        return getattr(cells, argument)
    if op == "write":
        return setattr(cells, argument, me + 1)
    if op == "insert":
        table[argument] = me
    elif op == "pop":
        return table.pop(argument, None)
    elif op == "has":
        return argument in table
    elif op == "fill":
        return table.setdefault(argument, me)
    elif op == "size":
        return len(table)
    elif op == "keys":
        return tuple(table)
    elif op == "append":
        items.append(me)
    return None


def brute_force(program):
    @cache
    def outcomes(counters, seen, cells, table, items, queue, held, waiting):
        found = set()
        for me, ops in enumerate(program):
            at, phase = counters[me]
            if at == len(ops):
                continue
            op, argument = ops[at]
            if op == "wait" and phase:
                op = "blocked" if me in waiting else "acquire"
            if op == "blocked" or (op == "acquire" and argument in held) or (op == "get" and not queue):
                continue
            space, mapping, sequence = SimpleNamespace(x=cells[0], y=cells[1]), dict(table), list(items)
            new_queue, new_held, new_waiting, counter, result = queue, held, waiting, (at + 1, 0), None
            if op in ("acquire", "try", "try-briefly"):
                result = None if op == "acquire" else argument not in held
                new_held = held | {argument}
            elif op == "release" or (op == "release-if-taken" and seen[me][-1]):
                new_held = held - {argument}
            elif op == "wait":
                new_held, new_waiting, counter = held - {0}, (*waiting, me), (at, 1)
            elif op in ("notify", "notify-all"):
                new_waiting = waiting[1:] if op == "notify" else ()
            elif op == "put":
                new_queue = (*queue, me)
            elif op in ("get", "poll", "get-briefly"):
                result, new_queue = (queue[0], queue[1:]) if queue else (None, queue)
            elif op == "write-if-zero" and not phase:
                counter = (at, 1) if getattr(space, argument) == 0 else counter
            else:
                result = data_step(op.removesuffix("-if-zero"), argument, me, space, mapping, sequence)
            mine = seen[me] if counter[1] else (*seen[me], result)
            found |= outcomes(
                (*counters[:me], counter, *counters[me + 1 :]),
                (*seen[:me], mine, *seen[me + 1 :]),
                (space.x, space.y),
                tuple(mapping.items()),
                tuple(sequence),
                new_queue,
                new_held,
                new_waiting,
            )
        return found or {(seen, cells, table, items)}

    return outcomes(((0, 0),) * len(program), ((),) * len(program), (0, 0), (), (), (), frozenset(), ())


class World:
    def __init__(self, program):
        self.cells, self.table, self.items = SimpleNamespace(x=0, y=0), {}, []
        self.queue, self.locks = SimpleQueue(), (threading.Lock(), threading.Lock())
        self.condition = threading.Condition(self.locks[0])
        self.seen = [[] for _ in program]

    def interpret(self, me, ops):
        seen = self.seen[me]
        for op, argument in ops:
            seen.append(self.perform(me, op, argument, seen))

    def perform(self, me, op, argument, seen):
        if op == "acquire":
            self.locks[argument].acquire()
        elif op in ("try", "try-briefly"):
            return self.locks[argument].acquire(timeout=0 if op == "try" else 0.01)
        elif op == "release" or (op == "release-if-taken" and seen[-1]):
            self.locks[argument].release()
        elif op in ("wait", "notify", "notify-all"):
            getattr(self.condition, op.replace("-", "_"))()
        elif op == "nap":
            time.sleep(0.01)
        elif op == "put":
            self.queue.put(me)
        elif op in ("get", "poll", "get-briefly"):
            try:
                return self.queue.get(op != "poll", 0.01 if op == "get-briefly" else None)
            except Empty:
                return None
        elif op != "write-if-zero" or getattr(self.cells, argument) == 0:
            return data_step(op.removesuffix("-if-zero"), argument, me, self.cells, self.table, self.items)
        return None

    def outcome(self):
        cells = (self.cells.x, self.cells.y)
        return tuple(map(tuple, self.seen)), cells, tuple(self.table.items()), tuple(self.items)


def exhaust(make_jobs, ignores_short_sleeps=True):
    """Yields what `make_jobs` built, after each schedule. A deadlock is just one more outcome."""
    instrumenter.include(exhaust)
    dpor = Dpor()
    dpor.ignores_short_sleeps = ignores_short_sleeps
    with Session(reset=False) as session:
        while not dpor.finished:
            state, jobs = make_jobs()
            schedule = session.run(partial(run_all, *jobs), dpor)
            assert not schedule.failure or schedule.failure.kind == "deadlock", schedule.failure.exception
            dpor.end(schedule)
            yield state
    assert dpor.complete


@settings(
    max_examples=120, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(programs)
def test_dpor_reaches_exactly_the_outcomes_of_brute_force(program):
    def make_jobs():
        world = World(program)
        return world, [partial(world.interpret, me, ops) for me, ops in enumerate(program)]

    assert {world.outcome() for world in exhaust(make_jobs)} == brute_force(program)


@settings(
    max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(programs)
def test_an_analysis_that_keeps_a_prefix_finds_what_a_new_one_does(program):
    class Compared(Analysis):
        def of(self, trace, causes, ran, shared):
            found = super().of(trace, causes, ran, shared)
            assert found == Analysis().of(trace, causes, ran)
            return found

    def make_jobs():
        world = World(program)
        return world, [partial(world.interpret, me, ops) for me, ops in enumerate(program)]

    with patch("racecheck.explorer.strategies.dpor.Analysis", Compared):
        assert list(exhaust(make_jobs))


def readers(count):
    shared = SimpleNamespace(value=0)
    return [partial(setattr_value, shared), *[lambda: shared.value] * count]


def setattr_value(shared):
    shared.value = 1


def increments(count):
    shared = SimpleNamespace(value=0)

    def bump():
        shared.value += 1

    return [bump] * count


def one_lock(count):
    lock = threading.Lock()

    def enter():
        with lock:
            pass

    return [enter] * count


def sleepers(count):
    order = []

    def wake():
        time.sleep(0.1)
        order.append(1)

    return [wake] * count


def last_zero(count):
    cells = [0] * (count + 1)

    def search():
        index = count
        while cells[index] != 0:
            index -= 1

    def extend(index):
        cells[index] = cells[index - 1] + 1

    return [search, *(partial(extend, index) for index in range(1, count + 1))]


def filesystem(count):
    busy, block_locks = [False] * 26, [threading.Lock() for _ in range(26)]

    def claim(block):
        while True:
            with block_locks[block]:
                if not busy[block]:
                    busy[block] = True
                    return
            block = (block + 1) % 26

    return [partial(claim, 2 * number % 26) for number in range(count)]


def indexer(count):
    slots, slot_locks = [0] * 128, [threading.Lock() for _ in range(128)]

    def insert(number):
        for value in range(11 + number, 55 + number, 11):
            slot = 7 * value % 128
            while True:
                with slot_locks[slot]:
                    if not slots[slot]:
                        slots[slot] = value
                        break
                slot = (slot + 1) % 128

    return [partial(insert, number) for number in range(count)]


@pytest.mark.parametrize(
    ("program", "size", "traces"),
    [
        (readers, 6, 64),
        (increments, 3, 36),
        (increments, 4, 576),
        (one_lock, 5, 120),
        (sleepers, 3, 6),
        (last_zero, 5, 64),
        (last_zero, 7, 320),
        (filesystem, 18, 32),
        (indexer, 13, 64),
    ],
)
def test_dpor_runs_one_schedule_for_each_published_trace(program, size, traces):
    assert sum(1 for _ in exhaust(lambda: (None, program(size)))) == traces


def timed_jobs(program):
    seen, never = [], threading.Event()

    def interpret(me, ops):
        for op, seconds in ops:
            if op == "sleep":
                time.sleep(seconds)
            elif op == "wait":
                never.wait(seconds)
            elif op == "time":
                before = time.monotonic()
                seen.append(me)
                seen.append((me, round(time.monotonic() - before, 2)))
            else:
                seen.append(me)

    return seen, [partial(interpret, me, ops) for me, ops in enumerate(program)]


timed = st.one_of(
    st.tuples(st.just("sleep"), st.sampled_from([0.1, 0.3, 0.6, 2])),
    st.tuples(st.sampled_from(["wait", "time", "write", "write"]), st.sampled_from([0.2, 1.05, 5])),
)


@settings(max_examples=6, derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(timed, min_size=1, max_size=3), min_size=2, max_size=2))
@example([[("sleep", 0.1), ("time", 0)], [("sleep", 0.3)]])
@example([[("sleep", 0.6), ("write", 0), ("sleep", 0.6)], [("sleep", 0.6)]])
@example([[("sleep", 0.3), ("write", 0), ("sleep", 0.3)], [("wait", 1.05)]])
def test_ignoring_the_order_of_short_sleeps_loses_no_outcome(program):
    program = [[*ops, ("write", 0)] for ops in program]
    quick, careful = ({*map(tuple, exhaust(partial(timed_jobs, program), each))} for each in (True, False))
    assert quick >= careful

"""The C core against vector clocks written in the most obvious way, on random traces."""

import re
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from racecheck.explorer.uninstrumented.footprints import Sort
from racecheck.findings.touches import Extent, Tag
from racecheck.instrument.operations import describe_operations
from racecheck.shadow import _core
from racecheck.shadow.effects import Effect, Hook, Mark

small = st.integers(0, 2)
ACCESSES = (
    ["read"] * 4 + ["write"] * 2 + ["get", "item", "in"] + ["set", "delete", "size", "loop", "copy", "clear"]
)
OTHERS = ["release"] * 4 + ["acquire"] * 4 + ["start", "start", "end", "join", "join"]
traces = st.lists(
    st.tuples(st.integers(0, 3), st.sampled_from(ACCESSES + OTHERS), small), min_size=10, max_size=70
)


class Box:
    pass


@dataclass
class ModelThread:
    real: object
    name: int
    clock: Counter = field(default_factory=Counter)
    # As `clock`, if reading a location also followed every earlier write of it.
    generous: Counter = field(default_factory=Counter)


@dataclass
class ModelAccess:
    thread: int
    time: int
    reads: set
    writes: set
    owner: object
    generous: Counter
    cleared_since: bool = False  # The `clear` was checked against it, and answers for it from then on.


class Run:
    """Plays a trace on the core and on the model. An access is known by its site's line."""

    def __init__(self, watched):
        self.watched = watched
        self.box, self.table, self.locks = Box(), {0: 0, 1: 1}, [Box() for _ in range(3)]
        self.box.a0 = self.box.a1 = self.box.a2 = 0
        if watched:
            _core.watch(self.box, "box", False)
            _core.watch(self.table, "table", False)
        self.live, self.ended, self.count = [ModelThread(_core.current_thread(), 0)], [], 1
        self.channels = [(Counter(), Counter()) for _ in self.locks]
        self.accesses, self.races, self.undisputed = [], set(), set()

    def step(self, who, action, number):
        thread = self.live[who % len(self.live)]
        thread.real.enter()
        thread.clock[thread.name] += 1
        thread.generous[thread.name] += 1
        if action in ACCESSES:
            self.note(thread, *self.perform(action, number))
        elif action == "release":
            _core.release(self.locks[number])
            self.channels[number] = (
                self.channels[number][0] | thread.clock,
                self.channels[number][1] | thread.generous,
            )
        elif action == "acquire":
            _core.acquire(self.locks[number])
            thread.clock |= self.channels[number][0]
            thread.generous |= self.channels[number][1]
        elif action == "start":
            self.live.append(
                ModelThread(_core.Thread(None), self.count, thread.clock.copy(), thread.generous.copy())
            )
            self.count += 1
        elif action == "end" and thread.name:
            thread.real.end()
            self.live.remove(thread)
            self.ended.append(thread)
        elif action == "join" and self.ended:
            other = self.ended[number % len(self.ended)]
            _core.join(other.real)
            thread.clock |= other.clock
            thread.generous |= other.generous

    def perform(self, action, number):
        """Returns the parts read, the parts written, and whose they are."""

        def site(hook, name=""):
            return _core.Site(hook, Tag.FILLS, name, "", "trace", len(self.accesses))

        name, table = f"a{number}", self.table
        present, every_key = number in table, {0, 1, 2}
        if action == "read":
            load = site(Hook.LOAD, name)
            getattr(load[Box()], name, None)  # A site takes its short path once it knows the class.
            getattr(load[self.box], name)
            return {name}, set(), name
        if action == "write":
            setattr(site(Hook.STORE, name)[self.box], name, 1)
            return set(), {name}, name
        if action == "get":
            site(Hook.METHOD, "get")[table].get(number)
            reads, writes = {number}, set()
        elif action == "item":
            with suppress(KeyError):
                site(Hook.LOAD_ITEM)[table][number]
            reads, writes = {number}, set()
        elif action == "in":
            assert (number in site(Hook.CONTAINS)[table]) == present
            reads, writes = {number}, set()
        elif action == "set":
            site(Hook.STORE_ITEM)[table][number] = 1
            reads, writes = set(), {number} if present else {number, "shape"}
        elif action == "delete":
            site(Hook.METHOD, "pop")[table].pop(number, None)
            reads, writes = (set(), {number, "shape"}) if present else ({number}, set())
        elif action == "size":
            site(Hook.TRUTH)[table]
            reads, writes = {"shape"}, set()
        elif action == "loop":
            list(site(Hook.ITERATE)[table])
            reads, writes = {"shape"}, set()
        elif action == "copy":
            site(Hook.METHOD, "copy")[table].copy()
            reads, writes = {"shape", *every_key}, set()
        else:
            reads, writes = (set(), {"shape", *every_key}) if table else ({"shape"}, set())
            site(Hook.METHOD, "clear")[table].clear()
        if self.watched:
            return {"table"}, {"table"} if writes else set(), "table"
        return reads, writes, "table"

    def note(self, thread, reads, writes, owner):
        for index, earlier in enumerate(self.accesses):
            conflicts = earlier.writes & (reads | writes) or earlier.reads & writes
            if conflicts and earlier.time > thread.clock[earlier.thread]:
                self.races.add((index, len(self.accesses)))
                if earlier.time > thread.generous[earlier.thread] and not earlier.cleared_since:
                    self.undisputed.add(len(self.accesses))
        for earlier in self.accesses:
            earlier.cleared_since |= earlier.owner == owner and len(writes) > 2
            if earlier.owner == owner and earlier.writes and (reads or owner == "table"):
                thread.generous |= earlier.generous
        self.accesses.append(
            ModelAccess(thread.name, thread.clock[thread.name], reads, writes, owner, thread.generous.copy())
        )


def play(trace, watched, gaps=()):
    """Before each new thread, the next of `gaps` idle ones start, which spreads the slots far apart."""
    describe_operations()
    main = _core.current_thread()
    _core.drain()
    _core.detect(True)
    run, idle, gaps = Run(watched), [], iter(gaps)
    try:
        for step in [(0, "start", 0), *trace]:
            if step[1] == "start":
                main.enter()
                idle += [_core.Thread(None) for _ in range(next(gaps, 0))]
            run.step(*step)
    finally:
        for thread in [*(each.real for each in run.live[1:]), *idle]:
            thread.end()
        main.enter()
        _core.detect(False)
    races = [event for event in _core.drain() if event[0] == "race"]
    return run, {tuple(_core.context(record[2])[0].line for record in event[6:8]) for event in races}


@settings(derandomize=True, database=None, max_examples=500, deadline=None)
@given(traces)
def test_on_watched_objects_exactly_the_racing_accesses_are_reported(trace):
    run, reported = play(trace, watched=True)
    assert reported <= run.races
    assert {later for _, later in reported} == {later for _, later in run.races}


@settings(derandomize=True, database=None, max_examples=500, deadline=None)
@given(traces)
def test_elsewhere_a_race_is_spared_only_if_a_racy_read_may_have_ordered_it(trace):
    run, reported = play(trace, watched=False)
    assert reported <= run.races
    assert {later for _, later in reported} >= run.undisputed


@settings(derandomize=True, database=None, max_examples=300, deadline=None)
@given(traces, st.lists(st.sampled_from([0, 3, 31, 40, 1000]), min_size=2, max_size=4), st.booleans())
def test_clocks_of_thousands_of_slots_give_the_same_answers(trace, gaps, watched):
    assert play(trace, watched, gaps)[1] == play(trace, watched)[1]


@settings(derandomize=True, database=None, max_examples=150, deadline=None)
@given(st.integers(15, 35), st.sampled_from([("write", "read"), ("set", "get"), ("clear", "copy")]), traces)
def test_a_crowd_of_readers_changes_no_answer(size, actions, trace):
    write, read = actions
    crowd = [*[(0, "start", 0)] * size, (1, write, 0), *[(each, read, 0) for each in range(size)]]
    run, reported = play([*crowd, *trace], watched=True)
    assert reported <= run.races
    assert {later for _, later in reported} == {later for _, later in run.races}


@settings(derandomize=True, database=None, max_examples=300, deadline=None)
@given(traces, st.lists(st.integers(1, 4), min_size=70, max_size=70), st.booleans())
def test_the_short_paths_find_what_the_full_check_does(trace, times, watched):
    trace = [
        step
        for step, count in zip(trace, times, strict=False)
        for _ in range(count if step[1] in ACCESSES else 1)
    ]
    run, short = play(trace, watched)
    _core.take_log(100_000)  # While accesses are logged, each takes the full check.
    try:
        full = play(trace, watched)[1]
    finally:
        _core.take_log(0)
    assert short <= run.races
    assert {later for _, later in short} >= {later for _, later in full} & run.undisputed


@contextmanager
def beside_main():
    """The block begins as a second thread. The list of races is filled at its end."""
    main, races = _core.current_thread(), []
    _core.drain()
    _core.detect(True)
    other = _core.Thread(None)
    other.enter()
    try:
        yield main, races
    finally:
        other.end()
        main.enter()
        _core.detect(False)
    races += [event for event in _core.drain() if event[0] == "race"]


def test_repeated_reads_of_many_objects_keep_their_times():
    boxes, lock = [Box() for _ in range(3000)], Box()
    load = _core.Site(Hook.LOAD, 0, "x", "", "trace", -1)
    with beside_main() as (main, races):
        for box in boxes * 3:
            getattr(load[box], "x", None)
        _core.release(lock)
        for box in [*boxes[::7], *[Box() for _ in range(20_000)] * 3]:  # which makes the table grow
            getattr(load[box], "x", None)
        main.enter()
        _core.acquire(lock)
        for index, box in enumerate(boxes):
            _core.Site(Hook.STORE, 0, "x", "", "trace", index)[box].x = 1
    assert {_core.context(race[7][2])[0].line for race in races} == set(range(0, 3000, 7))


@pytest.mark.parametrize(
    ("container", "key"), [([0, 0], 1), ({"k": 0}, "k"), ({-1: 0}, -1), ({2**70: 0}, 2**70)]
)
@pytest.mark.parametrize("reads_after_release", [0, 1])
def test_a_repeated_read_of_an_item_is_one_of_that_item(container, key, reads_after_release):
    container, lock = container.copy(), Box()
    load, store = (_core.Site(hook, 0, "", "", "trace", 1) for hook in (Hook.LOAD_ITEM, Hook.STORE_ITEM))
    with beside_main() as (main, races):
        assert [load[container][key] for _ in range(4)] == [0] * 4
        _core.release(lock)
        for _ in range(reads_after_release):
            load[container][key]
        main.enter()
        _core.acquire(lock)
        store[container][key] = 1
    assert len(races) == reads_after_release


@pytest.mark.parametrize("releases", [False, True])
def test_an_update_keeps_the_stack_of_the_last_only_if_that_races_too(releases):
    box, lock = Box(), Box()
    box.x, update = 0, _core.Site(Hook.AUGMENT, Tag.FEEDS | Tag.UPDATES | Tag.AT_ONCE, "x", "", "trace", 1)

    def ordered():
        update[box].x += 1

    def racing():
        update[box].x += 1

    with beside_main() as (main, races):
        for _ in range(3):
            (ordered if releases else racing)()
        if releases:
            _core.release(lock)
        racing()
        main.enter()
        _core.acquire(lock)
        ordered()
    [race] = races
    assert _core.context(race[6][2])[1][0][0] is racing.__code__


def test_the_traces_can_show_a_race():
    run, reported = play([(0, "write", 0), (1, "read", 0)], watched=False)
    assert reported == run.races == {(0, 1)}


@pytest.mark.parametrize("late", [1, 7, 17, 33, 40])
def test_no_reader_of_a_crowd_is_forgotten(late):
    readers = range(1, 41)
    reads = [(each, "read", 0) for each in readers]
    orders = [step for each in readers if each != late for step in ((each, "release", 0), (0, "acquire", 0))]
    run, reported = play([*[(0, "start", 0)] * 39, *reads, *reads, *orders, (0, "write", 0)], watched=False)
    assert reported and reported <= run.races
    assert {run.accesses[earlier].thread for earlier, _ in reported} == {late}


def test_a_read_repeated_after_a_release_still_races():
    reads = [(1, "read", 0), (1, "release", 0)] * 5
    run, reported = play([*reads, (0, "acquire", 0), (1, "read", 0), (0, "write", 0)], watched=False)
    assert reported == run.races == {(5, 6)}


@pytest.mark.parametrize(
    ("name", "members", "prefix"),
    [
        ("Effect", Effect, ""),
        ("Hook", Hook, "HOOK_"),
        ("Tag", Tag, ""),
        ("Extent", Extent, ""),
        ("Mark", Mark, "MARK_"),
        ("TypeSort", Sort, "SORT_"),
    ],
)
def test_c_and_python_agree_on_their_numbers(name, members, prefix):
    header = (Path(__file__).parents[2] / "racecheck/shadow/c/core.h").read_text()
    entries = re.findall(
        r"(\w+)(?: = 1 << (\d+))?", re.search(rf"enum {name} {{(.*?)}}", header, re.DOTALL)[1]
    )
    in_c = {entry: 1 << int(shift) if shift else index for index, (entry, shift) in enumerate(entries)}
    in_c.pop("MARK_NONE", None)
    assert in_c == {prefix + member.name: member.value for member in members}

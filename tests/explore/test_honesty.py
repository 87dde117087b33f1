"""A pass and a failure of the explorer both mean what they say."""

import decimal
import gc
import logging
import multiprocessing
import os
import queue
import signal
import subprocess
import sys
import threading
import time
import uuid
import weakref
from operator import attrgetter
from types import ModuleType

import pytest

import racecheck
from racecheck import primitives
from racecheck.explorer.runtime import accesses, calls
from support.exploring import failure_of, passes_exhaustively, run_all
from support.projects import Project

TOGETHER = "import threading\nfrom shop import together\n"


def test_an_operator_reads_both_operands_at_once():
    def program():
        left, right, seen = [], [], []

        def grow():
            right.append(1)
            left.append(1)

        run_all(lambda: seen.append(left == right), grow)
        assert seen == [True]

    assert failure_of(program, strategy="dpor").kind == "failing-schedule"


@pytest.mark.parametrize("long_trace", [1, accesses.LONG_TRACE])
@pytest.mark.parametrize(
    "make", [lambda: type("Box", (), {}), lambda: ModuleType("box"), lambda: lambda: None]
)
@pytest.mark.parametrize(
    "read",
    [
        lambda box: attrgetter("value")(box),
        lambda box: next(map(attrgetter("value"), [box])),
        lambda box: int("{0.value}".format(box)),  # noqa: UP030, UP032
    ],
)
def test_c_code_reads_the_attributes_of_a_class_a_module_or_a_function(make, read, long_trace, monkeypatch):
    monkeypatch.setattr(accesses, "LONG_TRACE", long_trace)

    def program():
        box, seen = make(), []
        box.value = 0

        def flip():
            box.value = 1
            box.value = 0

        run_all(flip, lambda: seen.append(read(box)))
        assert seen == [0]

    assert failure_of(program, strategy="dpor").kind == "failing-schedule"


def test_a_store_that_c_code_makes_is_a_step():
    def program():
        context, seen = decimal.Context(prec=2), []

        def flip():
            context.prec = 5
            context.prec = 2

        run_all(flip, lambda: seen.append(str(context.divide(1, 3))))
        assert seen == ["0.33"]

    assert failure_of(program, strategy="dpor").kind == "failing-schedule"


def test_a_store_in_a_thread_local_is_none():
    def program():
        local = threading.local()

        def store():
            local.value = 1

        run_all(store, store)

    assert passes_exhaustively(program).schedules == 1


def test_a_call_that_reaches_too_much_is_named():
    def program():
        rows = [[] for _ in range(5000)]
        run_all(lambda: repr(rows), lambda: None)

    result = racecheck.explore(program, schedules=3)
    assert not result.exhaustive and "reaches too many objects" in result.notes[0]


def test_what_a_c_function_wrote_to_an_older_object_is_undone():
    older = []

    def program():
        run_all(lambda: [*map(older.append, "a")], lambda: older.append("b"))
        assert sorted(older) == ["a", "b"]

    assert passes_exhaustively(program).schedules > 1


def test_sampling_withdraws_a_claim_that_rests_on_an_unseen_conflict(monkeypatch):
    monkeypatch.setattr(calls.Calls, "before", lambda *_: None)

    def program():
        shared, other = [], []
        run_all(lambda: [*reversed(shared)] and other.append(1), lambda: [*map(shared.append, "a")])

    monkeypatch.setattr("racecheck.explorer.strategies.cross_check.MIN_SCHEDULES", 30)
    assert racecheck.explore(program, strategy="dpor").exhaustive
    result = racecheck.explore(program, schedules=50)
    assert not result.exhaustive and "dpor had missed" in result.notes[0]


def test_releasing_a_free_lock_races_with_taking_it():
    def program():
        lock = threading.Lock()

        def forgive():
            try:
                lock.release()
            except RuntimeError:
                return

        run_all(forgive, lock.acquire)
        assert lock.locked()

    assert failure_of(program, strategy="dpor").kind == "failing-schedule"


class Permit:
    __slots__ = ("gate",)

    def __init__(self, gate):
        gate.acquire()
        self.gate = gate

    def __del__(self):
        self.gate.release()


@pytest.mark.parametrize(
    "wrap", [lambda it: it, lambda it: [it], lambda it: {"a": it}, lambda it: iter([it, 0])]
)
def test_a_dropped_object_dies_at_once(wrap):
    def program(must_fail=False):
        gate, held = threading.Semaphore(1), {}

        def work(name):
            held[name] = wrap(Permit(gate))
            repr(held[name])
            del held[name]

        run_all(lambda: work("a"), lambda: work("b"))
        assert not must_fail

    passes_exhaustively(program)
    assert "AssertionError" in failure_of(lambda: program(True)).message


class Lease:
    def __init__(self, lock):
        self.lock, self.cycle = lock, self

    def __del__(self):
        with self.lock:
            pass


def leases(lock):
    def work():
        with lock:
            Lease(lock)

    run_all(work, work)


def test_a_collection_may_come_at_any_step():
    found = failure_of(lambda: leases(threading.Lock()))
    assert found.kind == "deadlock" and "runs the garbage collector" in [
        each.action for each in found.schedule
    ]
    result = racecheck.explore(lambda: leases(threading.RLock()), schedules=40)
    assert (result.findings, result.exhaustive) == ([], False) and "finalizers" in result.notes[0]
    gc.collect()


class Image:
    pass


def test_an_object_may_die_between_two_looks_at_a_weak_reference():
    def program():
        owners = [Image()]
        weak = weakref.ref(owners[0])
        run_all(lambda: weak() and weak().__dict__, owners.clear)

    assert "AttributeError" in failure_of(program).message


def test_the_environment_and_loggers_are_reset():
    logger = logging.getLogger(f"{__name__}.reset")

    def program():
        assert "RACECHECK_ONCE" not in os.environ and not logger.handlers
        assert not logger.isEnabledFor(logging.DEBUG)
        os.environ["RACECHECK_ONCE"] = "1"
        logger.addHandler(logging.NullHandler())
        logger.setLevel(logging.DEBUG)
        order = []
        run_all(lambda: order.append(logger.isEnabledFor(logging.DEBUG)), lambda: order.append(2))

    try:
        assert passes_exhaustively(program).schedules == 2
    finally:
        del os.environ["RACECHECK_ONCE"]


def test_the_likely_cause_of_nondeterminism_is_named():
    def program():
        names, log = [], []

        def work():
            for _ in range(uuid.uuid4().int % 20):
                names.copy()
            log.append(1)

        run_all(work, work, work)

    assert "likely cause is uuid4() at test_honesty.py" in " ".join(
        racecheck.explore(program, schedules=20).notes
    )


def test_a_file_that_outlives_a_schedule_is_named(tmp_path):
    def ensure():
        if not (tmp_path / "made").exists():
            (tmp_path / "made").mkdir(exist_ok=True)

    assert (
        "made stays as an earlier" in racecheck.explore(lambda: run_all(ensure, ensure), schedules=9).notes[0]
    )


def answered_within(seconds, answer=42):
    answers = queue.Queue()
    helper = threading.Thread(target=answers.put, args=(answer,), name="helper")
    helper.start()
    try:
        assert answers.get(timeout=seconds) == 42
    finally:
        helper.join()


def sleeps_then_looks():
    done = []
    threading.Thread(target=done.append, args=(1,), name="helper").start()
    time.sleep(0.1)
    time.sleep(0.1)
    assert done


@pytest.mark.parametrize("program", [lambda: answered_within(0.5), sleeps_then_looks])
def test_looking_too_early_is_a_warning(program):
    result = racecheck.explore(program, schedules=40)
    [finding] = result.findings
    assert (finding.kind, finding.severity, result.exhaustive) == ("timing-assumption", "warning", False)
    assert "while helper was still due to run" in finding.message and finding.schedule
    assert result.schedules == 40
    assert [each.kind for each in racecheck.explore(program, replay=finding.replay).findings] == [
        finding.kind
    ]
    assert racecheck.explore(program, skip=0.05).findings == []


def test_a_bug_behind_a_timing_assumption_is_found():
    def program():
        count, done = [0], threading.Event()

        def bump():
            count[0] += 1
            done.set()

        threading.Thread(target=bump).start()
        count[0] += 1
        assert done.wait(0.5) and count[0] == 2

    [error] = [each for each in racecheck.explore(program).findings if each.severity == "error"]
    assert [each.severity for each in racecheck.explore(program, replay=error.replay).findings] == ["error"]


def test_a_timeout_whose_aftermath_corrupts_state_is_an_error():
    def program():
        lock, count = threading.Lock(), [0]

        def bump():
            is_held = lock.acquire(timeout=0.1)
            count[0] += 1
            if is_held:
                lock.release()

        other = threading.Thread(target=bump)
        other.start()
        bump()
        other.join()
        assert count[0] == 2

    assert failure_of(program).severity == "error"


def test_code_that_breaks_after_its_own_sleep_is_an_error():
    def program():
        made = []
        helper = threading.Thread(target=made.append, args=([],))
        helper.start()
        try:
            time.sleep(0.01)
            made[0].append(1)
        finally:
            helper.join()

    assert failure_of(program).severity == "error"


def test_a_polling_thread_starves_no_other():
    def program():
        lock, state = threading.Lock(), {"polls": 0}

        def poll():
            while "stop" not in state:
                with lock:
                    state["polls"] += 1

        def work():
            with lock:
                state["done"] = True

        def check():
            time.sleep(0.1)
            state["stop"] = True
            assert "done" in state

        run_all(poll, work, check)

    assert racecheck.explore(program, strategy="pct", schedules=4, skip=0).findings == []


def test_each_thread_gets_the_profile_function():
    called = []

    def work():
        pass

    threading.setprofile(lambda frame, event, _: called.append((event, frame.f_code)))
    try:
        racecheck.explore(lambda: run_all(work, work), schedules=1)
    finally:
        threading.setprofile(None)
    assert called.count(("call", work.__code__)) == called.count(("return", work.__code__)) == 2
    assert sys.getprofile() is None


IMPORTS = {
    "store/__init__.py": "",
    "store/left.py": "import store.right\nREADY = True\n",
    "store/right.py": "TABLE = {}\nTABLE['a'] = 1\n",
    "test_it.py": TOGETHER
    + """
import importlib, sys

def test_short_cut():
    def use():
        assert (sys.modules.get("store.left") or importlib.import_module("store.left")).READY
    together(use, use)

def test_plain():
    def use():
        from store import extra
        assert extra.READY
    together(use, use)
""",
    "store/extra.py": "import fractions\nREADY = True\n",
}


def test_an_import_takes_steps(tmp_path):
    run = Project(tmp_path).write(IMPORTS).pytest("--race-explore", "--race-schedules=150")
    assert run.outcomes == {"test_short_cut": "failure", "test_plain": "passed"}, run
    assert run.says("threads import from store")


NEED_REAL_THREADS = (
    TOGETHER
    + """
import _thread, signal, sys, time
import pytest

def test_alarm():
    stop = threading.Event()
    signal.signal(signal.SIGALRM, lambda *_: stop.set())
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    together(stop.wait)

def test_guard():
    signal.alarm(60)
    together(lambda: None)
    signal.alarm(0)

def test_interrupt():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, _thread.interrupt_main).start()
        time.sleep(5)

def test_frames():
    together(lambda: sys._current_frames()[threading.get_ident()])

def test_alone():
    pass
"""
)


def test_signals_fall_back_and_the_summary_gives_totals(tmp_path):
    run = (
        Project(tmp_path).write({"test_it.py": NEED_REAL_THREADS}).pytest("--race-explore", "--race-skip=0.5")
    )
    assert run.status == 0, run
    assert run.says("1 exhaustive, 0 sampled, 3 run once, 1 not concurrent"), run
    assert run.says("1 because it sets an alarm"), run


def test_a_script_reads_the_same_input_in_every_schedule(tmp_path):
    script = TOGETHER + "import sys\ntext, n = sys.stdin.read(), [0]\n"
    script += "def count():\n    n[0] += len(text)\ntogether(count, count)\nassert n[0] == 2 * len(text)\n"
    run = Project(tmp_path).write({"it.py": script}).racecheck("run", "--explore", "it.py", stdin="ab")
    assert run.status == 1 and run.says("failing-schedule"), run


HASH_ORDER = (
    TOGETHER
    + """
def test_it():
    state = {"hits": 0}
    def work(role):
        if role in ("web", "api"):
            state["hits"] += 1
    together(*(lambda role=role: work(role) for role in {"web", "api", "cron", "mail"}))
    assert state["hits"] == 2
"""
)


def test_a_token_never_passes_in_silence_under_another_hash_seed(tmp_path, monkeypatch):
    project = Project(tmp_path).write({"test_it.py": HASH_ORDER})
    monkeypatch.setenv("PYTHONHASHSEED", "1")
    [finding] = project.pytest("--race-explore").report["findings"]
    asked = 0
    for seed in "234":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        run = project.pytest(f"--race-replay={finding['replay']}")
        assert run.status == 1, run
        asked += run.says("needs PYTHONHASHSEED=1")
    assert asked


def test_coverage_sees_every_line(tmp_path):
    source = TOGETHER + "def work(log):\n    log.append(1)\n\ndef test_it():\n    log = []\n"
    source += "    together(lambda: work(log))\n    assert log == [1]\n"
    run = (
        Project(tmp_path)
        .write({"test_it.py": source})
        .pytest(
            "--race-explore",
            "--cov=test_it",
            "--cov-fail-under=100",
            plugins=["pytest_cov"],
            COVERAGE_CORE="ctrace",
        )
    )
    assert run.status == 0, run


def counts_under(lock):
    count = [0]

    def work():
        with lock, lock:
            count[0] += 1

    run_all(work, work)
    assert count == [2]


def test_a_lock_of_multiprocessing_is_searched():
    lock = multiprocessing.RLock()
    assert passes_exhaustively(lambda: counts_under(lock)).schedules >= 2
    plain = multiprocessing.Lock()
    assert failure_of(lambda: counts_under(plain)).kind == "deadlock"
    assert plain.acquire(False)


def test_a_lock_of_an_unknown_c_extension_needs_real_threads(monkeypatch):
    monkeypatch.setattr(
        primitives, "PRIMITIVES", [each for each in primitives.PRIMITIVES if each != ".process_locks"]
    )
    lock = multiprocessing.RLock()._semlock
    assert "a lock that is not modelled" in racecheck.explore(lambda: counts_under(lock)).notes[0]


def test_the_modules_that_the_explorer_uses_can_be_included(tmp_path):
    source = (
        TOGETHER
        + """
import contextlib, os.path, re

def test_it():
    def work():
        with contextlib.suppress(KeyError):
            re.sub("a+", "b", os.path.join("a", "b"))
    together(work, work)
"""
    )
    names = "os,posixpath,weakref,collections,contextlib,functools,enum,re,linecache"
    project = Project(tmp_path).write({"test_it.py": source})
    run = project.pytest("--race-explore", "--race-schedules=20", f"--race-include={names}")
    assert run.status == 0 and {"os", "posixpath", "re"} <= {*run.report["instrumented"]}, run
    assert not run.says("which is not instrumented"), run


def test_a_collection_at_the_end_hides_no_finalizer():
    assert failure_of(lambda: (leases(threading.Lock()), gc.collect())).kind == "deadlock"


def test_following_a_weak_reference_keeps_nothing_alive():
    def program():
        owners = [Image()]
        weak = weakref.ref(owners[0])

        def poll():
            while weak() is not None:
                pass

        run_all(poll, owners.clear)

    assert racecheck.explore(program, schedules=20).findings == []


def test_the_program_sees_the_collector_and_signals_as_it_would():
    def in_a_thread():
        assert gc.isenabled()
        gc.disable()
        assert not gc.isenabled()
        gc.enable()
        with pytest.raises(ValueError, match="main thread"):
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)

    assert racecheck.explore(lambda: run_all(in_a_thread), schedules=5).findings == []
    assert gc.isenabled()


def test_an_instrumented_profile_function_misses_no_thread():
    def program():
        seen = []
        threading.setprofile(lambda frame, event, _: frame.f_code is int_of.__code__ and seen.append(event))
        try:
            run_all(int_of, int_of)
        finally:
            threading.setprofile(None)
        assert len(seen) == 4

    def int_of():
        return 1

    assert racecheck.explore(program, schedules=30).findings == []


def test_an_event_s_methods_are_drawn_by_their_own_names():
    def program():
        event = threading.Event()
        run_all(event.set, lambda: event.is_set() and 1 / 0)

    assert "Event.set()" in [each.action for each in failure_of(program).schedule]


def test_a_threads_own_keyboard_interrupt_is_a_failure_and_ends_no_session():
    def interrupt():
        raise KeyboardInterrupt

    assert "Thread-1 (interrupt) raised KeyboardInterrupt" in failure_of(lambda: run_all(interrupt)).message


@pytest.mark.filterwarnings(
    "ignore:Exception in thread Thread-1:pytest.PytestUnhandledThreadExceptionWarning"
)
def test_an_exception_that_pytest_is_told_to_ignore_is_expected():
    result = racecheck.explore(lambda: run_all(lambda: 1 / 0))
    assert (result.findings, result.exhaustive) == ([], False) and "a warning filter" in result.notes[0]
    assert "Thread-2" in failure_of(lambda: run_all(int, lambda: 1 / 0)).message


def test_a_periodic_thread_does_not_starve_a_loop_that_only_looks_stuck():
    def tick():
        while True:
            time.sleep(0.5)

    def program():
        threading.Thread(target=tick, daemon=True).start()
        pool = queue.LifoQueue()
        for _ in range(40):
            pool.put(None)
        with pytest.raises(queue.Empty):
            while True:
                pool.get(block=False)

    result = racecheck.explore(program, schedules=2)
    assert (result.findings, result.schedules) == ([], 2)


def test_a_collection_spares_the_plain_code_that_began_the_search():
    test = f"{__file__}::test_a_collection_may_come_at_any_step"
    assert subprocess.run([sys.executable, "-m", "pytest", "-q", test], capture_output=True).returncode == 0

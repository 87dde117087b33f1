"""Driving the runtime from outside."""

import threading
import time
from types import SimpleNamespace

import pytest

from racecheck.explore.stepping import ScheduleFailed, Stepper, checkpoint
from racecheck.instrument.session import instrumenter


@pytest.fixture
def stepper():
    instrumenter.include(__name__, test_the_caller_chooses_the_interleaving)
    with Stepper(narrate=True) as stepper:
        yield stepper


def test_the_caller_chooses_the_interleaving(stepper):
    shared = SimpleNamespace(count=0)

    def bump():
        value = shared.count
        checkpoint("read")
        shared.count = value + 1

    first, second = stepper.start(bump), stepper.start(bump)
    assert [stepper.run_to_checkpoint(task) for task in (first, second, first, second)] == [
        "read",
        "read",
        None,
        None,
    ]
    assert (shared.count, stepper.threads()) == (1, [])
    assert "writes shared.count = 1" in [step.action for step in stepper.steps()]


def test_single_steps_reach_the_end(stepper):
    items = []
    task = stepper.start(lambda: [items.append(each) for each in "ab"])
    seen = set()
    while stepper.runnable():
        stepper.step(task)
        seen.add(len(items))
    assert seen == {0, 1, 2}


def test_time_moves_only_when_told(stepper):
    task = stepper.start(lambda: time.sleep(5))
    stepper.run_to_checkpoint(task)
    stepper.advance(4)
    assert stepper.runnable() == []
    stepper.advance()
    assert stepper.runnable() == [task]


def test_a_blocked_driver_lets_the_holder_run(stepper):
    lock = threading.Lock()

    def hold():
        with lock:
            checkpoint("holding")

    stepper.run_to_checkpoint(stepper.start(hold))
    with stepper.controlled():
        assert lock.acquire()


def test_an_exception_in_a_thread_reaches_the_driver(stepper):
    with pytest.raises(ScheduleFailed, match="ZeroDivisionError"):
        stepper.run_to_checkpoint(stepper.start(lambda: 1 / 0))
